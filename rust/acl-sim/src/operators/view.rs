//! Element types, and strided views of memory.

use std::borrow::Cow;
use std::slice;

use ar_acl_sys::ACLNN_ERR_PARAM_INVALID;
use ar_kernels::Walk;
use ar_kernels::elementwise::round_to_odd;
use half::{bf16, f16};

use crate::refusal::{Outcome, refuse};

/// Wide enough for any element.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    pub fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn int(self) -> i128 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i128,
        }
    }

    pub fn is_true(self) -> bool {
        self.float() != 0.0
    }
}

macro_rules! kinds {
    ($($name:ident = $code:literal as $type:ty, $decode:expr, $encode:expr;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($name = $code,)+
        }

        impl Kind {
            pub fn from_code(code: i32) -> Outcome<Self> {
                match code {
                    $($code => Ok(Self::$name),)+
                    _ => Err(refuse(ACLNN_ERR_PARAM_INVALID, format!("dtype {code} is not simulated"))),
                }
            }

            pub fn size(self) -> usize {
                match self { $(Self::$name => size_of::<$type>(),)+ }
            }

            pub fn decode(self, bytes: &[u8]) -> Number {
                match self { $(Self::$name => $decode(bytemuck::pod_read_unaligned::<$type>(bytes)),)+ }
            }

            /// Floats round once, and integers wrap.
            pub fn encode(self, value: Number, out: &mut Vec<u8>) {
                match self { $(Self::$name => out.extend_from_slice(bytemuck::bytes_of::<$type>(&$encode(value))),)+ }
            }
        }
    };
}

fn int(value: impl Into<i128>) -> Number {
    Number::Int(value.into())
}

fn float(value: impl Into<f64>) -> Number {
    Number::Float(value.into())
}

kinds! {
    F32 = 0 as f32, float, |n: Number| n.float() as f32;
    F16 = 1 as f16, float, |n: Number| f16::from_f32(round_to_odd(n.float()));
    BF16 = 27 as bf16, float, |n: Number| bf16::from_f32(n.float() as f32);
    F64 = 11 as f64, float, Number::float;
    I8 = 2 as i8, int, |n: Number| n.int() as i8;
    I16 = 6 as i16, int, |n: Number| n.int() as i16;
    I32 = 3 as i32, int, |n: Number| n.int() as i32;
    I64 = 9 as i64, int, |n: Number| n.int() as i64;
    U8 = 4 as u8, int, |n: Number| n.int() as u8;
    U16 = 7 as u16, int, |n: Number| n.int() as u16;
    U32 = 8 as u32, int, |n: Number| n.int() as u32;
    U64 = 10 as u64, int, |n: Number| n.int() as u64;
    Bool = 12 as u8, int, |n: Number| u8::from(n.is_true());
}

impl Kind {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

/// Lengths, strides, the offset and the storage count elements. The view lies inside the storage.
#[derive(Clone, Debug)]
pub struct View {
    pub address: usize,
    pub kind: Kind,
    pub dims: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
    pub storage: usize,
    pub format: ar_core::Format,
}

impl View {
    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn storage_bytes(&self) -> usize {
        self.storage * self.kind.size()
    }

    pub fn is_contiguous(&self) -> bool {
        let expected = |axis: usize| self.dims[axis + 1..].iter().product::<usize>();
        (0..self.dims.len())
            .all(|axis| self.dims[axis] == 1 || self.strides[axis] == expected(axis))
    }

    pub fn broadcast(&self, dims: &[usize]) -> Self {
        let added = dims.len() - self.dims.len();
        let own = self
            .dims
            .iter()
            .zip(&self.strides)
            .map(|(&length, &stride)| if length == 1 { 0 } else { stride });
        Self {
            dims: dims.to_vec(),
            strides: std::iter::repeat_n(0, added).chain(own).collect(),
            ..self.clone()
        }
    }

    /// With `axes` moved to the end, in that order.
    pub fn with_last(&self, axes: &[usize]) -> Self {
        let order: Vec<_> = (0..self.dims.len())
            .filter(|axis| !axes.contains(axis))
            .chain(axes.iter().copied())
            .collect();
        let pick = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect();
        Self { dims: pick(&self.dims), strides: pick(&self.strides), ..self.clone() }
    }

    /// Position `index` along `axis`.
    pub fn at(&self, axis: usize, index: usize) -> Self {
        let mut part = self.clone();
        (part.dims[axis], part.offset) = (1, self.offset + index * self.strides[axis]);
        part
    }

    /// Calls `visit` with each stretch of adjacent elements: its byte in row-major order, its
    /// byte in the storage, and its size.
    pub fn for_each_stretch(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let axes = self
            .dims
            .iter()
            .zip(&self.strides)
            .rev()
            .map(|(&length, &stride)| (length, [stride as isize]));
        let (walk, size) = (Walk::new([self.offset], axes), self.kind.size());
        let [step] = walk.steps().map(|step| step as usize);
        walk.for_each_run(0..self.len(), |run, [at]| match step {
            1 => visit(run.start * size, at * size, run.len() * size),
            _ => run
                .enumerate()
                .for_each(|(i, place)| visit(place * size, (at + i * step) * size, size)),
        });
    }
}

/// A view whose storage is live host memory that nothing else is using.
pub struct Live(View);

impl std::ops::Deref for Live {
    type Target = View;

    fn deref(&self) -> &View {
        &self.0
    }
}

impl Live {
    /// # Safety
    ///
    /// The storage stays live and otherwise unused. The result of `bytes` is not kept across a
    /// write to the same storage.
    pub unsafe fn new(view: View) -> Self {
        Self(view)
    }

    /// Another view of the same storage.
    pub fn map(&self, change: impl FnOnce(&View) -> View) -> Self {
        Self(View { address: self.address, storage: self.storage, kind: self.kind, ..change(self) })
    }

    /// The elements in row-major order.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        // SAFETY: see `new`.
        let storage =
            unsafe { slice::from_raw_parts(self.address as *const u8, self.storage_bytes()) };
        let size = self.kind.size();
        if self.is_contiguous() {
            return Cow::Borrowed(&storage[self.offset * size..][..self.len() * size]);
        }
        let mut bytes = vec![0; self.len() * size];
        self.for_each_stretch(|place, at, len| match len {
            // A fixed size makes the commonest case a single move.
            4 => bytes[place..place + 4].copy_from_slice(&storage[at..at + 4]),
            _ => bytes[place..][..len].copy_from_slice(&storage[at..][..len]),
        });
        Cow::Owned(bytes)
    }

    pub fn numbers(&self) -> Vec<Number> {
        self.bytes()
            .chunks_exact(self.kind.size())
            .map(|element| self.kind.decode(element))
            .collect()
    }

    pub fn floats(&self) -> Vec<f64> {
        self.bytes()
            .chunks_exact(self.kind.size())
            .map(|element| self.kind.decode(element).float())
            .collect()
    }

    pub fn write_bytes(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len() * self.kind.size());
        // SAFETY: see `new`.
        let storage =
            unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.storage_bytes()) };
        self.for_each_stretch(|place, at, len| {
            storage[at..][..len].copy_from_slice(&bytes[place..][..len])
        });
    }

    pub fn write(&self, values: impl IntoIterator<Item = Number>) {
        let mut bytes = Vec::with_capacity(self.len() * self.kind.size());
        values.into_iter().for_each(|value| self.kind.encode(value, &mut bytes));
        self.write_bytes(&bytes);
    }

    pub fn write_floats(&self, values: impl IntoIterator<Item = f64>) {
        self.write(values.into_iter().map(Number::Float));
    }
}
