//! The last operators to finish, within a count and a byte budget.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::dump::{KeptOperator, RunId};

pub(super) struct Ring {
    /// Oldest first, each with its bytes.
    records: VecDeque<(Arc<KeptOperator>, usize)>,
    bytes: usize,
    max_count: usize,
    pub max_bytes: usize,
    /// Those that are on disk, for as long as a run's history may still hold them.
    written: Vec<Weak<KeptOperator>>,
}

impl Ring {
    pub fn new(max_count: usize, max_bytes: usize) -> Self {
        Self { records: VecDeque::new(), bytes: 0, max_count, max_bytes, written: Vec::new() }
    }

    /// A record that is larger than the budget keeps only its descriptors.
    pub fn push(&mut self, mut record: Arc<KeptOperator>) {
        let mut bytes = record.bytes();
        if bytes > self.max_bytes {
            let KeptOperator { inputs, outputs, .. } = Arc::make_mut(&mut record);
            inputs.fill(None);
            outputs.iter_mut().for_each(|(_, data)| *data = None);
            bytes = 0;
        }
        self.records.push_back((record, bytes));
        self.bytes += bytes;
        while self.records.len() > self.max_count || self.bytes > self.max_bytes {
            self.bytes -= self.records.pop_front().map_or(0, |(_, bytes)| bytes);
        }
    }

    pub fn records(&self) -> Vec<Arc<KeptOperator>> {
        self.records.iter().map(|(record, _)| record.clone()).collect()
    }

    pub fn find(&self, run: RunId, node: usize) -> Option<KeptOperator> {
        let found =
            self.records.iter().find(|(record, _)| (record.run, record.node) == (run, node));
        found.map(|(record, _)| KeptOperator::clone(record))
    }

    /// The history of an operator that is to be written after it, which counts as one of the ring's.
    pub fn before_one_more(&self) -> Vec<Arc<KeptOperator>> {
        let mut records = self.records();
        records.drain(..usize::from(records.len() == self.max_count).min(records.len()));
        records
    }

    /// Leaves in `records` those that are not on disk.
    pub fn keep_unwritten(&mut self, records: &mut Vec<Arc<KeptOperator>>) {
        self.written.retain(|record| record.strong_count() > 0);
        self.written.sort_unstable_by_key(Weak::as_ptr);
        let written = &self.written;
        records.retain(|x| written.binary_search_by_key(&Arc::as_ptr(x), Weak::as_ptr).is_err());
    }

    pub fn note_written(&mut self, records: &[Arc<KeptOperator>]) {
        self.written.extend(records.iter().map(Arc::downgrade));
    }
}
