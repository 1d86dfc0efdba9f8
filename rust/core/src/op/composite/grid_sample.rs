//! Sampling a tensor at positions that another tensor gives.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::Interpolation;
use crate::op::BinaryFn::{LogicalOr, Minimum, NotEqual, Remainder};
use crate::op::UnaryFn::{Floor, Rint};
use crate::op::inference::{floats, same};
use crate::op::{Inference, Operator, Outputs, Ports, TakeAlong, Term};
use crate::{DType, Dim, Result, Shape, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// `grid` is `[batch, positions..., coordinates]`. Those run from -1 to 1, and the last axis's is first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GridSample {
    pub mode: Interpolation,
    pub outside: Outside,
    pub align_corners: bool,
    /// Whether the coordinates count elements instead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_pixels: bool,
}

/// One of the elements that a position takes.
#[derive(Clone, Copy)]
struct Tap<'a> {
    place: Term<'a>,
    weight: Term<'a>,
    is_outside: Term<'a>,
}

impl GridSample {
    fn brought_inside<'a>(&self, at: Term<'a>, length: f64) -> Term<'a> {
        let (low, width) = if self.align_corners { (0.0, length - 1.0) } else { (-0.5, length) };
        match self.outside {
            Outside::Zeros => at,
            Outside::Reflection if width > 0.0 => {
                let turned = (at - low).binary(Remainder, 2.0 * width);
                (turned.binary(Minimum, -turned + 2.0 * width) + low).clamp(0.0, length - 1.0)
            }
            _ => at.clamp(0.0, length - 1.0),
        }
    }

    fn taps<'a>(&self, coordinate: Term<'a>, length: f64) -> Vec<Tap<'a>> {
        let at = match self.align_corners {
            _ if self.is_in_pixels => coordinate,
            true => (coordinate + 1.0) / 2.0 * (length - 1.0),
            false => ((coordinate + 1.0) * length - 1.0) / 2.0,
        };
        // A cubic brings each element inside, and not the position.
        let at =
            if self.mode == Interpolation::Cubic { at } else { self.brought_inside(at, length) };
        let tap = |own: Term<'a>, weight| {
            let own = self.brought_inside(own, length);
            let is_outside = own.binary(NotEqual, own.clamp(0.0, length - 1.0));
            Tap { place: own.unless(is_outside, 0.0).cast(DType::I64), weight, is_outside }
        };
        if self.mode == Interpolation::Nearest {
            return vec![tap(at.unary(Rint), at.number(1.0))];
        }
        let (radius, below) = (self.mode.radius() as i32, at.unary(Floor));
        let places = (1 - radius..=radius).map(|offset| below + f64::from(offset));
        places.map(|own| tap(own, self.mode.weight(own - at, -0.75))).collect()
    }
}

impl Operator for GridSample {
    fn type_name(&self) -> &'static str {
        "GridSample"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["x", "grid"])
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, grid] = cx.exactly()?;
        floats("x", x).and(floats("grid", grid))?;
        let rank = x.rank();
        ensure!(
            (3..=5).contains(&rank) && grid.rank() == rank,
            "x and grid must both have 3, 4 or 5 axes"
        );
        ensure!(!x.dims[2..].contains(&Dim::Known(0)), "x has no positions to sample");
        same(
            "the coordinates of grid and the axes to sample",
            grid.dims[rank - 1],
            Dim::Known(rank - 2),
        )?;
        let leading = [same("the batches of x and grid", x.dims[0], grid.dims[0])?, x.dims[1]];
        Ok(smallvec![x.with_dims(leading.iter().chain(&grid.dims[1..rank - 1]).copied().collect())])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, given, points) = (inputs[0].widened(), inputs[0].shape(), inputs[1].shape());
        let (&axes, lengths) = points[1..].split_last()?;
        let (batch, channels, count) = (given[0], given[1], lengths.iter().product());
        let grid = inputs[1].widened().reshape(&[batch, count, axes]);
        let along = |axis: usize| {
            let coordinate =
                grid.slice(2, axes - 1 - axis..axes - axis).reshape(&[batch, 1, count]);
            self.taps(coordinate, given[2 + axis] as f64)
        };
        let corners = (1..axes).fold(along(0), |so_far, axis| {
            let (own, length) = (along(axis), given[2 + axis] as f64);
            let join = |(a, b): (&Tap<'a>, &Tap<'a>)| Tap {
                place: a.place * length + b.place,
                weight: a.weight * b.weight,
                is_outside: a.is_outside.binary(LogicalOr, b.is_outside),
            };
            so_far.iter().flat_map(|a| own.iter().map(move |b| (a, b))).map(join).collect()
        });
        let planes = x.reshape(&[batch, channels, given[2..].iter().product()]);
        let term = |Tap { place, weight, is_outside }: Tap<'a>| {
            let places = place.broadcast_to(&[batch, channels, count]);
            (x.apply(TakeAlong { axis: 2 }, &[planes, places]) * weight.cast(x.dtype()))
                .unless(is_outside, 0.0)
        };
        let shape: Shape = given[..2].iter().chain(lengths).copied().collect();
        let total = corners.into_iter().map(term).reduce(|a, b| a + b)?;
        Some(vec![total.cast(inputs[0].dtype()).reshape(&shape)])
    }
}
