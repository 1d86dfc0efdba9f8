use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Number;
use crate::simd::vectorized;

/// How many widened elements a kernel keeps on its stack.
pub(crate) const BLOCK: usize = 512;

/// A type that tensors are stored in. Half types compute in float32 and round once, at the end.
pub trait Element: Pod + Send + Sync {
    type Wide: Number;

    /// The longest slice that [`Element::read`] and [`Element::write`] accept.
    const SPAN: usize;

    fn widen(xs: &[Self], out: &mut [Self::Wide]);
    fn narrow(xs: &[Self::Wide], out: &mut [Self]);
    fn to_wide(self) -> Self::Wide;
    fn from_wide(value: Self::Wide) -> Self;

    /// Rounds wide values as storing them would.
    #[inline]
    fn round(xs: &mut [Self::Wide]) {
        if Self::SPAN == BLOCK {
            for xs in xs.chunks_mut(BLOCK) {
                let stored = &mut [Self::zeroed(); BLOCK][..xs.len()];
                Self::narrow(xs, stored);
                Self::widen(stored, xs);
            }
        }
    }

    /// Shows `xs` to `body` in the wide type.
    #[inline]
    fn read<R>(xs: &[Self], body: impl FnOnce(&[Self::Wide]) -> R) -> R {
        let wide = &mut [Self::Wide::ZERO; BLOCK][..xs.len()];
        Self::widen(xs, wide);
        body(wide)
    }

    /// Lets `body` fill `out` in the wide type.
    #[inline]
    fn write(out: &mut [Self], body: impl FnOnce(&mut [Self::Wide])) {
        let wide = &mut [Self::Wide::ZERO; BLOCK][..out.len()];
        body(wide);
        Self::narrow(wide, out);
    }
}

macro_rules! already_wide {
    ($($number:ty)+) => {$(
        impl Element for $number {
            type Wide = Self;
            const SPAN: usize = usize::MAX;

            #[inline(always)]
            fn widen(xs: &[Self], out: &mut [Self]) {
                out.copy_from_slice(xs);
            }

            #[inline(always)]
            fn narrow(xs: &[Self], out: &mut [Self]) {
                out.copy_from_slice(xs);
            }

            #[inline(always)]
            fn to_wide(self) -> Self {
                self
            }

            #[inline(always)]
            fn from_wide(value: Self) -> Self {
                value
            }

            #[inline(always)]
            fn read<R>(xs: &[Self], body: impl FnOnce(&[Self]) -> R) -> R {
                body(xs)
            }

            #[inline(always)]
            fn write(out: &mut [Self], body: impl FnOnce(&mut [Self])) {
                body(out);
            }
        }
    )+};
}

already_wide!(f32 f64 i8 i16 i32 i64 u8 u16 u32 u64);

impl Element for f16 {
    type Wide = f32;
    const SPAN: usize = BLOCK;

    fn widen(xs: &[Self], out: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || xs.convert_to_f32_slice(out),
        );
    }

    fn narrow(xs: &[f32], out: &mut [Self]) {
        vectorized(
            #[inline(always)]
            || out.convert_from_f32_slice(xs),
        );
    }

    #[inline(always)]
    fn to_wide(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn from_wide(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Element for bf16 {
    type Wide = f32;
    const SPAN: usize = BLOCK;

    fn widen(xs: &[Self], out: &mut [f32]) {
        crate::simd::map(xs, out, Self::to_wide);
    }

    fn narrow(xs: &[f32], out: &mut [Self]) {
        crate::simd::map(xs, out, Self::from_wide);
    }

    #[inline(always)]
    fn to_wide(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn from_wide(value: f32) -> Self {
        Self::from_f32(value)
    }
}
