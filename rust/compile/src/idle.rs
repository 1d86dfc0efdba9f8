//! Removes the nodes that change nothing.

use ar_core::graph::{Fate, Node, ValueId};
use ar_core::op::{BinaryFn, Slice, axis_index};
use ar_core::{Dim, Op};

use crate::draft::Draft;

/// The operand of `x * 1` and the like. Adding 0 to a float would change the sign of -0.
fn beside_neutral(draft: &Draft, node: &Node, function: BinaryFn) -> Option<ValueId> {
    let is_float = draft.signature(node.outputs[0]).dtype.is_float();
    let neutral = match function {
        BinaryFn::Multiply | BinaryFn::Divide | BinaryFn::LogicalAnd => 1.0,
        BinaryFn::Add | BinaryFn::Subtract | BinaryFn::LogicalOr if !is_float => 0.0,
        _ => return None,
    };
    let is_neutral = |&port: &usize| {
        let value = node.inputs[port];
        draft.scalar(value).or_else(|| Some(draft.integer(value)? as f64)) == Some(neutral)
    };
    let first = usize::from(!node.op.is_commutative());
    (first..2).find(is_neutral).map(|port| node.inputs[1 - port])
}

/// The part of a concatenation that a slice starts at. It takes no less of the other axes.
fn part_at(draft: &Draft, slice: &Slice, joined: &Node) -> Option<ValueId> {
    let (Op::Concat(op), dims) = (&joined.op, draft.signature(joined.outputs[0]).dims) else {
        return None;
    };
    let axis = axis_index(op.axis, dims.len()).ok()?;
    let (mut start, _) = slice.slices[axis].resolve(dims[axis].known()?).ok()?;
    for &part in &joined.inputs {
        let Dim::Known(length) = draft.signature(part).dims[axis] else { return None };
        if start == 0 && length > 0 {
            return Some(part);
        }
        start = start.checked_sub(length)?;
    }
    None
}

/// The earlier value that a node's result equals.
fn equal_value(draft: &Draft, index: usize) -> Option<ValueId> {
    let node = draft.node(index);
    let &x = node.inputs.first()?;
    let before = || draft.maker(x).map(|maker| draft.node(maker));
    let found = match &node.op {
        Op::BroadcastTo(_) | Op::Concat(_) | Op::Reshape(_) if node.inputs.len() == 1 => x,
        Op::Binary(op) => beside_neutral(draft, node, op.function)?,
        Op::Slice(op) if op.slices.iter().all(|slice| slice.step() == 1) => {
            let is_whole = draft.signature(x).equals(draft.signature(node.outputs[0]));
            let is_part = !is_whole && !node.has_stand_ins();
            if is_part { part_at(draft, op, before()?)? } else { x }
        }
        Op::TransData(_) => before().filter(|x| matches!(x.op, Op::TransData(_)))?.inputs[0],
        Op::Transpose(op) => {
            let order = op.permutation(draft.signature(x).rank()).ok()?;
            match before().and_then(|node| Some((&node.op, *node.inputs.first()?))) {
                _ if order.is_sorted() => x,
                Some((Op::Transpose(first), source)) => {
                    let first = first.permutation(order.len()).ok()?;
                    order.iter().map(|&axis| first[axis]).is_sorted().then_some(source)?
                }
                _ => return None,
            }
        }
        _ => return None,
    };
    // A copy of a variable keeps what it held at that point.
    let is_equal = draft.signature(found).equals(draft.signature(node.outputs[0]));
    (is_equal && node.late.is_empty() && !draft.is_variable(found)).then_some(found)
}

pub(crate) fn skip_if_idle(draft: &mut Draft, index: usize) -> bool {
    let Some(equal) = equal_value(draft, index).filter(|_| !draft.makes_output(index)) else {
        return false;
    };
    let is_allowed = draft.may_change(Some(index), "removed, since it changes nothing");
    if is_allowed {
        draft.succeed(draft.node(index).outputs[0], equal);
        draft.remove(index, Fate::Unneeded);
    }
    is_allowed
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn a_neutral_operand_goes_unless_it_changes_the_shape_or_the_sign_of_zero() {
        let mut g = Sketch::new();
        let (x, ones) = (g.input(&["n"]), g.constant(&[1, 1], &[1.0]));
        let same = g.with_number("multiply", x, 1.0);
        let positive = g.with_number("add", same, 0.0);
        let row = g.binary("multiply", positive, ones);
        let y = g.unary("exp", row);
        assert_eq!(g.compiled(y), ["Add", "Mul", "Exp"]);
    }

    #[test]
    fn a_slice_that_is_one_part_of_a_concatenation_is_that_part() {
        let mut g = Sketch::new();
        let (a, b) = (g.input(&["n", "2"]), g.input(&["n", "2"]));
        let both = g.op(r#""Concat", "axis": -1"#, &[a, b]);
        let second = g.op(r#""Slice", "slices": [[null, null, 1], [2, null, 1]]"#, &[both]);
        let y = g.unary("exp", second);
        assert_eq!(g.compile(y, usize::MAX).graph.nodes()[0].inputs[..], [b]);
    }

    #[test]
    fn copies_that_change_nothing_go_and_a_reversal_stays() {
        let mut g = Sketch::new();
        let x = g.input(&["n", "n"]);
        let turned = g.op(r#""Transpose""#, &[x]);
        let back = g.op(r#""Transpose""#, &[turned]);
        let whole = g.op(r#""Slice", "slices": [[0, null, 1], [null, null, 1]]"#, &[back]);
        let reversed = g.op(r#""Slice", "slices": [[null, null, -1], [null, null, 1]]"#, &[whole]);
        let y = g.unary("exp", reversed);
        assert_eq!(g.compiled(y), ["StridedSlice", "Exp"]);
    }
}
