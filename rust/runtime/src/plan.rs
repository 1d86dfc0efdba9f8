//! Setup: from a graph and its shapes to an immutable plan. No device work happens here.

use std::sync::{Arc, OnceLock};

use ar_core::device::{Device, Executable, Kernel, Lowering, Operand};
use ar_core::graph::{Node, ValueId};
use ar_core::program::{Program, Region, Role};
use ar_core::{Error, Graph, Result, TensorDesc};
use ar_plan::{Layout, Workload};
use smallvec::SmallVec;

use crate::Options;
use crate::dump::Schedule;

const TILING_ALIGNMENT: usize = 32;

pub(crate) struct TaskInfo {
    pub type_name: &'static str,
    /// Inputs and then outputs, as indices into [`Plan::descs`].
    pub tensors: SmallVec<[usize; 4]>,
    pub input_count: usize,
}

pub struct Plan {
    pub(crate) graph: Arc<Graph>,
    pub(crate) runner_id: u64,
    /// Every graph value, then the tasks' temporaries. Buffers are numbered alike.
    pub(crate) descs: Vec<TensorDesc>,
    pub(crate) tasks: Vec<TaskInfo>,
    pub(crate) executable: Arc<dyn Executable>,
    /// For each variable, whether a task writes it.
    pub(crate) updates: Vec<bool>,
    pub(crate) dump_schedule: OnceLock<Arc<Schedule>>,
    program: Arc<Program>,
    layout: Layout,
    tiling_size: usize,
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
    tiling_size: usize,
}

impl<'a> Lowered<'a> {
    fn new(graph: &'a Graph, descs: Vec<TensorDesc>) -> Self {
        let mut workload = Workload::default();
        for (value, desc) in graph.values().iter().zip(&descs) {
            workload.add_buffer(desc.bytes(), value.home);
        }
        Self {
            graph,
            descs,
            workload,
            tasks: Vec::new(),
            kernels: Vec::new(),
            last_user: Vec::new(),
            tiling_size: 0,
        }
    }

    fn add(&mut self, index: usize, node: &Node, lowering: Lowering) {
        let first_temporary = self.descs.len();
        for desc in lowering.temporaries {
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
        for (number, task) in lowering.tasks.into_iter().enumerate() {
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
            // Observers read all of a node's tensors, and the graph's inputs at its first node.
            // Planning for that always is what keeps a plan the same with dumping on and off.
            let graph_inputs = if self.tasks.is_empty() { self.graph.inputs() } else { &[] };
            let inputs = node.inputs.iter().enumerate().filter(|&(port, _)| {
                number == 0 && task.inputs.get(port) != Some(&Operand::Input(port))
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
            self.tiling_size += task.tiling.next_multiple_of(TILING_ALIGNMENT);
            self.tasks.push(TaskInfo { type_name: task.type_name, tensors, input_count });
            self.kernels.push(task.kernel);
        }
    }
}

impl Plan {
    pub(crate) fn new(
        graph: Arc<Graph>,
        runner_id: u64,
        device: &dyn Device,
        dim_lengths: &[usize],
        options: Options,
    ) -> Result<Self> {
        let mut lowered = Lowered::new(&graph, graph.describe_values(dim_lengths, runner_id)?);
        let mut updates = vec![false; graph.variables().len()];
        let mut ports = Vec::new();
        for (index, node) in graph.nodes().iter().enumerate().filter(|(_, n)| !n.op.is_view()) {
            ports.clear();
            ports
                .extend(node.inputs.iter().chain(&node.outputs).map(|&value| lowered.descs[value]));
            let (inputs, outputs) = ports.split_at(node.inputs.len());
            let lowering = device.lower(&node.op, inputs, outputs).map_err(|error| {
                let given: Vec<_> = inputs.iter().map(TensorDesc::to_string).collect();
                let label = graph.label(index, runner_id);
                error.within(format_args!("{label}: given {}", given.join(", ")))
            })?;
            lowered.add(index, node, lowering);
            for &output in &node.outputs {
                if let Some(Region::Variable(variable)) = graph.home(output) {
                    updates[variable] = true;
                }
            }
        }
        let Lowered { descs, workload, tasks, kernels, tiling_size, .. } = lowered;
        let (program, layout) = ar_plan::plan(&workload, options.reuse)?;
        let program = Arc::new(program);
        let plan = Self {
            executable: device.load(program.clone(), kernels, options.shortcuts)?,
            tiling_size: ar_plan::align(tiling_size)?,
            dump_schedule: OnceLock::new(),
            graph,
            runner_id,
            descs,
            tasks,
            updates,
            program,
            layout,
        };
        plan.verify(None).map_err(|error| error.within("the planner has a bug"))?;
        Ok(plan)
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Tiling belongs to the plan, and is not part of the workspace.
    pub fn tiling_size(&self) -> usize {
        self.tiling_size
    }

    pub fn desc(&self, value: ValueId) -> &TensorDesc {
        &self.descs[value]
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
