//! Launching a binding, segment by segment, and waiting for the result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ar_core::device::{Dependency, Launch, Lifeline, Pace, Run};
use ar_core::task::Results;
use ar_core::{ProcessId, Result};

use crate::Binding;
use crate::subscribers::{Observation, Start};
use crate::tensor::check_not_forked;
use crate::timeline::{Reservation, check_not_in_operator};

/// What the caller does for a launch.
pub trait Host {
    fn lifeline(&self) -> Option<Lifeline> {
        None
    }

    /// Called before each segment is launched.
    fn launching(&mut self, _binding: &Binding) -> Result<()> {
        Ok(())
    }

    /// Waits for a segment whose results the next one's shapes need.
    fn wait(&mut self, execution: &Execution) -> Result<()> {
        execution.wait()
    }
}

/// The run of a segment that has no tasks.
struct Ended;

impl Run for Ended {
    fn drive(&self) {}

    fn poll(&self, _: Duration) -> Option<Result<()>> {
        Some(Ok(()))
    }
}

impl Binding {
    /// Starts a run, after any that conflict with it, and returns once its last segment has been
    /// launched. If the caller `will_wait`, the device may compute that on this thread first.
    pub fn launch(self: &Arc<Self>, will_wait: bool, host: &mut dyn Host) -> Result<Execution> {
        check_not_in_operator()?;
        let runner = self.runner();
        let _whole_run =
            (!self.plan().is_last()).then(|| Reservation::for_whole_run(self.lasting_footprint()));
        let (mut binding, number) = (self.clone(), runner.next_run_number());
        let results = (!self.plan().is_last()).then(Arc::default);
        let (device, device_name) = (runner.device().ordinal(), runner.device().name());
        let start = Start { plan: self.plan(), device, device_name, number };
        let observation = Observation::begin(&start, runner.is_internal())?;
        loop {
            host.launching(&binding)?;
            let is_last = binding.plan().is_last();
            let execution = binding.launch_segment(
                will_wait || !is_last,
                &observation,
                results.clone(),
                host.lifeline(),
            )?;
            if binding.plan().segment() == 0 {
                runner.stats().executes.add_one();
            }
            if runner.options.sync_each_node {
                execution.wait()?;
            } else if !is_last {
                host.wait(&execution)?;
            }
            if is_last {
                return Ok(execution);
            }
            binding = binding.next_segment()?;
        }
    }

    fn launch_segment(
        self: &Arc<Self>,
        will_wait: bool,
        observation: &Observation,
        results: Option<Arc<Results>>,
        lifeline: Option<Lifeline>,
    ) -> Result<Execution> {
        let (start, runner, plan) = (Instant::now(), self.runner(), self.plan());
        let execution =
            |run| Execution { binding: self.clone(), run, launcher: ProcessId::current() };
        let pace = match will_wait {
            _ if runner.options.sync_each_node => Pace::NodeByNode,
            true => Pace::Blocking,
            false => Pace::Background,
        };
        let observer = observation.observer(plan)?;
        if plan.program().tasks.is_empty() {
            return Ok(execution(Arc::new(Ended)));
        }
        let profiler = observation.profiler(plan);
        let (turn, earlier) = Reservation::for_launch(self.footprint());
        let mut after =
            Vec::from_iter(earlier.into_iter().map(|run| Dependency { run, reads_results: false }));
        for tensor in self.read_tensors() {
            after.extend(
                tensor.unsettled_producer()?.map(|run| Dependency { run, reads_results: true }),
            );
        }
        let launch =
            Launch { bound: self.clone(), after, observer, profiler, pace, lifeline, results };
        // SAFETY: setup verified the program. Binding checked each region's device, size and
        // overlaps, `launch.bound` keeps them alive, and the reservation gave every conflict.
        let run = unsafe { plan.executable.clone().submit(launch) }?;
        self.written_tensors().for_each(|tensor| tensor.set_producer(&run));
        turn.hand_over(run.clone(), self.footprint().clone());
        if pace != Pace::Background {
            run.drive();
        }
        runner.stats().executes.add_time_since(start);
        Ok(execution(run))
    }
}

/// A launched run. Dropping this does not stop it.
pub struct Execution {
    binding: Arc<Binding>,
    run: Arc<dyn Run>,
    launcher: ProcessId,
}

impl Execution {
    /// That of the last segment, which has every output.
    pub fn binding(&self) -> &Arc<Binding> {
        &self.binding
    }

    pub fn has_ended(&self) -> bool {
        self.run.has_ended()
    }

    /// The outcome, or `None` if the run has not ended within `timeout`.
    pub fn wait_for(&self, timeout: Duration) -> Option<Result<()>> {
        let syncs = &self.binding.runner().stats().syncs;
        let outcome = self.run.poll(Duration::ZERO).or_else(|| {
            let start = Instant::now();
            let refusal = check_not_forked(self.launcher).and_then(|()| check_not_in_operator());
            let outcome = refusal.err().map(Err).or_else(|| self.run.poll(timeout));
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
