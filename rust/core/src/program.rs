//! The part of a plan that a device executes: tasks, waits and argument tables.

use std::fmt;
use std::ops::Range;

use crate::{Error, Result, ensure};

/// A piece of memory whose base address is bound for each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Workspace,
    Input(usize),
    Output(usize),
    Weight(usize),
    Variable(usize),
    /// A value that this segment makes for a later one, or for the host.
    Kept(usize),
    /// A value that an earlier segment made.
    Carried(usize),
    /// One task's part of the plan's tiling bytes, by its offset among them.
    Tiling(usize),
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workspace => f.write_str("workspace"),
            Self::Input(index) => write!(f, "input {index}"),
            Self::Output(index) => write!(f, "output {index}"),
            Self::Weight(index) => write!(f, "weight {index}"),
            Self::Variable(index) => write!(f, "variable {index}"),
            Self::Tiling(_) => f.write_str("tiling"),
            Self::Kept(value) | Self::Carried(value) => {
                write!(f, "tensor {value}, which crosses segments")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Input,
    Output,
    Scratch,
    Tiling,
    /// Not passed to the kernel, but kept readable so that observers can see the whole node.
    Observed,
}

impl Role {
    pub fn writes(self) -> bool {
        matches!(self, Self::Output | Self::Scratch)
    }
}

/// One slot of a task's argument table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arg {
    pub role: Role,
    /// An index into [`Program::regions`].
    pub region: usize,
    pub offset: usize,
    pub len: usize,
    /// The buffer that these bytes hold; `None` for scratch.
    pub buffer: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// The graph node that this task is part of. A node's tasks are consecutive.
    pub node: usize,
    pub stream: usize,
    /// Slots of [`Program::args`]: inputs, outputs, scratch and tiling if any, then observed tensors.
    pub args: Range<usize>,
    /// Earlier tasks, on other streams, that must finish before this one starts.
    pub waits: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    /// In program order, which is one valid way to run them.
    pub tasks: Vec<Task>,
    pub args: Vec<Arg>,
    /// Each region and its size in bytes. The first is the workspace.
    pub regions: Vec<(Region, usize)>,
    pub stream_count: usize,
}

impl Program {
    pub fn args_of(&self, task: usize) -> &[Arg] {
        &self.args[self.tasks[task].args.clone()]
    }

    pub fn arg_holding(&self, task: usize, buffer: usize) -> Option<&Arg> {
        self.args_of(task).iter().find(|arg| arg.buffer == Some(buffer))
    }

    /// Where `bytes` of `buffer` are, which must be one of the task's tensors.
    pub fn address_of(
        &self,
        task: usize,
        buffer: usize,
        bytes: &Range<usize>,
        bases: &[usize],
    ) -> Result<usize> {
        let arg = self.arg_holding(task, buffer);
        let arg = arg.ok_or_else(|| Error::new("the tensor is not one of this task's"))?;
        ensure!(bytes.end <= arg.len, "bytes {bytes:?} lie outside a tensor of {}", arg.len);
        Ok(bases[arg.region] + arg.offset + bytes.start)
    }

    /// Empty for a node that is not in this program.
    pub fn tasks_of(&self, node: usize) -> Range<usize> {
        let up_to = |end| self.tasks.partition_point(|task| task.node < end);
        up_to(node)..up_to(node + 1)
    }

    pub fn starts_node(&self, task: usize) -> bool {
        task == 0 || self.tasks[task - 1].node != self.tasks[task].node
    }

    pub fn ends_node(&self, task: usize) -> bool {
        self.tasks.get(task + 1).is_none_or(|next| next.node != self.tasks[task].node)
    }
}
