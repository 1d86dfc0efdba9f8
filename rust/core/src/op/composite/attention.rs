//! Attention and rotary embeddings, as exported models have them.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::op::BinaryFn::NotEqual;
use crate::op::inference::{axes, broadcast, floats, has_dtype};
use crate::op::{
    Concat, Inference, MatMul, Operator, Outputs, Ports, Softmax, Term, Transpose, UnaryFn,
};
use crate::{DType, Dim, Expr, Result, Signature, ensure};

/// How a bool tensor hides scores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hiding {
    /// The value of `condition` at which a score is replaced.
    pub when: bool,
    /// `None` is minus infinity.
    pub fill: Option<f64>,
}

/// `softmax(scale * query @ key.T + bias + mask) @ value`. The scores are hidden first, if there
/// is a `condition`. A sum with `bias` or `mask` is rounded to the tensors' dtype.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub scale: f64,
    /// The transposes that make `query`, `key` and `value` `[batch, heads, positions, head size]`,
    /// and the one that makes the output of such a result.
    pub orders: [[u8; 4]; 4],
    /// How many query heads share each head of `key` and `value`.
    pub group: usize,
    pub hiding: Option<Hiding>,
    pub has_bias: bool,
    pub has_mask: bool,
    /// Whether a row of probabilities that would be NaN, since it sees no key, is 0.
    pub zeroes_nan: bool,
}

impl Attention {
    pub fn order(&self, tensor: usize) -> [usize; 4] {
        self.orders[tensor].map(usize::from)
    }

    /// `query`, `key` or `value`, as the products see it.
    fn operand(&self, cx: &Inference, port: usize) -> Result<Signature> {
        axes::<4>(self.ports().names()[port], &cx.inputs[port], "such as [batch, heads, n, size]")?;
        let mut x =
            cx.output_of(Transpose::with_order(&self.order(port)), &cx.inputs[port..=port])?;
        if port > 0 && self.group != 1 {
            x.dims[1] =
                x.dims[1].expr().and_then(|x| x.times(&Expr::number(self.group as i64))).into();
        }
        Ok(x)
    }

    /// The operands as the products see them, and the scores after all that is added to them.
    pub fn shapes(&self, cx: &Inference) -> Result<[Signature; 4]> {
        let [query, key, value] =
            [self.operand(cx, 0)?, self.operand(cx, 1)?, self.operand(cx, 2)?];
        floats("query", &query)?;
        let mut scores = cx.output_of(MatMul { transpose_b: true }, &[query, key])?;
        for (&name, x) in self.ports().names().iter().zip(cx.inputs).skip(3) {
            has_dtype(name, x, if name == "condition" { DType::Bool } else { query.dtype })?;
            scores.dims = broadcast(&scores.dims, &x.dims)?;
        }
        Ok([query, key, value, scores])
    }
}

impl Operator for Attention {
    fn type_name(&self) -> &'static str {
        "Attention"
    }

    fn ports(&self) -> Ports {
        let ports = Ports::new(&["query", "key", "value"]).with("condition", self.hiding.is_some());
        ports.with("bias", self.has_bias).with("mask", self.has_mask)
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [_, _, value, scores] = self.shapes(cx)?;
        let mixed = cx.output_of(MatMul { transpose_b: false }, &[scores, value])?;
        Ok(smallvec![cx.output_of(Transpose::with_order(&self.order(3)), &[mixed])?])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let [query, key, value] = [0, 1, 2].map(|port| {
            let x = inputs[port].transpose(&self.order(port)).widened();
            if port == 0 || self.group == 1 {
                return x;
            }
            let [batch, heads, count, size] = [0, 1, 2, 3].map(|axis| x.shape()[axis]);
            let shared = x.reshape(&[batch, heads, 1, count, size]);
            let repeated = shared.broadcast_to(&[batch, heads, self.group, count, size]);
            repeated.reshape(&[batch, heads * self.group, count, size])
        });
        let (dtype, ports) = (inputs[0].dtype(), self.ports());
        let mut scores = query.apply(MatMul { transpose_b: true }, &[query, key]) * self.scale;
        if let Some((hiding, &condition)) = self.hiding.zip(ports.find("condition", inputs)) {
            let hidden = if hiding.when { condition } else { condition.unary(UnaryFn::LogicalNot) };
            scores = scores.unless(hidden, hiding.fill.unwrap_or(f64::NEG_INFINITY));
        }
        for added in ["bias", "mask"].into_iter().filter_map(|name| ports.find(name, inputs)) {
            scores = (scores + added.widened()).cast(dtype).widened();
        }
        let mut weights = scores.then(Softmax { axis: -1 });
        if self.zeroes_nan {
            weights = weights.unless(weights.binary(NotEqual, weights), 0.0);
        }
        let mixed = weights.apply(MatMul { transpose_b: false }, &[weights, value]);
        Some(vec![mixed.cast(dtype).transpose(&self.order(3))])
    }
}

/// Turns each pair of elements, one from each half of `axis`, by its angle.
pub(in crate::op) fn rotated<'a>(
    x: Term<'a>,
    cos: Term<'a>,
    sin: Term<'a>,
    axis: usize,
) -> Term<'a> {
    let (wide, length) = (x.widened(), x.shape()[axis]);
    let halves = [-wide.slice(axis, length / 2..length), wide.slice(axis, 0..length / 2)];
    let turned = wide.apply(Concat { axis: axis as i64 }, &halves);
    (wide * cos.widened() + turned * sin.widened()).cast(x.dtype())
}

/// `x * cos + concatenate([-second half, first half]) * sin`, along the last axis, with broadcasting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotate {}

impl Operator for Rotate {
    fn type_name(&self) -> &'static str {
        "RotaryMul"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["x", "cos", "sin"])
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, cos, sin] = cx.exactly()?;
        floats("x", x)?;
        has_dtype("cos", cos, x.dtype)?;
        has_dtype("sin", sin, x.dtype)?;
        let is_even = |dim: &Dim| dim.known().is_none_or(|length| length % 2 == 0);
        ensure!(x.dims.last().is_some_and(is_even), "the last axis of x must have an even length");
        Ok(smallvec![x.with_dims(broadcast(&x.dims, &broadcast(&cos.dims, &sin.dims)?)?)])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        Some(vec![rotated(inputs[0], inputs[1], inputs[2], inputs[0].shape().len() - 1)])
    }
}
