//! Which process of one dump is which of the other.

use std::collections::{BTreeMap, HashMap, HashSet};

use ar_formats::dump::{Process, Step};

/// What a process is known by, and how many before it are known by the same.
pub(crate) type Key<'a> = (&'a str, Option<u64>, usize);
/// `None` for a process that cannot be known this way.
type Naming = for<'a> fn(&'a Process) -> Option<(&'a str, Option<u64>)>;

const BY_HOME: Naming = |x| Some((x.home.as_str(), x.device)).filter(|_| !x.home.is_empty());
const BY_DEVICE: Naming = |x| x.device.map(|device| ("", Some(device)));
const IN_ORDER: Naming = |_| None;

/// The key of each process, by its place.
fn keys(steps: &[Step], naming: Naming) -> HashMap<usize, Key<'_>> {
    let in_trees = steps.iter().filter(|step| !step.is_loose);
    let processes: BTreeMap<_, _> = in_trees.map(|x| (x.process.place, &x.process)).collect();
    let mut counts = HashMap::new();
    let key = |(place, process)| {
        let (home, device) = naming(process).unwrap_or_default();
        (place, (home, device, *counts.entry((home, device)).and_modify(|n| *n += 1).or_insert(0)))
    };
    processes.into_iter().map(key).collect()
}

/// Goes by folder names or device numbers if the dumps share any, so that a process that is absent
/// shifts no other. Otherwise they pair in order.
pub(crate) fn keys_of(dumps: [&[Step]; 2]) -> [HashMap<usize, Key<'_>>; 2] {
    let is_shared = |naming: &Naming| {
        let [golden, target] = dumps
            .map(|steps| steps.iter().filter_map(|x| naming(&x.process)).collect::<HashSet<_>>());
        !golden.is_disjoint(&target)
    };
    let naming = [BY_HOME, BY_DEVICE].into_iter().find(is_shared).unwrap_or(IN_ORDER);
    dumps.map(|steps| keys(steps, naming))
}
