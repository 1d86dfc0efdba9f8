//! A mixture of experts: choosing, sorting and combining. No shape depends on the choices.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use crate::op::BinaryFn::Equal;
use crate::op::inference::{axes, first_outside, floats, has_dtype, same};
use crate::op::{
    Axes, Gather, Inference, Operator, Outputs, Ports, Reduce, ReduceFn, Scatter, Softmax,
    TakeAlong, Term, TopK, UnaryFn,
};
use crate::{DType, Dim, Result, Signature, TensorDesc, bail, ensure};

fn of_shape(dtype: DType, dims: &[Dim]) -> Signature {
    Signature::new(dtype, dims.iter().copied().collect())
}

fn top(x: Term, k: usize) -> Term {
    x.then(TopK { k: Some(k), axis: -1, largest: true })
}

fn along(x: Term, function: ReduceFn, axis: i64) -> Term {
    x.then(Reduce::new(function, &Some(Axes::One(axis)), false))
}

/// From `[tokens, experts]` logits to each token's weights and its `count` experts, best first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoeRoute {
    pub count: usize,
    /// Otherwise the scores are a softmax.
    pub is_sigmoid: bool,
    /// A bias on the scores, which affects the choice and not the weights.
    pub has_bias: bool,
    /// The choice is from the best `kept_groups`. A group's score is the sum of its best `summed`.
    pub groups: usize,
    pub kept_groups: usize,
    pub summed: usize,
    /// Whether a token's weights are made to add up to 1, before `scale`.
    pub normalizes: bool,
    pub scale: f64,
}

impl Operator for MoeRoute {
    fn type_name(&self) -> &'static str {
        "MoeGatingTopK"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["logits"]).with("bias", self.has_bias)
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let (logits, &Self { count, groups, kept_groups, summed, .. }) = (&cx.inputs[0], self);
        floats("logits", logits)?;
        let [tokens, experts] = axes("logits", logits, "[tokens, experts]")?;
        if let Some(bias) = cx.inputs.get(1) {
            has_dtype("bias", bias, logits.dtype)?;
            same(
                "the experts of logits and bias",
                experts,
                axes::<1>("bias", bias, "[experts]")?[0],
            )?;
        }
        ensure!(
            count > 0 && summed > 0 && (1..=groups).contains(&kept_groups),
            "expected counts above 0, and no more kept groups than groups"
        );
        if let Some(experts) = experts.known() {
            let size = experts / groups;
            let fits = experts.is_multiple_of(groups)
                && count <= kept_groups * size
                && (summed <= size || kept_groups == groups);
            ensure!(
                fits,
                "{count} of {experts} experts cannot be chosen from {kept_groups} of {groups} groups"
            );
        }
        let dims = [tokens, Dim::Known(count)];
        Ok(smallvec![of_shape(logits.dtype, &dims), of_shape(DType::I32, &dims)])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, [tokens, experts]) = (inputs[0].widened(), *inputs[0].shape().first_chunk()?);
        let scores =
            if self.is_sigmoid { x.unary(UnaryFn::Sigmoid) } else { x.then(Softmax { axis: -1 }) };
        let mut ranks = inputs.get(1).map_or(scores, |bias| scores + bias.widened());
        if self.kept_groups < self.groups {
            let grouped = ranks.reshape(&[tokens, self.groups, experts / self.groups]);
            let kept =
                top(along(top(grouped, self.summed), ReduceFn::Sum, 2), self.kept_groups).second();
            let numbers = x.positions(self.groups).reshape(&[self.groups, 1]);
            let is_kept = kept.reshape(&[tokens, 1, self.kept_groups]).binary(Equal, numbers);
            let is_kept = is_kept.reduce(ReduceFn::Any, &Some(Axes::One(2)));
            ranks =
                x.number(f64::NEG_INFINITY).unless(is_kept, grouped).reshape(&[tokens, experts]);
        }
        let chosen = top(ranks, self.count).second();
        let mut weights = x.apply(TakeAlong { axis: 1 }, &[scores, chosen]);
        if self.normalizes {
            weights = weights / (weights.reduce(ReduceFn::Sum, &Some(Axes::One(1))) + 1e-20);
        }
        Some(vec![(weights * self.scale).cast(inputs[0].dtype()), chosen.cast(DType::I32)])
    }
}

/// Copies each token once for each of its choices, in the order of the experts. It gives those rows,
/// the row of each choice, and each expert's number of rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoeSort {
    pub experts: usize,
}

impl Operator for MoeSort {
    fn type_name(&self) -> &'static str {
        "MoeInitRouting"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["x", "choices"])
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [x, choices] = cx.exactly()?;
        has_dtype("choices", choices, DType::I32)?;
        let ([tokens, width], [rows, count]) =
            (axes("x", x, "[tokens, width]")?, axes("choices", choices, "[tokens, count]")?);
        let tokens = same("the token counts", tokens, rows)?;
        let rows = tokens.expr().zip(count.expr()).and_then(|(a, b)| a.times(&b)).into();
        Ok(smallvec![
            of_shape(x.dtype, &[rows, width]),
            *choices,
            of_shape(DType::I64, &[Dim::Known(self.experts)])
        ])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, [tokens, count]) = (inputs[0], *inputs[1].shape().first_chunk()?);
        let rows = tokens * count;
        let (choices, numbers) = (inputs[1].cast(DType::I64).reshape(&[rows]), x.positions(rows));
        // No two keys are equal, since a device may put ties in any order.
        let keys = choices * rows as f64 + numbers;
        let order = keys.then(TopK { k: None, axis: 0, largest: false }).second();
        let token_of = x
            .positions(tokens)
            .reshape(&[tokens, 1])
            .broadcast_to(&[tokens, count])
            .reshape(&[rows]);
        let take = |from: Term<'a>, at| x.apply(Gather { axis: 0 }, &[from, at]);
        let places = x.apply(Scatter { axis: 0, reduction: None }, &[numbers, order, numbers]);
        let is_its = choices.reshape(&[rows, 1]).binary(Equal, x.positions(self.experts));
        let counts = along(is_its.cast(DType::I64), ReduceFn::Sum, 0);
        Some(vec![
            take(x, take(token_of, order)),
            places.cast(DType::I32).reshape(&[tokens, count]),
            counts,
        ])
    }
}

/// Each token's sum of the rows at its `places`, by its `weights`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoeCombine {}

impl Operator for MoeCombine {
    fn type_name(&self) -> &'static str {
        "MoeTokenUnpermute"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["rows", "places", "weights"])
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let [rows, places, weights] = cx.exactly()?;
        floats("rows", rows).and(floats("weights", weights)).and(has_dtype(
            "places",
            places,
            DType::I32,
        ))?;
        let ([_, width], [tokens, _]) =
            (axes("rows", rows, "[rows, width]")?, axes("places", places, "[tokens, count]")?);
        crate::op::inference::same_dims(
            "the shapes of places and weights",
            &places.dims,
            &weights.dims,
        )?;
        Ok(smallvec![of_shape(rows.dtype, &[tokens, width])])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (rows, [tokens, count]) = (inputs[0], *inputs[1].shape().first_chunk()?);
        let terms = rows.apply(Gather { axis: 0 }, &inputs[..2]).widened();
        let weights = inputs[2].cast(terms.dtype()).reshape(&[tokens, count, 1]);
        Some(vec![along(terms * weights, ReduceFn::Sum, 1).cast(rows.dtype())])
    }
}

/// Checks each expert's number of rows.
pub(super) fn check_counts(rows: &TensorDesc, counts: &[u8]) -> Result<()> {
    let rows = rows.shape()[0] as i64;
    if let Some((expert, count)) = first_outside(DType::I64, counts, 0..=rows) {
        bail!("expert {expert} has {count} of {rows} rows");
    }
    let total: i64 = counts.as_chunks().0.iter().map(|&bytes| i64::from_ne_bytes(bytes)).sum();
    ensure!(total == rows, "the experts have {total} rows in all, expected {rows}");
    Ok(())
}
