//! Products of int16 rows with int16 or int8 rows, in int32. Sums wrap round.

use crate::parallel::{Scattered, for_each_job};
use crate::simd::vectorized;

/// The rows and columns of a job, whose operands stay in the second-level cache.
const ROWS: usize = 96;
const COLUMNS: usize = 48;

/// int16 or int8.
pub trait Narrow: bytemuck::Pod + Sync + Into<i32> {}

impl Narrow for i8 {}
impl Narrow for i16 {}

/// `M` rows with four columns.
type Operands<'a, W, const M: usize> = ([&'a [i16]; M], [&'a [W]; 4]);

/// Adds the products from `start` on.
#[inline(always)]
fn add_dots<W: Narrow, const M: usize>(
    (rows, columns): Operands<W, M>,
    start: usize,
    mut sums: [[i32; 4]; M],
) -> [[i32; 4]; M] {
    for (sums, row) in sums.iter_mut().zip(rows).filter(|(_, row)| start < row.len()) {
        for (sum, column) in sums.iter_mut().zip(columns) {
            let products =
                row[start..].iter().zip(&column[start..]).map(|(&x, &y)| i32::from(x) * y.into());
            *sum = products.fold(*sum, i32::wrapping_add);
        }
    }
    sums
}

/// Compilers use the instruction that multiplies and adds pairs of int16 at only half its width.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn dots_avx2<W: Narrow, const M: usize>(
    simd: pulp::x86::V3,
    (rows, columns): Operands<W, M>,
) -> [[i32; 4]; M] {
    use bytemuck::cast;
    let (count, avx2) = (rows[0].len() / 16, simd.avx2);
    let whole_rows: [_; M] = std::array::from_fn(|at| &rows[at].as_chunks::<16>().0[..count]);
    let column = |at: usize| &columns[at].as_chunks::<16>().0[..count];
    let (whole, mut sums) = ([column(0), column(1), column(2), column(3)], [[cast([0; 8]); 4]; M]);
    for at in 0..count {
        for (n, column) in whole.iter().enumerate() {
            let y = if size_of::<W>() == 1 {
                avx2._mm256_cvtepi8_epi16(cast(column[at]))
            } else {
                cast(column[at])
            };
            for (sums, row) in sums.iter_mut().zip(whole_rows) {
                sums[n] = avx2._mm256_add_epi32(sums[n], avx2._mm256_madd_epi16(cast(row[at]), y));
            }
        }
        // Four rows of the weight are too short for the processor to see that the next ones follow.
        let next = columns[3].as_ptr_range().end.wrapping_add(64 * at);
        simd.sse._mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(next.cast());
    }
    let mut totals = [[0; 4]; M];
    for (totals, [p, q, r, s]) in totals.iter_mut().zip(sums) {
        let halves =
            avx2._mm256_hadd_epi32(avx2._mm256_hadd_epi32(p, q), avx2._mm256_hadd_epi32(r, s));
        let [low, high]: [[i32; 4]; 2] = cast(halves);
        *totals = std::array::from_fn(|n| low[n].wrapping_add(high[n]));
    }
    add_dots((rows, columns), count * 16, totals)
}

#[inline(always)]
fn dots<W: Narrow, const M: usize>(operands: Operands<W, M>) -> [[i32; 4]; M] {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new() {
        return dots_avx2(simd, operands);
    }
    add_dots(operands, 0, [[0; 4]; M])
}

/// Takes a row, a first column and the sums from there on, and writes their part of the output.
type Finish<'a, T> = &'a (dyn Fn(usize, usize, &[i32], &mut [T]) + Sync);

/// `a @ b.T`, for rows of `depth`, which is above 0.
pub fn multiply<W: Narrow, T: Send>(
    a: &[i16],
    b: &[W],
    depth: usize,
    out: &mut [T],
    finish: Finish<T>,
) {
    let (m, n, out) = (a.len() / depth, b.len() / depth, Scattered::new(out));
    let corners =
        (0..m).step_by(ROWS).flat_map(|top| (0..n).step_by(COLUMNS).map(move |left| (top, left)));
    for_each_job(corners.collect(), ROWS.min(m).div_ceil(8) * COLUMNS * depth, |(top, left)| {
        let (height, width) = (ROWS.min(m - top), COLUMNS.min(n - left));
        let mut sums = vec![[[0; 4]; COLUMNS / 4]; height];
        vectorized(
            #[inline(always)]
            || {
                let row = |at: usize| &a[(top + at) * depth..][..depth];
                for group in 0..width.div_ceil(4) {
                    let column =
                        |at: usize| &b[(left + 4 * group + at).min(n - 1) * depth..][..depth];
                    let columns = [column(0), column(1), column(2), column(3)];
                    for (at, sums) in (0..).step_by(2).zip(sums.chunks_mut(2)) {
                        match sums {
                            [first, second] => {
                                [first[group], second[group]] =
                                    dots(([row(at), row(at + 1)], columns))
                            }
                            _ => [sums[0][group]] = dots(([row(at)], columns)),
                        }
                    }
                }
            },
        );
        for (row, sums) in (top..).zip(&sums) {
            // SAFETY: each job has its own rectangle, and this part ends here.
            finish(row, left, &sums.as_flattened()[..width], unsafe {
                out.part(row * n + left, width)
            });
        }
    });
}
