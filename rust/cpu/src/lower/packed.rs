//! Products with quantised weights, or with one weight for each expert. Only chosen experts are read.

use std::ops::Range;

use ar_core::op::{Operator, PackedMatMul, Packing, Ports};
use ar_core::{DType, Signature, TensorDesc};
use ar_kernels::elementwise::{combine, map};
use ar_kernels::matmul::{Product, widen};
use ar_kernels::parallel::for_each_row;
use ar_kernels::{Rows, dequantising, integer};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use smallvec::SmallVec;

use crate::kernel::CpuKernel;

pub(super) fn supports(params: &PackedMatMul, x: &Signature) -> bool {
    let dtype = if let Packing::Integer { dtype, .. } = params.packing { dtype } else { x.dtype };
    dtype != DType::F64 && x.dims[1].known() != Some(0)
}

/// One expert's share of the work.
struct Share<'a> {
    ports: Ports,
    descs: &'a [TensorDesc],
    inputs: &'a [&'a [u8]],
    /// Its number, and how many there are.
    expert: (usize, usize),
    rows: Range<usize>,
    depth: usize,
}

impl<'a> Share<'a> {
    fn whole<T: Pod>(&self, port: &str) -> Option<&'a [T]> {
        self.ports.find(port, self.inputs).map(|&bytes| cast_slice(bytes))
    }

    fn own<T: Pod>(&self, port: &str) -> Option<&'a [T]> {
        let ((expert, experts), all) = (self.expert, self.whole::<T>(port)?);
        all.chunks_exact(all.len() / experts).nth(expert)
    }

    fn given<T: Pod>(&self, port: &str) -> &'a [T] {
        self.own(port).expect("this form has it")
    }

    fn has(&self, port: &str, dtype: DType) -> bool {
        self.ports.find(port, self.descs).is_some_and(|desc| desc.dtype() == dtype)
    }

    fn of_integers<T: Rows<Wide = f32>>(&self, a: &[i16], weight: &[i8], out: &mut [T]) {
        let by_token = self.whole::<f32>("token_scale").map(|all| &all[self.rows.clone()]);
        let (is_exact, is_wide) = (self.has("bias", DType::I32), self.has("scale", DType::F32));
        let before = is_exact.then(|| self.given::<i32>("bias"));
        let after = if is_exact { None } else { self.own::<T>("bias") };
        let (wide, narrow) = if is_wide {
            (self.given::<f32>("scale"), &[][..])
        } else {
            (&[][..], self.given::<T>("scale"))
        };
        integer::multiply(a, weight, self.depth, out, &|row, left, sums, out| {
            let factor = by_token.map_or(1.0, |all| all[row]);
            T::write(out, |out| {
                for ((at, &sum), out) in (left..).zip(sums).zip(out) {
                    let sum = before.map_or(sum, |bias| sum.wrapping_add(bias[at]));
                    let y =
                        sum as f32 * if is_wide { wide[at] } else { narrow[at].to_wide() } * factor;
                    *out = after.map_or(y, |bias| y + bias[at].to_wide());
                }
            });
        });
    }

    fn of_floats<T: Rows<Wide = f32>>(&self, packing: Packing, a: &[f32], out: &mut [T]) {
        let (k, m, bias) = (self.depth, self.rows.len(), self.own::<T>("bias"));
        let mut multiply =
            |row: dequantising::WriteRow| dequantising::multiply(a, (k, row), bias, out);
        match packing {
            Packing::Scaled { group_size } => {
                let (weight, offsets, scales) = (
                    self.given::<i8>("weight"),
                    self.given::<T>("offset"),
                    self.given::<T>("scale"),
                );
                multiply(&|row, out| {
                    let groups =
                        weight[row * k..][..k].chunks(group_size).zip(out.chunks_mut(group_size));
                    for (at, (xs, out)) in (row * k.div_ceil(group_size)..).zip(groups) {
                        let (offset, scale) = (offsets[at].to_wide(), scales[at].to_wide());
                        map(xs, out, |x| (f32::from(x) - offset) * scale);
                    }
                })
            }
            Packing::Coded { group_size } => {
                let (weight, scales) = (self.given::<u8>("weight"), self.given::<f32>("scale"));
                let table = self
                    .whole::<f32>("table")
                    .and_then(<[_]>::first_chunk::<256>)
                    .expect("it was checked");
                multiply(&|row, out| {
                    let groups =
                        weight[row * k..][..k].chunks(group_size).zip(out.chunks_mut(group_size));
                    for (&scale, (xs, out)) in
                        scales[row * k.div_ceil(group_size)..].iter().zip(groups)
                    {
                        combine(out, xs, |_, x| table[usize::from(x)] * scale);
                    }
                })
            }
            _ if m > 2 => {
                multiply(&|row, out| T::widen(&self.given::<T>("weight")[row * k..][..k], out))
            }
            _ => Product { m, k, n: out.len() / m, transpose_b: true }.streamed(
                a,
                self.given("weight"),
                bias,
                out,
            ),
        }
    }
}

/// Each byte's low half goes to an even row, and its high half to the next.
fn unpack(weight: &[i8], depth: usize, out: &mut [i8]) {
    for_each_row(out, depth, depth / 4, |row, out| {
        let shift = if row % 2 == 0 { 4 } else { 0 };
        map(&weight[row / 2 * depth..], out, |byte| byte << shift >> 4);
    });
}

/// The kernel, and the bytes of scratch that it needs.
pub(super) fn lower(
    params: &PackedMatMul,
    inputs: &[TensorDesc],
    out: &TensorDesc,
) -> (CpuKernel, usize) {
    let (descs, ports, packing) = (inputs.to_vec(), params.ports(), params.packing);
    let (depth, width, elements) = (inputs[0].shape()[1], out.shape()[1], inputs[0].elements());
    let is_int4 = matches!(packing, Packing::Integer { is_int4: true, .. });
    let kernel = with_type!(out.dtype(), T in [F32 f32, F16 f16, BF16 bf16], {
        CpuKernel::new(out.elements().saturating_mul(depth), move |args| {
            let inputs: SmallVec<[&[u8]; 8]> = descs.iter().map(|_| args.input()).collect();
            let (out, (wide, unpacked)) = (args.output::<T>(), args.output::<u8>().split_at_mut(4 * elements));
            let all_rows = [(elements / depth) as i64];
            let counts = ports.find("counts", &inputs).map_or(&all_rows[..], |&bytes| cast_slice(bytes));
            match packing {
                Packing::Integer { .. } => map(cast_slice::<_, i8>(inputs[0]), cast_slice_mut(wide), i16::from),
                _ => widen::<T>(cast_slice(inputs[0]), cast_slice_mut(wide)),
            }
            let mut start = 0;
            for (expert, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                let (rows, expert) = (start..start + count as usize, (expert, counts.len()));
                let (own, out) = (rows.start * depth..rows.end * depth, &mut out[rows.start * width..rows.end * width]);
                start = rows.end;
                let share = Share { ports, descs: &descs, inputs: &inputs, expert, rows, depth };
                if !matches!(packing, Packing::Integer { .. }) {
                    share.of_floats(packing, &cast_slice(wide)[own], out);
                } else if is_int4 {
                    unpack(share.given("weight"), depth, cast_slice_mut(unpacked));
                    share.of_integers(&cast_slice(wide)[own], cast_slice(unpacked), out);
                } else {
                    share.of_integers(&cast_slice(wide)[own], share.given("weight"), out);
                }
            }
        })
    });
    (kernel, 4 * elements + if is_int4 { width * depth } else { 0 })
}
