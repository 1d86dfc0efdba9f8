//! The elements of short integer tensors, such as shapes, as expressions of lengths.

use ar_core::graph::ValueId;
use ar_core::op::{AxisSlice, BinaryFn, ReduceFn, UnaryFn};
use ar_core::{DType, Expr, Op};
use rustc_hash::FxHashMap;

use crate::draft::Draft;

const MAX_ELEMENTS: usize = 64;

/// In row-major order. A bool is 0 or 1, and `None` is not known.
pub(crate) type Elements = Vec<Option<Expr>>;

#[derive(Default)]
pub(crate) struct Numbers(FxHashMap<ValueId, Elements>);

/// How many elements a value has, if it is of a kind that is followed.
fn count(draft: &Draft, value: ValueId) -> Option<usize> {
    let signature = draft.signature(value);
    matches!(signature.dtype, DType::I64 | DType::I32 | DType::Bool).then_some(())?;
    let shape =
        signature.known_shape().filter(|shape| shape.iter().filter(|&&n| n != 1).count() < 2)?;
    Some(shape.iter().product()).filter(|&count| count <= MAX_ELEMENTS)
}

fn truth(holds: bool) -> Expr {
    Expr::number(holds.into())
}

/// Whether `difference` is above 0, if that does not depend on the lengths.
fn is_positive(difference: &Expr) -> Option<bool> {
    let negated = Expr::number(0).minus(difference)?;
    (difference.is_at_least(1) || negated.is_at_least(0)).then(|| difference.is_at_least(1))
}

fn binary(function: BinaryFn, a: Option<&Expr>, b: Option<&Expr>) -> Option<Expr> {
    use BinaryFn::*;
    let either_is = |number| [a, b].iter().any(|x| x.and_then(Expr::as_number) == Some(number));
    match function {
        LogicalAnd if either_is(0) => return Some(truth(false)),
        LogicalOr if either_is(1) => return Some(truth(true)),
        _ => {}
    }
    let (a, b) = (a?, b?);
    let (above, below) = (|| is_positive(&a.minus(b)?), || is_positive(&b.minus(a)?));
    let differ = || match (above(), below()) {
        (Some(true), _) | (_, Some(true)) => Some(true),
        _ => (a == b).then_some(false),
    };
    match function {
        Add => a.plus(b),
        Subtract => a.minus(b),
        Multiply | LogicalAnd => a.times(b),
        FloorDivide => a.floor_over(b.as_number()?),
        Remainder => a.minus(&a.floor_over(b.as_number()?)?.times(b)?),
        Minimum => a.least(b),
        Maximum | LogicalOr => a.plus(b)?.minus(&a.least(b)?),
        Equal => differ().map(|differ| truth(!differ)),
        NotEqual => differ().map(truth),
        Greater => above().map(truth),
        Less => below().map(truth),
        GreaterEqual => below().map(|holds| truth(!holds)),
        LessEqual => above().map(|holds| truth(!holds)),
        Divide | Power | BitwiseAnd | BitwiseOr | BitwiseXor => None,
    }
}

impl Numbers {
    pub fn of(&self, draft: &Draft, value: ValueId) -> Option<Elements> {
        let count = count(draft, value)?;
        let Some(constant) = draft.constant(value) else {
            return Some(self.0.get(&value).cloned().unwrap_or_else(|| vec![None; count]));
        };
        let number = |bytes: &[u8]| match constant.desc.dtype() {
            DType::I64 => bytemuck::pod_read_unaligned(bytes),
            DType::I32 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            _ => bytes[0].into(),
        };
        let elements = constant.data.chunks_exact(constant.desc.dtype().size());
        Some(elements.map(|bytes| Some(Expr::number(number(bytes)))).collect())
    }

    /// Works out what can be told of the node's result.
    pub fn follow(&mut self, draft: &Draft, index: usize) -> Option<&Elements> {
        let node = draft.node(index);
        let &[output] = &node.outputs[..] else { return None };
        let count = count(draft, output)?;
        let elements = self.result(draft, index, count).filter(|x| x.len() == count)?;
        Some(self.0.entry(output).or_insert(elements))
    }

    fn result(&self, draft: &Draft, index: usize, count: usize) -> Option<Elements> {
        let node = draft.node(index);
        let input = |port: usize| self.of(draft, node.inputs[port]);
        let spread = |port| Some(Vec::from_iter(input(port)?.into_iter().cycle().take(count)));
        let number = |x: &Option<Expr>| x.as_ref()?.as_number();
        let [from, to] = [node.inputs.first()?, &node.outputs[0]].map(|&x| draft.signature(x));
        // int32 may wrap.
        let is_exact = to.dtype != DType::I32 && from.dtype != DType::I32;
        Some(match &node.op {
            _ if node.has_stand_ins() => return None,
            Op::ShapeOf(_) => from.dims.iter().map(|dim| dim.expr()).collect(),
            op if op.is_view() => input(0)?,
            Op::Duplicate(_) | Op::BroadcastTo(_) => spread(0)?,
            Op::Cast(_) if to.dtype == DType::I64 => input(0)?,
            Op::Require(_) if input(1)?.iter().all(|x| number(x) == Some(1)) => input(0)?,
            Op::Concat(_) => {
                (0..node.inputs.len()).map(input).collect::<Option<Vec<_>>>()?.concat()
            }
            Op::Gather(_) if from.rank() == 1 => {
                let (all, indices) = (input(0)?, input(1)?);
                let at = |index| AxisSlice::Index(number(index)?).resolve(all.len()).ok();
                indices
                    .iter()
                    .map(|index| Some(all[at(index)?.0].clone()))
                    .collect::<Option<_>>()?
            }
            Op::Slice(op) if from.rank() == 1 => {
                let (all, step) = (input(0)?, op.slices[0].step());
                let first = op.slices[0].resolve(all.len()).ok()?.0 as i64;
                (0..count as i64).map(|at| all[(first + at * step) as usize].clone()).collect()
            }
            Op::Unary(op) if is_exact => {
                let base = match op.function {
                    UnaryFn::Negative => Expr::number(0),
                    UnaryFn::LogicalNot => Expr::number(1),
                    _ => return None,
                };
                input(0)?.iter().map(|x| base.minus(x.as_ref()?)).collect()
            }
            Op::Binary(op) if is_exact => {
                let pairs = spread(0)?.into_iter().zip(spread(1)?);
                pairs.map(|(a, b)| binary(op.function, a.as_ref(), b.as_ref())).collect()
            }
            Op::Where(_) => {
                let choices = spread(0)?.into_iter().zip(spread(1)?).zip(spread(2)?);
                let chosen = |((condition, a), b)| match number(&condition) {
                    Some(0) => b,
                    Some(_) => a,
                    None => {
                        if a == b {
                            a
                        } else {
                            None
                        }
                    }
                };
                choices.map(chosen).collect()
            }
            Op::Reduce(op) if is_exact && matches!(op.function, ReduceFn::Prod | ReduceFn::All) => {
                vec![input(0)?.iter().try_fold(Expr::number(1), |all, x| all.times(x.as_ref()?))]
            }
            _ => return None,
        })
    }
}
