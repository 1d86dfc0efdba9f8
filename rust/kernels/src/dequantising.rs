//! Products whose weight becomes float32 a few rows at a time, and so is never held whole.

use crate::panels::{Packing, with_memory};
use crate::parallel::{Scattered, for_each_job};
use crate::{Element, Rows};

/// The weight's rows in one job.
const SIDE: usize = 64;

/// Writes the weight's row of that number.
pub type WriteRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// `out = a @ weight.T + bias`. `depth`, the length of a row, is above 0.
pub fn multiply<T: Element<Wide = f32>>(
    a: &[f32],
    (depth, row): (usize, WriteRow),
    bias: Option<&[T]>,
    out: &mut [T],
) {
    let m = a.len() / depth;
    let (n, out) = (out.len() / m, Scattered::new(out));
    for_each_job((0..n).step_by(SIDE).collect(), SIDE * depth * m.div_ceil(4), |left| {
        let count = SIDE.min(n - left);
        let packing = Packing::new(depth, count);
        with_memory(packing.len() + (count * depth) + m * packing.width, |memory| {
            let (packed, rest) = memory.split_at_mut(packing.len());
            let (rows, sums) = rest.split_at_mut(count * depth);
            (left..).zip(rows.chunks_exact_mut(depth)).for_each(|(at, out)| row(at, out));
            if m > 4 {
                packing.pack(rows, [1, depth], |x| x, packed);
                packing.multiply(a, depth, packed, 0..packing.width, sums);
            }
            for (at, sums) in sums.chunks_exact_mut(packing.width).enumerate() {
                let sums = &mut sums[..count];
                if m <= 4 {
                    f32::dots(&a[at * depth..][..depth], rows, depth, sums);
                }
                sums.iter_mut()
                    .zip(bias.map_or(&[][..], |bias| &bias[left..]))
                    .for_each(|(sum, bias)| *sum += bias.to_wide());
                // SAFETY: each job has its own columns, and this part ends here.
                T::narrow(sums, unsafe { out.part(at * n + left, count) });
            }
        });
    });
}
