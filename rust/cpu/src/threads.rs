//! The device's threads: one per stream, started on first use, and a pool for the kernels.

use std::sync::{Mutex, MutexGuard, OnceLock};

use ar_core::graph::MAX_STREAMS;
use ar_core::{Error, PerProcess, Result};
use crossbeam_channel::Sender;
use rayon::{ThreadPool, ThreadPoolBuilder};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

struct Threads {
    streams: [OnceLock<Sender<Job>>; MAX_STREAMS],
    queueing: Mutex<()>,
    pool: OnceLock<ThreadPool>,
}

impl Default for Threads {
    fn default() -> Self {
        Self {
            streams: [const { OnceLock::new() }; MAX_STREAMS],
            queueing: Mutex::new(()),
            pool: OnceLock::new(),
        }
    }
}

static THREADS: PerProcess<Threads> = PerProcess::new();

/// A failure to start is not remembered, and the loser of a race is dropped.
fn get_or_start<T, E: std::fmt::Display>(
    cell: &OnceLock<T>,
    start: impl FnOnce() -> Result<T, E>,
) -> Result<&T> {
    if let Some(started) = cell.get() {
        return Ok(started);
    }
    let started = start().map_err(|cause| Error::new(cause).within("cannot start a thread"))?;
    Ok(cell.get_or_init(|| started))
}

/// The queue of a stream, whose thread runs jobs in order.
pub(crate) fn stream(index: usize) -> Result<&'static Sender<Job>> {
    get_or_start(&THREADS.get().streams[index], || {
        let (queue, jobs) = crossbeam_channel::unbounded::<Job>();
        let thread = std::thread::Builder::new().name(format!("ar-stream-{index}"));
        thread.spawn(move || jobs.into_iter().for_each(|job| job())).map(|_| queue)
    })
}

pub(crate) fn lock_queues() -> MutexGuard<'static, ()> {
    ar_core::sync::lock(&THREADS.get().queueing)
}

/// One thread per core, or `RAYON_NUM_THREADS`. Work in it never waits for a stream.
pub(crate) fn pool() -> Result<&'static ThreadPool> {
    get_or_start(&THREADS.get().pool, || {
        ThreadPoolBuilder::new().thread_name(|index| format!("ar-kernel-{index}")).build()
    })
}
