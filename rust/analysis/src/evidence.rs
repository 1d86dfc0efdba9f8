//! What the search for causes needs to know of each node and tensor, as compact lists.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};

use ar_core::device::Side;
use ar_formats::dump::{Entry, Node, Step};
use ar_formats::stored::{Element, Stored};
use serde::{Serialize, Serializer};

use crate::compare::Comparison;
use crate::judgement::{Judgement, Verdict};
use crate::pairing::{NodePair, either};
use crate::rewritten::are_fused_differently;
use crate::summary::elements;
use crate::tolerance::epsilon;
use crate::verdict::judge;

/// JSON has no infinity. Anything from this size on stands for it.
const HUGE: f64 = 1e300;

/// Equal for tensors that are probably one: those with the same size and first values or figures.
fn look(stored: &Stored) -> u64 {
    let mut hasher = DefaultHasher::new();
    let figures = stored.figures.map(|figures| figures.map(f64::to_bits));
    (stored.element, elements(&stored.dims), &stored.sample, figures, stored.measured)
        .hash(&mut hasher);
    hasher.finish() >> 12
}

fn stored(entry: Option<&Entry>) -> Option<&Stored> {
    entry?.stored.as_ref().ok()
}

/// The fields of `Row` in `_compare/evidence.py`.
pub struct RowEvidence<'a> {
    entries: [Option<&'a Entry>; 2],
    nodes: [Option<&'a Node>; 2],
    judgement: Cow<'a, Judgement>,
}

impl Serialize for RowEvidence<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let (Self { entries, nodes, judgement }, slot) = (self, either(self.entries).slot);
        let given = |side: usize| {
            let slot = Some(entries[side]?.slot).filter(|slot| !slot.is_output)?;
            nodes[side]?.notes.as_ref()?.inputs.get(&slot.index).map(|x| (&x.kind, &x.name))
        };
        let eps = |entry| match stored(entry)?.element {
            Element::Known(dtype) => Some(epsilon(dtype)),
            Element::Opaque(_) => None,
        };
        let is_unlike = judgement.verdict == Verdict::Differs;
        let drift = judgement.drift.map_or([if is_unlike { HUGE } else { 0.0 }; 4], |x| {
            [x.distance, x.relative, x.peak, x.gain]
                .map(|x| if x.is_nan() { HUGE } else { x.clamp(-HUGE, HUGE) })
        });
        let state = match judgement.verdict {
            _ if judgement.is_immaterial => "immaterial",
            _ if judgement.has_other_checksum => "checksum",
            Verdict::Match | Verdict::Differs if judgement.statistics.is_some() => "statistics",
            Verdict::Match | Verdict::Differs => "data",
            Verdict::Unpaired => "unpaired",
            Verdict::Fused => "fused",
            Verdict::Unchecked => "unchecked",
        };
        let is_broken = judgement.drift.is_some_and(|x| x.is_broken);
        let is_rounded = judgement.drift.map_or(!is_unlike, |x| x.is_rounded);
        let is_late = !slot.is_output && slot.side == Side::After;
        let is_mixed = eps(entries[0]) != eps(entries[1]);
        let eps = entries.map(eps).into_iter().flatten().fold(0.0, f64::max);
        let size = stored(entries[1].or(entries[0])).map_or(0, |x| elements(&x.dims));
        let (looks, given) = (entries.map(|entry| stored(entry).map(look)), [0, 1].map(given));
        let [distance, relative, peak, gain] = drift;
        let index = slot.index;
        (
            state, is_unlike, index, is_late, size, eps, is_mixed, distance, relative, peak, gain,
            is_broken, is_rounded, looks, given,
        )
            .serialize(to)
    }
}

/// The fields of `Node` in `_compare/evidence.py`.
pub struct NodeEvidence<'a>(&'a NodePair<'a>);

impl Serialize for NodeEvidence<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let NodePair { nodes, parent, kind, inputs, outputs, order, steps, .. } = self.0;
        let (own, step) = (either(*nodes), either(*steps));
        let params = nodes.map(|node| node?.params.as_ref()?.as_ref().ok());
        let params = Some(params).filter(|[a, b]| a.is_some() && b.is_some() && a != b);
        let source =
            nodes.iter().rev().flatten().find_map(|node| node.notes.as_ref()?.source.as_ref());
        let [inputs, outputs] = [inputs, outputs].map(|rows| (rows.start, rows.end));
        let place = (step.number, step.process.device, order.1);
        let (sides, is_remade) = (nodes.map(|node| node.is_some()), are_fused_differently(*nodes));
        let has_failed = nodes.map(|node| node.is_some_and(|x| x.fault.is_some())) == [false, true];
        (
            &own.path,
            &own.type_name,
            kind.name(),
            parent,
            sides,
            inputs,
            outputs,
            place,
            params,
            is_remade,
            source,
            has_failed,
            std::ptr::from_ref(step) as usize,
            step.is_torch,
            own.notes.as_ref().and_then(|notes| notes.line.as_ref()),
        )
            .serialize(to)
    }
}

impl Comparison<'_> {
    pub fn node_evidence(&self) -> Vec<NodeEvidence<'_>> {
        self.pairing.nodes.iter().map(NodeEvidence).collect()
    }

    pub fn row_evidence(&self, row: usize) -> RowEvidence<'_> {
        let (node, entries) = self.pairing.tensors[row];
        let judgement = Cow::Borrowed(&self.judgements[row]);
        RowEvidence { entries, nodes: self.pairing.nodes[node].nodes, judgement }
    }

    /// Compares the golden tensor of one row with the target's of another.
    pub fn evidence_across(&self, rows: [usize; 2]) -> Option<RowEvidence<'_>> {
        let entries = [0, 1].map(|side| self.pairing.tensors[rows[side]].1[side]);
        let nodes =
            [0, 1].map(|side| self.pairing.nodes[self.pairing.tensors[rows[side]].0].nodes[side]);
        let (golden, mut target) = (stored(entries[0])?, stored(entries[1])?.clone());
        // A fused operator takes a weight without its axes of 1.
        let lengths =
            |x: &Stored| Vec::from_iter(x.dims.iter().copied().filter(|&length| length != 1));
        if golden.format == target.format && lengths(golden) == lengths(&target) {
            (target.dims, target.logical) = (golden.dims, golden.logical);
        }
        let judgement = judge([golden, &target], self.overrides, &Default::default()).ok()?;
        Some(RowEvidence { entries, nodes, judgement: Cow::Owned(judgement) })
    }

    pub fn stored(&self, row: usize, side: usize) -> Option<&Stored> {
        stored(self.pairing.tensors[row].1[side])
    }

    /// One side of a pair of nodes, with its step.
    pub fn node(&self, index: usize, side: usize) -> Option<(&Node, &Step)> {
        let pair = &self.pairing.nodes[index];
        pair.nodes[side].zip(pair.steps[side])
    }
}
