use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A storage format, by the number that AscendCL, ATB and GE share.
///
/// Files may hold numbers that we have no name for, so this is not an enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format(pub i32);

const NAMES: &[(i32, &str)] = &[
    (0, "NCHW"),
    (1, "NHWC"),
    (2, "ND"),
    (3, "NC1HWC0"),
    (4, "FRACTAL_Z"),
    (12, "NC1HWC0_C04"),
    (16, "HWCN"),
    (27, "NDHWC"),
    (29, "FRACTAL_NZ"),
    (30, "NCDHW"),
    (32, "NDC1HWC0"),
    (33, "FRACTAL_Z_3D"),
    (35, "NC"),
    (47, "NCL"),
];

impl Format {
    pub const ND: Self = Self(2);
    pub const NC1HWC0: Self = Self(3);
    pub const FRACTAL_Z: Self = Self(4);
    pub const FRACTAL_NZ: Self = Self(29);
    pub const NDC1HWC0: Self = Self(32);

    /// Whether elements are stored row-major over the logical shape, with no blocks or padding.
    pub fn is_plain(self) -> bool {
        matches!(self.0, 0 | 1 | 2 | 16 | 27 | 30 | 35 | 47)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let numbered = || text.strip_prefix("UNDEFINED(")?.strip_suffix(')')?.parse().ok();
        named.map(|&(code, _)| code).or_else(numbered).map(Self).ok_or_else(|| {
            let known: Vec<_> = NAMES.iter().map(|&(_, name)| name).collect();
            Error::new(format_args!("format {text:?} is not one of {}", known.join(", ")))
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|&&(code, _)| code == self.0) {
            Some((_, name)) => f.write_str(name),
            None => write!(f, "UNDEFINED({})", self.0),
        }
    }
}
