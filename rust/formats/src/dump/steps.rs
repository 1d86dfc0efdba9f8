//! Puts the steps that a scan has found in order, by process.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Indexed, Node, Process, Step, names};

/// A step before the dump's processes are known.
#[derive(Default)]
pub(super) struct Found {
    /// The device and the process id, if the names tell them.
    pub device: Option<u64>,
    pub pid: u64,
    /// The process's folder.
    pub above: PathBuf,
    pub folder: PathBuf,
    pub number: Option<u64>,
    pub indexed: Indexed,
    pub nodes: Vec<Node>,
    pub is_torch: bool,
    /// Whether the user has named this very step, though `folder` does not say so.
    pub is_named: bool,
}

/// Numbers the processes, and names every node.
pub(super) fn arrange(mut found: Vec<Found>) -> Vec<Step> {
    let first = found.first().map(|step| step.folder.clone()).unwrap_or_default();
    let holds_all = |above: &&Path| found.iter().all(|step| step.folder.starts_with(above));
    let shared = first.ancestors().find(holds_all).unwrap_or(&first);
    let home = |step: &Found| {
        let below = step.above.strip_prefix(shared).unwrap_or(Path::new(""));
        let has_pid = names::process(&names::name_of(below)).is_some();
        below.parent().filter(|_| has_pid).unwrap_or(below).to_owned()
    };
    found.sort_by_cached_key(|step| {
        let [home, above, folder] =
            [&home(step), &step.above, &step.folder].map(|path| names::natural_order(path));
        (step.device, home, step.pid, above, step.number, folder)
    });
    let (mut places, is_one) = (HashMap::new(), found.len() == 1);
    let step = |step: Found| {
        // Steps that were renamed have only their folders to tell them apart.
        let key = (step.above.clone(), step.number.is_none().then(|| step.folder.clone()));
        let (next, home) = (places.len(), home(&step).to_string_lossy().into_owned());
        let Found { device, folder, number, indexed, mut nodes, is_torch, .. } = step;
        let label = match folder.strip_prefix(shared) {
            Ok(below) if !is_one => below.to_string_lossy().into_owned(),
            _ => number.map_or_else(String::new, |number| number.to_string()),
        };
        nodes.par_iter_mut().for_each(|node| {
            if is_torch { node.finish_call(&label) } else { node.finish(&label, false) }
        });
        let process = Process { place: *places.entry(key).or_insert(next), device, home };
        let keeps_params = !is_torch && (indexed != Indexed::No || has_params(&nodes));
        Step { process, indexed, keeps_params, is_loose: false, is_torch, number, label, nodes }
    };
    found.into_iter().map(step).collect()
}

fn has_params(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| node.params.is_some() || has_params(&node.children))
}
