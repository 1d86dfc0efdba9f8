//! Running an AI CPU kernel that decides its outputs' shapes, and getting its results back.
//!
//! Bounded outputs are allocated at their largest, and their shapes return in the ext-info. An
//! unbounded kernel allocates its own, and describes each in a summary for the copy task.

use ar_core::sync::lock;
use ar_core::task::{ADDRESS_BYTES, Driven, Driver, Turn};
use ar_core::{DeviceMemory, Error, Memory, Result, TensorDesc, bail, ensure};
use bytemuck::{Pod, Zeroable};

use crate::aicpu_args::{Length, Prepared, Promise, ShapeKind, with_head};
use crate::ext_info::{self, Record};

/// The task's functions.
const KERNEL: usize = 0;
const COPY: usize = 1;

/// What an unbounded kernel writes in place of each output. Both sizes count bytes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Summary {
    pub shape_address: u64,
    pub shape_size: u64,
    pub data_address: u64,
    pub data_size: u64,
}

// SAFETY: it is four integers, with no padding between them.
unsafe impl Zeroable for Summary {}
// SAFETY: as above.
unsafe impl Pod for Summary {}

pub(crate) struct DataDependent {
    pub kind: ShapeKind,
    pub prepared: Prepared,
    pub input_count: usize,
    pub promises: Vec<Promise>,
    pub largest: Vec<TensorDesc>,
}

fn holding(device: &dyn DeviceMemory, bytes: &[u8]) -> Result<Memory> {
    let memory = device.allocate(bytes.len())?;
    // SAFETY: the memory is new, and long enough.
    unsafe { device.upload(bytes, &memory) }.map(|()| memory)
}

/// # Safety
///
/// Nothing is writing to `memory`, which is `device`'s and holds that many values.
unsafe fn fetch<T: Pod>(
    device: &dyn DeviceMemory,
    memory: &Memory,
    count: usize,
) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); count];
    // SAFETY: the caller's promise.
    unsafe { device.download(memory, bytemuck::cast_slice_mut(&mut values)) }.map(|()| values)
}

impl Promise {
    /// The output that the kernel says that it has made, if that is what was promised.
    fn check(&self, index: usize, dims: &[i64]) -> Result<TensorDesc> {
        let fits = |(&dim, length): (&i64, &Length)| {
            usize::try_from(dim).is_ok_and(|dim| match *length {
                Length::Exactly(length) => dim == length,
                Length::AtMost(bound) => dim <= bound,
                Length::Any => true,
            })
        };
        ensure!(
            dims.len() == self.lengths.len() && dims.iter().zip(&self.lengths).all(fits),
            "the kernel gave output {index} the shape {dims:?}, expected {:?}",
            self.lengths
        );
        TensorDesc::new(self.dtype, &dims.iter().map(|&dim| dim as usize).collect::<Vec<_>>())
    }
}

impl DataDependent {
    /// # Safety
    ///
    /// As for `Driven::run`. `outputs` are what the kernel expects in its output slots.
    unsafe fn call(
        &self,
        turn: &Turn,
        stream: &mut dyn Driver,
        outputs: &[usize],
    ) -> Result<Memory> {
        let side_data = holding(turn.bound.device(), &self.prepared.side_data)?;
        let inputs = turn.slots[..self.input_count].iter().map(|&(address, _)| address);
        let addresses: Vec<_> =
            inputs.chain(outputs.iter().copied()).chain([side_data.address()]).collect();
        // SAFETY: each address is of live memory of the size that the ext-info tells the kernel.
        let call = |args: &mut [u8]| unsafe { stream.call(KERNEL, args) };
        self.prepared.args.with_addresses(|slot| addresses[slot], call).map(|()| side_data)
    }

    /// # Safety
    ///
    /// As for `Driven::run`.
    unsafe fn run_bounded(&self, turn: &Turn, stream: &mut dyn Driver) -> Result<Vec<Memory>> {
        let device = turn.bound.device();
        let results = self.largest.iter().map(|desc| device.allocate(desc.bytes()));
        let results = results.collect::<Result<Vec<_>>>()?;
        let addresses: Vec<_> = results.iter().map(Memory::address).collect();
        // SAFETY: the caller's promise. The kernel has ended by the time that its answer is read.
        let answer = unsafe {
            fetch(device, &self.call(turn, stream, &addresses)?, self.prepared.ext_info_len)
        }?;
        let records = ext_info::parse(&answer, self.input_count, results.len())?;
        let is_shapes =
            |record| if let Record::OutputShapes(all) = record { Some(all) } else { None };
        let Some(shapes) = records.into_iter().find_map(is_shapes) else {
            bail!("the kernel has overwritten the output shapes' record in its ext-info");
        };
        for (index, (promise, shape)) in self.promises.iter().zip(shapes).enumerate() {
            promise.check(index, &shape.dims)?;
            let slot = turn.memory(self.input_count + index);
            // SAFETY: the slot is this task's output, and has room for the rank just checked.
            unsafe { device.upload(bytemuck::cast_slice(&shape.dims), &slot) }?;
        }
        Ok(results)
    }

    /// # Safety
    ///
    /// As for `Driven::run`.
    unsafe fn run_unbounded(&self, turn: &Turn, stream: &mut dyn Driver) -> Result<Vec<Memory>> {
        let (device, count) = (turn.bound.device(), self.promises.len());
        let place = holding(device, bytemuck::cast_slice(&vec![Summary::default(); count]))?;
        let addresses: Vec<_> =
            (0..count).map(|index| place.address() + index * size_of::<Summary>()).collect();
        // SAFETY: the caller's promise. The kernel has ended by the time that its answer is read.
        let summaries: Vec<Summary> = unsafe {
            self.call(turn, stream, &addresses)?;
            fetch(device, &place, count)
        }?;

        let shape_slots = &turn.slots[self.input_count..][..count];
        let allocate = |(index, (summary, &(_, expected))): (
            usize,
            (&Summary, &(usize, usize)),
        )| {
            let Summary { shape_address, shape_size, data_address, data_size } = *summary;
            ensure!(
                shape_size == expected as u64,
                "the summary of output {index} has a shape of {shape_size} bytes, expected {expected}"
            );
            ensure!(
                (shape_address != 0 || shape_size == 0) && (data_address != 0 || data_size == 0),
                "the summary of output {index} has a null address for bytes that it counts"
            );
            device.allocate(data_size as usize)
        };
        let results: Result<Vec<_>> =
            summaries.iter().zip(shape_slots).enumerate().map(allocate).collect();
        // After a failure nothing is copied, but the kernel's allocations are still released.
        let entries =
            summaries.iter().zip(shape_slots).enumerate().flat_map(|(index, (s, slot))| {
                let result = results.as_ref().ok().map(|results| results[index].address() as u64);
                let size = |bytes: u64| result.map_or(0, |_| bytes);
                [
                    [1, size(s.data_size), s.data_address, result.unwrap_or(0)],
                    [1, size(s.shape_size), s.shape_address, slot.0 as u64],
                ]
            });
        // SAFETY: each target has the size in its entry, and the kernel vouches for the sources.
        unsafe { copy_task(device, stream, &entries.collect::<Vec<_>>()) }?;

        let results = results?;
        for (index, (promise, result)) in self.promises.iter().zip(&results).enumerate() {
            let slot = turn.memory(self.input_count + index);
            // SAFETY: the copy task has ended, and the slot holds a length for each axis.
            let desc =
                promise.check(index, &unsafe { fetch(device, &slot, promise.lengths.len()) }?)?;
            ensure!(
                result.size() == desc.bytes(),
                "the summary of output {index} has {} bytes of data, but a {desc} has {}",
                result.size(),
                desc.bytes()
            );
        }
        Ok(results)
    }
}

/// Each entry is a release flag, a size, a source and a target. The task gets them as four arrays,
/// and their number as its private data.
///
/// # Safety
///
/// The sources and targets are valid for those sizes.
unsafe fn copy_task(
    device: &dyn DeviceMemory,
    stream: &mut dyn Driver,
    entries: &[[u64; 4]],
) -> Result<()> {
    let column = |field: usize| {
        let values: Vec<_> = entries.iter().map(|entry| entry[field]).collect();
        holding(device, bytemuck::cast_slice(&values))
    };
    let arrays = (0..4).map(column).collect::<Result<Vec<_>>>()?;
    let count = (entries.len() as u64).to_le_bytes();
    let args = with_head(&[entries.len() * ADDRESS_BYTES; 4], 0, &count);
    // SAFETY: the caller's promise, and the arrays outlive the call.
    args.with_addresses(|slot| arrays[slot].address(), |args| unsafe { stream.call(COPY, args) })
}

impl Driven for DataDependent {
    unsafe fn run(&self, turn: &Turn, stream: &mut dyn Driver) -> Result<()> {
        let kept = turn.results.ok_or_else(|| Error::new("no later segment takes its results"))?;
        // SAFETY: the caller's promise.
        let results = unsafe {
            match self.kind {
                ShapeKind::Unbounded => self.run_unbounded(turn, stream),
                _ => self.run_bounded(turn, stream),
            }
        }?;
        lock(kept).insert(turn.node, results);
        Ok(())
    }
}
