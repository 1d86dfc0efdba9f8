use ar_core::op::{Attention, PagedAttention, Rope};
use ar_core::{Dim, Signature, TensorDesc};
use ar_kernels::Walk;
use ar_kernels::attention::{MAX_HEAD_SIZE, Paged, Rotation, rotate_head};
use ar_kernels::dense_attention::{Dense, Operands, Strided, Strides};
use ar_kernels::parallel::for_each_row;

use super::movement::strides;
use crate::kernel::CpuKernel;

const _: () = assert!(PagedAttention::MAX_HEAD_SIZE <= MAX_HEAD_SIZE);

pub(super) fn rope(params: &Rope, inputs: &[TensorDesc]) -> CpuKernel {
    let (head_size, interleaved) = (inputs[2].shape()[1], params.interleaved);
    let rotations =
        [0, 1].map(|port| Rotation { width: inputs[port].shape()[1], head_size, interleaved });
    let (cost, has_lengths) = (inputs[0].elements().saturating_mul(4), inputs.len() == 5);
    with_type!(inputs[0].dtype(), T in floats, CpuKernel::new(cost, move |args| {
        let [query, key, cos, sin] = [(); 4].map(|()| args.input::<T>());
        if has_lengths {
            args.input::<i32>();
        }
        for (rotation, xs) in rotations.iter().zip([query, key]) {
            let out = args.output();
            if !out.is_empty() {
                rotation.apply(xs, cos, sin, out);
            }
        }
    }))
}

pub(super) fn store_in_cache(inputs: &[TensorDesc]) -> CpuKernel {
    let capacity: usize = inputs[2].shape()[..2].iter().product();
    CpuKernel::new(0, move |args| {
        let (new, slots) = ([args.input::<u8>(), args.input()], args.input::<i32>());
        for rows in new {
            let cache = args.output::<u8>();
            let width = cache.len() / capacity;
            for (token, &slot) in slots.iter().enumerate().filter(|&(_, &slot)| slot >= 0) {
                let row = &rows[token * width..][..width];
                cache[slot as usize * width..][..width].copy_from_slice(row);
            }
        }
    })
}

pub(super) fn paged(params: &PagedAttention, inputs: &[TensorDesc]) -> CpuKernel {
    let [query, keys, values, table] = [0, 1, 2, 3].map(|port| inputs[port].shape());
    let paged = Paged {
        heads: query[1],
        kv_heads: keys[2],
        key_size: keys[3],
        value_size: values[3],
        block_size: keys[1],
        most_blocks: table[1],
        scale: params.scale_for(keys[3]),
        window: params.window.map_or(usize::MAX, |size| size.get()),
    };
    let cost = inputs[0].elements().saturating_mul(table[1]).saturating_mul(keys[1]);
    type Attend<T> = fn(&Paged, &[T], [&[T]; 2], &[i32], &[i32], &mut [T]);
    fn kernel<T: bytemuck::Pod>(paged: Paged, cost: usize, attend: Attend<T>) -> CpuKernel {
        CpuKernel::new(cost, move |args| {
            let (queries, caches) = (args.input(), [args.input(), args.input()]);
            let (table, lengths): (&[i32], &[i32]) = (args.input(), args.input());
            let is_shared = table.len() < lengths.len() * paged.most_blocks;
            let repeated = is_shared.then(|| table.repeat(lengths.len()));
            attend(
                &paged,
                queries,
                caches,
                repeated.as_deref().unwrap_or(table),
                lengths,
                args.output(),
            );
        })
    }
    match inputs[0].dtype() {
        ar_core::DType::F64 => kernel::<f64>(paged, cost, Paged::attend),
        dtype => {
            with_type!(dtype, T in [F32 f32, F16 half::f16, BF16 half::bf16], kernel::<T>(paged, cost, Paged::attend_prompts))
        }
    }
}

/// Whether the tables have whole heads, and do not make the result larger than `x`.
pub(super) fn can_rotate(inputs: &[Signature]) -> bool {
    let x = &inputs[0];
    inputs[1..].iter().all(|table| {
        let mut axes = x.dims.iter().rev().zip(table.dims.iter().rev());
        let enlarges =
            |(own, theirs): (&Dim, &Dim)| own.known() == Some(1) && theirs.known() > Some(1);
        (1..=x.rank()).contains(&table.rank())
            && table.dims.last() == x.dims.last()
            && !axes.any(enlarges)
    })
}

pub(super) fn rotate(inputs: &[TensorDesc]) -> CpuKernel {
    let [(&size, heads), (_, cos), (_, sin)] =
        [0, 1, 2].map(|port| inputs[port].shape().split_last().expect("it has an axis"));
    let walk = Walk::broadcast(heads, [cos, sin]);
    with_type!(inputs[0].dtype(), T in floats, CpuKernel::new(4 * inputs[0].elements(), move |args| {
        let [xs, cos, sin] = [(); 3].map(|()| args.input::<T>());
        for_each_row(args.output(), size, 4 * size, |head, out| {
            let [first, second] = walk.locate(head).map(|row| row * size);
            rotate_head(&xs[head * size..], [&cos[first..], &sin[second..]], false, out);
        });
    }))
}

/// As four axes. One of length 1 broadcasts.
fn broadcast_strides(x: &TensorDesc) -> Strides {
    let mut all = [0; 4];
    for ((out, stride), &length) in
        all.iter_mut().rev().zip(strides(x).iter().rev()).zip(x.shape().iter().rev())
    {
        *out = if length == 1 { 0 } else { *stride };
    }
    all
}

pub(super) fn dense(params: &Attention, inputs: &[TensorDesc], out: &TensorDesc) -> CpuKernel {
    let mut steps: Vec<_> = inputs.iter().map(broadcast_strides).collect();
    for (port, steps) in steps.iter_mut().enumerate().take(3) {
        *steps = params.order(port).map(|axis| steps[axis]);
    }
    let (mut shape, mut out_strides) = ([0; 4], [0; 4]);
    for ((axis, &length), stride) in params.order(3).into_iter().zip(out.shape()).zip(strides(out))
    {
        (shape[axis], out_strides[axis]) = (length, stride);
    }
    let length = |port: usize, axis: usize| inputs[port].shape()[params.order(port)[axis]];
    let Attention { group, hiding, zeroes_nan, .. } = *params;
    let (keys, key_size, scale) = (length(2, 2), length(0, 3), params.scale as f32);
    let dense = Dense { shape, out_strides, keys, key_size, group, scale, zeroes_nan };
    let first_added = 3 + usize::from(hiding.is_some());
    with_type!(out.dtype(), T in [F32 f32, F16 half::f16, BF16 half::bf16], CpuKernel::new(dense.cost(), move |args| {
        let [query, key, value] = [0, 1, 2].map(|port| Strided(args.input::<T>(), steps[port]));
        let hiding = hiding.map(|x| (Strided(args.input(), steps[3]), x.when, x.fill.map_or(f32::NEG_INFINITY, |x| x as f32)));
        let added = steps[first_added..].iter().map(|&steps| Strided(args.input(), steps)).collect();
        dense.attend(&Operands { query, key, value, hiding, added }, args.output());
    }))
}
