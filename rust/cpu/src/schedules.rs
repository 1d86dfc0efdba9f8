//! Streams, events, observers and dependent runs, under many of shuttle's interleavings.

use std::sync::{Arc, Mutex};

use ar_core::device::{Bound, Dependency, Kernel, Launch, Observer, Pace, Run, Side, Tap};
use ar_core::program::{Program, Region, Task};
use ar_core::sync::lock;
use ar_core::sync::shuttle::scheduler::RandomScheduler;
use ar_core::sync::shuttle::{Config, Runner, thread};
use ar_core::{DeviceMemory, Error, Result, ensure};

use crate::Cpu;
use crate::kernel::CpuKernel;
use crate::lanes::CpuExecutable;
use crate::run::CpuRun;

/// Each task's stream and waits.
const TASKS: [(usize, &[usize]); 7] =
    [(0, &[]), (1, &[0]), (2, &[0]), (0, &[]), (2, &[1]), (1, &[]), (0, &[4, 5])];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Saw(usize, Side),
    Ended,
    Released,
}

/// Every run's events, with the run's number.
type Log = Arc<Mutex<Vec<(usize, Event)>>>;

struct Witness(usize, Log);

impl Observer for Witness {
    fn observe(&self, task: usize, side: Side, _: &dyn Tap) {
        lock(&self.1).push((self.0, Event::Saw(task, side)));
        thread::yield_now();
    }

    fn end(&self, _: Option<&Error>, _: Option<&dyn Tap>) -> Result<()> {
        lock(&self.1).push((self.0, Event::Ended));
        Ok(())
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        lock(&self.1).push((self.0, Event::Released));
    }
}

struct NoMemory;

impl Bound for NoMemory {
    fn bases(&self) -> &[usize] {
        &[0]
    }

    fn device(&self) -> &dyn DeviceMemory {
        &Cpu
    }

    fn is_pinned(&self, _: usize) -> bool {
        false
    }

    fn blame(&self, task: usize, error: Error) -> Error {
        error.at_task(task, Default::default())
    }
}

fn launch(
    number: usize,
    failing: Option<usize>,
    after: Vec<Dependency>,
    log: &Log,
) -> Arc<dyn Run> {
    let task = |(node, &(stream, waits)): (usize, &(usize, &[usize]))| Task {
        node,
        stream,
        args: 0..0,
        waits: waits.to_vec(),
    };
    let (tasks, regions) =
        (TASKS.iter().enumerate().map(task).collect(), vec![(Region::Workspace, 0)]);
    let program = Program { tasks, args: Vec::new(), regions, stream_count: 3 };
    let kernel = |task| -> Kernel {
        let body = move |_: &mut crate::kernel::Args| {
            ensure!(failing != Some(task), "it fails");
            Ok(())
        };
        Arc::new(CpuKernel { body: Box::new(body), cost: 0, needs_run: false })
    };
    let executable = CpuExecutable::new(Arc::new(program), (0..TASKS.len()).map(kernel).collect());
    let launch = Launch {
        bound: Arc::new(NoMemory),
        after,
        observer: Some(Box::new(Witness(number, log.clone()))),
        profiler: None,
        pace: Pace::Background,
        lifeline: None,
        results: None,
    };
    // SAFETY: no task has an argument, and each lane gets a thread.
    let run = Arc::new(unsafe { CpuRun::new(Arc::new(executable.unwrap()), launch, false) });
    for lane in 0..3 {
        let run = run.clone();
        thread::spawn(move || run.run_lane(lane));
    }
    run
}

fn two_runs(failing: Option<usize>, reads_results: bool) {
    let log = Log::default();
    let first = launch(0, failing, Vec::new(), &log);
    let second = launch(1, None, vec![Dependency { run: first.clone(), reads_results }], &log);
    assert_eq!(second.wait().is_err(), failing.is_some() && reads_results);
    assert_eq!(first.wait().err().and_then(|error| error.task()), failing);

    let log = lock(&log);
    assert!(log.is_sorted_by_key(|&(run, _)| run), "the runs overlap: {log:?}");
    for run in 0..2 {
        let events: Vec<_> = log.iter().filter(|x| x.0 == run).map(|x| x.1).collect();
        assert!(events.ends_with(&[Event::Ended, Event::Released]));
        let place = |task, side| events.iter().position(|&event| event == Event::Saw(task, side));
        for (task, &(stream, waits)) in TASKS.iter().enumerate() {
            let Some(start) = place(task, Side::Before) else {
                assert!(failing.is_some() && (run == 0 || reads_results), "task {task} never ran");
                continue;
            };
            let in_stream = (0..task).filter(|&earlier| TASKS[earlier].0 == stream);
            for earlier in in_stream.chain(waits.iter().copied()) {
                assert!(place(earlier, Side::After).is_some_and(|end| end < start), "{events:?}");
            }
        }
    }
}

#[test]
fn tasks_keep_their_order_and_runs_end_once_whatever_fails() {
    for failing in (0..TASKS.len()).map(Some).chain([None]) {
        for reads_results in [false, true] {
            let runner = Runner::new(RandomScheduler::new_from_seed(0, 500), Config::new());
            runner.run(move || two_runs(failing, reads_results));
        }
    }
}
