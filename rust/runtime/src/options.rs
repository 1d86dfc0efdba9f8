use std::num::NonZeroUsize;

use ar_compile::Evaluate;
use ar_core::device::Shortcuts;
use ar_plan::Reuse;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub reuse: Reuse,
    /// How many plans to keep. The least recently used goes first.
    pub cached_plans: NonZeroUsize,
    /// For debugging: every node ends before the next starts, and launching waits for them all.
    pub sync_each_node: bool,
    /// For debugging: every node is tried for memory faults before it runs.
    pub check: bool,
    pub shortcuts: Shortcuts,
    /// Whether it does work of the library's own, and so takes no number and is not observed.
    pub is_internal: bool,
    /// The optimiser stops after this many changes. With 0, the graph runs as it was written.
    pub max_changes: usize,
    /// Whether to keep the optimiser's log.
    pub logs_changes: bool,
    /// How the host computes constants, and the arithmetic that shapes need.
    pub evaluate: Evaluate,
}
