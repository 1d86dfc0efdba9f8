//! Long jobs that report their progress, and that Ctrl-C stops.

use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ar_analysis::Progress;
use ar_core::Error;
use ar_core::sync::lock;
use pyo3::prelude::*;

use crate::arguments::Object;
use crate::error::Result;

pub const REPORT_INTERVAL: Duration = Duration::from_millis(100);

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
