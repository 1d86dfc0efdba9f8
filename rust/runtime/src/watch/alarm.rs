//! Whether an operator's values are cause for alarm.

use ar_core::{DType, Op, TensorDesc};
use ar_kernels::finite::{self, Kinds};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    /// An output holds NaN or infinity that no input accounts for.
    Overflow,
    Fault,
    FaultOrNan,
}

pub(super) type Tensor<'a> = (&'a TensorDesc, &'a [u8]);

/// What kinds of value it holds. Unless `is_exact`, a tensor that is all finite says nothing more.
fn kinds(dtype: DType, bytes: &[u8], is_exact: bool) -> Kinds {
    match dtype {
        _ if bytes.is_empty() => Kinds::default(),
        DType::F16 => finite::kinds::<u16>(bytemuck::cast_slice(bytes), 0x7c00, is_exact),
        DType::BF16 => finite::kinds::<u16>(bytemuck::cast_slice(bytes), 0x7f80, is_exact),
        DType::F32 => finite::kinds(bytemuck::cast_slice(bytes), f32::INFINITY.to_bits(), is_exact),
        DType::F64 => finite::kinds(bytemuck::cast_slice(bytes), f64::INFINITY.to_bits(), is_exact),
        _ => Kinds::default(),
    }
}

/// Names a kind of value among `found` that the inputs, which hold `given`, do not account for.
fn unexplained(found: Kinds, given: impl Fn(fn(Kinds) -> bool) -> bool) -> Option<&'static str> {
    if found.nan && !given(|x| x.nan) {
        Some("NaN")
    } else if found.positive_infinity && !given(Kinds::any_not_finite) {
        Some("infinity")
    } else {
        // Masks often hold a type's lowest number, which the next sum or cast makes infinite.
        let is_new = found.negative_infinity && !given(|x| x.any_not_finite() || x.lowest);
        is_new.then_some("-infinity")
    }
}

/// What the element of `tensor` is that broadcasts to element `at` of `shape`.
fn kind_at((desc, bytes): Tensor, shape: &[usize], mut at: usize) -> Kinds {
    let (mut place, mut stride) = (0, 1);
    for (&own, &length) in desc.shape().iter().rev().zip(shape.iter().rev()) {
        place += if own == 1 { 0 } else { at % length * stride };
        (at, stride) = (at / length, stride * own);
    }
    let size = desc.dtype().size();
    kinds(desc.dtype(), &bytes[place * size..][..size], true)
}

/// For an operator that works on each element alone, so that a mask hides nothing beside it.
fn unexplained_element<'a>(
    inputs: impl Iterator<Item = Tensor<'a>> + Clone,
    (desc, bytes): Tensor,
) -> Option<&'static str> {
    let elements = bytes[..desc.bytes()].chunks_exact(desc.dtype().size());
    elements.enumerate().find_map(|(at, element)| {
        let given =
            |has: fn(Kinds) -> bool| inputs.clone().any(|x| has(kind_at(x, desc.shape(), at)));
        unexplained(kinds(desc.dtype(), element, false), given)
    })
}

impl Trigger {
    /// Says what is wrong, if anything is.
    pub(super) fn judge<'a>(
        self,
        op: &Op,
        inputs: impl Iterator<Item = Tensor<'a>> + Clone,
        outputs: impl Iterator<Item = Tensor<'a>>,
    ) -> Option<String> {
        let whole =
            |(desc, bytes): Tensor, is_exact| kinds(desc.dtype(), &bytes[..desc.bytes()], is_exact);
        outputs.enumerate().filter(|_| self != Self::Fault).find_map(|(port, output)| {
            let found = Some(whole(output, false)).filter(|found| found.any_not_finite())?;
            if self == Self::FaultOrNan {
                // A cache may hold anything where it has not been written.
                let before = op.in_place().get(port).and_then(|&input| inputs.clone().nth(input));
                let is_new = found.nan && !before.is_some_and(|before| whole(before, false).nan);
                return is_new.then(|| format!("output {port} holds NaN"));
            }
            let name = match op {
                Op::Unary(_) | Op::Binary(_) | Op::Cast(_) => {
                    unexplained_element(inputs.clone(), output)
                }
                _ => unexplained(found, |has| inputs.clone().any(|x| has(whole(x, true)))),
            }?;
            Some(format!("output {port} holds {name} that its inputs do not account for"))
        })
    }
}
