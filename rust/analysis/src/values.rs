//! Elements of any known type as floats.

use ar_core::DType;
use ar_kernels::difference::Real;
use bytemuck::{Pod, cast_slice};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use num_traits::AsPrimitive;

/// The floats that elements are widened to.
pub(crate) trait Wide: Real + Pod + Send + Sync {
    fn of(value: f64) -> Self;

    fn from_halves(halves: &[f16], out: &mut [Self]);
}

impl Wide for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }

    fn from_halves(halves: &[f16], out: &mut [Self]) {
        <f16 as ar_kernels::Element>::widen(halves, out);
    }
}

impl Wide for f64 {
    fn of(value: f64) -> Self {
        value
    }

    fn from_halves(halves: &[f16], out: &mut [Self]) {
        halves.convert_to_f64_slice(out);
    }
}

pub(crate) fn is_exact(dtype: DType) -> bool {
    dtype.is_integer() || dtype == DType::Bool
}

/// A complex element is two numbers.
pub(crate) fn parts(dtype: DType) -> usize {
    if matches!(dtype, DType::C64 | DType::C128) { 2 } else { 1 }
}

/// Whether float32 holds it. Like msprobe, this takes integers in float64.
pub(crate) fn is_narrow(dtype: DType) -> bool {
    !is_exact(dtype) && dtype.size() / parts(dtype) <= 4
}

fn e4m3(bits: u8) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> 3 & 15), f64::from(bits & 7) / 8.0);
    let magnitude = match exponent {
        _ if bits & 127 == 127 => f64::NAN,
        0 => fraction / 64.0,
        _ => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    if bits < 128 { magnitude } else { -magnitude }
}

/// Fills `out`, which has a place for each number in `bytes`. Those are aligned for `dtype`.
pub(crate) fn widen<F: Wide>(dtype: DType, bytes: &[u8], out: &mut [F]) {
    fn each<T: Pod, F: Wide>(bytes: &[u8], out: &mut [F], value: impl Fn(T) -> f64) {
        cast_slice(bytes).iter().zip(out).for_each(|(&x, out)| *out = F::of(value(x)));
    }
    match dtype {
        DType::F16 => F::from_halves(cast_slice(bytes), out),
        DType::BF16 => {
            each(bytes, out, |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16).into())
        }
        DType::F32 | DType::C64 => each(bytes, out, <f32 as AsPrimitive<f64>>::as_),
        DType::F64 | DType::C128 => each(bytes, out, |x: f64| x),
        DType::F8E5M2 => each(bytes, out, |x: u8| f16::from_bits(u16::from(x) << 8).to_f64()),
        DType::F8E4M3 => each(bytes, out, e4m3),
        DType::F8E8M0 => {
            each(
                bytes,
                out,
                |x: u8| if x == 255 { f64::NAN } else { 2f64.powi(i32::from(x) - 127) },
            )
        }
        DType::Bool => each(bytes, out, |x: u8| f64::from(x != 0)),
        DType::I8 => each::<i8, _>(bytes, out, AsPrimitive::as_),
        DType::U8 => each::<u8, _>(bytes, out, AsPrimitive::as_),
        DType::I16 => each::<i16, _>(bytes, out, AsPrimitive::as_),
        DType::U16 => each::<u16, _>(bytes, out, AsPrimitive::as_),
        DType::I32 => each::<i32, _>(bytes, out, AsPrimitive::as_),
        DType::U32 => each::<u32, _>(bytes, out, AsPrimitive::as_),
        DType::I64 => each::<i64, _>(bytes, out, AsPrimitive::as_),
        DType::U64 => each::<u64, _>(bytes, out, AsPrimitive::as_),
    }
}

/// All of `bytes`, which need not be aligned.
pub(crate) fn widened<F: Wide>(dtype: DType, bytes: &[u8]) -> Vec<F> {
    let bytes = &bytes[..bytes.len() / dtype.size() * dtype.size()];
    let mut aligned = vec![0u64; bytes.len().div_ceil(8)];
    let aligned = &mut bytemuck::cast_slice_mut(&mut aligned)[..bytes.len()];
    aligned.copy_from_slice(bytes);
    let mut out = vec![F::zero(); bytes.len() / dtype.size() * parts(dtype)];
    widen(dtype, aligned, &mut out);
    out
}

/// The element at `index`, if it is an integer that float64 may not hold.
pub(crate) fn large_integer(dtype: DType, bytes: &[u8], index: usize) -> Option<i128> {
    match dtype {
        DType::I64 => Some(cast_slice::<_, i64>(bytes)[index].into()),
        DType::U64 => Some(cast_slice::<_, u64>(bytes)[index].into()),
        _ => None,
    }
}
