//! Setup: from a graph and its shapes to an immutable plan. No device work happens here.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ar_core::device::{Device, Executable, Kernel, Lowering, Operand};
use ar_core::graph::{Node, Segments, Twins, ValueId};
use ar_core::program::{Program, Region, Role};
use ar_core::task::{CustomTask, KernelLaunch};
use ar_core::{DType, Error, Graph, HostBuffer, Op, Result, Subject, TensorDesc};
use ar_plan::{Layout, Planner, Workload};
use smallvec::SmallVec;

use crate::check::{self, CheckedProgram};
use crate::dump::Schedule;
use crate::shapes::Shapes;
use crate::{Options, Tensor};

const TILING_ALIGNMENT: usize = 32;

pub(crate) struct TaskInfo {
    pub type_name: &'static str,
    /// Inputs and then outputs, as indices into the plan's descriptors.
    pub tensors: SmallVec<[usize; 4]>,
    pub input_count: usize,
    pub custom: Option<Arc<CustomTask>>,
}

/// The lengths of the named dimensions, then for each later segment the values fetched before it.
pub(crate) type PlanKey = SmallVec<[usize; 4]>;

/// The graph of a runner, which every plan shares.
#[derive(Clone)]
pub(crate) struct Source {
    pub graph: Arc<Graph>,
    pub segments: Arc<Segments>,
    pub twins: Arc<Twins>,
    pub planner: Arc<Planner>,
    pub runner_id: u64,
}

/// One segment of a graph, for one set of shapes. Most graphs have only one.
pub struct Plan {
    pub(crate) graph: Arc<Graph>,
    pub(crate) runner_id: u64,
    /// Its descriptors are the graph's values and then the temporaries. Buffers are numbered alike.
    pub(crate) shapes: Shapes,
    /// What the runner's cache knows it by.
    pub(crate) key: PlanKey,
    segments: Arc<Segments>,
    twins: Arc<Twins>,
    planner: Arc<Planner>,
    segment: usize,
    pub(crate) tasks: Vec<TaskInfo>,
    pub(crate) executable: Arc<dyn Executable>,
    /// For each variable, whether a task writes it.
    pub(crate) updates: Vec<bool>,
    pub(crate) dump_schedule: Mutex<Option<Arc<Schedule>>>,
    program: Arc<Program>,
    layout: Layout,
    /// The tasks' tiling bytes, if they have any.
    pub(crate) tiling: Option<Tensor>,
    pub(crate) is_on_host: bool,
}

/// Collects the nodes' tasks.
struct Lowered<'a> {
    graph: &'a Graph,
    descs: Vec<TensorDesc>,
    workload: Workload,
    tasks: Vec<TaskInfo>,
    kernels: Vec<Kernel>,
    /// For each buffer, the last task that lists it.
    last_user: Vec<Option<usize>>,
    tiling: Vec<u8>,
}

impl<'a> Lowered<'a> {
    fn new(graph: &'a Graph, segments: &Segments, segment: usize, descs: Vec<TensorDesc>) -> Self {
        let count = segments.segments[segment].nodes.len();
        let mut workload = Workload::with_capacity(descs.len(), count);
        for (index, (value, desc)) in graph.values().iter().zip(&descs).enumerate() {
            let (made_in, kept_until) = (segments.made_in[index], segments.kept_until[index]);
            let home = match value.home {
                Some(Region::Input(_) | Region::Weight(_) | Region::Variable(_)) => value.home,
                _ if made_in == segment => {
                    value.home.or((kept_until > segment).then_some(Region::Kept(index)))
                }
                _ => (made_in < segment && segment <= kept_until).then_some(Region::Carried(index)),
            };
            workload.add_buffer(desc.bytes(), home);
        }
        Self {
            graph,
            descs,
            workload,
            tasks: Vec::with_capacity(count),
            kernels: Vec::with_capacity(count),
            last_user: Vec::new(),
            tiling: Vec::new(),
        }
    }

    fn add(&mut self, index: usize, node: &Node, lowering: &Lowering) -> Result<()> {
        let first_temporary = self.descs.len();
        for &desc in &lowering.temporaries {
            self.workload.add_buffer(desc.bytes(), None);
            self.descs.push(desc);
        }
        let tensor_of = |operand: &Operand| match *operand {
            Operand::Input(port) => node.inputs[port],
            Operand::Output(port) => node.outputs[port],
            Operand::Temporary(number) => first_temporary + number,
        };
        let buffer_of =
            |&tensor: &usize| self.graph.values().get(tensor).map_or(tensor, |v| v.storage);
        let last = lowering.tasks.len() - 1;
        for (number, task) in lowering.tasks.iter().enumerate() {
            let tensors: SmallVec<_> =
                task.inputs.iter().chain(&task.outputs).map(tensor_of).collect();
            let input_count = task.inputs.len();
            let role = |slot| if slot < input_count { Role::Input } else { Role::Output };
            let mut uses: SmallVec<[_; 8]> = tensors
                .iter()
                .map(buffer_of)
                .enumerate()
                .map(|(i, buffer)| (role(i), buffer))
                .collect();
            let tiling = task.custom.as_ref().map_or(&[][..], |custom| &custom.tiling);
            if !tiling.is_empty() {
                let home = Region::Tiling(self.tiling.len());
                uses.push((Role::Tiling, self.workload.add_buffer(tiling.len(), Some(home))));
                self.descs.push(TensorDesc::new(DType::U8, &[tiling.len()])?);
                self.tiling.extend(tiling);
                self.tiling.resize(self.tiling.len().next_multiple_of(TILING_ALIGNMENT), 0);
            }
            // Observers read all of a node's tensors, and the graph's inputs at its first node.
            // Planning for that always is what keeps a plan the same with dumping on and off.
            let graph_inputs = if self.tasks.is_empty() { self.graph.inputs() } else { &[] };
            let inputs = node.inputs.iter().enumerate().filter(|&(port, _)| {
                (number == 0 || number == last)
                    && task.inputs.get(port) != Some(&Operand::Input(port))
            });
            let observed =
                inputs.map(|(_, value)| value).chain(graph_inputs.iter().map(|p| &p.value));
            let observed = observed.chain(node.outputs.iter().filter(|_| number == last));
            self.last_user.resize(self.descs.len(), None);
            let this_task = Some(self.tasks.len());
            uses.iter().for_each(|&(_, buffer)| self.last_user[buffer] = this_task);
            for buffer in observed.map(buffer_of) {
                if std::mem::replace(&mut self.last_user[buffer], this_task) != this_task {
                    uses.push((Role::Observed, buffer));
                }
            }
            self.workload.add_task(index, node.stream, task.scratch, uses);
            self.tasks.push(TaskInfo {
                type_name: task.type_name,
                tensors,
                input_count,
                custom: task.custom.clone(),
            });
            self.kernels.push(task.kernel.clone());
        }
        Ok(())
    }
}

/// Says what an operator that cannot be lowered was given, and keeps that for a reproducer.
fn refused(
    error: Error,
    op: &Op,
    inputs: &[TensorDesc],
    dims: Vec<(String, usize)>,
    device: &str,
) -> Error {
    let mut given = inputs.iter().map(TensorDesc::to_string).collect::<Vec<_>>().join(", ");
    if !op.params().is_empty() {
        given += &format!(" and {}", serde_json::Value::Object(op.params()));
    }
    let subject = Subject { op: op.clone(), inputs: inputs.to_vec(), dims, device: device.into() };
    error.within(format_args!("given {given}")).about(subject)
}

impl Plan {
    pub(crate) fn new(
        source: Source,
        segment: usize,
        key: PlanKey,
        mut shapes: Shapes,
        device: &Arc<dyn Device>,
        options: Options,
    ) -> Result<Self> {
        shapes.descs.truncate(source.graph.values().len());
        let alike = shapes.add_segment(&source, segment, options.evaluate)?;
        let Source { graph, segments, twins, planner, runner_id } = source;
        let mut lowered =
            Lowered::new(&graph, &segments, segment, std::mem::take(&mut shapes.descs));
        let mut updates = vec![false; graph.variables().len()];
        // Those that later nodes copy, by node.
        let mut lowerings = BTreeMap::new();
        let mut is_copied = vec![false; graph.nodes().len()];
        alike.iter().flatten().for_each(|&first| is_copied[first] = true);
        let mut ports = Vec::new();
        let nodes = segments.segments[segment].nodes.iter().zip(alike);
        for (&index, twin) in nodes.filter(|&(&node, _)| segments.launches(&graph, node)) {
            let node = &graph.nodes()[index];
            if let Some(first) = twin {
                lowered.add(index, node, &lowerings[&first])?;
            } else {
                ports.clear();
                ports.extend(
                    node.inputs.iter().chain(&node.outputs).map(|&value| lowered.descs[value]),
                );
                let (inputs, outputs) = ports.split_at(node.inputs.len());
                let op = shapes.op(&graph, index);
                let lowering = device.lower(op, inputs, outputs).map_err(|error| {
                    let dims = graph.dim_names().iter().cloned().zip(shapes.dim_lengths.clone());
                    refused(error, op, inputs, dims.collect(), device.name())
                        .within(graph.label(index, runner_id))
                })?;
                lowered.add(index, node, &lowering)?;
                lowerings.extend(is_copied[index].then_some((index, lowering)));
            }
            for &output in &node.outputs {
                if let Some(Region::Variable(variable)) = graph.home(output) {
                    updates[variable] = true;
                }
            }
        }
        let Lowered { descs, workload, tasks, kernels, mut tiling, .. } = lowered;
        shapes.descs = descs;
        let (program, layout) = planner.plan(&workload, |node| graph.label(node, runner_id))?;
        let program = Arc::new(program);
        tiling.resize(ar_plan::align(tiling.len())?, 0);
        let upload =
            || Tensor::from_bytes(device, TensorDesc::new(DType::U8, &[tiling.len()])?, &tiling);
        let executable = if options.check {
            let (descs, tasks) = (&shapes.descs, &tasks);
            let subject =
                check::Subject { graph: &graph, runner_id, program: &program, descs, tasks };
            Arc::new(CheckedProgram::new(&subject, device, kernels)?)
        } else {
            device.load(program.clone(), kernels, options.shortcuts)?
        };
        Ok(Self {
            executable,
            tiling: (!tiling.is_empty()).then(upload).transpose()?,
            is_on_host: device.shares_host_memory(),
            dump_schedule: Mutex::default(),
            graph,
            runner_id,
            shapes,
            key,
            segments,
            twins,
            planner,
            segment,
            tasks,
            updates,
            program,
            layout,
        })
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub(crate) fn source(&self) -> Source {
        Source {
            graph: self.graph.clone(),
            segments: self.segments.clone(),
            twins: self.twins.clone(),
            planner: self.planner.clone(),
            runner_id: self.runner_id,
        }
    }

    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    pub fn segment(&self) -> usize {
        self.segment
    }

    pub fn is_last(&self) -> bool {
        self.segment + 1 == self.segments.segments.len()
    }

    /// Whether the value's shape is known yet.
    pub fn knows(&self, value: ValueId) -> bool {
        self.segments.made_in[value] <= self.segment
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Tiling belongs to the plan, and is not part of the workspace.
    pub fn tiling_size(&self) -> usize {
        self.tiling.as_ref().map_or(0, |tiling| tiling.desc().bytes())
    }

    pub(crate) fn tiling_address(&self) -> usize {
        self.tiling.as_ref().map_or(0, Tensor::address)
    }

    /// The launch of a user's kernel, if that is all that the task is.
    pub fn launch_of(&self, task: usize) -> Option<&KernelLaunch> {
        self.tasks[task].custom.as_ref()?.launch()
    }

    /// Whether [`crate::Runner::call`] may run it.
    pub fn is_callable(&self) -> bool {
        self.segments.segments.len() == 1
            && self.updates.is_empty()
            && self.executable.as_call().is_some()
    }

    pub(crate) fn blame(&self, task: usize, error: Error) -> Error {
        let node = self.graph.label(self.program.tasks[task].node, self.runner_id);
        error.within(format_args!("{node}: {}", self.task_info(task))).at_task(task)
    }

    pub fn desc(&self, value: ValueId) -> &TensorDesc {
        &self.shapes.descs[value]
    }

    /// The buffer of a value or a temporary.
    pub(crate) fn buffer_of(&self, tensor: usize) -> usize {
        self.graph.values().get(tensor).map_or(tensor, |value| value.storage)
    }

    /// The host's copy of a tensor that is a constant.
    pub(crate) fn weight_of(&self, tensor: usize) -> Option<&Arc<HostBuffer>> {
        match self.graph.values().get(self.buffer_of(tensor))?.home? {
            Region::Weight(index) => Some(&self.graph.constants()[index].data),
            _ => None,
        }
    }

    /// Whether the verifier would accept the intermediates at these offsets, in order of first use.
    pub fn accepts_offsets(&self, offsets: &[usize]) -> bool {
        let (mut program, mut given) = (Program::clone(&self.program), offsets.iter());
        let (start, mut placed) =
            (self.layout.workspace_size - self.layout.intermediate_size, BTreeMap::new());
        program.regions[0].1 = usize::MAX;
        for arg in
            program.args.iter_mut().filter(|x| x.region == 0 && x.buffer.is_some() && x.len > 0)
        {
            let Some(offset) = *placed.entry(arg.buffer).or_insert_with(|| given.next()) else {
                return false;
            };
            arg.offset = start.saturating_add(*offset);
        }
        ar_plan::verify(&program).is_ok()
    }

    /// Runs the verifier, perhaps as if task `.0` did not wait for task `.1`.
    pub fn verify(&self, without_wait: Option<(usize, usize)>) -> Result<()> {
        let mut program = self.program.clone();
        if let Some((task, awaited)) = without_wait {
            let exists = program.tasks.get(task).is_some_and(|task| task.waits.contains(&awaited));
            ar_core::ensure!(exists, "task {task} does not wait for task {awaited}");
            Arc::make_mut(&mut program).tasks[task].waits.retain(|&other| other != awaited);
        }
        let name = |task: usize| self.graph.label(program.tasks[task].node, self.runner_id);
        ar_plan::verify(&program).map_err(|violation| Error::new(violation.describe(name)))
    }
}
