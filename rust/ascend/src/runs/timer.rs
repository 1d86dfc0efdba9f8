//! A profiled run's times: the host's from its clock, and each kernel's from a pair of events.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ar_core::device::{Profiler, TaskTimes};

use crate::acl::context::Current;
use crate::acl::handles::{Event, Stream};
use crate::acl::status::AclResult;

/// Events are scarce, so past this many tasks the launch waits for the oldest one.
const MAX_PENDING: usize = 128;

/// The points of queueing one task, in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tick {
    Begun,
    Awaited,
    Observed,
    Prepared,
    Launched,
    Done,
}

/// A stream's first timed event, and the host's time when it was queued.
type Origin = (Arc<Event>, Instant);

struct Timed {
    times: TaskTimes,
    origin: Origin,
    events: [Arc<Event>; 2],
}

#[derive(Default)]
pub(crate) struct Timer {
    ticks: Vec<Instant>,
    events: Vec<Arc<Event>>,
    /// The stream id and task id of the kernel just queued.
    pub ids: Option<(u32, u32)>,
    origins: HashMap<usize, Origin>,
    pending: VecDeque<Timed>,
}

impl Timer {
    pub fn tick(
        &mut self,
        cx: &Current,
        profiler: &dyn Profiler,
        (task, kind): (usize, &'static str),
        tick: Tick,
        stream: &Stream,
    ) -> AclResult {
        self.ticks.push(Instant::now());
        if matches!(tick, Tick::Prepared | Tick::Launched) {
            let event = Arc::new(Event::timed(cx)?);
            stream.record(cx, &event)?;
            self.events.push(event);
        }
        if tick != Tick::Done {
            return Ok(());
        }
        let (ticks, events) = (std::mem::take(&mut self.ticks), std::mem::take(&mut self.events));
        let (&[begun, awaited, observed, prepared, launched, done], Ok(events)) =
            (&ticks[..], <[_; 2]>::try_from(events))
        else {
            unreachable!("every task passes every point");
        };
        let (stream_id, task_id) = self.ids.take().unzip();
        let times = TaskTimes {
            task,
            kind,
            stream_id,
            task_id,
            block_dim: None,
            start: prepared,
            awaiting: awaited - begun,
            prepare: prepared - observed,
            launch: launched - prepared,
            compute: Duration::ZERO,
            callback: (observed - awaited) + (done - launched),
        };
        let origin = self
            .origins
            .entry(stream.raw() as usize)
            .or_insert_with(|| (events[0].clone(), prepared))
            .clone();
        self.pending.push_back(Timed { times, origin, events });
        self.report(cx, profiler, MAX_PENDING)
    }

    /// Waits for the oldest tasks and reports them, until only `keep` are left.
    pub fn report(&mut self, cx: &Current, profiler: &dyn Profiler, keep: usize) -> AclResult {
        let due = self.pending.len().saturating_sub(keep);
        for Timed { times, origin, events: [started, ended] } in self.pending.drain(..due) {
            ended.synchronize(cx)?;
            let start = origin.1 + started.since(cx, &origin.0)?;
            profiler.record(TaskTimes { start, compute: ended.since(cx, &started)?, ..times });
        }
        Ok(())
    }
}
