//! Products of int16 matrices, in int32. Sums wrap round.

use crate::parallel::{Scattered, for_each_job};
use crate::simd::vectorized;

/// The rows and columns of a job, whose operands stay in the second-level cache.
const SIDE: usize = 96;

/// Compilers turn this loop into the instruction that multiplies and adds pairs of int16.
#[inline(always)]
fn dots<const M: usize, const N: usize>(a: [&[i16]; M], b: [&[i16]; N]) -> [[i32; N]; M] {
    let depth = a[0].len();
    let (a, b, mut sums) = (a.map(|x| &x[..depth]), b.map(|x| &x[..depth]), [[0i32; N]; M]);
    for at in 0..depth {
        for (sums, x) in sums.iter_mut().zip(a) {
            for (sum, y) in sums.iter_mut().zip(b) {
                *sum = sum.wrapping_add(i32::from(x[at]) * i32::from(y[at]));
            }
        }
    }
    sums
}

/// `out = a @ b.T`, for rows of `depth`, which is above 0.
pub fn multiply(a: &[i16], b: &[i16], depth: usize, out: &mut [i32]) {
    let (m, n, out) = (a.len() / depth, b.len() / depth, Scattered::new(out));
    let corners =
        (0..m).step_by(SIDE).flat_map(|top| (0..n).step_by(SIDE).map(move |left| (top, left)));
    for_each_job(corners.collect(), SIDE.min(m) * SIDE * depth / 8, |(top, left)| {
        let (bottom, right) = (m.min(top + SIDE), n.min(left + SIDE));
        vectorized(
            #[inline(always)]
            || {
                for column in (left..right).step_by(4) {
                    let columns =
                        [0, 1, 2, 3].map(|at| &b[(column + at).min(n - 1) * depth..][..depth]);
                    for row in (top..bottom).step_by(2) {
                        let rows = [0, 1].map(|at| &a[(row + at).min(m - 1) * depth..][..depth]);
                        for (row, sums) in (row..bottom).zip(dots(rows, columns)) {
                            // SAFETY: each job has its own rectangle, and this part ends here.
                            let out = unsafe { out.part(row * n + column, 4.min(right - column)) };
                            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum);
                        }
                    }
                }
            },
        );
    });
}
