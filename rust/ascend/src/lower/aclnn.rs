//! A typed function for each aclnn operator, made from its row in `ar-acl-sys`.

use std::ffi::CStr;

use ar_acl_sys::{Operator, with_operators};
use ar_core::DType;

use super::view::Strided;
use crate::acl::call::{Param, Scalar};

pub(super) struct Request {
    pub operator: Operator,
    pub params: Vec<Param<Strided>>,
}

impl Request {
    /// The same arguments for another operator of the same form, such as another comparison.
    pub fn to(self, operator: Operator) -> Self {
        assert_eq!(self.operator.params(), operator.params(), "{operator:?} has another form");
        Self { operator, ..self }
    }
}

#[rustfmt::skip]
macro_rules! typed {
    (In) => { Strided };
    (Out) => { Strided };
    (InOut) => { Strided };
    (OptionalIn) => { Option<Strided> };
    (OptionalOut) => { Option<Strided> };
    (InList) => { Vec<Strided> };
    (OutList) => { Vec<Strided> };
    (OptionalInList) => { Vec<Strided> };
    (OptionalOutList) => { Vec<Strided> };
    (Int32) => { i32 };
    (Scalar) => { Scalar };
    (IntArray) => { &[usize] };
    (OptionalIntArray) => { &[usize] };
    (Text) => { &'static CStr };
    (DataType) => { DType };
    (Int) => { i64 };
    (Int8) => { i8 };
    (Bool) => { bool };
    (Double) => { f64 };
}

macro_rules! conversions {
    ($($type:ty => $convert:expr;)+) => {$(
        impl From<$type> for Param<Strided> {
            fn from(value: $type) -> Self {
                $convert(value)
            }
        }
    )+};
}

conversions! {
    Strided => |one| Self::from(Some(one));
    Option<Strided> => |one: Option<_>| Self::Tensor(one.map(Box::new));
    Vec<Strided> => Self::Tensors;
    Scalar => Self::Scalar;
    &[usize] => |all: &[usize]| Self::Ints(all.iter().map(|&x| x as i64).collect());
    &'static CStr => Self::Text;
    DType => Self::DType;
    i64 => Self::Int;
    i8 => Self::Int8;
    i32 => Self::Int32;
    bool => Self::Bool;
    f64 => Self::Double;
}

macro_rules! functions {
    ($($name:ident($($param:ident: $kind:ident),+) for $dtypes:tt $(in [$($format:ident),+])?;)+) => {$(
        // The names are the vendor's, and many operators are reached only through `Request::to`.
        #[allow(non_snake_case, dead_code, clippy::too_many_arguments)]
        pub(super) fn $name($($param: typed!($kind)),+) -> Request {
            Request { operator: Operator::$name, params: vec![$($param.into()),+] }
        }
    )+};
}

with_operators!(functions);
