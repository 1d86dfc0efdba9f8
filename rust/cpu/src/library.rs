//! Users' kernels as shared libraries.

use std::error::Error as _;
use std::ffi::c_void;
use std::path::Path;
use std::sync::Arc;

use ar_core::task::{Convention, Function};
use ar_core::{Error, Result, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// The owner, among those of a binary's handles, that is this device.
const CPU: usize = 0;

type PerBlock = unsafe extern "C" fn(*mut c_void, u32, u32) -> i32;
type Once = unsafe extern "C" fn(*mut c_void) -> u32;

#[derive(Clone, Copy)]
enum Entry {
    PerBlock(PerBlock),
    Once(Once),
}

pub(crate) struct HostFunction {
    entry: Entry,
    symbol: String,
    _library: Arc<Library>,
}

fn dlopen(path: &Path, flags: i32) -> Result<Library> {
    // SAFETY: this runs the initialisers of a library that the user has asked to run.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) }.map_err(|error| {
        Error::new(error.source().map_or_else(|| error.to_string(), ToString::to_string))
    })
}

fn open(path: &Path) -> Result<Library> {
    if dlopen(path, libc::RTLD_NOLOAD).is_err() {
        return dlopen(path, 0);
    }
    // The loader knows a library by its path, and would pass over one that has been rebuilt.
    let copy = tempfile::Builder::new().suffix(".so").tempfile().map_err(Error::new)?;
    std::fs::copy(path, &copy).map_err(Error::new)?;
    dlopen(&copy.into_temp_path(), 0)
}

impl HostFunction {
    pub fn find(function: &Function) -> Result<Self> {
        let (library, symbol) = (function.binary.loaded(CPU, open)?, function.symbol());
        // SAFETY: the user vouches that the function has the signature of our header.
        let entry = unsafe {
            match function.convention {
                Convention::AiCore => library.get(&symbol).map(|found| Entry::PerBlock(*found)),
                _ => library.get(&symbol).map(|found| Entry::Once(*found)),
            }
        };
        let path = function.binary.path().display();
        let entry = entry.map_err(|_| Error::new(format_args!("{path} has no kernel {symbol}")))?;
        Ok(Self { entry, symbol, _library: library })
    }

    /// # Safety
    ///
    /// `args` is the address of arguments whose own addresses are valid for the kernel.
    #[inline]
    pub unsafe fn call(&self, args: usize, block: u32, block_dim: u32) -> Result<()> {
        let symbol = &self.symbol;
        match self.entry {
            Entry::PerBlock(entry) => {
                // SAFETY: the caller's promise, and the library is loaded for as long as `self`.
                let status = unsafe { entry(args as _, block, block_dim) };
                ensure!(
                    status == 0,
                    "kernel {symbol} returned {status} in block {block} of {block_dim}"
                );
            }
            Entry::Once(entry) => {
                // SAFETY: as above.
                let status = unsafe { entry(args as _) };
                ensure!(status == 0, "kernel {symbol} returned {status}");
            }
        }
        Ok(())
    }
}
