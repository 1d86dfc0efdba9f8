//! The activations that a convolution may end with, and that a recurrent cell may have.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::LeakyRelu;
use crate::Result;
use crate::op::inference::floats;
use crate::op::{Inference, Operator, Outputs, Term, UnaryFn};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// The least and the most.
    Clip(f64, f64),
    LeakyRelu(f64),
    /// `clip(a * x + b, 0, 1)`
    HardSigmoid(f64, f64),
    /// `x * clip(a * x + b, 0, 1)`
    HardSwish(f64, f64),
    /// `a * x + b`
    Affine(f64, f64),
    /// `a * tanh(b * x)`
    ScaledTanh(f64, f64),
    #[serde(untagged)]
    Function(UnaryFn),
}

impl Activation {
    pub(super) fn of(self, x: Term) -> Term {
        match self {
            Self::Clip(least, most) => x.clamp(least, most),
            Self::LeakyRelu(alpha) => x.then(LeakyRelu { alpha }),
            Self::HardSigmoid(a, b) => (x * a + b).clamp(0.0, 1.0),
            Self::HardSwish(a, b) => x * Self::HardSigmoid(a, b).of(x),
            Self::Affine(a, b) => x * a + b,
            Self::ScaledTanh(a, b) => (x * b).unary(UnaryFn::Tanh) * a,
            Self::Function(function) => x.unary(function),
        }
    }
}

/// `clip(alpha * x + beta, 0, 1)`, or for HardSwish `x` times that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HardSigmoid {
    pub alpha: f64,
    pub beta: f64,
    pub is_swish: bool,
}

impl HardSigmoid {
    pub fn activation(&self) -> Activation {
        let form = if self.is_swish { Activation::HardSwish } else { Activation::HardSigmoid };
        form(self.alpha, self.beta)
    }
}

impl Operator for HardSigmoid {
    fn type_name(&self) -> &'static str {
        if self.is_swish { "HardSwish" } else { "HardSigmoid" }
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x] = cx.exactly()?;
        floats("x", x).map(|()| smallvec![*x])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        Some(vec![self.activation().of(inputs[0].widened()).cast(inputs[0].dtype())])
    }
}
