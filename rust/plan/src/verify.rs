//! Checks a finished program by playing it against a shadow of its memory.
//!
//! This shares no logic with the planner: it sees only streams, waits and byte ranges, and derives
//! the order between tasks backwards where the planner derives it forwards.

use std::collections::BTreeMap;
use std::ops::Range;

use ar_core::program::{Arg, Program, Region};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The task and this earlier one may run at once, and at least one of them writes.
    Unordered(usize),
    /// The task reads a tensor that this earlier one has overwritten with another.
    Overwritten(usize),
    /// The task reads bytes that nothing has written.
    Unwritten,
    /// Two of the task's own arguments overlap, and it writes one of them.
    SelfOverlap,
    /// The task writes an input or a weight.
    ReadOnly,
    OutOfRange,
    /// A tensor in the workspace does not start on a 512-byte boundary.
    Misaligned,
    /// The task waits for one that does not come before it.
    WaitsForLater(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub task: usize,
    pub fault: Fault,
    pub region: Region,
    pub bytes: Range<usize>,
}

impl Violation {
    /// One sentence, with each task called by `name`.
    pub fn describe(&self, name: impl Fn(usize) -> String) -> String {
        let task = name(self.task);
        let bytes = format!("bytes {:?} of the {}", self.bytes, self.region);
        match self.fault {
            Fault::Unordered(other) => {
                format!("{} and {task} overlap in {bytes}, and nothing orders them", name(other))
            }
            Fault::Overwritten(other) => {
                format!("{} overwrites {bytes} before {task} has read them", name(other))
            }
            Fault::Unwritten => format!("{task} reads {bytes}, which nothing has written"),
            Fault::SelfOverlap => format!("two arguments of {task} overlap in {bytes}"),
            Fault::ReadOnly => format!("{task} writes {bytes}, which is read-only"),
            Fault::OutOfRange => format!("{task} uses {bytes}, which is shorter than that"),
            Fault::Misaligned => format!("{task} uses {bytes}, which are misaligned"),
            Fault::WaitsForLater(other) => format!("{task} waits for the later {}", name(other)),
        }
    }
}

/// For each task and stream, the first task on that stream that is sure to start after it.
struct Reach {
    streams: usize,
    first_after: Vec<usize>,
}

impl Reach {
    fn of(program: &Program) -> Result<Self, Violation> {
        let streams = program.stream_count;
        let mut reach =
            Self { streams, first_after: vec![usize::MAX; program.tasks.len() * streams] };
        let mut next_on = vec![None; streams];
        for (index, task) in program.tasks.iter().enumerate().rev() {
            if let Some(next) = next_on[task.stream].replace(index) {
                reach.add_edge(index, next, task.stream);
            }
            for &awaited in &task.waits {
                if awaited >= index {
                    let fault = Fault::WaitsForLater(awaited);
                    return Err(Violation {
                        task: index,
                        fault,
                        region: Region::Workspace,
                        bytes: 0..0,
                    });
                }
                reach.add_edge(awaited, index, task.stream);
            }
        }
        Ok(reach)
    }

    fn add_edge(&mut self, from: usize, to: usize, to_stream: usize) {
        for stream in 0..self.streams {
            let via =
                if stream == to_stream { to } else { self.first_after[to * self.streams + stream] };
            let first = &mut self.first_after[from * self.streams + stream];
            *first = via.min(*first);
        }
    }

    fn precedes(&self, earlier: usize, later: usize, later_stream: usize) -> bool {
        self.first_after[earlier * self.streams + later_stream] <= later
    }
}

/// The history of a run of bytes.
#[derive(Clone)]
struct Span {
    end: usize,
    /// The last task to write them, and the buffer that it wrote.
    written: Option<(usize, Option<usize>)>,
    /// Each stream's last reader since then.
    readers: Vec<usize>,
}

/// One region's spans by their start. They tile the region.
struct Shadow(BTreeMap<usize, Span>);

impl Shadow {
    fn new(size: usize) -> Self {
        Self([(0, Span { end: size, written: None, readers: Vec::new() })].into())
    }

    fn split_at(&mut self, at: usize) {
        if let Some((_, span)) = self.0.range_mut(..at).next_back()
            && span.end > at
        {
            let tail = span.clone();
            span.end = at;
            self.0.insert(at, tail);
        }
    }

    /// Plays one access, and returns the first fault with the bytes that it concerns.
    fn touch(
        &mut self,
        program: &Program,
        reach: &Reach,
        task: usize,
        arg: &Arg,
    ) -> Result<(), (Fault, Range<usize>)> {
        let (bytes, writes) = (arg.offset..arg.offset + arg.len, arg.role.writes());
        let stream = program.tasks[task].stream;
        let starts_empty = matches!(
            program.regions[arg.region].0,
            Region::Workspace | Region::Output(_) | Region::Kept(_)
        );
        let play = |start: usize, span: &mut Span| {
            let fault = |fault| Err((fault, start..span.end));
            let writer = span.written.map(|(writer, _)| writer);
            let readers = if writes { &span.readers[..] } else { &[] };
            for &other in writer.iter().chain(readers) {
                if other == task {
                    return fault(Fault::SelfOverlap);
                } else if !reach.precedes(other, task, stream) {
                    return fault(Fault::Unordered(other));
                }
            }
            match span.written {
                _ if writes => {}
                None if starts_empty => return fault(Fault::Unwritten),
                Some((writer, held)) if held != arg.buffer => {
                    return fault(Fault::Overwritten(writer));
                }
                _ => {}
            }
            span.readers.retain(|&other| !writes && program.tasks[other].stream != stream);
            if writes {
                (span.written, span.end) = (Some((task, arg.buffer)), bytes.end);
            } else {
                span.readers.push(task);
            }
            Ok(())
        };
        // Most accesses are to exactly what an earlier one wrote.
        if let Some(span) = self.0.get_mut(&bytes.start).filter(|span| span.end == bytes.end) {
            return play(bytes.start, span);
        }
        self.split_at(bytes.start);
        self.split_at(bytes.end);
        self.0.range_mut(bytes.clone()).try_for_each(|(&start, span)| play(start, span))?;
        // The first piece now spans the whole write.
        if writes {
            self.0.extract_if(bytes.start + 1..bytes.end, |_, _| true).for_each(drop);
        }
        Ok(())
    }
}

/// Succeeds only if every interleaving of the streams gives the results of program order.
pub fn verify(program: &Program) -> Result<(), Violation> {
    let reach = Reach::of(program)?;
    let mut shadows: Vec<Option<Shadow>> = program.regions.iter().map(|_| None).collect();
    for task in 0..program.tasks.len() {
        for arg in program.args_of(task) {
            let (region, size) = program.regions[arg.region];
            let violation = |(fault, bytes)| Violation { task, fault, region, bytes };
            let whole = |fault| violation((fault, arg.offset..arg.offset.saturating_add(arg.len)));
            let read_only = matches!(
                region,
                Region::Input(_) | Region::Weight(_) | Region::Carried(_) | Region::Tiling(_)
            );
            if arg.offset.checked_add(arg.len).is_none_or(|end| end > size) {
                return Err(whole(Fault::OutOfRange));
            } else if region == Region::Workspace && arg.offset % 512 != 0 {
                return Err(whole(Fault::Misaligned));
            } else if read_only && arg.role.writes() {
                return Err(whole(Fault::ReadOnly));
            } else if !read_only && arg.len > 0 {
                let shadow = shadows[arg.region].get_or_insert_with(|| Shadow::new(size));
                shadow.touch(program, &reach, task, arg).map_err(violation)?;
            }
        }
    }
    Ok(())
}
