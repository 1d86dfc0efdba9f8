//! Reading a dump: an msprobe or msit tree at any level, a PyTorch dump, a folder of GE files, or a single file.
//!
//! Opening one reads every header and no data. What cannot be read is kept as an error in its
//! place, so that the rest stays usable.

mod ge_folder;
mod index;
mod loose;
mod names;
mod references;
mod scan;
mod steps;
mod table;
mod torch;

pub use loose::{Array, ArrayFile};
pub use references::read_resolved;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use ar_core::Result;

use crate::notes::Notes;
use crate::stored::{Span, Stored};

pub use crate::tree::Slot;

#[derive(Default)]
pub struct Dump {
    /// By process and then by number.
    pub steps: Vec<Step>,
    pub level: Level,
    /// Whether it is one file of tensors.
    pub is_file: bool,
    /// What keeps it from being read in full, besides the errors of its entries.
    pub problems: Vec<String>,
    /// What a reader should know, though nothing that the folders hold is lost by it.
    pub notes: Vec<String>,
    /// NumPy's files and safetensors in a folder, for the caller to read and [`Dump::add_arrays`].
    pub array_files: Vec<ArrayFile>,
}

/// What the path that was given stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Steps,
    #[default]
    OneStep,
    /// The first node this many levels down. Those above it only give it its name.
    OneNode(usize),
}

#[derive(Clone, Default)]
pub struct Process {
    /// Its place among the dump's processes, which are in order of device.
    pub place: usize,
    pub device: Option<u64>,
    /// The folders that set it apart from the others, such as `rank1`, without its process id.
    pub home: String,
}

/// What a step's `statistic.csv` can vouch for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Indexed {
    #[default]
    No,
    /// Tensors may be missing from the step because their rows could not be read.
    Damaged,
    Yes,
}

#[derive(Default)]
pub struct Step {
    pub process: Process,
    pub indexed: Indexed,
    /// Whether its writer saved parameters, so that an operator's missing file is a lost one.
    pub keeps_params: bool,
    /// Whether it only gathers the files that are in no tree.
    pub is_loose: bool,
    /// Whether it is from PyTorch, much of whose work between two calls is not recorded.
    pub is_torch: bool,
    pub number: Option<u64>,
    /// What its nodes' names start with: the step, after the process if the dump has several.
    pub label: String,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    Scope,
    #[default]
    Operator,
    Kernel,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Scope => "scope",
            Self::Operator => "operator",
            Self::Kernel => "kernel",
        }
    }
}

#[derive(Default)]
pub struct Node {
    /// Its folder or file: `1_LinearOperation`.
    pub folder: String,
    /// Its folders from the step's down: `0/0_Mlp/1_LinearOperation`.
    pub path: String,
    /// `LinearOperation`, or GE's type.
    pub type_name: String,
    pub number: Option<u64>,
    /// A name that is its own wherever it runs, as GE's operators and loose files have.
    pub identity: Option<String>,
    pub kind: Kind,
    /// The text of `op_param.json`.
    pub params: Option<Result<String>>,
    /// Its error, if it failed when it ran.
    pub fault: Option<String>,
    pub ge: Option<Box<GeFacts>>,
    /// Only our own dumps and PyTorch's have them.
    pub notes: Option<Box<Notes>>,
    /// Inputs and then outputs, each by index.
    pub entries: Vec<Entry>,
    /// In order of execution.
    pub children: Vec<Node>,
}

/// What a GE file holds besides tensors.
pub struct GeFacts {
    pub name: String,
    pub time: u64,
    pub attributes: Vec<(String, String)>,
    pub message: String,
    pub buffers: Vec<Span>,
    pub workspaces: Vec<Span>,
}

pub struct Entry {
    /// Relative to its node: `before/intensor0_x.bin`, or GE's `input.0`.
    pub name: String,
    pub slot: Slot,
    pub stored: Result<Stored>,
    /// Whether the index lists a file for it that is not there.
    pub is_lost: bool,
}

impl Entry {
    fn new(name: String, slot: Slot, stored: Result<Stored>) -> Self {
        Self { name, slot, stored, is_lost: false }
    }
}

impl Dump {
    /// Uses the current thread pool, and gives up soon after `stop` is set.
    pub fn open(path: &Path, stop: &AtomicBool) -> Result<Self> {
        scan::open(path, stop)
    }
}
