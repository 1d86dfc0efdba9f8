//! Setup: from a graph and its shapes to an immutable plan. No device work happens here.

use std::collections::BTreeMap;
use std::sync::Arc;

use ar_core::device::{Device, Executable};
use ar_core::graph::{Segments, Twins, ValueId};
use ar_core::program::{Program, Region};
use ar_core::task::KernelLaunch;
use ar_core::{DType, Error, ForkSafe, Graph, HostBuffer, Result, TensorDesc};
use ar_plan::{Layout, Planner};
use smallvec::SmallVec;

use crate::check::{self, CheckedProgram};
use crate::dump::Schedule;
use crate::lowering::{Lowered, TaskInfo, buffer_of};
use crate::shapes::Shapes;
use crate::{Options, Tensor};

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
    /// Its descriptors are the graph's values and then the temporaries. Buffers are numbered alike.
    pub(crate) shapes: Shapes,
    /// What the runner's cache knows it by.
    pub(crate) key: PlanKey,
    pub(crate) source: Source,
    segment: usize,
    pub(crate) tasks: Vec<TaskInfo>,
    pub(crate) executable: Arc<dyn Executable>,
    /// For each variable, whether a task writes it.
    pub(crate) updates: Vec<bool>,
    pub(crate) dump_schedule: ForkSafe<Option<Arc<Schedule>>>,
    program: Arc<Program>,
    layout: Layout,
    /// The tasks' tiling bytes, if they have any.
    pub(crate) tiling: Option<Tensor>,
    pub(crate) is_on_host: bool,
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
        let Lowered { descs, workload, tasks, kernels, mut tiling, updates, .. } =
            Lowered::of(&source, segment, &mut shapes, &alike, &**device)?;
        let Source { graph, runner_id, planner, .. } = &source;
        shapes.descs = descs;
        let (program, layout) = planner.plan(&workload, |node| graph.label(node, *runner_id))?;
        let program = Arc::new(program);
        tiling.resize(ar_plan::align(tiling.len())?, 0);
        let upload =
            || Tensor::from_bytes(device, TensorDesc::new(DType::U8, &[tiling.len()])?, &tiling);
        let executable = if options.check {
            let (descs, tasks) = (&shapes.descs, &tasks);
            let draft =
                check::Draft { graph, runner_id: *runner_id, program: &program, descs, tasks };
            Arc::new(CheckedProgram::new(&draft, device, kernels)?)
        } else {
            device.load(program.clone(), kernels, options.shortcuts)?
        };
        Ok(Self {
            executable,
            tiling: (!tiling.is_empty()).then(upload).transpose()?,
            is_on_host: device.shares_host_memory(),
            dump_schedule: ForkSafe::default(),
            source,
            shapes,
            key,
            segment,
            tasks,
            updates,
            program,
            layout,
        })
    }

    pub fn graph(&self) -> &Arc<Graph> {
        &self.source.graph
    }

    pub(crate) fn runner_id(&self) -> u64 {
        self.source.runner_id
    }

    pub fn segments(&self) -> &Segments {
        &self.source.segments
    }

    pub fn segment(&self) -> usize {
        self.segment
    }

    pub fn is_last(&self) -> bool {
        self.segment + 1 == self.source.segments.segments.len()
    }

    /// Whether the value's shape is known yet.
    pub fn knows(&self, value: ValueId) -> bool {
        self.source.segments.made_in[value] <= self.segment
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
        self.source.segments.segments.len() == 1
            && self.updates.is_empty()
            && self.executable.as_call().is_some()
    }

    pub(crate) fn blame(&self, task: usize, error: Error) -> Error {
        let node = self.graph().label(self.program.tasks[task].node, self.runner_id());
        error.within(format_args!("{node}: {}", self.task_info(task))).at_task(task)
    }

    pub fn desc(&self, value: ValueId) -> &TensorDesc {
        &self.shapes.descs[value]
    }

    pub(crate) fn buffer_of(&self, tensor: usize) -> usize {
        buffer_of(self.graph(), tensor)
    }

    /// The host's copy of a tensor that is a constant.
    pub(crate) fn weight_of(&self, tensor: usize) -> Option<&Arc<HostBuffer>> {
        match self.graph().values().get(self.buffer_of(tensor))?.home? {
            Region::Weight(index) => Some(&self.graph().constants()[index].data),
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
        let name = |task: usize| self.graph().label(program.tasks[task].node, self.runner_id());
        ar_plan::verify(&program).map_err(|violation| Error::new(violation.describe(name)))
    }
}
