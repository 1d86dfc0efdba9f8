//! What the controls have set: seeds, limits and injected failures.

use std::collections::HashMap;

use crate::refusal::{Outcome, refuse};

pub struct Injection {
    /// Empty for any call.
    pub call: String,
    pub skip: i64,
    pub code: i32,
}

pub struct Controls {
    pub settings: HashMap<String, i64>,
    pub random: fastrand::Rng,
    pub calls: HashMap<&'static str, i64>,
    pub injection: Option<Injection>,
    /// The call that the last injected failure hit.
    pub injected_into: &'static str,
    pub kernels_run: i64,
    /// Each kernel that is to fault, by its number, with its code.
    pub kernel_faults: HashMap<i64, i32>,
}

impl Default for Controls {
    fn default() -> Self {
        let given = std::env::var("ACL_SIM").unwrap_or_default();
        let parse = |pair: &str| match pair.split_once('=')? {
            ("chip", name) => Some((format!("chip:{name}"), 1)),
            (key, value) => Some((key.to_owned(), value.parse().ok()?)),
        };
        let settings: HashMap<_, i64> = given.split(',').filter_map(parse).collect();
        Self {
            random: fastrand::Rng::with_seed(settings.get("seed").copied().unwrap_or(0) as u64),
            settings,
            calls: HashMap::new(),
            injection: None,
            injected_into: "",
            kernels_run: 0,
            kernel_faults: HashMap::new(),
        }
    }
}

impl Controls {
    pub fn setting(&self, key: &str) -> Option<i64> {
        self.settings.get(key).copied()
    }

    /// Whether `key` is on for everything, or as `key:name` for this.
    pub fn is_on_for(&self, key: &str, name: &str) -> bool {
        let applies = |set: &str| {
            set.strip_prefix(key)
                .is_some_and(|rest| rest.is_empty() || rest.strip_prefix(':') == Some(name))
        };
        self.settings.iter().any(|(set, &value)| value != 0 && applies(set))
    }

    /// For a call that cannot fail.
    pub fn note_call(&mut self, name: &'static str) {
        *self.calls.entry(name).or_default() += 1;
    }

    pub fn count_call(&mut self, name: &'static str) -> Outcome {
        self.note_call(name);
        if let Some(code) = self.setting(name) {
            return Err(refuse(code as i32, "it is set to fail"));
        }
        let is_due = |injection: &mut Injection| {
            let matches = injection.call.is_empty() || injection.call == name;
            injection.skip -= i64::from(matches);
            injection.skip < 0
        };
        let Some(injection) = self.injection.take_if(is_due) else { return Ok(()) };
        self.injected_into = name;
        Err(refuse(injection.code, "an injected failure"))
    }

    pub fn count_kernel(&mut self) -> Outcome {
        self.kernels_run += 1;
        let fault = self.kernel_faults.remove(&(self.kernels_run - 1));
        fault.map_or(Ok(()), |code| Err(refuse(code, "an injected kernel fault")))
    }
}
