use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A storage format, by the number that AscendCL, ATB and GE share.
///
/// Files may hold numbers that we have no name for, so this is not an enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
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
    (50, "FRACTAL_NZ_C0_16"),
    (51, "FRACTAL_NZ_C0_32"),
    (52, "FRACTAL_NZ_C0_2"),
    (53, "FRACTAL_NZ_C0_4"),
    (54, "FRACTAL_NZ_C0_8"),
];

impl Format {
    pub const NCL: Self = Self(47);
    pub const NCHW: Self = Self(0);
    pub const NCDHW: Self = Self(30);
    pub const NHWC: Self = Self(1);
    pub const HWCN: Self = Self(16);
    pub const NDHWC: Self = Self(27);
    pub const ND: Self = Self(2);
    pub const NC1HWC0: Self = Self(3);
    pub const FRACTAL_Z: Self = Self(4);
    pub const FRACTAL_NZ: Self = Self(29);
    pub const NDC1HWC0: Self = Self(32);

    /// Whether elements are stored row-major over the logical shape, with no blocks or padding.
    pub fn is_plain(self) -> bool {
        matches!(self.0, 0 | 1 | 2 | 16 | 27 | 30 | 35 | 47)
    }

    pub fn is_fractal_nz(self) -> bool {
        self == Self::FRACTAL_NZ || self.fixed_block().is_some()
    }

    /// C0, for the variants of FRACTAL_NZ in which it does not follow from the dtype.
    pub fn fixed_block(self) -> Option<usize> {
        [16, 32, 2, 4, 8].get(usize::try_from(self.0).ok()?.checked_sub(50)?).copied()
    }
}

impl From<Format> for String {
    fn from(format: Format) -> Self {
        format.to_string()
    }
}

impl TryFrom<String> for Format {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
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
