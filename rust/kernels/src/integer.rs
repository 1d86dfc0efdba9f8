//! Products of int16 matrices, in int32. Sums wrap round.

use crate::parallel::{Scattered, for_each_job};
use crate::simd::vectorized;

/// The rows and columns of a job, whose operands stay in the second-level cache.
const SIDE: usize = 96;

/// Two rows with four columns.
type Operands<'a> = ([&'a [i16]; 2], [&'a [i16]; 4]);
type Sums = [[i32; 4]; 2];

/// Adds the products from `start` on.
#[inline(always)]
fn add_dots((rows, columns): Operands, start: usize, mut sums: Sums) -> Sums {
    for (sums, row) in sums.iter_mut().zip(rows).filter(|(_, row)| start < row.len()) {
        for (sum, column) in sums.iter_mut().zip(columns) {
            let products = row[start..]
                .iter()
                .zip(&column[start..])
                .map(|(&x, &y)| i32::from(x) * i32::from(y));
            *sum = products.fold(*sum, i32::wrapping_add);
        }
    }
    sums
}

/// Compilers use the instruction that multiplies and adds pairs of int16 at only half its width.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn dots_avx2(simd: pulp::x86::V3, (rows, columns): Operands) -> Sums {
    use bytemuck::cast;
    let (count, avx2) = (rows[0].len() / 16, simd.avx2);
    let [a, b] = [&rows[0].as_chunks::<16>().0[..count], &rows[1].as_chunks::<16>().0[..count]];
    let column = |at: usize| &columns[at].as_chunks::<16>().0[..count];
    let (whole, mut sums) = ([column(0), column(1), column(2), column(3)], [[cast([0; 8]); 4]; 2]);
    for at in 0..count {
        for (n, column) in whole.iter().enumerate() {
            for (sums, row) in sums.iter_mut().zip([a, b]) {
                sums[n] = avx2._mm256_add_epi32(
                    sums[n],
                    avx2._mm256_madd_epi16(cast(row[at]), cast(column[at])),
                );
            }
        }
    }
    let mut totals = Sums::default();
    for (totals, [p, q, r, s]) in totals.iter_mut().zip(sums) {
        let halves =
            avx2._mm256_hadd_epi32(avx2._mm256_hadd_epi32(p, q), avx2._mm256_hadd_epi32(r, s));
        let [low, high]: Sums = cast(halves);
        *totals = std::array::from_fn(|n| low[n].wrapping_add(high[n]));
    }
    add_dots((rows, columns), count * 16, totals)
}

#[inline(always)]
fn dots(operands: Operands) -> Sums {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new() {
        return dots_avx2(simd, operands);
    }
    add_dots(operands, 0, Sums::default())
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
                        for (row, sums) in (row..bottom).zip(dots((rows, columns))) {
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
