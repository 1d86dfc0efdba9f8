//! Recording a program's launches once and replaying them.
//!
//! A capture holds its addresses, so it serves only runs whose bases are the same.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ar_acl_sys::*;
use ar_core::sync::lock;

use crate::acl::allocator::Lease;
use crate::acl::context::Current;
use crate::acl::faults::Mark;
use crate::acl::handles::{DeviceBlock, Model, Stream};
use crate::acl::status::Status;
use crate::runs::executable::NpuExecutable;
use crate::runs::issue::{Hooks, Issuer, Stop};
use crate::runs::queue::Kit;

/// Each capture takes streams from a pool that the whole device shares.
const MAX_CAPTURES: usize = 16;

/// What a task answers when it synchronises or copies from pageable memory, as a capture forbids.
pub(crate) const CANNOT_BE_CAPTURED: [i32; 7] = [
    ACL_ERROR_RT_STREAM_CAPTURED,
    ACL_ERROR_RT_EVENT_CAPTURED,
    ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
    ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC,
    ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED,
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
    ACLNN_ERR_RUNTIME_ERROR,
];

pub(crate) fn is_out_of_resources(status: &Status) -> bool {
    status.is_one_of(&[
        ACL_ERROR_RT_NO_STREAM_RESOURCE,
        ACL_ERROR_RT_NO_EVENT_RESOURCE,
        ACL_ERROR_RT_NO_MODEL_RESOURCE,
        ACL_ERROR_RT_NO_NOTIFY_RESOURCE,
        ACL_ERROR_RT_RESOURCE_ALLOC_FAIL,
        ACL_ERROR_RT_MEMORY_ALLOCATION,
        ACL_ERROR_RT_DEVICE_OOM,
    ])
}

pub(crate) enum Piece {
    Replayed(Model),
    /// A task that cannot be captured, which is launched between the captures around it.
    Launched(usize),
}

pub(crate) struct Capture {
    pub pieces: Vec<Piece>,
    /// Task ids inside a capture are those seen while making it, but stream ids are not.
    pub marks: Vec<Mark>,
    /// Replays follow one another on the device, so each run copies this out before the next.
    pub checked_values: Lease<DeviceBlock>,
    /// The streams that it was recorded on, which the vendor's examples destroy after it.
    streams: Vec<Arc<Stream>>,
}

impl Hooks for Vec<Mark> {
    fn marked(&mut self, mark: Mark) {
        self.push(mark);
    }
}

impl Capture {
    /// Nothing runs. The result is replayed only while the memory under `bases` is alive.
    pub fn record(
        cx: &Current,
        executable: &NpuExecutable,
        bases: &[usize],
        kit: &mut Kit,
    ) -> Result<Self, Stop> {
        let checked_values = executable.queue.device_memory.lease(executable.checked_bytes)?;
        let target = (checked_values.address(), ACL_MEMCPY_DEVICE_TO_DEVICE);
        let mut issuer = Issuer { cx, executable, bases, checked_values: target, executors: None };
        let mut capture =
            Self { pieces: Vec::new(), marks: Vec::new(), checked_values, streams: Vec::new() };
        let count = executable.program.tasks.len();
        let mut tasks = 0..count;
        while tasks.start < count {
            if tasks.is_empty() {
                capture.pieces.push(Piece::Launched(tasks.end));
                tasks = tasks.end + 1..count;
                continue;
            }
            match capture.add_segment(&mut issuer, tasks.clone(), kit) {
                Ok(()) => tasks.start = tasks.end,
                Err(Stop::Call(Some(task), status)) if status.is_one_of(&CANNOT_BE_CAPTURED) => {
                    tasks.end = task
                }
                Err(stop) => return Err(stop),
            }
        }
        Ok(capture)
    }

    fn add_segment(
        &mut self,
        issuer: &mut Issuer,
        tasks: Range<usize>,
        kit: &mut Kit,
    ) -> Result<(), Stop> {
        kit.grow_to(issuer.cx, issuer.executable.lane_count, issuer.executable.event_count)?;
        kit.lanes.iter_mut().for_each(|lane| lane.last_task = None);
        let (main, mut marks) = (kit.lanes[0].stream.clone(), Vec::new());
        // SAFETY: the tasks are stored, and run only when `Stream::replay` is given its promise.
        let model = main.capture(issuer.cx, || unsafe { issuer.issue(tasks, kit, &mut marks) });
        // Only the first stream is sure to have left a capture that failed.
        self.pieces.push(Piece::Replayed(model.inspect_err(|_| *kit = Kit::default())?));
        self.marks.extend(marks);
        self.streams.extend(kit.lanes.iter().map(|lane| lane.stream.clone()));
        Ok(())
    }
}

struct Entry {
    executable: u64,
    bases: Vec<usize>,
    capture: Arc<Capture>,
}

/// A device's captures, least recently used first. A run keeps its own alive until it ends.
#[derive(Default)]
pub(crate) struct Captures(Mutex<VecDeque<Entry>>);

impl Captures {
    pub fn find(&self, executable: u64, bases: &[usize]) -> Option<Arc<Capture>> {
        let mut entries = lock(&self.0);
        let at = entries
            .iter()
            .rposition(|entry| entry.executable == executable && entry.bases == bases)?;
        let entry = entries.remove(at)?;
        entries.push_back(entry);
        entries.back().map(|entry| entry.capture.clone())
    }

    pub fn insert(&self, executable: u64, bases: &[usize], capture: Arc<Capture>) {
        let mut entries = lock(&self.0);
        entries.push_back(Entry { executable, bases: bases.to_vec(), capture });
        let excess = entries.len().saturating_sub(MAX_CAPTURES);
        drop(entries);
        self.forget(|place, _| place < excess);
    }

    pub fn forget_all(&self) {
        self.forget(|_, _| true);
    }

    pub fn forget_executable(&self, executable: u64) {
        self.forget(|_, entry| entry.executable == executable);
    }

    /// Memory has to outlive the captures that use it.
    pub fn forget_users_of(&self, block: &Range<usize>) {
        self.forget(|_, entry| entry.bases.iter().any(|base| block.contains(base)));
    }

    fn forget(&self, goes: impl Fn(usize, &Entry) -> bool) {
        let mut entries = lock(&self.0);
        let (gone, kept): (Vec<_>, Vec<_>) =
            entries.drain(..).enumerate().partition(|(place, entry)| goes(*place, entry));
        entries.extend(kept.into_iter().map(|(_, entry)| entry));
        // Dropping a capture returns memory, which can lead back here.
        drop(entries);
        drop(gone);
    }
}
