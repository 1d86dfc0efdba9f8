//! Windows that see one channel: depthwise convolution and pooling.
//!
//! A staged plane is treated as one long row. The few sums that wrap round its edge are thrown away.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::epilogue::Epilogue;
use crate::panels::{panel_width, with_memory};
use crate::parallel::for_each_piece;
use crate::simd::{in_pieces, piece};
use crate::staging::Staging;

/// Vectors of sums that are in registers together.
const TOGETHER: usize = 8;

#[derive(Clone, Copy)]
pub enum Combine<'a> {
    Max,
    /// Perhaps divided by a number for each window.
    Sum(Option<&'a [f32]>),
    /// `weights` has each output channel's taps. `multiplier` output channels share an input channel.
    Weighted {
        weights: &'a [f32],
        multiplier: usize,
        epilogue: Epilogue<'a>,
    },
}

struct Planes<'a> {
    staging: &'a Staging,
    combine: Combine<'a>,
    x: &'a [f32],
    first: usize,
    out: &'a mut [f32],
    staged: &'a mut [f32],
    sums: &'a mut [f32],
}

/// Fills `sums`, which is `COUNT` vectors, from the windows that start where `staged` does.
#[inline(always)]
fn slide<I: Isa, const COUNT: usize>(
    isa: I,
    (taps, weights): (&[usize], &[f32]),
    staged: &[f32],
    sums: &mut [f32],
    (start, step): (f32, impl Fn(I::F32, I::F32, f32) -> I::F32),
) {
    let (ops, lanes) = (isa.f32(), isa.f32().len());
    let mut totals = [ops.splat(start); COUNT];
    for (&tap, &weight) in taps.iter().zip(weights) {
        let xs = staged[tap..][..COUNT * lanes].chunks_exact(lanes);
        for (total, x) in totals.iter_mut().zip(xs) {
            *total = step(*total, ops.load(x), weight);
        }
    }
    for (total, out) in totals.into_iter().zip(sums.chunks_exact_mut(lanes)) {
        ops.store(total, out);
    }
}

#[inline(always)]
fn slide_all<I: Isa>(
    isa: I,
    taps: (&[usize], &[f32]),
    staged: &[f32],
    sums: &mut [f32],
    fold: (f32, impl Fn(I::F32, I::F32, f32) -> I::F32 + Copy),
) {
    let lanes = isa.f32().len();
    for (at, sums) in (0..).step_by(TOGETHER * lanes).zip(sums.chunks_mut(TOGETHER * lanes)) {
        match sums.len() / lanes {
            TOGETHER => slide::<I, TOGETHER>(isa, taps, &staged[at..], sums, fold),
            6 => slide::<I, 6>(isa, taps, &staged[at..], sums, fold),
            4 => slide::<I, 4>(isa, taps, &staged[at..], sums, fold),
            _ => slide::<I, 2>(isa, taps, &staged[at..], sums, fold),
        }
    }
}

impl SimdOp for Planes<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (Self { staging, combine, x, first, out, staged, sums }, ops) = (self, isa.f32());
        let (Staging { taps, starts, .. }, width) = (staging, staging.width);
        staged.fill(if matches!(combine, Combine::Max) { f32::NEG_INFINITY } else { 0.0 });
        let unweighted =
            vec![1.0; if matches!(combine, Combine::Weighted { .. }) { 0 } else { taps.len() }];
        for (plane, out) in (first..).zip(out.chunks_exact_mut(staging.output_len)) {
            let (weights, source) = match combine {
                Combine::Weighted { weights, multiplier, .. } => (weights, plane / multiplier),
                _ => (&unweighted[..], plane),
            };
            let channel = plane % (weights.len() / taps.len());
            let own = (&taps[..], &weights[channel * taps.len()..]);
            staging.copy(&x[source * staging.input_len..][..staging.input_len], staged);
            if matches!(combine, Combine::Max) {
                let larger = |most, x, _| {
                    ops.select(ops.select(most, x, ops.ge(most, x)), most, ops.eq(most, most))
                };
                slide_all(isa, own, staged, sums, (f32::NEG_INFINITY, larger));
            } else {
                slide_all(
                    isa,
                    own,
                    staged,
                    sums,
                    (0.0, |sum, x, by| ops.mul_add(x, ops.splat(by), sum)),
                );
            }
            for (row, (&start, out)) in starts.iter().zip(out.chunks_exact_mut(width)).enumerate() {
                let (sums, place) = (&sums[start..], row * width);
                match combine {
                    Combine::Weighted { ref epilogue, .. } => {
                        epilogue.store(channel, plane * staging.output_len + place, sums, out)
                    }
                    Combine::Sum(Some(divisors)) => in_pieces!(width, at, N, {
                        let (xs, by) = (piece::<N>(sums, at), piece::<N>(divisors, place + at));
                        out[at..][..N]
                            .copy_from_slice(&std::array::from_fn::<_, N, _>(|n| xs[n] / by[n]))
                    }),
                    _ => in_pieces!(width, at, N, {
                        out[at..][..N].copy_from_slice(&piece::<N>(sums, at))
                    }),
                }
            }
        }
        if let Combine::Weighted { epilogue, .. } = combine {
            epilogue.complete(out);
        }
    }
}

/// `x` and `out` are whole planes.
pub fn slide_over_planes(staging: &Staging, combine: Combine, x: &[f32], out: &mut [f32]) {
    let (last, width) = (staging.starts[staging.starts.len() - 1], panel_width());
    let (sums, staged) = ((last + staging.width).next_multiple_of(width), staging.len + width);
    // Small planes cost more than their arithmetic.
    let cost = (staging.output_len + 64) * (staging.taps.len() / 8 + 1);
    for_each_piece(out, staging.output_len, cost, |start, out| {
        with_memory(sums + staged, |memory| {
            let ((sums, staged), first) = (memory.split_at_mut(sums), start / staging.output_len);
            Planes { staging, combine, x, first, out, staged, sums }.dispatch();
        });
    });
}
