//! Tensors that belong to no operator. Each is the output of a node that is named after it.

use std::path::{Path, PathBuf};

use ar_core::Result;

use super::{Dump, Entry, Node, Process, Slot, Step};
use crate::stored::Stored;

pub struct ArrayFile {
    pub path: PathBuf,
    /// Its path below the dump's folder.
    pub name: String,
    /// Its place among the folder's loose files.
    pub place: u64,
}

pub struct Array {
    /// The place of its file. Arrays of one file keep their order.
    pub place: u64,
    pub name: String,
    /// What it pairs by.
    pub identity: String,
    pub stored: Result<Stored>,
}

/// A file's name without its suffix, so that `x.npy` pairs with `x.bin`.
pub(super) fn identity_of(name: &str) -> String {
    Path::new(name).with_extension("").to_string_lossy().into_owned()
}

impl Node {
    pub(super) fn loose(place: u64, name: String, identity: String, entries: Vec<Entry>) -> Self {
        let (type_name, identity, number) = (name.clone(), Some(identity), Some(place));
        Self {
            type_name,
            identity,
            number,
            path: name.clone(),
            folder: name,
            entries,
            ..Self::default()
        }
    }
}

impl Dump {
    /// They join the last step, which holds whatever is in no tree.
    pub(super) fn add_loose(&mut self, nodes: Vec<Node>) {
        if nodes.is_empty() {
            return;
        }
        let mut step = self.steps.pop_if(|step| step.is_loose).unwrap_or_else(|| {
            let place = self.steps.iter().map(|step| step.process.place + 1).max().unwrap_or(0);
            Step {
                process: Process { place, ..Process::default() },
                is_loose: true,
                ..Step::default()
            }
        });
        step.nodes.extend(nodes);
        step.nodes.sort_by_key(|node| node.number);
        self.steps.push(step);
    }

    pub fn add_arrays(&mut self, arrays: impl IntoIterator<Item = Array>) {
        let node = |Array { place, name, identity, stored }: Array| {
            let entry = Entry::new(name.clone(), Slot::usual(true, 0), stored);
            Node::loose(place, name, identity, vec![entry])
        };
        self.add_loose(arrays.into_iter().map(node).collect());
    }
}
