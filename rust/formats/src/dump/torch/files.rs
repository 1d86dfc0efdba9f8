//! The folder of a dump's tensors. No name in a dump leads out of it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use ar_core::{DType, Error, Result, bail, ensure};

use crate::pt;
use crate::stored::{Element, Opened, Stored};

#[derive(Default)]
pub(super) struct Files {
    folder: PathBuf,
    /// Each name, and whether it is a link.
    pub names: HashMap<String, bool>,
}

/// MindSpore's file. `dump.json` has said what it holds, and bfloat16 is saved as float32.
fn npy(path: &Path, listed: &Stored) -> Result<Stored> {
    let (file, mut stored) = (Opened::new(path)?, listed.clone());
    let is_widened = listed.element == Element::Known(DType::BF16);
    let (desc, step) = (listed.desc()?, 1 + usize::from(is_widened));
    let start = file.whole.len.saturating_sub(desc.bytes().saturating_mul(step));
    let header = file.read(0, start.min(4096))?;
    let fits = header.starts_with(b"\x93NUMPY") && header.ends_with(b"\n");
    ensure!(
        fits && String::from_utf8_lossy(&header).contains("'fortran_order': False"),
        "it is not the {listed} that dump.json lists"
    );
    let strides = (0..desc.shape().len())
        .map(|axis| desc.shape()[axis + 1..].iter().fold(step, |a, &b| a.saturating_mul(b)));
    let item = desc.dtype().size();
    stored
        .set_view(
            &file,
            start + (step - 1) * item..file.whole.len,
            strides.collect(),
            vec![0; item],
        )
        .map(|()| stored)
}

impl Files {
    pub fn of(folder: PathBuf) -> Self {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let name = |entry: fs::DirEntry| {
            Some((entry.file_name().into_string().ok()?, entry.file_type().ok()?.is_symlink()))
        };
        Self { names: entries.filter_map(name).collect(), folder }
    }

    pub fn path(&self, name: &str, root: &Path) -> Result<PathBuf> {
        let (path, folder) = (self.folder.join(name), self.folder.display());
        ensure!(
            !name.contains(['/', '\\']),
            "{name:?} is a path, expected the name of a file in {folder}"
        );
        let Some(&is_link) = self.names.get(name) else { bail!("{folder} lacks {name}") };
        let is_inside = !is_link || path.canonicalize().is_ok_and(|real| real.starts_with(root));
        ensure!(is_inside, "{} is a link that leads out of the dump", path.display());
        Ok(path)
    }

    /// The one tensor of a `.pt` file.
    pub fn bare(path: &Path) -> Result<Stored> {
        let mut tensors = pt::read(path)?;
        let only = tensors.pop().filter(|_| tensors.is_empty());
        only.ok_or_else(|| Error::io("read", path, "it holds several tensors"))?.1
    }

    pub fn read(&self, name: &str, listed: &Stored, root: &Path) -> Result<Stored> {
        ensure!(
            self.names.contains_key(name) || listed.figures.is_some() || name.contains('/'),
            "{name} was never saved: msprobe skips FRACTAL_NZ tensors (for vllm-ascend, set VLLM_ASCEND_ENABLE_NZ=0)"
        );
        let path = self.path(name, root)?;
        if name.ends_with(".npy") {
            return npy(&path, listed).map_err(|cause| Error::io("read", &path, cause));
        }
        // The option `slice` cuts a file's tensor, so its own shape is the one to trust.
        Ok(Stored { figures: listed.figures, measured: listed.measured, ..Self::bare(&path)? })
    }
}
