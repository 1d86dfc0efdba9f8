//! What a dump says of the written graph: the names of weights and nodes, and what does not run.

use std::collections::BTreeMap;

use ar_core::Graph;
use ar_core::graph::{Child, Fate, Segments, folder_name};
use ar_core::program::Region;
use ar_formats::notes::{Given, NOTES_SUFFIX, Notes, NotesFile, Removed};
use ar_runtime::Plan;

use super::ports::RunningPorts;

fn given(graph: &Graph, value: usize) -> Option<Given> {
    let (written, storage) = (graph.written(), graph.values()[value].storage);
    let is_folded = storage < written.values().len() && written.home(storage).is_none();
    let (kind, name) = match graph.home(value)? {
        Region::Input(index) => ("input", &graph.inputs()[index].name),
        Region::Weight(index) if is_folded => ("constant", &graph.constants()[index].name),
        Region::Weight(index) => ("weight", &graph.constants()[index].name),
        Region::Variable(index) => ("variable", &graph.variables()[index].name),
        _ => return None,
    };
    (!name.is_empty()).then(|| Given { kind: kind.to_owned(), name: name.clone() })
}

fn source_name(graph: &Graph, scope: usize) -> Option<String> {
    graph.scopes()[scope].source_name.as_deref().map(str::to_owned)
}

struct Notary<'a> {
    plan: &'a Plan,
    ports: &'a [RunningPorts],
    written_segments: &'a Segments,
}

impl Notary<'_> {
    /// Why a written child has no folder, if it has none.
    fn removed(&self, child: Child) -> Option<(String, Removed)> {
        let (graph, written) = (self.plan.graph(), self.plan.graph().written());
        let (position, why, source) = match child {
            Child::Scope(scope) if self.ports[scope].runs => return None,
            Child::Scope(scope) => {
                (graph.scopes()[scope].position, "empty", source_name(graph, scope))
            }
            Child::Node(node) if !self.written_segments.launches(written, node) => return None,
            Child::Node(node) => {
                let why = match graph.origins()?.fates[node] {
                    Fate::Runs
                        if self.plan.segments().launches(graph, graph.running_node(node)?) =>
                    {
                        return None;
                    }
                    Fate::Runs | Fate::Folded => "folded",
                    Fate::FusedInto(_) => "fused",
                    Fate::SharedWith(_) => "shared",
                    Fate::Unneeded => "unneeded",
                };
                (written.nodes()[node].position?, why, None)
            }
        };
        let folder = format!("{position}_{}", folder_name(&written.kind_of(child)));
        Some((folder, Removed { why: why.to_owned(), source }))
    }

    fn notes_of(&self, child: Child) -> Notes {
        let (graph, written) = (self.plan.graph(), self.plan.graph().written());
        match child {
            Child::Node(node) => {
                let inputs = graph.nodes()[node].inputs.iter().enumerate();
                let kind = |&member: &usize| written.kind_of(Child::Node(member));
                Notes {
                    inputs: inputs
                        .filter_map(|(port, &value)| Some((port, given(graph, value)?)))
                        .collect(),
                    fused: graph.members(node).iter().map(kind).collect(),
                    ..Notes::default()
                }
            }
            Child::Scope(scope) => {
                let RunningPorts { present: [inputs, _], gaps, .. } = &self.ports[scope];
                let inputs = inputs.iter().filter(|_| scope == 0);
                Notes {
                    source: source_name(graph, scope),
                    inputs: inputs
                        .filter_map(|(port, x)| Some((*port, given(graph, x.value)?)))
                        .collect(),
                    removed: written.scopes()[scope]
                        .children
                        .iter()
                        .filter_map(|&x| self.removed(x))
                        .collect(),
                    absent_inputs: gaps[0].clone(),
                    absent_outputs: gaps[1].clone(),
                    ..Notes::default()
                }
            }
        }
    }
}

/// Its path in the step's folder, and its contents. `dumped` ends with the graph itself.
pub(super) fn notes_file(
    plan: &Plan,
    ports: &[RunningPorts],
    dumped: &[(Child, String)],
) -> (String, Vec<u8>) {
    let written_segments = &Segments::of(plan.graph().written());
    let notary = Notary { plan, ports, written_segments };
    let all = dumped.iter().map(|(child, folder)| (folder.clone(), notary.notes_of(*child)));
    let nodes: BTreeMap<_, _> = all.filter(|(_, notes)| *notes != Notes::default()).collect();
    let root = dumped.last().map_or("", |(_, folder)| folder);
    (format!("{root}{NOTES_SUFFIX}"), NotesFile::new(nodes).to_bytes())
}
