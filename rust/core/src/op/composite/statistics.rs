//! Operators that measure each element against the others along some axes.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::pointwise::log1p;
use crate::op::BinaryFn::{Equal, Less};
use crate::op::UnaryFn::{Absolute, Exp, LogicalNot, Rsqrt};
use crate::op::inference::floats;
use crate::op::{Axes, Inference, Operator, Outputs, Reduce, ReduceFn, Softmax, Term};
use crate::{Result, Shape};

/// `log(sum(exp(shifted)))`. The peak's term of 1 stays apart, or it would absorb tiny ones.
fn log_of_total<'a>(shifted: Term<'a>, axis: &Option<Axes>) -> Term<'a> {
    let is_peak = shifted.binary(Equal, 0.0);
    let others = shifted.unary(Exp).unless(is_peak, 0.0).reduce(ReduceFn::Sum, axis);
    log1p(others + (is_peak.cast(shifted.dtype()).reduce(ReduceFn::Sum, axis) - 1.0))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogSoftmax {
    pub axis: i64,
}

impl Operator for LogSoftmax {
    fn type_name(&self) -> &'static str {
        "LogSoftmax"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        Softmax { axis: self.axis }.infer(cx)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, axis) = (inputs[0].widened(), Some(Axes::One(self.axis)));
        if x.shape().contains(&0) {
            return Some(vec![inputs[0]]);
        }
        let shifted = x - x.reduce(ReduceFn::Max, &axis);
        Some(vec![(shifted - log_of_total(shifted, &axis)).cast(inputs[0].dtype())])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogSumExp {
    /// `None` reduces every axis.
    pub axis: Option<Axes>,
    pub keepdims: bool,
}

impl LogSumExp {
    fn as_mean(&self) -> Reduce {
        Reduce::new(ReduceFn::Mean, &self.axis, self.keepdims)
    }
}

impl Operator for LogSumExp {
    fn type_name(&self) -> &'static str {
        "ReduceLogSumExp"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        self.as_mean().infer(cx)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, shape) = (inputs[0].widened(), inputs[0].shape());
        // The sum of nothing is 0, which will do for the peak.
        let largest = if shape.contains(&0) { ReduceFn::Sum } else { ReduceFn::Max };
        let peak = x.reduce(largest, &self.axis);
        let peak =
            peak.unless(peak.unary(Absolute).binary(Less, f64::INFINITY).unary(LogicalNot), 0.0);
        let result = (log_of_total(x - peak, &self.axis) + peak).cast(inputs[0].dtype());
        let axes = self.as_mean().axes(shape.len()).ok()?;
        let kept: Shape =
            (0..shape.len()).filter(|at| !axes.contains(at)).map(|at| shape[at]).collect();
        Some(vec![if self.keepdims { result } else { result.reshape(&kept) }])
    }
}

/// `(x - mean) / sqrt(variance + eps)` over some axes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standardize {
    pub axis: Option<Axes>,
    pub eps: f64,
    /// Whether the mean and that inverse root are outputs too, in float32 or wider.
    pub has_statistics: bool,
}

impl Operator for Standardize {
    fn type_name(&self) -> &'static str {
        "Standardize"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        floats("x", x)?;
        let mean = Reduce::new(ReduceFn::Mean, &self.axis, true);
        let mean = cx.output_of(mean, &[x.with_dtype(x.dtype.widened())])?;
        Ok(if self.has_statistics { smallvec![*x, mean, mean] } else { smallvec![*x] })
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let x = inputs[0].widened();
        let mean = x.reduce(ReduceFn::Mean, &self.axis);
        let centered = x - mean;
        let inverse =
            ((centered * centered).reduce(ReduceFn::Mean, &self.axis) + self.eps).unary(Rsqrt);
        let result = (centered * inverse).cast(inputs[0].dtype());
        Some(if self.has_statistics { vec![result, mean, inverse] } else { vec![result] })
    }
}
