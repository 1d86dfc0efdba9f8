//! A plan with its addresses, and its launches. Every check comes before any launch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ar_core::device::{Bound, Dependency, Launch, Pace, Run};
use ar_core::program::Region;
use ar_core::{Error, ProcessId, Result, bail, ensure};

use crate::tensor::check_not_forked;
use crate::timeline::{Footprint, Timeline};
use crate::{Plan, Runner, Tensor, dump};

/// Enough for every element type. A device's own allocations are aligned further.
const WORKSPACE_ALIGNMENT: usize = 8;

pub struct Binding {
    runner: Arc<Runner>,
    plan: Arc<Plan>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    variables: Vec<Tensor>,
    workspace: Tensor,
    bases: Vec<usize>,
    footprint: Arc<Footprint>,
}

impl Runner {
    /// Binds `plan` to memory. Outputs and a workspace that the caller does not give are supplied.
    pub fn bind(
        self: &Arc<Self>,
        plan: &Arc<Plan>,
        inputs: Vec<Tensor>,
        mut outputs: impl FnMut(usize) -> Option<Tensor>,
        workspace: Option<Tensor>,
    ) -> Result<Arc<Binding>> {
        let (graph, size) = (plan.graph(), plan.layout().workspace_size);
        ensure!(plan.runner_id == self.id(), "the plan is another runner's");
        ensure!(inputs.len() == graph.inputs().len(), "expected {} inputs", graph.inputs().len());
        let bind = || {
            let output = |(index, port): (usize, &ar_core::graph::Port)| match outputs(index) {
                Some(given) => Ok(given),
                None => Tensor::empty(self.device(), *plan.desc(port.value))
                    .map_err(|error| error.within(plan.region_name(Region::Output(index)))),
            };
            let mut binding = Binding {
                runner: self.clone(),
                plan: plan.clone(),
                inputs,
                outputs: graph.outputs().iter().enumerate().map(output).collect::<Result<_>>()?,
                variables: self.variables(),
                workspace: workspace.map_or_else(|| self.workspace_of_at_least(size), Ok)?,
                bases: Vec::new(),
                footprint: Arc::default(),
            };
            binding.resolve()?;
            Ok(Arc::new(binding))
        };
        bind().map_err(|error: Error| error.within(format_args!("graph {:?}", graph.name())))
    }
}

impl Binding {
    pub fn runner(&self) -> &Arc<Runner> {
        &self.runner
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    fn tensor(&self, region: Region) -> &Tensor {
        match region {
            Region::Workspace => &self.workspace,
            Region::Input(index) => &self.inputs[index],
            Region::Output(index) => &self.outputs[index],
            Region::Weight(index) => &self.runner.weights[index],
            Region::Variable(index) => &self.variables[index],
        }
    }

    fn writes(&self, region: Region) -> bool {
        match region {
            Region::Workspace | Region::Output(_) => true,
            Region::Input(_) | Region::Weight(_) => false,
            Region::Variable(index) => self.plan.updates[index],
        }
    }

    /// The regions that a caller can reach, with the addresses used. Weights never change.
    fn exposed(&self) -> impl Iterator<Item = (Region, std::ops::Range<usize>)> {
        let regions = self.plan.program().regions.iter().zip(&self.bases);
        regions
            .filter(|((region, _), _)| !matches!(region, Region::Weight(_)))
            .map(|(&(region, size), &base)| (region, base..base + size))
    }

    fn resolve(&mut self) -> Result<()> {
        let regions = &self.plan.program().regions;
        let mut bases = Vec::with_capacity(regions.len());
        for &(region, size) in regions {
            self.check(region, size)
                .map_err(|error| error.within(self.plan.region_name(region)))?;
            bases.push(self.tensor(region).address());
        }
        self.bases = bases;
        let footprint =
            Footprint::new(self.exposed().map(|(region, span)| (span, self.writes(region))));
        if footprint.overlaps_itself() {
            return Err(self.overlap_error());
        }
        self.footprint = Arc::new(footprint);
        Ok(())
    }

    fn check(&self, region: Region, size: usize) -> Result<()> {
        let (tensor, graph) = (self.tensor(region), self.plan.graph());
        let value = match region {
            Region::Weight(_) => return Ok(()),
            Region::Input(index) => Some(graph.inputs()[index].value),
            Region::Output(index) => Some(graph.outputs()[index].value),
            Region::Variable(index) => Some(graph.variables()[index].value),
            Region::Workspace => None,
        };
        self.runner.check_device(tensor)?;
        ensure!(tensor.is_writable() || !self.writes(region), "given read-only memory to write to");
        let given = tensor.desc();
        match value.map(|value| self.plan.desc(value)) {
            Some(planned) if given != planned => {
                bail!("given {given}, but the plan is for {planned}")
            }
            None if given.bytes() < size => bail!("given {} bytes, expected {size}", given.bytes()),
            None if size > 0 && !tensor.address().is_multiple_of(WORKSPACE_ALIGNMENT) => {
                bail!("its address is not a multiple of {WORKSPACE_ALIGNMENT}")
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn overlap_error(&self) -> Error {
        let overlap =
            self.exposed().filter(|&(region, _)| self.writes(region)).find_map(|(a, x)| {
                let shares = |y: &std::ops::Range<usize>| x.start.max(y.start) < x.end.min(y.end);
                self.exposed().find(|(b, y)| *b != a && shares(y)).map(|(b, _)| [a, b])
            });
        let [a, b] = overlap.expect("an overlap was found").map(|r| self.plan.region_name(r));
        Error::new(format_args!("{a} is written, so it cannot share memory with {b}"))
    }

    /// One line per task: its node, its tensors and their addresses.
    pub fn trace(&self) -> impl Iterator<Item = String> {
        let plan = &self.plan;
        plan.program().tasks.iter().enumerate().map(|(index, task)| {
            let (name, info) = (plan.task_name(index), plan.task_info(index));
            let args = plan.task_args(index, Some(&self.bases));
            format!("{name} on stream {}: {info}: {args}", task.stream)
        })
    }

    /// Starts a run, after any that conflict with it. If the caller `will_wait`, the device may
    /// compute it on this thread before returning.
    pub fn launch(self: &Arc<Self>, will_wait: bool) -> Result<Execution> {
        let start = Instant::now();
        let pace = match will_wait {
            _ if self.runner.options.sync_each_node => Pace::NodeByNode,
            true => Pace::Blocking,
            false => Pace::Background,
        };
        let observer = dump::observer_for(&self.plan, &**self.runner.device())?;
        let mut timeline = Timeline::lock_with_room();
        let in_order = |run: &Arc<dyn Run>| Dependency { run: run.clone(), reads_results: false };
        let mut after: Vec<_> = timeline.conflicting(&self.footprint).map(in_order).collect();
        for tensor in self.inputs.iter().chain(&self.variables) {
            after.extend(
                tensor.unsettled_producer()?.map(|run| Dependency { run, reads_results: true }),
            );
        }
        let launch = Launch { bound: self.clone(), after, observer, pace };
        // SAFETY: setup verified the program. `resolve` checked each region's device, size and
        // overlaps, `launch.bound` keeps them alive, and the locked timeline gave every conflict.
        let run = unsafe { self.plan.executable.clone().submit(launch) }?;
        self.outputs.iter().chain(self.updated_variables()).for_each(|t| t.set_producer(&run));
        timeline.push(run.clone(), self.footprint.clone());
        drop(timeline);

        let executes = &self.runner.stats().executes;
        executes.add_one();
        if pace != Pace::Background {
            run.drive();
        }
        executes.add_time_since(start);
        let execution = Execution { binding: self.clone(), run, launcher: ProcessId::current() };
        if pace == Pace::NodeByNode {
            execution.wait()?;
        }
        Ok(execution)
    }

    fn updated_variables(&self) -> impl Iterator<Item = &Tensor> {
        self.variables
            .iter()
            .zip(&self.plan.updates)
            .filter(|(_, updated)| **updated)
            .map(|(v, _)| v)
    }
}

impl Bound for Binding {
    fn bases(&self) -> &[usize] {
        &self.bases
    }

    fn blame(&self, task: usize, error: Error) -> Error {
        let node =
            self.plan.graph().label(self.plan.program().tasks[task].node, self.plan.runner_id);
        error.within(format_args!("{node}: {}", self.plan.task_info(task)))
    }
}

/// A launched run. Dropping this does not stop it.
pub struct Execution {
    binding: Arc<Binding>,
    run: Arc<dyn Run>,
    launcher: ProcessId,
}

impl Execution {
    pub fn has_ended(&self) -> bool {
        self.run.has_ended()
    }

    /// The outcome, or `None` if the run has not ended within `timeout`.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<()>> {
        let syncs = &self.binding.runner.stats().syncs;
        let outcome = self.run.poll(Duration::ZERO).or_else(|| {
            let start = Instant::now();
            let forked = check_not_forked(self.launcher).err().map(Err);
            let outcome = forked.or_else(|| self.run.poll(timeout));
            syncs.add_time_since(start);
            outcome
        })?;
        syncs.add_one();
        // Once the caller knows of the failure, the runner's state is theirs to keep or reset.
        if outcome.is_err() && self.has_ended() {
            self.binding.updated_variables().for_each(|variable| variable.forgive(&self.run));
        }
        Some(outcome)
    }

    pub fn wait(&self) -> Result<()> {
        loop {
            if let Some(outcome) = self.wait_for(Duration::from_secs(3600)) {
                return outcome;
            }
        }
    }
}
