//! Symbolic shapes. Arithmetic on shapes becomes formulas, and every length gets a number, a
//! formula or a symbol, so that later passes can prove that two are equal.

use ar_core::graph::{Computed, Late, Node};
use ar_core::op::{AxisSlice, DimSpec, Outputs};
use ar_core::{DType, Dim, Dims, Expr, HostBuffer, Op, Signature, TensorDesc};
use serde_json::Value as Json;

use crate::draft::Draft;
use crate::fold;
use crate::numbers::{Elements, Numbers};

#[derive(Default)]
pub(crate) struct Shapes {
    numbers: Numbers,
    opaque_count: usize,
    /// Until a type has been refined, inferring again would give what the builder found.
    has_refined: bool,
}

fn as_length(number: Option<&Expr>) -> Dim {
    number.filter(|x| x.is_at_least(0)).cloned().into()
}

/// The numbers that a node's parameters take from tensors, by their places.
struct Given(Vec<(String, Elements)>);

impl Given {
    fn at(&self, place: &str) -> Option<&Elements> {
        self.0.iter().find(|(own, _)| own == place).map(|(_, elements)| elements)
    }

    fn shape(&self, stand_ins: &[DimSpec]) -> Vec<DimSpec> {
        let spec = |(axis, stand_in): (usize, &DimSpec)| {
            let whole = self.at("/shape").and_then(|all| all.get(axis));
            match whole.or_else(|| self.at(&format!("/shape/{axis}"))?.first()) {
                Some(x) if x.as_ref().and_then(Expr::as_number) == Some(-1) => DimSpec::Length(-1),
                Some(x) => DimSpec::Symbolic(as_length(x.as_ref())),
                None => stand_in.clone(),
            }
        };
        stand_ins.iter().enumerate().map(spec).collect()
    }

    fn sliced(&self, axis: usize, slice: AxisSlice, dim: Dim) -> Option<Dim> {
        let AxisSlice::Range(start, stop, step) = slice else { return Some(Dim::Known(1)) };
        let bound = |at: usize, own: Option<i64>| match self.at(&format!("/slices/{axis}/{at}")) {
            Some(elements) => elements.first()?.clone().map(Some),
            None => Some(own.map(Expr::number)),
        };
        let step = bound(2, Some(step))??.as_number()?;
        Some(AxisSlice::count(dim, bound(0, start)?.as_ref(), bound(1, stop)?.as_ref(), step))
    }

    /// The type of a node's output, for the operators whose parameters are lengths.
    fn output(&self, draft: &Draft, node: &Node) -> Option<Outputs> {
        let (mut op, inputs) = (node.op.clone(), draft.signatures(&node.inputs));
        let dims: Dims = match &mut op {
            Op::Arange(_) => {
                [as_length(self.at("/count")?.first()?.as_ref())].into_iter().collect()
            }
            Op::Slice(op) => {
                let axes = op.slices.iter().zip(inputs[0].dims).enumerate();
                axes.map(|(axis, (&x, dim))| self.sliced(axis, x, dim).unwrap_or_default())
                    .collect()
            }
            Op::Resize(op) => {
                let size =
                    |axis| Some(as_length(self.at(&format!("/sizes/{axis}"))?.first()?.as_ref()));
                let own = draft.signature(node.outputs[0]).dims;
                (0..op.sizes.len()).map(|axis| size(axis).unwrap_or(own[axis])).collect()
            }
            Op::Reshape(ar_core::op::Reshape { shape, .. })
            | Op::BroadcastTo(ar_core::op::BroadcastTo { shape, .. }) => {
                *shape = self.shape(shape);
                return draft.graph.infer(&op, &inputs, None).ok();
            }
            _ => return None,
        };
        Some([draft.signature(node.outputs[0]).with_dims(dims)].into_iter().collect())
    }
}

impl Shapes {
    /// True if the node has become a constant.
    pub fn refine(&mut self, draft: &mut Draft, index: usize) -> bool {
        let from_formulas = self.fill_parameters(draft, index);
        let node = draft.node(index);
        let inferred = match node.op {
            _ if node.has_stand_ins() => from_formulas,
            // Inference would run the user's code.
            Op::Custom(_) | Op::Collect(_) => None,
            _ if self.has_refined => {
                draft.graph.infer(&node.op, &draft.signatures(&node.inputs), None).ok()
            }
            _ => None,
        };
        if inferred.is_some()
            || node.outputs.iter().any(|&x| draft.signature(x).dims.contains(&Dim::Unknown))
        {
            for (port, value) in node.outputs.clone().into_iter().enumerate() {
                let refined = self
                    .merged(*draft.signature(value), inferred.as_ref().and_then(|x| x.get(port)));
                draft.graph.set_signature(value, refined);
            }
            self.has_refined = true;
        }
        self.fold_if_known(draft, index).unwrap_or(false)
    }

    fn merged(&mut self, mut old: Signature, new: Option<&Signature>) -> Signature {
        for (axis, dim) in old.dims.iter_mut().enumerate() {
            *dim = match (*dim, new.and_then(|new| new.dims.get(axis).copied()).unwrap_or_default())
            {
                (Dim::Unknown, Dim::Unknown) => {
                    self.opaque_count += 1;
                    Dim::Opaque(self.opaque_count)
                }
                (Dim::Known(_), _) | (_, Dim::Unknown) => *dim,
                (_, new) => new,
            };
        }
        old
    }

    /// Puts numbers and formulas in the place of tensors. Returns what that tells of the outputs.
    fn fill_parameters(&mut self, draft: &mut Draft, index: usize) -> Option<Outputs> {
        let node = Some(draft.node(index)).filter(|node| !node.late.is_empty())?;
        let elements =
            |late: &Late| Some((late.place.clone(), self.numbers.of(draft, late.value)?));
        let given = Given(node.late.iter().map(elements).collect::<Option<_>>()?);
        let output = given.output(draft, node);
        let (mut fixed, mut computed, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for (late, (place, elements)) in node.late.iter().zip(given.0) {
            let rank = draft.signature(late.value).rank();
            let known = elements.into_iter().map(|x| x.filter(Expr::is_computable));
            let Some(numbers) = known.collect::<Option<Vec<_>>>().filter(|_| rank < 2) else {
                rest.push(late.clone());
                continue;
            };
            match numbers.iter().map(Expr::as_number).collect::<Option<Vec<_>>>() {
                Some(plain) if rank == 1 => fixed.push((place, Json::from(plain))),
                Some(plain) => fixed.push((place, plain[0].into())),
                None => computed.push(Computed { place, numbers, is_list: rank == 1 }),
            }
        }
        let is_better = rest.len() < node.late.len();
        if let Some(op) = node.op.with_late(fixed).ok().filter(|_| is_better)
            && draft.may_change(Some(index), "its parameters follow from the inputs' shapes")
        {
            draft.edit(index, |node| {
                (node.op, node.late, node.computed) = (op, rest, computed.into())
            });
            self.has_refined = true;
        }
        output
    }

    fn fold_if_known(&mut self, draft: &mut Draft, index: usize) -> Option<bool> {
        let elements = self.numbers.follow(draft, index)?.iter();
        let numbers = elements.map(|x| x.as_ref()?.as_number()).collect::<Option<Vec<_>>>()?;
        let node = draft.node(index);
        let Signature { dtype, .. } = *draft.signature(node.outputs[0]);
        // Folding keeps the name of a weight, and a view of a constant needs no copy.
        let is_plain = node.inputs.iter().all(|&value| draft.constant(value).is_some());
        (!is_plain && !draft.makes_output(index) && dtype != DType::I32).then_some(())?;
        let desc = TensorDesc::new(dtype, &draft.signature(node.outputs[0]).known_shape()?).ok()?;
        let bytes: Vec<_> =
            numbers.iter().flat_map(|x| x.to_le_bytes().into_iter().take(dtype.size())).collect();
        Some(fold::replace(draft, index, "", vec![desc], vec![HostBuffer::copy_of(&bytes).ok()?]))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn a_shape_that_is_computed_from_shapes_becomes_a_formula() {
        let mut g = Sketch::new();
        let x = g.input(&["b", "s", "32"]);
        let (shape, picks) = (g.op(r#""ShapeOf""#, &[x]), g.integers(&[2], &[0, 1]));
        let leading = g.op(r#""Gather", "axis": 0"#, &[shape, picks]);
        let rows = g.op(r#""Reduce", "function": "prod", "keepdims": true"#, &[leading]);
        let rest = g.integers(&[2], &[4, -1]);
        let new = g.op(r#""Concat", "axis": 0"#, &[rows, rest]);
        let heads = g.reshape_to(x, new, 3);
        let y = g.unary("exp", heads);
        let graph = g.compile(y, usize::MAX).graph;
        assert_eq!(types(&graph), ["Exp"]);
        assert_eq!(graph.values()[y].signature.show(graph.dim_names()), "float32[b*s, 4, 8]");
    }

    #[test]
    fn a_static_length_of_a_dynamic_shape_is_a_constant() {
        let mut g = Sketch::new();
        let x = g.input(&["n", "16"]);
        let (shape, last) = (g.op(r#""ShapeOf""#, &[x]), g.integers(&[], &[-1]));
        let width = g.op(r#""Gather", "axis": 0"#, &[shape, last]);
        let width = g.op(r#""Cast", "dtype": "float32""#, &[width]);
        let y = g.binary("divide", x, width);
        assert_eq!(g.compiled(y), ["RealDiv"]);
    }
}
