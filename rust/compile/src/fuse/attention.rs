//! Rotary embeddings, and attention with its masks, its transposes and its shared heads.

use ar_core::graph::ValueId;
use ar_core::op::UnaryFn::Negative;
use ar_core::op::{Attention, AxisSlice, BinaryFn, Hiding, Rotate, axis_index};
use ar_core::{DType, Dim, Expr, Op};

use super::rule::{Fusion, Match, Refusal, Rule, require};
use crate::draft::Draft;
use crate::pattern::{Pattern, any, binary, either, op, scalar, unary};

/// A score that is replaced by this or less has a probability of exactly 0.
const HIDDEN: f64 = -9984.0;

pub(super) fn rope() -> Rule {
    let [first, second] = ["first", "second"].map(|name| op!(Slice, any("x")).named(name));
    let turned = op!(Concat, unary(Negative, second), first).named("turned");
    Rule {
        name: "rope",
        needs: &["ConcatD"],
        near: 5,
        pattern: turned * any("sin") + any("x") * any("cos"),
        replace: |found| {
            let x = found.signature("x");
            let size =
                x.dims.last().and_then(|dim| dim.known()).ok_or("its head size is dynamic")?;
            let takes = |name, start: usize| match found.op(name) {
                Some(Op::Slice(op)) => op.slices.last().is_some_and(|last: &AxisSlice| {
                    op.slices.iter().all(|slice| slice.step() == 1)
                        && last.resolve(size).ok() == Some((start, size / 2))
                }),
                _ => false,
            };
            let is_whole = found.signature("turned").dims == x.dims;
            let is_last = matches!(found.op("turned"), Some(Op::Concat(op)) if axis_index(op.axis, x.rank()).ok() == Some(x.rank() - 1));
            let swaps_halves =
                takes("first", 0) && takes("second", size / 2) && is_whole && is_last;
            require(swaps_halves, "it does not swap the halves of the last axis")?;
            Ok(Fusion::new(Rotate {}, ["x", "cos", "sin"].map(|name| found.value(name).into())))
        },
    }
}

/// An operand of attention, traced back through the steps that its kernel can do itself.
struct Operand {
    value: ValueId,
    /// For each axis that the product sees, that of `value`.
    order: [u8; 4],
    scale: f64,
    /// How many times each head is repeated.
    group: usize,
    absorbed: Vec<usize>,
}

impl Operand {
    fn of(
        draft: &Draft,
        value: ValueId,
        order: [u8; 4],
        takes_scale: bool,
        takes_group: bool,
    ) -> Self {
        let mut operand = Self { value, order, scale: 1.0, group: 1, absorbed: Vec::new() };
        while operand.through_transpose(draft).is_some()
            || operand.through_stacked_transpose(draft).is_some()
            || (takes_scale && operand.through_scale(draft).is_some())
            || (takes_group && operand.group == 1 && operand.through_repeat(draft).is_some())
        {
        }
        operand
    }

    fn moved(&mut self, value: ValueId, order: &[usize], nodes: &[usize]) {
        (self.value, self.order) = (value, self.order.map(|axis| order[usize::from(axis)] as u8));
        self.absorbed.extend(nodes);
    }

    fn through_transpose(&mut self, draft: &Draft) -> Option<()> {
        let (node, Op::Transpose(op), source) = step_back(draft, self.value)? else { return None };
        self.moved(source, &op.permutation(4).ok()?, &[node]);
        Some(())
    }

    /// A transpose of the last two axes, between reshapes that join the first two and part them.
    fn through_stacked_transpose(&mut self, draft: &Draft) -> Option<()> {
        let (parted, Op::Reshape(_), turned) = step_back(draft, self.value)? else { return None };
        let (node, Op::Transpose(op), joined) = step_back(draft, turned)? else { return None };
        let (first, Op::Reshape(_), source) = step_back(draft, joined)? else { return None };
        let [own, middle, before] = [self.value, joined, source].map(|x| draft.signature(x).dims);
        let &[batch, heads, rows, columns] = &before[..] else { return None };
        let fits = op.permutation(3).ok()?[..] == [0, 2, 1]
            && middle[1..] == [rows, columns]
            && own[..] == [batch, heads, columns, rows];
        fits.then(|| self.moved(source, &[0, 1, 3, 2], &[parted, node, first]))
    }

    fn through_scale(&mut self, draft: &Draft) -> Option<()> {
        let index = draft.maker(self.value)?;
        let (Op::Binary(op), &[a, b]) = (&draft.node(index).op, &draft.node(index).inputs[..])
        else {
            return None;
        };
        let (source, factor) = match (op.function, draft.scalar(a), draft.scalar(b)) {
            (BinaryFn::Multiply, _, Some(factor)) => (a, factor),
            (BinaryFn::Multiply, Some(factor), _) => (b, factor),
            (BinaryFn::Divide, _, Some(divisor)) => (a, 1.0 / divisor),
            _ => return None,
        };
        (draft.signature(source).rank() == 4).then_some(())?;
        self.scale *= factor;
        self.moved(source, &[0, 1, 2, 3], &[index]);
        Some(())
    }

    /// `[batch, heads, 1, ...]`, broadcast along the new axis, which is then joined with the heads.
    fn through_repeat(&mut self, draft: &Draft) -> Option<()> {
        let (joined, Op::Reshape(_), repeated) = step_back(draft, self.value)? else { return None };
        let (node, Op::BroadcastTo(_), widened) = step_back(draft, repeated)? else { return None };
        let (view, op, source) = step_back(draft, widened)?;
        let [own, many, one, before] =
            [self.value, repeated, widened, source].map(|x| draft.signature(x).dims);
        let (&[batch, heads, rows, columns], Some(&Dim::Known(group))) = (&before[..], many.get(2))
        else {
            return None;
        };
        let all_heads = heads.expr()?.times(&Expr::number(group as i64)).into();
        let fits = op.is_view()
            && self.order[1] == 1
            && one[..] == [batch, heads, Dim::Known(1), rows, columns]
            && many[..] == [batch, heads, Dim::Known(group), rows, columns]
            && own[..] == [batch, all_heads, rows, columns];
        fits.then(|| {
            self.group = group;
            self.moved(source, &[0, 1, 2, 3], &[joined, node, view]);
        })
    }
}

/// The node that makes `value` of one input, with its operator and that input.
fn step_back<'a>(draft: &'a Draft, value: ValueId) -> Option<(usize, &'a Op, ValueId)> {
    let index = draft.maker(value)?;
    let &[source] = &draft.node(index).inputs[..] else { return None };
    Some((index, &draft.node(index).op, source))
}

fn pattern() -> Pattern {
    let product = op!(MatMul, any("query"), any("key")).named("scores");
    let scaled = product.maybe(|x| either([x.clone() * scalar("factor"), x / scalar("divisor")]));
    let hidden = scaled.maybe(|x| {
        let kept = op!(Where, any("shown"), x.clone(), scalar("fill"));
        either([kept, op!(Where, any("hidden"), scalar("fill"), x)])
    });
    let masked = hidden.maybe(|x| x.maybe(|x| x + any("bias")) + any("mask"));
    let weights = op!(Softmax, masked.maybe(|x| op!(Cast, x))).named("softmax");
    let weights = weights.maybe(|x| op!(Cast, x)).named("weights");
    let is_nan = binary(BinaryFn::NotEqual, weights.clone(), weights.clone());
    let guarded = op!(Where, is_nan, 0.0.into(), weights.clone()).named("guarded");
    op!(MatMul, either([guarded, weights]), any("value")).named("mixed")
}

fn replace(found: &Match) -> Result<Fusion, Refusal> {
    let (draft, has) = (found.draft, |name| found.found.get(name).is_some());
    let has_heads =
        ["query", "key", "value", "mixed"].iter().all(|x| found.signature(x).rank() == 4);
    require(has_heads, "its tensors do not have 4 axes")?;
    let is_last =
        matches!(found.op("softmax"), Some(Op::Softmax(op)) if [-1, 3].contains(&op.axis));
    require(is_last, "its softmax is not over the keys")?;
    let dtype = found.signature("query").dtype;
    let is_kept = |x: DType| x == dtype || x == dtype.widened();
    require(is_kept(found.signature("softmax").dtype), "its softmax is in another type")?;
    let fill = found.number("fill");
    require(
        fill.is_none_or(|fill| fill <= HIDDEN),
        "it replaces scores with a value that still counts",
    )?;

    let is_turned = |name| matches!(found.op(name), Some(Op::MatMul(op)) if op.transpose_b);
    let order = |is_straight| if is_straight { [0, 1, 2, 3] } else { [0, 1, 3, 2] };
    let query = Operand::of(draft, found.value("query"), order(true), true, false);
    let trace = |takes_group| {
        let key =
            Operand::of(draft, found.value("key"), order(is_turned("scores")), true, takes_group);
        (
            key,
            Operand::of(
                draft,
                found.value("value"),
                order(!is_turned("mixed")),
                false,
                takes_group,
            ),
        )
    };
    let (key, value) =
        Some(trace(true)).filter(|(a, b)| a.group == b.group).unwrap_or_else(|| trace(false));
    let scale = query.scale * key.scale * found.number("factor").unwrap_or(1.0)
        / found.number("divisor").unwrap_or(1.0);
    require(scale.is_finite(), "its scale is not finite")?;

    let mixed = found.value("mixed");
    let reader = Some(mixed).filter(|&x| draft.uses(x) == 1).map(|x| found.first_reader(x));
    let turned =
        reader.filter(|&node| node < draft.len()).and_then(|node| match &draft.node(node).op {
            Op::Transpose(op) => {
                Some((node, op.permutation(4).ok().filter(|order| order[3] == 3)?))
            }
            _ => None,
        });
    let output =
        turned.map_or(order(true), |(_, order)| [0, 1, 2, 3].map(|axis| order[axis] as u8));
    let op = Attention {
        scale,
        orders: [query.order, key.order, value.order, output],
        group: key.group,
        hiding: fill
            .map(|fill| Hiding { when: has("hidden"), fill: Some(fill).filter(|x| x.is_finite()) }),
        has_bias: has("bias"),
        has_mask: has("mask"),
        zeroes_nan: has("guarded"),
    };
    let masks =
        ["shown", "hidden", "bias", "mask"].into_iter().filter_map(|name| found.found.get(name));
    let inputs = [query.value, key.value, value.value].into_iter().chain(masks);
    Ok(Fusion {
        absorbed: [query.absorbed, key.absorbed, value.absorbed].concat(),
        last: turned.map(|(node, _)| node),
        ..Fusion::new(op, inputs.map(Into::into))
    })
}

pub(super) fn attention() -> Rule {
    Rule { name: "attention", needs: &["SoftmaxV2"], near: 2, pattern: pattern(), replace }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[test]
    fn attention_takes_its_transposes_its_scale_and_its_mask() {
        let mut g = Sketch::new();
        let [q, k, v] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|axes| {
            let x = g.input(&["b", "s", "4", "8"]);
            g.op(&format!(r#""Transpose", "axes": {axes:?}"#), &[x])
        });
        let (scores, mask) = (g.matmul(q, k), g.input(&["b", "1", "1", "s"]));
        let scaled = g.with_number("divide", scores, 4.0);
        let masked = g.binary("add", scaled, mask);
        let weights = g.op(r#""Softmax", "axis": -1"#, &[masked]);
        let mixed = g.matmul(weights, v);
        let y = g.op(r#""Transpose", "axes": [0, 2, 1, 3]"#, &[mixed]);
        let graph = g.compile(y, usize::MAX).graph;
        let [node] = graph.nodes() else { panic!("{:?}", types(&graph)) };
        let Op::Attention(op) = &node.op else { panic!("{:?}", node.op) };
        assert_eq!((op.scale, op.orders, op.has_mask), (0.25, [[0, 2, 1, 3]; 4], true));
    }
}
