//! Functions of one element that no device has a kernel for.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::Result;
use crate::op::BinaryFn::{Equal, Greater, Less, LogicalOr, Minimum};
use crate::op::UnaryFn::{Absolute, Cos, Exp, Log, Relu, Sin, Tanh};
use crate::op::inference::floats;
use crate::op::{Inference, Operator, Outputs, Term};

fn like_input(cx: &Inference) -> Result<Outputs> {
    let [x] = cx.exactly()?;
    floats("x", x).map(|()| smallvec![*x])
}

/// Computes in float32 or wider, and rounds once.
fn rounded_once<'a>(x: Term<'a>, function: impl Fn(Term<'a>) -> Term<'a>) -> Option<Vec<Term<'a>>> {
    Some(vec![function(x.widened()).cast(x.dtype())])
}

pub(super) fn log1p(x: Term) -> Term {
    let total = x + 1.0;
    let is_plain = total.binary(Equal, 1.0).binary(LogicalOr, total.binary(Equal, f64::INFINITY));
    // The quotient undoes the rounding of the sum.
    (total.unary(Log) * (x / (total - 1.0))).unless(is_plain, x)
}

fn expm1(x: Term) -> Term {
    let half = (x * 0.5).unary(Tanh);
    (x.unary(Exp) - 1.0).unless(x.unary(Absolute).binary(Less, 1.0), half * -2.0 / (half - 1.0))
}

fn softplus(x: Term) -> Term {
    x.unary(Relu) + log1p((-x.unary(Absolute)).unary(Exp))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FormulaFn {
    Log1p,
    Expm1,
    Tan,
    Softplus,
    Softsign,
    Mish,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formula {
    pub function: FormulaFn,
}

impl Operator for Formula {
    fn type_name(&self) -> &'static str {
        match self.function {
            FormulaFn::Log1p => "Log1p",
            FormulaFn::Expm1 => "Expm1",
            FormulaFn::Tan => "Tan",
            FormulaFn::Softplus => "Softplus",
            FormulaFn::Softsign => "Softsign",
            FormulaFn::Mish => "Mish",
        }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        like_input(cx)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        rounded_once(inputs[0], |x| match self.function {
            FormulaFn::Log1p => log1p(x),
            FormulaFn::Expm1 => expm1(x),
            FormulaFn::Tan => x.unary(Sin) / x.unary(Cos),
            FormulaFn::Softplus => softplus(x),
            FormulaFn::Softsign => x / (x.unary(Absolute) + 1.0),
            FormulaFn::Mish => x * softplus(x).unary(Tanh),
        })
    }
}

/// `scale * x` above 0, and else `scale * alpha * expm1(x / width)`. SELU and CELU are such.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Elu {
    pub alpha: f64,
    pub scale: f64,
    pub width: f64,
}

impl Operator for Elu {
    fn type_name(&self) -> &'static str {
        "Elu"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        like_input(cx)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        rounded_once(inputs[0], |x| {
            let below = expm1(x.binary(Minimum, 0.0) / self.width) * self.alpha;
            below.unless(x.binary(Greater, 0.0), x) * self.scale
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeakyRelu {
    pub alpha: f64,
}

impl Operator for LeakyRelu {
    fn type_name(&self) -> &'static str {
        "LeakyRelu"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        like_input(cx)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        rounded_once(inputs[0], |x| x.unless(x.binary(Less, 0.0), x * self.alpha))
    }
}
