//! What to copy at each node, and which files it becomes. Worked out once per plan.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ar_core::device::Side;
use ar_core::graph::{Child, ValueId, folder_name};
use ar_core::op::DumpForm;
use ar_core::program::Region;
use ar_core::sync::lock;
use ar_core::{HostBuffer, Signature, TensorDesc};
use ar_formats::tree::{Entry, PARAMS_FILE, Place, Topology};

use super::operator_file::Operator;
use super::ports::{Port, ScopePorts, scope_ports};
use super::selection::{Offer, Selection};
use crate::Plan;

/// One copy of a tensor. A scope's file is a hard link to that of the operator inside it.
pub(super) struct Capture {
    pub buffer: usize,
    pub desc: TensorDesc,
    /// The constant that this is, which identifies it across runs and runners.
    pub weight: Option<Weak<HostBuffer>>,
    /// Each file with its place in the index, which lists them in program order.
    pub entries: Vec<(usize, Entry)>,
}

#[derive(Default)]
pub(super) struct NodeFiles {
    pub before: Vec<Arc<Capture>>,
    pub after: Vec<Arc<Capture>>,
    /// The path and contents of `op_param.json`.
    pub params: Option<Arc<(String, String)>>,
    /// The GE file that it adds to, before and after.
    pub operator: [Option<Arc<Operator>>; 2],
}

pub(crate) struct Schedule {
    pub(super) nodes: Vec<NodeFiles>,
    /// `Block_0`
    pub(super) name: String,
    pub(super) topology: String,
    /// How many files a whole run has.
    pub(super) entry_count: usize,
    pub(super) selection: Arc<Selection>,
    pub(super) offer: Offer,
}

struct Builder<'a> {
    plan: &'a Plan,
    scopes: &'a [ScopePorts],
    selection: &'a Selection,
    offer: Offer,
    /// The name that the topology gives each piece of storage.
    tensor_names: HashMap<ValueId, String>,
    nodes: Vec<NodeFiles>,
    /// The position in its node's list of each capture: by node, side (after?), buffer and type.
    captures: HashMap<(usize, bool, usize, TensorDesc), usize>,
    entry_count: usize,
}

impl Schedule {
    /// The plan keeps the last one.
    pub(super) fn of(plan: &Plan, selection: &Arc<Selection>) -> Arc<Self> {
        let mut kept = lock(&plan.dump_schedule);
        kept.take_if(|schedule| schedule.selection != *selection);
        kept.get_or_insert_with(|| Arc::new(Self::new(plan, selection))).clone()
    }

    /// The tensor data that a full dump writes: that of each run, and the weights, which go once.
    pub(crate) fn full_bytes(plan: &Plan) -> (usize, usize) {
        let (mut each_run, mut weights) = (0, HashMap::new());
        let schedule = Self::new(plan, &Arc::default());
        for capture in schedule.nodes.iter().flat_map(|node| node.before.iter().chain(&node.after))
        {
            match &capture.weight {
                Some(weight) => {
                    weights.insert((weight.as_ptr(), capture.desc), capture.desc.bytes());
                }
                None => each_run += capture.desc.bytes(),
            }
        }
        (each_run, weights.values().sum())
    }

    fn new(plan: &Plan, selection: &Arc<Selection>) -> Self {
        let graph = plan.graph();
        let mut builder = Builder {
            plan,
            scopes: &scope_ports(graph, plan.segments()),
            selection,
            offer: Offer::default(),
            tensor_names: HashMap::new(),
            nodes: graph.nodes().iter().map(|_| NodeFiles::default()).collect(),
            captures: HashMap::new(),
            entry_count: 0,
        };
        let topology = builder.visit(Child::Scope(0));
        Self {
            nodes: builder.nodes,
            entry_count: builder.entry_count,
            selection: selection.clone(),
            offer: builder.offer,
            name: folder_name(&topology.op_name),
            topology: serde_json::to_string(&topology).expect("strings and lists serialise"),
        }
    }
}

impl Builder<'_> {
    fn visit(&mut self, child: Child) -> Topology {
        let (graph, id) = (self.plan.graph(), self.plan.runner_id);
        let kinds = graph.lineage(child, id).into_iter().map(|(_, kind)| folder_name(&kind));
        let place = Place {
            folder: graph.path_of(child, id),
            names: kinds.collect::<Vec<_>>().join("/"),
            id: graph.id_of(child, id),
        };
        let mut topology = Topology {
            op_name: graph.name_of(child, id),
            op_type: graph.kind_of(child),
            param: "".into(),
            in_tensors: Vec::new(),
            out_tensors: Vec::new(),
            internal_tensors: None,
            nodes: None,
        };
        let place = self.selection.takes(&place, &mut self.offer).then_some(&place);
        if let (Child::Node(index), Some(_), true) = (child, place, self.selection.as_ge) {
            self.add_operator(index, &topology.op_name);
        }
        let place = place.filter(|_| !self.selection.as_ge);
        match child {
            Child::Node(index) => self.visit_node(index, place, &mut topology),
            Child::Scope(index) => self.visit_scope(index, place, &mut topology),
        }
        topology
    }

    fn add_operator(&mut self, index: usize, name: &str) {
        let (plan, graph) = (self.plan, self.plan.graph());
        let (node, finisher) = (&graph.nodes()[index], graph.finisher(index));
        let [inputs, outputs] =
            [(Side::Before, &node.inputs[..]), (Side::After, &graph.nodes()[finisher].outputs[..])]
                .map(|(side, values)| if self.selection.takes_side(side) { values } else { &[] });
        let tensor = |&value: &ValueId| (graph.values()[value].storage, *plan.desc(value));
        let operator = Arc::new(Operator {
            node: index,
            stream: node.stream,
            type_name: node.op.type_name(),
            name: name.to_owned(),
            tensors: inputs.iter().chain(outputs).map(tensor).collect(),
            input_count: inputs.len(),
        });
        self.entry_count += operator.tensors.len();
        self.nodes[finisher].operator[1] = (!outputs.is_empty()).then(|| operator.clone());
        self.nodes[index].operator[0] = Some(operator);
    }

    fn visit_node(&mut self, index: usize, place: Option<&Place>, topology: &mut Topology) {
        let node = &self.plan.graph().nodes()[index];
        let inputs: Vec<_> =
            node.inputs.iter().map(|&v| Signature::from(self.plan.desc(v))).collect();
        let graph = self.plan.graph();
        // A later segment's node still has to be counted, but its shapes are not known.
        let form = match self.plan.segments().placements[index].segment <= self.plan.segment() {
            true => self.plan.shapes.op(graph, index).dump_form(&inputs),
            false => DumpForm::own(""),
        };
        let ports = |node: usize, values: &[ValueId]| -> Vec<_> {
            values.iter().map(|&value| Port { value, node }).collect()
        };
        let finisher = graph.finisher(index);
        topology.in_tensors =
            self.add_files(place, Side::Before, &ports(index, &node.inputs), &form.inputs);
        topology.out_tensors = self.add_files(
            place,
            Side::After,
            &ports(finisher, &graph.nodes()[finisher].outputs),
            &form.outputs,
        );
        if let Some(params) = form.params {
            let file = |at: &Place| (format!("{}/{PARAMS_FILE}", at.folder), format!("{params}\n"));
            self.nodes[index].params = place.map(file).map(Arc::new);
            topology.param = params;
        }
    }

    fn visit_scope(&mut self, index: usize, place: Option<&Place>, topology: &mut Topology) {
        let (graph, ports) = (self.plan.graph(), &self.scopes[index]);
        let mut name_all = |role: &str, values: &mut dyn Iterator<Item = ValueId>| -> Vec<String> {
            let name = |(number, value): (usize, ValueId)| {
                let entry = self.tensor_names.entry(graph.values()[value].storage);
                entry.or_insert_with(|| format!("{}_{role}_{number}", topology.op_name)).clone()
            };
            values.enumerate().map(name).collect()
        };
        // A tensor keeps the name that the outermost scope gave it.
        name_all("input", &mut ports.inputs.iter().map(|port| port.value));
        name_all("output", &mut ports.outputs.iter().map(|port| port.value));
        topology.internal_tensors =
            Some(name_all("internal", &mut ports.internals.iter().copied()));
        topology.in_tensors = self.add_files(place, Side::Before, &ports.inputs, &[]);
        let segments = self.plan.segments();
        let is_dumped = |child: &&Child| !matches!(child, Child::Node(node) if !segments.launches(graph, *node));
        topology.nodes = Some(
            graph.scopes()[index]
                .children
                .iter()
                .filter(is_dumped)
                .map(|&c| self.visit(c))
                .collect(),
        );
        topology.out_tensors = self.add_files(place, Side::After, &ports.outputs, &[]);
    }

    /// Schedules one side's files if they have a `place`, and returns the tensors' names.
    fn add_files(
        &mut self,
        place: Option<&Place>,
        side: Side,
        ports: &[Port],
        names: &[&str],
    ) -> Vec<String> {
        let graph = self.plan.graph();
        let add = |(index, &Port { value, node }): (usize, &Port)| {
            let (buffer, desc) = (graph.values()[value].storage, *self.plan.desc(value));
            let name = self.tensor_names[&buffer].clone();
            let Some(place) = place.filter(|_| self.selection.takes_side(side)) else {
                return name;
            };
            let files = &mut self.nodes[node];
            let list = if side == Side::Before { &mut files.before } else { &mut files.after };
            let key = (node, side == Side::After, buffer, desc);
            let position = *self.captures.entry(key).or_insert_with(|| {
                let weight = match graph.home(value) {
                    Some(Region::Weight(index)) => {
                        Some(Arc::downgrade(&graph.constants()[index].data))
                    }
                    _ => None,
                };
                list.push(Arc::new(Capture { buffer, desc, weight, entries: Vec::new() }));
                list.len() - 1
            });
            let entry = Entry::new(place, side, index, names.get(index).copied(), &desc);
            let capture = Arc::get_mut(&mut list[position]).expect("not shared until it is built");
            capture.entries.push((self.entry_count, entry));
            self.entry_count += 1;
            name
        };
        ports.iter().enumerate().map(add).collect()
    }
}
