//! From the shapes of a graph's inputs to the shape of every value.

use smallvec::SmallVec;

use super::{Graph, Node, ValueId};
use crate::op::{Inference, Outputs};
use crate::{Dim, Error, Format, Result, Shape, Signature, TensorDesc, ensure};

impl Graph {
    /// The length of each named dimension, given every input and then every variable.
    ///
    /// Dtypes, formats and all other lengths must be as declared, so these lengths are all that
    /// one plan of this graph can differ in from another.
    pub fn bind_dims<'a>(
        &self,
        given: impl IntoIterator<Item = &'a TensorDesc>,
    ) -> Result<SmallVec<[usize; 4]>> {
        let inputs = self.inputs.iter().map(|port| ("input", &port.name, port.value));
        let variables = self.variables.iter().map(|held| ("variable", &held.name, held.value));
        let mut bound: SmallVec<[_; 4]> = smallvec::smallvec![None; self.dim_names.len()];
        for ((kind, name, value), desc) in inputs.chain(variables).zip(given) {
            self.check_declared(value, desc).map_err(|e| e.within(format!("{kind} {name:?}")))?;
            for (dim, &length) in self.values[value].signature.dims.iter().zip(desc.shape()) {
                let Dim::Named(index) = *dim else { continue };
                let (first_length, first_name) = *bound[index].get_or_insert((length, name));
                ensure!(
                    first_length == length,
                    "{kind} {name:?}: dimension {:?} is {length} here, but {first_length} in \
                     {first_name:?}",
                    self.dim_names[index]
                );
            }
        }
        let lengths = bound.into_iter().map(|bound| bound.map(|(length, _)| length));
        lengths.collect::<Option<_>>().ok_or_else(|| Error::new("an input is missing"))
    }

    /// Checks a tensor against the declaration of an input or variable.
    pub fn check_declared(&self, value: ValueId, desc: &TensorDesc) -> Result<()> {
        let declared = &self.values[value].signature;
        let fits = |(dim, &length): (&Dim, &usize)| dim.unify(Dim::Known(length)).is_some();
        ensure!(
            desc.dtype() == declared.dtype
                && desc.format() == Format::ND
                && desc.shape().len() == declared.rank()
                && declared.dims.iter().zip(desc.shape()).all(fits),
            "given {desc}, expected {} in ND",
            declared.show(&self.dim_names)
        );
        Ok(())
    }

    /// The descriptor of every value, for these lengths of the named dimensions.
    pub fn describe_values(&self, dim_lengths: &[usize], id: u64) -> Result<Vec<TensorDesc>> {
        let describe = |signature: &Signature| {
            let length = |dim: &Dim| match *dim {
                Dim::Known(length) => length,
                Dim::Named(index) => dim_lengths[index],
                Dim::Unknown => unreachable!("known inputs give known outputs"),
            };
            TensorDesc::new(signature.dtype, &signature.dims.iter().map(length).collect::<Shape>())
        };
        // Values are numbered as they were made, so declared ones lie between the nodes' outputs.
        let mut descs = Vec::with_capacity(self.values.len());
        let mut inputs = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            for declared in &self.values[descs.len()..node.outputs[0]] {
                descs.push(describe(&declared.signature)?);
            }
            inputs.clear();
            inputs.extend(node.inputs.iter().map(|&value| Signature::from(&descs[value])));
            let blame = |error: Error| error.within(self.label(index, id));
            for output in &self.infer(node, &inputs, Some(dim_lengths)).map_err(blame)? {
                descs.push(describe(output).map_err(blame)?);
            }
        }
        for declared in &self.values[descs.len()..] {
            descs.push(describe(&declared.signature)?);
        }
        Ok(descs)
    }

    pub(super) fn infer(
        &self,
        node: &Node,
        inputs: &[Signature],
        dim_lengths: Option<&[usize]>,
    ) -> Result<Outputs> {
        let dim_names = &self.dim_names;
        node.op.infer(&Inference { inputs, dim_names, dim_lengths }).map_err(|error| {
            let given: Vec<_> = inputs.iter().map(|input| input.show(dim_names)).collect();
            error.within(format_args!("given {}", given.join(", ")))
        })
    }
}
