use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident: $name:literal, $size:literal, $code:literal, $dump:literal, $ge:literal, $ge_code:literal;)+) => {
        /// An element type that has a NumPy counterpart.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum DType {
            $(#[serde(rename = $name)] $variant,)+
        }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// NumPy's name.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            /// Bytes per element.
            pub fn size(self) -> usize {
                match self { $(Self::$variant => $size,)+ }
            }

            /// The number that AscendCL, ATB and BinFiles use.
            pub fn code(self) -> i32 {
                match self { $(Self::$variant => $code,)+ }
            }

            /// The number in GE's dump files, which differs.
            pub fn ge_code(self) -> i32 {
                match self { $(Self::$variant => $ge_code,)+ }
            }

            /// The spelling in `statistic.csv`.
            pub fn dump_name(self) -> &'static str {
                match self { $(Self::$variant => $dump,)+ }
            }

            /// The spelling in GE's task descriptions.
            pub fn ge_name(self) -> &'static str {
                match self { $(Self::$variant => $ge,)+ }
            }
        }
    };
}

dtypes! {
    F32: "float32", 4, 0, "float", "DT_FLOAT", 1;
    F16: "float16", 2, 1, "float16", "DT_FLOAT16", 2;
    BF16: "bfloat16", 2, 27, "bf16", "DT_BF16", 27;
    F64: "float64", 8, 11, "double", "DT_DOUBLE", 12;
    I8: "int8", 1, 2, "int8", "DT_INT8", 3;
    I16: "int16", 2, 6, "int16", "DT_INT16", 5;
    I32: "int32", 4, 3, "int32", "DT_INT32", 7;
    I64: "int64", 8, 9, "int64", "DT_INT64", 8;
    U8: "uint8", 1, 4, "uint8", "DT_UINT8", 4;
    U16: "uint16", 2, 7, "uint16", "DT_UINT16", 6;
    U32: "uint32", 4, 8, "uint32", "DT_UINT32", 9;
    U64: "uint64", 8, 10, "uint64", "DT_UINT64", 10;
    Bool: "bool", 1, 12, "bool", "DT_BOOL", 11;
    C64: "complex64", 8, 16, "complex64", "DT_COMPLEX64", 16;
    C128: "complex128", 16, 17, "complex128", "DT_COMPLEX128", 17;
    F8E5M2: "float8_e5m2", 1, 35, "float8_e5m2", "DT_FLOAT8_E5M2", 34;
    F8E4M3: "float8_e4m3fn", 1, 36, "float8_e4m3fn", "DT_FLOAT8_E4M3FN", 35;
    F8E8M0: "float8_e8m0fnu", 1, 37, "float8_e8m0", "DT_FLOAT8_E8M0", 36;
}

impl DType {
    pub fn from_code(code: i32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.code() == code)
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// For a float type.
    pub fn infinity_bits(self) -> Option<u64> {
        match self {
            Self::F16 => Some(0x7c00),
            Self::BF16 => Some(0x7f80),
            Self::F32 => Some(f32::INFINITY.to_bits().into()),
            Self::F64 => Some(f64::INFINITY.to_bits()),
            _ => None,
        }
    }

    /// The type that it is computed in: float32 for a half type.
    pub fn widened(self) -> Self {
        if matches!(self, Self::F16 | Self::BF16) { Self::F32 } else { self }
    }

    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// The number that no other of this type is below.
    pub fn lowest(self) -> f64 {
        match self {
            _ if self.is_float() => f64::NEG_INFINITY,
            _ if self.is_unsigned() => 0.0,
            _ => -(2f64.powi(8 * self.size() as i32 - 1)),
        }
    }

    pub fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// Refuses the types that can be saved and loaded, but not computed with.
    pub fn require_computable(self) -> Result<()> {
        if self.is_float() || self.is_integer() || self == Self::Bool {
            return Ok(());
        }
        Err(Error::unsupported(format_args!(
            "graphs do not compute in {self}; expected float16, bfloat16, float32, float64, \
             an integer type or bool"
        )))
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::unsupported(format_args!("dtype {name} is not one of {}", known.join(", ")))
        })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
