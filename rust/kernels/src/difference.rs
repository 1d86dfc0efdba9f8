//! How far one run of finite numbers is from another.

use num_traits::Float;

use crate::simd::vectorized;

const LANES: usize = 8;
/// Attention masks hold this or less. They would swamp a mean of the real values.
pub const MASKED: f64 = -1e4;

/// Sums are in float64. Below, g is a golden value, t the target's, and d is `|t - g|`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Difference {
    pub dot: f64,
    pub golden_squares: f64,
    pub target_squares: f64,
    pub error_squares: f64,
    pub max_error: f64,
    /// The largest `d - rtol * |g|`, or 0.
    pub max_excess: f64,
    /// The sum of `|g|` over the values above [`MASKED`], and their number.
    pub magnitude: f64,
    pub unmasked: u64,
    /// The largest of msprobe's `d / |g|`, in which a g of 0 becomes the type's epsilon.
    pub max_relative: f64,
    /// How many of those ratios are below 0.001, and below 0.005.
    pub within: [u64; 2],
}

#[inline(always)]
fn larger<T: PartialOrd>(a: T, b: T) -> T {
    if b > a { b } else { a }
}

/// Calls `step` with each lane and pair, in an order that compilers can vectorise.
#[inline(always)]
fn in_lanes<F: Copy>(golden: &[F], target: &[F], mut step: impl FnMut(usize, F, F)) {
    let ((golden, golden_tail), (target, target_tail)) =
        (golden.as_chunks::<LANES>(), target.as_chunks::<LANES>());
    for (golden, target) in golden.iter().zip(target) {
        for lane in 0..LANES {
            step(lane, golden[lane], target[lane]);
        }
    }
    golden_tail.iter().zip(target_tail).for_each(|(&g, &t)| step(0, g, t));
}

impl Difference {
    /// For runs that fit in the first-level cache, since it goes over them three times.
    pub fn of<F: Float + Into<f64>>(golden: &[F], target: &[F], rtol: f64) -> Self {
        vectorized(
            #[inline(always)]
            || {
                let [mut dot, mut gg, mut tt, mut dd] = [[0.0; LANES]; 4];
                in_lanes(
                    golden,
                    target,
                    #[inline(always)]
                    |lane, g, t| {
                        let (g, t): (f64, f64) = (g.into(), t.into());
                        dot[lane] += g * t;
                        gg[lane] += g * g;
                        tt[lane] += t * t;
                        dd[lane] += (t - g) * (t - g);
                    },
                );
                let [mut error, mut excess, mut magnitude] = [[0.0; LANES]; 3];
                in_lanes(
                    golden,
                    target,
                    #[inline(always)]
                    |lane, g, t| {
                        let (g, t): (f64, f64) = (g.into(), t.into());
                        error[lane] = larger(error[lane], (t - g).abs());
                        excess[lane] = larger(excess[lane], (t - g).abs() - rtol * g.abs());
                        magnitude[lane] += if g > MASKED { g.abs() } else { 0.0 };
                    },
                );
                let [masked, tight, loose] =
                    [MASKED, 0.001, 0.005].map(|x| F::from(x).unwrap_or(F::zero()));
                let (mut relative, mut counts) = ([F::zero(); LANES], [[0u32; LANES]; 3]);
                in_lanes(
                    golden,
                    target,
                    #[inline(always)]
                    |lane, g, t| {
                        let shift = if g == F::zero() { F::epsilon() } else { F::zero() };
                        let ratio = (((t + shift) - (g + shift)) / (g + shift)).abs();
                        relative[lane] = larger(relative[lane], ratio);
                        counts[0][lane] += u32::from(ratio < tight);
                        counts[1][lane] += u32::from(ratio < loose);
                        counts[2][lane] += u32::from(g > masked);
                    },
                );
                let [tight, loose, unmasked] =
                    counts.map(|lanes| u64::from(lanes.iter().sum::<u32>()));
                let most = |lanes: [f64; LANES]| lanes.into_iter().fold(0.0, larger);
                Self {
                    dot: dot.iter().sum(),
                    golden_squares: gg.iter().sum(),
                    target_squares: tt.iter().sum(),
                    error_squares: dd.iter().sum(),
                    max_error: most(error),
                    max_excess: most(excess),
                    magnitude: magnitude.iter().sum(),
                    unmasked,
                    max_relative: most(relative.map(Into::into)),
                    within: [tight, loose],
                }
            },
        )
    }

    pub fn add(&mut self, other: &Self) {
        self.dot += other.dot;
        self.golden_squares += other.golden_squares;
        self.target_squares += other.target_squares;
        self.error_squares += other.error_squares;
        self.max_error = larger(self.max_error, other.max_error);
        self.max_excess = larger(self.max_excess, other.max_excess);
        self.magnitude += other.magnitude;
        self.unmasked += other.unmasked;
        self.max_relative = larger(self.max_relative, other.max_relative);
        self.within = [self.within[0] + other.within[0], self.within[1] + other.within[1]];
    }
}
