//! Orders runs and host copies that touch the same memory.
//!
//! It goes by address, so two tensors that view one array are ordered too.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use ar_core::device::Run;
use ar_core::sync::{Monitor, lock};
use ar_core::task::is_in_operator;
use ar_core::{PerProcess, Result, ensure};
use smallvec::SmallVec;

/// Launching waits beyond this many unfinished runs, which bounds the memory that they hold.
const MAX_IN_FLIGHT: usize = 64;

type Spans = SmallVec<[Range<usize>; 8]>;

/// The addresses that something reads and writes. Each list is ordered by start.
#[derive(Clone, Default)]
pub(crate) struct Footprint {
    reads: Spans,
    writes: Spans,
}

fn intersect(a: &[Range<usize>], b: &[Range<usize>]) -> bool {
    let (mut a, mut b) = (a, b);
    while let ([x, rest_a @ ..], [y, rest_b @ ..]) = (a, b) {
        if x.end <= y.start {
            a = rest_a;
        } else if y.end <= x.start {
            b = rest_b;
        } else {
            return true;
        }
    }
    false
}

impl Footprint {
    /// From each range and whether it is written.
    pub fn new(uses: impl IntoIterator<Item = (Range<usize>, bool)>) -> Self {
        let mut footprint = Self::default();
        for (span, written) in uses.into_iter().filter(|(span, _)| !span.is_empty()) {
            if written { &mut footprint.writes } else { &mut footprint.reads }.push(span);
        }
        footprint.reads.sort_unstable_by_key(|span| span.start);
        footprint.writes.sort_unstable_by_key(|span| span.start);
        footprint
    }

    /// Whether a written range overlaps any other.
    pub fn overlaps_itself(&self) -> bool {
        self.writes.windows(2).any(|pair| pair[0].end > pair[1].start)
            || intersect(&self.reads, &self.writes)
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        intersect(&self.writes, &other.writes)
            || intersect(&self.writes, &other.reads)
            || intersect(&self.reads, &other.writes)
    }
}

/// The runs that have been launched and may not have ended, oldest first.
///
/// Its lock is held only to read or change these lists: never while a device works or is awaited.
#[derive(Default)]
struct Timeline {
    runs: VecDeque<(Arc<dyn Run>, Arc<Footprint>)>,
    claims: Vec<Arc<Claim>>,
}

struct Claim {
    owner: ThreadId,
    footprint: Footprint,
    /// Whether its owner goes on to make other claims while it holds this one.
    is_lasting: bool,
    released: Monitor<bool>,
}

/// Keeps other threads off some memory until it is dropped.
pub(crate) struct Reservation(Arc<Claim>);

thread_local! {
    /// The last claim's allocation, for the next one.
    static SPARE: Cell<Option<Arc<Claim>>> = const { Cell::new(None) };
}

impl Reservation {
    /// For the time between the segments of a run too.
    pub fn for_whole_run(footprint: Footprint) -> Self {
        Self::under(Timeline::lock_unreserved(&footprint), footprint, true)
    }

    /// For a copy or a plain call. It waits for the runs that conflict with it.
    pub fn for_host(footprint: Footprint) -> Self {
        let timeline = Timeline::lock_unreserved(&footprint);
        let earlier = timeline.conflicting(&footprint);
        let reservation = Self::under(timeline, footprint, false);
        earlier.iter().for_each(|run| drop(run.wait()));
        reservation
    }

    /// For submitting a run, with the runs that it has to follow. It waits for room.
    pub fn for_launch(footprint: &Footprint) -> (Self, Vec<Arc<dyn Run>>) {
        loop {
            let timeline = Timeline::lock_unreserved(footprint);
            if timeline.runs.len() < MAX_IN_FLIGHT {
                let earlier = timeline.conflicting(footprint);
                return (Self::under(timeline, footprint.clone(), false), earlier);
            }
            let oldest = timeline.runs[0].0.clone();
            drop(timeline);
            oldest.wait().ok();
        }
    }

    /// From now on the run keeps others in order.
    pub fn hand_over(self, run: Arc<dyn Run>, footprint: Arc<Footprint>) {
        Timeline::lock().runs.push_back((run, footprint));
    }

    fn under(mut timeline: MutexGuard<Timeline>, footprint: Footprint, is_lasting: bool) -> Self {
        let (mut spare, released) = (SPARE.take(), Monitor::new(false));
        let claim = match spare.as_mut().and_then(Arc::get_mut) {
            Some(unused) => {
                *unused = Claim { owner: unused.owner, footprint, is_lasting, released };
                spare.expect("it was just changed")
            }
            None => {
                Arc::new(Claim { owner: thread::current().id(), footprint, is_lasting, released })
            }
        };
        timeline.claims.push(claim.clone());
        Self(claim)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        Timeline::lock().claims.retain(|claim| !Arc::ptr_eq(claim, &self.0));
        *self.0.released.lock() = true;
        self.0.released.notify();
        SPARE.set(Some(self.0.clone()));
    }
}

static TIMELINE: PerProcess<Mutex<Timeline>> = PerProcess::new();

/// Waits for the runs that write any of these bytes of the host's, before the host reads them.
pub fn await_writes(span: Range<usize>) {
    // An operator's own views are ready, though the run that they are part of has not ended.
    if !is_in_operator() {
        drop(Reservation::for_host(Footprint::new([(span, false)])));
    }
}

pub(crate) fn check_not_in_operator() -> Result<()> {
    ensure!(
        !is_in_operator(),
        "an operator's execute cannot start or wait for device work, because its own run is waiting for it"
    );
    Ok(())
}

/// Waits for every run that has been launched.
pub fn drain() {
    if is_in_operator() {
        return;
    }
    let runs: Vec<_> = Timeline::lock().runs.iter().map(|(run, _)| run.clone()).collect();
    runs.iter().for_each(|run| drop(run.wait()));
}

impl Timeline {
    fn lock() -> MutexGuard<'static, Self> {
        let mut timeline = lock(TIMELINE.get());
        timeline.runs.retain(|(run, _)| !run.has_ended());
        timeline
    }

    /// Locks once no other thread has reserved any of `footprint`.
    ///
    /// A thread with a lasting claim has had its turn, and waits only for brief claims. Their owners
    /// wait only for runs, which need no claim to end. So no two threads wait for each other.
    fn lock_unreserved(footprint: &Footprint) -> MutexGuard<'static, Self> {
        loop {
            let timeline = Self::lock();
            let is_own = |claim: &Arc<Claim>| claim.owner == thread::current().id();
            let blocks = |claim: &&Arc<Claim>| {
                claim.footprint.conflicts_with(footprint)
                    && !is_own(claim)
                    && !(claim.is_lasting && timeline.claims.iter().any(is_own))
            };
            let Some(claim) = timeline.claims.iter().find(blocks).cloned() else { return timeline };
            drop(timeline);
            drop(claim.released.wait_until(|released| *released, None));
        }
    }

    fn conflicting(&self, footprint: &Footprint) -> Vec<Arc<dyn Run>> {
        let runs = self.runs.iter().filter(|(_, other)| other.conflicts_with(footprint));
        runs.map(|(run, _)| run.clone()).collect()
    }
}
