//! A context of our own, so that nothing we set or break reaches torch_npu's.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, Mutex};

use ar_acl_sys::*;
use ar_core::sync::lock;

use crate::acl::chip::Chip;
use crate::acl::library::check_not_forked;
use crate::acl::status::{AclResult, Status, acl, check};

const GONE: [i32; 2] = [ACL_ERROR_RT_CONTEXT_NULL, ACL_ERROR_RT_PARAM_INVALID];

pub(crate) struct Context {
    pub library: &'static Library,
    pub ordinal: u32,
    pub chip: Chip,
    raw: usize,
    /// The first failure inside a `Drop`, for the next check to report.
    parked: Mutex<Option<Status>>,
}

fn current(functions: &Functions) -> AclResult<aclrtContext> {
    let mut raw = ptr::null_mut();
    // SAFETY: `raw` is writable.
    match unsafe { (functions.aclrtGetCurrentContext)(&mut raw) } {
        ACL_ERROR_RT_CONTEXT_NULL => Ok(ptr::null_mut()),
        code => check(functions, "aclrtGetCurrentContext", code).map(|()| raw),
    }
}

/// Puts back the context that another library had on this thread. It may be gone by now.
fn restore(functions: &Functions, previous: aclrtContext) {
    if !previous.is_null() {
        // SAFETY: AscendCL gave this handle as the thread's current context.
        unsafe { (functions.aclrtSetCurrentContext)(previous) };
    }
}

impl Context {
    /// A device's context lasts as long as the process. AscendCL cannot take one off a thread that
    /// had none, and torch_npu goes on to use whatever it finds there.
    pub fn new(library: &'static Library, ordinal: u32) -> AclResult<Arc<Self>> {
        static MADE: Mutex<BTreeMap<u32, usize>> = Mutex::new(BTreeMap::new());
        let (functions, mut made) = (&library.functions, lock(&MADE));
        let previous = current(functions)?;
        let mut raw = made.get(&ordinal).map_or(ptr::null_mut(), |&raw| raw as aclrtContext);
        // SAFETY: AscendCL checks the handle, which another library's reset may have ended, and
        // `raw` is writable.
        unsafe {
            match (!raw.is_null()).then(|| (functions.aclrtSetCurrentContext)(raw)) {
                Some(code) if !GONE.contains(&code) => {
                    check(functions, "aclrtSetCurrentContext", code)?;
                }
                _ => acl!(functions, aclrtCreateContext(&mut raw, ordinal as i32))?,
            }
        }
        made.insert(ordinal, raw as usize);
        let chip = Chip::current(functions);
        restore(functions, previous);
        Ok(Arc::new(Self { library, ordinal, chip, raw: raw as usize, parked: Mutex::default() }))
    }

    /// Whether this CANN and this chip run the operator on that dtype.
    pub fn runs(&self, operator: Operator, dtype: ar_core::DType) -> bool {
        self.library.phases(operator).is_some()
            && operator.takes_dtype(dtype)
            && self.chip.lack(operator, dtype).is_none()
    }

    /// Makes this the calling thread's context. No thread inherits one.
    pub fn enter(self: &Arc<Self>) -> AclResult<Current<'_>> {
        check_not_forked().map_err(|error| Status {
            call: "entering the device",
            code: None,
            message: error.to_string(),
        })?;
        let (functions, own) = (&self.library.functions, self.raw as aclrtContext);
        let mut previous = current(functions)?;
        if previous == own {
            previous = ptr::null_mut();
        } else {
            // SAFETY: we never destroy the context.
            unsafe { acl!(functions, aclrtSetCurrentContext(own)) }?;
        }
        Ok(Current { context: self, functions, previous, _this_thread: PhantomData })
    }

    /// For `Drop`: runs `destroy` in this context, and parks a failure. A forked child does nothing.
    pub fn release(self: &Arc<Self>, destroy: impl FnOnce(&Functions) -> AclResult) {
        if check_not_forked().is_err() {
            return;
        }
        let park = |status: &Status| _ = lock(&self.parked).get_or_insert_with(|| status.clone());
        // A second try at entering is harmless, and saves the handle from leaking.
        if let Ok(current) = self.enter().inspect_err(park).or_else(|_| self.enter()) {
            destroy(current.functions).inspect_err(park).ok();
        }
    }

    /// Fails in a forked child, and once after a failure to release something.
    pub fn check(&self) -> ar_core::Result<()> {
        check_not_forked()?;
        let parked = lock(&self.parked).take();
        parked.map_or(Ok(()), |status| {
            Err(ar_core::Error::from(status).within("while releasing an earlier resource"))
        })
    }
}

/// Proof that a context is current on this thread.
pub(crate) struct Current<'a> {
    pub context: &'a Arc<Context>,
    pub functions: &'static Functions,
    previous: aclrtContext,
    _this_thread: PhantomData<*const ()>,
}

impl Current<'_> {
    /// Copies at once, in no order with any stream.
    ///
    /// # Safety
    ///
    /// Both ranges are valid memory of the kinds that `kind` names, and no stream is using them.
    pub unsafe fn copy(
        &self,
        to: usize,
        from: usize,
        len: usize,
        kind: aclrtMemcpyKind,
    ) -> AclResult {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { acl!(self.functions, aclrtMemcpy(to as _, len, from as _, len, kind)) }
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        restore(self.functions, self.previous);
    }
}
