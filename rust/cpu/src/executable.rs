use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ar_core::device::{Call, Executable, Kernel, Launch, Pace, Run, own_kernels};
use ar_core::program::Program;
use ar_core::{Error, Result};

use crate::kernel::{Args, CpuKernel, panicked};
use crate::run::CpuRun;
use crate::threads;

/// From this many operations a run is handed over, so that its caller stays free to see Ctrl-C.
const LONG_RUN: usize = 1 << 28;

/// Consecutive tasks of one stream, with no wait or event between them.
pub(crate) struct Stretch {
    /// Positions in [`Lane::tasks`].
    pub tasks: Range<usize>,
    /// Whether a task has work for several cores, so that the stretch runs in the pool.
    pub heavy: bool,
    /// Whether another stream waits for the last task.
    pub awaited: bool,
}

/// One stream's share of a program.
pub(crate) struct Lane {
    pub stream: usize,
    pub tasks: Vec<usize>,
    pub stretches: Vec<Stretch>,
}

pub(crate) struct CpuExecutable {
    pub program: Arc<Program>,
    pub kernels: Vec<Arc<CpuKernel>>,
    /// Only the streams that have tasks.
    pub lanes: Vec<Lane>,
    cost: usize,
    is_callable: bool,
}

impl CpuExecutable {
    pub fn new(program: Arc<Program>, kernels: Vec<Kernel>) -> Result<Self> {
        let kernels: Vec<Arc<CpuKernel>> = own_kernels(kernels)?;
        let mut awaited = vec![false; program.tasks.len()];
        for &task in program.tasks.iter().flat_map(|task| &task.waits) {
            awaited[task] = true;
        }
        let empty_lane = |stream| Lane { stream, tasks: Vec::new(), stretches: Vec::new() };
        let mut lanes: Vec<_> = (0..program.stream_count).map(empty_lane).collect();
        for (index, task) in program.tasks.iter().enumerate() {
            let Lane { tasks, stretches, .. } = &mut lanes[task.stream];
            let (heavy, awaited) = (kernels[index].is_heavy(), awaited[index]);
            tasks.push(index);
            match stretches.last_mut() {
                Some(open) if !open.awaited && task.waits.is_empty() => {
                    (open.tasks.end, open.awaited) = (tasks.len(), awaited);
                    open.heavy |= heavy;
                }
                _ => {
                    stretches.push(Stretch { tasks: tasks.len() - 1..tasks.len(), heavy, awaited })
                }
            }
        }
        lanes.retain(|lane| !lane.tasks.is_empty());
        let cost = kernels.iter().fold(0, |total: usize, kernel| total.saturating_add(kernel.cost));
        let is_callable = lanes.len() == 1
            && cost < LONG_RUN
            && kernels.iter().all(|kernel| !kernel.is_heavy() && !kernel.needs_run);
        Ok(Self { program, kernels, lanes, cost, is_callable })
    }
}

impl Executable for CpuExecutable {
    unsafe fn submit(self: Arc<Self>, launch: Launch) -> Result<Arc<dyn Run>> {
        // Waking a thread costs far more than a small plan, so a waiting caller does the work.
        let inline = match launch.pace {
            Pace::Background => false,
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
