//! Tasks that the host carries out step by step, in the middle of queueing a run.

use ar_acl_sys::ACL_MEMCPY_DEVICE_TO_DEVICE;
use ar_core::Result;
use ar_core::task::{Body, Driver, Turn};

use crate::acl::binary::DeviceFunction;
use crate::lower::NpuKernel;
use crate::runs::queue::Lane;
use crate::runs::tap::RunHooks;

struct OnLane<'a> {
    hooks: &'a RunHooks<'a>,
    task: usize,
    lane: &'a mut Lane,
    functions: &'a [DeviceFunction],
}

/// # Safety
///
/// The run's memory stays valid until its streams have been synchronised.
pub(crate) unsafe fn drive(hooks: &RunHooks, task: usize, lane: &mut Lane) -> Result<()> {
    let RunHooks { cx, executable, run, launch } = *hooks;
    let NpuKernel::Custom { task: custom, functions } = &*executable.kernels[task] else {
        return Ok(());
    };
    let Body::Driven(driven) = &custom.body else { return Ok(()) };
    if driven.reads_results() {
        run.catch_up(cx, task)?;
    }
    let (program, bases) = (&executable.program, launch.bound.bases());
    let slots: Vec<_> =
        program.args_of(task).iter().map(|arg| (bases[arg.region] + arg.offset, arg.len)).collect();
    let (node, results) = (program.tasks[task].node, launch.results.as_deref());
    let turn = Turn { node, slots: &slots, bound: &launch.bound, results };
    // SAFETY: the caller's promise. A task that touches its slots from the host finds the streams idle.
    unsafe { driven.run(&turn, &mut OnLane { hooks, task, lane, functions }) }
}

impl Driver for OnLane<'_> {
    unsafe fn call(&mut self, function: usize, args: &mut [u8]) -> Result<()> {
        let RunHooks { cx, run, .. } = *self.hooks;
        // SAFETY: the caller's promise, which lasts until the wait below.
        unsafe { self.functions[function].launch(cx, &self.lane.stream, 1, args) }?;
        let marked = self.lane.mark(cx, self.task).map(|mark| mark.map(|mark| run.mark(mark)));
        run.catch_up(cx, self.task).and(marked.map(drop).map_err(Into::into))
    }

    unsafe fn copy(&mut self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe {
            self.lane.stream.copy(self.hooks.cx, to, from, len, ACL_MEMCPY_DEVICE_TO_DEVICE)
        }?)
    }
}
