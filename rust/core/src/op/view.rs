//! Operators that give the same bytes another shape.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::same;
use super::{Axes, DimSpec, Inference, Operator, Outputs};
use crate::{Dim, Error, Expr, Result, ensure, shape_from};

/// An element count: a number times some dynamic lengths.
struct Count {
    factor: usize,
    dynamic: Vec<Dim>,
}

impl Count {
    fn of(dims: &[Dim]) -> Result<Self> {
        let factor = dims.iter().filter_map(|dim| dim.known()).try_fold(1, usize::checked_mul);
        Ok(Self {
            factor: factor.ok_or_else(|| Error::new("the element count overflows 64 bits"))?,
            dynamic: dims.iter().copied().filter(|dim| dim.known().is_none()).collect(),
        })
    }

    fn expr(&self) -> Option<Expr> {
        let number = Dim::Known(self.factor).expr()?;
        self.dynamic.iter().try_fold(number, |product, dim| product.times(&dim.expr()?))
    }

    /// `self / divisor`, as far as it can be told before setup.
    fn divide(&self, divisor: &Self) -> Result<Dim> {
        let (count, rest) = (self.factor, divisor.factor);
        if !self.dynamic.is_empty() || !divisor.dynamic.is_empty() {
            return Ok(self
                .expr()
                .zip(divisor.expr())
                .and_then(|(a, b)| a.exactly_over(&b))
                .into());
        }
        ensure!(
            rest > 0 && count % rest == 0,
            "-1 has no value: {count} elements do not divide into groups of {rest}"
        );
        Ok(Dim::Known(count / rest))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reshape {
    /// One length may be -1.
    pub shape: Vec<DimSpec>,
    /// Whether a 0 stands for the input's length along that axis, as in ONNX.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub copies_zeros: bool,
}

impl Operator for Reshape {
    fn type_name(&self) -> &'static str {
        "Reshape"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let is_free = |spec: &DimSpec| matches!(spec, DimSpec::Length(-1));
        let length = |(axis, spec)| match cx.dim(spec)? {
            Dim::Known(0) if self.copies_zeros => {
                Ok(x.dims.get(axis).copied().unwrap_or(Dim::Known(0)))
            }
            dim => Ok(dim),
        };
        let fixed = self.shape.iter().enumerate().filter(|(_, spec)| !is_free(spec));
        let mut dims = fixed.map(length).collect::<Result<Vec<_>>>()?;
        ensure!(self.shape.len() <= dims.len() + 1, "only one length can be -1");
        let (old, new) = (Count::of(&x.dims)?, Count::of(&dims)?);
        if let Some(free) = self.shape.iter().position(is_free) {
            dims.insert(free, old.divide(&new)?);
        } else if old.dynamic.is_empty() && new.dynamic.is_empty() {
            same("the old and new element counts", Dim::Known(old.factor), Dim::Known(new.factor))?;
        }
        Ok(smallvec![x.with_dims(shape_from(dims)?)])
    }

    fn is_view(&self) -> bool {
        true
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpandDims {
    pub axis: Axes,
}

impl Operator for ExpandDims {
    fn type_name(&self) -> &'static str {
        "ExpandDims"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let added = if let Axes::Many(axes) = &self.axis { axes.len() } else { 1 };
        let mut axes = self.axis.resolve(x.rank() + added)?;
        axes.sort_unstable();
        let mut dims = x.dims.to_vec();
        for axis in axes {
            dims.insert(axis, Dim::Known(1));
        }
        Ok(smallvec![x.with_dims(shape_from(dims)?)])
    }

    fn is_view(&self) -> bool {
        true
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Squeeze {
    pub axis: Axes,
}

impl Operator for Squeeze {
    fn type_name(&self) -> &'static str {
        "Squeeze"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let axes = self.axis.resolve(x.rank())?;
        for &axis in &axes {
            let length = x.dims[axis].known().unwrap_or(1);
            ensure!(length == 1, "axis {axis} has length {length}, not 1");
        }
        let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
        Ok(smallvec![x.with_dims(kept.map(|axis| x.dims[axis]).collect())])
    }

    fn is_view(&self) -> bool {
        true
    }
}
