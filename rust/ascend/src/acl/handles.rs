//! Types that own AscendCL's handles. Each keeps its context alive, and enters it to be dropped.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ar_acl_sys::*;

use crate::acl::context::{Context, Current};
use crate::acl::status::{AclResult, acl};

macro_rules! owned_handle {
    ($(#[$doc:meta])* $name:ident, $($destroy:ident)+) => {
        $(#[$doc])*
        pub(crate) struct $name {
            raw: usize,
            context: Arc<Context>,
        }

        impl $name {
            pub fn create(cx: &Current, create: impl FnOnce(*mut *mut std::ffi::c_void) -> AclResult) -> AclResult<Self> {
                let mut raw = ptr::null_mut();
                create(&mut raw).map(|()| Self { raw: raw as usize, context: cx.context.clone() })
            }

            pub fn raw(&self) -> *mut std::ffi::c_void {
                self.raw as _
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is ours and live. Whatever queued work on it has held a
                // reference until that work ended.
                self.context.release(|functions| unsafe { acl!(functions, $($destroy)+(self.raw())) });
            }
        }
    };
}

owned_handle!(Stream, aclrtDestroyStream);
owned_handle!(
    /// Of the kind that can be recorded again while earlier waits for it are queued.
    Event, aclrtDestroyEvent
);
owned_handle!(DeviceBlock, aclrtFree);
owned_handle!(PinnedBlock, aclrtFreeHost);
owned_handle!(
    /// Captured tasks, which can be replayed.
    Model, optional aclmdlRIDestroy
);
owned_handle!(Binary, optional aclrtBinaryUnLoad);

impl Stream {
    pub fn new(cx: &Current) -> AclResult<Self> {
        // SAFETY: `raw` is writable.
        Self::create(cx, |raw| unsafe { acl!(cx.functions, aclrtCreateStream(raw)) })
    }

    /// The number in fault reports, if this release can trace faults.
    pub fn id(&self, cx: &Current) -> AclResult<Option<u32>> {
        let mut id = 0;
        if cx.functions.aclrtStreamGetId.is_none() {
            return Ok(None);
        }
        // SAFETY: the stream is live, and `id` is writable.
        unsafe { acl!(cx.functions, optional aclrtStreamGetId(self.raw(), &mut id)) }
            .map(|()| Some(id as u32))
    }

    /// Waits for all that is queued. This is the one call that is sure to report a kernel's fault.
    pub fn synchronize(&self, cx: &Current) -> AclResult {
        // SAFETY: the stream is live.
        unsafe { acl!(cx.functions, aclrtSynchronizeStream(self.raw())) }
    }

    pub fn record(&self, cx: &Current, event: &Event) -> AclResult {
        // SAFETY: both are live.
        unsafe { acl!(cx.functions, aclrtRecordEvent(event.raw(), self.raw())) }
    }

    /// Holds later tasks back until the event's latest record has been reached.
    pub fn wait_for(&self, cx: &Current, event: &Event) -> AclResult {
        // SAFETY: both are live.
        unsafe { acl!(cx.functions, aclrtStreamWaitEvent(self.raw(), event.raw())) }
    }

    /// # Safety
    ///
    /// Both ranges are device or pinned memory, as `kind` says, and start on 64-byte boundaries.
    /// They stay valid until the stream has made the copy.
    pub unsafe fn copy(
        &self,
        cx: &Current,
        to: usize,
        from: usize,
        len: usize,
        kind: aclrtMemcpyKind,
    ) -> AclResult {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            acl!(cx.functions, aclrtMemcpyAsync(to as _, len, from as _, len, kind, self.raw()))
        }
    }

    /// # Safety
    ///
    /// The range is device memory that stays valid until the stream has cleared it.
    pub unsafe fn clear(&self, cx: &Current, address: usize, len: usize) -> AclResult {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            acl!(cx.functions, optional aclrtMemsetAsync(address as _, len, 0, len, self.raw()))
        }
    }

    /// Stores what `queue` puts on this stream, and on those that join it, instead of running it.
    /// The capture is ended even if `queue` fails.
    pub fn capture<E: From<crate::acl::status::Status>>(
        &self,
        cx: &Current,
        queue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Model, E> {
        // Other threads go on copying and synchronising meanwhile.
        let mode = ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { acl!(cx.functions, optional aclmdlRICaptureBegin(self.raw(), mode)) }?;
        let queued = queue();
        // SAFETY: as above, and `raw` is writable.
        let model = Model::create(cx, |raw| unsafe {
            acl!(cx.functions, optional aclmdlRICaptureEnd(self.raw(), raw))
        });
        queued.and(model.map_err(E::from))
    }

    /// # Safety
    ///
    /// The model and all memory that its tasks use stay valid until the stream has run it.
    pub unsafe fn replay(&self, cx: &Current, model: &Model) -> AclResult {
        // SAFETY: the caller's promise.
        unsafe { acl!(cx.functions, optional aclmdlRIExecuteAsync(model.raw(), self.raw())) }
    }
}

impl Event {
    pub fn new(cx: &Current) -> AclResult<Self> {
        Self::with_flag(cx, ACL_EVENT_SYNC)
    }

    pub fn timed(cx: &Current) -> AclResult<Self> {
        Self::with_flag(cx, ACL_EVENT_TIME_LINE)
    }

    fn with_flag(cx: &Current, flag: u32) -> AclResult<Self> {
        // SAFETY: `raw` is writable.
        Self::create(cx, |raw| unsafe { acl!(cx.functions, aclrtCreateEventExWithFlag(raw, flag)) })
    }

    /// For two timed events that one stream has passed.
    pub fn since(&self, cx: &Current, earlier: &Self) -> AclResult<Duration> {
        let mut ms = 0.0;
        // SAFETY: both are live, and `ms` is writable.
        unsafe {
            acl!(cx.functions, optional aclrtEventElapsedTime(&mut ms, earlier.raw(), self.raw()))
        }?;
        Ok(Duration::try_from_secs_f32(ms / 1e3).unwrap_or_default())
    }

    pub fn synchronize(&self, cx: &Current) -> AclResult {
        // SAFETY: the event is live.
        unsafe { acl!(cx.functions, aclrtSynchronizeEvent(self.raw())) }
    }
}

/// Memory that starts on a 64-byte boundary. Freeing it does not wait for queued work.
pub(crate) trait Block: Sized + Send + Sync + 'static {
    /// `size` is above 0.
    fn allocate(cx: &Current, size: usize) -> AclResult<Self>;
    fn address(&self) -> usize;
}

impl Block for DeviceBlock {
    fn allocate(cx: &Current, size: usize) -> AclResult<Self> {
        // SAFETY: `raw` is writable.
        Self::create(cx, |raw| unsafe {
            acl!(cx.functions, aclrtMalloc(raw, size, ACL_MEM_MALLOC_HUGE_FIRST))
        })
    }

    fn address(&self) -> usize {
        self.raw
    }
}

impl Block for PinnedBlock {
    fn allocate(cx: &Current, size: usize) -> AclResult<Self> {
        // SAFETY: `raw` is writable.
        Self::create(cx, |raw| unsafe { acl!(cx.functions, aclrtMallocHost(raw, size)) })
    }

    fn address(&self) -> usize {
        self.raw
    }
}
