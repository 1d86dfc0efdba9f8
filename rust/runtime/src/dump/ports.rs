//! The inputs and outputs of scopes, which ATB's graphs declare and ours imply.

use std::collections::{BTreeMap, HashSet};

use ar_core::Graph;
use ar_core::graph::{Segments, ValueId};
use ar_core::program::Region;

/// A scope's tensor, and the node at which it can be read: its first reader or its last writer.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub value: ValueId,
    pub node: usize,
}

#[derive(Clone, Default)]
pub(super) struct ScopePorts {
    /// What it reads and did not make, in order of first use. The graph's own inputs come first.
    pub inputs: Vec<Port>,
    /// What it makes for use outside, and the variables that it updates.
    pub outputs: Vec<Port>,
    /// What its children make for each other.
    pub internals: Vec<ValueId>,
}

pub(super) fn scope_ports(graph: &Graph, segments: &Segments) -> Vec<ScopePorts> {
    let storage = |value: ValueId| graph.values()[value].storage;
    let operators =
        || graph.nodes().iter().enumerate().filter(|&(index, _)| segments.launches(graph, index));
    let around = |node: usize| graph.enclosing(graph.nodes()[node].scope);
    let mut scopes = vec![ScopePorts::default(); graph.scopes().len()];
    let mut outputs = vec![BTreeMap::new(); scopes.len()];
    let mut maker = vec![None; graph.values().len()];
    let mut listed = HashSet::new();

    let first = operators().next().map_or(0, |(index, _)| index);
    for input in graph.inputs() {
        listed.insert((0, input.value));
        scopes[0].inputs.push(Port { value: input.value, node: first });
    }
    for (index, node) in operators() {
        for value in node.inputs.iter().map(|&value| storage(value)) {
            let made_in = |scope| maker[value].is_some_and(|made| around(made).any(|s| s == scope));
            for scope in around(index).filter(|&scope| !made_in(scope)) {
                if listed.insert((scope, value)) {
                    scopes[scope].inputs.push(Port { value, node: index });
                }
            }
            if let Some(made) = maker[value] {
                for scope in around(made).filter(|&scope| around(index).all(|s| s != scope)) {
                    outputs[scope].insert(value, made);
                }
            }
        }
        for value in node.outputs.iter().map(|&value| storage(value)) {
            let home = graph.home(value);
            let is_variable = matches!(home, Some(Region::Variable(_)));
            for scope in
                around(index).filter(|&scope| is_variable || (home.is_some() && scope != 0))
            {
                outputs[scope].insert(value, index);
            }
            if !is_variable {
                maker[value] = Some(index);
            }
        }
    }

    for output in graph.outputs() {
        let node = maker[storage(output.value)].expect("a node makes every output");
        scopes[0].outputs.push(Port { value: output.value, node });
    }
    for (value, made) in maker.iter().enumerate().filter(|&(value, _)| graph.home(value).is_none())
    {
        let owner = made.and_then(|made| around(made).find(|&s| !outputs[s].contains_key(&value)));
        if let Some(scope) = owner {
            scopes[scope].internals.push(value);
        }
    }
    for (scope, outputs) in scopes.iter_mut().zip(outputs) {
        scope.outputs.extend(outputs.into_iter().map(|(value, node)| Port { value, node }));
    }
    scopes
}
