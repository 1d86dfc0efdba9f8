//! Matrix products whose right operand is packed beforehand: a weight, or one head's keys.
//!
//! It is cut into *blocks* of rows, and each block into *panels* that are two vectors wide. A panel
//! stays in the first-level cache while all rows of the left operand pass by. Half types stay half.

use std::array;
use std::cell::Cell;
use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::Load;
use crate::elementwise::{UpdateFn, zip};
use crate::parallel::{for_each_job, for_each_row};

/// Rows whose sums are in registers together: 12 of AVX2's 16.
const TOGETHER: usize = 6;
const MAX_DEPTH: usize = 384;
/// A job's rows, at a block's depth, take under half of the second-level cache.
const MAX_ROWS: usize = 144;
const CACHE_LINE: usize = 64;

/// The columns of a panel.
pub(crate) fn panel_width() -> usize {
    struct Width;

    impl SimdOp for Width {
        type Output = usize;

        fn eval<I: Isa>(self, isa: I) -> usize {
            2 * isa.f32().len()
        }
    }

    Width.dispatch()
}

/// The first `len` elements of `storage` that start at a cache line.
fn aligned<T>(storage: &[T], len: usize) -> Range<usize> {
    let start = storage.as_ptr().align_offset(CACHE_LINE);
    start..start + len
}

/// Lends `body` this thread's working memory, whose contents are left over from earlier jobs.
pub(crate) fn with_memory(len: usize, body: impl FnOnce(&mut [f32])) {
    thread_local!(static MEMORY: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
    let mut memory = MEMORY.take();
    memory.resize(memory.len().max(len + CACHE_LINE), 0.0);
    let range = aligned(&memory, len);
    body(&mut memory[range]);
    MEMORY.set(memory);
}

/// Where the elements of a packed `[depth, columns]` matrix are.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    depth: usize,
    columns: usize,
    /// The columns, padded with zeros to whole panels.
    pub width: usize,
    panel_width: usize,
    block_depth: usize,
}

impl Packing {
    pub fn new(depth: usize, columns: usize) -> Self {
        let (panel_width, blocks) = (panel_width(), depth.div_ceil(MAX_DEPTH).max(1));
        let width = columns.next_multiple_of(panel_width);
        Self { depth, columns, width, panel_width, block_depth: depth.div_ceil(blocks).max(1) }
    }

    pub fn len(&self) -> usize {
        self.depth * self.width
    }

    /// `steps` are the distances between the rows and between the columns of `matrix`.
    pub fn pack<T: Copy + Sync, U: Copy + Default + Send>(
        &self,
        matrix: &[T],
        [down, across]: [usize; 2],
        convert: impl Fn(T) -> U + Sync,
        out: &mut [U],
    ) {
        let width = self.panel_width;
        let blocks = out[..self.len()].chunks_mut((self.block_depth * self.width).max(1));
        for (top, block) in (0..).step_by(self.block_depth).zip(blocks) {
            let size = block.len() / self.width * width;
            for_each_row(block, size, size, |panel, out| {
                let count = width.min(self.columns - panel * width);
                let corner = &matrix[top * down + panel * width * across..];
                for (row, out) in out.chunks_exact_mut(width).enumerate() {
                    let (own, (out, padding)) = (&corner[row * down..], out.split_at_mut(count));
                    match across {
                        // A fixed length spares a call of `memcpy` for a few elements.
                        1 if count.is_multiple_of(8) => {
                            let (own, out) = (own.as_chunks::<8>().0, out.as_chunks_mut::<8>().0);
                            out.iter_mut().zip(own).for_each(|(out, own)| *out = own.map(&convert));
                        }
                        _ => (0..count).for_each(|at| out[at] = convert(own[at * across])),
                    }
                    if count < width {
                        padding.fill(U::default());
                    }
                }
            });
        }
    }

    /// `out = a @ packed[:, columns]`, on this thread. The rows of `a` are `stride` apart, and
    /// `columns` are whole panels.
    pub fn multiply<T: Load>(
        &self,
        a: &[f32],
        stride: usize,
        packed: &[T],
        columns: Range<usize>,
        out: &mut [f32],
    ) {
        if self.depth == 0 {
            out.fill(0.0);
        }
        Multiply { packing: *self, a, stride, packed, columns, out }.dispatch();
    }
}

struct Multiply<'a, T> {
    packing: Packing,
    a: &'a [f32],
    stride: usize,
    packed: &'a [T],
    columns: Range<usize>,
    out: &'a mut [f32],
}

/// Some rows times one panel.
struct Tile<'a, T> {
    a: &'a [f32],
    stride: usize,
    panel: &'a [T],
    out: &'a mut [f32],
    out_stride: usize,
    /// Whether `out` holds the sums of earlier blocks.
    adds: bool,
    /// Its share of the next panel, to fetch meanwhile: the start, and the bytes for each step.
    ahead: (*const u8, usize),
}

impl<T: Load> Tile<'_, T> {
    #[inline(always)]
    fn run<I: Isa, const ROWS: usize>(self, isa: I) {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let depth = self.panel.len() / (2 * lanes);
        let rows: [&[f32]; ROWS] = array::from_fn(|row| &self.a[row * self.stride..][..depth]);
        let (mut sums, (mut ahead, step)) = ([[ops.zero(); 2]; ROWS], self.ahead);
        for (at, line) in (0..depth).zip(self.panel.chunks_exact(2 * lanes)) {
            let [low, high] = T::load(isa, line);
            ops.prefetch(ahead.cast());
            ahead = ahead.wrapping_add(step);
            for (sums, row) in sums.iter_mut().zip(rows) {
                let x = ops.splat(row[at]);
                *sums = [ops.mul_add(x, low, sums[0]), ops.mul_add(x, high, sums[1])];
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let out = &mut self.out[row * self.out_stride..][..2 * lanes];
            for (sum, out) in sums.into_iter().zip(out.chunks_exact_mut(lanes)) {
                ops.store(if self.adds { ops.add(sum, ops.load(out)) } else { sum }, out);
            }
        }
    }
}

impl<T: Load> SimdOp for Multiply<'_, T> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { packing, a, stride, packed, columns, out } = self;
        let (width, out_stride) = (2 * isa.f32().len(), columns.len());
        let tiles = (out.len() / out_stride).div_ceil(TOGETHER);
        // Tiles of nearly equal height, since one of a row or two leaves the multipliers idle.
        let (height, taller) = (out.len() / out_stride / tiles, out.len() / out_stride % tiles);
        let step = width * size_of::<T>() / tiles;
        for top in (0..packing.depth).step_by(packing.block_depth) {
            let depth = packing.block_depth.min(packing.depth - top);
            for column in columns.clone().step_by(width) {
                let panel = &packed[top * packing.width + column * depth..][..depth * width];
                let (next, mut row) = (panel.as_ptr_range().end.cast::<u8>(), 0);
                for index in 0..tiles {
                    let ahead =
                        (next.wrapping_add(index * size_of_val(panel) / tiles), step.max(1));
                    let (a, out) = (
                        &a[row * stride + top..],
                        &mut out[row * out_stride + column - columns.start..],
                    );
                    let tile = Tile { a, stride, panel, out, out_stride, adds: top > 0, ahead };
                    let rows = height + usize::from(index < taller);
                    row += rows;
                    match rows {
                        1 => tile.run::<I, 1>(isa),
                        2 => tile.run::<I, 2>(isa),
                        3 => tile.run::<I, 3>(isa),
                        4 => tile.run::<I, 4>(isa),
                        5 => tile.run::<I, 5>(isa),
                        _ => tile.run::<I, TOGETHER>(isa),
                    }
                }
            }
        }
    }
}

/// A `[depth, columns]` matrix, packed once for many products.
pub struct PackedWeight<T> {
    packing: Packing,
    storage: Vec<T>,
}

impl<T: Load + Default> PackedWeight<T> {
    /// `None` if there is too little memory. `matrix` is `[columns, depth]` if it is transposed.
    pub fn new(matrix: &[T], depth: usize, columns: usize, is_transposed: bool) -> Option<Self> {
        let packing = Packing::new(depth, columns);
        let mut storage = bytemuck::try_zeroed_vec(packing.len() + CACHE_LINE).ok()?;
        let (range, steps) = (
            aligned(&storage, packing.len()),
            if is_transposed { [1, depth] } else { [columns, 1] },
        );
        packing.pack(matrix, steps, |x| x, &mut storage[range]);
        Some(Self { packing, storage })
    }

    /// `out = activation(a @ self + bias)`. The sum is rounded before its activation.
    pub fn multiply(
        &self,
        a: &[f32],
        bias: Option<&[T]>,
        activation: Option<UpdateFn<f32>>,
        out: &mut [T],
    ) {
        let Packing { depth, columns, panel_width, .. } = self.packing;
        let (packed, rows) =
            (&self.storage[aligned(&self.storage, self.packing.len())], out.len() / columns);
        let bands = rows.div_ceil(MAX_ROWS);
        let height = rows.div_ceil(bands).next_multiple_of(TOGETHER);
        // Wide jobs read `a` less often, and narrow ones keep the threads even.
        let width = (columns * bands / 8).clamp(1, 192).next_multiple_of(panel_width);
        let mut jobs = Vec::new();
        for (top, band) in (0..).step_by(height).zip(out.chunks_mut(height * columns)) {
            let mut rows: Vec<_> =
                band.chunks_mut(columns).map(|row| row.chunks_mut(width)).collect();
            let pieces =
                |left| (top, left, Vec::from_iter(rows.iter_mut().flat_map(Iterator::next)));
            jobs.extend((0..columns).step_by(width).map(pieces));
        }
        for_each_job(jobs, height * width * depth, |(top, left, pieces)| {
            let count = pieces[0].len();
            let width = count.next_multiple_of(panel_width);
            with_memory((pieces.len() + 1) * width, |memory| {
                let (wide_bias, sums) = memory.split_at_mut(width);
                self.packing.multiply(&a[top * depth..], depth, packed, left..left + width, sums);
                let wide_bias = &mut wide_bias[..count];
                match bias {
                    Some(bias) => T::widen(&bias[left..][..count], wide_bias),
                    // Adding it changes no number, not even -0.
                    None => wide_bias.fill(-0.0),
                }
                for (sums, out) in sums.chunks(width).zip(pieces) {
                    T::write(out, |out| {
                        zip(sums, wide_bias, out, |x, y| x + y);
                        if let Some(activation) = activation {
                            T::round(out);
                            activation(out);
                        }
                    });
                }
            });
        });
    }
}
