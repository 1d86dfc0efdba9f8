use std::fmt;

use indexmap::IndexSet;
use tinyvec::ArrayVec;

use crate::{DType, Dim, Error, Format, Result};

/// The most axes that ATB and aclnn accept.
pub const MAX_RANK: usize = 8;

pub type Shape = ArrayVec<[usize; MAX_RANK]>;
pub type Dims = ArrayVec<[Dim; MAX_RANK]>;

/// Collects axes, refusing more than [`MAX_RANK`].
pub fn shape_from<T: Default>(
    axes: impl IntoIterator<Item = T>,
) -> Result<ArrayVec<[T; MAX_RANK]>> {
    let mut shape = ArrayVec::new();
    for axis in axes {
        if shape.try_push(axis).is_some() {
            return Err(Error::unsupported(format_args!("a tensor has at most {MAX_RANK} axes")));
        }
    }
    Ok(shape)
}

/// The type of a graph value: what is known about a tensor before setup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub dtype: DType,
    /// The logical axes, whatever the format.
    pub dims: Dims,
    pub format: Format,
}

impl Signature {
    /// Whether the two are equal in every run.
    pub fn equals(&self, other: &Self) -> bool {
        self == other && !self.dims.contains(&Dim::Unknown)
    }

    /// Of a row-major tensor.
    pub fn new(dtype: DType, dims: Dims) -> Self {
        Self { dtype, dims, format: Format::ND }
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// `None` unless every length is a number.
    pub fn known_shape(&self) -> Option<Shape> {
        self.dims.iter().map(|dim| dim.known()).collect()
    }

    pub fn with_dims(&self, dims: Dims) -> Self {
        Self { dims, ..*self }
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..*self }
    }

    /// GE's spelling, in which a length that is not known is -1.
    pub fn ge_info(&self) -> String {
        let dims: Vec<_> =
            self.dims.iter().map(|dim| dim.known().map_or(-1, |n| n as i64)).collect();
        format!("{} {}{dims:?}", self.dtype.ge_name(), self.format)
    }

    /// Formats as `float32[n, 64]`.
    pub fn show(&self, dim_names: &IndexSet<String>) -> String {
        let dims: Vec<_> = self.dims.iter().map(|dim| dim.show(dim_names)).collect();
        let dims = dims.join(", ");
        match self.format {
            Format::ND => format!("{}[{dims}]", self.dtype),
            format => format!("{}[{dims}] in {format}", self.dtype),
        }
    }
}

impl From<&TensorDesc> for Signature {
    fn from(desc: &TensorDesc) -> Self {
        let dims = desc.logical_or_stored_shape().iter().copied().map(Dim::Known).collect();
        Self { dtype: desc.dtype, dims, format: desc.format }
    }
}

/// A concrete tensor's type and layout. Its byte size is known to fit in an `isize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    dtype: DType,
    format: Format,
    shape: Shape,
    logical_shape: Option<Shape>,
}

impl TensorDesc {
    /// A row-major (ND) tensor.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let shape = shape_from(shape.iter().copied())?;
        // Empty axes count as 1, so that no partial product can overflow either.
        let span = shape.iter().try_fold(dtype.size(), |bytes, &n| bytes.checked_mul(n.max(1)));
        crate::ensure!(
            span.is_some_and(|bytes| isize::try_from(bytes).is_ok()),
            "the size of a {dtype}{shape:?} tensor overflows 64 bits"
        );
        Ok(Self { dtype, format: Format::ND, shape, logical_shape: Some(shape) })
    }

    /// The same bytes, declared to be in `format`.
    pub fn in_format(self, format: Format, logical_shape: Option<Shape>) -> Self {
        let logical_shape = if format.is_plain() { Some(self.shape) } else { logical_shape };
        Self { format, logical_shape, ..self }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// The stored shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape before blocking and padding. BinFiles do not record it for blocked formats.
    pub fn logical_shape(&self) -> Option<&[usize]> {
        self.logical_shape.as_deref()
    }

    pub fn logical_or_stored_shape(&self) -> &[usize] {
        self.logical_shape.as_ref().unwrap_or(&self.shape)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// GE's spelling: `DT_FLOAT ND[8, 64]`.
    pub fn ge_info(&self) -> String {
        format!("{} {}{:?}", self.dtype.ge_name(), self.format, self.shape())
    }
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        if self.format != Format::ND {
            write!(f, " in {}", self.format)?;
        }
        Ok(())
    }
}
