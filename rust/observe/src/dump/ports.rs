//! The inputs and outputs of scopes, which ATB's graphs declare and ours imply.

use std::collections::{BTreeMap, HashSet};

use ar_core::Graph;
use ar_core::graph::{Segments, ValueId};
use ar_core::program::Region;

/// A scope's tensor, and the node at which it can be read: its first reader or its last writer.
#[derive(Clone, Copy)]
pub(super) struct NodeTensor {
    pub value: ValueId,
    pub node: usize,
}

#[derive(Clone, Default)]
pub(super) struct ScopePorts {
    /// What it reads and did not make, in order of first use. The graph's own inputs come first.
    pub inputs: Vec<NodeTensor>,
    /// What it makes for use outside, and the variables that it updates.
    pub outputs: Vec<NodeTensor>,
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
        scopes[0].inputs.push(NodeTensor { value: input.value, node: first });
    }
    for (index, node) in operators() {
        for value in node.inputs.iter().map(|&value| storage(value)) {
            let made_in = |scope| maker[value].is_some_and(|made| around(made).any(|s| s == scope));
            for scope in around(index).filter(|&scope| !made_in(scope)) {
                if listed.insert((scope, value)) {
                    scopes[scope].inputs.push(NodeTensor { value, node: index });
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
        scopes[0].outputs.push(NodeTensor { value: output.value, node });
    }
    for (value, made) in maker.iter().enumerate().filter(|&(value, _)| graph.home(value).is_none())
    {
        let owner = made.and_then(|made| around(made).find(|&s| !outputs[s].contains_key(&value)));
        if let Some(scope) = owner {
            scopes[scope].internals.push(value);
        }
    }
    for (scope, outputs) in scopes.iter_mut().zip(outputs) {
        scope.outputs.extend(outputs.into_iter().map(|(value, node)| NodeTensor { value, node }));
    }
    scopes
}

/// A written scope's ports in the graph that runs. Each keeps its written index.
#[derive(Default)]
pub(super) struct RunningPorts {
    /// Whether any operator in it has tasks.
    pub runs: bool,
    /// The inputs and the outputs.
    pub present: [Vec<(usize, NodeTensor)>; 2],
    /// The indices of those that the optimiser has done away with.
    pub gaps: [Vec<usize>; 2],
}

/// `own` are the ports that the graph's own nodes imply.
pub(super) fn running_ports(
    graph: &Graph,
    segments: &Segments,
    own: &[ScopePorts],
) -> Vec<RunningPorts> {
    let written = graph.origins().map(|x| scope_ports(&x.written, &Segments::of(&x.written)));
    let mut all = Vec::from_iter(own.iter().map(|_| RunningPorts::default()));
    let operators = || (0..graph.nodes().len()).filter(|&node| segments.launches(graph, node));
    let around = |node: usize| graph.enclosing(graph.nodes()[node].scope);
    operators().flat_map(around).for_each(|scope| all[scope].runs = true);
    let first = operators().next();
    let locate = |side: usize, is_graph_input: bool, NodeTensor { value, node }| {
        let value = graph.origins().map_or(value, |origins| origins.successors[value]);
        let node = if is_graph_input { first } else { graph.running_node(node) }?;
        let (own, storage) =
            (&graph.nodes()[node], |value: &ValueId| graph.values()[*value].storage);
        let operands = if side == 0 { &own.inputs[..] } else { &own.outputs };
        let has_it = operands.iter().any(|x| storage(x) == storage(&value))
            && segments.launches(graph, node);
        (is_graph_input || has_it).then_some(NodeTensor { value, node })
    };
    for (scope, (ports, running)) in
        written.as_deref().unwrap_or(own).iter().zip(&mut all).enumerate()
    {
        for (side, ports) in [&ports.inputs, &ports.outputs].into_iter().enumerate() {
            for (index, &port) in ports.iter().enumerate() {
                let is_graph_input = (scope, side) == (0, 0) && index < graph.inputs().len();
                match locate(side, is_graph_input, port) {
                    Some(port) => running.present[side].push((index, port)),
                    None => running.gaps[side].push(index),
                }
            }
        }
    }
    all
}
