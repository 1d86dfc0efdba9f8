//! The patient packer: a backtracking search for a packing within a capacity, on one lane.
//!
//! Any packing can be let fall until each buffer rests on another or on the ground. So the search
//! builds upwards: it takes a buffer that can lie lowest, and either lays it down or rules that it
//! rests on one that is yet to come. Time is cut into *sections*, in which nothing begins or ends.
//! The search often starts afresh, with the buffers of the sections that overflowed most going first.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Instant;

use fastrand::Rng;

use super::{Lifetimes, Packing};

/// Each step of the search is at least linear in the buffers, and it nests once for each.
const MAX_BUFFERS: usize = 2000;
/// The steps of successive attempts, for each buffer. Many short ones do better than a long one.
const EFFORTS: [usize; 7] = [2, 2, 4, 2, 2, 4, 8];
/// The most that size, length, blame and chance weigh in a buffer's rank. Problems differ in
/// which mixture suits them, so each attempt draws one.
const WEIGHTS: [[f32; 4]; 4] = [BY_BLAME, BY_BLAME, BY_BLAME, [2.0, 2.0, 1.0, 1.0]];
const BY_BLAME: [f32; 4] = [0.3, 1.0, 10.0, 0.1];
/// From one attempt to the next.
const BLAME_KEPT: f32 = 0.9;

#[derive(Clone)]
struct Buffer {
    size: usize,
    sections: Range<usize>,
    /// The top of the highest buffer that has been laid down under it.
    low: usize,
    /// Whether it may not lie at `low`.
    is_lifted: bool,
    /// Of the buffers that can lie lowest, that of the least rank is tried first.
    rank: usize,
}

impl Buffer {
    fn meets(&self, other: &Self) -> bool {
        self.sections.start < other.sections.end && other.sections.start < self.sections.end
    }
}

enum Outcome {
    Packed,
    Impossible,
    OutOfSteps,
}

struct Search {
    /// In order of their first sections.
    buffers: Vec<Buffer>,
    capacity: usize,
    steps_left: usize,
    deadline: Instant,
    /// For each section: how much it has been to blame, and the bytes to place in it.
    blame: Vec<f32>,
    load: Vec<usize>,
    by_offset: Vec<(usize, usize)>,
    random: Rng,
}

/// Splits buffers, which are in order, where no life crosses.
fn independent<'a>(buffers: &[Buffer], open: &'a [usize]) -> Vec<&'a [usize]> {
    let (mut parts, mut first, mut end) = (Vec::new(), 0, 0);
    for (at, &buffer) in open.iter().enumerate() {
        if at > 0 && buffers[buffer].sections.start >= end {
            parts.push(&open[std::mem::replace(&mut first, at)..at]);
        }
        end = end.max(buffers[buffer].sections.end);
    }
    parts.extend((!open.is_empty()).then(|| &open[first..]));
    parts
}

impl Search {
    /// The least offset of each open buffer, highest first. False if one has nowhere to go.
    fn find_offsets(&mut self, open: &[usize]) -> bool {
        let buffers = &self.buffers;
        let free = open.iter().map(|&x| &buffers[x]).filter(|x| !x.is_lifted);
        let Some(ground) = free.map(|x| x.low + 1).min() else { return false };
        self.by_offset.clear();
        for &index in open {
            let buffer = &buffers[index];
            let mut offset = buffer.low;
            if buffer.is_lifted {
                let others = open.iter().filter(|&&other| other != index).map(|&x| &buffers[x]);
                let (support, lowest) = others
                    .filter(|x| x.meets(buffer))
                    .fold((usize::MAX, usize::MAX), |(top, low), x| {
                        (top.min(x.low + x.size), low.min(x.low))
                    });
                // If nothing else can use its place, it might as well have lain there.
                if lowest >= buffer.low + buffer.size {
                    return false;
                }
                offset = support.max(ground).max(buffer.low + 1);
            }
            self.by_offset.push((offset, index));
        }
        self.by_offset.sort_unstable_by_key(|&(offset, _)| Reverse(offset));
        true
    }

    /// The buffer to decide on next, or `None` if a section cannot hold what is left for it.
    fn choose(&mut self, open: &[usize]) -> Option<usize> {
        self.find_offsets(open).then_some(())?;
        let Self { buffers, capacity, blame, load, by_offset, .. } = self;
        let end = open.iter().map(|&x| buffers[x].sections.end).max()?;
        let all = buffers[open[0]].sections.start..end;
        load[all.clone()].fill(0);
        for &(offset, index) in by_offset.iter() {
            let Buffer { size, sections, .. } = &buffers[index];
            let mut most = 0;
            for load in &mut load[sections.clone()] {
                *load += size;
                most = most.max(*load);
            }
            if offset + most > *capacity {
                let full = sections.clone().filter(|&x| offset + load[x] > *capacity);
                let share = 1.0 / full.clone().count() as f32;
                full.for_each(|section| blame[section] += share);
                return None;
            }
        }
        let free = open.iter().copied().filter(|&x| !buffers[x].is_lifted);
        free.min_by_key(|&x| (buffers[x].low, buffers[x].rank))
    }

    /// Packs buffers whose lives hang together. On success, their `low`s are their offsets.
    fn pack(&mut self, open: &[usize]) -> Outcome {
        let state = |buffer: &Buffer| (buffer.low, buffer.is_lifted);
        let mut before: Vec<_> = open.iter().map(|&x| state(&self.buffers[x])).collect();
        loop {
            self.steps_left = self.steps_left.saturating_sub(1);
            if self.steps_left == 0 || Instant::now() > self.deadline {
                return Outcome::OutOfSteps;
            }
            let Some(chosen) = self.choose(open) else { return Outcome::Impossible };
            let laid = self.buffers[chosen].clone();
            let rest: Vec<_> = open.iter().copied().filter(|&other| other != chosen).collect();
            for &other in &rest {
                let other = &mut self.buffers[other];
                if other.meets(&laid) && other.low < laid.low + laid.size {
                    (other.low, other.is_lifted) = (laid.low + laid.size, false);
                }
            }
            let mut parts = independent(&self.buffers, &rest);
            parts.sort_by_key(|part| part.len());
            let mut outcomes = parts.into_iter().map(|part| self.pack(part));
            match outcomes.find(|outcome| !matches!(outcome, Outcome::Packed)) {
                Some(Outcome::Impossible) => {}
                other => return other.unwrap_or(Outcome::Packed),
            }
            for (&index, before) in open.iter().zip(&mut before) {
                let buffer = &mut self.buffers[index];
                // Its like would fare no better.
                before.1 |= (buffer.size, &buffer.sections) == (laid.size, &laid.sections);
                (buffer.low, buffer.is_lifted) = *before;
            }
        }
    }

    /// One attempt, with preferences of its own.
    fn attempt(&mut self, part: &[usize], capacity: usize, effort: usize) -> Outcome {
        let [by_size, by_length, by_blame, noise] =
            WEIGHTS[self.random.usize(..WEIGHTS.len())].map(|most| most * self.random.f32());
        let mut urgency = |index: usize| {
            let Buffer { size, sections, .. } = &self.buffers[index];
            let blame = self.blame[sections.clone()].iter().sum();
            let [size, length, blame] = [*size as f32, sections.len() as f32, blame].map(f32::ln);
            by_size * size + by_length * length + by_blame * blame + noise * self.random.f32()
        };
        let mut order: Vec<_> = part.iter().map(|&index| (urgency(index), index)).collect();
        order.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (rank, (_, index)) in order.into_iter().enumerate() {
            let buffer = &mut self.buffers[index];
            (buffer.rank, buffer.low, buffer.is_lifted) = (rank, 0, false);
        }
        self.blame.iter_mut().for_each(|blame| *blame = 1.0 + (*blame - 1.0) * BLAME_KEPT);
        (self.capacity, self.steps_left) = (capacity, effort * part.len().max(100));
        self.pack(part)
    }
}

pub(super) fn suits(lifetimes: &Lifetimes) -> bool {
    lifetimes.lanes == 1 && lifetimes.lives.len() <= MAX_BUFFERS && lifetimes.total < usize::MAX / 2
}

pub(super) fn improve(
    lifetimes: &Lifetimes,
    by_start: &[usize],
    best: &mut Packing,
    deadline: Instant,
) {
    // Two lives meet if one's start lies in the other, and of starts with no end between them the
    // last is enough.
    let mut starts: Vec<_> = by_start.iter().map(|&x| lifetimes.lives[x].start).collect();
    let before = |starts: &[usize], time| starts.partition_point(|&start| start < time);
    starts = lifetimes.ends.iter().map(|&end| starts[before(&starts, end) - 1]).collect();
    starts.sort_unstable();
    starts.dedup();
    let buffer = |&index: &usize| {
        let life = lifetimes.lives[index];
        let sections = before(&starts, life.start)..before(&starts, lifetimes.ends[index]);
        Buffer { size: life.size, sections, low: 0, is_lifted: false, rank: 0 }
    };
    let mut search = Search {
        buffers: by_start.iter().map(buffer).collect(),
        capacity: 0,
        steps_left: 0,
        deadline,
        blame: vec![1.0; starts.len()],
        load: vec![0; starts.len()],
        by_offset: Vec::new(),
        random: Rng::with_seed(0),
    };
    let all: Vec<_> = (0..by_start.len()).collect();
    let (parts, mut least) = (independent(&search.buffers, &all), best.lower_bound);
    for round in (0..).take_while(|_| Instant::now() < deadline) {
        let top = |&x: &usize| best.offsets[by_start[x]] + search.buffers[x].size;
        let highest =
            parts.iter().map(|part| (part.iter().map(top).max().unwrap_or(0), part)).max();
        let Some((size, part)) = highest else { return };
        best.size = size;
        if size <= least {
            return;
        }
        // The tightest capacity prunes most, but may be out of reach.
        let share = if round % 4 < 3 { 0.0 } else { search.random.f64().sqrt() };
        let capacity = least + ((size - 1 - least) as f64 * share) as usize;
        match search.attempt(part, capacity, EFFORTS[round % EFFORTS.len()]) {
            Outcome::Packed => {
                part.iter().for_each(|&x| best.offsets[by_start[x]] = search.buffers[x].low);
            }
            Outcome::Impossible => least = capacity + 1,
            Outcome::OutOfSteps => {}
        }
    }
    *best = lifetimes.packing(std::mem::take(&mut best.offsets), best.lower_bound);
}
