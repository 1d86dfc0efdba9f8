//! A program, cut into the stretches that each stream runs without waiting.

use std::ops::Range;
use std::sync::Arc;

use ar_core::Result;
use ar_core::device::{Kernel, own_kernels};
use ar_core::program::Program;

use crate::kernel::CpuKernel;

/// From this many operations a run is handed over, so that its caller stays free to see Ctrl-C.
pub const LONG_RUN: usize = 1 << 28;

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
    pub cost: usize,
    pub is_callable: bool,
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
