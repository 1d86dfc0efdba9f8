//! What the runs of one dump share: its folders, its stored weights and its first error.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ar_core::sync::lock;
use ar_core::{Error, HostBuffer, Result, TensorDesc, ensure};
use ar_formats::files::{PendingFile, claim_folder, create_folders};
use ar_formats::statistics::Statistics;
use ar_formats::tree::{DATA_FOLDER, Entry, INDEX_FILE, INDEX_HEADER, TOPOLOGY_FOLDER};

use super::Summary;
use super::schedule::Schedule;
use super::tensor_file::TensorFile;
use super::writers::{MIN_STAGING_BYTES, Staging};

/// By the constant's address and type. Holding the `Weak` keeps that address from being reused.
type Weights = HashMap<(usize, TensorDesc), (Weak<HostBuffer>, Arc<TensorFile>)>;

pub(super) struct Session {
    root: PathBuf,
    pub staging: Arc<Staging>,
    failure: OnceLock<Error>,
    folders: Mutex<Folders>,
    weights: Mutex<Weights>,
    /// Also held while an index is rewritten, since runners share one.
    summary: Mutex<Summary>,
}

#[derive(Default)]
struct Folders {
    /// For each device, the step folders that this dump has created.
    steps: HashMap<u32, Vec<u64>>,
    /// For each runner, its runs so far.
    runs: HashMap<u64, usize>,
    topologies: HashSet<String>,
}

impl Session {
    pub fn new(root: &Path, staging_bytes: usize) -> Result<Self> {
        ensure!(
            staging_bytes >= MIN_STAGING_BYTES,
            "staging_bytes is {staging_bytes}, expected at least {MIN_STAGING_BYTES}"
        );
        // The program may change its working directory while the dump goes on.
        let root =
            std::path::absolute(root).map_err(|cause| Error::io("dump into", root, cause))?;
        create_folders(&root.join(DATA_FOLDER))?;
        Ok(Self {
            root,
            staging: Arc::new(Staging::new(staging_bytes)),
            failure: OnceLock::new(),
            folders: Mutex::default(),
            weights: Mutex::default(),
            summary: Mutex::default(),
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn record(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error.within("the dump is incomplete"));
        }
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn summary(&self) -> Summary {
        Summary { peak_staging_bytes: self.staging.peak(), ..*lock(&self.summary) }
    }

    /// The file that holds a weight, and whether the caller is the first and so has to fill it.
    pub fn weight_file(
        &self,
        weight: &Weak<HostBuffer>,
        desc: &TensorDesc,
    ) -> (Arc<TensorFile>, bool) {
        let mut is_new = false;
        let mut weights = lock(&self.weights);
        let (_, file) = weights.entry((weight.as_ptr() as usize, *desc)).or_insert_with(|| {
            is_new = true;
            (weight.clone(), Arc::default())
        });
        (file.clone(), is_new)
    }

    /// After a failure, a half-written weight would otherwise stay on disk and keep its steps alive.
    pub fn release_weights(&self) {
        lock(&self.weights).drain().for_each(|(_, (_, file))| file.abandon());
    }

    /// A runner's n-th run goes into the n-th step folder that this dump could create. Folders that
    /// exist are passed over, so an earlier dump is never touched.
    pub fn begin_step(self: &Arc<Self>, runner: u64, device: u32) -> Result<Step> {
        let process = format!("{device}_{}", std::process::id());
        let parent = self.root.join(DATA_FOLDER).join(&process);
        let Folders { steps, runs, .. } = &mut *lock(&self.folders);
        let (steps, run) = (steps.entry(device).or_default(), runs.entry(runner).or_default());
        if *run == steps.len() {
            create_folders(&parent)?;
            let mut number = steps.last().map_or(0, |last| last + 1);
            while !claim_folder(&parent.join(number.to_string()))? {
                number += 1;
            }
            steps.push(number);
        }
        let number = steps[*run];
        *run += 1;
        let folder = parent.join(number.to_string());
        Ok(Step { session: self.clone(), process, number, folder, recorded: Mutex::default() })
    }

    /// A topology that differs from the one on disk, say after a change of parameters, goes into a
    /// file named after the first step that has it.
    fn write_topology(&self, schedule: &Schedule, step: u64) -> Result<()> {
        let folder = self.root.join(TOPOLOGY_FOLDER).join(std::process::id().to_string());
        create_folders(&folder)?;
        let (mut path, contents) =
            (folder.join(format!("{}.json", schedule.name)), schedule.topology.as_bytes());
        match fs::read(&path) {
            Ok(existing) if existing == contents => return Ok(()),
            Ok(_) => path.set_file_name(format!("{}.{step}.json", schedule.name)),
            Err(_) => {}
        }
        PendingFile::holding(&path, &[contents])?.replace()
    }
}

/// One run's part of a step folder. Its rows join the index when its last file is done.
pub(super) struct Step {
    pub session: Arc<Session>,
    process: String,
    number: u64,
    folder: PathBuf,
    /// Rows with their places in the index, and the bytes written.
    recorded: Mutex<(Vec<(usize, String)>, u64)>,
}

impl Step {
    pub fn add_topology(&self, schedule: &Schedule) -> Result<()> {
        let topologies = &mut lock(&self.session.folders).topologies;
        if !topologies.contains(&schedule.topology) {
            self.session.write_topology(schedule, self.number)?;
            topologies.insert(schedule.topology.clone());
        }
        Ok(())
    }

    /// The full path of a file, whose folder then exists.
    pub fn prepare(&self, relative: &str) -> Result<PathBuf> {
        let path = self.folder.join(relative);
        create_folders(path.parent().unwrap_or(&self.folder)).map(|()| path)
    }

    pub fn add_row(&self, place: usize, entry: &Entry, statistics: &Statistics, written: usize) {
        let row = entry.row(&self.process, self.number, statistics);
        let (rows, bytes) = &mut *lock(&self.recorded);
        rows.push((place, row));
        *bytes += written as u64;
    }

    fn write_index(&self) -> Result<()> {
        let (mut rows, bytes) = std::mem::take(&mut *lock(&self.recorded));
        rows.sort_unstable_by_key(|&(place, _)| place);
        let path = self.folder.join(INDEX_FILE);
        let mut summary = lock(&self.session.summary);
        summary.runs += 1;
        summary.tensors += rows.len() as u64;
        summary.bytes += bytes;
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
        // An index would make a step with missing files look whole.
        if self.session.check().is_ok() {
            self.session.record(self.write_index());
        }
    }
}
