//! Where each node runs, and when.
//!
//! A parameter such as a new shape may come from a tensor. If that tensor follows from shapes and
//! constants, the host works it out at setup. If it follows from data, it has to be fetched from the
//! device, which ends a *segment*. Each node goes into the earliest segment that it can, so that
//! work which does not need a fetched value never waits for it.

use super::{Graph, ValueId};
use crate::Op;
use crate::program::Region;

#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub segment: usize,
    /// Whether a parameter needs its result, which the host then computes.
    pub on_host: bool,
    /// False if nothing but parameters needs its result.
    pub on_device: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub nodes: Vec<usize>,
    /// What is copied to the host after it, each with the first node that needs it.
    pub fetches: Vec<(ValueId, usize)>,
}

#[derive(Clone, Debug)]
pub struct Segments {
    pub segments: Vec<Segment>,
    pub placements: Vec<Placement>,
    /// For each value, the segment that makes it.
    pub made_in: Vec<usize>,
    /// For each value that owns its bytes, the last segment that they have to last until.
    pub kept_until: Vec<usize>,
}

impl Segments {
    pub fn of(graph: &Graph) -> Self {
        let (count, storage) = (graph.values.len(), |value: ValueId| graph.values[value].storage);
        let mut is_known: Vec<_> =
            (0..count).map(|v| matches!(graph.home(v), Some(Region::Weight(_)))).collect();
        let mut placements = vec![Placement::default(); graph.nodes.len()];
        let mut segments = vec![Segment::default()];
        let (mut made_in, mut kept_until, mut is_fetched) =
            (vec![0; count], vec![0; count], vec![false; count]);
        // For each variable, the segment of its latest use. Uses stay in program order.
        let mut used_in = vec![0; count];
        for (index, node) in graph.nodes.iter().enumerate() {
            let ready =
                node.inputs.iter().map(|&value| made_in[value].max(used_in[storage(value)]));
            let late = node
                .late
                .iter()
                .map(|late| made_in[late.value] + usize::from(!is_known[late.value]));
            let segment = ready.chain(late).max().unwrap_or(0);
            segments.resize(segments.len().max(segment + 1), Segment::default());
            for value in node.late.iter().map(|late| late.value).filter(|&value| !is_known[value]) {
                if !std::mem::replace(&mut is_fetched[value], true) {
                    segments[made_in[value]].fetches.push((value, index));
                    kept_until[storage(value)] = kept_until[storage(value)].max(made_in[value] + 1);
                }
            }
            for &value in
                node.inputs.iter().filter(|&&v| matches!(graph.home(v), Some(Region::Variable(_))))
            {
                used_in[storage(value)] = segment;
            }
            let known = matches!(node.op, Op::ShapeOf(_))
                // A user's operator runs only on the device that it was asked to.
                || !matches!(node.op, Op::Custom(_))
                    && node.reads().all(|value| is_known[value]);
            for &value in &node.outputs {
                (made_in[value], is_known[value]) = (segment, known);
            }
            placements[index].segment = segment;
            segments[segment].nodes.push(index);
        }

        let (mut host_needs, mut device_needs) = (vec![false; count], vec![false; count]);
        for (node, placement) in graph.nodes.iter().zip(&mut placements).rev() {
            let is_output = |value| matches!(graph.home(value), Some(Region::Output(_)));
            placement.on_host =
                node.outputs.iter().any(|&value| host_needs[value] && is_known[value]);
            placement.on_device =
                !placement.on_host || node.outputs.iter().any(|&v| device_needs[v] || is_output(v));
            node.late.iter().for_each(|late| host_needs[late.value] = true);
            for &value in &node.inputs {
                host_needs[value] |= placement.on_host && !matches!(node.op, Op::ShapeOf(_));
                device_needs[value] |= placement.on_device;
                if placement.on_device {
                    kept_until[storage(value)] = kept_until[storage(value)].max(placement.segment);
                }
            }
        }
        Self { segments, placements, made_in, kept_until }
    }

    /// For each constant, whether a task reads it.
    pub fn constants_on_device(&self, graph: &Graph) -> Vec<bool> {
        let mut is_read = vec![false; graph.constants.len()];
        let nodes = graph.nodes.iter().enumerate().filter(|&(at, _)| self.launches(graph, at));
        for &value in nodes.flat_map(|(_, node)| &node.inputs) {
            if let Some(Region::Weight(index)) = graph.home(value) {
                is_read[index] = true;
            }
        }
        is_read
    }

    /// Whether the node has tasks.
    pub fn launches(&self, graph: &Graph, node: usize) -> bool {
        self.placements[node].on_device && !graph.nodes[node].op.is_view()
    }
}
