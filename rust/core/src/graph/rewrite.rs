//! The graph that runs, and how it came from the graph that was written.
//!
//! Both have the same scopes and number their values alike. A node that runs keeps the scope and
//! position of a written one, so no id moves.

use std::collections::HashMap;
use std::sync::Arc;

use super::*;

/// What became of a written node. Nodes here are written ones too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Runs,
    /// That later node does its work.
    FusedInto(usize),
    /// That earlier node computes the same.
    SharedWith(usize),
    /// Its result is a constant.
    Folded,
    /// Nothing needs its result, or that equals its input.
    Unneeded,
}

pub struct Origins {
    pub written: Arc<Graph>,
    /// For each written node.
    pub fates: Vec<Fate>,
    /// For each written node that is the last of a fusion, all that have an id, in program order.
    pub members: HashMap<usize, Vec<usize>>,
    /// For each value, the one that stands for it now.
    pub successors: Vec<ValueId>,
    /// For each node that runs, the written one whose place it has.
    pub places: Vec<usize>,
}

impl Graph {
    pub fn origins(&self) -> Option<&Origins> {
        self.origins.as_deref()
    }

    pub fn written(&self) -> &Self {
        self.origins().map_or(self, |origins| &origins.written)
    }

    pub fn written_node(&self, node: usize) -> usize {
        self.origins().map_or(node, |origins| origins.places[node])
    }

    /// The written nodes that a fused node stands for. Empty for any other.
    pub fn members(&self, node: usize) -> &[usize] {
        let members = self.origins().and_then(|origins| origins.members.get(&origins.places[node]));
        members.map_or(&[], |members| members)
    }

    /// The node that gives a written node's result, or does its work.
    pub fn running_node(&self, mut written: usize) -> Option<usize> {
        let Some(origins) = self.origins() else { return Some(written) };
        while let Fate::FusedInto(other) | Fate::SharedWith(other) = origins.fates[written] {
            written = other;
        }
        origins.places.binary_search(&written).ok()
    }

    /// A copy with no nodes, for [`Graph::set_nodes`].
    pub fn without_nodes(&self) -> Self {
        Self {
            dim_names: self.dim_names.clone(),
            values: self.values.clone(),
            nodes: Vec::new(),
            scopes: self.scopes.clone(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            constants: self.constants.clone(),
            variables: self.variables.clone(),
            open_scope: 0,
            taken_names: HashSet::new(),
            output_names: HashSet::new(),
            origins: None,
        }
    }

    pub fn set_signature(&mut self, value: ValueId, signature: Signature) {
        self.values_mut()[value].signature = signature;
    }

    /// Makes `value` a constant, or else a new value.
    pub fn set_constant(
        &mut self,
        value: Option<ValueId>,
        name: String,
        desc: TensorDesc,
        data: Arc<HostBuffer>,
    ) -> ValueId {
        let (signature, home) = ((&desc).into(), Some(Region::Weight(self.constants.len())));
        let value = value.unwrap_or_else(|| self.push_value(signature, home));
        self.values_mut()[value] = Value { signature, storage: value, home, is_late_view: false };
        self.constants.push(Stored { name, value, desc, data, on_host: false });
        value
    }

    /// Lets go of the contents of a value that nothing reads, if it is a constant.
    pub fn drop_constant(&mut self, value: ValueId) {
        if let (Some(Region::Weight(index)), Ok(nothing)) =
            (self.home(value), HostBuffer::zeroed(0))
        {
            self.constants[index].data = Arc::new(nothing);
        }
    }

    /// `nodes` go with `origins.places`. The constants that none of them reads are dropped.
    pub fn set_nodes(&mut self, nodes: Vec<Node>, origins: Origins) {
        let mut is_read = vec![false; self.values.len()];
        nodes.iter().flat_map(Node::reads).for_each(|value| is_read[value] = true);
        let values = Arc::make_mut(&mut self.values);
        self.constants.iter().for_each(|constant| values[constant.value].home = None);
        self.constants.retain(|constant| is_read[constant.value]);
        for (index, constant) in self.constants.iter().enumerate() {
            values[constant.value].home = Some(Region::Weight(index));
        }
        let mut running = vec![None; origins.fates.len()];
        origins.places.iter().enumerate().for_each(|(node, &place)| running[place] = Some(node));
        for scope in &mut self.scopes {
            scope.children.retain_mut(|child| match child {
                Child::Node(node) => running[*node].map(|index| *node = index).is_some(),
                Child::Scope(_) => true,
            });
        }
        (self.nodes, self.origins) = (nodes, Some(Arc::new(origins)));
    }
}
