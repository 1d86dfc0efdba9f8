//! Operators that copy elements without changing them.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::{axes, broadcast, first_outside, has_dtype, indices, same, same_dims};
use super::{Axes, DimSpec, Inference, Operator, Outputs, Ports, axis_index};
use crate::{DType, Dim, Error, Expr, Result, Shape, TensorDesc, bail, ensure, shape_from};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duplicate {}

impl Operator for Duplicate {
    fn type_name(&self) -> &'static str {
        "Identity"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        Ok(smallvec![*x])
    }
}

/// A copy of `x`, which fails the run unless every element of `holds` is true.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Require {
    /// Such as `a divisor other than 0`.
    pub expected: String,
}

impl Operator for Require {
    fn type_name(&self) -> &'static str {
        "Require"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["x", "holds"])
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, holds] = cx.exactly()?;
        has_dtype("holds", holds, DType::Bool).map(|()| smallvec![*x])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[1]
    }

    fn check_values(&self, _: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        ensure!(!contents[0].contains(&0), "expected {}", self.expected);
        Ok(())
    }
}

/// Overwrites a variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assign {}

impl Operator for Assign {
    fn type_name(&self) -> &'static str {
        "Assign"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [variable, value] = cx.exactly()?;
        has_dtype("value", value, variable.dtype)?;
        same_dims("the shapes of variable and value", &variable.dims, &value.dims)?;
        Ok(smallvec![*variable])
    }

    fn in_place(&self) -> &'static [usize] {
        &[0]
    }
}

/// Checks the second input as positions along `axis` of the first.
pub(super) fn check_indices(inputs: &[TensorDesc], axis: i64, indices: &[u8]) -> Result<()> {
    let shape = inputs[0].shape();
    let length = shape[axis_index(axis, shape.len())?] as i64;
    match first_outside(inputs[1].dtype(), indices, -length..length) {
        Some((at, index)) => {
            bail!("index {index} (element {at} of indices) is out of range for an axis of {length}")
        }
        None => Ok(()),
    }
}

/// Overwrites the given positions along one axis of a variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexCopy {
    pub axis: i64,
}

impl Operator for IndexCopy {
    fn type_name(&self) -> &'static str {
        "IndexCopy"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [variable, index, values] = cx.exactly()?;
        indices("indices", index)?;
        has_dtype("values", values, variable.dtype)?;
        let mut updated = variable.dims;
        [updated[axis_index(self.axis, variable.rank())?]] = axes("indices", index, "[count]")?;
        same_dims("the shapes of values and of the indexed part", &values.dims, &updated)?;
        Ok(smallvec![*variable])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[1]
    }

    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        check_indices(inputs, self.axis, contents[0])
    }

    fn in_place(&self) -> &'static [usize] {
        &[0]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transpose {
    /// `None` reverses the axes.
    pub axes: Option<Axes>,
}

impl Transpose {
    pub fn with_order(order: &[usize]) -> Self {
        Self { axes: Some(Axes::Many(order.iter().map(|&axis| axis as i64).collect())) }
    }

    /// For each output axis, the input axis that it is.
    pub fn permutation(&self, rank: usize) -> Result<Shape> {
        let Some(axes) = &self.axes else { return Ok((0..rank).rev().collect()) };
        let order = axes.resolve(rank)?;
        ensure!(order.len() == rank, "axes must list all {rank} axes, not {}", order.len());
        Ok(order)
    }
}

impl Operator for Transpose {
    fn type_name(&self) -> &'static str {
        "Transpose"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let order = self.permutation(x.rank())?;
        Ok(smallvec![x.with_dims(order.iter().map(|&axis| x.dims[axis]).collect())])
    }
}

/// What to take along one axis, by Python's rules.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected an index or [start, stop, step]")]
pub enum AxisSlice {
    /// One position, which must exist. The axis stays, with length 1.
    Index(i64),
    /// Start, stop and step. Bounds past either end are clamped.
    Range(Option<i64>, Option<i64>, i64),
}

impl AxisSlice {
    pub fn step(self) -> i64 {
        match self {
            Self::Index(_) => 1,
            Self::Range(_, _, step) => step,
        }
    }

    /// How many positions a range takes of an axis whose length is not known yet.
    pub fn count(dim: Dim, start: Option<&Expr>, stop: Option<&Expr>, step: i64) -> Dim {
        let count = || {
            let (length, zero) = (dim.expr()?, Expr::number(0));
            let place = |bound: &Expr| match bound.as_number() {
                Some(0) => Some(zero.clone()),
                Some(i64::MAX) => Some(length.clone()),
                Some(..0) => length.minus(&zero.minus(bound)?.least(&length)?),
                _ => bound.is_at_least(0).then(|| bound.least(&length))?,
            };
            let (first, end) =
                (start.map_or(Some(zero.clone()), place)?, stop.map_or(dim.expr(), place)?);
            let span = if first == zero { end } else { end.minus(&first.least(&end)?)? };
            span.plus(&Expr::number(step.checked_sub(1)?))?.floor_over(step)
        };
        count().into()
    }

    /// The first position taken from an axis of `length`, and how many are taken.
    pub fn resolve(self, length: usize) -> Result<(usize, usize)> {
        let length = length as i128;
        let from_end = |index: i64| i128::from(index) + if index < 0 { length } else { 0 };
        match self {
            Self::Index(index) => {
                let position = from_end(index);
                ensure!(
                    (0..length).contains(&position),
                    "index {index} is out of range for an axis of {length}"
                );
                Ok((position as usize, 1))
            }
            Self::Range(start, stop, step) => {
                let (low, high) = if step > 0 { (0, length) } else { (-1, length - 1) };
                let (first, last) = if step > 0 { (low, high) } else { (high, low) };
                let start = start.map_or(first, |index| from_end(index).clamp(low, high));
                let stop = stop.map_or(last, |index| from_end(index).clamp(low, high));
                let distance = ((stop - start) * i128::from(step.signum())).max(0) as usize;
                Ok((start.max(0) as usize, distance.div_ceil(step.unsigned_abs() as usize)))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    /// One for each axis.
    pub slices: Vec<AxisSlice>,
}

impl Operator for Slice {
    fn type_name(&self) -> &'static str {
        if self.slices.iter().all(|slice| slice.step() == 1) { "Slice" } else { "StridedSlice" }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let count = self.slices.len();
        ensure!(count == x.rank(), "expected {} indices, not {count}", x.rank());
        let taken = |(&slice, &dim): (&AxisSlice, &Dim)| match (slice, dim) {
            (AxisSlice::Range(_, _, 0), _) => bail!("the step of a slice cannot be 0"),
            (_, Dim::Known(length)) => Ok(Dim::Known(slice.resolve(length)?.1)),
            (AxisSlice::Index(_), _) => Ok(Dim::Known(1)),
            (AxisSlice::Range(None, None, -1), _) => Ok(dim),
            (AxisSlice::Range(start, stop, step), _) => {
                let [start, stop] = [start, stop].map(|bound| bound.map(Expr::number));
                Ok(AxisSlice::count(dim, start.as_ref(), stop.as_ref(), step))
            }
        };
        let dims = self.slices.iter().zip(&x.dims).map(taken).collect::<Result<_>>()?;
        Ok(smallvec![x.with_dims(dims)])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BroadcastTo {
    pub shape: Vec<DimSpec>,
    /// Whether `shape` may broadcast to `x` too, as in ONNX.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub both_ways: bool,
}

impl Operator for BroadcastTo {
    fn type_name(&self) -> &'static str {
        "BroadcastTo"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let dims = self.shape.iter().map(|spec| cx.dim(spec)).collect::<Result<Vec<_>>>()?;
        if self.both_ways {
            return Ok(smallvec![x.with_dims(broadcast(&x.dims, &shape_from(dims)?)?)]);
        }
        ensure!(dims.len() >= x.rank(), "the shape has fewer axes than x");
        for (&from, &to) in x.dims.iter().rev().zip(dims.iter().rev()) {
            if from != Dim::Known(1) {
                same("an axis that is not 1 and its new length", from, to)?;
            }
        }
        Ok(smallvec![x.with_dims(shape_from(dims)?)])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Concat {
    pub axis: i64,
}

impl Operator for Concat {
    fn type_name(&self) -> &'static str {
        "ConcatD"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let Some((first, rest)) = cx.inputs.split_first() else { bail!("expected an input") };
        let axis = axis_index(self.axis, first.rank())?;
        let mut dims = first.dims;
        for part in rest {
            has_dtype("every input", part, first.dtype)?;
            let so_far = std::mem::take(&mut dims[axis]);
            dims = same_dims("the inputs' other axes", &dims, &part.dims)?;
            dims[axis] = match (so_far, part.dims[axis]) {
                (Dim::Known(a), Dim::Known(b)) => Dim::Known(
                    a.checked_add(b).ok_or_else(|| Error::new("the length overflows 64 bits"))?,
                ),
                (a, b) => a.expr().zip(b.expr()).and_then(|(a, b)| a.plus(&b)).into(),
            };
        }
        Ok(smallvec![first.with_dims(dims)])
    }
}

/// NumPy's `take`: negative indices count from the end, and others out of range are an error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gather {
    pub axis: i64,
}

impl Operator for Gather {
    fn type_name(&self) -> &'static str {
        "GatherV2"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, index] = cx.exactly()?;
        indices("indices", index)?;
        let axis = axis_index(self.axis, x.rank())?;
        let dims = x.dims[..axis].iter().chain(&index.dims).chain(&x.dims[axis + 1..]);
        Ok(smallvec![x.with_dims(shape_from(dims.copied())?)])
    }

    fn checked_inputs(&self, _: &[TensorDesc]) -> &'static [usize] {
        &[1]
    }

    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        check_indices(inputs, self.axis, contents[0])
    }
}
