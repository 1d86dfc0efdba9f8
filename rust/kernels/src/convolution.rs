//! Convolution in float32, as a product of the filters and the windows of a staged input.
//!
//! A job packs a block of windows into *panels* that are two vectors wide, and that stay in the
//! second-level cache. The filters pass by once, a *tile* of a few output channels at a time.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::Element;
use crate::epilogue::Epilogue;
use crate::panels::{panel_width, with_memory};
use crate::parallel::{Scattered, for_each_job, for_each_piece, threads};
use crate::simd::vectorized;
use crate::staging::Staging;

/// The channels of a tile, whose sums take 12 of AVX2's 16 registers.
const TOGETHER: usize = 6;
/// About how many products are summed in registers.
const DEPTH: usize = 600;
/// The elements of a block: half of the second-level cache.
const BLOCK: usize = 64 << 10;
const MAX_BLOCK_WIDTH: usize = 224;
/// How many input channels before its turn one is fetched.
const AHEAD: usize = 3;

/// The lengths of a weight.
#[derive(Clone, Copy)]
pub struct Filters {
    pub groups: usize,
    /// The output channels of one group, its input channels, and the elements of a window.
    pub outputs: usize,
    pub inputs: usize,
    pub taps: usize,
}

impl Filters {
    fn depth(&self) -> usize {
        self.inputs * self.taps
    }

    fn tiles(&self) -> usize {
        self.outputs.div_ceil(TOGETHER)
    }

    /// A tile's first channel. Heights are nearly equal, since a low tile leaves the multipliers idle.
    fn top(&self, tile: usize) -> usize {
        tile * self.outputs / self.tiles()
    }

    /// Each tile becomes `[depth, channels]`.
    pub fn pack<T: Element<Wide = f32>>(&self, weight: &[T], out: &mut [f32]) {
        let (depth, mut rest, mut jobs) = (self.depth(), out, Vec::new());
        for tile in 0..self.groups * self.tiles() {
            let rows = self.top(tile + 1) - self.top(tile);
            let out = rest.split_off_mut(..rows * depth).expect("it is as long as the weight");
            jobs.push((&weight[self.top(tile) * depth..][..rows * depth], rows, out));
        }
        for_each_job(jobs, TOGETHER * depth, |(tile, rows, out)| {
            for (row, own) in tile.chunks_exact(depth).enumerate() {
                out.chunks_exact_mut(rows).zip(own).for_each(|(out, x)| out[row] = x.to_wide());
            }
        });
    }
}

/// Stages every plane of `x`.
pub fn stage(staging: &Staging, x: &[f32], out: &mut [f32]) {
    let has_pads = staging.has_pads();
    for_each_piece(out, staging.len, staging.len, |start, out| {
        let planes = x[start / staging.len * staging.input_len..].chunks_exact(staging.input_len);
        vectorized(
            #[inline(always)]
            || {
                for (plane, out) in planes.zip(out.chunks_exact_mut(staging.len)) {
                    if has_pads {
                        out.fill(0.0);
                    }
                    staging.copy(plane, out);
                }
            },
        );
    });
}

struct Operands<'a> {
    filters: Filters,
    staging: &'a Staging,
    packed: &'a [f32],
    staged: &'a [f32],
    epilogue: Epilogue<'a>,
    out: Scattered<'a, f32>,
    /// The input channels of one block.
    channels: usize,
}

impl Operands<'_> {
    /// With a spare line, which takes what a copy writes too much.
    fn panel_len(&self, width: usize) -> usize {
        (self.channels * self.filters.taps + 1) * width
    }
}

/// Some tiles and some windows, of one group of one image.
struct Job<'a> {
    operands: &'a Operands<'a>,
    group: usize,
    tiles: Range<usize>,
    windows: Range<usize>,
    panels: &'a mut [f32],
    sums: &'a mut [f32],
}

impl Job<'_> {
    /// Each run of adjacent windows in a panel: its place in the panels, and in a staged plane.
    fn runs(&self, width: usize) -> Vec<(usize, usize)> {
        let (staging, &Range { start, end }) = (self.operands.staging, &self.windows);
        let (mut window, mut runs) = (start, Vec::with_capacity(64));
        let (mut row, mut column) = (start / staging.width, start % staging.width);
        while window < end {
            let (panel, within) = ((window - start) / width, (window - start) % width);
            runs.push((
                panel * self.operands.panel_len(width) + within,
                staging.starts[row] + column,
            ));
            let count = (staging.width - column).min(width - within);
            (window, column) = (window + count, column + count);
            if column == staging.width {
                (row, column) = (row + 1, 0);
            }
        }
        runs
    }

    /// Copies are a whole panel wide. What they write too much, a later one overwrites.
    #[inline(always)]
    fn pack<I: Isa>(&mut self, isa: I, runs: &[(usize, usize)], channels: Range<usize>) {
        let (Operands { filters, staging, staged, .. }, ops) = (self.operands, isa.f32());
        let (lanes, mut line) = (ops.len(), 0);
        let reach = runs[runs.len() - 1].1 + 2 * lanes;
        for channel in channels {
            let plane = &staged[(self.group * filters.inputs + channel) * staging.len..];
            for &tap in &staging.taps {
                let (xs, out) = (&plane[tap..], &mut self.panels[line..]);
                line += 2 * lanes;
                if xs.len() < reach {
                    for &(to, from) in runs {
                        out[to..][..2 * lanes]
                            .iter_mut()
                            .zip(&xs[from..])
                            .for_each(|(out, &x)| *out = x);
                    }
                    continue;
                }
                for &(to, from) in runs {
                    let (xs, out) = (&xs[from..from + 2 * lanes], &mut out[to..to + 2 * lanes]);
                    ops.prefetch(xs.as_ptr().wrapping_add(AHEAD * staging.len));
                    ops.store(ops.load(xs), out);
                    ops.store(ops.load(&xs[lanes..]), &mut out[lanes..]);
                }
            }
        }
    }
}

/// One tile times one panel, or its first half.
struct Product<'a> {
    tile: &'a [f32],
    panel: &'a [f32],
    sums: &'a mut [f32],
    stride: usize,
    /// Whether `sums` holds those of earlier blocks.
    adds: bool,
    /// Its share of the next tile, to fetch meanwhile: the start, and the bytes for each step.
    ahead: (*const u8, usize),
}

impl Product<'_> {
    #[inline(always)]
    fn run<I: Isa, const ROWS: usize, const VECTORS: usize>(self, isa: I) {
        let (ops, lanes) = (isa.f32(), isa.f32().len());
        let (mut sums, (mut ahead, step)) = ([[ops.zero(); VECTORS]; ROWS], self.ahead);
        for (weights, line) in
            self.tile.as_chunks::<ROWS>().0.iter().zip(self.panel.chunks_exact(2 * lanes))
        {
            let xs: [_; VECTORS] = std::array::from_fn(|at| ops.load(&line[at * lanes..]));
            ops.prefetch(ahead.cast());
            ahead = ahead.wrapping_add(step);
            for (sums, &weight) in sums.iter_mut().zip(weights) {
                let weight = ops.splat(weight);
                for (sum, x) in sums.iter_mut().zip(xs) {
                    *sum = ops.mul_add(weight, x, *sum);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let out = &mut self.sums[row * self.stride..][..VECTORS * lanes];
            for (sum, out) in sums.into_iter().zip(out.chunks_exact_mut(lanes)) {
                ops.store(if self.adds { ops.add(sum, ops.load(out)) } else { sum }, out);
            }
        }
    }

    #[inline(always)]
    fn of_rows<I: Isa, const VECTORS: usize>(self, isa: I, rows: usize) {
        match rows {
            TOGETHER => self.run::<I, TOGETHER, VECTORS>(isa),
            5 => self.run::<I, 5, VECTORS>(isa),
            4 => self.run::<I, 4, VECTORS>(isa),
            3 => self.run::<I, 3, VECTORS>(isa),
            2 => self.run::<I, 2, VECTORS>(isa),
            _ => self.run::<I, 1, VECTORS>(isa),
        }
    }
}

impl SimdOp for Job<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let &Operands { filters, staging, packed, ref epilogue, ref out, channels, .. } =
            self.operands;
        let (ops, width, count) = (isa.f32(), 2 * isa.f32().len(), self.windows.len());
        let (stride, first_channel) =
            (count.next_multiple_of(width), self.group % filters.groups * filters.outputs);
        let (runs, panel_len) = (self.runs(width), self.operands.panel_len(width));
        for start in (0..filters.inputs).step_by(channels) {
            let end = filters.inputs.min(start + channels);
            let (depth, is_last) = ((end - start) * filters.taps, end == filters.inputs);
            self.pack(isa, &runs, start..end);
            let weights = |top: usize, rows| {
                (first_channel + top) * filters.depth() + start * filters.taps * rows
            };
            for tile in self.tiles.clone() {
                let (top, bottom) = (filters.top(tile), filters.top(tile + 1));
                let (rows, next) = (bottom - top, weights(bottom, filters.top(tile + 2) - bottom));
                let held =
                    if channels < filters.inputs { top - filters.top(self.tiles.start) } else { 0 };
                let sums = &mut self.sums[held * stride..][..rows * stride];
                let place = |row| {
                    (self.group * filters.outputs + top + row) * staging.output_len
                        + self.windows.start
                };
                let step = (TOGETHER * size_of::<f32>()).div_ceil(stride / width);
                for (index, column) in (0..count).step_by(width).enumerate() {
                    for at in (0..if is_last { rows } else { 0 }).map(|row| place(row) + column) {
                        ops.prefetch(out.address(at));
                        epilogue
                            .residual
                            .iter()
                            .for_each(|x| ops.prefetch(x.as_ptr().wrapping_add(at)));
                    }
                    let share = packed
                        .as_ptr()
                        .wrapping_add(next)
                        .cast::<u8>()
                        .wrapping_add(index * step * depth);
                    let product = Product {
                        tile: &packed[weights(top, rows)..][..rows * depth],
                        panel: &self.panels[index * panel_len..][..width * depth],
                        sums: &mut sums[column..],
                        stride,
                        adds: start > 0,
                        ahead: (share, step),
                    };
                    match count - column > width / 2 {
                        true => product.of_rows::<I, 2>(isa, rows),
                        false => product.of_rows::<I, 1>(isa, rows),
                    }
                }
                for (row, sums) in sums.chunks_exact(stride).enumerate().filter(|_| is_last) {
                    // SAFETY: no two jobs share a group, a tile and a window, and this part ends here.
                    let out = unsafe { out.part(place(row), count) };
                    epilogue.store(first_channel + top + row, place(row), sums, out);
                    epilogue.complete(out);
                }
            }
        }
    }
}

/// `packed` is from [`Filters::pack`], and `staged` from [`stage`]. Nothing is empty.
pub fn convolve(
    filters: Filters,
    staging: &Staging,
    [staged, packed]: [&[f32]; 2],
    epilogue: Epilogue,
    out: &mut [f32],
) {
    let (windows, width) = (staging.output_len, panel_width());
    let groups = out.len() / (filters.outputs * windows);
    // Only this decides the order of a sum, so the number of threads changes no result.
    let channels = filters.inputs.div_ceil(filters.depth().div_ceil(DEPTH));
    let depth = channels * filters.taps;
    // A narrow last panel rides along with the one before it.
    let panels = ((windows + width / 2 - 1) / width).max(1);
    let mut blocks = panels.div_ceil((BLOCK / depth).clamp(width, MAX_BLOCK_WIDTH) / width);
    let wanted = threads().div_ceil(groups);
    if panels >= 6 * wanted {
        blocks = blocks.next_multiple_of(wanted).min(panels);
    }
    let bands = if blocks.is_multiple_of(wanted) { 1 } else { wanted.min(filters.tiles()) };
    let edge =
        |block: usize| if block == blocks { windows } else { block * panels / blocks * width };
    let operands = &Operands {
        filters,
        staging,
        packed,
        staged,
        epilogue,
        out: Scattered::new(out),
        channels,
    };
    let cost = filters.outputs / bands * filters.depth() * (windows / blocks);
    for_each_job((0..groups * blocks * bands).collect(), cost / 8, |job| {
        let (group, block, band) = (job / bands / blocks, job / bands % blocks, job % bands);
        let tiles = band * filters.tiles() / bands..(band + 1) * filters.tiles() / bands;
        let windows = edge(block)..edge(block + 1);
        let rows = if channels < filters.inputs { tiles.len() * TOGETHER } else { TOGETHER };
        let stride = windows.len().next_multiple_of(width);
        with_memory((rows + depth + 1) * stride, |memory| {
            let (sums, panels) = memory.split_at_mut(rows * stride);
            Job { operands, group, tiles, windows, panels, sums }.dispatch();
        });
    });
}
