//! Resizing, one axis at a time. Positions are worked out in float32, as in ONNX Runtime and PyTorch.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::op::BinaryFn::{Greater, GreaterEqual, Less, LogicalOr, NotEqual};
use crate::op::UnaryFn::{Absolute, Ceil, Floor, Relu};
use crate::op::inference::floats;
use crate::op::{Axes, Gather, Inference, Operator, Outputs, ReduceFn, Term};
use crate::{DType, Dim, Error, Expr, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

impl Interpolation {
    /// How far from a position the elements lie that it takes.
    pub(super) fn radius(self) -> usize {
        if self == Self::Cubic { 2 } else { 1 }
    }

    /// The weight of an element at that distance. `a` is the cubic's coefficient.
    pub(super) fn weight(self, distance: Term, a: f64) -> Term {
        let d = distance.unary(Absolute);
        if self != Self::Cubic {
            return (-d + 1.0).unary(Relu);
        }
        let (near, far) =
            ((d * (a + 2.0) - (a + 3.0)) * d * d + 1.0, (d - 1.0) * (d - 2.0) * (d - 2.0) * a);
        far.unless(d.binary(Less, 1.0), near).unless(d.binary(GreaterEqual, 2.0), 0.0)
    }
}

/// Where in the input an output position lies. The names are ONNX's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixelForNn,
    TfCropAndResize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rounding {
    RoundPreferFloor,
    RoundPreferCeil,
    Floor,
    Ceil,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resize {
    /// For each axis, its new length. Without one, it is the old length times the scale.
    pub sizes: Vec<Option<usize>>,
    /// For each axis. Without one, it is the ratio of the lengths.
    pub scales: Vec<Option<f32>>,
    pub mode: Interpolation,
    pub coordinates: Coordinates,
    pub rounding: Rounding,
    pub cubic_coefficient: f64,
    /// Whether elements past the edge have no weight. Otherwise the edge repeats.
    pub excludes_outside: bool,
    pub antialias: bool,
    /// For `tf_crop_and_resize`: each axis's start and end, from 0 to 1, and what lies outside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub crop: Option<(Vec<[f32; 2]>, f64)>,
}

impl Resize {
    fn length(&self, axis: usize, dim: Dim) -> Dim {
        match (self.sizes[axis], self.scales[axis], dim) {
            (Some(size), ..) => Dim::Known(size),
            (_, None, _) => dim,
            (_, Some(scale), _) if scale.fract() == 0.0 => {
                dim.expr().and_then(|x| x.times(&Expr::number(scale as i64))).into()
            }
            (_, Some(scale), Dim::Known(length)) => Dim::Known((length as f32 * scale) as usize),
            _ => Dim::Unknown,
        }
    }

    /// Where each of `new` positions lies, along an axis of `old`.
    fn sources<'a>(&self, x: Term<'a>, axis: usize, [old, new]: [f64; 2], scale: f64) -> Term<'a> {
        let at = x.positions(new as usize).cast(DType::F32);
        let half_pixel = || (at + 0.5) / scale - 0.5;
        match (self.coordinates, &self.crop) {
            (Coordinates::PytorchHalfPixel | Coordinates::AlignCorners, _) if new == 1.0 => at,
            (Coordinates::AlignCorners, _) => at * (old - 1.0) / (new - 1.0),
            (Coordinates::Asymmetric, _) => at / scale,
            (Coordinates::TfHalfPixelForNn, _) => (at + 0.5) / scale,
            (Coordinates::HalfPixelSymmetric, _) => half_pixel() + (old - new / scale) / 2.0,
            (Coordinates::TfCropAndResize, Some((ends, _))) => {
                let [start, end] = ends[axis].map(f64::from);
                match new {
                    1.0 => at + (start + end) / 2.0 * (old - 1.0),
                    _ => at * (end - start) * (old - 1.0) / (new - 1.0) + start * (old - 1.0),
                }
            }
            _ => half_pixel(),
        }
    }

    /// `x` is `[outer, length, inner]`, and so is the result.
    fn interpolated<'a>(&self, x: Term<'a>, sources: Term<'a>, scale: f64) -> Term<'a> {
        let (last, new) = (x.shape()[1] as f64 - 1.0, sources.shape()[0]);
        let take =
            |at: Term<'a>| x.apply(Gather { axis: 1 }, &[x, at.clamp(0.0, last).cast(DType::I32)]);
        if self.mode == Interpolation::Nearest {
            return take(match self.rounding {
                Rounding::RoundPreferFloor => (sources - 0.5).unary(Ceil),
                Rounding::RoundPreferCeil => (sources + 0.5).unary(Floor),
                Rounding::Floor => sources.unary(Floor),
                Rounding::Ceil => sources.unary(Ceil),
            });
        }
        let narrowing = if self.antialias { scale.min(1.0) } else { 1.0 };
        let radius = (self.mode.radius() as f64 / narrowing).ceil();
        let (count, across) = (2 * radius as usize, Some(Axes::One(0)));
        let offsets = x.positions(count).cast(DType::F32).reshape(&[count, 1]) - (radius - 1.0);
        let taps = sources.unary(Floor) + offsets;
        let distances = (taps.cast(x.dtype()) - sources.cast(x.dtype())) * narrowing;
        let mut weights = self.mode.weight(distances, self.cubic_coefficient);
        if self.excludes_outside {
            weights = weights.unless(taps.binary(NotEqual, taps.clamp(0.0, last)), 0.0);
        }
        if self.excludes_outside || self.antialias {
            weights = weights / weights.reduce(ReduceFn::Sum, &across);
        }
        let terms = take(taps) * weights.reshape(&[count, new, 1]);
        terms.reduce(ReduceFn::Sum, &Some(Axes::One(1))).reshape(&[x.shape()[0], new, x.shape()[2]])
    }

    fn along<'a>(&self, x: Term<'a>, axis: usize) -> Term<'a> {
        let mut shape = x.shape();
        let old = shape[axis];
        let new = self.length(axis, Dim::Known(old)).known().unwrap_or(old);
        let scale = f64::from(self.scales[axis].unwrap_or(new as f32 / old as f32));
        let crop = self.crop.as_ref().filter(|(ends, _)| ends[axis] != [0.0, 1.0]);
        if new == old && scale == 1.0 && crop.is_none() {
            return x;
        }
        let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|x| x.iter().product());
        let sources = self.sources(x, axis, [old as f64, new as f64], scale);
        let mut y = self.interpolated(x.reshape(&[outer, old, inner]), sources, scale);
        if let Some(&(_, fill)) = crop {
            let is_past = sources.binary(Greater, old as f64 - 1.0);
            y = y.unless(
                sources.binary(Less, 0.0).binary(LogicalOr, is_past).reshape(&[new, 1]),
                fill,
            );
        }
        shape[axis] = new;
        y.reshape(&shape)
    }
}

impl Operator for Resize {
    fn type_name(&self) -> &'static str {
        "Resize"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        let crops = self.crop.as_ref().map_or(x.rank(), |(ends, _)| ends.len());
        let counts = [self.sizes.len(), self.scales.len(), crops];
        ensure!(counts == [x.rank(); 3], "expected a size or scale for each of {} axes", x.rank());
        let is_sane = self.scales.iter().flatten().all(|&scale| scale > 0.0 && scale < 1e9);
        ensure!(is_sane, "given the scales {:?}, expected numbers above 0", self.scales);
        if self.mode != Interpolation::Nearest {
            floats("x", x)?;
        }
        let length = |(axis, &dim)| match (dim, self.length(axis, dim)) {
            (Dim::Known(0), Dim::Known(new @ 1..)) => {
                Err(Error::new(format!("axis {axis} is empty, so it cannot grow to {new}")))
            }
            (Dim::Known(_), Dim::Unknown) => Err(Error::new("a length overflows 64 bits")),
            (_, new) => Ok(new),
        };
        Ok(smallvec![x.with_dims(x.dims.iter().enumerate().map(length).collect::<Result<_>>()?)])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let x = if self.mode == Interpolation::Nearest { inputs[0] } else { inputs[0].widened() };
        // The last axis is the slowest to take from, so it goes first, while the tensor is small.
        let y = (0..self.sizes.len()).rev().fold(x, |x, axis| self.along(x, axis));
        Some(vec![y.cast(inputs[0].dtype())])
    }
}
