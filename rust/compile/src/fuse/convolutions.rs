//! A convolution with what follows it: a batch norm's scale and shift, a residual and an activation.

use ar_core::Op;
use ar_core::op::BinaryFn::{Maximum, Minimum};
use ar_core::op::UnaryFn::{Gelu, GeluTanh, Relu, Sigmoid, Silu};
use ar_core::op::{Activation, Conv, HardSigmoid, Pads};

use super::activations::same_dims;
use super::rule::{Fusion, Input, Match, Refusal, Rule, require};
use crate::pattern::{Pattern, any, binary, either, op, scalar, unary};

fn convolution() -> Pattern {
    let with_inputs = |count| {
        let test = std::sync::Arc::new(|op: &Op| matches!(op, Op::Conv(_)));
        Pattern::Op("Conv".into(), test, vec![Pattern::Any; count])
    };
    either([2, 3, 4, 5, 6].map(with_inputs)).named("convolution")
}

/// The convolution with one more step, which has to come after those that it has.
fn extended(
    found: &Match,
    input: Option<Input>,
    add_step: impl FnOnce(&mut Conv) -> bool,
) -> Result<Fusion, Refusal> {
    let node = found.draft.maker(found.value("convolution")).map(|index| found.draft.node(index));
    let Some((Op::Conv(conv), inputs)) = node.map(|node| (&node.op, &node.inputs)) else {
        unreachable!("the pattern has one")
    };
    let mut conv = conv.clone();
    let is_in_order = conv.epilogue.activation.is_none() && add_step(&mut conv);
    require(is_in_order, "the convolution already ends with a later step")?;
    Ok(Fusion::new(conv, inputs.iter().map(|&value| value.into()).chain(input)))
}

fn rule(
    name: &'static str,
    pattern: Pattern,
    replace: fn(&Match) -> Result<Fusion, Refusal>,
) -> Rule {
    Rule { name, needs: &["Convolution"], near: 3, pattern, replace }
}

fn turn_on(flag: &mut bool) -> bool {
    !std::mem::replace(flag, true)
}

/// Models that come from TensorFlow pad in a node of its own.
pub(super) fn padding() -> Rule {
    let padded = || op!(Pad, any("x"), 0.0.into()).named("padded");
    let forms =
        [op!(Conv, padded(), any("weight")), op!(Conv, padded(), any("weight"), any("bias"))];
    rule("a convolution with its padding", either(forms).named("convolution"), |found| {
        let (Some(Op::Pad(pad)), Some(Op::Conv(conv))) =
            (found.op("padded"), found.op("convolution"))
        else {
            unreachable!("the pattern has both")
        };
        let (mut conv, sides) = (conv.clone(), [&pad.before, &pad.after]);
        let is_outward =
            sides.iter().all(|side| side[..2] == [0, 0] && side.iter().all(|&x| x >= 0));
        require(is_outward, "it trims, or pads batches or channels")?;
        let Pads::Fixed(pads) = &mut conv.window.pads else {
            return Err("its pads follow from the shape");
        };
        for (axis, pair) in pads.iter_mut().enumerate() {
            *pair = [0, 1].map(|side| pair[side] + sides[side][axis + 2] as usize);
        }
        let inputs = ["x", "weight", "bias"].into_iter().filter_map(|name| found.found.get(name));
        Ok(Fusion::new(conv, inputs.map(Into::into)))
    })
}

pub(super) fn scale() -> Rule {
    rule("a convolution with its scale", convolution() * any("scale"), |found| {
        extended(
            found,
            Some(found.per_channel("scale", "convolution")?),
            |Conv { epilogue, .. }| {
                !epilogue.has_shift && !epilogue.has_residual && turn_on(&mut epilogue.has_scale)
            },
        )
    })
}

pub(super) fn shift() -> Rule {
    rule("a convolution with its shift", convolution() + any("shift"), |found| {
        extended(found, Some(found.per_channel("shift", "convolution")?), |conv| {
            let is_bias = conv.epilogue.is_empty() && turn_on(&mut conv.has_bias);
            is_bias || (!conv.epilogue.has_residual && turn_on(&mut conv.epilogue.has_shift))
        })
    })
}

pub(super) fn residual() -> Rule {
    rule("a convolution with its residual", convolution() + any("residual"), |found| {
        same_dims(found, "convolution", "residual")?;
        let residual = found.value("residual");
        require(residual != found.value("convolution"), "it is added to itself")?;
        extended(found, Some(residual.into()), |conv| turn_on(&mut conv.epilogue.has_residual))
    })
}

pub(super) fn activation() -> Rule {
    let pattern = either([
        either(
            [Relu, Sigmoid, Silu, Gelu, GeluTanh].map(|function| unary(function, convolution())),
        ),
        op!(HardSigmoid, convolution()),
        op!(LeakyRelu, convolution()),
        binary(Minimum, binary(Maximum, convolution(), scalar("least")), scalar("most")),
    ]);
    rule("a convolution with its activation", pattern.named("activation"), |found| {
        let activation = match (found.op("activation"), found.number("least"), found.number("most"))
        {
            (Some(Op::Unary(op)), ..) => Activation::Function(op.function),
            (Some(Op::HardSigmoid(op)), ..) => op.activation(),
            (Some(Op::LeakyRelu(op)), ..) => Activation::LeakyRelu(op.alpha),
            (_, Some(least), Some(most)) if least.is_finite() && most.is_finite() => {
                Activation::Clip(least, most)
            }
            _ => return Err("a bound is not finite"),
        };
        extended(found, None, |conv| conv.epilogue.activation.replace(activation).is_none())
    })
}

pub(super) fn hard_swish() -> Rule {
    Rule {
        name: "HardSwish",
        needs: &["HardSigmoid"],
        near: 3,
        pattern: op!(HardSigmoid, any("x")).named("gate") * any("x"),
        replace: |found| match found.op("gate") {
            Some(Op::HardSigmoid(gate)) if !gate.is_swish => {
                Ok(Fusion::new(HardSigmoid { is_swish: true, ..*gate }, [found.value("x").into()]))
            }
            _ => Err("it is one already"),
        },
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    const CONV: &str = r#""Conv", "strides": [1], "dilations": [1], "pads": [[1, 1]], "groups": 1, "has_bias": false"#;

    #[test]
    fn a_block_of_a_residual_network_is_one_node() {
        let mut g = Sketch::new();
        let (x, w) = (g.input(&["n", "2", "t"]), g.constant(&[2, 2, 3], &[1.0; 12]));
        let (convolved, norm) = (g.op(CONV, &[x, w]), g.constant(&[2, 1], &[2.0, 3.0]));
        let scaled = g.binary("multiply", convolved, norm);
        let shifted = g.binary("add", norm, scaled);
        let sum = g.binary("add", shifted, x);
        let y = g.unary("relu", sum);
        assert_eq!(g.compiled(y), ["Convolution"]);
    }

    #[test]
    fn a_factor_for_each_position_is_no_scale() {
        let mut g = Sketch::new();
        let (x, w) = (g.input(&["1", "2", "2"]), g.constant(&[2, 2, 3], &[1.0; 12]));
        let (convolved, factors) = (g.op(CONV, &[x, w]), g.constant(&[2], &[2.0, 3.0]));
        let y = g.binary("multiply", convolved, factors);
        assert_eq!(g.compiled(y), ["Convolution", "Mul"]);
    }
}
