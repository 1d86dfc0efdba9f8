//! Layer norm and RMS norm, the residual before one, and log-sum-exp.

use std::sync::Arc;

use ar_core::op::UnaryFn::{Exp, Log, Rsqrt, Sqrt};
use ar_core::op::{AddNorm, BinaryFn, LayerNorm, LogSumExp, Reduce, ReduceFn, RmsNorm};
use ar_core::{DType, Op};

use super::activations::same_dims;
use super::rule::{Fusion, Match, Refusal, Rule, require};
use crate::pattern::{Pattern, any, binary, either, op, scalar, unary};

fn mean(x: Pattern) -> Pattern {
    let test =
        |op: &Op| matches!(op, Op::Reduce(op) if op.function == ReduceFn::Mean && op.keepdims);
    Pattern::Op("a mean that keeps its axis".into(), Arc::new(test), vec![x])
}

/// `x` over the root of its mean square, perhaps cast back to a half type. `x` has to be named.
fn scaled(x: Pattern) -> Pattern {
    let square = either([x.clone() * x.clone(), binary(BinaryFn::Power, x.clone(), 2.0)]);
    let variance = mean(square) + scalar("eps");
    let root = unary(Sqrt, variance.clone());
    let inverse = either([
        unary(Rsqrt, variance.clone()),
        binary(BinaryFn::Divide, 1.0, root.clone()),
        binary(BinaryFn::Power, variance, -0.5),
    ]);
    either([x.clone() / root, inverse * x]).maybe(|y| op!(Cast, y))
}

/// The input, before any cast to float32. It may be read under both names.
fn input() -> Pattern {
    any("x").maybe(|x| op!(Cast, x))
}

fn check(found: &Match) -> Result<f64, Refusal> {
    let (draft, x) = (found.draft, found.signature("x"));
    for &node in &found.found.nodes {
        match &draft.node(node).op {
            Op::Reduce(op) => {
                let is_last = op.axes(x.rank()).is_ok_and(|axes| axes[..] == [x.rank() - 1]);
                require(is_last, "its mean is not over the last axis alone")?;
            }
            // The fused norm computes in float32 or in its own type, whichever is wider.
            Op::Cast(op) => {
                let is_kept = op.dtype == x.dtype || (op.dtype, x.dtype.size()) == (DType::F32, 2);
                require(is_kept, "it is computed in another type")?;
            }
            _ => {}
        }
    }
    found.number("eps").ok_or("its epsilon is not a number")
}

pub(super) fn layer_norm() -> Rule {
    let centered = (input() - mean(input())).named("centered value");
    Rule {
        name: "layer norm",
        needs: &["ReduceMean"],
        near: 8,
        pattern: scaled(centered) * any("weight") + any("bias"),
        replace: |found| {
            let (eps, width) = (check(found)?, found.signature("x").dims.last());
            let inputs = [
                found.value("x").into(),
                found.vector("weight", width)?,
                found.vector("bias", width)?,
            ];
            Ok(Fusion::new(LayerNorm { eps }, inputs))
        },
    }
}

pub(super) fn rms_norm() -> Rule {
    Rule {
        name: "RMS norm",
        needs: &["ReduceMean"],
        near: 5,
        pattern: scaled(input()) * any("weight"),
        replace: |found| {
            let (eps, width) = (check(found)?, found.signature("x").dims.last());
            Ok(Fusion::new(
                RmsNorm { eps },
                [found.value("x").into(), found.vector("weight", width)?],
            ))
        },
    }
}

/// As written, it overflows for large values and rounds small results to 0.
pub(super) fn log_sum_exp() -> Rule {
    Rule {
        name: "log-sum-exp",
        needs: &["Log"],
        near: 3,
        pattern: unary(Log, op!(Reduce, unary(Exp, any("x"))).named("sum")),
        replace: |found| match found.op("sum") {
            Some(Op::Reduce(Reduce { function: ReduceFn::Sum, axis, keepdims, .. })) => {
                let op = LogSumExp { axis: axis.clone(), keepdims: *keepdims };
                Ok(Fusion { is_more_exact: true, ..Fusion::new(op, [found.value("x").into()]) })
            }
            _ => Err("its reduction is not a sum"),
        },
    }
}

pub(super) fn residual() -> Rule {
    let sum = || (any("x") + any("residual")).named("sum");
    let norm = either([
        op!(RmsNorm, sum(), any("gamma")),
        op!(LayerNorm, sum(), any("gamma"), any("beta")),
    ]);
    Rule {
        name: "a residual with its norm",
        needs: &["RmsNorm", "LayerNorm", "ReduceMean"],
        near: 2,
        pattern: norm.named("norm"),
        replace: |found| {
            same_dims(found, "x", "residual")?;
            let sum = found.value("sum");
            require(
                found.first_reader(sum) == found.found.nodes[0],
                "the sum is read before the norm",
            )?;
            let (eps, is_centered) = match found.op("norm") {
                Some(Op::LayerNorm(norm)) => (norm.eps, true),
                Some(Op::RmsNorm(norm)) => (norm.eps, false),
                _ => unreachable!("the pattern has one"),
            };
            let kept = Some(sum).filter(|&sum| found.draft.uses(sum) > 1);
            let inputs =
                ["x", "residual", "gamma", "beta"].into_iter().filter_map(|x| found.found.get(x));
            let op = AddNorm { eps, is_centered, has_sum: kept.is_some() };
            Ok(Fusion { kept, ..Fusion::new(op, inputs.map(Into::into)) })
        },
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    fn rms_norm(g: &mut Sketch, x: usize, axis: i64) -> usize {
        let square = g.binary("multiply", x, x);
        let mean = g.op(
            &format!(r#""Reduce", "function": "mean", "axis": {axis}, "keepdims": true"#),
            &[square],
        );
        let variance = g.with_number("add", mean, 1e-6);
        let root = g.unary("sqrt", variance);
        let (scaled, weight) = (g.binary("divide", x, root), g.constant(&[4], &[1.0; 4]));
        g.binary("multiply", weight, scaled)
    }

    #[test]
    fn a_residual_that_is_read_again_is_a_second_output() {
        let mut g = Sketch::new();
        let (x, residual) = (g.input(&["n", "4"]), g.input(&["n", "4"]));
        let sum = g.binary("add", x, residual);
        let normed = rms_norm(&mut g, sum, -1);
        let y = g.binary("subtract", normed, sum);
        let graph = g.compile(y, usize::MAX).graph;
        assert_eq!(
            (types(&graph), &graph.nodes()[0].outputs[..]),
            (vec!["AddRmsNorm", "Sub"], &[normed, sum][..])
        );
    }

    #[test]
    fn a_mean_over_another_axis_is_refused_with_its_reason() {
        let mut g = Sketch::new();
        let x = g.input(&["4", "4"]);
        let y = rms_norm(&mut g, x, 0);
        let log = g.compile(y, usize::MAX).log;
        assert!(log.iter().any(|line| {
            line.ends_with("not fused as RMS norm: its mean is not over the last axis alone")
        }));
    }
}
