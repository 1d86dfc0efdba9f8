//! Graphs: values, the nodes that compute them, and the scopes that group the nodes.
//!
//! Nodes are in program order. A variable is one piece of storage, so a node sees the updates that
//! come before it in that order, whatever their streams.

mod build;
mod names;
mod rewrite;
mod segments;
mod shapes;
mod twins;

pub use names::folder_name;
pub use rewrite::{Fate, Origins};
pub use segments::{Placement, Segment, Segments};
pub use twins::Twins;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use indexmap::IndexSet;
use smallvec::SmallVec;

use crate::program::Region;
use crate::{Expr, HostBuffer, Op, Signature, TensorDesc};

pub const MAX_STREAMS: usize = 64;
pub const MAX_SCOPE_DEPTH: usize = 32;
/// ATB's limit. It also keeps a dump's folder names within what file systems accept.
pub const MAX_NAME_BYTES: usize = 128;

pub type ValueId = usize;

#[derive(Clone)]
pub struct Value {
    pub signature: Signature,
    /// The value that owns the bytes: this one, unless it is a view or an updated variable.
    pub storage: ValueId,
    /// For a value that owns its bytes, where they are. `None` is the workspace.
    pub home: Option<Region>,
    /// Whether it is a view whose shape may be known only after its bytes have been made.
    pub is_late_view: bool,
}

/// A parameter whose value comes from a tensor, at setup or during the run.
#[derive(Clone, PartialEq)]
pub struct Late {
    /// A JSON pointer into the operator's parameters.
    pub place: String,
    pub value: ValueId,
}

/// A parameter that follows from the lengths of the named dimensions.
#[derive(Clone, PartialEq)]
pub struct Computed {
    /// As for [`Late`].
    pub place: String,
    pub numbers: Vec<Expr>,
    /// Otherwise it is the one number.
    pub is_list: bool,
}

/// The line of the user's program that made a node.
#[derive(Clone, Debug)]
pub struct SourceLine {
    pub file: Arc<str>,
    pub line: u32,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[derive(Clone)]
pub struct Node {
    pub op: Op,
    pub inputs: SmallVec<[ValueId; 3]>,
    pub late: Vec<Late>,
    pub computed: Box<[Computed]>,
    pub outputs: SmallVec<[ValueId; 2]>,
    pub stream: usize,
    pub scope: usize,
    /// Its place among the scope's children. As in ATB, a view has none.
    pub position: Option<usize>,
    pub source: SourceLine,
}

impl Node {
    /// Whether `op` holds stand-ins for parameters that setup fills in.
    pub fn has_stand_ins(&self) -> bool {
        !self.late.is_empty() || !self.computed.is_empty()
    }

    /// Its inputs, and the values that its parameters come from.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().copied().chain(self.late.iter().map(|late| late.value))
    }
}

/// A named group of consecutive nodes. Scope 0 is the graph itself.
#[derive(Clone)]
pub struct Scope {
    pub name: String,
    /// Its name in the model that it was imported from.
    pub source_name: Option<Box<str>>,
    pub parent: Option<usize>,
    /// Its place among the parent's children.
    pub position: usize,
    pub children: Vec<Child>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Child {
    Node(usize),
    Scope(usize),
}

/// A graph input or output.
#[derive(Clone)]
pub struct Port {
    pub name: String,
    pub value: ValueId,
}

/// A constant, or a variable and its initial contents.
#[derive(Clone)]
pub struct Stored {
    pub name: String,
    pub value: ValueId,
    pub desc: TensorDesc,
    pub data: Arc<HostBuffer>,
    /// Whether it is a variable in the host's memory, which only copies can reach.
    pub on_host: bool,
}

#[derive(Clone)]
pub struct Graph {
    dim_names: IndexSet<String>,
    /// Shared with the graph that it is compiled from, until a pass changes one.
    values: Arc<Vec<Value>>,
    nodes: Vec<Node>,
    scopes: Vec<Scope>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    constants: Vec<Stored>,
    variables: Vec<Stored>,
    /// The scope that new nodes join.
    open_scope: usize,
    /// The names of inputs, constants and variables.
    taken_names: HashSet<String>,
    output_names: HashSet<String>,
    /// `None` if it is as it was written.
    origins: Option<Arc<Origins>>,
}

impl Graph {
    pub fn name(&self) -> &str {
        &self.scopes[0].name
    }

    pub fn dim_names(&self) -> &IndexSet<String> {
        &self.dim_names
    }

    pub fn values(&self) -> &[Value] {
        &self.values
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn scopes(&self) -> &[Scope] {
        &self.scopes
    }

    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    pub fn constants(&self) -> &[Stored] {
        &self.constants
    }

    pub fn variables(&self) -> &[Stored] {
        &self.variables
    }

    /// Where a value's bytes are. `None` is the workspace.
    pub fn home(&self, value: ValueId) -> Option<Region> {
        self.values[self.values[value].storage].home
    }

    pub fn is_on_host(&self, value: ValueId) -> bool {
        matches!(self.home(value), Some(Region::Variable(index)) if self.variables[index].on_host)
    }

    /// The node that gives `node`'s results: the next one, if that has to collect them.
    pub fn finisher(&self, node: usize) -> usize {
        let collects =
            self.nodes.get(node + 1).is_some_and(|next| matches!(next.op, Op::Collect(_)));
        node + usize::from(collects)
    }

    /// `scope` and the scopes around it, innermost first.
    pub fn enclosing(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&scope| self.scopes[scope].parent)
    }

    pub fn input_signatures(&self, node: &Node) -> SmallVec<[Signature; 3]> {
        node.inputs.iter().map(|&value| self.values[value].signature).collect()
    }
}
