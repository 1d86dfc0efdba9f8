//! What an operator is called in ids, errors and dumps: by ATB's name, where ATB has the same maths.

use super::{BinaryFn, Op, ReduceFn, UnaryFn, intern};

impl Op {
    /// Without the `Operation` suffix.
    pub fn kind(&self, input_count: usize) -> &'static str {
        use BinaryFn::*;
        use UnaryFn::*;
        match self {
            Self::Unary(op) => match op.function {
                Relu | Gelu | GeluTanh | Silu | Log | Sigmoid => "Activation",
                Cos | Sin | Negative | LogicalNot | Tanh => "Elewise",
                _ => self.type_name(),
            },
            Self::Binary(op) => match op.function {
                Add | Subtract | Multiply | Divide | Less | Greater | Equal => "Elewise",
                LogicalAnd | LogicalOr => "Elewise",
                _ => self.type_name(),
            },
            Self::Reduce(op)
                if matches!(op.function, ReduceFn::Max | ReduceFn::Min | ReduceFn::Sum) =>
            {
                "Reduce"
            }
            Self::Cast(_) => "Elewise",
            Self::Where(_) => "Where",
            Self::MatMul(_) => "Linear",
            Self::ArgReduce(_) => self.type_name().trim_end_matches("V2"),
            Self::Softmax(_) => "Softmax",
            Self::Rope(_) => "Rope",
            Self::ReshapeAndCache(_) => "ReshapeAndCache",
            Self::PagedAttention(_) => "PagedAttention",
            Self::Concat(_) if input_count == 2 => "Concat",
            Self::Concat(_) => "ConcatMany",
            Self::Gather(_) => "Gather",
            Self::AddNorm(op) if op.is_centered => "LayerNorm",
            Self::AddNorm(_) => "RmsNorm",
            Self::Collect(op) => intern(&op.name),
            _ => self.type_name(),
        }
    }
}
