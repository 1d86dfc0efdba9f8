//! Users' operators, and the built-in one that collects their data-dependent results.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::{Inference, Operator, Outputs};
use crate::sync::lock;
use crate::task::{Body, CustomTask, Driven, Driver, Turn};
use crate::{DType, Dim, Error, Result, Signature, TensorDesc, ensure, shape_from};

/// One lasting copy of each distinct name, so that users' names can go wherever ours do.
pub fn intern(name: &str) -> &'static str {
    static NAMES: LazyLock<Mutex<HashSet<&'static str>>> = LazyLock::new(Mutex::default);
    let mut names = lock(&NAMES);
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    name
}

pub type Attributes = Map<String, Value>;

/// The user's code behind an operator. It is called while building and at setup.
pub trait Definition: Send + Sync {
    fn infer(&self, cx: &Inference, attributes: &Attributes) -> Result<Outputs>;

    /// `device` is `cpu` or `npu`.
    fn task(
        &self,
        device: &str,
        inputs: &[TensorDesc],
        outputs: &[TensorDesc],
        attributes: &Attributes,
    ) -> Result<CustomTask>;
}

#[derive(Clone)]
pub struct Custom {
    pub name: &'static str,
    /// The names of the inputs that are present, and of the outputs.
    pub ports: [Vec<&'static str>; 2],
    /// The place of each input among all that the operator declares.
    pub positions: Vec<usize>,
    pub attributes: Attributes,
    pub definition: Arc<dyn Definition>,
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name, self.attributes)
    }
}

/// All but the user's code.
impl Serialize for Custom {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({"name": self.name, "positions": self.positions, "attributes": self.attributes})
            .serialize(serializer)
    }
}

impl Custom {
    pub fn task(
        &self,
        device: &str,
        inputs: &[TensorDesc],
        outputs: &[TensorDesc],
    ) -> Result<Arc<CustomTask>> {
        self.definition.task(device, inputs, outputs, &self.attributes).map(Arc::new)
    }
}

/// No two are equal, since only their own code knows what they do.
impl PartialEq for Custom {
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl Operator for Custom {
    fn type_name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        self.definition.infer(cx, &self.attributes)
    }

    fn is_pure(&self) -> bool {
        false
    }

    fn takes_any_format(&self) -> bool {
        true
    }
}

/// The second half of the node before it, whose outputs were the shapes of its results. Those
/// are known by now, so this copies the results to where the plan wants them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collect {
    pub name: String,
    pub dtypes: Vec<DType>,
    pub shapes: Vec<Vec<usize>>,
}

impl Collect {
    pub fn task() -> Arc<CustomTask> {
        Arc::new(CustomTask { body: Body::Driven(Box::new(Collecting)), ..CustomTask::nothing() })
    }
}

struct Collecting;

impl Driven for Collecting {
    fn reads_results(&self) -> bool {
        false
    }

    unsafe fn run(&self, turn: &Turn, stream: &mut dyn Driver) -> Result<()> {
        let lost = || Error::new("the kernel's results are gone");
        let all = lock(turn.results.ok_or_else(lost)?);
        let results = all.get(&(turn.node - 1)).ok_or_else(lost)?;
        for (result, &(address, len)) in results.iter().zip(turn.slots) {
            ensure!(result.size() >= len, "a result has {} bytes, not {len}", result.size());
            // SAFETY: the run holds the results, which are allocations of their own, until it ends.
            unsafe { stream.copy(address, result.address(), len) }?;
        }
        Ok(())
    }
}

impl Operator for Collect {
    fn type_name(&self) -> &'static str {
        "MemCopy"
    }

    fn infer(&self, _: &Inference) -> Result<Outputs> {
        let output = |(&dtype, shape): (_, &Vec<usize>)| {
            Ok(Signature::new(dtype, shape_from(shape.iter().copied().map(Dim::Known))?))
        };
        self.dtypes.iter().zip(&self.shapes).map(output).collect()
    }

    fn is_pure(&self) -> bool {
        false
    }
}
