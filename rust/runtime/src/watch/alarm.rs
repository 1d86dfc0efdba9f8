//! Whether an operator's values are cause for alarm.

use ar_core::{DType, TensorDesc};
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
fn kinds((desc, bytes): Tensor, is_exact: bool) -> Kinds {
    let bytes = &bytes[..desc.bytes()];
    match desc.dtype() {
        _ if bytes.is_empty() => Kinds::default(),
        DType::F16 => finite::kinds::<u16>(bytemuck::cast_slice(bytes), 0x7c00, is_exact),
        DType::BF16 => finite::kinds::<u16>(bytemuck::cast_slice(bytes), 0x7f80, is_exact),
        DType::F32 => finite::kinds(bytemuck::cast_slice(bytes), f32::INFINITY.to_bits(), is_exact),
        DType::F64 => finite::kinds(bytemuck::cast_slice(bytes), f64::INFINITY.to_bits(), is_exact),
        _ => Kinds::default(),
    }
}

impl Trigger {
    /// Says what is wrong, if anything is. `updated` are the inputs that the outputs overwrite.
    pub(super) fn judge<'a>(
        self,
        inputs: impl Iterator<Item = Tensor<'a>> + Clone,
        outputs: impl Iterator<Item = Tensor<'a>>,
        updated: &[usize],
    ) -> Option<String> {
        let any_input = |has: fn(Kinds) -> bool| inputs.clone().any(|x| has(kinds(x, true)));
        outputs.enumerate().find_map(|(port, output)| {
            let found = if self == Self::Fault { Kinds::default() } else { kinds(output, false) };
            let name = if self == Self::FaultOrNan {
                // A cache may hold anything where it has not been written.
                let was_there = |&input: &usize| inputs.clone().nth(input).map(|x| kinds(x, false));
                (found.nan && !updated.get(port).and_then(was_there).is_some_and(|x| x.nan))
                    .then_some("NaN")?
            } else if found.nan && !any_input(|x| x.nan) {
                "NaN, which no input does"
            } else if found.positive_infinity && !any_input(Kinds::any_not_finite) {
                "infinity, though the inputs are finite"
            } else if found.negative_infinity && !any_input(|x| x.any_not_finite() || x.lowest) {
                // Masks often hold a type's lowest number, which the next sum or cast makes infinite.
                "-infinity, though the inputs are finite"
            } else {
                return None;
            };
            Some(format!("output {port} holds {name}"))
        })
    }
}
