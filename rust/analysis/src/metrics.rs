//! The figures of two tensors of one logical shape, in one pass over both.

use ar_core::{DType, Result};
use ar_kernels::difference::Difference;

use crate::scale::{self, Sample};
use crate::tiles::{self, Readable};
use crate::tolerance::step_between;
use crate::values::{Wide, is_narrow, large_integer, parts, widen};
use crate::{Progress, drift};

/// Numbers that are widened at a time, which then stay in the first-level cache.
const BLOCK: usize = 2048;

/// One element of both tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Element {
    /// Its row-major place.
    pub place: usize,
    pub golden: f64,
    pub target: f64,
    pub error: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Metrics {
    /// Of the finite numbers. As in msprobe, the others count as zero on both sides.
    pub difference: Difference,
    pub count: u64,
    /// How many numbers are NaN, and how many infinite: the golden tensor's, then the target's.
    pub nans: [u64; 2],
    pub infinities: [u64; 2],
    /// The numbers that are not finite on one side and not the same on the other, and the first.
    pub mismatches: u64,
    pub first_mismatch: Option<Element>,
    /// The elements behind `max_error` and `max_excess`.
    pub farthest: Option<Element>,
    pub most_excessive: Option<Element>,
    /// The sizes of the golden values around `most_excessive`.
    neighbours: Vec<f64>,
    sample: Sample,
    pub drift: drift::Sums,
}

impl Metrics {
    fn merge(mut self, other: Self) -> Self {
        let best = |a: Option<Element>, a_size: f64, b: Option<Element>, b_size: f64| match (a, b) {
            (Some(x), Some(y)) if b_size > a_size || (b_size == a_size && y.place < x.place) => b,
            _ => a.or(b),
        };
        let (own, theirs) = (self.difference, other.difference);
        self.farthest = best(self.farthest, own.max_error, other.farthest, theirs.max_error);
        self.most_excessive =
            best(self.most_excessive, own.max_excess, other.most_excessive, theirs.max_excess);
        if self.most_excessive.map(|x| x.place) == other.most_excessive.map(|x| x.place) {
            self.neighbours = other.neighbours;
        }
        self.sample.merge(other.sample);
        self.drift.merge(&other.drift);
        self.first_mismatch = best(self.first_mismatch, 0.0, other.first_mismatch, 0.0);
        self.difference.add(&theirs);
        self.count += other.count;
        self.mismatches += other.mismatches;
        for side in 0..2 {
            self.nans[side] += other.nans[side];
            self.infinities[side] += other.infinities[side];
        }
        self
    }

    /// Counts the numbers that are not finite, zeroes them, and returns how many differ.
    fn clear_non_finite<F: Wide>(
        &mut self,
        golden: &mut [F],
        target: &mut [F],
        place: impl Fn(usize) -> usize,
    ) -> u64 {
        let before = self.mismatches;
        for (index, (g, t)) in golden
            .iter_mut()
            .zip(target)
            .enumerate()
            .filter(|(_, (g, t))| !g.is_finite() || !t.is_finite())
        {
            for (side, value) in [*g, *t].into_iter().enumerate() {
                self.nans[side] += u64::from(value.is_nan());
                self.infinities[side] += u64::from(value.is_infinite());
            }
            if g != t && !(g.is_nan() && t.is_nan()) {
                self.mismatches += 1;
                self.drift.broken += u64::from(!drift::is_mask(*g, *t));
                let (golden, target) = ((*g).into(), (*t).into());
                self.first_mismatch.get_or_insert_with(|| Element {
                    place: place(index),
                    golden,
                    target,
                    error: f64::INFINITY,
                });
            }
            (*g, *t) = (F::zero(), F::zero());
        }
        self.mismatches - before
    }

    /// `exact` gives the distance of a pair of integers that floats would round.
    fn add_block<F: Wide>(
        &mut self,
        [golden, target]: [&mut [F]; 2],
        (rtol, total, step): (f64, usize, (f64, f64)),
        exact: Option<impl Fn(usize, F, F) -> f64>,
        place: impl Fn(usize) -> usize,
    ) {
        let is_same =
            bytemuck::cast_slice::<F, u8>(golden) == bytemuck::cast_slice::<F, u8>(target);
        let mut block = if is_same {
            Difference::of_equal(golden)
        } else {
            Difference::of(golden, target, rtol)
        };
        if !block.error_squares.is_finite() {
            let mismatches = self.clear_non_finite(golden, target, &place);
            block = Difference::of(golden, target, rtol);
            block.within = block.within.map(|count| count - mismatches);
        }
        let element = |index: usize| {
            let (g, t) = (golden[index], target[index]);
            let error = exact
                .as_ref()
                .map_or_else(|| (t.into() - g.into()).abs(), |exact| exact(index, g, t));
            Element { place: index, golden: g.into(), target: t.into(), error }
        };
        let elements = || (0..golden.len()).map(element);
        if exact.is_some() {
            block.error_squares = elements().map(|x| x.error * x.error).sum();
            block.max_error = elements().map(|x| x.error).fold(0.0, f64::max);
            block.max_excess = block.max_error;
        }
        let find =
            |weight: f64, size: f64| elements().find(|x| x.error - weight * x.golden.abs() >= size);
        let placed = |x: Element| Element { place: place(x.place), ..x };
        if block.max_error > self.difference.max_error {
            self.farthest = find(0.0, block.max_error).map(placed);
        }
        if block.max_excess > self.difference.max_excess {
            let found = find(rtol, block.max_excess);
            self.neighbours = found.map_or_else(Vec::new, |x| scale::neighbours(golden, x.place));
            self.most_excessive = found.map(placed);
        }
        // Only float64 has values whose squares vanish.
        if block.golden_squares > 0.0 || size_of::<F>() == size_of::<f64>() {
            self.sample.add([golden, target], total, block.max_error > 0.0);
        }
        self.difference.add(&block);
        self.count += golden.len() as u64;
        self.drift.add([golden, target], block, rtol, step);
    }

    fn of_tile<F: Wide>(
        dtypes: [DType; 2],
        bytes: [&[u8]; 2],
        (rtol, total): (f64, usize),
        place: impl Fn(usize) -> usize,
    ) -> Self {
        let (mut metrics, parts) = (Self::default(), parts(dtypes[0]));
        let is_large = dtypes.iter().any(|dtype| matches!(dtype, DType::I64 | DType::U64));
        let (mut golden, mut target) = ([F::zero(); BLOCK], [F::zero(); BLOCK]);
        let [golden_blocks, target_blocks] =
            [0, 1].map(|side| bytes[side].chunks(BLOCK / parts * dtypes[side].size()));
        for (number, (golden_bytes, target_bytes)) in golden_blocks.zip(target_blocks).enumerate() {
            let len = golden_bytes.len() / dtypes[0].size() * parts;
            let (golden, target) = (&mut golden[..len], &mut target[..len]);
            widen(dtypes[0], golden_bytes, golden);
            widen(dtypes[1], target_bytes, target);
            let exact = |index, g: F, t: F| {
                let (g, t): (f64, f64) = (g.into(), t.into());
                let whole = |dtype, bytes, value: f64| {
                    large_integer(dtype, bytes, index).unwrap_or(value as i128)
                };
                match (t - g).abs() {
                    distance
                        if g.fract() != 0.0
                            || t.fract() != 0.0
                            || distance > 1e15
                            || (g, t) == (0.0, 0.0) =>
                    {
                        distance
                    }
                    _ => (whole(dtypes[1], target_bytes, t) - whole(dtypes[0], golden_bytes, g))
                        .abs() as f64,
                }
            };
            metrics.add_block(
                [golden, target],
                (rtol, total * parts, step_between(dtypes)),
                is_large.then_some(exact),
                |index| place((number * BLOCK + index) / parts),
            );
        }
        metrics
    }

    /// Both are complex, or neither is.
    pub fn between(
        golden: &Readable,
        target: &Readable,
        rtol: f64,
        progress: &Progress,
    ) -> Result<Self> {
        let dtypes = [golden.dtype(), target.dtype()];
        let job = (rtol, golden.layout.logical().elements());
        let of_tile =
            |tile: &tiles::Tile, bytes: [&[u8]; 2]| match dtypes.into_iter().all(is_narrow) {
                true => Self::of_tile::<f32>(dtypes, bytes, job, |index| tile.place_of(index)),
                false => Self::of_tile::<f64>(dtypes, bytes, job, |index| tile.place_of(index)),
            };
        tiles::fold([golden, target], progress, of_tile, Self::merge)
    }

    /// The typical size of the golden values. This uses up the sample.
    pub fn take_scale(&mut self) -> f64 {
        std::mem::take(&mut self.sample).scale(&self.neighbours)
    }

    /// `None` if only one of the two is all zeros.
    pub fn cosine(&self) -> Option<f64> {
        let Difference { dot, golden_squares, target_squares, .. } = self.difference;
        match (golden_squares == 0.0, target_squares == 0.0) {
            (true, true) => Some(1.0),
            (false, false) => {
                Some((dot / golden_squares.sqrt() / target_squares.sqrt()).clamp(-1.0, 1.0))
            }
            _ => None,
        }
    }
}
