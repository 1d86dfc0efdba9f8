//! One run's part of a step folder.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ar_core::sync::lock;
use ar_core::{Error, Result};
use ar_formats::files::{PendingFile, create_folders};
use ar_formats::mark::Mark;
use ar_formats::statistics::Statistics;
use ar_formats::tree::{Entry, INDEX_FILE, INDEX_HEADER};

use super::operator_file::OperatorFile;
use super::schedule::Schedule;
use super::selection::Content;
use super::session::Session;

/// Its rows join the index when its last file is done.
pub(super) struct Step {
    pub session: Arc<Session>,
    process: String,
    number: u64,
    folder: PathBuf,
    mark: Mark,
    entry_count: usize,
    /// GE's files, by node.
    operators: Mutex<HashMap<usize, Arc<OperatorFile>>>,
    recorded: Mutex<Recorded>,
}

#[derive(Default)]
struct Recorded {
    /// With their places in the index.
    rows: Vec<(usize, String)>,
    tensors: usize,
    bytes: u64,
}

impl Step {
    pub fn begin(
        session: Arc<Session>,
        process: String,
        number: u64,
        folder: PathBuf,
        entry_count: usize,
    ) -> Result<Self> {
        let (mark, (operators, recorded)) = (Mark::set(&folder)?, Default::default());
        Ok(Self { session, process, number, folder, mark, entry_count, operators, recorded })
    }

    pub fn add_topology(&self, schedule: &Schedule) -> Result<()> {
        self.session.add_topology(schedule, self.number)
    }

    /// The full path of a file, whose folder then exists.
    pub fn prepare(&self, relative: &str) -> Result<PathBuf> {
        let path = self.folder.join(relative);
        create_folders(path.parent().unwrap_or(&self.folder)).map(|()| path)
    }

    pub fn add_row(&self, place: usize, entry: &Entry, statistics: &Statistics, written: usize) {
        let content = self.session.selection.content;
        let statistics = (content != Content::Descriptors).then_some(statistics);
        let row = entry.row(&self.process, self.number, statistics, content != Content::Statistics);
        lock(&self.recorded).rows.push((place, row));
        self.count_tensor(written);
    }

    pub fn count_tensor(&self, written: usize) {
        let mut recorded = lock(&self.recorded);
        recorded.tensors += 1;
        recorded.bytes += written as u64;
    }

    pub fn operator_file(&self, node: usize) -> Arc<OperatorFile> {
        lock(&self.operators).entry(node).or_insert_with(|| Arc::new(OperatorFile::new())).clone()
    }

    fn write_index(&self) -> Result<()> {
        let Recorded { mut rows, tensors, bytes } = std::mem::take(&mut *lock(&self.recorded));
        rows.sort_unstable_by_key(|&(place, _)| place);
        let path = self.folder.join(INDEX_FILE);
        let mut summary = lock(&self.session.summary);
        summary.runs += 1;
        summary.tensors += tensors as u64;
        summary.bytes += bytes;
        if self.session.selection.as_ge {
            return Ok(());
        }
        let mut index = match fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => INDEX_HEADER.to_owned(),
            others_rows => others_rows.map_err(|cause| Error::io("read", &path, cause))?,
        };
        index.extend(rows.into_iter().map(|(_, row)| row));
        PendingFile::holding(&path, &[index.as_bytes()])?.replace()
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        let is_whole = lock(&self.recorded).tensors == self.entry_count;
        // Other tools know no marks, and to them an index would make the step look whole.
        if self.session.check().is_ok() {
            self.session.record(self.write_index());
        }
        match self.session.failure() {
            // Only once, since each reason takes a block of a disk that may be short of them.
            Some(failure) => {
                self.session.explained.call_once(|| self.mark.explain(&failure.to_string()))
            }
            None if is_whole => self.session.record(self.mark.clear()),
            None => self.mark.explain("a run failed, or was interrupted"),
        }
    }
}
