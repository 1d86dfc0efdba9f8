//! Loading and initialising AscendCL, once.

use std::ptr;
use std::sync::{Mutex, OnceLock};

use ar_acl_sys::*;
use ar_core::sync::lock;
use ar_core::{ProcessId, Result, ensure};

use super::faults;
use super::status::check;

static LOADED: OnceLock<(Library, ProcessId)> = OnceLock::new();

pub(crate) fn check_not_forked() -> Result<()> {
    ensure!(
        LOADED.get().is_none_or(|(_, process)| *process == ProcessId::current()),
        "AscendCL cannot be used after a fork; start worker processes with the \"spawn\" method"
    );
    Ok(())
}

/// A failure is not remembered, so a program can set its environment and try again.
pub(crate) fn initialised() -> Result<&'static Library, Problem> {
    static LOADING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = lock(&LOADING);
    if let Some((library, _)) = LOADED.get() {
        return Ok(library);
    }
    let library = Library::load()?;
    // We never finalise: that would end AscendCL for torch_npu and every other user in the process.
    // SAFETY: a null path asks for the default configuration.
    let code = unsafe { (library.functions.aclInit)(ptr::null()) };
    if code != ACL_ERROR_REPEAT_INITIALIZE {
        check(&library.functions, "aclInit", code).map_err(|x| Missing::Driver.because(x))?;
    }
    faults::install(&library.functions).map_err(|status| Missing::Library.because(status))?;
    Ok(&LOADED.get_or_init(|| (library, ProcessId::current())).0)
}
