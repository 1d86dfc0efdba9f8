//! Strided views of a node's tensors. Making one costs no task.

use ar_core::device::Operand;
use ar_core::{DType, Format, Shape};

use crate::acl::call::View;

#[derive(Clone, Copy, Debug)]
pub(super) struct Strided {
    pub operand: Operand,
    pub dtype: DType,
    pub dims: Shape,
    strides: Shape,
    offset: usize,
    /// The elements of the whole operand.
    storage: usize,
    format: Format,
}

fn row_major(dims: &[usize]) -> Shape {
    (1..=dims.len()).map(|axis| dims[axis..].iter().product()).collect()
}

impl Strided {
    pub fn whole(operand: Operand, dtype: DType, dims: &[usize]) -> Self {
        let (strides, storage) = (row_major(dims), dims.iter().product());
        Self {
            operand,
            dtype,
            dims: dims.iter().copied().collect(),
            strides,
            offset: 0,
            storage,
            format: Format::ND,
        }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.strides.iter().zip(row_major(&self.dims)).zip(&self.dims);
        axes.all(|((&stride, expected), &length)| stride == expected || length == 1)
    }

    /// For a contiguous view.
    pub fn reshaped(self, dims: &[usize]) -> Self {
        assert!(self.is_contiguous() && self.len() == dims.iter().product::<usize>());
        Self { dims: dims.iter().copied().collect(), strides: row_major(dims), ..self }
    }

    pub fn flat(self) -> Self {
        self.reshaped(&[self.len()])
    }

    /// A contiguous view as `[outer, length, inner]` around the adjacent `axes`.
    pub fn around(self, axes: std::ops::Range<usize>) -> Self {
        let parts = [&self.dims[..axes.start], &self.dims[axes.clone()], &self.dims[axes.end..]];
        self.reshaped(&parts.map(|dims| dims.iter().product()))
    }

    pub fn permuted(self, order: &[usize]) -> Self {
        let pick = |values: Shape| order.iter().map(|&axis| values[axis]).collect();
        Self { dims: pick(self.dims), strides: pick(self.strides), ..self }
    }

    /// With the last two axes swapped.
    pub fn transposed(mut self) -> Self {
        let last = self.dims.len() - 1;
        self.dims.swap(last - 1, last);
        self.strides.swap(last - 1, last);
        self
    }

    /// `count` positions along `axis`, from `start` and `step` apart.
    pub fn stepped(mut self, axis: usize, start: usize, count: usize, step: usize) -> Self {
        self.offset += start * self.strides[axis];
        self.dims[axis] = count;
        self.strides[axis] *= step;
        self
    }

    /// Elements of the whole operand, from a start and with a step for each axis.
    pub fn strided(self, dims: Shape, (offset, strides): (usize, Shape)) -> Self {
        Self { dims, strides, offset, ..self }
    }

    /// With leading axes of 1, up to `rank`.
    pub fn with_rank(self, rank: usize) -> Self {
        let ones = std::iter::repeat_n(1, rank - self.dims.len());
        self.reshaped(&Shape::from_iter(ones.chain(self.dims.iter().copied())))
    }

    pub fn narrowed(self, axis: usize, start: usize, count: usize) -> Self {
        self.stepped(axis, start, count, 1)
    }

    /// The same bits as another type of the same size.
    pub fn bits_as(self, dtype: DType) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Self { dtype, ..self }
    }

    /// Most operators lack the wide unsigned types. Those that only move, add or multiply
    /// elements give the same bits for the signed ones.
    pub fn signed(self) -> Self {
        self.bits_as(match self.dtype {
            DType::U16 => DType::I16,
            DType::U32 => DType::I32,
            DType::U64 => DType::I64,
            other => other,
        })
    }

    /// The same bytes, labelled as channels and then positions. Convolution refuses ND.
    pub fn channels_first(self) -> Self {
        Self { format: [Format::NCL, Format::NCHW, Format::NCDHW][self.dims.len() - 3], ..self }
    }

    pub fn in_slot(self, slot: usize) -> View {
        // Many operators need at least one axis.
        let Self { dtype, dims, strides, offset, storage, .. } =
            if self.dims.is_empty() { self.flat() } else { self };
        let is_whole = self.is_contiguous() && self.len() == storage;
        View {
            slot,
            dtype,
            format: self.format,
            dims,
            strides,
            offset,
            storage: if is_whole { dims } else { [storage].into_iter().collect() },
        }
    }
}
