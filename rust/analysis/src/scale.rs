//! The typical size of a tensor's values, which its absolute tolerance follows.
//!
//! A mean will not do: one outlier, a mask or stale padding can make it as large as it likes.

use ar_formats::stored::Figures;

use crate::values::Wide;

/// Attention masks hold this or less. It is -10,000 as bfloat16 rounds it.
pub(crate) const MASKED: f64 = -9984.0;
/// Other masks and sentinels are at least this large.
const LARGE: f64 = 256.0;
/// A value this many times as large as the others is not one of them.
const GAP: f64 = 16.0;
/// About how many values a tensor's sample has. Every block gives at least one.
const SAMPLE: usize = 256;
/// Fewer values than this do not tell their own typical size.
const FEW: usize = 16;

fn size(value: f64) -> Option<f64> {
    (value > MASKED && value != 0.0).then_some(value.abs())
}

/// Sizes of golden values, without the usual masks and the zeros that fill a cache.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample {
    any: Vec<f64>,
    /// Of those that the target does not repeat exactly, as it does stale padding.
    differing: Vec<f64>,
}

impl Sample {
    /// Takes a value from each stretch of a block of finite numbers. The tensor has `total`.
    pub fn add<F: Wide>(&mut self, [golden, target]: [&[F]; 2], total: usize, differs: bool) {
        let stretch = total.div_ceil(SAMPLE);
        for (golden, target) in golden.chunks(stretch).zip(target.chunks(stretch)) {
            // Not always the first, which could be one column of the tensor every time.
            let start = (self.any.len().wrapping_mul(0x9e37_79b9) >> 8) % golden.len();
            let places = (start..golden.len()).chain(0..start);
            let size_at = |at: usize| size(golden[at].into());
            self.any.extend(places.clone().find_map(size_at));
            if differs {
                let mut unequal = places.filter(|&at| golden[at] != target[at]);
                self.differing.extend(unequal.find_map(size_at));
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.any.extend(other.any);
        self.differing.extend(other.differing);
    }

    /// `neighbours` are those of the element that needs the largest absolute tolerance, if any does.
    pub fn scale(self, neighbours: &[f64]) -> f64 {
        let (whole, mut differing) = (typical(self.any), self.differing);
        if differing.len() < FEW {
            differing.extend(neighbours);
        }
        match (!neighbours.is_empty()).then(|| typical(differing)) {
            Some(local) if local < whole / 4.0 => local,
            _ => whole,
        }
    }
}

/// The sizes of the values around the one at `index`.
pub(crate) fn neighbours<F: Wide>(golden: &[F], index: usize) -> Vec<f64> {
    let around = &golden[index.saturating_sub(FEW)..golden.len().min(index + FEW)];
    around.iter().filter_map(|&value| size(value.into())).collect()
}

/// The mean, without masks and outliers.
fn typical(mut sizes: Vec<f64>) -> f64 {
    if sizes.iter().any(|&size| size >= LARGE) {
        sizes.sort_unstable_by(f64::total_cmp);
        for first in (1..sizes.len()).rev() {
            let (size, count) = (sizes[first], sizes.len());
            // Above a gap, a mask is one value give or take its scores. Data would be most of them.
            let is_mask = sizes[count - 1] <= 1.25 * size || 4 * first >= count;
            if size >= LARGE && size >= GAP * sizes[first - 1] && is_mask {
                sizes.truncate(first);
            }
        }
    }
    let Some(last) = sizes.len().checked_sub(1) else { return 0.0 };
    let limit = GAP * *sizes.select_nth_unstable_by(last - last / 10, f64::total_cmp).1;
    sizes.retain(|&size| size <= limit);
    sizes.iter().map(|size| size / sizes.len() as f64).sum()
}

/// The same, as far as the statistics of `count` values tell it.
pub(crate) fn of_figures([max, min, _, norm]: Figures, count: usize) -> f64 {
    let finite = |figure: f64| if figure.is_finite() { figure.abs() } else { 0.0 };
    let root_mean_square = finite(norm) / (count.max(1) as f64).sqrt();
    // A mask swamps the norm, and only the other extreme says how large the real values are.
    let is_mask = |extreme: f64, other: f64| extreme >= LARGE && extreme >= GAP * other.abs();
    if (min <= MASKED && max > MASKED) || is_mask(-min, max) {
        finite(max)
    } else if min < 0.0 && is_mask(max, min) {
        root_mean_square.min(-min)
    } else {
        root_mean_square
    }
}
