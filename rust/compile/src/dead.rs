//! Removes the nodes whose results nothing needs.

use ar_core::graph::Fate;

use crate::draft::Draft;

pub(crate) fn remove(draft: &mut Draft) {
    for index in (0..draft.len()).rev() {
        let node = draft.node(index);
        let is_unread = node.outputs.iter().all(|&value| draft.uses(value) == 0);
        if is_unread
            && draft.runs(index)
            && node.op.is_pure()
            && draft.may_change(Some(index), "removed, since nothing needs its result")
        {
            draft.remove(index, Fate::Unneeded);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn an_unread_chain_goes_and_an_update_stays() {
        let mut g = Sketch::new();
        let (x, state) = (g.input(&["n"]), g.variable(&[]));
        let unread = g.unary("exp", x);
        g.unary("sin", unread);
        let total = g.op(r#""Reduce", "function": "sum", "keepdims": false"#, &[x]);
        g.op(r#""Assign""#, &[state, total]);
        let y = g.unary("cos", x);
        assert_eq!(g.compiled(y), ["ReduceSum", "Assign", "Cos"]);
    }
}
