//! One tensor on its way to disk: written once, in chunks, then linked wherever else it appears.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ar_core::Result;
use ar_core::sync::lock;
use ar_formats::binfile::Head;
use ar_formats::files::{PendingFile, link_or_copy};
use ar_formats::statistics::Statistics;

use super::schedule::Capture;
use super::session::Step;
use super::writers::CHUNK_BYTES;

/// The files that a capture becomes in one run.
#[derive(Clone)]
pub(super) struct Placement {
    pub step: Arc<Step>,
    pub capture: Arc<Capture>,
}

impl Placement {
    /// An empty tensor has one, so that it gets its file too.
    pub fn chunk_count(&self) -> usize {
        self.capture.desc.bytes().div_ceil(CHUNK_BYTES).max(1)
    }
}

#[derive(Default)]
pub(super) struct TensorFile(Mutex<State>);

#[derive(Default)]
struct State {
    pending: Option<(PendingFile, PathBuf)>,
    /// The figures of each chunk written so far, with its number.
    chunks: Vec<(usize, Statistics)>,
    /// Later uses of a weight that were queued before it was whole.
    waiting: Vec<Placement>,
    /// The file to link to, once it is whole.
    stored: Option<(PathBuf, Statistics)>,
}

impl TensorFile {
    /// Chunks may arrive in any order. The last one completes the file.
    pub fn write_chunk(&self, placement: &Placement, number: usize, bytes: &[u8]) -> Result<()> {
        let Placement { step, capture } = placement;
        let (header, statistics) =
            (Head::from(&capture.desc).text(), Statistics::of(capture.desc.dtype(), bytes));
        let (place, entry) = &capture.entries[0];
        let mut state = lock(&self.0);
        let (file, path) = match state.pending.take() {
            Some(pending) => pending,
            None => {
                let path = step.prepare(&entry.path)?;
                let file = PendingFile::create(&path, header.len() + capture.desc.bytes())?;
                file.write_at(0, header.as_bytes())?;
                (file, path)
            }
        };
        file.write_at(header.len() + number * CHUNK_BYTES, bytes)?;
        state.chunks.push((number, statistics));
        if state.chunks.len() < placement.chunk_count() {
            state.pending = Some((file, path));
            return Ok(());
        }
        file.commit()?;
        // Summed in order, so that the figures do not depend on the writers' timing.
        state.chunks.sort_unstable_by_key(|&(number, _)| number);
        let total =
            state.chunks.drain(..).fold(Statistics::default(), |sum, (_, part)| sum.merge(part));
        step.add_row(*place, entry, &total, capture.desc.bytes());
        state.stored = Some((path, total));
        state.link(placement, 1)?;
        std::mem::take(&mut state.waiting).iter().try_for_each(|waiting| state.link(waiting, 0))
    }

    /// Gives the tensor more names, now or as soon as it is whole.
    pub fn link(&self, placement: &Placement) -> Result<()> {
        lock(&self.0).link(placement, 0)
    }

    /// Lets go of an unfinished file and of the steps that wait for it.
    pub fn abandon(&self) {
        drop(std::mem::take(&mut *lock(&self.0)));
    }
}

impl State {
    fn link(&mut self, placement: &Placement, skip: usize) -> Result<()> {
        let Some((source, statistics)) = &mut self.stored else {
            self.waiting.push(placement.clone());
            return Ok(());
        };
        let Placement { step, capture } = placement;
        for (place, entry) in &capture.entries[skip..] {
            let path = step.prepare(&entry.path)?;
            let mut written = 0;
            if !link_or_copy(source, &path)? {
                // A file that has run out of links hands over to its copy.
                (*source, written) = (path, capture.desc.bytes());
            }
            step.add_row(*place, entry, statistics, written);
        }
        Ok(())
    }
}
