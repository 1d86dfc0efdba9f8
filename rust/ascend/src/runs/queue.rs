//! A device's streams, and the thread that sees its runs to their end.
//!
//! Every run forks from stream 0 and joins it again, so runs follow one another on the device with
//! no further events.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ar_acl_sys::Library;
use ar_core::Result;
use ar_core::sync::{Monitor, lock, spawn};
use crossbeam_channel::Sender;

use crate::acl::allocator::Allocator;
use crate::acl::context::{Context, Current};
use crate::acl::faults::Mark;
use crate::acl::handles::{DeviceBlock, Event, PinnedBlock, Stream};
use crate::acl::status::{AclResult, acl};
use crate::runs::capture::Captures;
use crate::runs::run::NpuRun;

pub(crate) struct Lane {
    pub stream: Arc<Stream>,
    pub id: Option<u32>,
    /// The id of the last kernel that was queued on it.
    pub last_task: Option<u32>,
}

impl Lane {
    /// Tells which device tasks the thread's last launch became, if this release can trace faults.
    pub fn mark(&mut self, cx: &Current, task: usize) -> AclResult<Option<Mark>> {
        let (Some(stream), mut last) = (self.id, 0) else { return Ok(None) };
        // SAFETY: `last` is writable.
        unsafe { acl!(cx.functions, optional aclrtGetThreadLastTaskId(&mut last)) }?;
        Ok(Some(Mark { task, stream, after: self.last_task.replace(last), last }))
    }
}

/// Streams and events that plans take turns to use. They are made on first need.
#[derive(Default)]
pub(crate) struct Kit {
    pub lanes: Vec<Lane>,
    pub events: Vec<Event>,
}

impl Kit {
    pub fn grow_to(&mut self, cx: &Current, lanes: usize, events: usize) -> AclResult {
        while self.lanes.len() < lanes {
            let stream = Arc::new(Stream::new(cx)?);
            self.lanes.push(Lane { id: stream.id(cx)?, stream, last_task: None });
        }
        while self.events.len() < events {
            self.events.push(Event::new(cx)?);
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Kits {
    pub live: Kit,
    /// A stream that is capturing may not be synchronised, and earlier runs' streams have to be.
    pub capturing: Kit,
}

pub(crate) struct Queue {
    // Dropped first: a capture must not outlive the memory that it uses.
    pub captures: Arc<Captures>,
    /// Held while a run is being queued.
    pub kits: Mutex<Kits>,
    pub device_memory: Arc<Allocator<DeviceBlock>>,
    pub pinned_memory: Arc<Allocator<PinnedBlock>>,
    /// Events for snapshots that are not in use, and the number that are.
    pub snapshot_events: Monitor<(Vec<Event>, usize)>,
    /// Oldest first, from before their first task is queued.
    pub unfinished: Mutex<VecDeque<Arc<NpuRun>>>,
    /// A stream reports an error once. Whoever may receive it holds this until it is passed on.
    pub settling: Mutex<()>,
    to_finish: Sender<Arc<NpuRun>>,
    pub context: Arc<Context>,
}

impl Queue {
    pub fn new(library: &'static Library, ordinal: u32) -> Result<Arc<Self>> {
        let context = Context::new(library, ordinal)?;
        let (to_finish, runs) = crossbeam_channel::unbounded::<Arc<NpuRun>>();
        // The thread holds nothing between runs, and ends when the queue is dropped.
        spawn(format!("ar-npu-{ordinal}"), move || runs.into_iter().for_each(|run| run.finish()))?;
        let captures = Arc::new(Captures::default());
        let users = Arc::downgrade(&captures);
        let before_free = move |block| {
            users.upgrade().into_iter().for_each(|users| users.forget_users_of(&block))
        };
        Ok(Arc::new(Self {
            captures,
            kits: Mutex::default(),
            device_memory: Allocator::new(&context, Box::new(before_free)),
            pinned_memory: Allocator::new(&context, Box::new(|_| {})),
            snapshot_events: Monitor::default(),
            unfinished: Mutex::default(),
            settling: Mutex::default(),
            to_finish,
            context,
        }))
    }

    pub fn begin(&self, run: &Arc<NpuRun>) {
        lock(&self.unfinished).push_back(run.clone());
    }

    /// Call once all of the run's tasks are queued, in the order of `begin`.
    pub fn finish_later(&self, run: &Arc<NpuRun>) {
        self.to_finish.send(run.clone()).expect("the thread outlives the queue");
    }
}
