//! Lays a plane out so that one tap of neighbouring windows is a run of adjacent elements.
//!
//! The plane gets its pads. Along an axis with a stride, positions that leave the same remainder are
//! put together: a *phase*. After that every window moves by 1, and each tap is a fixed offset.

use std::array;

use crate::simd::{in_pieces, piece};

/// A window along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub input: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub output: usize,
}

impl Axis {
    const UNIT: Self = Self { input: 1, kernel: 1, stride: 1, dilation: 1, before: 0, output: 1 };

    /// The positions of one phase.
    fn extent(&self) -> usize {
        self.output + (self.kernel - 1) * self.dilation / self.stride
    }

    /// The remainders that taps have, in the order of the first taps.
    fn phases(&self) -> Vec<usize> {
        let remainder = |tap| tap * self.dilation % self.stride;
        let count = (1..self.kernel).find(|&tap| remainder(tap) == 0).unwrap_or(self.kernel);
        (0..count).map(remainder).collect()
    }

    /// Of a phase's positions that lie in the input: the first, its place there, and their count.
    fn inside(&self, phase: usize) -> [usize; 3] {
        let reaching =
            |place: usize| place.saturating_sub(phase).div_ceil(self.stride).min(self.extent());
        let (first, end) = (reaching(self.before), reaching(self.before + self.input));
        [first, (first * self.stride + phase).saturating_sub(self.before), end - first]
    }
}

/// Elements that are adjacent once they are staged.
struct Row {
    to: usize,
    from: usize,
    len: usize,
}

pub struct Staging {
    rows: Vec<Row>,
    /// Between a row's elements, in the input.
    step: usize,
    /// The elements of an input plane, of a staged one and of an output one.
    pub input_len: usize,
    pub len: usize,
    pub output_len: usize,
    /// Where each tap of the first window is.
    pub(crate) taps: Vec<usize>,
    /// Where the first window of each row of the output is, and the length of those rows.
    pub(crate) starts: Vec<usize>,
    pub(crate) width: usize,
}

impl Staging {
    /// The elements of a staged plane, without the work of planning it.
    pub fn len_for(axes: &[Axis]) -> usize {
        let len = |axis: &Axis| axis.extent().saturating_mul(axis.kernel.min(axis.stride));
        axes.iter().map(len).fold(1, usize::saturating_mul)
    }

    /// For one to three axes, none of them empty.
    pub fn new(given: &[Axis]) -> Self {
        let mut axes = [Axis::UNIT; 3];
        axes[3 - given.len()..].copy_from_slice(given);
        let (phases, extents) = (axes.map(|x| x.phases()), axes.map(|x| x.extent()));
        let block: usize = extents.iter().product();
        let place = |phase: [usize; 3], at: [usize; 3]| {
            let phase = (phase[0] * phases[1].len() + phase[1]) * phases[2].len() + phase[2];
            phase * block + (at[0] * extents[1] + at[1]) * extents[2] + at[2]
        };
        let tap = |tap: [usize; 3]| {
            let shift = array::from_fn(|n| tap[n] * axes[n].dilation / axes[n].stride);
            place(array::from_fn(|n| tap[n] % phases[n].len()), shift)
        };
        let mut rows = Vec::new();
        for phase in grid(phases.each_ref().map(Vec::len)) {
            let [deep, down, across] = array::from_fn(|n| axes[n].inside(phases[n][phase[n]]));
            for [z, y, _] in grid([deep[2], down[2], across[2].min(1)]) {
                let line =
                    (deep[1] + z * axes[0].stride) * axes[1].input + down[1] + y * axes[1].stride;
                let to = place(phase, [deep[0] + z, down[0] + y, across[0]]);
                rows.push(Row { to, from: line * axes[2].input + across[1], len: across[2] });
            }
        }
        let output_len = axes.iter().map(|x| x.output).product();
        let is_dense = block == output_len;
        let lines = if is_dense { [1; 3] } else { [axes[0].output, axes[1].output, 1] };
        Self {
            rows,
            step: axes[2].stride,
            input_len: axes.iter().map(|x| x.input).product(),
            len: block * phases.iter().map(Vec::len).product::<usize>(),
            output_len,
            taps: grid(axes.map(|x| x.kernel)).map(tap).collect(),
            starts: grid(lines).map(|at| place([0; 3], at)).collect(),
            width: if is_dense { output_len } else { axes[2].output },
        }
    }

    /// Whether a plane is already as it would be staged.
    pub fn changes_nothing(&self) -> bool {
        let is_in_place = |row: &Row| row.to == row.from && (self.step == 1 || row.len == 1);
        self.len == self.input_len && !self.has_pads() && self.rows.iter().all(is_in_place)
    }

    pub(crate) fn has_pads(&self) -> bool {
        self.rows.iter().map(|row| row.len).sum::<usize>() < self.len
    }

    /// Leaves the pads as they are.
    #[inline(always)]
    pub(crate) fn copy(&self, plane: &[f32], out: &mut [f32]) {
        for &Row { to, from, len } in &self.rows {
            let (xs, out) = (&plane[from..], &mut out[to..][..len]);
            match self.step {
                1 => {
                    in_pieces!(len, at, N, { out[at..][..N].copy_from_slice(&piece::<N>(xs, at)) })
                }
                2 => in_pieces!(len, at, N, {
                    let own: [f32; 2 * N - 1] = piece(xs, 2 * at);
                    out[at..][..N].copy_from_slice(&array::from_fn::<_, N, _>(|n| own[2 * n]))
                }),
                step => out.iter_mut().zip(xs.iter().step_by(step)).for_each(|(out, &x)| *out = x),
            }
        }
    }
}

fn grid([deep, down, across]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..deep * down * across).map(move |at| [at / across / down, at / across % down, at % across])
}
