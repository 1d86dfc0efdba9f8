//! The objects behind handles, and the tasks on streams.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;
use std::time::Instant;

use ar_acl_sys::*;
use libloading::Library;

use crate::heap::Span;
use crate::operators::{Number, Operands, View};
use crate::refusal::{Handle, Refusal};

/// A point on a stream, and when the stream passed it.
pub type Token = Arc<Mutex<Option<Instant>>>;

#[derive(Clone)]
pub enum Task {
    Kernel(Arc<Kernel>),
    Launch(Arc<Launch>),
    Set(Span, u8),
    /// The target, then the source.
    Copy([Span; 2]),
    Host(unsafe extern "C" fn(*mut c_void), usize),
    Record(Token),
    Wait(Token),
    Replay(Handle),
}

impl Task {
    pub fn spans(&self) -> &[Span] {
        match self {
            Self::Kernel(kernel) => &kernel.spans,
            Self::Launch(launch) => &launch.spans,
            Self::Set(span, _) => std::slice::from_ref(span),
            Self::Copy(spans) => spans,
            _ => &[],
        }
    }
}

#[derive(Default)]
pub struct Stream {
    pub context: Handle,
    pub id: u32,
    /// Each task with its id.
    pub queue: VecDeque<(Task, u32)>,
    pub last_id: u32,
    /// The latest failure, until a synchronisation of the stream reports it.
    pub error: Option<Refusal>,
    /// The capture that its tasks go into.
    pub capture: Option<Handle>,
    /// For a stream of a capture that is being replayed, the stream that the replay is on.
    pub replayed_for: Option<Handle>,
}

pub struct Event {
    pub context: Handle,
    pub can_be_awaited: bool,
    pub is_timed: bool,
    /// Its latest record. One that was never recorded counts as complete.
    pub record: Option<Record>,
}

#[derive(Clone)]
pub struct Record {
    pub token: Token,
    pub stream: Handle,
    pub capture: Option<Handle>,
}

pub struct Capture {
    pub origin: Handle,
    pub thread: ThreadId,
    pub mode: aclmdlRICaptureMode,
    /// For each stream that takes part, the one that its tasks go onto.
    pub lanes: BTreeMap<Handle, Stream>,
    /// Streams with tasks that no other has waited for.
    pub unjoined: BTreeSet<Handle>,
    pub is_invalid: bool,
}

pub struct Model {
    pub lanes: Vec<Stream>,
}

impl Model {
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.lanes.iter().flat_map(|lane| &lane.queue).map(|(task, _)| task)
    }

    pub fn uses(&self, block: (usize, Handle)) -> bool {
        self.tasks().flat_map(Task::spans).any(|span| span.block == block)
    }
}

#[derive(Clone)]
pub enum Descriptor {
    Tensor(View),
    Scalar(Number),
    Ints(Vec<i64>),
    /// The list owns them.
    Tensors(Vec<Handle>),
}

pub struct Executor {
    pub operator: Operator,
    pub operands: Operands,
    /// The descriptor of each tensor, which has to outlive the executor.
    pub tensors: Vec<Handle>,
    pub workspace_size: usize,
    pub is_repeatable: bool,
    pub was_asked_to_repeat: bool,
}

/// A queued operator.
pub struct Kernel {
    pub operator: Operator,
    pub operands: Operands,
    /// Each tensor with its padding, then the workspace if there is one.
    pub spans: Vec<Span>,
    pub saturates: bool,
}

pub struct Binary {
    pub library: Library,
    pub bytes: Vec<u8>,
    pub context: Handle,
    pub is_ai_cpu: bool,
}

#[derive(Clone, Copy)]
pub struct Function {
    pub binary: Handle,
    pub address: usize,
}

/// The runtime has one for each thread, and beginning another spoils it.
pub struct ArgList {
    pub function: Handle,
    pub bytes: Vec<u8>,
    pub count: usize,
    pub is_final: bool,
    pub thread: ThreadId,
}

/// A queued launch.
pub struct Launch {
    pub function: Function,
    pub block_dim: u32,
    /// With host addresses in place of the device's.
    pub args: Vec<u8>,
    /// From each address to the end of its block.
    pub spans: Vec<Span>,
}
