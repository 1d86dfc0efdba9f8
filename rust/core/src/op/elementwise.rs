use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::{broadcast, first_outside, floats, has_dtype};
use super::{Inference, Operator, Outputs};
use crate::{DType, Result, Signature, TensorDesc, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnaryFn {
    Negative,
    Absolute,
    Sign,
    Relu,
    Floor,
    Ceil,
    Rint,
    Sqrt,
    Rsqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Atan,
    Tanh,
    Erf,
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
    LogicalNot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unary {
    pub function: UnaryFn,
}

impl Operator for Unary {
    fn type_name(&self) -> &'static str {
        match self.function {
            UnaryFn::Negative => "Neg",
            UnaryFn::Absolute => "Abs",
            UnaryFn::Sign => "Sign",
            UnaryFn::Relu => "Relu",
            UnaryFn::Floor => "Floor",
            UnaryFn::Ceil => "Ceil",
            UnaryFn::Rint => "Rint",
            UnaryFn::Sqrt => "Sqrt",
            UnaryFn::Rsqrt => "Rsqrt",
            UnaryFn::Exp => "Exp",
            UnaryFn::Log => "Log",
            UnaryFn::Sin => "Sin",
            UnaryFn::Cos => "Cos",
            UnaryFn::Atan => "Atan",
            UnaryFn::Tanh => "Tanh",
            UnaryFn::Erf => "Erf",
            UnaryFn::Sigmoid => "Sigmoid",
            UnaryFn::Silu => "Swish",
            UnaryFn::Gelu | UnaryFn::GeluTanh => "Gelu",
            UnaryFn::LogicalNot => "LogicalNot",
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        match self.function {
            UnaryFn::LogicalNot => has_dtype("x", x, DType::Bool)?,
            UnaryFn::Negative | UnaryFn::Absolute | UnaryFn::Sign | UnaryFn::Relu => {
                ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
            }
            _ => floats("x", x)?,
        }
        Ok(smallvec![*x])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryFn {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Power,
    Maximum,
    Minimum,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    LogicalAnd,
    LogicalOr,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
}

impl BinaryFn {
    pub fn compares(self) -> bool {
        use BinaryFn::*;
        matches!(self, Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual)
    }
}

/// Two operands of one dtype, with broadcasting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binary {
    pub function: BinaryFn,
}

impl Operator for Binary {
    fn type_name(&self) -> &'static str {
        match self.function {
            BinaryFn::Add => "Add",
            BinaryFn::Subtract => "Sub",
            BinaryFn::Multiply => "Mul",
            BinaryFn::Divide => "RealDiv",
            BinaryFn::FloorDivide => "FloorDiv",
            BinaryFn::Remainder => "FloorMod",
            BinaryFn::Power => "Pow",
            BinaryFn::Maximum => "Maximum",
            BinaryFn::Minimum => "Minimum",
            BinaryFn::Equal => "Equal",
            BinaryFn::NotEqual => "NotEqual",
            BinaryFn::Less => "Less",
            BinaryFn::LessEqual => "LessEqual",
            BinaryFn::Greater => "Greater",
            BinaryFn::GreaterEqual => "GreaterEqual",
            BinaryFn::LogicalAnd => "LogicalAnd",
            BinaryFn::LogicalOr => "LogicalOr",
            BinaryFn::BitwiseAnd => "BitwiseAnd",
            BinaryFn::BitwiseOr => "BitwiseOr",
            BinaryFn::BitwiseXor => "BitwiseXor",
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, y] = cx.exactly()?;
        has_dtype("y", y, x.dtype)?;
        match self.function {
            BinaryFn::LogicalAnd | BinaryFn::LogicalOr => has_dtype("x", x, DType::Bool)?,
            BinaryFn::Divide => floats("x", x)?,
            BinaryFn::BitwiseAnd | BinaryFn::BitwiseOr | BinaryFn::BitwiseXor => {
                ensure!(x.dtype.is_integer(), "x must be an integer, not {}", x.dtype);
            }
            function if function.compares() => {}
            _ => {
                ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
            }
        }
        let dtype = if self.function.compares() { DType::Bool } else { x.dtype };
        Ok(smallvec![Signature::new(dtype, broadcast(&x.dims, &y.dims)?)])
    }

    fn is_commutative(&self) -> bool {
        use BinaryFn::*;
        matches!(self.function, Add | Multiply | Equal | NotEqual | LogicalAnd | LogicalOr)
    }

    fn checked_inputs(&self, inputs: &[TensorDesc]) -> &'static [usize] {
        let is_signed =
            matches!(inputs[1].dtype(), DType::I8 | DType::I16 | DType::I32 | DType::I64);
        if self.function == BinaryFn::Power && is_signed { &[1] } else { &[] }
    }

    fn check_values(&self, inputs: &[TensorDesc], contents: &[&[u8]]) -> Result<()> {
        ensure!(
            first_outside(inputs[1].dtype(), contents[0], 0..).is_none(),
            "integers cannot be raised to a negative power; cast them to a float"
        );
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cast {
    pub dtype: DType,
}

impl Operator for Cast {
    fn type_name(&self) -> &'static str {
        "Cast"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        self.dtype.require_computable()?;
        Ok(smallvec![x.with_dtype(self.dtype)])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Where {}

impl Operator for Where {
    fn type_name(&self) -> &'static str {
        "SelectV2"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [condition, x, y] = cx.exactly()?;
        has_dtype("condition", condition, DType::Bool)?;
        has_dtype("y", y, x.dtype)?;
        Ok(smallvec![x.with_dims(broadcast(&condition.dims, &broadcast(&x.dims, &y.dims)?)?)])
    }
}

/// One number, with no axes. Expansions have these in place of constants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fill {
    pub dtype: DType,
    pub value: f64,
}

impl Operator for Fill {
    fn type_name(&self) -> &'static str {
        "Fill"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [] = cx.exactly()?;
        Ok(smallvec![Signature::new(self.dtype, Default::default())])
    }
}
