//! Operators that combine each element with its neighbours.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::window::{padded, patches};
use super::{Span, Window};
use crate::op::BinaryFn::{Equal, Less, LogicalAnd, LogicalOr, NotEqual, Power};
use crate::op::inference::floats;
use crate::op::{
    ArgReduce, ArgReduceFn, Axes, Inference, Operator, Outputs, ReduceFn, TakeAlong, Term,
};
use crate::{DType, Dim, Result, Shape, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolFn {
    Max,
    Sum,
    /// Of the elements that lie in the input.
    Mean,
    /// The pads count as zeros.
    PaddedMean,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub function: PoolFn,
    pub kernel: Vec<usize>,
    #[serde(flatten)]
    pub window: Window,
    /// Whether a second output says where in the flattened input each largest element is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_indices: bool,
}

impl Pool {
    /// How many elements each window's mean is over.
    fn counts<'a>(&self, x: Term<'a>, spans: &[Span]) -> Term<'a> {
        let grow = |span: &Span| match self.function {
            PoolFn::Mean => *span,
            _ => Span { input: span.before + span.input + span.after, before: 0, ..*span },
        };
        let spans = Vec::from_iter(spans.iter().map(grow));
        let plane: Shape = [1, 1].into_iter().chain(spans.iter().map(|x| x.input)).collect();
        let ones = patches(x.number(1.0).broadcast_to(&plane), &spans, 0.0);
        ones.reduce(ReduceFn::Sum, &Some(Axes::One(1)))
    }
}

impl Operator for Pool {
    fn type_name(&self) -> &'static str {
        match self.function {
            PoolFn::Max => "MaxPool",
            PoolFn::Sum => "SumPool",
            PoolFn::Mean | PoolFn::PaddedMean => "AvgPool",
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let ([x], is_max) = (cx.exactly()?, self.function == PoolFn::Max);
        ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
        ensure!(is_max || !self.has_indices, "only the largest element has an index");
        if !is_max {
            floats("x", x)?;
        }
        let kernel = Vec::from_iter(self.kernel.iter().copied().map(Dim::Known));
        let y = x.with_dims(self.window.dims(
            x,
            &kernel,
            x.dims.get(1).copied().unwrap_or_default(),
        )?);
        Ok(if self.has_indices { smallvec![y, y.with_dtype(DType::I64)] } else { smallvec![y] })
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, given, across) = (inputs[0], inputs[0].shape(), Some(Axes::One(1)));
        let spans = self.window.spans(&given, &self.kernel);
        let shape: Shape =
            given[..2].iter().copied().chain(spans.iter().map(|x| x.output)).collect();
        if self.function != PoolFn::Max {
            let sums = patches(x.widened(), &spans, 0.0).reduce(ReduceFn::Sum, &across);
            let y =
                if self.function == PoolFn::Sum { sums } else { sums / self.counts(sums, &spans) };
            return Some(vec![y.cast(x.dtype()).reshape(&shape)]);
        }
        let elements = patches(x, &spans, x.dtype().lowest());
        let largest = elements.reduce(ReduceFn::Max, &across);
        if !self.has_indices {
            return Some(vec![largest.reshape(&shape)]);
        }
        let places = patches(x.positions(given.iter().product()).reshape(&given), &spans, -1.0);
        // A pad may equal the largest element, but has no place.
        let is_largest =
            elements.binary(Equal, largest).binary(LogicalOr, elements.binary(NotEqual, elements));
        let is_largest = is_largest.binary(LogicalAnd, x.positions(1).binary(Less, places + 1.0));
        let first = ArgReduce { function: ArgReduceFn::Argmax, axis: Some(1), keepdims: true };
        let first = is_largest.cast(DType::F32).then(first);
        let place = x.apply(TakeAlong { axis: 1 }, &[places, first]);
        Some(vec![largest.reshape(&shape), place.reshape(&shape)])
    }
}

/// `x / (bias + alpha * mean(x ** 2)) ** beta`, where the mean is over `size` neighbouring channels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalResponseNorm {
    pub size: usize,
    pub alpha: f64,
    pub beta: f64,
    pub bias: f64,
}

impl Operator for LocalResponseNorm {
    fn type_name(&self) -> &'static str {
        "LRN"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        floats("x", x)?;
        ensure!(x.rank() >= 2, "x must have at least 2 axes");
        ensure!(self.size > 0, "expected a size above 0");
        Ok(smallvec![*x])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, shape) = (inputs[0].widened(), inputs[0].shape());
        let squares = (x * x).reshape(&[shape[0], 1, shape[1], shape[2..].iter().product()]);
        let pads = [[(self.size as i64 - 1) / 2, self.size as i64 / 2], [0, 0]];
        let window = Window::plain(vec![[0, 0]; 2]);
        let sum =
            Pool { function: PoolFn::Sum, kernel: vec![self.size, 1], window, has_indices: false };
        let total = padded(squares, &pads, 0.0).then(sum).reshape(&shape);
        let divisor =
            (total * (self.alpha / self.size as f64) + self.bias).binary(Power, self.beta);
        Some(vec![(x / divisor).cast(inputs[0].dtype())])
    }
}
