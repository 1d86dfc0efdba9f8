use std::cmp::Ordering;

use ar_core::op::{CumSum, Merge, Scatter, TakeAlong, TopK, axis_index};
use ar_core::{Result, TensorDesc};
use ar_kernels::{Element, Number, Walk};

use super::movement::strides;
use crate::kernel::CpuKernel;

/// A running sum goes in blocks, so that small terms are not lost in a large total.
const SUMMED_BLOCK: usize = 1024;

pub(super) fn shape_of(x: &TensorDesc) -> CpuKernel {
    let lengths: Vec<_> = x.shape().iter().map(|&length| length as i64).collect();
    CpuKernel::new(0, move |args| {
        args.input::<u8>();
        args.output().copy_from_slice(&lengths);
    })
}

pub(super) fn arange() -> CpuKernel {
    CpuKernel::new(0, |args| args.output::<i64>().iter_mut().zip(0..).for_each(|(out, i)| *out = i))
}

/// The length of `axis`, and the distance between its elements.
fn lanes(x: &TensorDesc, axis: i64) -> Result<(usize, usize)> {
    let axis = axis_index(axis, x.shape().len())?;
    Ok((x.shape()[axis], strides(x)[axis]))
}

pub(super) fn cumsum(params: &CumSum, x: &TensorDesc) -> Result<CpuKernel> {
    let (length, inner) = lanes(x, params.axis)?;
    Ok(with_type!(x.dtype(), T in all, CpuKernel::new(0, move |args| {
        let (xs, out) = (args.input::<T>(), args.output::<T>());
        for (xs, out) in xs.chunks(length * inner).zip(out.chunks_mut(length * inner)) {
            for lane in 0..inner {
                let zero = <T as Element>::Wide::ZERO;
                let (mut before, mut block) = (zero, zero);
                for (count, at) in (lane..xs.len()).step_by(inner).enumerate() {
                    if count % SUMMED_BLOCK == 0 {
                        (before, block) = (before.plus(block), zero);
                    }
                    block = block.plus(xs[at].to_wide());
                    out[at] = T::from_wide(before.plus(block));
                }
            }
        }
    })))
}

fn nan_last<W: Number>(a: W, b: W) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

/// The kernel, and its scratch: one position for each element of the axis.
pub(super) fn top_k(params: &TopK, x: &TensorDesc) -> Result<(CpuKernel, usize)> {
    let (length, inner) = lanes(x, params.axis)?;
    let (k, largest) = (params.k.unwrap_or(length), params.largest);
    let kernel = with_type!(x.dtype(), T in all, CpuKernel::new(0, move |args| {
        let xs = args.input::<T>();
        let (values, positions, order) = (args.output::<T>(), args.output::<i64>(), args.output::<usize>());
        for row in 0..xs.len() / length {
            let (outer, lane) = (row / inner, row % inner);
            let element = |place: usize| xs[(outer * length + place) * inner + lane];
            let compare = |a: &usize, b: &usize| {
                let ascending = nan_last(element(*a).to_wide(), element(*b).to_wide());
                if largest { ascending.reverse() } else { ascending }.then(a.cmp(b))
            };
            first_in_order(order, k, &compare);
            for (rank, &place) in order[..k].iter().enumerate() {
                let at = (outer * k + rank) * inner + lane;
                (values[at], positions[at]) = (element(place), place as i64);
            }
        }
    }));
    Ok((kernel, length * size_of::<usize>()))
}

/// Puts the first `k` positions, which is at least one, at the front of `order`.
fn first_in_order(order: &mut [usize], k: usize, compare: &dyn Fn(&usize, &usize) -> Ordering) {
    order.iter_mut().enumerate().for_each(|(place, slot)| *slot = place);
    order.select_nth_unstable_by(k - 1, compare);
    order[..k].sort_unstable_by(compare);
}

/// Finds the element of `x` that each index stands for.
struct Along {
    /// Over the indices, giving the element at position 0 of the axis.
    walk: Walk<1>,
    length: i64,
    stride: usize,
}

impl Along {
    fn new(x: &TensorDesc, index: &TensorDesc, axis: i64) -> Result<Self> {
        let (axis, mut strides) = (axis_index(axis, x.shape().len())?, strides(x));
        let stride = std::mem::take(&mut strides[axis]);
        let axes = index
            .shape()
            .iter()
            .zip(strides)
            .rev()
            .map(|(&length, stride)| (length, [stride as isize]));
        Ok(Self { walk: Walk::new([0], axes), length: x.shape()[axis] as i64, stride })
    }

    fn for_each<I: Copy + Into<i64>>(&self, indices: &[I], visit: &mut dyn FnMut(usize, usize)) {
        let [step] = self.walk.steps();
        self.walk.for_each_run(0..indices.len(), |run, [start]| {
            for (i, place) in run.enumerate() {
                let index: i64 = indices[place].into();
                let position = (index + if index < 0 { self.length } else { 0 }) as usize;
                visit(place, start + i * step as usize + position * self.stride);
            }
        });
    }
}

pub(super) fn take_along(params: &TakeAlong, inputs: &[TensorDesc]) -> Result<CpuKernel> {
    let along = Along::new(&inputs[0], &inputs[1], params.axis)?;
    Ok(with_type!(inputs[0].dtype(), T by size, with_type!(inputs[1].dtype(), I in indices, {
        CpuKernel::new(0, move |args| {
            let (xs, indices, out) = (args.input::<T>(), args.input::<I>(), args.output::<T>());
            along.for_each(indices, &mut |place, at| out[place] = xs[at]);
        })
    })))
}

fn merge<T: Element>(reduction: Option<Merge>, old: T, new: T) -> T {
    let combine = match reduction {
        None => return new,
        Some(Merge::Add) => Number::plus,
        Some(Merge::Mul) => Number::times,
        Some(Merge::Max) => Number::larger,
        Some(Merge::Min) => Number::smaller,
    };
    T::from_wide(combine(old.to_wide(), new.to_wide()))
}

pub(super) fn scatter(params: &Scatter, inputs: &[TensorDesc]) -> Result<CpuKernel> {
    let (along, reduction) = (Along::new(&inputs[0], &inputs[1], params.axis)?, params.reduction);
    Ok(with_type!(inputs[0].dtype(), T in all, with_type!(inputs[1].dtype(), I in indices, {
        CpuKernel::new(0, move |args| {
            let (xs, indices, updates) = (args.input::<T>(), args.input::<I>(), args.input::<T>());
            let out = args.output::<T>();
            out.copy_from_slice(xs);
            along.for_each(indices, &mut |place, at| out[at] = merge(reduction, out[at], updates[place]));
        })
    })))
}
