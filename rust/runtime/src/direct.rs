//! A short plan as a plain call: no binding, no run and no allocation.

use std::time::Instant;

use ar_core::Result;
use ar_core::program::Region;
use smallvec::SmallVec;

use crate::timeline::{Footprint, Reservation};
use crate::{Plan, Runner, subscribers};

impl Runner {
    /// As `call`, in place of a setup that would find `plan` and of a run that is waited for.
    ///
    /// # Safety
    ///
    /// As for `call`.
    pub unsafe fn call_again(
        &self,
        plan: &Plan,
        inputs: &[usize],
        outputs: &[usize],
    ) -> Option<Result<()>> {
        self.is_cached(plan).then_some(())?;
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.call(plan, inputs, outputs) }?;
        self.stats().cache_hits.add_one();
        self.stats().syncs.add_one();
        Some(outcome)
    }

    /// Runs `plan` on this thread. `None` means that it has not run and needs a binding, be it
    /// for an observer or to say what is wrong with the request.
    ///
    /// # Safety
    ///
    /// `plan` is this runner's. Each address is that of host memory with the planned size and
    /// alignment, writable for an output, which stays valid until this returns.
    pub unsafe fn call(
        &self,
        plan: &Plan,
        inputs: &[usize],
        outputs: &[usize],
    ) -> Option<Result<()>> {
        let (start, program) = (Instant::now(), plan.executable.as_call()?);
        if !plan.is_callable() || ar_core::task::is_in_operator() || subscribers::is_active() {
            return None;
        }
        let workspace = match plan.layout().workspace_size {
            0 => None,
            size => Some(self.workspace_of_at_least(size).ok()?),
        };
        let regions = &plan.program().regions;
        let base = |&(region, _): &(Region, usize)| match region {
            Region::Input(index) => inputs[index],
            Region::Output(index) => outputs[index],
            Region::Weight(index) => plan.source.weight(index).address(),
            Region::Tiling(offset) => plan.tiling_address() + offset,
            Region::Workspace => workspace.as_ref().map_or(0, |workspace| workspace.address()),
            Region::Variable(_) | Region::Kept(_) | Region::Carried(_) => {
                unreachable!("it is callable")
            }
        };
        let bases: SmallVec<[_; 16]> = regions.iter().map(base).collect();
        let used = regions.iter().zip(&bases).filter_map(|(&(region, size), &base)| match region {
            Region::Input(_) => Some((base..base + size, false)),
            Region::Output(_) | Region::Workspace => Some((base..base + size, true)),
            _ => None,
        });
        let footprint = Footprint::new(used);
        if footprint.overlaps_itself() {
            return None;
        }
        let _alone = Reservation::for_host(footprint);
        // SAFETY: setup verified the program, the caller vouches for its memory, no written region
        // overlaps another, and the reservation keeps every conflicting run away.
        let outcome = unsafe { program.call(&bases) };
        self.next_run_number();
        self.stats().executes.add_one();
        self.stats().executes.add_time_since(start);
        Some(outcome.map_err(|(task, error)| plan.blame(task, error)))
    }
}
