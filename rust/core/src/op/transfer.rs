//! Copies that change a tensor's storage format or its place, and never its values.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::has_dtype;
use super::{Inference, Operator, Outputs};
use crate::{Dims, Format, Result, Signature, ensure, layout};

/// The same values in another storage format. One of the two is ND.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransData {
    pub source: Format,
    pub target: Format,
}

impl Operator for TransData {
    fn type_name(&self) -> &'static str {
        "TransData"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        ensure!(
            x.format == self.source && [self.source, self.target].contains(&Format::ND),
            "it cannot take {} from {} to {}",
            x.format,
            self.source,
            self.target
        );
        layout::stored_desc(x.dtype, &vec![1; x.rank()], self.target)?;
        Ok(smallvec![Signature { format: self.target, ..*x }])
    }

    fn is_view(&self) -> bool {
        self.source.is_plain() && self.target.is_plain()
    }

    fn takes_any_format(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    HostToHost,
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

impl Direction {
    pub fn between(source_on_host: bool, target_on_host: bool) -> Self {
        match (source_on_host, target_on_host) {
            (true, true) => Self::HostToHost,
            (true, false) => Self::HostToDevice,
            (false, true) => Self::DeviceToHost,
            (false, false) => Self::DeviceToDevice,
        }
    }
}

/// Copies the source, the last input, into a new tensor or to the front of a variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memcpy {
    pub direction: Direction,
    pub into_variable: bool,
}

/// Refuses a copy that would not fit. It is always the whole source that is copied.
pub fn check_capacity(source: usize, capacity: usize) -> Result<()> {
    ensure!(source <= capacity, "the source has {source} bytes, but the target holds {capacity}");
    Ok(())
}

impl Operator for Memcpy {
    fn type_name(&self) -> &'static str {
        "MemcpyAsync"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        if !self.into_variable {
            return cx.exactly().map(|[source]| smallvec![*source]);
        }
        let [target, source] = cx.exactly()?;
        has_dtype("source", source, target.dtype)?;
        let bytes = |dims: Dims| {
            dims.iter().try_fold(target.dtype.size(), |n, dim| n.checked_mul(dim.known()?))
        };
        if let (Some(source), Some(capacity)) = (bytes(source.dims), bytes(target.dims)) {
            check_capacity(source, capacity)?;
        }
        Ok(smallvec![*target])
    }

    /// The user has asked for this very copy.
    fn is_pure(&self) -> bool {
        false
    }

    fn in_place(&self) -> &'static [usize] {
        if self.into_variable { &[0] } else { &[] }
    }
}
