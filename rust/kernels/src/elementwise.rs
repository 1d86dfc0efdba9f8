//! Element-by-element functions.
//!
//! The loops over wide types ([`map`], [`zip`]) are inlined into each function. Blocking,
//! broadcasting and threading take such a loop by pointer, so they are compiled once per type.

use crate::element::BLOCK;
use crate::parallel::{GRAIN, for_each_piece};

pub use crate::simd::map;
use crate::simd::vectorized;
use crate::{Element, Number, Walk};

pub type MapFn<T, U> = fn(&[T], &mut [U]);
pub type ZipFn<T, U> = fn(&[T], &[T], &mut [U]);

/// Below this length, choosing an instruction set takes longer than the loop.
const SHORT: usize = 16;

#[inline]
pub fn zip<T: Copy, U>(xs: &[T], ys: &[T], out: &mut [U], function: impl Fn(T, T) -> U) {
    vectorized(
        #[inline(always)]
        || out.iter_mut().zip(xs).zip(ys).for_each(|((out, &x), &y)| *out = function(x, y)),
    );
}

/// `out = function(xs)`, computed in the wide types.
pub fn unary<T: Element, U: Element>(xs: &[T], out: &mut [U], function: MapFn<T::Wide, U::Wide>) {
    // Pieces stay in cache for functions that copy and then work in place.
    let span = T::SPAN.min(U::SPAN).min(GRAIN / 8);
    for_each_piece(out, 1, 1, |start, mut out| {
        let mut xs = &xs[start..][..out.len()];
        while let Some(piece) = out.split_off_mut(..span.min(out.len())).filter(|p| !p.is_empty()) {
            let source;
            (source, xs) = xs.split_at(piece.len());
            T::read(source, |xs| U::write(piece, |out| function(xs, out)));
        }
    });
}

/// If `step` is 0, shows `body` copies of `x`, enough for any block of a run of `len`.
#[inline]
fn with_copies<T: Element>(x: T, step: isize, len: usize, body: impl FnOnce(&[T::Wide])) {
    match step {
        0 if len <= SHORT => body(&[x.to_wide(); SHORT]),
        0 => body(&[x.to_wide(); BLOCK]),
        _ => body(&[]),
    }
}

/// Shows `body` the first `len` of `copies`, or if there are none, of `xs`.
#[inline]
fn with_block<T: Element>(xs: &[T], copies: &[T::Wide], len: usize, body: impl FnOnce(&[T::Wide])) {
    if copies.is_empty() { T::read(&xs[..len], body) } else { body(&copies[..len]) }
}

/// `out = function(xs, ys)` with broadcasting, computed in the wide types.
pub fn binary<T: Element, U: Element>(
    walk: &Walk<2>,
    xs: &[T],
    ys: &[T],
    out: &mut [U],
    function: ZipFn<T::Wide, U::Wide>,
) {
    let [x_step, y_step] = walk.steps();
    let span = if x_step == 0 || y_step == 0 { BLOCK } else { T::SPAN.min(U::SPAN) };
    for_each_piece(out, 1, 1, |start, out| {
        walk.for_each_run(start..start + out.len(), |run, [x, y]| {
            let mut blocks = |x_copies: &[T::Wide], y_copies: &[T::Wide]| {
                let (mut run, mut x, mut y) = (run.clone(), x, y);
                while !run.is_empty() {
                    let len = run.len().min(span);
                    with_block(&xs[x..], x_copies, len, |xs| {
                        with_block(&ys[y..], y_copies, len, |ys| {
                            U::write(&mut out[run.start..][..len], |out| function(xs, ys, out));
                        });
                    });
                    run.start += len;
                    (x, y) = (x + len * x_step as usize, y + len * y_step as usize);
                }
            };
            if !run.is_empty() {
                with_copies(xs[x], x_step, run.len(), |x_copies| {
                    with_copies(ys[y], y_step, run.len(), |y_copies| blocks(x_copies, y_copies));
                });
            }
        });
    });
}

/// `xs` where `condition` is not 0, and `ys` elsewhere, with broadcasting.
pub fn select<T: Copy + Send + Sync>(
    walk: &Walk<3>,
    condition: &[u8],
    xs: &[T],
    ys: &[T],
    out: &mut [T],
) {
    let [c_step, x_step, y_step] = walk.steps().map(|step| step as usize);
    for_each_piece(out, 1, 1, |start, out| {
        walk.for_each_run(start..start + out.len(), |run, [c, x, y]| {
            for (i, out) in out[run].iter_mut().enumerate() {
                let chosen = condition[c + i * c_step] != 0;
                *out =
                    std::hint::select_unpredictable(chosen, xs[x + i * x_step], ys[y + i * y_step]);
            }
        });
    });
}

/// float64 to float32 by rounding to odd, so that rounding on to float16 is not a second rounding.
#[inline(always)]
pub fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(towards_zero | 1)
}

/// A function of each element, in place.
pub type UpdateFn<T> = fn(&mut [T]);

/// `xs = function(xs)`
pub fn update<T: Element>(xs: &mut [T], function: UpdateFn<T::Wide>) {
    for_each_piece(xs, 1, 1, |_, xs| {
        for xs in xs.chunks_mut(BLOCK) {
            let wide = &mut [T::Wide::ZERO; BLOCK][..xs.len()];
            T::widen(xs, wide);
            function(wide);
            T::narrow(wide, xs);
        }
    });
}

/// `out = activation(gates) * xs`, where the activation is rounded as if it were stored.
pub fn gated<T: Element>(gates: &[T], xs: &[T], out: &mut [T], activation: UpdateFn<T::Wide>) {
    for_each_piece(out, 1, 1, |start, out| {
        for (at, out) in (start..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
            T::write(out, |out| {
                T::widen(&gates[at..][..out.len()], out);
                activation(out);
                T::round(out);
                T::read(&xs[at..][..out.len()], |xs| combine(out, xs, Number::times));
            });
        }
    });
}

/// `out = function(out, xs)`
#[inline]
pub fn combine<T: Copy, U: Copy>(out: &mut [T], xs: &[U], function: impl Fn(T, U) -> T) {
    vectorized(
        #[inline(always)]
        || out.iter_mut().zip(xs).for_each(|(out, &x)| *out = function(*out, x)),
    );
}
