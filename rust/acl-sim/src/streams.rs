//! Streams and events. Nothing that is queued runs until somebody waits for it.

use std::ffi::c_void;

use ar_acl_sys::*;

use crate::objects::{Event, Record, Stream, Task, Token};
use crate::scheduler::run_until;
use crate::state::*;

const MAX_STREAMS: i64 = 1984;
/// That of the smallest chips.
const MAX_EVENTS: usize = 1023;

impl Sim {
    /// The stream, which must be of the current context.
    pub fn own_stream(&mut self, stream: aclrtStream) -> Outcome<&mut Stream> {
        let (context, _) = self.context()?;
        if stream.is_null() {
            return Err(refuse(ACL_ERROR_INVALID_PARAM, "the default stream is not simulated"));
        }
        let stream = self.streams.get_mut(&(stream as Handle)).ok_or_else(|| stale("stream"))?;
        if stream.context != context {
            return Err(refuse(ACL_ERROR_RT_STREAM_CONTEXT, "the stream is another context's"));
        }
        Ok(stream)
    }

    /// An id from the pool that a device's streams and captures share.
    pub fn new_stream(&mut self, context: Handle) -> Outcome<Stream> {
        let direct = self.streams.values().filter(|stream| stream.replayed_for.is_none());
        let stored = self.models.values().flat_map(|model| &model.lanes);
        let capturing = self.captures.values().flat_map(|capture| capture.lanes.values());
        let used = direct.chain(stored).chain(capturing).filter(|x| x.context == context).count();
        if used as i64 >= self.controls.setting("streams").unwrap_or(MAX_STREAMS) {
            return Err(refuse(ACL_ERROR_RT_NO_STREAM_RESOURCE, "every stream is in use"));
        }
        Ok(Stream { context, id: (self.new_handle() / 16 % (1 << 31)) as u32, ..Stream::default() })
    }

    /// Queues or captures a task that takes up `ids` task ids, of which it has the first.
    pub fn enqueue(&mut self, handle: aclrtStream, task: Task, ids: u32) -> Outcome {
        let stream = match self.own_stream(handle)?.capture {
            Some(capture) => self.capturing_lane(capture, handle as Handle)?,
            None => self.own_stream(handle)?,
        };
        stream.queue.push_back((task, stream.last_id.wrapping_add(1)));
        stream.last_id = stream.last_id.wrapping_add(ids);
        LAST_TASK.set(stream.last_id);
        Ok(())
    }

    fn event(&mut self, event: aclrtEvent) -> Outcome<&mut Event> {
        self.context()?;
        self.events.get_mut(&(event as Handle)).ok_or_else(|| stale("event"))
    }

    /// A token that is reached once the stream has run all that it has now.
    fn mark_end(&mut self, handle: aclrtStream) -> Outcome<Token> {
        if let Some(capture) = self.own_stream(handle)?.capture {
            return Err(self.invalidate(
                capture,
                ACL_ERROR_RT_STREAM_CAPTURED,
                "the stream is capturing",
            ));
        }
        let token = Token::default();
        self.own_stream(handle)?.queue.push_back((Task::Record(token.clone()), 0));
        Ok(token)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateStream(out: *mut aclrtStream) -> aclError {
    let make = |sim: &mut Sim| {
        let mut stream = sim.new_stream(sim.context()?.0)?;
        // Ids wrap on a real stream too, only later.
        stream.last_id = u32::MAX - sim.controls.random.u32(..200);
        let handle = sim.new_handle();
        sim.streams.insert(handle, stream);
        Ok(handle)
    };
    // SAFETY: the caller passes a place for the result.
    unsafe { create("aclrtCreateStream", out, make) }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStream(stream: aclrtStream) -> aclError {
    release("aclrtDestroyStream", |sim| {
        let Stream { queue, capture, .. } = sim.own_stream(stream)?;
        if !queue.is_empty() || capture.is_some() {
            return Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                "a stream is destroyed while it has work",
            ));
        }
        sim.streams.remove(&(stream as Handle));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtStreamGetId(stream: aclrtStream, id: *mut i32) -> aclError {
    // SAFETY: the caller passes a place for the result.
    call("aclrtStreamGetId", |sim| unsafe { put(id, sim.own_stream(stream)?.id as i32) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtGetThreadLastTaskId(id: *mut u32) -> aclError {
    // SAFETY: the caller passes a place for the result.
    call("aclrtGetThreadLastTaskId", |_| unsafe { put(id, LAST_TASK.get()) })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError {
    const NAME: &str = "aclrtSynchronizeStream";
    let end = enter(NAME, |sim, injected| injected.and_then(|()| sim.mark_end(stream)));
    let take_error = |()| sim().own_stream(stream)?.error.take().map_or(Ok(()), Err);
    status(NAME, end.and_then(|end| run_until(&end)).and_then(take_error))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtLaunchHostFunc(
    stream: aclrtStream,
    function: unsafe extern "C" fn(*mut c_void),
    data: *mut c_void,
) -> aclError {
    call("aclrtLaunchHostFunc", |sim| sim.enqueue(stream, Task::Host(function, data as usize), 1))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtCreateEventExWithFlag(out: *mut aclrtEvent, flag: u32) -> aclError {
    let make = |sim: &mut Sim| {
        let (context, _) = sim.context()?;
        if flag == 0 {
            return Err(refuse(ACL_ERROR_RT_PARAM_INVALID, "the flag is 0"));
        } else if sim.events.len() >= MAX_EVENTS {
            return Err(refuse(ACL_ERROR_RT_NO_EVENT_RESOURCE, "every event is in use"));
        }
        let handle = sim.new_handle();
        sim.events.insert(
            handle,
            Event {
                context,
                can_be_awaited: flag & ACL_EVENT_SYNC != 0,
                is_timed: flag & ACL_EVENT_TIME_LINE != 0,
                record: None,
            },
        );
        Ok(handle)
    };
    // SAFETY: the caller passes a place for the result.
    unsafe { create("aclrtCreateEventExWithFlag", out, make) }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyEvent(event: aclrtEvent) -> aclError {
    release("aclrtDestroyEvent", |sim| {
        sim.event(event)?;
        sim.events.remove(&(event as Handle));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtResetEvent(_: aclrtEvent, _: aclrtStream) -> aclError {
    call("aclrtResetEvent", |_| {
        Err(refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "an Ex event cannot be reset"))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError {
    call("aclrtRecordEvent", |sim| {
        sim.event(event)?;
        let record = Record {
            token: Token::default(),
            stream: stream as Handle,
            capture: sim.own_stream(stream)?.capture,
        };
        sim.enqueue(stream, Task::Record(record.token.clone()), 1)?;
        sim.event(event)?.record = Some(record);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError {
    call("aclrtStreamWaitEvent", |sim| {
        let Event { can_be_awaited, record, .. } = sim.event(event)?;
        if !*can_be_awaited {
            return Err(refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the event lacks ACL_EVENT_SYNC"));
        }
        // The real library lets this pass, which hides a missing record.
        let record = record.clone().ok_or_else(|| {
            violation(ACL_ERROR_RT_PARAM_INVALID, "a wait for an event that was never recorded")
        })?;
        sim.follow_into_capture(stream, &record)?;
        if sim.controls.is_on_for("ignore_waits", "") {
            return Ok(());
        }
        sim.enqueue(stream, Task::Wait(record.token), 1)
    })
}

/// As on a device that goes on after a failure, this reports no kernel's fault.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError {
    const NAME: &str = "aclrtSynchronizeEvent";
    let record =
        enter(NAME, |sim, injected| injected.and_then(|()| Ok(sim.event(event)?.record.clone())));
    let wait = |record: Option<Record>| match record {
        Some(Record { capture: Some(_), .. }) => {
            Err(refuse(ACL_ERROR_RT_EVENT_CAPTURED, "the event is captured"))
        }
        Some(record) => run_until(&record.token),
        None => Ok(()),
    };
    status(NAME, record.and_then(wait))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtEventElapsedTime(
    ms: *mut f32,
    start: aclrtEvent,
    end: aclrtEvent,
) -> aclError {
    call("aclrtEventElapsedTime", |sim| {
        let mut passed = |event| {
            let event = sim.event(event)?;
            let record = event.record.as_ref().filter(|_| event.is_timed);
            let passed =
                record.and_then(|record| lock(&record.token).map(|time| (record.stream, time)));
            passed.ok_or_else(|| {
                violation(ACL_ERROR_RT_PARAM_INVALID, "an event is not timed, or not complete")
            })
        };
        let (start, end) = (passed(start)?, passed(end)?);
        if start.0 != end.0 {
            return Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                "the events are on different streams",
            ));
        }
        // SAFETY: the caller passes a place for the result.
        unsafe { put(ms, (end.1 - start.1).as_secs_f32() * 1e3) }
    })
}
