//! Runs queued tasks, in an order that the seed chooses among those that the waits allow.

use std::time::{Duration, Instant};

use ar_acl_sys::*;

use crate::objects::{Task, Token};
use crate::state::*;

/// What `aclrtExceptionInfo` points to.
#[derive(Clone, Copy)]
struct FaultInfo {
    device: u32,
    stream: u32,
    task: u32,
    code: u32,
}

fn as_callback(callback: impl FnOnce()) {
    IN_CALLBACK.set(true);
    callback();
    IN_CALLBACK.set(false);
}

/// Runs tasks until `goal` is passed, and leaves the rest queued.
pub fn run_until(goal: &Token) -> Outcome {
    loop {
        // One task at a time, so that other threads can queue more meanwhile.
        let mut sim = sim();
        if lock(goal).is_some() {
            return Ok(());
        } else if sim.controls.is_on_for("paused", "") {
            drop(sim);
            std::thread::sleep(Duration::from_millis(1));
        } else {
            sim.step()?;
        }
    }
}

impl Sim {
    fn step(&mut self) -> Outcome {
        let ready = self.streams.iter().filter(|(_, stream)| match stream.queue.front() {
            Some((Task::Wait(token), _)) => lock(token).is_some(),
            next => next.is_some(),
        });
        let ready: Vec<_> = ready.map(|(&handle, _)| handle).collect();
        // Staying on one stream for a while lets it get far ahead of the others.
        if !ready.contains(&self.running) || self.controls.random.u8(..4) == 0 {
            let chosen = self.controls.random.choice(ready);
            self.running = chosen.ok_or_else(|| {
                violation(ACL_ERROR_RT_PARAM_INVALID, "the streams are deadlocked")
            })?;
        }
        let handle = self.running;
        let Some((task, id)) =
            self.streams.get_mut(&handle).and_then(|stream| stream.queue.pop_front())
        else {
            return Ok(());
        };
        if let Err(fault) = self.execute(handle, task) {
            self.report(handle, id, fault);
        }
        self.streams.retain(|_, stream| stream.replayed_for.is_none() || !stream.queue.is_empty());
        Ok(())
    }

    fn execute(&mut self, stream: Handle, task: Task) -> Outcome {
        task.spans().iter().try_for_each(|span| self.memory.check_live(span))?;
        match task {
            Task::Kernel(kernel) if self.controls.is_on_for("idle", kernel.operator.name()) => {}
            Task::Kernel(kernel) => {
                // SAFETY: every span is live, and the lock keeps all other tasks out.
                return self.controls.count_kernel().and_then(|()| unsafe { kernel.run() });
            }
            Task::Launch(launch) => {
                self.controls.count_kernel()?;
                // SAFETY: as above.
                return unsafe { self.run_launch(&launch) };
            }
            // SAFETY: as above.
            Task::Set(span, value) => unsafe { span.on_host().write_bytes(value, span.len) },
            // SAFETY: as above.
            Task::Copy([to, from]) => unsafe { from.on_host().copy_to(to.on_host(), to.len) },
            // SAFETY: this is the function and the data that the caller queued.
            Task::Host(function, data) => as_callback(|| unsafe { function(data as _) }),
            Task::Record(token) => *lock(&token) = Some(Instant::now()),
            Task::Wait(_) => {}
            Task::Replay(model) => return self.start_replay(stream, model),
        }
        Ok(())
    }

    /// Later tasks still run, and a later fault replaces this one on its stream.
    fn report(&mut self, handle: Handle, task: u32, mut fault: Refusal) {
        let stream = &self.streams[&handle];
        let device = self.contexts.get(&stream.context).copied().unwrap_or(0);
        let mut info = FaultInfo { device, stream: stream.id, task, code: fault.code as u32 };
        if stream.replayed_for.is_some() {
            fault.code = ACL_ERROR_RT_MODEL_EXECUTE;
        }
        self.streams
            .entry(stream.replayed_for.unwrap_or(handle))
            .and_modify(|owner| owner.error = Some(fault));
        for callback in self.fault_callbacks.iter().chain(&self.only_fault_callback) {
            // SAFETY: the info outlives the call.
            as_callback(|| unsafe { callback((&raw mut info).cast()) });
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetExceptionInfoCallback(callback: aclrtExceptionInfoCallback) -> aclError {
    call("aclrtSetExceptionInfoCallback", |sim| {
        sim.only_fault_callback = Some(callback);
        Ok(())
    })
}

/// No release up to 9.1 has this symbol, so it is exported under another name.
#[unsafe(export_name = "aclsimAddFaultCallback")]
pub extern "C" fn aclrtExceptionInfoCallbackRegister(
    callback: aclrtExceptionInfoCallback,
) -> aclError {
    call("aclrtExceptionInfoCallbackRegister", |sim| {
        sim.fault_callbacks.push(callback);
        Ok(())
    })
}

macro_rules! getters {
    ($($name:ident: $field:ident;)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(info: *const aclrtExceptionInfo) -> u32 {
            // SAFETY: the caller is a callback, and passes what it was given.
            unsafe { (*info.cast::<FaultInfo>()).$field }
        }
    )+};
}

getters! {
    aclrtGetDeviceIdFromExceptionInfo: device;
    aclrtGetStreamIdFromExceptionInfo: stream;
    aclrtGetTaskIdFromExceptionInfo: task;
    aclrtGetErrorCodeFromExceptionInfo: code;
}
