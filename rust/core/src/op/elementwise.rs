use serde::{Deserialize, Serialize};
use serde_json::json;
use smallvec::smallvec;

use super::inference::{broadcast, first_outside, floats, has_dtype};
use super::{DumpForm, Inference, Operator, Outputs};
use crate::{DType, Result, Signature, TensorDesc, ensure};

fn elewise(code: u32, inputs: &'static [&'static str]) -> DumpForm {
    DumpForm::atb("Elewise", inputs, &["output"]).with(json!({ "elewiseType": code }))
}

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

    fn dump_form(&self, _: &[Signature]) -> DumpForm {
        let activation = |code: u32, gelu_mode: Option<u32>| {
            let mut params = json!({ "activationType": code, "dim": -1, "scale": 1.0 });
            // ATB leaves this key out, which makes the two forms of GELU look alike.
            if let Some(mode) = gelu_mode {
                params["geluMode"] = mode.into();
            }
            DumpForm::atb("Activation", &["x"], &["y"]).with(params)
        };
        match self.function {
            UnaryFn::Relu => activation(1, None),
            UnaryFn::GeluTanh => activation(2, Some(0)),
            UnaryFn::Gelu => activation(2, Some(1)),
            UnaryFn::Silu => activation(4, None),
            UnaryFn::Log => activation(5, None),
            UnaryFn::Sigmoid => activation(8, None),
            UnaryFn::Cos => elewise(3, &["x"]),
            UnaryFn::Sin => elewise(4, &["x"]),
            UnaryFn::Negative => elewise(5, &["x"]),
            UnaryFn::LogicalNot => elewise(7, &["x"]),
            UnaryFn::Tanh => elewise(20, &["x"]),
            _ => DumpForm::own(self.type_name()),
        }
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
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, y] = cx.exactly()?;
        has_dtype("y", y, x.dtype)?;
        match self.function {
            BinaryFn::LogicalAnd | BinaryFn::LogicalOr => has_dtype("x", x, DType::Bool)?,
            BinaryFn::Divide => floats("x", x)?,
            function if function.compares() => {}
            _ => {
                ensure!(x.dtype != DType::Bool, "x must be a number, not bool");
            }
        }
        let dtype = if self.function.compares() { DType::Bool } else { x.dtype };
        Ok(smallvec![Signature::new(dtype, broadcast(&x.dims, &y.dims)?)])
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

    fn dump_form(&self, _: &[Signature]) -> DumpForm {
        let code = match self.function {
            BinaryFn::Add => 8,
            BinaryFn::Multiply => 9,
            BinaryFn::Divide => 10,
            BinaryFn::LogicalAnd => 11,
            BinaryFn::LogicalOr => 12,
            BinaryFn::Less => 13,
            BinaryFn::Greater => 14,
            BinaryFn::Subtract => 15,
            BinaryFn::Equal => 16,
            _ => return DumpForm::own(self.type_name()),
        };
        elewise(code, &["x", "y"])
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

    fn dump_form(&self, _: &[Signature]) -> DumpForm {
        elewise(1, &["x"]).with(json!({ "elewiseType": 1, "outTensorType": self.dtype.code() }))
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

    fn dump_form(&self, _: &[Signature]) -> DumpForm {
        DumpForm::atb("Where", &["x1", "x2", "x3"], &["output1"])
    }
}
