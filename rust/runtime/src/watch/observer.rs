//! Takes a watched run's tensors from its device.
//!
//! Where they can be read in place, that is done on the stream, and little is copied. Otherwise each
//! is a snapshot, which the watch's thread waits for, so that a launch never does.

use std::sync::Arc;

use ar_core::device::{Observer, Side, Snapshot, Tap};
use ar_core::sync::lock;
use ar_core::{Error, HostBuffer, Op, Result};
use crossbeam_channel::Sender;
use smallvec::SmallVec;

use super::Trigger;
use super::alarm::Tensor;
use super::run::WatchedRun;
use crate::Plan;
use crate::dump::{Data, Lease, Record};
use crate::observe::RunWatcher;

pub(super) struct Segments {
    pub run: Arc<WatchedRun>,
    pub queue: Sender<Job>,
}

impl RunWatcher for Segments {
    fn observer(&self, plan: &Arc<Plan>) -> Result<Box<dyn Observer>> {
        let segment = Arc::new(Segment { run: self.run.clone(), plan: plan.clone() });
        Ok(Box::new(WatchObserver { segment, queue: self.queue.clone() }))
    }
}

struct Segment {
    run: Arc<WatchedRun>,
    plan: Arc<Plan>,
}

/// Where a copied tensor belongs in its operator's record.
#[derive(Clone, Copy)]
enum Port {
    Input(usize),
    TaskInput { task: usize, slot: usize },
    Output(usize),
}

pub(super) struct Job {
    segment: Arc<Segment>,
    node: usize,
    /// `None` says that the operator's tensors have all been sent.
    tensor: Option<(Port, Box<dyn Snapshot>, Lease)>,
}

impl Job {
    pub fn run(self) {
        let Self { segment, node, tensor } = self;
        let done = match tensor {
            Some((port, snapshot, _lease)) => segment.receive(node, port, snapshot),
            None => segment.finish(node, None),
        };
        let mut state = segment.run.state.lock();
        state.blinded = state.blinded.take().or(done.err());
        state.pending -= 1;
        drop(state);
        segment.run.state.notify();
    }
}

fn copy(bytes: Option<&[u8]>) -> Result<Data> {
    bytes.map(|bytes| HostBuffer::copy_of(bytes).map(Arc::new)).transpose()
}

impl Segment {
    fn inputs(&self, node: usize) -> &[usize] {
        &self.plan.graph.nodes()[node].inputs
    }

    fn outputs(&self, node: usize) -> &[usize] {
        &self.plan.graph.nodes()[self.plan.graph.finisher(node)].outputs
    }

    fn task_inputs(&self, task: usize) -> &[usize] {
        let info = &self.plan.tasks[task];
        &info.tensors[..info.input_count]
    }

    /// The operator that a task is part of, even one that only collects its results.
    fn operator_of(&self, task: usize) -> usize {
        let node = self.plan.program().tasks[task].node;
        node - usize::from(matches!(self.plan.graph.nodes()[node].op, Op::Collect(_)))
    }

    fn read<'a>(&self, tap: Option<&'a dyn Tap>, tensor: usize) -> Option<&'a [u8]> {
        tap?.in_place(self.plan.buffer_of(tensor))
    }

    fn tensor<'a>(
        &'a self,
        value: usize,
        held: Option<&'a Data>,
        tap: Option<&'a dyn Tap>,
    ) -> Option<Tensor<'a>> {
        let held = held.and_then(Option::as_deref).map(|data| &**data);
        Some((self.plan.desc(value), held.or_else(|| self.read(tap, value))?))
    }

    fn store(&self, node: usize, port: Port, data: Data) {
        let open = &mut self.run.state.lock().open;
        let record = open.entry(node).or_insert_with(|| self.run.record_of(&self.plan, node));
        match port {
            Port::Input(index) => record.inputs[index] = data,
            Port::Output(index) => {
                record.outputs.push((*self.plan.desc(self.outputs(node)[index]), data));
            }
            Port::TaskInput { task, slot } => {
                record.task.take_if(|(earlier, _)| *earlier != task);
                let empty = || (task, vec![None; self.task_inputs(task).len()]);
                record.task.get_or_insert_with(empty).1[slot] = data;
            }
        }
    }

    fn receive(&self, node: usize, port: Port, mut snapshot: Box<dyn Snapshot>) -> Result<()> {
        if !snapshot.follows_failure()? {
            self.store(node, port, copy(Some(snapshot.bytes()?))?);
        } else if self.run.state.lock().before_failure.is_none() {
            let history = lock(&self.run.shared.ring).before_one_more();
            self.run.state.lock().before_failure = Some(history);
        }
        Ok(())
    }

    /// Judges an operator, and keeps it if need be. What its record lacks is read through `tap`.
    fn finish(&self, node: usize, tap: Option<&dyn Tap>) -> Result<()> {
        let (run, plan, options) = (&self.run, &self.plan, &self.run.shared.options);
        let mut state = run.state.lock();
        let copied = state.open.get(&node).map_or(0, |record| record.outputs.len());
        if tap.is_none() && copied < self.outputs(node).len() {
            // It has failed, or follows one that has.
            return Ok(());
        }
        let mut record = state.open.remove(&node).unwrap_or_else(|| run.record_of(plan, node));
        drop(state);
        let tensor = |(&value, held)| self.tensor(value, held, tap);
        let inputs = self.inputs(node).iter().zip(record.inputs.iter().map(Some));
        let held = |index: usize| record.outputs.get(index).map(|(_, data)| data);
        let outputs = self.outputs(node).iter().zip((0..).map(held));
        let op = &plan.graph.nodes()[node].op;
        let judge =
            || options.trigger.judge(op, inputs.filter_map(tensor), outputs.filter_map(tensor));
        let wrong =
            run.may_alarm(node).then(judge).flatten().filter(|_| !run.is_ignored(plan, node));
        let is_kept = match options.trigger {
            Trigger::Overflow => false,
            Trigger::Fault => tap.is_none(),
            Trigger::FaultOrNan => true,
        };
        if wrong.is_none() && !is_kept {
            return Ok(());
        }
        let values = self.inputs(node).iter().chain(self.outputs(node));
        let own = values.filter(|&&value| plan.weight_of(value).is_none());
        let fits =
            own.map(|&value| plan.desc(value).bytes()).sum::<usize>() <= options.history_bytes;
        let tap = tap.filter(|_| fits || wrong.is_some());
        self.fill_inputs(&mut record, tap)?;
        for &value in &self.outputs(node)[copied..] {
            record.outputs.push((*plan.desc(value), copy(self.read(tap, value))?));
        }
        run.close(record, wrong);
        Ok(())
    }

    fn fill_inputs(&self, record: &mut Record, tap: Option<&dyn Tap>) -> Result<()> {
        let ports = self.inputs(record.node).iter().zip(&mut record.inputs);
        for (&value, data) in ports.filter(|(_, data)| data.is_none()) {
            *data = copy(self.read(tap, value))?;
        }
        Ok(())
    }

    /// The operator whose task has failed, with that task's inputs and no outputs.
    fn failed(&self, task: usize, tap: Option<&dyn Tap>) -> Result<Record> {
        let (plan, node) = (&self.plan, self.operator_of(task));
        let open = self.run.state.lock().open.remove(&node);
        let closed = || lock(&self.run.shared.ring).find(self.run.id, node);
        let mut record = open.or_else(closed).unwrap_or_else(|| self.run.record_of(plan, node));
        record.outputs.clear();
        self.fill_inputs(&mut record, tap)?;
        let mut copied = record.task.take().filter(|(own, _)| *own == task).unwrap_or_default().1;
        let input = |(slot, &tensor): (usize, &usize)| {
            let port = self.inputs(node).iter().position(|&value| value == tensor);
            match (port, copied.get_mut(slot).and_then(Option::take)) {
                (Some(port), _) => Ok(record.inputs[port].clone()),
                (None, None) => copy(self.read(tap, tensor)),
                (None, data) => Ok(data),
            }
        };
        if plan.program().tasks[task].node == node {
            let inputs = self.task_inputs(task).iter().enumerate().map(input);
            record.task = Some((task, inputs.collect::<Result<_>>()?));
        }
        Ok(record)
    }
}

struct WatchObserver {
    segment: Arc<Segment>,
    queue: Sender<Job>,
}

impl WatchObserver {
    fn send(&self, node: usize, tensor: Option<(Port, Box<dyn Snapshot>, Lease)>) {
        self.segment.run.state.lock().pending += 1;
        // Only a thread that has panicked is gone, and `Watch::finish` reports that.
        if self.queue.send(Job { segment: self.segment.clone(), node, tensor }).is_err() {
            self.segment.run.state.lock().pending -= 1;
        }
    }

    fn take(&self, node: usize, port: Port, tensor: usize, tap: &dyn Tap) -> Result<()> {
        let Segment { run, plan } = &*self.segment;
        let (buffer, bytes) = (plan.buffer_of(tensor), plan.desc(tensor).bytes());
        if let Some(bytes) = tap.in_place(buffer) {
            self.segment.store(node, port, copy(Some(bytes))?);
        } else {
            let lease = run.shared.staging.lease(bytes);
            self.send(node, Some((port, tap.snapshot(buffer, 0..bytes)?, lease)));
        }
        Ok(())
    }

    fn before(&self, task: usize, is_in_place: bool, tap: &dyn Tap) -> Result<()> {
        let (segment, plan) = (&self.segment, &self.segment.plan);
        let node = plan.program().tasks[task].node;
        if segment.operator_of(task) != node {
            return Ok(());
        }
        let (inputs, op) = (segment.inputs(node), &plan.graph.nodes()[node].op);
        let mut wanted = SmallVec::<[_; 4]>::new();
        if plan.program().starts_node(task) {
            let outlasts = |port| {
                is_in_place && plan.graph.finisher(node) == node && !op.in_place().contains(&port)
            };
            let ports = inputs.iter().enumerate().filter(|&(port, _)| !outlasts(port));
            wanted.extend(ports.map(|(port, &value)| (Port::Input(port), value)));
        }
        if !is_in_place && segment.run.shared.options.trigger != Trigger::Overflow {
            let slots = segment.task_inputs(task).iter().enumerate();
            let others = slots.filter(|(_, tensor)| !inputs.contains(tensor));
            wanted.extend(others.map(|(slot, &tensor)| (Port::TaskInput { task, slot }, tensor)));
        }
        wanted.retain(|(_, tensor)| plan.weight_of(*tensor).is_none());
        wanted.into_iter().try_for_each(|(port, tensor)| self.take(node, port, tensor, tap))
    }

    fn after(&self, task: usize, is_in_place: bool, tap: &dyn Tap) -> Result<()> {
        let (segment, plan) = (&self.segment, &self.segment.plan);
        let node = segment.operator_of(task);
        let is_last = plan.graph.finisher(node) == plan.program().tasks[task].node;
        if !is_last || !plan.program().ends_node(task) {
            return Ok(());
        }
        if is_in_place {
            return segment.finish(node, Some(tap));
        }
        for (port, &value) in segment.outputs(node).iter().enumerate() {
            self.take(node, Port::Output(port), value, tap)?;
        }
        self.send(node, None);
        Ok(())
    }
}

impl Observer for WatchObserver {
    fn observe(&self, task: usize, side: Side, tap: &dyn Tap) {
        let mut buffers = self.segment.plan.program().args_of(task).iter().flat_map(|x| x.buffer);
        let is_in_place = buffers.next().is_some_and(|buffer| tap.in_place(buffer).is_some());
        let seen = match side {
            Side::Before => self.before(task, is_in_place, tap),
            Side::After => self.after(task, is_in_place, tap),
        };
        if let Err(error) = seen {
            self.segment.run.state.lock().blinded.get_or_insert(error);
        }
    }

    fn end(&self, failure: Option<&Error>, at_fault: Option<&dyn Tap>) -> Result<()> {
        let run = &self.segment.run;
        drop(run.state.wait_until(|state| state.pending == 0, None));
        let failed = failure.and_then(Error::task).map(|task| self.segment.failed(task, at_fault));
        run.conclude(failure, failed.and_then(Result::ok))
    }
}
