//! Avoids the transposes and broadcasts that their reader can do with strides.

use ar_core::Op;
use ar_core::op::Transpose;

use crate::draft::Draft;

/// A product reads its weight either way, and two transposes are one.
fn absorb(draft: &mut Draft, index: usize, only_constants: bool) -> Option<()> {
    let mut op = match &draft.node(index).op {
        op @ (Op::MatMul(_) | Op::LinearActivation(_) | Op::Transpose(_)) if draft.runs(index) => {
            op.clone()
        }
        _ => return None,
    };
    let port = op.prepacked_input().unwrap_or(0);
    let maker = draft.maker(draft.node(index).inputs[port])?;
    let (Op::Transpose(first), &[source]) = (&draft.node(maker).op, &draft.node(maker).inputs[..])
    else {
        return None;
    };
    let is_wanted = !only_constants || (port > 0 && draft.constant(source).is_some());
    (is_wanted && !draft.is_variable(source)).then_some(())?;
    let mut order = first.permutation(draft.signature(source).rank()).ok()?;
    match &mut op {
        Op::MatMul(ar_core::op::MatMul { transpose_b })
        | Op::LinearActivation(ar_core::op::LinearActivation { transpose_b, .. }) => {
            order.last_chunk_mut::<2>()?.reverse();
            *transpose_b = order.is_sorted().then_some(!*transpose_b)?;
        }
        Op::Transpose(second) => {
            let both: Vec<_> =
                second.permutation(order.len()).ok()?.iter().map(|&at| order[at]).collect();
            *second = Transpose::with_order(&both);
        }
        _ => return None,
    }
    draft.may_change(Some(index), "it takes the input of a transpose").then_some(())?;
    draft.fuse(index, &[maker], |node| (node.op, node.inputs[port]) = (op, source));
    Some(())
}

/// Before folding, which would make a second copy of the weight.
pub(crate) fn absorb_weight_transposes(draft: &mut Draft) {
    (0..draft.len()).for_each(|index| _ = absorb(draft, index, true));
}

pub(crate) fn absorb_transposes(draft: &mut Draft) {
    (0..draft.len()).for_each(|index| _ = absorb(draft, index, false));
}

/// An element-wise operator broadcasts by itself, if its other operands give the same shape.
fn absorb_broadcast(draft: &mut Draft, index: usize, port: usize) -> Option<()> {
    let node = draft.node(index);
    let maker = draft
        .maker(node.inputs[port])
        .filter(|&x| matches!(draft.node(x).op, Op::BroadcastTo(_)))?;
    let source = Some(draft.node(maker).inputs[0]).filter(|&x| !draft.is_variable(x))?;
    let mut inputs = draft.signatures(&node.inputs);
    inputs[port] = *draft.signature(source);
    let made = draft.graph.infer(&node.op, &inputs, None).ok()?[0];
    (made.equals(draft.signature(node.outputs[0])) && draft.node(maker).late.is_empty())
        .then_some(())?;
    draft.may_change(Some(index), "it takes the input of a broadcast").then_some(())?;
    draft.fuse(index, &[maker], |node| node.inputs[port] = source);
    Some(())
}

pub(crate) fn absorb_broadcasts(draft: &mut Draft) {
    for index in 0..draft.len() {
        if draft.runs(index) && matches!(draft.node(index).op, Op::Binary(_) | Op::Where(_)) {
            (0..draft.node(index).inputs.len())
                .for_each(|port| _ = absorb_broadcast(draft, index, port));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn a_broadcast_stays_only_if_it_gives_the_shape() {
        let mut g = Sketch::new();
        let (x, row) = (g.input(&["2", "3"]), g.input(&["3"]));
        let [same, more] =
            ["2, 3", "4, 2, 3"].map(|x| g.op(&format!(r#""BroadcastTo", "shape": [{x}]"#), &[row]));
        let sum = g.binary("add", x, same);
        let y = g.binary("add", sum, more);
        assert_eq!(g.compiled(y), ["BroadcastTo", "Add", "Add"]);
    }

    #[test]
    fn a_product_reads_its_weight_as_it_lies() {
        let mut g = Sketch::new();
        let (x, w) = (g.input(&["n", "3"]), g.constant(&[2, 3], &[1.0; 6]));
        let turned = g.op(r#""Transpose""#, &[w]);
        let y = g.matmul(x, turned);
        let graph = g.compile(y, usize::MAX).graph;
        assert_eq!((types(&graph), graph.constants()[0].value), (vec!["MatMul"], w));
    }
}
