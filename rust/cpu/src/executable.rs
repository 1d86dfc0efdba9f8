use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ar_core::device::{Call, Executable, Launch, Pace, Run};
use ar_core::{Error, Result};

use crate::kernel::{Args, panicked};
use crate::lanes::{CpuExecutable, LONG_RUN};
use crate::run::CpuRun;
use crate::threads;

impl Executable for CpuExecutable {
    unsafe fn submit(self: Arc<Self>, launch: Launch) -> Result<Arc<dyn Run>> {
        // Waking a thread costs far more than a small plan, so a waiting caller does the work.
        let inline = match launch.pace {
            Pace::Background => false,
            _ if ar_core::task::is_nested_run() => true,
            Pace::Blocking => self.lanes.len() == 1 && self.cost < LONG_RUN,
            Pace::NodeByNode => true,
        };
        let queued_lanes = if inline { &[] } else { &self.lanes[..] };
        let queues = queued_lanes.iter().map(|lane| threads::stream(lane.stream));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller of `submit` makes the same promises.
        let run = Arc::new(unsafe { CpuRun::new(self, launch, inline) });
        // Two runs whose lanes were queued in opposite orders could wait for each other.
        let _in_order = threads::lock_queues();
        for (lane, queue) in queues.into_iter().enumerate() {
            let run = run.clone();
            queue.send(Box::new(move || run.run_lane(lane))).expect("stream threads never end");
        }
        Ok(run)
    }

    fn as_call(&self) -> Option<&dyn Call> {
        self.is_callable.then_some(self)
    }
}

impl Call for CpuExecutable {
    unsafe fn call(&self, bases: &[usize]) -> Result<(), (usize, Error)> {
        let mut current = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.kernels.iter().enumerate().try_for_each(|(task, kernel)| {
                current = task;
                // SAFETY: the caller keeps the regions valid and apart, and there is one stream.
                (kernel.body)(&mut unsafe { Args::new(self.program.args_of(task), bases) })
            })
        }));
        outcome.unwrap_or_else(|_| Err(panicked())).map_err(|error| (current, error))
    }
}
