//! From the graph that was written to the graph that runs, by a list of small passes.
//!
//! No pass lowers precision, and none moves an id. [`lower`] and [`Prepacked`] come later: the
//! first at each setup, and the second once for each runner.

mod dead;
mod draft;
mod expand;
mod fold;
mod fuse;
mod idle;
mod layout;
mod numbers;
mod pattern;
mod prepack;
mod shapes;
mod share;
#[cfg(test)]
mod testing;

pub use draft::{Evaluate, Settings};
pub use expand::lower;
pub use prepack::Prepacked;

use std::sync::Arc;

use ar_core::Graph;
use ar_core::device::Device;

use draft::Draft;

const PASSES: &[fn(&mut Draft)] = &[
    dead::remove,
    layout::absorb_weight_transposes,
    simplify,
    dead::remove,
    fuse::all,
    layout::absorb_transposes,
    layout::absorb_broadcasts,
];

/// These help each other, so each node gets all of them before the next node does.
fn simplify(draft: &mut Draft) {
    let (mut shapes, mut seen) = (shapes::Shapes::default(), share::Seen::new(draft));
    for node in 0..draft.len() {
        if draft.follow_successors(node) {
            let _is_gone = shapes.refine(draft, node)
                || fold::fold(draft, node)
                || idle::skip_if_idle(draft, node)
                || seen.share(draft, node);
            seen.share_literals(draft);
        }
    }
}

pub struct Compiled {
    /// The written graph itself, if nothing was changed.
    pub graph: Arc<Graph>,
    /// Each change, and each pattern that nearly matched, if the settings asked for that.
    pub log: Vec<String>,
}

pub fn compile(written: &Arc<Graph>, device: &dyn Device, settings: Settings) -> Compiled {
    if settings.max_changes == 0 {
        return Compiled { graph: written.clone(), log: Vec::new() };
    }
    let mut draft = Draft::new(written, device, settings);
    PASSES.iter().for_each(|pass| pass(&mut draft));
    let (graph, log) = draft.finish();
    Compiled { graph, log }
}
