//! Puts a stretch of a program's tasks on streams, to run or to be captured.

use std::ops::Range;

use ar_acl_sys::aclrtMemcpyKind;
use ar_core::Error;
use ar_core::device::Side;
use ar_core::program::Role;
use ar_core::task::{Body, KernelLaunch};

use crate::acl::call::{Call, Prepared};
use crate::acl::context::Current;
use crate::acl::faults::Mark;
use crate::acl::handles::Stream;
use crate::acl::status::{AclResult, Status};
use crate::lower::NpuKernel;
use crate::runs::executable::NpuExecutable;
use crate::runs::queue::{Kit, Lane};
use crate::runs::timer::Tick;

/// The event of a kit that forks and joins streams. The others serve a program's waits.
const FORK: usize = 0;

/// Why queueing stopped.
pub(crate) enum Stop {
    /// A call failed, on behalf of this task if there is one.
    Call(Option<usize>, Status),
    Other(Error),
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Call(None, status)
    }
}

/// What is known about reusing a task's executor.
#[derive(Default)]
pub(crate) enum Reuse {
    #[default]
    Unasked,
    Granted(Prepared),
    Refused,
}

/// Told of each task as it is queued.
pub(crate) trait Hooks {
    fn marked(&mut self, mark: Mark);

    fn tick(&mut self, _task: usize, _tick: Tick, _stream: &Stream) -> AclResult {
        Ok(())
    }

    fn passing(&mut self, _task: usize, _side: Side, _stream: &Stream) -> Result<(), Stop> {
        Ok(())
    }

    /// Carries out a task that the host drives.
    ///
    /// # Safety
    ///
    /// As for `Issuer::issue`.
    unsafe fn drive(&mut self, _task: usize, _lane: &mut Lane) -> Result<(), Stop> {
        unreachable!("a program with such a task is not captured")
    }
}

pub(crate) struct Issuer<'a> {
    pub cx: &'a Current<'a>,
    pub executable: &'a NpuExecutable,
    pub bases: &'a [usize],
    /// Where checked values are copied to, and the kind of that copy.
    pub checked_values: (usize, aclrtMemcpyKind),
    /// One per task. With `None`, every executor is made afresh.
    pub executors: Option<&'a mut [Reuse]>,
}

impl Issuer<'_> {
    /// The address and length of one of a task's slots.
    fn span(&self, task: usize, slot: usize) -> (usize, usize) {
        let arg = &self.executable.program.args_of(task)[slot];
        (self.bases[arg.region] + arg.offset, arg.len)
    }

    /// Queues `tasks` after all that is on lane 0, which then waits for them all.
    ///
    /// # Safety
    ///
    /// The memory under `bases` and `checked_values` stays valid until the tasks have run.
    pub unsafe fn issue(
        &mut self,
        tasks: Range<usize>,
        kit: &mut Kit,
        hooks: &mut dyn Hooks,
    ) -> Result<(), Stop> {
        let (cx, mut forked) = (self.cx, Vec::new());
        let mut queue = || {
            let mut sides: Vec<_> = tasks
                .clone()
                .map(|task| self.executable.lane_of(task))
                .filter(|&lane| lane != 0)
                .collect();
            sides.sort_unstable();
            sides.dedup();
            if !sides.is_empty() {
                kit.lanes[0].stream.record(cx, &kit.events[FORK])?;
            }
            for lane in sides {
                kit.lanes[lane].stream.wait_for(cx, &kit.events[FORK])?;
                forked.push(lane);
            }
            // SAFETY: the caller's promise.
            tasks
                .clone()
                .try_for_each(|task| unsafe { self.issue_task(task, tasks.start, kit, hooks) })
        };
        let queued = queue();
        // Even after a failure, since a capture cannot end with a stream left out.
        let joined = forked.into_iter().try_for_each(|lane| {
            kit.lanes[lane].stream.record(cx, &kit.events[FORK])?;
            kit.lanes[0].stream.wait_for(cx, &kit.events[FORK])
        });
        queued.and(joined.map_err(Stop::from))
    }

    /// # Safety
    ///
    /// As for `issue`.
    unsafe fn issue_task(
        &mut self,
        task: usize,
        first: usize,
        kit: &mut Kit,
        hooks: &mut dyn Hooks,
    ) -> Result<(), Stop> {
        let (cx, executable) = (self.cx, self.executable);
        let (lane, events) = (&mut kit.lanes[executable.lane_of(task)], &kit.events);
        let failed = |status| Stop::Call(Some(task), status);
        hooks.tick(task, Tick::Begun, &lane.stream).map_err(failed)?;
        // Tasks before `first` were joined before this stretch was forked.
        for &awaited in
            executable.program.tasks[task].waits.iter().filter(|&&awaited| awaited >= first)
        {
            let event = executable.event_of[awaited].expect("an awaited task has an event");
            lane.stream.wait_for(cx, &events[event]).map_err(failed)?;
        }
        hooks.tick(task, Tick::Awaited, &lane.stream).map_err(failed)?;
        hooks.passing(task, Side::Before, &lane.stream)?;
        hooks.tick(task, Tick::Observed, &lane.stream).map_err(failed)?;
        if !matches!(*executable.kernels[task], NpuKernel::Call(_)) {
            hooks.tick(task, Tick::Prepared, &lane.stream).map_err(failed)?;
        }
        match &*executable.kernels[task] {
            NpuKernel::Nothing => {}
            NpuKernel::Check(_) => {
                let (target, kind) = self.checked_values;
                for (arg, offset) in
                    executable.program.args_of(task).iter().zip(&executable.check_offsets[&task])
                {
                    let source = self.bases[arg.region] + arg.offset;
                    // SAFETY: both are aligned pieces of memory that the caller keeps valid.
                    unsafe { lane.stream.copy(cx, target + offset, source, arg.len, kind) }
                        .map_err(failed)?;
                }
            }
            NpuKernel::Call(call) => {
                // SAFETY: the caller's promise.
                unsafe { self.launch(task, call, &lane.stream, hooks) }.map_err(failed)?;
                lane.mark(cx, task)
                    .map_err(failed)?
                    .into_iter()
                    .for_each(|mark| hooks.marked(mark));
            }
            &NpuKernel::Memcpy(kind) => {
                let [(from, len), (to, _)] = [0, 1].map(|slot| self.span(task, slot));
                // SAFETY: the caller's promise. The operator has checked the target's capacity.
                unsafe { lane.stream.copy(cx, to, from, len, kind) }.map_err(failed)?;
            }
            NpuKernel::Custom { task: custom, functions } => match &custom.body {
                Body::Nothing => {}
                Body::Launch(KernelLaunch { block_dim, args, cleared }) => {
                    // SAFETY: the caller's promise, and the run holds the executable.
                    unsafe {
                        for (address, len) in cleared.iter().map(|&slot| self.span(task, slot)) {
                            lane.stream.clear(cx, address, len).map_err(failed)?;
                        }
                        let launch = |args: &mut [u8]| {
                            functions[0].launch(cx, &lane.stream, *block_dim, args)
                        };
                        args.with_addresses(|slot| self.span(task, slot).0, launch)
                            .map_err(failed)?;
                    }
                    lane.mark(cx, task)
                        .map_err(failed)?
                        .into_iter()
                        .for_each(|mark| hooks.marked(mark));
                }
                // SAFETY: the caller's promise.
                Body::Driven(_) => unsafe { hooks.drive(task, lane) }?,
            },
        }
        hooks.tick(task, Tick::Launched, &lane.stream).map_err(failed)?;
        // Before the event, so that no other stream can overwrite what an observer is copying.
        hooks.passing(task, Side::After, &lane.stream)?;
        hooks.tick(task, Tick::Done, &lane.stream).map_err(failed)?;
        executable.event_of[task]
            .map_or(Ok(()), |event| lane.stream.record(cx, &events[event]).map_err(failed))
    }

    /// # Safety
    ///
    /// As for `issue`.
    unsafe fn launch(
        &mut self,
        task: usize,
        call: &Call,
        stream: &Stream,
        hooks: &mut dyn Hooks,
    ) -> AclResult {
        let (cx, args) = (self.cx, self.executable.program.args_of(task));
        let address_of = |slot: usize| self.bases[args[slot].region] + args[slot].offset;
        let scratch = args.iter().position(|arg| arg.role == Role::Scratch);
        let scratch = scratch.map_or((0, 0), |slot| (address_of(slot), args[slot].len));
        let mut single_use = Reuse::Refused;
        let reuse =
            self.executors.as_mut().map_or(&mut single_use, |executors| &mut executors[task]);
        // Taken out, so that an executor which fails is dropped and not used again.
        let (mut prepared, keep) = match std::mem::take(reuse) {
            Reuse::Granted(mut prepared) => {
                prepared.rebind(cx, call, address_of).map(|()| (prepared, true))?
            }
            known => {
                let mut prepared = call.prepare(cx, address_of)?;
                let keep = matches!(known, Reuse::Unasked) && prepared.make_repeatable(cx, call);
                (prepared, keep)
            }
        };
        hooks.tick(task, Tick::Prepared, stream)?;
        // SAFETY: the addresses come from a verified plan over memory that the caller keeps valid.
        unsafe { prepared.launch(cx, call, scratch, stream) }?;
        *reuse = if keep { Reuse::Granted(prepared) } else { Reuse::Refused };
        Ok(())
    }
}
