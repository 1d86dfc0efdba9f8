//! The statistics of each tensor of a dump.

use ar_core::{DType, Result, Shape};
use ar_formats::statistics::Statistics;
use ar_formats::stored::{Element, Figures, Stored};
use serde::Serialize;

use crate::Progress;
use crate::number::Number;
use crate::tiles::{self, Readable, Tile, unravel};
use crate::values::{parts, widened};
use crate::work::{Identity, once_each};

/// Max and min pass over NaN. Padding is left out where the logical shape is known.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    max: Option<Number>,
    min: Option<Number>,
    mean: Option<Number>,
    norm: Option<Number>,
    /// These three are known only from the data.
    nans: Option<u64>,
    infinities: Option<u64>,
    first_non_finite: Option<Vec<usize>>,
    /// Why it could not be read.
    error: Option<String>,
}

#[derive(Default)]
pub(crate) struct Tally {
    pub statistics: Statistics,
    nans: u64,
    infinities: u64,
    first: Option<usize>,
}

impl Tally {
    fn of_tile(dtype: DType, tile: &Tile, bytes: &[u8]) -> Self {
        let statistics = match dtype {
            _ if dtype.is_integer() || matches!(dtype, DType::F32 | DType::F64 | DType::BF16) => {
                Statistics::of(dtype, bytes)
            }
            DType::C128 => Statistics::of(DType::F64, bytes),
            _ => Statistics::of(DType::F32, bytemuck::cast_slice(&widened::<f32>(dtype, bytes))),
        };
        let mut tally = Self { statistics, ..Self::default() };
        if statistics.figures().is_some_and(|([.., norm], _)| !norm.is_finite()) {
            for (index, value) in
                widened::<f64>(dtype, bytes).iter().enumerate().filter(|(_, x)| !x.is_finite())
            {
                *if value.is_nan() { &mut tally.nans } else { &mut tally.infinities } += 1;
                tally.first.get_or_insert_with(|| tile.place_of(index / parts(dtype)));
            }
        }
        tally
    }

    pub fn of(source: &Readable, progress: &Progress) -> Result<Self> {
        let merge = |a: Self, b: Self| Self {
            statistics: a.statistics.merge(b.statistics),
            nans: a.nans + b.nans,
            infinities: a.infinities + b.infinities,
            first: a.first.into_iter().chain(b.first).min(),
        };
        tiles::fold(
            [source],
            progress,
            |tile, [bytes]| Self::of_tile(source.dtype(), tile, bytes),
            merge,
        )
    }
}

impl Summary {
    fn of_figures(figures: Option<Figures>) -> Self {
        let [max, min, mean, norm] =
            figures.map_or([None; 4], |all| all.map(|figure| Some(figure.into())));
        Self { max, min, mean, norm, ..Self::default() }
    }

    fn of(stored: &Stored, progress: &Progress) -> Result<Self> {
        let (Element::Known(dtype), Some(_)) = (stored.element, &stored.data) else {
            let known = stored.measured.map_or(4, |measured| measured.figures);
            let all = Self::of_figures(stored.figures.filter(|_| known > 0));
            return Ok(Self {
                mean: all.mean.filter(|_| known > 2),
                norm: all.norm.filter(|_| known > 3),
                ..all
            });
        };
        let unblocked = stored.logical.and_then(|_| Readable::of(stored, None).ok());
        let source = unblocked.map_or_else(|| Readable::as_stored(stored), Ok)?;
        let tally = Tally::of(&source, progress)?;
        let (figures, exact) = tally.statistics.figures().unzip();
        let mut summary = Self::of_figures(figures);
        if let Some([max, min]) = exact.flatten() {
            (summary.max, summary.min) = (Some(Number::Integer(max)), Some(Number::Integer(min)));
        } else if parts(dtype) > 1 {
            summary = Self { norm: summary.norm, ..Self::default() };
        }
        let first_non_finite = tally.first.map(|place| unravel(place, source.shape()).to_vec());
        Ok(Self {
            nans: Some(tally.nans),
            infinities: Some(tally.infinities),
            first_non_finite,
            ..summary
        })
    }
}

pub(crate) fn elements(dims: &Shape) -> usize {
    dims.iter().product()
}

/// Uses the current thread pool.
pub fn summarize(tensors: &[&Stored], progress: &Progress) -> Vec<Summary> {
    let key = |stored: &&Stored| Some((Identity::of(stored)?, elements(&stored.dims)));
    let failed =
        |error: ar_core::Error| Summary { error: Some(error.to_string()), ..Summary::default() };
    once_each(tensors, progress, key, |stored| Summary::of(stored, progress).unwrap_or_else(failed))
}
