//! One run's part of a step folder.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ar_core::sync::lock;
use ar_core::{Error, Result};
use ar_formats::files::{PendingFile, create_folders};
use ar_formats::mark::Mark;
use ar_formats::statistics::Statistics;
use ar_formats::tree::{Entry, INDEX_FILE, INDEX_HEADER, LIST_FOLDER, LIST_HEADER};

use super::operator_file::OperatorFile;
use super::schedule::{Order, Schedule};
use super::selection::Content;
use super::session::Session;

/// Its rows join the index when its last file is done.
pub(super) struct Step {
    pub session: Arc<Session>,
    process: String,
    number: u64,
    folder: PathBuf,
    mark: Mark,
    /// GE's files, by node.
    operators: Mutex<HashMap<usize, Arc<OperatorFile>>>,
    recorded: Mutex<Recorded>,
    /// Why it is not whole, if its writer knows.
    pub failure: Option<String>,
}

#[derive(Default)]
struct Recorded {
    /// With their places in the index.
    rows: Vec<(Order, String)>,
    tensors: usize,
    /// How many tensors a whole run has, as far as its segments have begun.
    expected: usize,
    /// The schedule of the last segment, once that has begun.
    last: Option<Arc<Schedule>>,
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
        let (mark, operators) = (Mark::set(&folder)?, Mutex::default());
        let recorded = Mutex::new(Recorded { expected: entry_count, ..Recorded::default() });
        Ok(Self { session, process, number, folder, mark, operators, recorded, failure: None })
    }

    pub fn add_segment(&self, schedule: &Arc<Schedule>, is_last: bool) -> Result<()> {
        lock(&self.recorded).expected += schedule.task_entry_count;
        if !is_last || self.session.selection.as_ge {
            return Ok(());
        }
        lock(&self.recorded).last = Some(schedule.clone());
        self.session.add_topology(schedule, self.number)
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// Writes a file that is no tensor.
    pub fn write_file(&self, relative: &str, contents: &[u8]) -> Result<()> {
        PendingFile::holding(&self.prepare(relative)?, &[contents])?.commit()
    }

    /// The full path of a file, whose folder then exists.
    pub fn prepare(&self, relative: &str) -> Result<PathBuf> {
        let path = self.folder.join(relative);
        create_folders(path.parent().unwrap_or(&self.folder)).map(|()| path)
    }

    pub fn add_row(&self, place: Order, entry: &Entry, statistics: &Statistics, written: usize) {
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
        let Recorded { mut rows, tensors, expected, last, bytes } =
            std::mem::take(&mut *lock(&self.recorded));
        rows.sort_unstable_by_key(|&(place, _)| place);
        let mut summary = lock(&self.session.summary);
        summary.runs += 1;
        summary.tensors += tensors as u64;
        summary.bytes += bytes;
        if self.session.selection.as_ge {
            return Ok(());
        }
        if let Some(schedule) =
            last.filter(|last| last.selection.operator_list && tensors == expected)
        {
            let folder = self.session.root().join(LIST_FOLDER).join(std::process::id().to_string());
            create_folders(&folder)?;
            let path = folder.join(format!("operation_tensors_{}.csv", self.number));
            let cases = schedule.cases.iter();
            extend_table(&path, LIST_HEADER, |known| {
                cases
                    .zip(known + 1..)
                    .map(|(case, n)| case.row(n, &self.process, self.number))
                    .collect()
            })?;
        }
        let rows = |_| rows.into_iter().map(|(_, row)| row).collect();
        extend_table(&self.folder.join(INDEX_FILE), INDEX_HEADER, rows)
    }
}

/// Runners share a step's tables. `rows` is told how many are there already.
fn extend_table(path: &Path, header: &str, rows: impl FnOnce(usize) -> String) -> Result<()> {
    let known = match fs::read_to_string(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => header.to_owned(),
        others_rows => others_rows.map_err(|cause| Error::io("read", path, cause))?,
    };
    let rows = rows(known.lines().skip(1).count());
    PendingFile::holding(path, &[known.as_bytes(), rows.as_bytes()])?.replace()
}

impl Drop for Step {
    fn drop(&mut self) {
        let is_whole = {
            let recorded = lock(&self.recorded);
            recorded.tensors == recorded.expected && self.failure.is_none()
        };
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
            None => self
                .mark
                .explain(self.failure.as_deref().unwrap_or("a run failed, or was interrupted")),
        }
    }
}
