//! What one dump has and the other lacks only because its graph was optimised.

use ar_formats::dump::{Entry, Node};
use ar_formats::notes::Notes;

fn notes(node: Option<&Node>) -> Option<&Notes> {
    node?.notes.as_deref()
}

/// The type that it was written with, which for a fused operator is its last member's.
pub(crate) fn written_type(node: &Node) -> &str {
    notes(Some(node)).and_then(|notes| notes.fused.last()).unwrap_or(&node.type_name)
}

/// Whether `scope` was written with a child like this one, which does not run on its own.
pub(crate) fn lacks(scope: Option<&Node>, child: &Node) -> bool {
    let folder = || format!("{}_{}", child.number.unwrap_or(0), written_type(child));
    notes(scope)
        .is_some_and(|notes| !notes.removed.is_empty() && notes.removed.contains_key(&folder()))
}

/// Whether the two give the same result from different inputs.
pub(crate) fn are_fused_differently(nodes: [Option<&Node>; 2]) -> bool {
    let [golden, target] = nodes.map(|node| notes(node).map_or(&[][..], |notes| &notes.fused));
    nodes.iter().all(Option::is_some) && golden != target
}

/// The indices of the ports that a scope was written with, and has no files for.
pub(crate) fn absent_ports(node: Option<&Node>, are_outputs: bool) -> &[usize] {
    notes(node).map_or(&[], |x| if are_outputs { &x.absent_outputs } else { &x.absent_inputs })
}

/// Whether both come from an imported model, and only one dump says so. The releases that wrote
/// them may then have made different operators of one node of the model.
pub(crate) fn may_be_imported_differently(nodes: [Option<&Node>; 2]) -> bool {
    let [golden, target] =
        nodes.map(|node| notes(node).is_some_and(|notes| notes.source.is_some()));
    nodes.iter().all(Option::is_some) && golden != target
}

/// Whether the two are one node of a model, made of different operators.
pub(crate) fn are_imported_differently(nodes: [Option<&Node>; 2]) -> bool {
    let types = |side: usize| {
        let children = nodes[side].iter().flat_map(|node| &node.children);
        let shared = children.filter(|child| !lacks(nodes[1 - side], child));
        Vec::from_iter(shared.map(|child| (child.number, written_type(child))))
    };
    let is_leaf = |node: &Node| {
        node.children.iter().all(|child| child.notes.as_ref().is_none_or(|x| x.source.is_none()))
    };
    may_be_imported_differently(nodes)
        && nodes.iter().flatten().all(|node| is_leaf(node))
        && types(0) != types(1)
}

/// What tells a model's weights apart. Small tensors may be literals of either release.
pub(crate) fn weight_key(entry: &Entry) -> Option<&[usize]> {
    Some(&entry.stored.as_ref().ok()?.dims[..]).filter(|dims| dims.iter().product::<usize>() > 8)
}
