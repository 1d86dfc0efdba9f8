//! Lines up two sequences of which either may have items that the other lacks.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// How far an alignment may stray beyond what the difference in length forces.
const SLACK: usize = 32;
/// Past this many candidate pairs, items go by kind and order alone.
const MAX_CELLS: usize = 1 << 26;

/// For each of `target`, the item of `golden` that has the same key and as many before it.
pub(crate) fn by_occurrence<K: Hash + Eq>(
    golden: &[Option<K>],
    target: &[Option<K>],
) -> Vec<Option<usize>> {
    let mut waiting: HashMap<_, VecDeque<_>> = HashMap::new();
    for (index, key) in golden.iter().enumerate() {
        waiting.entry(key).or_default().extend(key.as_ref().map(|_| index));
    }
    target.iter().map(|key| waiting.get_mut(key)?.pop_front()).collect()
}

/// For each of `target`, its partner in `golden`. Partners are of one kind and in the same order.
/// Their total `worth`, which is positive, is the largest possible.
pub(crate) fn in_order<K: Hash + Eq>(
    golden: &[K],
    target: &[K],
    worth: impl Fn(usize, usize) -> f32,
) -> Vec<Option<usize>> {
    let (n, m) = (golden.len(), target.len());
    // In row i, only these columns are tried.
    let (behind, ahead) = (n.saturating_sub(m) + SLACK, m.saturating_sub(n) + SLACK);
    let columns = |i: usize| i.saturating_sub(behind)..m.min(i + ahead + 1);
    let width = m.min(behind + ahead + 1);
    if n.saturating_mul(width) > MAX_CELLS {
        let [golden, target] =
            [golden, target].map(|keys| keys.iter().map(Some).collect::<Vec<_>>());
        return by_occurrence(&golden, &target);
    }
    const PAIR: u8 = 0;
    const SKIP_GOLDEN: u8 = 1;
    const SKIP_TARGET: u8 = 2;
    // Filled from the ends, so that among equals the earliest items pair.
    let (mut moves, mut best) = (vec![PAIR; n * width], vec![0f64; m + 1]);
    for i in (0..n).rev() {
        let range = columns(i);
        let (mut diagonal, mut right) = (best[range.end], best[range.end]);
        for j in range.clone().rev() {
            let paired =
                if golden[i] == target[j] { diagonal + f64::from(worth(i, j)) } else { -1.0 };
            let options = [(paired, PAIR), (best[j], SKIP_GOLDEN), (right, SKIP_TARGET)];
            let (score, step) = options
                .into_iter()
                .reduce(|a, b| if b.0 > a.0 { b } else { a })
                .unwrap_or_default();
            (diagonal, best[j], right) = (best[j], score, score);
            moves[i * width + j - range.start] = step;
        }
    }
    let (mut partners, mut i, mut j) = (vec![None; m], 0, 0);
    while i < n && j < m {
        let step = match columns(i) {
            range if j < range.start => SKIP_TARGET,
            range if j >= range.end => SKIP_GOLDEN,
            range => moves[i * width + j - range.start],
        };
        if step == PAIR {
            partners[j] = Some(i);
        }
        (i, j) = (i + usize::from(step != SKIP_TARGET), j + usize::from(step != SKIP_GOLDEN));
    }
    partners
}

/// Both sequences as one, in the target's order. A golden item with no partner comes after the
/// golden one before it.
pub(crate) fn merged(
    golden_len: usize,
    partners: &[Option<usize>],
) -> Vec<(Option<usize>, Option<usize>)> {
    let mut is_paired = vec![false; golden_len];
    partners.iter().flatten().for_each(|&golden| is_paired[golden] = true);
    let alone_from =
        |first: usize| (first..golden_len).take_while(|&g| !is_paired[g]).map(|g| (Some(g), None));
    let mut all: Vec<_> = alone_from(0).collect();
    for (target, &golden) in partners.iter().enumerate() {
        all.push((golden, Some(target)));
        all.extend(golden.into_iter().flat_map(|golden| alone_from(golden + 1)));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plain quadratic recurrence.
    fn longest_common(a: &[u8], b: &[u8]) -> usize {
        let mut table = vec![vec![0; b.len() + 1]; a.len() + 1];
        for (i, j) in (0..a.len()).flat_map(|i| (0..b.len()).map(move |j| (i, j))) {
            table[i + 1][j + 1] =
                (table[i][j] + usize::from(a[i] == b[j])).max(table[i][j + 1]).max(table[i + 1][j]);
        }
        table[a.len()][b.len()]
    }

    #[test]
    fn it_pairs_as_many_as_a_longest_common_subsequence() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..300 {
            let golden: Vec<_> = (0..random.usize(..200)).map(|_| random.u8(..4)).collect();
            let mut target = golden.clone();
            for _ in 0..random.usize(..10) {
                let (at, len) = (random.usize(..=target.len()), random.usize(..3));
                target.splice(at..target.len().min(at + len), (0..random.usize(..3)).map(|_| 9));
            }
            target.truncate(if random.bool() { random.usize(..=target.len()) } else { usize::MAX });
            for (a, b) in [(&golden, &target), (&target, &golden)] {
                let partners = in_order(a, b, |_, _| 1.0);
                let pairs: Vec<_> =
                    partners.iter().zip(0..).filter_map(|(&i, j)| Some((i?, j))).collect();
                assert!(
                    pairs.is_sorted_by(|x, y| x.0 < y.0)
                        && pairs.iter().all(|&(i, j): &(_, usize)| a[i] == b[j])
                );
                assert_eq!(pairs.len(), longest_common(a, b));
                assert_eq!(merged(a.len(), &partners).len(), a.len() + b.len() - pairs.len());
            }
        }
    }
}
