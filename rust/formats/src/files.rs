//! Files that appear whole or not at all, with the modes that the vendor's tools insist on.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ar_core::{Error, Result};
use tempfile::NamedTempFile;

const FILE_MODE: u32 = 0o640;
const FOLDER_MODE: u32 = 0o750;

/// A file under a hidden name, which is removed unless it is committed.
pub struct PendingFile {
    file: NamedTempFile,
    target: PathBuf,
}

impl PendingFile {
    /// Starts a file of `len` bytes in `target`'s folder, which must exist.
    pub fn create(target: &Path, len: usize) -> Result<Self> {
        let start = || -> io::Result<_> {
            let folder = target.parent().ok_or(ErrorKind::InvalidFilename)?;
            let open = |path: &Path| File::options().write(true).create_new(true).open(path);
            let file = tempfile::Builder::new().suffix(".partial").make_in(folder, open)?;
            file.as_file().set_permissions(Permissions::from_mode(FILE_MODE))?;
            reserve(file.as_file(), len);
            Ok(file)
        };
        let file = start().map_err(|cause| Error::io("write", target, cause))?;
        Ok(Self { file, target: target.to_owned() })
    }

    pub fn holding(target: &Path, parts: &[&[u8]]) -> Result<Self> {
        let pending = Self::create(target, parts.iter().map(|part| part.len()).sum())?;
        let mut slices: Vec<_> = parts.iter().map(|part| io::IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        io::IoSlice::advance_slices(&mut rest, 0);
        while !rest.is_empty() {
            match pending.file.as_file().write_vectored(rest) {
                Ok(0) => return Err(Error::io("write", target, ErrorKind::WriteZero)),
                Ok(written) => io::IoSlice::advance_slices(&mut rest, written),
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(Error::io("write", target, cause)),
            }
        }
        Ok(pending)
    }

    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let written = self.file.as_file().write_all_at(bytes, offset as u64);
        written.map_err(|cause| Error::io("write", &self.target, cause))
    }

    /// Gives the file its name, and fails if that is taken.
    pub fn commit(self) -> Result<()> {
        let named = self.file.persist_noclobber(&self.target);
        named.map(drop).map_err(|failure| Error::io("write", &self.target, failure.error))
    }

    /// Gives the file its name. Other hard links to an old file of that name keep their contents.
    pub fn replace(self) -> Result<()> {
        let named = self.file.persist(&self.target);
        named.map(drop).map_err(|failure| Error::io("write", &self.target, failure.error))
    }
}

/// Allocating a large file's blocks at once is quicker than doing so page by page while writing.
/// A failure is left for the write to report.
fn reserve(file: &File, len: usize) {
    #[cfg(target_os = "linux")]
    if len >= 128 << 10 {
        use std::os::fd::AsRawFd;
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, 0, len as _) };
    }
}

pub fn create_folders(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path);
    created.map_err(|cause| Error::io("create the folder", path, cause))
}

/// Creates one folder, and says whether it was this call that did so.
pub fn claim_folder(path: &Path) -> Result<bool> {
    match DirBuilder::new().mode(FOLDER_MODE).create(path) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(cause) => Err(Error::io("create the folder", path, cause)),
    }
}

/// Makes `target` a hard link to `source`, or a copy where the file system has no link to give.
/// Returns whether it is a link.
pub fn link_or_copy(source: &Path, target: &Path) -> Result<bool> {
    if fs::hard_link(source, target).is_ok() {
        return Ok(true);
    }
    let mut pending = PendingFile::create(target, 0)?;
    File::open(source)
        .and_then(|mut source| io::copy(&mut source, pending.file.as_file_mut()))
        .map_err(|cause| Error::io("write", target, cause))?;
    pending.commit().map(|()| false)
}
