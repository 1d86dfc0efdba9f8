//! The operators: what each one's page allows, and its maths.

mod compute;
mod rules;
mod view;

pub use compute::compute;
pub use rules::check;
pub use view::{Kind, Number, View};

use std::ops::Range;

use ar_acl_sys::{Argument, Operator};

/// A call's arguments, sorted by kind and otherwise in order.
#[derive(Clone, Default)]
pub struct Operands {
    pub tensors: Vec<View>,
    pub scalars: Vec<Number>,
    /// No operator has more than one array.
    pub list: Vec<i64>,
    /// Integers, flags and dtypes.
    pub ints: Vec<i64>,
    pub epsilon: f64,
}

impl Operands {
    pub fn add_plain(&mut self, argument: Argument) {
        match argument {
            Argument::Int(value) => self.ints.push(value),
            Argument::Int8(value) => self.ints.push(value.into()),
            Argument::Bool(value) => self.ints.push(value.into()),
            Argument::DataType(value) => self.ints.push(value.into()),
            Argument::Double(value) => self.epsilon = value,
            Argument::Tensor(_) | Argument::Scalar(_) | Argument::IntArray(_) => {}
        }
    }
}

/// Which of an operator's `count` tensors it writes.
pub fn outputs(operator: Operator, count: usize) -> Range<usize> {
    match operator {
        _ if operator.name().starts_with("aclnnInplace") => 0..1,
        Operator::Topk => 1..count,
        Operator::RmsNorm => 2..count,
        Operator::LayerNorm => 3..count,
        _ => count - 1..count,
    }
}

/// An axis that may count from the end, and has been checked.
fn axis_of(axis: i64, view: &View) -> usize {
    axis.rem_euclid(view.dims.len().max(1) as i64) as usize
}

/// The axes that a reduction takes. An empty list means all of them.
fn reduced_axes(operator: Operator, operands: &Operands) -> Vec<i64> {
    match operator {
        Operator::ProdDim | Operator::ArgMax | Operator::ArgMin | Operator::Softmax => {
            vec![operands.ints[0]]
        }
        _ if operands.list.is_empty() => (0..operands.tensors[0].dims.len() as i64).collect(),
        _ => operands.list.clone(),
    }
}
