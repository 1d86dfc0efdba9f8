//! GELU, SiLU and gated activations.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use ar_core::Op;
use ar_core::op::UnaryFn::{self, Erf, Gelu, GeluTanh, Relu, Sigmoid, Silu, Tanh};
use ar_core::op::{BinaryFn, Gated, Unary};

use super::rule::{Fusion, Match, Refusal, Rule, require};
use crate::pattern::{Pattern, any, binary, either, product, unary};

fn function_of_x(found: &Match, function: UnaryFn) -> Result<Fusion, Refusal> {
    Ok(Fusion::new(Unary { function }, [found.value("x").into()]))
}

pub(super) fn gelu() -> Rule {
    let erf = unary(Erf, either([any("x") / SQRT_2, any("x") * FRAC_1_SQRT_2]));
    let pattern = product(&(erf + 1.0), &any("x"), &0.5.into());
    Rule {
        name: "GELU",
        needs: &["Erf"],
        near: 4,
        pattern,
        replace: |found| function_of_x(found, Gelu),
    }
}

pub(super) fn gelu_tanh() -> Rule {
    let (x, factor, root) = (|| any("x"), 0.044715, FRAC_2_PI.sqrt());
    let cube = either([binary(BinaryFn::Power, x(), 3.0), x() * x() * x()]);
    let factored = product(&(product(&x(), &x(), &factor.into()) + 1.0), &x(), &root.into());
    let tanh = unary(Tanh, either([(cube * factor + x()) * root, factored]));
    Rule {
        name: "GELU with tanh",
        needs: &["Tanh"],
        near: 6,
        pattern: product(&(tanh + 1.0), &x(), &0.5.into()),
        replace: |found| function_of_x(found, GeluTanh),
    }
}

pub(super) fn silu() -> Rule {
    let pattern = unary(Sigmoid, any("x")) * any("x");
    Rule {
        name: "SiLU",
        needs: &["Sigmoid"],
        near: 2,
        pattern,
        replace: |found| function_of_x(found, Silu),
    }
}

/// An activation of `x`, under the name `activation`.
pub(super) fn activated(x: Pattern) -> Pattern {
    either([Relu, Silu, Gelu, GeluTanh].map(|function| unary(function, x.clone())))
        .named("activation")
}

pub(super) fn activation_of(found: &Match) -> UnaryFn {
    let Some(Op::Unary(op)) = found.op("activation") else { unreachable!("the pattern has one") };
    op.function
}

pub(super) fn same_dims(found: &Match, a: &'static str, b: &'static str) -> Result<(), Refusal> {
    require(found.signature(a).dims == found.signature(b).dims, "its operands may differ in shape")
}

pub(super) fn gated() -> Rule {
    Rule {
        name: "a gated activation",
        needs: &["Mul"],
        near: 2,
        pattern: activated(any("gate")) * any("x"),
        replace: |found| {
            same_dims(found, "gate", "x")?;
            let inputs = ["gate", "x"].map(|name| found.value(name).into());
            Ok(Fusion::new(Gated { activation: activation_of(found) }, inputs))
        },
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    fn gelu(divisor: f32) -> (Sketch, usize) {
        let mut g = Sketch::new();
        let x = g.input(&["n"]);
        let scaled = g.with_number("divide", x, divisor);
        let erf = g.unary("erf", scaled);
        let sum = g.with_number("add", erf, 1.0);
        let product = g.binary("multiply", x, sum);
        let y = g.with_number("multiply", product, 0.5);
        (g, y)
    }

    #[test]
    fn gelu_is_fused_and_a_near_miss_is_explained() {
        let (g, y) = gelu(2f32.sqrt());
        assert_eq!(g.compiled(y), ["Gelu"]);
        let (g, y) = gelu(1.5);
        let compiled = g.compile(y, usize::MAX);
        assert_eq!(compiled.graph.nodes().len(), 5);
        assert!(
            compiled.log[0]
                .contains("nearly GELU, but it has the constant 1.5, expected the constant 1.41")
        );
    }

    #[test]
    fn it_stops_after_any_number_of_changes() {
        let counts = [0, 1, 2].map(|changes| {
            let mut g = Sketch::new();
            let (gate, x) = (g.input(&["n"]), g.input(&["n"]));
            let sigmoid = g.unary("sigmoid", gate);
            let silu = g.binary("multiply", gate, sigmoid);
            let y = g.binary("multiply", x, silu);
            types(&g.compile(y, changes).graph).join(" ")
        });
        assert_eq!(counts, ["Sigmoid Mul Mul", "Swish Mul", "GatedActivation"]);
    }

    #[test]
    fn nothing_is_fused_across_an_update_or_a_second_reader() {
        let mut g = Sketch::new();
        let (x, state) = (g.input(&[]), g.variable(&[]));
        let sigmoid = g.unary("sigmoid", state);
        g.op(r#""Assign""#, &[state, x]);
        let stale = g.binary("multiply", state, sigmoid);
        let shared = g.unary("sigmoid", stale);
        let silu = g.binary("multiply", stale, shared);
        let y = g.binary("add", silu, shared);
        assert_eq!(g.compiled(y), ["Sigmoid", "Assign", "Mul", "Sigmoid", "Mul", "Add"]);
    }
}
