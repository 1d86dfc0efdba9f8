//! What a user's operator asks of a device, for one set of shapes. Every device takes these alike.

use std::any::Any;
use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use crate::{DeviceMemory, Error, ForkSafe, Memory, Result};

pub const ADDRESS_BYTES: usize = 8;

/// One task. Its slots are the inputs that are present, the outputs, then scratch memory and the
/// tiling bytes, each if there are any.
pub struct CustomTask {
    pub scratch: usize,
    /// The parts of that which lie between its workspaces.
    pub scratch_gaps: Vec<Range<usize>>,
    /// The plan keeps these in the device's memory.
    pub tiling: Vec<u8>,
    /// The kernels that it calls. A device finds them at setup.
    pub functions: Vec<Function>,
    pub body: Body,
}

pub enum Body {
    /// Every output is empty.
    Nothing,
    /// One launch of the first function, which the host need not wait for.
    Launch(KernelLaunch),
    Driven(Box<dyn Driven>),
}

pub struct KernelLaunch {
    pub block_dim: u32,
    pub args: ArgBlock,
    /// The slots that are set to zero first, because the kernel accumulates into them.
    pub cleared: Vec<usize>,
}

impl CustomTask {
    pub fn nothing() -> Self {
        Self {
            scratch: 0,
            scratch_gaps: Vec::new(),
            tiling: Vec::new(),
            functions: Vec::new(),
            body: Body::Nothing,
        }
    }

    pub fn launch(&self) -> Option<&KernelLaunch> {
        if let Body::Launch(launch) = &self.body { Some(launch) } else { None }
    }

    /// Whether the host waits for the device in order to run it.
    pub fn stops_the_host(&self) -> bool {
        matches!(&self.body, Body::Driven(driven) if driven.reads_results())
    }
}

/// How a function takes its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convention {
    /// A table of addresses, once per block.
    AiCore,
    /// A packed head, the addresses, then private data.
    AiCpuHead,
    /// A descriptor that points to the addresses.
    AiCpuDescriptor,
}

#[derive(Clone)]
pub struct Function {
    pub binary: Arc<Binary>,
    pub entry: String,
    /// Selects the variant `<entry>_<key>`.
    pub tiling_key: Option<u64>,
    pub convention: Convention,
}

impl Function {
    pub fn symbol(&self) -> String {
        self.tiling_key.map_or_else(|| self.entry.clone(), |key| format!("{}_{key}", self.entry))
    }
}

/// A file of kernels, which the plans that use it load once between them.
pub struct Binary {
    path: PathBuf,
    loaded: ForkSafe<HashMap<usize, Weak<dyn Any + Send + Sync>>>,
}

impl Binary {
    /// `path` is absolute.
    pub fn new(path: PathBuf) -> Self {
        Self { path, loaded: ForkSafe::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What `load` gave for this `owner`, if that is still in use.
    pub fn loaded<T: Any + Send + Sync>(
        &self,
        owner: usize,
        load: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut loaded = self.loaded.lock();
        loaded.retain(|_, handle| handle.strong_count() > 0);
        if let Some(handle) = loaded.get(&owner).and_then(|known| known.upgrade()?.downcast().ok())
        {
            return Ok(handle);
        }
        let failed =
            |error: Error| error.within(format_args!("cannot load {}", self.path.display()));
        // Opening a pipe would wait for a writer.
        let handle = match self.path.metadata().map_err(Error::new).map_err(failed)? {
            found if found.is_file() => Arc::new(load(&self.path).map_err(failed)?),
            _ => return Err(failed(Error::new("it is not a regular file"))),
        };
        loaded.insert(owner, Arc::downgrade(&handle) as _);
        Ok(handle)
    }
}

/// What an address among a launch's arguments points into.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    Slot(usize),
    /// The arguments themselves.
    Args,
}

/// A launch's arguments, with the places where each run writes its addresses.
#[derive(Clone, Default)]
pub struct ArgBlock {
    bytes: Vec<u8>,
    /// The place, what it points into, and how far.
    patches: Vec<(usize, Target, usize)>,
}

/// Aligned for any argument. Tables of the usual size stay off the heap.
pub type ArgWords = SmallVec<[u64; 32]>;

impl ArgBlock {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    pub fn push_address(&mut self, target: Target, offset: usize) {
        self.patches.push((self.bytes.len(), target, offset));
        self.push_null();
    }

    pub fn push_null(&mut self) {
        self.push_bytes(&[0; ADDRESS_BYTES]);
    }

    /// The slot of a tensor. As in GE, an empty one is null.
    pub fn push_tensor(&mut self, slot: usize, bytes: usize) {
        if bytes == 0 { self.push_null() } else { self.push_address(Target::Slot(slot), 0) }
    }

    /// Writes the arguments to the front of `out`, which the kernel will see at `own_address`.
    #[inline]
    pub fn write(&self, out: &mut [u8], own_address: usize, address_of: impl Fn(usize) -> usize) {
        out[..self.bytes.len()].copy_from_slice(&self.bytes);
        for &(place, target, offset) in &self.patches {
            let base = match target {
                Target::Slot(slot) => address_of(slot),
                Target::Args => own_address,
            };
            out[place..][..ADDRESS_BYTES].copy_from_slice(&((base + offset) as u64).to_le_bytes());
        }
    }

    /// Calls `launch` with the arguments for these addresses.
    #[inline]
    pub fn with_addresses<T>(
        &self,
        address_of: impl Fn(usize) -> usize,
        launch: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        let mut words = ArgWords::from_elem(0, self.size().div_ceil(ADDRESS_BYTES));
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..self.size()];
        self.write(bytes, bytes.as_ptr() as usize, address_of);
        launch(bytes)
    }
}

/// A task that the host carries out step by step, in its turn on the stream.
pub trait Driven: Send + Sync {
    /// Whether it touches device memory from the host, for which the stream has to catch up first.
    fn reads_results(&self) -> bool {
        true
    }

    /// # Safety
    ///
    /// Until this returns, the slots are valid memory that the task may use as their roles say.
    unsafe fn run(&self, turn: &Turn, stream: &mut dyn Driver) -> Result<()>;
}

/// One run of a driven task.
pub struct Turn<'a> {
    pub node: usize,
    /// The address and length of each slot.
    pub slots: &'a [(usize, usize)],
    /// Keeps the slots' memory allocated.
    pub bound: &'a Arc<dyn Bound>,
    pub results: Option<&'a Results>,
}

/// For each node whose shapes depend on data, its results while they wait for the next segment.
pub type Results = Mutex<HashMap<usize, Vec<Memory>>>;

/// The stream of a driven task.
pub trait Driver {
    /// Runs one of the task's functions on one block, and waits for it.
    ///
    /// # Safety
    ///
    /// The addresses in `args` are valid for whatever the function does with them.
    unsafe fn call(&mut self, function: usize, args: &mut [u8]) -> Result<()>;

    /// Copies within the device, in stream order.
    ///
    /// # Safety
    ///
    /// Both ranges stay valid until the run ends, start on 64-byte boundaries, and are apart.
    unsafe fn copy(&mut self, to: usize, from: usize, len: usize) -> Result<()>;
}

impl Turn<'_> {
    /// The slot as memory for the device's own copies.
    pub fn memory(&self, slot: usize) -> Memory {
        let (address, len) = self.slots[slot];
        // SAFETY: the binding owns the slot, and the clone keeps that alive.
        unsafe { Memory::new(address, len, true, Box::new(self.bound.clone())) }
    }
}

thread_local! {
    static IN_OPERATOR: Cell<bool> = const { Cell::new(false) };
    static IS_NESTED: Cell<bool> = const { Cell::new(false) };
}

/// Lets an operator of ours run a graph on the CPU, which this thread then computes itself. No
/// other run may use any of that graph's memory.
pub fn as_nested_run<T>(code: impl FnOnce() -> T) -> T {
    let outer = (IN_OPERATOR.replace(false), IS_NESTED.replace(true));
    let result = code();
    IN_OPERATOR.set(outer.0);
    IS_NESTED.set(outer.1);
    result
}

pub fn is_nested_run() -> bool {
    IS_NESTED.get()
}

/// Runs a user's code inside a run, where to wait for any run could be to wait for itself.
pub fn as_operator<T>(code: impl FnOnce() -> T) -> T {
    let outer = IN_OPERATOR.replace(true);
    let result = code();
    IN_OPERATOR.set(outer);
    result
}

pub fn is_in_operator() -> bool {
    IN_OPERATOR.get()
}

/// The memory of one run. The device holds it until the run has ended.
pub trait Bound: Send + Sync {
    /// The base address of each of the program's regions.
    fn bases(&self) -> &[usize];

    fn device(&self) -> &dyn DeviceMemory;

    /// Whether the region, by its index, is a variable in the host's memory.
    fn is_pinned(&self, region: usize) -> bool;

    /// Whether what outputs and scratch memory hold beforehand is meant to reach the kernel.
    fn is_poisoned(&self) -> bool {
        false
    }

    /// Adds the node, its tensors and its source line to a task's error.
    fn blame(&self, task: usize, error: Error) -> Error;
}
