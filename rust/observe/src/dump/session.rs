//! What the runs of one dump share: its folders, its stored weights and its first error.

use std::collections::hash_map::Entry::Vacant;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};

use ar_core::sync::lock;
use ar_core::{Error, HostBuffer, Result, TensorDesc, ensure};
use ar_formats::files::{PendingFile, claim_folder, create_folders};
use ar_formats::ge;
use ar_formats::mark::Mark;
use ar_formats::tree::{DATA_FOLDER, TOPOLOGY_FOLDER};

use super::budget::Budget;
use super::schedule::Schedule;
use super::selection::{Offer, Runs, Selection};
use super::step::Step;
use super::tensor_file::TensorFile;
use super::writers::{MIN_STAGING_BYTES, Staging};
use super::{Options, Summary};

/// By the constant's address and type. Holding the `Weak` keeps that address from being reused.
type Weights = HashMap<(usize, TensorDesc), (Weak<HostBuffer>, Arc<TensorFile>)>;

pub(super) struct Session {
    root: PathBuf,
    pub selection: Arc<Selection>,
    pub budget: Budget,
    pub staging: Arc<Staging>,
    failure: OnceLock<Error>,
    pub explained: Once,
    folders: Mutex<Folders>,
    numbering: Arc<Numbering>,
    weights: Mutex<Weights>,
    /// Also held while an index is rewritten, since runners share one.
    pub summary: Mutex<Summary>,
}

/// For each folder of steps, the step folder that each run has been given.
pub(super) type Numbering = Mutex<HashMap<PathBuf, BTreeMap<u64, u64>>>;

#[derive(Default)]
struct Folders {
    /// By folder of steps.
    marks: HashMap<PathBuf, Mark>,
    /// For each runner, the number of its last run.
    runs: HashMap<u64, u64>,
    /// The lowest and highest number of any run.
    numbers: Option<(u64, u64)>,
    devices: BTreeSet<u32>,
    taken_runs: u64,
    offer: Offer,
    topologies: HashSet<String>,
}

impl Session {
    pub fn new(root: &Path, options: Options, numbering: Arc<Numbering>) -> Result<Self> {
        let Options { selection, staging_bytes, max_bytes, reserve_bytes, .. } = options;
        ensure!(
            staging_bytes >= MIN_STAGING_BYTES,
            "staging_bytes is {staging_bytes}, expected at least {MIN_STAGING_BYTES}"
        );
        // The program may change its working directory while the dump goes on.
        let root =
            std::path::absolute(root).map_err(|cause| Error::io("dump into", root, cause))?;
        create_folders(&root.join(if selection.as_ge { "" } else { DATA_FOLDER }))?;
        Ok(Self {
            selection: Arc::new(selection),
            budget: Budget::new(&root, max_bytes, reserve_bytes)?,
            root,
            staging: Arc::new(Staging::new(staging_bytes)),
            failure: OnceLock::new(),
            explained: Once::new(),
            folders: Mutex::default(),
            numbering,
            weights: Mutex::default(),
            summary: Mutex::default(),
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn record(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error);
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    pub fn check(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |error| Err(error.clone().within("the dump is incomplete")))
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

    /// The run's number, if it is of a selected step and device. Unless `number` gives that, it
    /// counts the runner's runs in this dump.
    pub fn count_run(&self, runner: u64, device: u32, number: Option<u64>) -> Option<u64> {
        let Folders { runs, numbers, devices, taken_runs, .. } = &mut *lock(&self.folders);
        let run = number
            .unwrap_or_else(|| *runs.entry(runner).and_modify(|count| *count += 1).or_insert(0));
        *numbers = Some(numbers.map_or((run, run), |(low, high)| (low.min(run), high.max(run))));
        devices.insert(device);
        let is_taken = self.selection.takes_run(run, device);
        *taken_runs += u64::from(is_taken);
        is_taken.then_some(run)
    }

    pub fn add_offer(&self, offer: &Offer) {
        lock(&self.folders).offer.extend(offer);
    }

    /// A runner's n-th run goes into step folder n. Folders that exist are passed over, and move
    /// the later ones on, so an earlier dump is never touched.
    pub fn begin_step(
        self: &Arc<Self>,
        run: u64,
        device: u32,
        runner_name: &str,
        entry_count: usize,
    ) -> Result<Step> {
        let process = format!("{device}_{}", std::process::id());
        let parent = match self.selection.as_ge {
            true => self.root.join(device.to_string()).join(ge::path_part(runner_name)),
            false => self.root.join(DATA_FOLDER).join(&process),
        };
        if let Vacant(new) = lock(&self.folders).marks.entry(parent.clone()) {
            create_folders(&parent)?;
            new.insert(Mark::set(&parent)?);
        }
        let mut numbering = lock(&self.numbering);
        let steps = numbering.entry(parent.clone()).or_default();
        if !steps.contains_key(&run) {
            let mut number = run + steps.last_key_value().map_or(0, |(run, number)| number - run);
            while !claim_folder(&parent.join(number.to_string()))? {
                number += 1;
            }
            steps.insert(run, number);
        }
        let number = steps[&run];
        let folder = parent.join(number.to_string());
        drop(numbering);
        Step::begin(self.clone(), process, number, folder, entry_count)
    }

    /// Says on disk whether the dump is whole. `cut_by` is what ended the program's work early.
    pub fn end(&self, cut_by: Option<&str>) -> Result<()> {
        let folders = lock(&self.folders);
        let reason = self.failure.get().map(Error::to_string).or(cut_by.map(str::to_owned));
        for mark in folders.marks.values() {
            match &reason {
                Some(reason) => mark.explain(reason),
                None => mark.clear()?,
            }
        }
        self.check()
    }

    /// Fails if the selection took no run, or has a term that took nothing.
    pub fn check_took(&self) -> Result<()> {
        let folders = lock(&self.folders);
        let steps = folders.numbers;
        let (devices, taken) = (folders.devices.iter().copied().collect(), folders.taken_runs);
        let recorded = lock(&self.summary).runs;
        self.selection.check_took(&folders.offer, Runs { steps, devices, taken, recorded })
    }

    pub fn add_topology(&self, schedule: &Schedule, step: u64) -> Result<()> {
        let topologies = &mut lock(&self.folders).topologies;
        if !topologies.contains(&schedule.topology) {
            self.write_topology(schedule, step)?;
            topologies.insert(schedule.topology.clone());
        }
        Ok(())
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
