//! Operators that count, accumulate, sort or index along one axis.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::{has_dtype, indices, same_dims};
use super::movement::check_indices;
use super::{Inference, Operator, Outputs, axis_index};
use crate::{DType, Dim, Result, Signature, TensorDesc, ensure};

fn int64_list(length: usize) -> Outputs {
    smallvec![Signature::new(DType::I64, [Dim::Known(length)].into_iter().collect())]
}

/// A tensor's shape, as a tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShapeOf {}

impl Operator for ShapeOf {
    fn type_name(&self) -> &'static str {
        "Shape"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        Ok(int64_list(x.rank()))
    }
}

/// `0, 1, ..., count - 1`. A negative count gives nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arange {
    pub count: i64,
}

impl Operator for Arange {
    fn type_name(&self) -> &'static str {
        "Range"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [] = cx.exactly()?;
        Ok(int64_list(self.count.max(0) as usize))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CumSum {
    pub axis: i64,
}

impl Operator for CumSum {
    fn type_name(&self) -> &'static str {
        "Cumsum"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
        axis_index(self.axis, x.rank())?;
        Ok(smallvec![*x])
    }
}

/// The largest or smallest elements in order, and their positions. NaN is the largest of all, and
/// equal elements keep their order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopK {
    /// `None` takes them all.
    pub k: Option<usize>,
    pub axis: i64,
    pub largest: bool,
}

impl Operator for TopK {
    fn type_name(&self) -> &'static str {
        "TopK"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let (axis, mut dims) = (axis_index(self.axis, x.rank())?, x.dims);
        if let Some(k) = self.k {
            let length = dims[axis].known().unwrap_or(k);
            ensure!(k <= length, "k is {k}, but the axis has only {length} elements");
            dims[axis] = Dim::Known(k);
        }
        Ok(smallvec![x.with_dims(dims), Signature::new(DType::I64, dims)])
    }
}

/// Checks `index` as positions along `axis` of `x`, for each position along the other axes.
fn check_along(x: &Signature, index: &Signature, axis: i64) -> Result<()> {
    indices("indices", index)?;
    let axis = axis_index(axis, x.rank())?;
    ensure!(x.rank() == index.rank(), "x and indices must have the same number of axes");
    for other in (0..x.rank()).filter(|&other| other != axis) {
        let is_longer =
            index.dims[other].known().zip(x.dims[other].known()).is_some_and(|(a, b)| a > b);
        ensure!(!is_longer, "indices are longer than x along axis {other}");
    }
    Ok(())
}

/// `out[i, j] = x[indices[i, j], j]`, for axis 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TakeAlong {
    pub axis: i64,
}

impl Operator for TakeAlong {
    fn type_name(&self) -> &'static str {
        "GatherElements"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, index] = cx.exactly()?;
        check_along(x, index, self.axis).map(|()| smallvec![x.with_dims(index.dims)])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[1]
    }

    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        check_indices(inputs, self.axis, contents[0])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Merge {
    Add,
    Mul,
    Max,
    Min,
}

/// A copy of `x` in which `out[indices[i, j], j] = updates[i, j]`, for axis 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scatter {
    pub axis: i64,
    /// How an update joins what is there. `None` replaces it.
    pub reduction: Option<Merge>,
}

impl Operator for Scatter {
    fn type_name(&self) -> &'static str {
        "ScatterElements"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, index, updates] = cx.exactly()?;
        check_along(x, index, self.axis)?;
        has_dtype("updates", updates, x.dtype)?;
        ensure!(x.dtype != DType::Bool || self.reduction.is_none(), "bool cannot be reduced");
        same_dims("the shapes of indices and updates", &index.dims, &updates.dims)?;
        Ok(smallvec![*x])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[1]
    }

    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        check_indices(inputs, self.axis, contents[0])
    }
}
