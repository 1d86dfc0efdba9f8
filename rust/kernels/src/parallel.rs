//! Splitting work across the current rayon pool. Outside a pool, everything runs in place.

use rayon::prelude::*;

/// Element operations below which handing work to another core costs more than it saves.
pub const GRAIN: usize = 1 << 15;

fn in_pool() -> bool {
    rayon::current_thread_index().is_some()
}

/// Calls `body` with the start and contents of each piece of `out`.
///
/// A piece is a whole number of `unit`s, each of which takes about `cost` operations.
#[inline]
pub fn for_each_piece<T: Send>(
    out: &mut [T],
    unit: usize,
    cost: usize,
    body: impl Fn(usize, &mut [T]) + Sync,
) {
    if out.len() <= unit || out.len().saturating_mul(cost) <= GRAIN {
        return body(0, out);
    }
    split(out, unit * GRAIN.div_ceil(cost.max(1)), &body);
}

fn split<T: Send>(out: &mut [T], piece: usize, body: &(dyn Fn(usize, &mut [T]) + Sync)) {
    if out.len() > piece && in_pool() {
        out.par_chunks_mut(piece).enumerate().for_each(|(index, out)| body(index * piece, out));
    } else {
        out.chunks_mut(piece).enumerate().for_each(|(index, out)| body(index * piece, out));
    }
}

/// Calls `body` with the index and contents of each row of `out`. `width` is above 0.
pub fn for_each_row<T: Send>(
    out: &mut [T],
    width: usize,
    cost: usize,
    body: impl Fn(usize, &mut [T]) + Sync,
) {
    for_each_piece(out, width, cost, |start, rows| {
        for (index, row) in (start / width..).zip(rows.chunks_exact_mut(width)) {
            body(index, row);
        }
    });
}

/// Calls `body` with each job. Each takes about `cost` operations.
pub(crate) fn for_each_job<J: Send>(jobs: Vec<J>, cost: usize, body: impl Fn(J) + Sync) {
    if jobs.len().saturating_mul(cost) > 2 * GRAIN && in_pool() {
        jobs.into_par_iter().for_each(&body);
    } else {
        jobs.into_iter().for_each(body);
    }
}

/// Runs both halves of a job of about `cost` operations.
pub(crate) fn join<A: Send, B: Send>(
    cost: usize,
    left: impl FnOnce() -> A + Send,
    right: impl FnOnce() -> B + Send,
) -> (A, B) {
    if cost > 2 * GRAIN && in_pool() { rayon::join(left, right) } else { (left(), right()) }
}
