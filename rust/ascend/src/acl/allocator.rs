//! Keeps freed blocks for reuse. Allocating on an NPU is slow, and addresses that recur are what
//! lets a capture be replayed.
//!
//! A lease is dropped only after the runs that use it have ended, so a cached block is idle.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ar_acl_sys::{ACL_ERROR_RT_DEVICE_OOM, ACL_ERROR_RT_MEMORY_ALLOCATION};
use ar_core::sync::lock;

use crate::acl::context::Context;
use crate::acl::handles::Block;
use crate::acl::library::check_not_forked;
use crate::acl::status::AclResult;

const MAX_IDLE_BYTES: usize = 256 << 20;
const MAX_IDLE_BLOCKS: usize = 512;

/// What `len` bytes need as a piece of an allocation: kernels may touch 32 bytes past a multiple of
/// 32, and the next piece has to start on a 64-byte boundary.
pub(crate) fn padded(len: usize) -> usize {
    (len + 32).next_multiple_of(64)
}

type BeforeFree = Box<dyn Fn(Range<usize>) + Send + Sync>;

pub(crate) struct Allocator<B> {
    context: Arc<Context>,
    /// Oldest first, each with its size.
    idle: Mutex<VecDeque<(B, usize)>>,
    before_free: BeforeFree,
}

pub(crate) struct Lease<B: Block> {
    allocator: Arc<Allocator<B>>,
    block: Option<(B, usize)>,
}

impl<B: Block> Allocator<B> {
    pub fn new(context: &Arc<Context>, before_free: BeforeFree) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), idle: Mutex::default(), before_free })
    }

    pub fn lease(self: &Arc<Self>, len: usize) -> AclResult<Lease<B>> {
        // Sizes come in steps of at most an eighth, so that shapes which vary still find a block.
        let size = padded(len).next_multiple_of((len.next_power_of_two() / 16).clamp(512, 2 << 20));
        let mut idle = lock(&self.idle);
        let cached =
            idle.iter().rposition(|&(_, cached)| cached == size).and_then(|at| idle.remove(at));
        drop(idle);
        let block = cached.map_or_else(|| self.allocate(size).map(|block| (block, size)), Ok)?;
        Ok(Lease { allocator: self.clone(), block: Some(block) })
    }

    fn allocate(&self, size: usize) -> AclResult<B> {
        let cx = self.context.enter()?;
        match B::allocate(&cx, size) {
            Err(status)
                if status.is_one_of(&[ACL_ERROR_RT_MEMORY_ALLOCATION, ACL_ERROR_RT_DEVICE_OOM]) =>
            {
                self.trim(0);
                B::allocate(&cx, size)
            }
            outcome => outcome,
        }
    }

    /// Frees the oldest idle blocks until at most `bytes` are left.
    fn trim(&self, bytes: usize) {
        let mut idle = lock(&self.idle);
        let mut total: usize = idle.iter().map(|(_, size)| size).sum();
        let mut freed = Vec::new();
        while total > bytes || idle.len() > MAX_IDLE_BLOCKS {
            freed.extend(idle.pop_front().inspect(|(_, size)| total -= size));
        }
        drop(idle);
        for (block, size) in freed {
            (self.before_free)(block.address()..block.address() + size);
        }
    }
}

impl<B: Block> Lease<B> {
    pub fn address(&self) -> usize {
        self.block.as_ref().map_or(0, |(block, _)| block.address())
    }
}

impl<B: Block> Drop for Lease<B> {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that is gone.
        if check_not_forked().is_ok() {
            lock(&self.allocator.idle).extend(self.block.take());
            self.allocator.trim(MAX_IDLE_BYTES);
        }
    }
}
