//! Operators that combine the elements along some axes: reductions, softmax and norms.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::{axes, floats, has_dtype, same};
use super::{Axes, Inference, Operator, Outputs, Term, axis_index};
use crate::{DType, Dim, Dims, Result, Shape, Signature, bail, ensure};

fn reduced_dims(x: &Signature, axes: &[usize], keepdims: bool) -> Dims {
    let kept = |(axis, &dim)| match axes.contains(&axis) {
        true => keepdims.then_some(Dim::Known(1)),
        false => Some(dim),
    };
    x.dims.iter().enumerate().filter_map(kept).collect()
}

fn not_empty(x: &Signature, axes: &[usize]) -> Result<()> {
    match axes.iter().find(|&&axis| x.dims[axis] == Dim::Known(0)) {
        Some(axis) => bail!("axis {axis} is empty, so it has no largest or smallest element"),
        None => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReduceFn {
    Sum,
    Mean,
    Prod,
    Max,
    Min,
    Any,
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reduce {
    pub function: ReduceFn,
    /// `None` reduces every axis.
    pub axis: Option<Axes>,
    pub keepdims: bool,
    /// Whether the largest of nothing is the type's lowest number, and the smallest its highest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allows_empty: bool,
}

impl Reduce {
    pub fn new(function: ReduceFn, axis: &Option<Axes>, keepdims: bool) -> Self {
        Self { function, axis: axis.clone(), keepdims, allows_empty: false }
    }

    /// The reduced axes, ascending.
    pub fn axes(&self, rank: usize) -> Result<Shape> {
        let mut axes = match &self.axis {
            Some(axes) => axes.resolve(rank)?,
            None => (0..rank).collect(),
        };
        axes.sort_unstable();
        Ok(axes)
    }
}

impl Operator for Reduce {
    fn type_name(&self) -> &'static str {
        match self.function {
            ReduceFn::Sum => "ReduceSum",
            ReduceFn::Mean => "ReduceMean",
            ReduceFn::Prod => "ReduceProd",
            ReduceFn::Max => "ReduceMax",
            ReduceFn::Min => "ReduceMin",
            ReduceFn::Any => "ReduceAny",
            ReduceFn::All => "ReduceAll",
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let axes = self.axes(x.rank())?;
        match self.function {
            ReduceFn::Sum | ReduceFn::Prod => {
                ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
            }
            ReduceFn::Mean => floats("x", x)?,
            ReduceFn::Max | ReduceFn::Min if self.allows_empty => {}
            ReduceFn::Max | ReduceFn::Min => not_empty(x, &axes)?,
            ReduceFn::Any | ReduceFn::All => has_dtype("x", x, DType::Bool)?,
        }
        Ok(smallvec![x.with_dims(reduced_dims(x, &axes, self.keepdims))])
    }

    /// Only for an empty input, which no device's kernel takes.
    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, dtype) = (inputs[0], inputs[0].dtype());
        (self.allows_empty && x.shape().contains(&0)).then_some(())?;
        let (zeros, lowest) =
            (x.then(Self::new(ReduceFn::Sum, &self.axis, self.keepdims)), x.number(dtype.lowest()));
        // Integers wrap round from their lowest to their highest.
        let highest = || if dtype.is_float() { -lowest } else { lowest - 1.0 };
        Some(vec![zeros + if self.function == ReduceFn::Max { lowest } else { highest() }])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ArgReduceFn {
    Argmax,
    Argmin,
}

/// The index of the first largest or smallest element. A NaN wins, as in NumPy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArgReduce {
    pub function: ArgReduceFn,
    /// `None` indexes the flattened tensor.
    pub axis: Option<i64>,
    pub keepdims: bool,
}

impl ArgReduce {
    pub fn axes(&self, rank: usize) -> Result<Shape> {
        self.axis.map_or_else(|| Ok((0..rank).collect()), |axis| Axes::One(axis).resolve(rank))
    }
}

impl Operator for ArgReduce {
    fn type_name(&self) -> &'static str {
        match self.function {
            ArgReduceFn::Argmax => "ArgMaxV2",
            ArgReduceFn::Argmin => "ArgMin",
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let axes = self.axes(x.rank())?;
        not_empty(x, &axes)?;
        Ok(smallvec![Signature::new(DType::I64, reduced_dims(x, &axes, self.keepdims))])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Softmax {
    pub axis: i64,
}

impl Operator for Softmax {
    fn type_name(&self) -> &'static str {
        "SoftmaxV2"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        floats("x", x)?;
        axis_index(self.axis, x.rank())?;
        Ok(smallvec![*x])
    }
}

/// Checks a norm over the last axis of `x`, with one weight per position of that axis.
fn infer_norm(x: &Signature, weights: &[(&str, &Signature)], eps: f64) -> Result<Outputs> {
    floats("x", x)?;
    ensure!(eps >= 0.0, "eps must not be negative, but is {eps}");
    let Some(&width) = x.dims.last() else { bail!("x must have at least 1 axis") };
    for &(port, weight) in weights {
        has_dtype(port, weight, x.dtype)?;
        let [length] = axes(port, weight, "[width]")?;
        same("the lengths of a row and of its weights", width, length)?;
    }
    Ok(smallvec![*x])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RmsNorm {
    pub eps: f64,
}

impl Operator for RmsNorm {
    fn type_name(&self) -> &'static str {
        "RmsNorm"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, weight] = cx.exactly()?;
        infer_norm(x, &[("weight", weight)], self.eps)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerNorm {
    pub eps: f64,
}

impl Operator for LayerNorm {
    fn type_name(&self) -> &'static str {
        "LayerNorm"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, weight, bias] = cx.exactly()?;
        infer_norm(x, &[("weight", weight), ("bias", bias)], self.eps)
    }
}
