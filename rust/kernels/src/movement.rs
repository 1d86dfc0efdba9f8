//! Copies. `T` is any type of the right size, and indices have been checked by the caller.

use crate::Walk;
use crate::parallel::{for_each_piece, for_each_row};

pub fn copy(bytes: &[u8], out: &mut [u8]) {
    // A piece of 32 KiB would be gone too quickly to be worth another core.
    for_each_piece(out, 16, 1, |start, out| out.copy_from_slice(&bytes[start..][..out.len()]));
}

/// Transposes, slices or broadcasts, as `walk` says.
pub fn strided<T: Copy + Send + Sync>(walk: &Walk<1>, xs: &[T], out: &mut [T]) {
    let [step] = walk.steps();
    for_each_piece(out, 1, 1, |start, out| {
        walk.for_each_run(start..start + out.len(), |run, [at]| match step {
            0 => out[run].fill(xs[at]),
            1 => out[run.clone()].copy_from_slice(&xs[at..][..run.len()]),
            _ => {
                for (i, out) in out[run].iter_mut().enumerate() {
                    *out = xs[at.wrapping_add_signed(i as isize * step)];
                }
            }
        });
    });
}

/// A tensor seen as `[outer, length, row]`, in bytes, for indexing along its middle axis.
#[derive(Clone, Copy)]
pub struct Indexed {
    pub length: usize,
    pub row: usize,
}

impl Indexed {
    fn position(self, index: i64) -> usize {
        (if index < 0 { index + self.length as i64 } else { index }) as usize
    }

    fn offset(self, outer: usize, index: i64) -> usize {
        (outer * self.length + self.position(index)) * self.row
    }

    pub fn gather<I: Copy + Into<i64> + Sync>(self, bytes: &[u8], indices: &[I], out: &mut [u8]) {
        if out.is_empty() {
            return;
        }
        match self.row {
            1 => self.gather_short::<I, 1>(bytes, indices, out),
            2 => self.gather_short::<I, 2>(bytes, indices, out),
            4 => self.gather_short::<I, 4>(bytes, indices, out),
            8 => self.gather_short::<I, 8>(bytes, indices, out),
            _ => for_each_row(out, self.row, self.row.div_ceil(4), |at, out| {
                let offset = self.offset(at / indices.len(), indices[at % indices.len()].into());
                out.copy_from_slice(&bytes[offset..][..self.row]);
            }),
        }
    }

    /// For rows of one element, each of which is then a single move.
    fn gather_short<I: Copy + Into<i64> + Sync, const SIZE: usize>(
        self,
        bytes: &[u8],
        indices: &[I],
        out: &mut [u8],
    ) {
        let elements = bytes.as_chunks::<SIZE>().0;
        for_each_piece(out.as_chunks_mut::<SIZE>().0, 1, 1, |start, mut out| {
            let (mut outer, mut first) = (start / indices.len(), start % indices.len());
            while !out.is_empty() {
                let run =
                    out.split_off_mut(..out.len().min(indices.len() - first)).expect("it fits");
                let own = &elements[outer * self.length..][..self.length];
                for (out, &index) in run.iter_mut().zip(&indices[first..]) {
                    *out = own[self.position(index.into())];
                }
                (outer, first) = (outer + 1, 0);
            }
        });
    }

    /// Of repeated indices, the last wins.
    pub fn scatter<I: Copy + Into<i64>>(self, bytes: &[u8], indices: &[I], out: &mut [u8]) {
        for (at, row) in bytes.chunks_exact(self.row.max(1)).enumerate() {
            let offset = self.offset(at / indices.len(), indices[at % indices.len()].into());
            out[offset..][..self.row].copy_from_slice(row);
        }
    }
}
