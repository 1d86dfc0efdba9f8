//! Softmax and norms over the rows of a matrix whose width is above 0.

use num_traits::Float;

use crate::element::BLOCK;
use crate::elementwise::{combine, zip};
use crate::parallel::{for_each_piece, for_each_row};
use crate::reduce::{Max, Sum, pairwise, total};
use crate::simd::{fold, map, vectorized};
use crate::{Element, Number, Real};

pub(crate) fn sum<W: Number>(xs: &[W]) -> W {
    fold(xs, W::ZERO, |x| x, W::plus)
}

/// Fills `out` block by block; `body` gets each block's start, its inputs and its outputs.
fn map_blocks<T: Element>(
    xs: &[T],
    out: &mut [T],
    body: impl Fn(usize, &[T::Wide], &mut [T::Wide]),
) {
    for (index, (xs, out)) in xs.chunks(BLOCK).zip(out.chunks_mut(BLOCK)).enumerate() {
        T::read(xs, |xs| T::write(out, |out| body(index * BLOCK, xs, out)));
    }
}

pub fn softmax<T: Element<Wide: Real>>(xs: &[T], width: usize, out: &mut [T]) {
    for_each_row(out, width, 4 * width, |row, out| {
        let xs = &xs[row * width..][..width];
        let largest = total::<T, Max>(xs, |x| x);
        let exponentials = |xs: &[T::Wide], out: &mut [T::Wide]| {
            map(xs, out, |x| x - largest);
            Real::exp_all(out);
        };
        // A row of one block still has its exponentials at hand when their sum is known.
        let long_sum = (width > BLOCK).then(|| {
            pairwise::<T, Sum>(xs, &|xs| {
                let terms = &mut [T::Wide::ZERO; BLOCK][..xs.len()];
                exponentials(xs, terms);
                sum(terms)
            })
        });
        map_blocks(xs, out, |_, xs, out| {
            exponentials(xs, out);
            let divisor = long_sum.unwrap_or_else(|| sum(out));
            vectorized(
                #[inline(always)]
                || out.iter_mut().for_each(|term| *term = *term / divisor),
            );
        });
    });
}

/// RMS norm, or with a `bias` layer norm, which also centres each row.
pub struct Norm<'a, T> {
    pub weight: &'a [T],
    pub bias: Option<&'a [T]>,
    pub eps: f64,
}

impl<T: Element<Wide: Real>> Norm<'_, T> {
    pub fn apply(&self, xs: &[T], out: &mut [T]) {
        let width = self.weight.len();
        for_each_row(out, width, 2 * width, |row, out| self.row(&xs[row * width..][..width], out));
    }

    /// Of `xs + residual`, which is rounded as if it were stored.
    pub fn apply_to_sum(&self, xs: &[T], residual: &[T], out: &mut [T]) {
        let width = self.weight.len();
        for_each_piece(out, width, 3 * width, |start, out| {
            let mut sum = vec![T::zeroed(); width];
            for (at, out) in (start..).step_by(width).zip(out.chunks_exact_mut(width)) {
                map_blocks(&xs[at..][..width], &mut sum, |start, xs, sum| {
                    T::read(&residual[at + start..][..xs.len()], |ys| {
                        zip(xs, ys, sum, Number::plus)
                    });
                });
                self.row(&sum, out);
            }
        });
    }

    fn row(&self, xs: &[T], out: &mut [T]) {
        let Self { weight, bias, eps } = *self;
        let (count, eps) = (T::Wide::from_f64(xs.len() as f64), T::Wide::from_f64(eps));
        let mean = if bias.is_some() { total::<T, Sum>(xs, |x| x) / count } else { Number::ZERO };
        let variance = total::<T, Sum>(xs, |x| (x - mean) * (x - mean)) / count;
        let scale = (variance + eps).sqrt().recip();
        map_blocks(xs, out, |start, xs, out| {
            let block = start..start + xs.len();
            T::read(&weight[block.clone()], |weight| {
                zip(xs, weight, out, move |x, weight| (x - mean) * scale * weight);
            });
            if let Some(bias) = bias {
                T::read(&bias[block], |bias| combine(out, bias, Number::plus));
            }
        });
    }
}
