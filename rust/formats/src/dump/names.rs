//! What the names of a tree's folders and files say.

use std::borrow::Cow;
use std::path::Path;

use ar_core::device::Side;

use super::{Kind, Node};

pub(super) fn name_of(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Digits alone, with no sign.
pub(super) fn number(text: &str) -> Option<u64> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// `<number>_<name>`. The name may have underscores of its own.
pub(super) fn numbered(folder: &str) -> Option<(u64, &str)> {
    let (digits, name) = folder.split_once('_')?;
    Some((number(digits)?, name))
}

/// `<device>_<pid>`
pub(super) fn process(folder: &str) -> Option<(u64, u64)> {
    numbered(folder).and_then(|(device, pid)| Some((device, number(pid)?)))
}

pub(super) fn side(folder: &str) -> Option<Side> {
    [("before", Side::Before), ("after", Side::After)]
        .into_iter()
        .find_map(|(name, side)| folder.eq_ignore_ascii_case(name).then_some(side))
}

/// Archives from macOS hold a hidden twin of each file, beside it or in a folder of their own.
pub(super) fn is_litter(name: &str) -> bool {
    name.starts_with("._") || name == "__MACOSX" || name == ".DS_Store"
}

pub(super) fn is_binfile(file: &str) -> bool {
    Path::new(file).extension().is_some_and(|x| x.eq_ignore_ascii_case("bin"))
}

pub(super) fn is_array_file(file: &Path) -> bool {
    let suffixes = ["npy", "npz", "safetensors", "pt", "pth"];
    file.extension().is_some_and(|x| suffixes.iter().any(|known| x.eq_ignore_ascii_case(known)))
}

/// Sorts `rank2` before `rank10`.
pub(super) fn natural_order(path: &Path) -> Vec<(Option<u64>, Vec<u8>)> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let runs = bytes.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (str::from_utf8(run).ok().and_then(number), run.to_vec())).collect()
}

/// Whether `intensor<index>[_<port>].bin`, or its like, is an output, and its index.
pub(super) fn tensor(file: &str) -> Option<(bool, usize)> {
    let file = file.to_ascii_lowercase();
    let (direction, rest) = file.strip_suffix(".bin")?.split_once("tensor")?;
    let index = number(rest.split('_').next()?)? as usize;
    ["in", "out"].contains(&direction).then_some((direction == "out", index))
}

impl Node {
    pub(super) fn named(folder: &str) -> Self {
        let (number, name) = numbered(folder).map_or((None, folder), |(n, name)| (Some(n), name));
        Self { folder: folder.to_owned(), type_name: name.to_owned(), number, ..Self::default() }
    }

    fn is_named_like_an_operator(&self) -> bool {
        self.params.is_some() || self.type_name.ends_with("Operation")
    }

    /// Puts everything in order, and gives each node its path and kind.
    pub(super) fn finish(&mut self, parent: &str, is_in_operator: bool) {
        self.path = if parent.is_empty() {
            self.folder.clone()
        } else {
            format!("{parent}/{}", self.folder)
        };
        self.entries.sort_by(|a, b| (a.slot, &a.name).cmp(&(b.slot, &b.name)));
        self.children.sort_by(|a, b| (a.number, &a.folder).cmp(&(b.number, &b.folder)));
        // A graph may be named like an operator too, but then so are its children.
        let is_operator = self.is_named_like_an_operator();
        let is_kernel = |child: &Self| {
            let has_kernels_name =
                child.type_name.ends_with("Kernel") || child.type_name.ends_with("Tactic");
            child.children.is_empty()
                && !child.is_named_like_an_operator()
                && (is_operator || has_kernels_name)
        };
        self.kind = match self.children.iter().all(is_kernel) {
            _ if is_in_operator => Kind::Kernel,
            true => Kind::Operator,
            false => Kind::Scope,
        };
        for child in &mut self.children {
            child.finish(&self.path, self.kind != Kind::Scope);
        }
    }
}
