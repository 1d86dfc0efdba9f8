//! The file that says that a folder of a dump is not whole.
//!
//! It is made before any data and removed after the last, so it outlasts a kill or a full disk.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ar_core::{Error, Result};

use crate::files::FILE_MODE;
use crate::stored::Opened;

const PREFIX: &str = "incomplete.";
const SUFFIX: &str = ".txt";
const MAX_REASON_BYTES: usize = 8 << 10;

/// Dropping it leaves the file in place.
pub struct Mark(PathBuf);

impl Mark {
    /// Each writer of a folder has its own.
    pub fn set(folder: &Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).suffix(SUFFIX).permissions(Permissions::from_mode(FILE_MODE));
        let kept = builder.tempfile_in(folder).and_then(|file| Ok(file.keep()?));
        kept.map(|(_, path)| Self(path)).map_err(|cause| Error::io("write into", folder, cause))
    }

    pub fn clear(&self) -> Result<()> {
        fs::remove_file(&self.0).map_err(|cause| Error::io("remove", &self.0, cause))
    }

    /// On a full disk the reason is lost, and the mark stays.
    pub fn explain(&self, reason: &str) {
        fs::write(&self.0, format!("{reason}\n")).ok();
    }
}

/// What to tell a reader, if `file` is a mark.
pub(crate) fn problem(file: &Path) -> Option<Error> {
    let name = file.file_name()?.to_str()?;
    name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX)?;
    let text = Opened::new(file).and_then(|file| file.read(0, MAX_REASON_BYTES));
    let text = text.unwrap_or_default();
    let reason = String::from_utf8_lossy(&text);
    let reason = match reason.trim() {
        "" => "its writer failed, was killed or is still at work",
        given => given,
    };
    Some(Error::new(format_args!("{} is incomplete: {reason}", file.parent()?.display())))
}
