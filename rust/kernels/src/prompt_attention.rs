//! Paged attention for tokens that share their blocks, as a prompt's do. It is then two matrix products.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rten_simd::SimdOp;
use rten_vecmath::Softmax;

use crate::attention::Paged;
use crate::elementwise::combine;
use crate::norm::sum;
use crate::panels::{Packing, with_memory};
use crate::parallel::{Scattered, for_each_job};
use crate::{Load, Rows};

/// With fewer query heads to a KV head over all its tokens, packing costs more than it saves.
const MIN_ROWS: usize = 16;
/// The rows for which keys and values are packed once, and those whose scores are held together.
const ROWS_IN_JOB: usize = 384;
const BAND: usize = 24;
/// Positions that are packed together.
const STRETCH: usize = 256;

struct Prompt<'a, T> {
    paged: &'a Paged,
    queries: &'a [T],
    caches: [&'a [T]; 2],
    table: &'a [i32],
    lengths: &'a [i32],
    out: Scattered<'a, T>,
}

impl<T: Load> Prompt<'_, T> {
    fn seen(&self, token: usize) -> Range<usize> {
        let length = self.lengths[token] as usize;
        length.saturating_sub(self.paged.window)..length
    }

    fn span(&self, tokens: Range<usize>) -> Range<usize> {
        let all = tokens.map(|token| self.seen(token));
        all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    /// Widens one head's `positions` into `out`, and clears the rest of that.
    fn gather(
        &self,
        cache: &[T],
        (token, head): (usize, usize),
        positions: Range<usize>,
        out: &mut [f32],
    ) {
        let (Paged { block_size, kv_heads, most_blocks, .. }, size) =
            (*self.paged, out.len() / STRETCH);
        out[positions.len() * size..].fill(0.0);
        for (position, out) in positions.zip(out.chunks_exact_mut(size)) {
            let block = self.table[token * most_blocks + position / block_size] as usize;
            let slot = block * block_size + position % block_size;
            T::widen(&cache[(slot * kv_heads + head) * size..][..size], out);
        }
    }

    /// False if a value is not finite: a weight of 0 would then not hide it from earlier tokens.
    fn attend(&self, tokens: Range<usize>, head: usize) -> bool {
        let Paged { heads, kv_heads, key_size, value_size, scale, .. } = *self.paged;
        let (group, span, mut is_finite) = (heads / kv_heads, self.span(tokens.clone()), true);
        let (keys, values) = (Packing::new(key_size, STRETCH), Packing::new(STRETCH, value_size));
        let count = span.len().div_ceil(STRETCH);
        let lens = [
            count * keys.len(),
            count * values.len(),
            BAND * count * STRETCH,
            STRETCH * key_size.max(value_size).max(BAND),
            BAND * values.width,
            BAND * values.width,
            BAND * key_size,
        ];
        with_memory(lens.iter().sum(), |mut memory| {
            let [packed_keys, packed_values, scores, spare, mixed, added, queries] =
                lens.map(|len| memory.split_off_mut(..len).expect("it has room for all"));
            for (at, start) in span.clone().step_by(STRETCH).enumerate() {
                let (positions, place) =
                    (start..span.end.min(start + STRETCH), (tokens.start, head));
                self.gather(
                    self.caches[0],
                    place,
                    positions.clone(),
                    &mut spare[..STRETCH * key_size],
                );
                keys.pack(spare, [1, key_size], |x| x, &mut packed_keys[at * keys.len()..]);
                self.gather(self.caches[1], place, positions, &mut spare[..STRETCH * value_size]);
                values.pack(spare, [value_size, 1], |x| x, &mut packed_values[at * values.len()..]);
                is_finite &= sum(&spare[..STRETCH * value_size]).is_finite();
            }
            let rows = tokens.start * group..if is_finite { tokens.end * group } else { 0 };
            for top in rows.clone().step_by(BAND) {
                let (band, width) = (top..rows.end.min(top + BAND), count * STRETCH);
                let own = self.span(top / group..band.end.div_ceil(group));
                let stretches =
                    (own.start - span.start) / STRETCH..(own.end - span.start).div_ceil(STRETCH);
                let number = |row: usize| row / group * heads + head * group + row % group;
                for (row, out) in band.clone().zip(queries.chunks_exact_mut(key_size)) {
                    combine(out, &self.queries[number(row) * key_size..], |_, x| {
                        x.to_wide() * scale as f32
                    });
                }
                for at in stretches.clone() {
                    let part = &mut spare[..band.len() * STRETCH];
                    keys.multiply(
                        queries,
                        key_size,
                        &packed_keys[at * keys.len()..],
                        0..STRETCH,
                        part,
                    );
                    for (part, all) in part.chunks(STRETCH).zip(scores.chunks_mut(width)) {
                        all[at * STRETCH..][..STRETCH].copy_from_slice(part);
                    }
                }
                for (row, all) in band.clone().zip(scores.chunks_mut(width)) {
                    let seen = self.seen(row / group);
                    let (first, end) = (seen.start - span.start, seen.end - span.start);
                    all[stretches.start * STRETCH..first].fill(0.0);
                    all[end..stretches.end * STRETCH].fill(0.0);
                    Softmax::new_mut(&mut all[first..end]).dispatch();
                }
                let added = &mut added[..band.len() * values.width];
                mixed.fill(0.0);
                for at in stretches {
                    values.multiply(
                        &scores[at * STRETCH..],
                        width,
                        &packed_values[at * values.len()..],
                        0..values.width,
                        added,
                    );
                    combine(mixed, added, |total, x| total + x);
                }
                for (row, mixed) in band.zip(mixed.chunks(values.width)) {
                    // SAFETY: no two jobs share a token and a KV head, and this part ends here.
                    T::narrow(&mixed[..value_size], unsafe {
                        self.out.part(number(row) * value_size, value_size)
                    });
                }
            }
        });
        is_finite
    }
}

impl Paged {
    /// As [`Paged::attend`], which it leaves everything to unless all tokens are in long prompts.
    pub fn attend_prompts<T: Load + Rows>(
        &self,
        queries: &[T],
        caches: [&[T]; 2],
        table: &[i32],
        lengths: &[i32],
        out: &mut [T],
    ) {
        let (group, rows) =
            (self.heads / self.kv_heads, table.chunks_exact(self.most_blocks.max(1)));
        let (step, mut start, mut jobs) = ((ROWS_IN_JOB / group).max(1), 0, Vec::new());
        let is_worthwhile =
            lengths.len() * group >= MIN_ROWS && self.key_size > 0 && !lengths.contains(&0);
        let rows = Vec::from_iter(rows.filter(|_| is_worthwhile));
        let prompts = Vec::from_iter(rows.chunk_by(|a, b| a == b).map(<[_]>::len));
        for end in
            prompts.iter().scan(0, |end, count| Some(*end + count).inspect(|&new| *end = new))
        {
            for first in (start..end).step_by(step) {
                jobs.extend((0..self.kv_heads).map(|head| (first..end.min(first + step), head)));
            }
            start = end;
        }
        if jobs.is_empty() || lengths.len() * group < MIN_ROWS * prompts.len() {
            return self.attend(queries, caches, table, lengths, out);
        }
        let (prompt, is_done) = (
            Prompt { paged: self, queries, caches, table, lengths, out: Scattered::new(out) },
            AtomicBool::new(true),
        );
        for_each_job(jobs, step * group * STRETCH, |(tokens, head)| {
            is_done.fetch_and(prompt.attend(tokens, head), Ordering::Relaxed);
        });
        if !is_done.into_inner() {
            self.attend(queries, caches, table, lengths, out);
        }
    }
}
