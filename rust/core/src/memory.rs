use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::{Error, Result};

/// The alignment of AscendCL's allocations, and of a cache line.
const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

fn out_of_memory(len: usize) -> Error {
    Error::new(format_args!("out of memory: cannot allocate {len} bytes"))
}

/// 64-byte-aligned host memory. Allocation failure is an error, not an abort.
pub struct HostBuffer {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl HostBuffer {
    pub fn zeroed(len: usize) -> Result<Self> {
        // Aligning by hand lets the allocator hand out fresh pages without writing to them.
        let storage: Box<[u8]> = bytemuck::try_zeroed_slice_box(len.saturating_add(ALIGNMENT))
            .map_err(|()| out_of_memory(len))?;
        let start = storage.as_ptr().align_offset(ALIGNMENT);
        let mut buffer = Self { storage: storage.into(), start, len };
        buffer.prefer_huge_pages();
        Ok(buffer)
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let len = bytes.len();
        if len >= HUGE_PAGE {
            let mut buffer = Self::zeroed(len)?;
            buffer.copy_from_slice(bytes);
            return Ok(buffer);
        }
        // Smaller blocks are recycled, and zeroing one would cost as much as the copy.
        let mut storage = Vec::<u8>::new();
        storage.try_reserve_exact(len + ALIGNMENT).map_err(|_| out_of_memory(len))?;
        let start = storage.as_ptr().align_offset(ALIGNMENT);
        storage.resize(start, 0);
        storage.extend_from_slice(bytes);
        Ok(Self { storage, start, len })
    }

    /// Fewer page faults when filling a large tensor, and fewer TLB misses when streaming it.
    fn prefer_huge_pages(&mut self) {
        let skipped = self.as_ptr().align_offset(HUGE_PAGE);
        if let Some(pages) = self.get_mut(skipped..).filter(|pages| pages.len() >= HUGE_PAGE) {
            let len = pages.len() / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: the range is page-aligned and ours, and the advice leaves its contents alone.
            unsafe {
                libc::madvise(pages.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE);
            }
        }
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.len]
    }
}

/// A range of a device's address space, and whatever keeps it allocated.
pub struct Memory {
    address: usize,
    len: usize,
    writable: bool,
    /// Whether it is host memory of a device that has memory of its own too.
    pinned: bool,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Memory {
    /// # Safety
    ///
    /// For as long as `owner` lives, `len` bytes at `address` must be readable by the device that
    /// this memory is given to, and writable too if `writable`.
    pub unsafe fn new(
        address: usize,
        len: usize,
        writable: bool,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { address, len, writable, pinned: false, _owner: owner }
    }

    /// # Safety
    ///
    /// The address is the host's.
    pub unsafe fn pinned(self) -> Self {
        Self { pinned: true, ..self }
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }
}

impl From<HostBuffer> for Memory {
    fn from(buffer: HostBuffer) -> Self {
        let mut owner = Box::new(buffer);
        Self {
            address: owner.as_mut_ptr() as usize,
            len: owner.len,
            writable: true,
            pinned: false,
            _owner: owner,
        }
    }
}

impl From<Arc<HostBuffer>> for Memory {
    fn from(shared: Arc<HostBuffer>) -> Self {
        let (address, len) = (shared.as_ptr() as usize, shared.len);
        Self { address, len, writable: false, pinned: false, _owner: Box::new(shared) }
    }
}

/// The part of a device that allocates and copies.
pub trait DeviceMemory: Send + Sync {
    /// Whether device addresses are host addresses, so that host memory needs no copy.
    fn shares_host_memory(&self) -> bool;

    /// Memory of `len` bytes, aligned to 64 and padded as the device needs.
    fn allocate(&self, len: usize) -> Result<Memory>;

    /// As `allocate`, in host memory that the device's streams can copy to and from.
    fn allocate_on_host(&self, len: usize) -> Result<Memory> {
        self.allocate(len)
    }

    /// Copies `len` bytes of `source` to the start of `target` and waits for the copy.
    ///
    /// # Safety
    ///
    /// As for `upload` and `download`. The two do not overlap.
    unsafe fn copy(&self, source: &Memory, target: &Memory, len: usize) -> Result<()>;

    /// Copies `source` to the start of `target` and waits for the copy.
    ///
    /// # Safety
    ///
    /// `target` is this device's, writable and long enough, and nothing else is using it.
    unsafe fn upload(&self, source: &[u8], target: &Memory) -> Result<()>;

    /// Fills `target` from the start of `source` and waits for the copy.
    ///
    /// # Safety
    ///
    /// `source` is this device's and long enough, and nothing is writing to it.
    unsafe fn download(&self, source: &Memory, target: &mut [u8]) -> Result<()>;
}
