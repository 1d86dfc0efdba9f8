//! Which task happens before which, and the fewest waits that make it so.
//!
//! A *clock* holds, for each stream, one more than the index of the last task on that stream that
//! is known to have finished; 0 if there is none.

use crate::Workload;

/// One clock per row.
struct Clocks {
    streams: usize,
    ticks: Vec<usize>,
}

impl Clocks {
    fn new(rows: usize, streams: usize) -> Self {
        Self { streams, ticks: vec![0; rows * streams] }
    }

    fn row(&self, row: usize) -> &[usize] {
        &self.ticks[row * self.streams..][..self.streams]
    }

    fn row_mut(&mut self, row: usize) -> &mut [usize] {
        &mut self.ticks[row * self.streams..][..self.streams]
    }
}

fn merge(clock: &mut [usize], other: &[usize]) {
    for (tick, &other) in clock.iter_mut().zip(other) {
        *tick = other.max(*tick);
    }
}

pub(crate) struct Order {
    /// For each task, the tasks on other streams that it waits for.
    pub waits: Vec<Vec<usize>>,
    /// For each task, what has finished when it starts.
    at_start: Clocks,
    /// For each buffer, its last use on each stream.
    last_use: Clocks,
    tasks_on: Vec<Vec<usize>>,
}

impl Order {
    /// Keeps every read, write and overwrite of a buffer in program order. The waits are the
    /// transitive reduction of those constraints: each is needed, and none orders anything else.
    pub fn of(workload: &Workload) -> Self {
        let streams = workload.stream_count;
        let mut order = Self {
            waits: Vec::with_capacity(workload.steps.len()),
            at_start: Clocks::new(workload.steps.len(), streams),
            last_use: Clocks::new(workload.buffers.len(), streams),
            tasks_on: vec![Vec::new(); streams],
        };
        let mut last_writer: Vec<Option<usize>> = vec![None; workload.buffers.len()];
        let mut stream_clocks = Clocks::new(streams, streams);
        let mut needed = vec![0; streams];
        for (task, step) in workload.steps.iter().enumerate() {
            // Empty buffers have no bytes to race over.
            let uses = workload.uses_of(step).iter();
            let uses = uses.filter(|&&(_, buffer)| workload.buffers[buffer].size > 0);
            needed.fill(0);
            for &(role, buffer) in uses.clone() {
                if role.writes() {
                    merge(&mut needed, order.last_use.row(buffer));
                } else if let Some(writer) = last_writer[buffer] {
                    let tick = &mut needed[workload.steps[writer].stream];
                    *tick = (writer + 1).max(*tick);
                }
            }
            let clock = stream_clocks.row_mut(step.stream);
            let mut waits = Vec::new();
            // Latest first: a wait can only make waits for earlier tasks redundant.
            while let Some(stream) =
                (0..streams).filter(|&s| needed[s] > clock[s]).max_by_key(|&s| needed[s])
            {
                let awaited = needed[stream] - 1;
                merge(clock, order.at_start.row(awaited));
                clock[stream] = awaited + 1;
                waits.push(awaited);
            }
            order.waits.push(waits);
            order.at_start.row_mut(task).copy_from_slice(clock);
            order.tasks_on[step.stream].push(task);
            clock[step.stream] = task + 1;
            for &(role, buffer) in uses {
                order.last_use.row_mut(buffer)[step.stream] = task + 1;
                if role.writes() {
                    last_writer[buffer] = Some(task);
                }
            }
        }
        order
    }

    /// For each stream, the index from which all its tasks start after every use of `buffer`.
    pub fn free_from(&self, buffer: usize) -> impl Iterator<Item = usize> {
        let last_use = self.last_use.row(buffer);
        let in_program_order = last_use.iter().copied().max().unwrap_or(0);
        self.tasks_on.iter().map(move |tasks| {
            if last_use.len() == 1 {
                return in_program_order;
            }
            let overlaps = |&task: &usize| {
                self.at_start.row(task).iter().zip(last_use).any(|(done, used)| done < used)
            };
            let last_overlapping = tasks[..tasks.partition_point(overlaps)].last();
            last_overlapping.map_or(0, |task| task + 1).max(in_program_order)
        })
    }
}
