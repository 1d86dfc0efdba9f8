//! Capture and replay. A capture's tasks go onto streams of its own, with their own ids.

use std::sync::Arc;
use std::thread::{self};

use ar_acl_sys::*;

use crate::objects::{Capture, Model, Record, Stream, Task, Token};
use crate::state::*;

impl Sim {
    /// Refuses a call and spoils the capture that it was made in.
    pub fn invalidate(&mut self, capture: Handle, code: i32, message: &str) -> Refusal {
        self.captures.entry(capture).and_modify(|capture| capture.is_invalid = true);
        refuse(code, message)
    }

    /// For calls that act at once, which a capture's mode may forbid.
    pub fn forbid_during_capture(&mut self) -> Outcome {
        let forbids = |capture: &Capture| match capture.mode {
            ACL_MODEL_RI_CAPTURE_MODE_GLOBAL => true,
            ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL => capture.thread == thread::current().id(),
            _ => false,
        };
        match self.captures.iter().find(|(_, capture)| forbids(capture)) {
            Some((&capture, _)) => Err(self.invalidate(
                capture,
                ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
                "not allowed during a capture",
            )),
            None => Ok(()),
        }
    }

    pub fn capturing_lane(&mut self, capture: Handle, stream: Handle) -> Outcome<&mut Stream> {
        let capture = self.captures.get_mut(&capture).filter(|capture| !capture.is_invalid);
        let capture = capture.ok_or_else(|| {
            refuse(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, "the capture is spoilt")
        })?;
        capture.unjoined.insert(stream);
        capture.lanes.get_mut(&stream).ok_or_else(|| stale("stream"))
    }

    fn join(&mut self, capture: Handle, stream: aclrtStream) -> Outcome {
        let lane = self.new_stream(self.context()?.0)?;
        self.captures
            .entry(capture)
            .and_modify(|capture| drop(capture.lanes.insert(stream as Handle, lane)));
        self.own_stream(stream).map(|stream| stream.capture = Some(capture))
    }

    /// A stream that waits for a captured record becomes part of that capture.
    pub fn follow_into_capture(&mut self, stream: aclrtStream, record: &Record) -> Outcome {
        let handle = match (self.own_stream(stream)?.capture, record.capture) {
            (None, None) => return Ok(()),
            (None, Some(theirs)) if self.captures.contains_key(&theirs) => {
                self.join(theirs, stream).map(|()| theirs)?
            }
            (Some(ours), Some(theirs)) if ours == theirs => ours,
            _ => {
                return Err(violation(
                    ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                    "a wait crosses the edge of a capture",
                ));
            }
        };
        self.captures.entry(handle).and_modify(|capture| {
            let last = capture.lanes[&record.stream].queue.back();
            if matches!(last, Some((Task::Record(token), _)) if Arc::ptr_eq(token, &record.token)) {
                capture.unjoined.remove(&record.stream);
            }
        });
        Ok(())
    }

    /// Sets a model's streams going, and holds `owner` back until they have all ended.
    pub fn start_replay(&mut self, owner: Handle, model: Handle) -> Outcome {
        let model = self.models.get(&model).ok_or_else(|| stale("model"))?;
        for task in model.tasks() {
            if let Task::Record(token) = task {
                *lock(token) = None;
            }
        }
        let copy = |lane: &Stream| Stream {
            context: lane.context,
            id: lane.id,
            queue: lane.queue.clone(),
            replayed_for: Some(owner),
            ..Stream::default()
        };
        for mut lane in model.lanes.iter().map(copy).collect::<Vec<_>>() {
            let (end, handle) = (Token::default(), self.new_handle());
            lane.queue.push_back((Task::Record(end.clone()), 0));
            self.streams
                .entry(owner)
                .and_modify(|owner| owner.queue.push_front((Task::Wait(end), 0)));
            self.streams.insert(handle, lane);
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRICaptureBegin(stream: aclrtStream, mode: aclmdlRICaptureMode) -> aclError {
    call("aclmdlRICaptureBegin", |sim| {
        if sim.own_stream(stream)?.capture.is_some() {
            return Err(refuse(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is capturing"));
        }
        let (handle, origin, thread) = (sim.new_handle(), stream as Handle, thread::current().id());
        let (lanes, unjoined) = Default::default();
        sim.captures
            .insert(handle, Capture { origin, thread, mode, lanes, unjoined, is_invalid: false });
        sim.join(handle, stream).inspect_err(|_| drop(sim.captures.remove(&handle)))
    })
}

/// A capture that fails to end is lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclmdlRICaptureEnd(stream: aclrtStream, out: *mut aclmdlRI) -> aclError {
    const NAME: &str = "aclmdlRICaptureEnd";
    let end = |sim: &mut Sim, injected: Outcome| {
        let not_capturing =
            || refuse(ACL_ERROR_RT_STREAM_NOT_CAPTURED, "no capture began on this stream");
        let handle = sim
            .own_stream(stream)?
            .capture
            .filter(|handle| sim.captures[handle].origin == stream as Handle);
        let (handle, capture) = handle
            .and_then(|handle| sim.captures.remove_entry(&handle))
            .ok_or_else(not_capturing)?;
        for member in capture.lanes.keys() {
            sim.streams.entry(*member).and_modify(|member| member.capture = None);
        }
        injected?;
        if capture.is_invalid {
            return Err(refuse(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, "the capture is spoilt"));
        } else if capture.mode != ACL_MODEL_RI_CAPTURE_MODE_RELAXED
            && capture.thread != thread::current().id()
        {
            return Err(refuse(
                ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD,
                "another thread began the capture",
            ));
        } else if capture.unjoined.iter().any(|&member| member != capture.origin) {
            return Err(refuse(ACL_ERROR_RT_STREAM_UNJOINED, "a stream has not joined back"));
        }
        // SAFETY: the caller passes a place for the result.
        unsafe { put(out, handle as _) }?;
        sim.models.insert(handle, Model { lanes: capture.lanes.into_values().collect() });
        Ok(())
    };
    status(NAME, enter(NAME, end))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIExecuteAsync(model: aclmdlRI, stream: aclrtStream) -> aclError {
    call("aclmdlRIExecuteAsync", |sim| {
        sim.models.get(&(model as Handle)).ok_or_else(|| stale("model"))?;
        if let Some(capture) = sim.own_stream(stream)?.capture {
            return Err(sim.invalidate(
                capture,
                ACL_ERROR_RT_STREAM_CAPTURED,
                "the stream is capturing",
            ));
        }
        sim.enqueue(stream, Task::Replay(model as Handle), 1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclmdlRIDestroy(model: aclmdlRI) -> aclError {
    release("aclmdlRIDestroy", |sim| {
        sim.context()?;
        let lanes = sim.models.remove(&(model as Handle)).ok_or_else(|| stale("model"))?.lanes;
        if sim.streams.values().any(|stream| lanes.iter().any(|lane| lane.id == stream.id)) {
            return Err(violation(
                ACL_ERROR_RT_PARAM_INVALID,
                "a model is destroyed while it runs",
            ));
        }
        Ok(())
    })
}
