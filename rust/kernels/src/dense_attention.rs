//! Attention over whole tensors, read in place through their strides. It holds the scores of a few
//! queries at a time.

use std::cmp::Reverse;

use rten_simd::SimdOp;
use rten_vecmath::Softmax;

use crate::Load;
use crate::elementwise::combine;
use crate::panels::{Packing, with_memory};
use crate::parallel::for_each_job;

/// Queries whose scores are held together.
const BAND: usize = 24;
/// Queries for which a head's keys and values are packed once.
const QUERIES_IN_JOB: usize = 43 * BAND;

/// The distance between elements along each of `[batch, heads, rows, columns]`. 0 broadcasts.
pub type Strides = [usize; 4];

#[derive(Clone, Copy)]
pub struct Strided<'a, T>(pub &'a [T], pub Strides);

impl<'a, T> Strided<'a, T> {
    /// From the start of a row on.
    fn at(&self, batch: usize, head: usize, row: usize) -> &'a [T] {
        let Self(data, [a, b, c, _]) = *self;
        data.get(batch * a + head * b + row * c..).unwrap_or_default()
    }

    /// Joins each of `scores` with its element of a row. The columns are adjacent, or broadcast.
    fn apply(
        &self,
        [batch, head, row]: [usize; 3],
        scores: &mut [f32],
        join: impl Fn(f32, T) -> f32,
    ) where
        T: Copy,
    {
        match (self.at(batch, head, row), self.1[3]) {
            (&[one, ..], 0) => scores.iter_mut().for_each(|score| *score = join(*score, one)),
            (all, _) => combine(scores, all, join),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Dense {
    /// Of the result, which has at least one element.
    pub shape: [usize; 4],
    /// The result's strides. Its columns are adjacent.
    pub out_strides: Strides,
    pub keys: usize,
    pub key_size: usize,
    /// How many query heads share each head of the keys and values.
    pub group: usize,
    pub scale: f32,
    pub zeroes_nan: bool,
}

pub struct Operands<'a, T> {
    pub query: Strided<'a, T>,
    pub key: Strided<'a, T>,
    pub value: Strided<'a, T>,
    /// Where the tensor's truth equals the flag, a score is replaced by the number.
    pub hiding: Option<(Strided<'a, u8>, bool, f32)>,
    pub added: Vec<Strided<'a, T>>,
}

impl Dense {
    pub fn cost(&self) -> usize {
        let rows: usize = self.shape[..3].iter().product();
        rows.saturating_mul(self.keys).saturating_mul(self.key_size + self.shape[3])
    }

    pub fn attend<T: Load>(&self, operands: &Operands<T>, out: &mut [T]) {
        let [batches, heads, queries, size] = self.shape;
        let parts = queries.div_ceil(QUERIES_IN_JOB);
        let new_job = |index| (index, Vec::with_capacity(queries.min(QUERIES_IN_JOB)));
        let mut jobs: Vec<_> = (0..batches * heads * parts).map(new_job).collect();
        // The axes from the outermost in memory, each with what a step along it adds to a row's number.
        let mut axes = [(0, heads * queries), (1, queries), (2, 1)];
        axes.sort_by_key(|&(axis, _)| Reverse(self.out_strides[axis]));
        let [outer, middle, inner] =
            axes.map(|(axis, step)| (0..self.shape[axis]).map(move |at| at * step));
        let mut rows = out.chunks_exact_mut(size);
        for start in outer.flat_map(|a| middle.clone().map(move |b| a + b)) {
            for (number, row) in inner.clone().map(|c| start + c).zip(&mut rows) {
                let (head, query) = (number / queries, number % queries);
                jobs[head * parts + query / QUERIES_IN_JOB].1.push(row);
            }
        }
        let cost = self.cost() / jobs.len();
        for_each_job(jobs, cost, |(index, mut rows)| {
            let place =
                [index / parts / heads, index / parts % heads, index % parts * QUERIES_IN_JOB];
            self.attend_head(operands, place, &mut rows);
        });
    }

    fn attend_head<T: Load>(
        &self,
        operands: &Operands<T>,
        [batch, head, first]: [usize; 3],
        out: &mut [&mut [T]],
    ) {
        let (Operands { query, key, value, .. }, key_size) = (operands, self.key_size);
        let (keys, values) =
            (Packing::new(key_size, self.keys), Packing::new(self.keys, self.shape[3]));
        if self.keys == 0 {
            return out.iter_mut().for_each(|row| row.fill(T::zeroed()));
        }
        let len = keys.len() + values.len() + BAND * (keys.width + values.width + key_size);
        with_memory(len, |memory| {
            let (packed_keys, rest) = memory.split_at_mut(keys.len());
            let (packed_values, rest) = rest.split_at_mut(values.len());
            let (scores, rest) = rest.split_at_mut(BAND * keys.width);
            let (mixed, queries) = rest.split_at_mut(BAND * values.width);
            let [own_keys, own_values] = [key, value].map(|x| x.at(batch, head / self.group, 0));
            keys.pack(own_keys, [key.1[3], key.1[2]], T::to_wide, packed_keys);
            values.pack(own_values, [value.1[2], value.1[3]], T::to_wide, packed_values);
            for (first, out) in (first..).step_by(BAND).zip(out.chunks_mut(BAND)) {
                for row in 0..out.len() {
                    let (own, step) = (query.at(batch, head, first + row), query.1[3]);
                    let scaled = &mut queries[row * key_size..][..key_size];
                    match step {
                        1 => combine(scaled, own, |_, x| x.to_wide() * self.scale),
                        _ => (0..key_size)
                            .for_each(|at| scaled[at] = own[at * step].to_wide() * self.scale),
                    }
                }
                let (scores, mixed) =
                    (&mut scores[..out.len() * keys.width], &mut mixed[..out.len() * values.width]);
                keys.multiply(queries, key_size, packed_keys, 0..keys.width, scores);
                for (row, scores) in (first..).zip(scores.chunks_mut(keys.width)) {
                    self.weigh(operands, [batch, head, row], &mut scores[..self.keys]);
                }
                values.multiply(scores, keys.width, packed_values, 0..values.width, mixed);
                mixed
                    .chunks(values.width)
                    .zip(out)
                    .for_each(|(mixed, out)| T::narrow(&mixed[..out.len()], out));
            }
        });
    }

    /// From one query's scores to its probabilities.
    fn weigh<T: Load>(&self, operands: &Operands<T>, place: [usize; 3], scores: &mut [f32]) {
        if let Some((condition, when, fill)) = operands.hiding {
            condition.apply(
                place,
                scores,
                move |score, flag| if (flag != 0) == when { fill } else { score },
            );
        }
        for added in &operands.added {
            added.apply(place, scores, |score, x| score + x.to_wide());
            T::round(scores);
        }
        Softmax::new_mut(scores).flush_nans_to_zero(self.zeroes_nan).dispatch();
    }
}
