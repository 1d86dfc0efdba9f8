//! The operators: what each one's page allows, and its maths.

mod attention;
mod compute;
mod experts;
mod fused;
mod quantised;
mod rules;
mod view;
mod window;

pub use compute::compute;
pub use rules::check;
pub use view::{Kind, Number, View};

use std::ops::Range;

use ar_acl_sys::{Argument, Operator};

/// A call's arguments, sorted by kind and otherwise in order.
#[derive(Clone, Default)]
pub struct Operands {
    pub tensors: Vec<View>,
    /// For each tensor, whether the operator's row says that it is written.
    pub written: Vec<bool>,
    /// For each tensor, the name of its parameter.
    pub names: Vec<&'static str>,
    pub scalars: Vec<Number>,
    pub lists: Vec<Vec<i64>>,
    /// Integers, flags and dtypes.
    pub ints: Vec<i64>,
    pub doubles: Vec<f64>,
    pub texts: Vec<String>,
}

impl Operands {
    /// Takes an argument that has no descriptor, and passes over any other.
    pub fn add_plain(&mut self, argument: Argument) {
        match argument {
            Argument::Int(value) => self.ints.push(value),
            Argument::Int8(value) => self.ints.push(value.into()),
            Argument::Int32(value) => self.ints.push(value.into()),
            Argument::Bool(value) => self.ints.push(value.into()),
            Argument::DataType(value) => self.ints.push(value.into()),
            Argument::Double(value) => self.doubles.push(value),
            _ => {}
        }
    }

    /// Among one item for each tensor, that of the first of these parameters that is given.
    pub fn named<'a, T>(&self, names: &[&str], items: &'a [T]) -> Option<&'a T> {
        items.get(self.names.iter().position(|name| names.contains(name))?)
    }

    pub fn written(&self) -> impl Iterator<Item = &View> {
        self.tensors.iter().zip(&self.written).filter(|pair| *pair.1).map(|pair| pair.0)
    }

    /// The tensors that are written, for an operator in which they are adjacent.
    pub fn outputs(&self) -> Range<usize> {
        let first = self.written.iter().position(|&is_written| is_written).unwrap_or(0);
        first..first + self.written.iter().filter(|&&is_written| is_written).count()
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
        _ if operands.lists[0].is_empty() => (0..operands.tensors[0].dims.len() as i64).collect(),
        _ => operands.lists[0].clone(),
    }
}
