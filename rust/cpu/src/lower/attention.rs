use ar_core::TensorDesc;
use ar_core::op::{PagedAttention, Rope};
use ar_kernels::attention::{MAX_HEAD_SIZE, Paged, Rotation};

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
    };
    let cost = inputs[0].elements().saturating_mul(table[1]).saturating_mul(keys[1]);
    with_type!(inputs[0].dtype(), T in floats, CpuKernel::new(cost, move |args| {
        let (queries, caches) = (args.input::<T>(), [args.input(), args.input()]);
        let (table, lengths) = (args.input(), args.input());
        paged.attend(queries, caches, table, lengths, args.output());
    }))
}
