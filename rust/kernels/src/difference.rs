//! How far one run of finite numbers is from another.

use num_traits::Float;
use pulp::{Simd, WithSimd};

/// Numbers that are widened to float64 at a time. Every vector length divides it.
const CHUNK: usize = 128;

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
    /// The largest of msprobe's `d / |g|`, in which a g of 0 becomes the type's epsilon.
    pub max_relative: f64,
    /// How many of those ratios are below 0.001, and below 0.005.
    pub within: [u64; 2],
}

fn larger(a: f64, b: f64) -> f64 {
    if b > a { b } else { a }
}

/// The floats that runs are given in.
pub trait Real: Float + Into<f64> {
    /// Without a sign, floats are ordered as their bits are, and compilers vectorise that maximum.
    type Bits: Ord + Default + Copy;

    fn bits(self) -> Self::Bits;
    fn of_bits(bits: Self::Bits) -> Self;
}

macro_rules! real {
    ($($float:ty: $bits:ty),*) => {$(
        impl Real for $float {
            type Bits = $bits;

            fn bits(self) -> $bits {
                self.to_bits()
            }

            fn of_bits(bits: $bits) -> Self {
                Self::from_bits(bits)
            }
        }
    )*};
}
real!(f32: u32, f64: u64);

struct Runs<'a, F> {
    golden: &'a [F],
    target: &'a [F],
    rtol: f64,
}

impl<F: Real> Runs<'_, F> {
    /// The figures that are worked out in `F`, as msprobe does.
    #[inline(always)]
    fn ratios(&self) -> Difference {
        let [tight, loose] = [0.001, 0.005].map(|x| F::from(x).unwrap_or(F::zero()));
        let (mut most, mut counts) = (F::Bits::default(), [0u32; 2]);
        for (&g, &t) in self.golden.iter().zip(self.target) {
            let shift = if g == F::zero() { F::epsilon() } else { F::zero() };
            let ratio = (((t + shift) - (g + shift)) / (g + shift)).abs();
            most = most.max(ratio.bits());
            counts[0] += u32::from(ratio < tight);
            counts[1] += u32::from(ratio < loose);
        }
        let (within, most) = (counts.map(u64::from), F::of_bits(most).into());
        Difference { max_relative: most, within, ..Default::default() }
    }
}

// rten-simd, which the other kernels use, has no float64.
impl<F: Real> WithSimd for Runs<'_, F> {
    type Output = Difference;

    #[inline(always)]
    fn with_simd<S: Simd>(self, s: S) -> Difference {
        let [zero, rtol] = [0.0, self.rtol].map(|x| s.splat_f64s(x));
        let [mut dot, mut gg, mut tt, mut dd, mut error, mut excess] = [zero; 6];
        let mut wide = [[0.0; CHUNK]; 2];
        for (golden, target) in self.golden.chunks(CHUNK).zip(self.target.chunks(CHUNK)) {
            for (wide, narrow) in wide.iter_mut().zip([golden, target]) {
                wide.iter_mut().zip(narrow).for_each(|(wide, &x)| *wide = x.into());
                // Zeros change none of these figures.
                wide[narrow.len()..].fill(0.0);
            }
            for (&g, &t) in S::as_simd_f64s(&wide[0]).0.iter().zip(S::as_simd_f64s(&wide[1]).0) {
                let (d, size) = (s.abs_f64s(s.sub_f64s(t, g)), s.abs_f64s(g));
                dot = s.mul_add_e_f64s(g, t, dot);
                gg = s.mul_add_e_f64s(g, g, gg);
                tt = s.mul_add_e_f64s(t, t, tt);
                dd = s.mul_add_e_f64s(d, d, dd);
                error = s.max_f64s(error, d);
                excess = s.max_f64s(excess, s.sub_f64s(d, s.mul_f64s(rtol, size)));
            }
        }
        Difference {
            dot: s.reduce_sum_f64s(dot),
            golden_squares: s.reduce_sum_f64s(gg),
            target_squares: s.reduce_sum_f64s(tt),
            error_squares: s.reduce_sum_f64s(dd),
            max_error: s.reduce_max_f64s(error),
            max_excess: s.reduce_max_f64s(excess),
            ..self.ratios()
        }
    }
}

impl Difference {
    /// For runs that fit in the first-level cache, since it goes over them twice.
    pub fn of<F: Real>(golden: &[F], target: &[F], rtol: f64) -> Self {
        pulp::Arch::new().dispatch(Runs { golden, target, rtol })
    }

    /// Of a run with itself. As with [`Difference::of`], the error is NaN if a number is not finite.
    pub fn of_equal<F: Real>(values: &[F]) -> Self {
        let squares = pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                let ((chunks, tail), mut lanes) = (values.as_chunks::<16>(), [0f64; 16]);
                let mut add = |chunk: &[F]| {
                    lanes.iter_mut().zip(chunk).for_each(|(sum, &x)| *sum += x.into() * x.into())
                };
                chunks.iter().for_each(|chunk| add(chunk));
                add(tail);
                lanes.iter().sum::<f64>()
            },
        );
        let (dot, golden_squares, target_squares) = (squares, squares, squares);
        let within = [values.len() as u64; 2];
        Self {
            dot,
            golden_squares,
            target_squares,
            error_squares: squares * 0.0,
            within,
            ..Self::default()
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.dot += other.dot;
        self.golden_squares += other.golden_squares;
        self.target_squares += other.target_squares;
        self.error_squares += other.error_squares;
        self.max_error = larger(self.max_error, other.max_error);
        self.max_excess = larger(self.max_excess, other.max_excess);
        self.max_relative = larger(self.max_relative, other.max_relative);
        self.within = [self.within[0] + other.within[0], self.within[1] + other.within[1]];
    }
}
