//! The careful packer: greedy placers, each with a local search over the order of its buffers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use fastrand::Rng;

use super::{Lifetimes, Packing};

/// Conflicts per buffer, plus a floor for small problems, above which we do not list them.
const CONFLICTS_PER_BUFFER: usize = 32;
const CONFLICTS_FLOOR: usize = 4 << 20;
/// The default effort: at most this many rounds, and this many conflicts visited in all.
const ROUNDS: usize = 300;
const VISITS: usize = 2 << 20;

const UNPLACED: usize = usize::MAX;

/// For each buffer, the buffers that it may not overlap. `None` if there are too many.
fn conflicts(lifetimes: &Lifetimes, by_start: &[usize]) -> Option<Vec<Vec<usize>>> {
    let mut lanes = vec![Vec::new(); lifetimes.lanes];
    for &buffer in by_start {
        lanes[lifetimes.lives[buffer].lane].push(buffer);
    }
    let mut unseen: Vec<&[usize]> = lanes.iter().map(Vec::as_slice).collect();
    let mut allowance = CONFLICTS_FLOOR + CONFLICTS_PER_BUFFER * by_start.len();
    let mut conflicts = vec![Vec::new(); by_start.len()];
    for &buffer in by_start {
        unseen[lifetimes.lives[buffer].lane].split_off_first();
        for (later, &end) in unseen.iter().zip(lifetimes.ends_of(buffer)) {
            for &other in later.iter().take_while(|&&other| lifetimes.lives[other].start < end) {
                allowance = allowance.checked_sub(1)?;
                conflicts[buffer].push(other);
                conflicts[other].push(buffer);
            }
        }
    }
    Some(conflicts)
}

fn first_fit(lifetimes: &Lifetimes, conflicts: &[Vec<usize>], order: &[usize]) -> Vec<usize> {
    let mut offsets = vec![UNPLACED; order.len()];
    let mut taken = Vec::new();
    for &buffer in order {
        let placed = conflicts[buffer].iter().filter(|&&other| offsets[other] != UNPLACED);
        taken.clear();
        taken.extend(placed.map(|&other| (offsets[other], lifetimes.lives[other].size)));
        taken.sort_unstable_by_key(|&(start, _)| start);
        let mut offset = 0;
        for &(start, size) in &taken {
            if offset + lifetimes.lives[buffer].size <= start {
                break;
            }
            offset = offset.max(start + size);
        }
        offsets[buffer] = offset;
    }
    offsets
}

/// Always places the buffer that can sit lowest on those placed so far; `order` breaks ties.
fn lowest_first(lifetimes: &Lifetimes, conflicts: &[Vec<usize>], order: &[usize]) -> Vec<usize> {
    let mut floors = vec![0; order.len()];
    let mut placed = vec![false; order.len()];
    let mut queue: BinaryHeap<_> = (0..order.len()).map(|rank| Reverse((0, rank))).collect();
    while let Some(Reverse((floor, rank))) = queue.pop() {
        let buffer = order[rank];
        if floor < floors[buffer] {
            queue.push(Reverse((floors[buffer], rank)));
            continue;
        }
        placed[buffer] = true;
        let top = floor + lifetimes.lives[buffer].size;
        for &other in conflicts[buffer].iter().filter(|&&other| !placed[other]) {
            floors[other] = floors[other].max(top);
        }
    }
    floors
}

type Placer = fn(&Lifetimes, &[Vec<usize>], &[usize]) -> Vec<usize>;

/// One line of search: a placer, and the best order found for it.
struct Attempt {
    place: Placer,
    order: Vec<usize>,
    packing: Option<Packing>,
}

impl Attempt {
    /// Moves a few of the highest buffers, or of those alive with them, up the order.
    fn varied_order(
        &self,
        lifetimes: &Lifetimes,
        conflicts: &[Vec<usize>],
        random: &mut Rng,
    ) -> Vec<usize> {
        let mut order = self.order.clone();
        let Some(packing) = &self.packing else { return order };
        let is_highest = |&b: &usize| packing.offsets[b] + lifetimes.lives[b].size == packing.size;
        let highest: Vec<_> = order.iter().copied().filter(is_highest).collect();
        for _ in 0..random.usize(1..=3) {
            let top = highest[random.usize(..highest.len())];
            let moved = conflicts[top].get(random.usize(..=conflicts[top].len())).unwrap_or(&top);
            let from = order.iter().position(|buffer| buffer == moved).unwrap_or(0);
            order[random.usize(..=from)..=from].rotate_right(1);
        }
        order
    }
}

pub(super) fn improve(
    lifetimes: &Lifetimes,
    by_start: &[usize],
    best: &mut Packing,
    deadline: Option<Instant>,
) {
    let Some(conflicts) = conflicts(lifetimes, by_start) else { return };
    let attempt = |place: Placer, priority: &dyn Fn(usize) -> usize| {
        let mut order = by_start.to_vec();
        order.sort_by_key(|&buffer| Reverse(priority(buffer)));
        Attempt { place, order, packing: None }
    };
    let size = |buffer: usize| lifetimes.lives[buffer].size;
    let length = |buffer: usize| lifetimes.earliest_end(buffer) - lifetimes.lives[buffer].start;
    let area = |buffer: usize| size(buffer).saturating_mul(length(buffer));
    let mut attempts =
        [attempt(first_fit, &size), attempt(lowest_first, &length), attempt(lowest_first, &area)];

    let visits_per_round = conflicts.iter().map(|others| others.len() + 1).sum::<usize>();
    let default_rounds = (VISITS / visits_per_round).clamp(attempts.len(), ROUNDS);
    let has_time = || deadline.is_some_and(|deadline| Instant::now() < deadline);
    let mut random = Rng::with_seed(0);
    for round in (0..).take_while(|&round| round < default_rounds || has_time()) {
        let attempt = &mut attempts[round % attempts.len()];
        let order = attempt.varied_order(lifetimes, &conflicts, &mut random);
        let packing =
            lifetimes.packing((attempt.place)(lifetimes, &conflicts, &order), best.lower_bound);
        if packing.size < best.size {
            best.clone_from(&packing);
        }
        if best.size == best.lower_bound {
            return;
        }
        // Equal sizes are accepted too, so that the search can cross a plateau.
        if attempt.packing.as_ref().is_none_or(|kept| packing.size <= kept.size) {
            (attempt.order, attempt.packing) = (order, Some(packing));
        }
    }
}
