//! What to copy at each task, and which files it becomes. Worked out once per plan.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ar_core::device::Side;
use ar_core::graph::{Child, ValueId, folder_name};
use ar_core::{HostBuffer, TensorDesc};
use ar_formats::dump::Slot;
use ar_formats::tree::{Case, Entry, Place, Topology};
use ar_runtime::Plan;

use super::notes::notes_file;
use super::operator_file::Operator;
use super::places::{files_of, form_of, place_in, place_of, place_of_task};
use super::ports::{NodeTensor, RunningPorts, ScopePorts, running_ports, scope_ports};
use super::selection::{Content, Offer, Selection};

/// A file's place in the index, which lists them in program order. Tasks' files differ from segment
/// to segment, so they only take places between the others.
pub(super) type Order = (usize, usize);

/// One copy of a tensor. A scope's file is a hard link to that of the operator inside it.
pub(super) struct Capture {
    pub buffer: usize,
    pub desc: TensorDesc,
    /// The constant that this is, which identifies it across runs and runners.
    pub weight: Option<Weak<HostBuffer>>,
    pub entries: Vec<(Order, Entry)>,
}

/// What is dumped just before or after a task.
#[derive(Default)]
pub(super) struct Point {
    pub captures: Vec<Arc<Capture>>,
    /// Paths and contents that the plan already has: parameters and tiling.
    pub files: Vec<Arc<(String, Vec<u8>)>>,
    /// The GE file that it adds to.
    pub operator: Option<Arc<Operator>>,
}

#[derive(Default)]
pub(super) struct Schedule {
    /// Before and after each.
    pub(super) tasks: Vec<[Point; 2]>,
    /// `Block_0`
    pub(super) name: String,
    pub(super) topology: String,
    pub(super) cases: Vec<Case>,
    /// How many files the scopes and operators of a whole run have.
    pub(super) entry_count: usize,
    /// How many this segment's tasks have.
    pub(super) task_entry_count: usize,
    pub(super) selection: Arc<Selection>,
    pub(super) offer: Offer,
}

struct Builder<'a> {
    plan: &'a Plan,
    scopes: &'a [ScopePorts],
    /// The ports that have files: those of the written graph's scopes, as far as they still exist.
    ports: &'a [RunningPorts],
    /// For each node that runs, the written nodes that select it.
    written: Vec<Vec<usize>>,
    /// The scopes and nodes that have a folder.
    dumped: Vec<(Child, String)>,
    selection: &'a Selection,
    schedule: Schedule,
    /// The name that the topology gives each piece of storage.
    tensor_names: HashMap<ValueId, String>,
    /// The position in its point's list of each capture: by task, side, buffer and type.
    captures: HashMap<(usize, Side, usize, TensorDesc), usize>,
}

impl Schedule {
    /// The plan keeps the last one.
    pub(super) fn of(plan: &Plan, selection: &Arc<Selection>) -> Arc<Self> {
        let mut memo = plan.memo.lock();
        let kept = memo.clone().and_then(|kept| kept.downcast::<Self>().ok());
        let schedule = kept.filter(|kept| kept.selection == *selection);
        let schedule = schedule.unwrap_or_else(|| Arc::new(Self::new(plan, selection)));
        *memo = Some(schedule.clone());
        schedule
    }

    fn new(plan: &Plan, selection: &Arc<Selection>) -> Self {
        let (graph, tasks) =
            (plan.graph(), plan.program().tasks.iter().map(|_| Default::default()));
        let scopes = &scope_ports(graph, plan.segments());
        let mut written = vec![Vec::new(); graph.nodes().len()];
        for node in (0..graph.written().nodes().len()).filter(|_| graph.origins().is_some()) {
            graph.running_node(node).into_iter().for_each(|running| written[running].push(node));
        }
        let mut builder = Builder {
            plan,
            scopes,
            ports: &running_ports(graph, plan.segments(), scopes),
            written,
            dumped: Vec::new(),
            selection,
            schedule: Self {
                tasks: tasks.collect(),
                selection: selection.clone(),
                ..Self::default()
            },
            tensor_names: HashMap::new(),
            captures: HashMap::new(),
        };
        let topology = builder.visit(Child::Scope(0));
        builder.add_notes();
        Self {
            name: folder_name(&topology.op_name),
            topology: serde_json::to_string(&topology).expect("strings and lists serialise"),
            ..builder.schedule
        }
    }
}

/// The tensor data that a full dump writes: that of each run, and the weights, which go once.
pub fn full_bytes(plan: &Plan) -> (usize, usize) {
    let (mut each_run, mut weights) = (0, HashMap::new());
    let schedule = Schedule::new(plan, &Arc::default());
    for capture in schedule.tasks.iter().flatten().flat_map(|point| &point.captures) {
        match &capture.weight {
            Some(weight) => {
                weights.insert((weight.as_ptr(), capture.desc), capture.desc.bytes());
            }
            None => each_run += capture.desc.bytes(),
        }
    }
    (each_run, weights.values().sum())
}

/// Whose ports a side's files are.
#[derive(Clone, Copy)]
enum Owner {
    Node,
    Task(usize),
}

fn numbered(ports: &[NodeTensor]) -> Vec<(usize, NodeTensor)> {
    ports.iter().copied().enumerate().collect()
}

impl Builder<'_> {
    fn visit(&mut self, child: Child) -> Topology {
        let (graph, place) = (self.plan.graph(), place_of(self.plan, child));
        let mut topology = Topology {
            op_name: graph.name_of(child, self.plan.runner_id()),
            op_type: graph.kind_of(child),
            param: "".into(),
            in_tensors: Vec::new(),
            out_tensors: Vec::new(),
            internal_tensors: None,
            nodes: None,
        };
        let taken = self.takes(child, &place).then_some(&place);
        let count_before = self.schedule.entry_count + self.schedule.task_entry_count;
        if let (Child::Node(index), Some(_), true) = (child, taken, self.selection.as_ge) {
            self.add_operator(index, &topology.op_name);
        }
        let taken = taken.filter(|_| !self.selection.as_ge);
        match child {
            Child::Node(index) => {
                self.visit_node(index, taken, &mut topology);
                self.visit_tasks(index, &place);
            }
            Child::Scope(index) => self.visit_scope(index, taken, &mut topology),
        }
        if self.schedule.entry_count + self.schedule.task_entry_count > count_before {
            self.dumped.push((child, place.folder));
        }
        topology
    }

    /// A node is selected by its own place, or by that of any written node whose work it does.
    fn takes(&mut self, child: Child, place: &Place) -> bool {
        let (graph, offer) = (self.plan.graph(), &mut self.schedule.offer);
        if matches!(child, Child::Scope(scope) if !self.ports[scope].runs && graph.origins().is_some())
        {
            return false;
        }
        let mut is_taken = self.selection.takes(place, offer);
        if let (Child::Node(node), true) = (child, self.selection.has_terms()) {
            let own = graph.members(node).iter().chain(&self.written[node]);
            for &member in own.filter(|&&member| graph.written().nodes()[member].position.is_some())
            {
                let place = place_in(graph.written(), Child::Node(member), self.plan.runner_id());
                is_taken |= self.selection.takes(&place, offer);
            }
        }
        is_taken
    }

    fn add_notes(&mut self) {
        let (graph, segments) = (self.plan.graph(), self.plan.segments());
        let launching = (0..graph.nodes().len()).filter(|&node| segments.launches(graph, node));
        let first = launching.min_by_key(|&node| segments.placements[node].segment);
        let is_wanted = !self.dumped.is_empty() && !self.selection.as_ge;
        if let Some(task) =
            first.and_then(|node| self.edge(node, Side::Before)).filter(|_| is_wanted)
        {
            let file = notes_file(self.plan, self.ports, &self.dumped);
            self.point(task, Side::Before).files.push(Arc::new(file));
        }
    }

    /// The task at whose `side` a node begins or ends, if that is in this segment.
    fn edge(&self, node: usize, side: Side) -> Option<usize> {
        let mut tasks = self.plan.program().tasks_of(node);
        if side == Side::Before { tasks.next() } else { tasks.next_back() }
    }

    fn point(&mut self, task: usize, side: Side) -> &mut Point {
        &mut self.schedule.tasks[task][usize::from(side == Side::After)]
    }

    fn add_operator(&mut self, index: usize, name: &str) {
        let (plan, graph) = (self.plan, self.plan.graph());
        let (node, finisher) = (&graph.nodes()[index], graph.finisher(index));
        let inputs = if self.selection.inputs_before { &node.inputs[..] } else { &[] };
        let outputs =
            if self.selection.outputs { &graph.nodes()[finisher].outputs[..] } else { &[] };
        let tensor = |&value: &ValueId| (plan.buffer_of(value), *plan.desc(value));
        let operator = Arc::new(Operator {
            node: index,
            stream: node.stream,
            type_name: node.op.type_name(),
            name: name.to_owned(),
            tensors: inputs.iter().chain(outputs).map(tensor).collect(),
            input_count: inputs.len(),
        });
        self.schedule.entry_count += operator.tensors.len();
        if let Some(task) = self.edge(finisher, Side::After).filter(|_| !outputs.is_empty()) {
            self.point(task, Side::After).operator = Some(operator.clone());
        }
        if let Some(task) = self.edge(index, Side::Before) {
            self.point(task, Side::Before).operator = Some(operator);
        }
    }

    fn visit_node(&mut self, index: usize, place: Option<&Place>, topology: &mut Topology) {
        let (plan, graph) = (self.plan, self.plan.graph());
        let (form, finisher) = (form_of(plan, index), graph.finisher(index));
        let [inputs, outputs] = [
            (index, &graph.nodes()[index].inputs[..]),
            (finisher, &graph.nodes()[finisher].outputs),
        ]
        .map(|(node, values)| {
            Vec::from_iter(values.iter().map(|&value| NodeTensor { value, node }))
        });
        (topology.in_tensors, topology.out_tensors) = (self.names(&inputs), self.names(&outputs));
        topology.param = form.params.clone().unwrap_or_else(|| "".into());
        let Some(place) = place else { return };
        let files = [
            self.add_files(place, Owner::Node, false, &numbered(&inputs), &form.inputs),
            self.add_files(place, Owner::Node, true, &numbered(&outputs), &form.outputs),
        ];
        if let Some(task) = self.edge(index, Side::Before) {
            let files = files_of(plan, index, &form, place, self.selection.tiling);
            self.point(task, Side::Before).files.extend(files.into_iter().map(Arc::new));
        }
        if self.selection.operator_list {
            let descs = [&inputs, &outputs]
                .map(|ports| Vec::from_iter(ports.iter().map(|port| *plan.desc(port.value))));
            let params = form.params.map_or_else(String::new, |params| params.to_string());
            let mut case = Case::new(place, &params, [&descs[0], &descs[1]]);
            if self.selection.content != Content::Statistics {
                case.files = files;
            }
            self.schedule.cases.push(case);
        }
    }

    fn visit_tasks(&mut self, node: usize, operator: &Place) {
        let plan = self.plan;
        for task in plan.program().tasks_of(node).filter(|_| self.selection.tasks) {
            let place = place_of_task(plan, operator, task);
            if self.takes(Child::Node(node), &place) {
                let (inputs, outputs) = plan.task_operands(task);
                let [inputs, outputs] = [inputs, outputs].map(|values| {
                    Vec::from_iter(
                        values.iter().map(|&value| NodeTensor { value, node }).enumerate(),
                    )
                });
                self.add_files(&place, Owner::Task(task), false, &inputs, &[]);
                // What a task leaves for the next segment to collect is addresses, and no result.
                if plan.graph().finisher(node) == node {
                    self.add_files(&place, Owner::Task(task), true, &outputs, &[]);
                }
            }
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
        topology.in_tensors = name_all("input", &mut ports.inputs.iter().map(|port| port.value));
        topology.out_tensors = name_all("output", &mut ports.outputs.iter().map(|port| port.value));
        topology.internal_tensors =
            Some(name_all("internal", &mut ports.internals.iter().copied()));
        let [inputs, outputs] = &self.ports[index].present;
        if let Some(place) = place {
            self.add_files(place, Owner::Node, false, inputs, &[]);
        }
        let segments = self.plan.segments();
        let is_dumped = |child: &&Child| !matches!(child, Child::Node(node) if !segments.launches(graph, *node));
        let children = graph.scopes()[index].children.iter().filter(is_dumped);
        topology.nodes = Some(children.map(|&child| self.visit(child)).collect());
        if let Some(place) = place {
            self.add_files(place, Owner::Node, true, outputs, &[]);
        }
    }

    fn names(&self, ports: &[NodeTensor]) -> Vec<String> {
        ports
            .iter()
            .map(|port| self.tensor_names[&self.plan.buffer_of(port.value)].clone())
            .collect()
    }

    /// Schedules the selected files of inputs or of outputs, and returns one path for each.
    fn add_files(
        &mut self,
        place: &Place,
        owner: Owner,
        is_output: bool,
        ports: &[(usize, NodeTensor)],
        names: &[&str],
    ) -> Vec<String> {
        let Selection { inputs_before, inputs_after, outputs, .. } = *self.selection;
        let sides = if is_output { [false, outputs] } else { [inputs_before, inputs_after] };
        let mut paths = Vec::new();
        for (side, _) in [Side::Before, Side::After].into_iter().zip(sides).filter(|side| side.1) {
            for &(index, NodeTensor { value, node }) in ports {
                let slot = Slot { is_output, index, side, record: 0 };
                let entry =
                    Entry::new(place, slot, names.get(index).copied(), self.plan.desc(value));
                paths.push(entry.path.clone());
                let (order, task) = match owner {
                    Owner::Node => {
                        self.schedule.entry_count += 1;
                        ((self.schedule.entry_count, 0), self.edge(node, side))
                    }
                    Owner::Task(task) => {
                        self.schedule.task_entry_count += 1;
                        ((self.schedule.entry_count, self.schedule.task_entry_count), Some(task))
                    }
                };
                if let Some(task) = task {
                    self.capture(task, side, value).entries.push((order, entry));
                }
            }
        }
        paths.truncate(ports.len());
        paths
    }

    fn capture(&mut self, task: usize, side: Side, tensor: usize) -> &mut Capture {
        let (buffer, desc) = (self.plan.buffer_of(tensor), *self.plan.desc(tensor));
        let list = &mut self.schedule.tasks[task][usize::from(side == Side::After)].captures;
        let position = *self.captures.entry((task, side, buffer, desc)).or_insert_with(|| {
            // An input is read again afterwards to see whether it has changed.
            let weight =
                self.plan.weight_of(tensor).filter(|_| side == Side::Before).map(Arc::downgrade);
            list.push(Arc::new(Capture { buffer, desc, weight, entries: Vec::new() }));
            list.len() - 1
        });
        Arc::get_mut(&mut list[position]).expect("not shared until it is built")
    }
}
