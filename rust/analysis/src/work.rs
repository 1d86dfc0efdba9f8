//! Long work that can be watched and stopped, and that is done once for each distinct tensor.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ar_core::{Format, Result, Shape, ensure};
use ar_formats::stored::{Element, Stored};
use rayon::prelude::*;

/// In elements.
#[derive(Default)]
pub struct Progress {
    pub done: AtomicU64,
    pub total: AtomicU64,
    pub stop: AtomicBool,
}

impl Progress {
    pub(crate) fn advance(&self, elements: usize) -> Result<()> {
        self.done.fetch_add(elements as u64, Ordering::Relaxed);
        ensure!(!self.stop.load(Ordering::Relaxed), "stopped");
        Ok(())
    }
}

/// Equal for links to one file, as a dump has for each use of a weight.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Identity((u64, u64, usize), Element, Format, Shape, Option<Shape>);

impl Identity {
    pub fn of(stored: &Stored) -> Option<Self> {
        let Stored { element, format, dims, logical, .. } = *stored;
        stored.data.as_ref().map(|data| Self(data.place(), element, format, dims, logical))
    }
}

/// `work` of each job, which is done only once for jobs that have the same key.
pub(crate) fn once_each<J: Sync, K: Hash + Eq, R: Clone + Send>(
    jobs: &[J],
    progress: &Progress,
    key: impl Fn(&J) -> Option<(K, usize)>,
    work: impl Fn(&J) -> R + Sync,
) -> Vec<R> {
    let (mut distinct, mut known) = (Vec::new(), HashMap::new());
    let place = |job| {
        let mut add = |elements| {
            progress.total.fetch_add(elements as u64, Ordering::Relaxed);
            distinct.push(job);
            distinct.len() - 1
        };
        match key(job) {
            Some((key, elements)) => *known.entry(key).or_insert_with(|| add(elements)),
            None => add(0),
        }
    };
    let places: Vec<_> = jobs.iter().map(place).collect();
    drop(known);
    let results: Vec<_> = distinct.into_par_iter().with_max_len(16).map(&work).collect();
    places.into_iter().map(|place| results[place].clone()).collect()
}
