//! A product with its bias and its activation.

use ar_core::Op;
use ar_core::op::{GatedLinear, LinearActivation, MatMul, UnaryFn};

use super::activations::{activated, activation_of};
use super::rule::{Fusion, Match, Rule, require};
use crate::pattern::{Pattern, any, either, op, unary};

fn product_of(found: &Match) -> MatMul {
    let Some(Op::MatMul(op)) = found.op("product") else { unreachable!("the pattern has one") };
    op.clone()
}

pub(super) fn bias() -> Rule {
    Rule {
        name: "a product with its bias",
        needs: &["MatMul"],
        near: 2,
        pattern: op!(MatMul, any("x"), any("weight")).named("product") + any("bias"),
        replace: |found| {
            let bias = found.vector("bias", found.signature("product").dims.last())?;
            let [x, weight] = ["x", "weight"].map(|name| found.value(name).into());
            Ok(Fusion::new(product_of(found), [x, weight, bias]))
        },
    }
}

pub(super) fn gated() -> Rule {
    let product = |weight, name| op!(MatMul, any("x"), any(weight)).named(name);
    Rule {
        name: "a gated pair of products",
        needs: &["MatMul"],
        near: 5,
        pattern: unary(UnaryFn::Silu, product("gate", "gated")) * product("up", "product"),
        replace: |found| {
            let is_linear = |name| matches!(found.op(name), Some(Op::MatMul(op)) if op.transpose_b);
            require(is_linear("gated") && is_linear("product"), "a weight is not transposed")?;
            Ok(Fusion::new(GatedLinear {}, ["x", "gate", "up"].map(|x| found.value(x).into())))
        },
    }
}

pub(super) fn activation() -> Rule {
    let product = |x: Pattern| {
        let forms =
            [op!(MatMul, x.clone(), any("weight")), op!(MatMul, x, any("weight"), any("bias"))];
        either(forms).named("product")
    };
    // Gemm takes only matrices, so exporters join the leading axes and part them again.
    let of_rows = op!(Reshape, product(op!(Reshape, any("x")).named("rows")));
    Rule {
        name: "a product with its activation",
        needs: &["MatMul"],
        near: 2,
        pattern: activated(either([product(any("x")), of_rows])),
        replace: |found| {
            if found.found.get("rows").is_some() {
                let [x, rows, product, y] =
                    ["x", "rows", "product", "activation"].map(|x| found.signature(x).dims);
                let is_matrix = found.signature("weight").rank() == 2 && x.len() > 1;
                let keeps_rows = x.last() == rows.last() && y.last() == product.last();
                let is_kept = is_matrix
                    && keeps_rows
                    && x.len() == y.len()
                    && x[..x.len() - 1] == y[..y.len() - 1];
                require(is_kept, "the reshapes around it do more than join its rows")?;
            }
            let inputs =
                ["x", "weight", "bias"].into_iter().filter_map(|name| found.found.get(name));
            let op = LinearActivation {
                transpose_b: product_of(found).transpose_b,
                has_bias: found.found.get("bias").is_some(),
                activation: activation_of(found),
            };
            Ok(Fusion::new(op, inputs.map(Into::into)))
        },
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn a_layer_is_one_node_with_the_id_of_its_last_member() {
        let mut g = Sketch::new();
        let (x, w) = (g.input(&["n", "3"]), g.constant(&[3, 2], &[1.0; 6]));
        let (product, bias) = (g.matmul(x, w), g.constant(&[1, 2], &[1.0; 2]));
        let sum = g.binary("add", bias, product);
        let active = g.unary("relu", sum);
        let y = g.binary("add", active, bias);
        let graph = g.compile(y, usize::MAX).graph;
        let paths = [0, 1].map(|node| graph.path_of(ar_core::graph::Child::Node(node), 0));
        assert_eq!(paths, ["0_G/2_LinearActivationOperation", "0_G/3_ElewiseOperation"]);
        assert_eq!(graph.members(0), [0, 1, 2]);
    }

    #[test]
    fn a_column_is_no_bias() {
        let mut g = Sketch::new();
        let (x, column) = (g.input(&["2", "2"]), g.constant(&[2, 1], &[1.0; 2]));
        let product = g.matmul(x, x);
        let y = g.binary("add", product, column);
        assert_eq!(g.compiled(y), ["MatMul", "Add"]);
    }
}
