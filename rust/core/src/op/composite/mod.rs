//! Operators that have an `expand`. A device runs its own kernel for one if it has that, and
//! otherwise the expansion. Either way it is one node to dumps, watches and profiles.

mod attention;
mod fused;
mod layout;
mod pointwise;
mod statistics;

pub(super) use attention::rotated;
pub use attention::{Attention, Hiding, Rotate};
pub use fused::{AddNorm, Gated, LinearActivation};
pub use layout::{Pad, PadMode, Tile, Trilu};
pub use pointwise::{Elu, Formula, FormulaFn, LeakyRelu};
pub use statistics::{LogSoftmax, LogSumExp, Standardize};
