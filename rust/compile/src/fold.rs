//! Computes the nodes whose inputs are all constants, once and on the host.

use std::sync::Arc;

use ar_core::graph::Fate;
use ar_core::{Format, HostBuffer, TensorDesc};
use ar_kernels::finite::{Kinds, kinds_of_bytes};

use crate::draft::Draft;

/// A result may have this many elements, or as many as its inputs.
const SMALL: usize = 1 << 16;

fn kinds(desc: &TensorDesc, data: &[u8]) -> Kinds {
    let (bytes, dtype) = (&data[..desc.bytes()], desc.dtype());
    dtype
        .infinity_bits()
        .map_or_else(Kinds::default, |x| kinds_of_bytes(bytes, dtype.size(), x, false))
}

/// `None` also if it fails, so that the run reports that under the operator's name.
fn results(draft: &Draft, index: usize) -> Option<(String, Vec<TensorDesc>, Vec<HostBuffer>)> {
    let node = draft.node(index);
    node.inputs.first().map_or(Some(()), |&first| draft.constant(first).map(drop))?;
    (node.op.is_pure() && !node.op.is_view() && !node.has_stand_ins()).then_some(())?;
    let inputs =
        node.inputs.iter().map(|&value| draft.constant(value)).collect::<Option<Vec<_>>>()?;
    let describe = |&value| {
        let signature = Some(draft.signature(value)).filter(|x| x.format == Format::ND)?;
        TensorDesc::new(signature.dtype, &signature.known_shape()?).ok()
    };
    let outputs = node.outputs.iter().map(describe).collect::<Option<Vec<_>>>()?;
    let (descs, contents): (Vec<_>, Vec<_>) = inputs.iter().map(|x| (x.desc, &**x.data)).unzip();
    let elements = |descs: &[TensorDesc]| {
        descs.iter().map(TensorDesc::elements).fold(0, usize::saturating_add)
    };
    (elements(&outputs) <= elements(&descs).max(SMALL) && !draft.makes_output(index))
        .then_some(())?;
    let results = (draft.settings.evaluate)(&node.op, &descs, &contents, &outputs).ok()?;
    // The overflow watch has to see where a bad value arises. A mask's infinities are literals.
    let found = outputs
        .iter()
        .zip(&results)
        .fold(Kinds::default(), |all, (desc, data)| all | kinds(desc, data));
    let is_mask =
        || inputs.iter().any(|x| x.name.is_empty() && kinds(&x.desc, x.data).negative_infinity);
    (!found.nan && !found.positive_infinity && (!found.negative_infinity || is_mask()))
        .then_some(())?;
    // So that dumps and alarms can still say which weight it is.
    let mut names: Vec<_> = inputs.iter().map(|x| x.name).filter(|name| !name.is_empty()).collect();
    names.dedup();
    Some((names[..names.len().min(2)].join(", "), outputs, results))
}

pub(crate) fn fold(draft: &mut Draft, index: usize) -> bool {
    results(draft, index)
        .is_some_and(|(name, descs, data)| replace(draft, index, &name, descs, data))
}

/// Puts constants in the place of a node's outputs.
pub(crate) fn replace(
    draft: &mut Draft,
    index: usize,
    name: &str,
    descs: Vec<TensorDesc>,
    results: Vec<HostBuffer>,
) -> bool {
    if !draft.may_change(Some(index), "folded into a constant") {
        return false;
    }
    let outputs = draft.node(index).outputs.clone();
    for ((value, desc), data) in outputs.into_iter().zip(descs).zip(results) {
        draft.graph.set_constant(Some(value), name.to_owned(), desc, Arc::new(data));
    }
    let inputs = draft.node(index).inputs.clone();
    draft.remove(index, Fate::Folded);
    inputs.into_iter().for_each(|value| draft.release_if_unread(value));
    true
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn constant_work_is_done_once() {
        let mut g = Sketch::new();
        let (x, w) = (g.input(&["2"]), g.constant(&[2], &[4.0, 16.0]));
        let factor = g.unary("rsqrt", w);
        let y = g.binary("multiply", x, factor);
        let graph = g.compile(y, usize::MAX).graph;
        assert_eq!(graph.nodes().len(), 1);
        let [folded] = graph.constants() else { panic!("the weight was kept") };
        assert_eq!(bytemuck::cast_slice::<u8, f32>(&folded.data), [0.5, 0.25]);
    }

    #[test]
    fn a_large_or_failing_result_is_left_to_the_run() {
        let mut g = Sketch::new();
        let (x, w, far) = (g.input(&[]), g.constant(&[1], &[1.0]), g.integers(&[], &[9]));
        let large = g.op(r#""BroadcastTo", "shape": [100000]"#, &[w]);
        let failing = g.op(r#""Gather", "axis": 0"#, &[w, far]);
        let sum = g.binary("add", x, large);
        let y = g.binary("add", sum, failing);
        assert_eq!(g.compiled(y), ["BroadcastTo", "GatherV2", "Add", "Add"]);
    }
}
