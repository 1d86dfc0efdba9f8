//! Choosing, sorting and combining experts: the pages' rules on Atlas A2, and the maths.

use ar_acl_sys::Operator::{self, *};

use super::Kind::*;
use super::Operands;
use super::compute::indices_below;
use super::rules::{Checked, NARROW_FLOATS, has_kind, is, require};
use super::view::Live;
use crate::refusal::Outcome;

pub const OPERATORS: [Operator; 4] =
    [MoeGatingTopK, MoeGatingTopKSoftmaxV2, MoeInitRoutingV3, MoeTokenUnpermute];

pub fn check(operator: Operator, operands: &Operands) -> Checked {
    let Operands { tensors, ints, lists, .. } = operands;
    let (x, outs) = (&tensors[0], &tensors[operands.outputs()]);
    let plain = |holds: bool| require(holds, || "this form is refused, or is not simulated".into());
    let &[rows, width] = &x.dims[..] else { return plain(false) };
    let chosen = |k: i64| {
        let dims = [rows, k as usize];
        is(outs.first(), &[x.kind], &dims).and(is(outs.get(1), &[I32], &dims))
    };
    has_kind(x, NARROW_FLOATS)?;
    match (operator, &ints[..]) {
        (MoeGatingTopKSoftmaxV2, &[k @ 1..=1024, 0 | 1, 0]) => {
            plain(tensors.len() == 3 && k as usize <= width).and(chosen(k))
        }
        (MoeGatingTopK, &[k @ 1..=2048, kept @ 1..=2048, groups @ 1..=2048, 0 | 1, 0, 1, 0]) => {
            let size = width as i64 / groups;
            plain(kept == groups || groups * ((size + 31) / 32 * 32) <= 2048)?;
            plain(
                width <= 2048
                    && size * groups == width as i64
                    && size > 2
                    && kept <= groups
                    && k <= kept * size,
            )?;
            is(operands.named(&["biasOptional"], tensors), &[x.kind], &[width])?;
            chosen(k).and(is(outs.get(2), &[F32], &x.dims))
        }
        (MoeInitRoutingV3, &[active, _, experts @ 1..=10240, 0, 1, 1, -1, 0]) => {
            let count = active as usize;
            plain(tensors.len() == 6 && lists[0] == [0, experts] && count.is_multiple_of(rows))?;
            is(tensors.get(1), &[I32], &[rows, count / rows]).and(is(
                outs.first(),
                &[x.kind],
                &[count, width],
            ))?;
            is(outs.get(1), &[I32], &[count]).and(is(outs.get(2), &[I64], &[experts as usize]))?;
            is(outs.get(3), &[F32], &[count])
        }
        (MoeTokenUnpermute, [0]) if tensors.len() == 4 && lists[0].is_empty() => {
            let &[tokens, k @ ..=512] = &tensors[2].dims[..] else { return plain(false) };
            plain(tokens * k == rows).and(is(tensors.get(1), &[I32], &[rows]))?;
            has_kind(&tensors[2], &[x.kind, F32]).and(is(outs.first(), &[x.kind], &[tokens, width]))
        }
        _ => plain(false),
    }
}

/// The places of the `count` largest, best first.
fn best(scores: &[f64], count: i64) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order[..count as usize].to_vec()
}

/// One token's experts and their weights.
fn choose(
    operator: Operator,
    logits: &[f64],
    bias: &[f64],
    operands: &Operands,
) -> Vec<(f64, f64)> {
    let Operands { ints, doubles, .. } = operands;
    let sum_of =
        |scores: &[f64], places: &[usize]| places.iter().map(|&at| scores[at]).sum::<f64>();
    let (scores, chosen, factor);
    if operator == MoeGatingTopK {
        scores = Vec::from_iter(logits.iter().map(|x| 1.0 / (1.0 + (-x).exp())));
        let mut ranks = Vec::from_iter(scores.iter().zip(bias).map(|(x, bias)| x + bias));
        let size = ranks.len() / ints[2] as usize;
        let by_group = ranks.chunks(size).map(|group| sum_of(group, &best(group, 1 + ints[3])));
        let kept = best(&Vec::from_iter(by_group), ints[1]);
        let dropped = ranks.chunks_mut(size).enumerate().filter(|(at, _)| !kept.contains(at));
        dropped.for_each(|(_, group)| group.fill(f64::NEG_INFINITY));
        chosen = best(&ranks, ints[0]);
        factor = doubles[0] / (sum_of(&scores, &chosen) + doubles[1]);
    } else {
        let largest = logits.iter().copied().fold(f64::MIN, f64::max);
        scores = Vec::from_iter(logits.iter().map(|x| (x - largest).exp()));
        chosen = best(&scores, ints[0]);
        factor = 1.0 / if ints[1] == 1 { sum_of(&scores, &chosen) } else { scores.iter().sum() };
    }
    chosen.into_iter().map(|at| (at as f64, scores[at] * factor)).collect()
}

pub fn compute(operator: Operator, tensors: &[Live], operands: &Operands) -> Outcome {
    let (x, outs, width) = (&tensors[0], &tensors[operands.outputs()], tensors[0].dims[1]);
    let xs = x.floats();
    match operator {
        MoeInitRoutingV3 => {
            let (experts, k) = (indices_below(&tensors[1], outs[2].len())?, tensors[1].dims[1]);
            let mut order = Vec::from_iter(0..experts.len());
            order.sort_by_key(|&choice| experts[choice]);
            let (mut places, mut counts) = (vec![0.0; order.len()], vec![0.0; outs[2].len()]);
            for (row, &choice) in order.iter().enumerate() {
                places[choice] = row as f64;
                counts[experts[choice]] += 1.0;
            }
            outs[0].write_floats(
                order.iter().flat_map(|choice| &xs[choice / k * width..][..width]).copied(),
            );
            outs[1].write_floats(places);
            outs[2].write_floats(counts);
        }
        MoeTokenUnpermute => {
            let (places, weights, k) =
                (indices_below(&tensors[1], x.dims[0])?, tensors[2].floats(), tensors[2].dims[1]);
            let sum = |at: usize| {
                (at / width * k..)
                    .take(k)
                    .map(|choice| weights[choice] * xs[places[choice] * width + at % width])
                    .sum()
            };
            outs[0].write_floats((0..outs[0].len()).map(sum));
        }
        _ => {
            let bias =
                operands.named(&["biasOptional"], tensors).map_or(vec![0.0; width], Live::floats);
            let (experts, weights): (Vec<_>, Vec<_>) = xs
                .chunks(width)
                .flat_map(|logits| choose(operator, logits, &bias, operands))
                .unzip();
            outs[0].write_floats(weights);
            outs[1].write_floats(experts);
        }
    }
    Ok(())
}
