//! The careful packer: first fit in order of priority, where buffers that end up too high gain
//! priority for the next round.

use std::time::Instant;

use super::{Lifetimes, Packing};

/// Conflicts per buffer, plus a floor for small problems, above which we do not list them.
const CONFLICTS_PER_BUFFER: usize = 32;
const CONFLICTS_FLOOR: usize = 4 << 20;
/// The default effort: at most this many rounds, and this many conflicts visited in all.
const ROUNDS: usize = 200;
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

pub(super) fn improve(
    lifetimes: &Lifetimes,
    by_start: &[usize],
    best: &mut Packing,
    deadline: Option<Instant>,
) {
    let Some(conflicts) = conflicts(lifetimes, by_start) else { return };
    let visits_per_round = conflicts.iter().map(|others| others.len() + 1).sum::<usize>();
    let default_rounds = (VISITS / visits_per_round).clamp(1, ROUNDS);

    // Ranks, not sizes, so that a small buffer can overtake one a million times its size.
    let mut order = by_start.to_vec();
    order.sort_by_key(|&buffer| std::cmp::Reverse(lifetimes.lives[buffer].size));
    let mut rank = vec![0.0; order.len()];
    let mut random = fastrand::Rng::with_seed(0);
    for round in 1.. {
        let packing = lifetimes.packing(first_fit(lifetimes, &conflicts, &order), best.lower_bound);
        if packing.size < best.size {
            best.clone_from(&packing);
        }
        let has_time = || deadline.is_some_and(|deadline| Instant::now() < deadline);
        if best.size == best.lower_bound || (round >= default_rounds && !has_time()) {
            return;
        }
        let goal = best.size - (best.size - best.lower_bound).div_ceil(4);
        for (place, &buffer) in order.iter().enumerate() {
            let too_high = packing.offsets[buffer] + lifetimes.lives[buffer].size > goal;
            rank[buffer] = place as f64 * if too_high { random.f64() } else { 1.0 };
        }
        order.sort_by(|&a, &b| rank[a].total_cmp(&rank[b]));
    }
}
