//! Comparing dumps, on all cores, with progress and Ctrl-C. Results cross as JSON.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ar_analysis::compare::Comparison as Compared;
use ar_analysis::{Overrides, Progress};
use ar_core::sync::lock;
use ar_core::{Error, ensure};
use ar_formats::dump::Dump;
use pyo3::prelude::*;
use serde::Serialize;

use crate::arguments::Object;
use crate::error::Result;
use crate::scanned::Scanned;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

pub fn to_json(value: &impl Serialize) -> ar_core::Result<String> {
    serde_json::to_string(value).map_err(Error::new)
}

/// Runs `work` in a pool of its own, and meanwhile calls `report` with what is done and the total.
pub fn watched<T: Send>(
    py: Python,
    report: Option<&Object>,
    work: impl FnOnce(&Progress) -> ar_core::Result<T> + Send,
) -> Result<T> {
    // A pool for each call costs little, and cannot have lost its threads to a fork.
    let pool = rayon::ThreadPoolBuilder::new().build().map_err(Error::new)?;
    let (progress, (sender, receiver)) = (Progress::default(), mpsc::channel());
    let (progress, receiver) = (&progress, Mutex::new(receiver));
    pool.in_place_scope(|scope| {
        scope.spawn(move |_| drop(sender.send(work(progress))));
        loop {
            match py.detach(|| lock(&receiver).recv_timeout(REPORT_INTERVAL)) {
                Ok(outcome) => return Ok(outcome?),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::new("the work was lost").into());
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            let counts =
                (progress.done.load(Ordering::Relaxed), progress.total.load(Ordering::Relaxed));
            let told =
                py.check_signals().and_then(|()| report.map(|call| call.call1(counts)).transpose());
            told.inspect_err(|_| progress.stop.store(true, Ordering::Relaxed))?;
        }
    })
}

self_cell::self_cell!(
    struct Owned {
        owner: ([Dump; 2], HashMap<String, String>),
        #[covariant]
        dependent: Compared,
    }
);

#[pyclass(frozen, module = "ascend_runner._native")]
pub struct Comparison(Owned);

#[pymethods]
impl Comparison {
    #[new]
    fn new(
        golden: &Bound<Scanned>,
        target: &Bound<Scanned>,
        mapping: HashMap<String, String>,
        rtol: Option<f64>,
        atol: Option<f64>,
        report: Option<&Object>,
    ) -> Result<Self> {
        let dumps = [golden, target].map(|scanned| scanned.get().take());
        let compare = |progress: &Progress| {
            Owned::try_new((dumps, mapping), |(dumps, mapping)| {
                Compared::new(dumps.each_ref(), mapping, Overrides { rtol, atol }, progress)
            })
        };
        watched(golden.py(), report, compare).map(Self)
    }

    fn __len__(&self) -> usize {
        self.0.borrow_dependent().len()
    }

    fn overview(&self, py: Python) -> Result<String> {
        Ok(py.detach(|| to_json(&self.0.borrow_dependent().overview()))?)
    }

    fn nodes(&self, py: Python) -> Result<String> {
        Ok(py.detach(|| to_json(&self.0.borrow_dependent().nodes().collect::<Vec<_>>()))?)
    }

    fn rows(&self, py: Python, start: usize, stop: usize) -> Result<String> {
        let (compared, rows) = (self.0.borrow_dependent(), start..stop.min(self.__len__()));
        Ok(py.detach(|| to_json(&rows.map(|row| compared.row(row)).collect::<Vec<_>>()))?)
    }

    /// A file that has gone since it was compared has no map.
    fn heat_maps(&self, py: Python, rows: Vec<usize>) -> Result<String> {
        let compared = self.0.borrow_dependent();
        ensure!(rows.iter().all(|&row| row < compared.len()), "there is no such row");
        watched(py, None, |progress| {
            let map = |&row: &usize| compared.heat_map(row, progress).ok().flatten();
            to_json(&rows.iter().map(map).collect::<Vec<_>>())
        })
    }
}
