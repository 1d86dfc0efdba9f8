//! Walks a folder, and tells steps from operators by what they hold, since any may be renamed.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ar_core::sync::lock;
use ar_core::{Error, Result, ensure};
use rayon::prelude::*;

use super::ge_folder::{self, MAPPING_FILE};
use super::index::Index;
use super::names::{self, name_of};
use super::references::Resolver;
use super::{Dump, Entry, Level, Node, Slot, Step};
use crate::ge::FileName;
use crate::mark;
use crate::stored::Opened;
use crate::tree::{FAULT_FILE, INDEX_FILE, PARAMS_FILE};

const MAX_DEPTH: usize = 64;
const MAX_TEXT_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Listing {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

impl Listing {
    fn file(&self, name: &str) -> Option<&PathBuf> {
        self.files.iter().find(|file| name_of(file).eq_ignore_ascii_case(name))
    }

    fn has_sides(&self) -> bool {
        self.folders.iter().any(|folder| names::side(&name_of(folder)).is_some())
    }
}

/// A step before the dump's processes are known.
struct Found {
    /// The device and the process id, if the names tell them, and the folder above the step.
    process: ((u64, u64), PathBuf),
    folder: PathBuf,
    number: Option<u64>,
    nodes: Vec<Node>,
}

struct Scan<'a> {
    root: &'a Path,
    stop: &'a AtomicBool,
    resolver: Resolver,
    steps: Mutex<Vec<Found>>,
    /// Files that are in no step's tree.
    loose: Mutex<Vec<PathBuf>>,
    /// Where linked folders lead, so that none is entered twice.
    linked: Mutex<HashSet<PathBuf>>,
    problems: Mutex<Vec<String>>,
    notes: Mutex<Vec<String>>,
}

fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let file = Opened::new(path)?;
        ensure!(file.whole.len <= MAX_TEXT_BYTES, "it has more than {MAX_TEXT_BYTES} bytes");
        String::from_utf8(file.read(0, MAX_TEXT_BYTES)?).map_err(Error::new)
    };
    read().map_err(|cause| Error::io("read", path, cause))
}

impl Scan<'_> {
    fn report(&self, problem: Error) {
        lock(&self.problems).push(problem.to_string());
    }

    fn report_marks(&self, listing: &Listing) {
        listing.files.iter().filter_map(|file| mark::problem(file)).for_each(|x| self.report(x));
    }

    fn list(&self, folder: &Path) -> Listing {
        let mut listing = Listing::default();
        let depth = folder.strip_prefix(self.root).map_or(0, |below| below.components().count());
        let mut read = || {
            if depth > MAX_DEPTH {
                return Err(std::io::Error::other(format!(
                    "folders nest more than {MAX_DEPTH} deep"
                )));
            }
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let (path, kind) = (entry.path(), entry.file_type()?);
                if kind.is_symlink() && !path.exists() && !names::is_binfile(&name_of(&path)) {
                    self.report(Error::io("read", &path, "it is a link that leads nowhere"));
                } else if kind.is_symlink() && path.is_dir() {
                    let target = path.canonicalize()?;
                    let is_new = !target.starts_with(self.root) && !self.root.starts_with(&target);
                    listing
                        .folders
                        .extend((is_new && lock(&self.linked).insert(target)).then_some(path));
                } else {
                    if kind.is_dir() { &mut listing.folders } else { &mut listing.files }
                        .push(path);
                }
            }
            Ok(())
        };
        if !self.stop.load(Ordering::Relaxed) {
            read().unwrap_or_else(|cause| self.report(Error::io("read", folder, cause)));
        }
        listing
    }

    fn entries_of(&self, file: &Path, name: String, slot: Slot) -> Vec<Entry> {
        let entry = |(record, stored)| {
            let name = if record == 0 { name.clone() } else { format!("{name}#{record}") };
            Entry { name, slot: Slot { record, ..slot }, stored }
        };
        match self.resolver.read(file) {
            Ok(records) => records.into_iter().map(Ok).enumerate().map(entry).collect(),
            Err(error) => vec![entry((0, Err(error)))],
        }
    }

    /// The node that a folder is, unless nothing in it or below it says so.
    fn node(&self, folder: &Path, listing: Listing) -> Option<Node> {
        let mut node = Node::named(&name_of(folder));
        // If the root is `before` or `after`, that is all of its operator that is wanted.
        let is_above_root = self.root.parent() == Some(folder);
        node.params = listing.file(PARAMS_FILE).map(|file| read_text(file));
        node.fault =
            listing.file(FAULT_FILE).map(|file| read_text(file).unwrap_or_else(|e| e.to_string()));
        let (sides, others): (Vec<_>, Vec<_>) =
            listing.folders.into_iter().partition(|folder| names::side(&name_of(folder)).is_some());
        for folder in sides.iter().filter(|side| !is_above_root || *side == self.root) {
            let (name, files) = (name_of(folder), self.list(folder).files);
            let read = |file: &PathBuf| {
                let ((is_output, index), side) =
                    (names::tensor(&name_of(file))?, names::side(&name)?);
                let slot = Slot { is_output, index, side, record: 0 };
                Some(self.entries_of(file, format!("{name}/{}", name_of(file)), slot))
            };
            node.entries.par_extend(files.par_iter().filter_map(read).flatten_iter());
            node.entries.shrink_to_fit();
            let is_stray = |file: &PathBuf| names::tensor(&name_of(file)).is_none();
            self.add_loose(files.into_iter().filter(is_stray));
        }
        if !is_above_root {
            node.children = self.nodes_among(others);
            self.add_files(folder, listing.files);
        }
        (!sides.is_empty()
            || node.params.is_some()
            || node.fault.is_some()
            || !node.children.is_empty())
        .then_some(node)
    }

    /// The nodes that these folders are. The others are searched for steps.
    fn nodes_among(&self, folders: Vec<PathBuf>) -> Vec<Node> {
        let visit = |folder: PathBuf| {
            let listing = self.list(&folder);
            let is_numbered = names::numbered(&name_of(&folder)).is_some();
            if listing.file(INDEX_FILE).is_none() && (is_numbered || listing.has_sides()) {
                // A process's folder is named like an operator's.
                self.report_marks(&listing);
                return self.node(&folder, listing);
            }
            self.container(&folder, listing);
            None
        };
        folders.into_par_iter().filter_map(visit).collect()
    }

    fn container(&self, folder: &Path, listing: Listing) {
        self.report_marks(&listing);
        let index = listing.file(INDEX_FILE).cloned();
        self.add_files(folder, listing.files);
        let nodes = self.nodes_among(listing.folders);
        self.add_step(folder, nodes, index.as_deref(), &[]);
    }

    fn add_step(
        &self,
        folder: &Path,
        mut nodes: Vec<Node>,
        index: Option<&Path>,
        prefix: &[String],
    ) {
        let mut number = names::number(&name_of(folder));
        if let Some((path, index)) = index.map(|path| (path, Index::read(path))) {
            let list = if index.is_needed_beside(&nodes) { &self.problems } else { &self.notes };
            lock(list).extend(index.damage.as_ref().map(Error::to_string));
            number = number.or(index.step);
            if let missing @ 1.. = index.add_to(&mut nodes, prefix) {
                lock(&self.notes)
                    .push(format!("{} lists {missing} files that are not there", path.display()));
            }
        }
        if !nodes.is_empty() {
            nodes.sort_by(|a, b| (a.number, &a.folder).cmp(&(b.number, &b.folder)));
            let above = folder.parent().unwrap_or(folder);
            let process = (names::process(&name_of(above)).unwrap_or_default(), above.to_owned());
            lock(&self.steps).push(Found { process, folder: folder.to_owned(), number, nodes });
        }
    }

    fn add_loose(&self, files: impl Iterator<Item = PathBuf>) {
        let is_tensor = |file: &PathBuf| {
            let is_tiling = name_of(file).ends_with("_tilingdata.bin");
            names::is_array_file(file) || (names::is_binfile(&name_of(file)) && !is_tiling)
        };
        lock(&self.loose).extend(files.filter(is_tensor));
    }

    /// A folder's GE files are a step of their own.
    fn add_files(&self, folder: &Path, files: Vec<PathBuf>) {
        let mapping = files.iter().find(|file| name_of(file).eq_ignore_ascii_case(MAPPING_FILE));
        let real_names =
            mapping.map(|file| ge_folder::real_names(file).inspect_err(|e| self.report(e.clone())));
        let real_names = real_names.and_then(Result::ok).unwrap_or_default();
        let read = |file: &PathBuf| {
            let name = name_of(file);
            let is_hash = name.len() > 8 && name.bytes().all(|byte| byte.is_ascii_digit());
            let real = real_names.get(&*name).map(String::as_str);
            let is_ge = || {
                let is_renamed = || !names::is_binfile(&name) && ge_folder::looks_like_ge(file);
                is_hash || FileName::parse(&name).is_some() || is_renamed()
            };
            let real = real.or_else(|| is_ge().then_some(&name))?;
            (!self.stop.load(Ordering::Relaxed)).then(|| ge_folder::read_node(file, real))
        };
        let mut nodes: Vec<_> = files.par_iter().filter_map(read).collect();
        if !nodes.is_empty() {
            nodes.sort_by(|a, b| (a.1, &a.0.folder).cmp(&(b.1, &b.0.folder)));
            let (device, is_devices_own) = ge_folder::device_of(folder).unwrap_or_default();
            let number = names::number(&name_of(folder)).filter(|_| !is_devices_own);
            let above = folder.parent().filter(|_| number.is_some()).unwrap_or(folder);
            let (process, nodes) = (
                ((device, 0), above.to_owned()),
                nodes.into_iter().map(|(node, _)| node).collect(),
            );
            lock(&self.steps).push(Found { process, folder: folder.to_owned(), number, nodes });
        }
        self.add_loose(files.into_iter());
    }

    /// A tensor that belongs to no operator is the output of one that is named after its file.
    fn loose_node(&self, file: &Path, name: String) -> Node {
        let entries = self.entries_of(file, name_of(file).into_owned(), Slot::usual(true, 0));
        Node {
            type_name: name.clone(),
            identity: Some(name.clone()),
            folder: name,
            entries,
            ..Node::default()
        }
    }

    fn add_alone(&self, nodes: Vec<Node>) {
        let (folder, process) = (self.root.to_owned(), ((u64::MAX, 0), PathBuf::new()));
        lock(&self.steps).push(Found { process, folder, number: None, nodes });
    }

    fn file(&self) -> Level {
        let (path, name) = (self.root, name_of(self.root));
        let mapping = ge_folder::real_names(&path.with_file_name(MAPPING_FILE)).unwrap_or_default();
        let real_name = mapping.get(&*name).map_or(&*name, String::as_str);
        // A GE file starts with a length, whose high bytes are zero, and a BinFile with text.
        let start = Opened::new(path).and_then(|file| file.read(4, 4)).unwrap_or_default();
        if name.eq_ignore_ascii_case(INDEX_FILE) {
            let step = path.parent().unwrap_or(path);
            self.report_marks(&self.list(step));
            self.add_step(step, Vec::new(), Some(path), &[]);
            return Level::OneStep;
        } else if start == [0; 4] || FileName::parse(real_name).is_some() {
            self.add_alone(vec![ge_folder::read_node(path, real_name).0]);
        } else {
            self.add_alone(vec![self.loose_node(path, name.into_owned())]);
        }
        Level::OneNode(0)
    }

    fn folder(&self) -> Level {
        let is_side =
            names::side(&name_of(self.root)).is_some() && !self.list(self.root).has_sides();
        let is_side = is_side
            && self.list(self.root).files.iter().any(|f| names::tensor(&name_of(f)).is_some());
        let start = self.root.parent().filter(|_| is_side).unwrap_or(self.root);
        let listing = self.list(start);
        // The numbered folders from here up to a step are the operators that it is in.
        let is_node = |folder: &&Path| {
            names::numbered(&name_of(folder)).is_some() && !folder.join(INDEX_FILE).exists()
        };
        let mut chain: Vec<_> = start.ancestors().take_while(is_node).collect();
        let is_step = |folder: &Path| {
            names::number(&name_of(folder)).is_some() || folder.join(INDEX_FILE).exists()
        };
        if !chain.last().and_then(|top| top.parent()).is_some_and(is_step) {
            chain = Vec::from_iter(listing.has_sides().then_some(start));
        }
        let Some(step) = chain.last().and_then(|top| top.parent()) else {
            self.container(start, listing);
            return if lock(&self.steps).iter().all(|step| step.folder == start) {
                Level::OneStep
            } else {
                Level::Steps
            };
        };
        self.report_marks(&self.list(step));
        let inside =
            |node, folder: &&Path| Node { children: vec![node], ..Node::named(&name_of(folder)) };
        let Some(node) = self.node(start, listing) else { return Level::Steps };
        let prefix: Vec<_> =
            chain.iter().rev().map(|folder| name_of(folder).into_owned()).collect();
        let index = Some(step.join(INDEX_FILE)).filter(|index| !is_side && index.is_file());
        self.add_step(step, vec![chain[1..].iter().fold(node, inside)], index.as_deref(), &prefix);
        Level::OneNode(chain.len() - 1)
    }
}

/// Numbers the processes, and names every node.
fn arrange(mut found: Vec<Found>, root: &Path) -> Vec<Step> {
    found.sort_by_cached_key(|Found { process: (ids, above), number, folder, .. }| {
        (*ids, names::natural_order(above), *number, names::natural_order(folder))
    });
    // Steps that were renamed have only their folders to tell them apart.
    let key =
        |step: &Found| (step.process.1.clone(), step.number.is_none().then(|| step.folder.clone()));
    let mut processes = HashMap::new();
    for step in &found {
        let next = processes.len();
        processes.entry(key(step)).or_insert(next);
    }
    let in_trees =
        || found.iter().filter(|step| step.process.0.0 != u64::MAX).map(|step| &step.folder);
    let shared = in_trees()
        .next()
        .and_then(|first| first.ancestors().find(|above| in_trees().all(|f| f.starts_with(above))));
    let (shared, is_one) = (shared.unwrap_or(root).to_owned(), in_trees().count() == 1);
    let step = |step: Found| {
        let label = match step.folder.strip_prefix(&shared) {
            _ if step.process.0.0 == u64::MAX => String::new(),
            Ok(below) if !is_one => below.to_string_lossy().into_owned(),
            _ => step.number.map_or_else(String::new, |number| number.to_string()),
        };
        let process = processes[&key(&step)];
        let Found { number, mut nodes, .. } = step;
        nodes.par_iter_mut().for_each(|node| node.finish(&label, false));
        Step { process, number, label, nodes }
    };
    found.into_iter().map(step).collect()
}

pub(super) fn open(path: &Path, stop: &AtomicBool) -> Result<Dump> {
    let failed = |cause| Error::io("read", path, cause);
    let is_folder = path.is_dir();
    // A file that is a link keeps its own place, which says what it stands for.
    let root = match is_folder {
        true => path.canonicalize(),
        false => path.symlink_metadata().and_then(|_| std::path::absolute(path)),
    };
    let root = root.map_err(failed)?;
    let (resolver, steps, loose, linked, problems, notes) = Default::default();
    let scan = Scan { root: &root, stop, resolver, steps, loose, linked, problems, notes };
    let level = if is_folder { scan.folder() } else { scan.file() };

    let mut loose = std::mem::take(&mut *lock(&scan.loose));
    loose.sort();
    let arrays: Vec<_> = loose.extract_if(.., |file| names::is_array_file(file)).collect();
    if let Some(first) = arrays.first() {
        // Beside a dump they are likely its conversions. Among single files they are more of those.
        let list = if lock(&scan.steps).is_empty() { &scan.problems } else { &scan.notes };
        lock(list).push(format!(
            "{} and files of its kind ({} in all) are read only when given singly",
            first.display(),
            arrays.len()
        ));
    }
    let name =
        |file: &Path| file.strip_prefix(&root).unwrap_or(file).to_string_lossy().into_owned();
    if !loose.is_empty() {
        scan.add_alone(loose.par_iter().map(|file| scan.loose_node(file, name(file))).collect());
    }
    ensure!(!stop.load(Ordering::Relaxed), "stopped");
    let [problems, notes] = [&scan.problems, &scan.notes].map(|list| {
        lock(list).sort();
        std::mem::take(&mut *lock(list))
    });
    let steps = arrange(std::mem::take(&mut *lock(&scan.steps)), &root);
    Ok(Dump { steps, level, problems, notes })
}
