//! Whether an operator's values are cause for alarm.

use ar_core::{DType, Op, TensorDesc};
use ar_kernels::finite::Kinds;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    /// An output holds NaN or infinity that no input accounts for.
    Overflow,
    Fault,
    FaultOrNan,
}

fn kinds(dtype: DType, bytes: &[u8], is_exact: bool) -> Kinds {
    dtype.infinity_bits().map_or_else(Kinds::default, |x| {
        ar_kernels::finite::kinds_of_bytes(bytes, dtype.size(), x, is_exact)
    })
}

pub(super) type Contents<'a> = (&'a TensorDesc, &'a [u8]);

pub(super) fn kinds_in((desc, bytes): Contents, is_exact: bool) -> Kinds {
    kinds(desc.dtype(), &bytes[..desc.bytes()], is_exact)
}

/// Whether it holds its type's largest number, of either sign, or something beyond that.
pub(super) fn is_at_limit((desc, bytes): Contents) -> bool {
    let (bytes, size) = (&bytes[..desc.bytes()], desc.dtype().size());
    let reaches = |largest| ar_kernels::finite::kinds_of_bytes(bytes, size, largest, false);
    desc.dtype().infinity_bits().is_some_and(|infinity| reaches(infinity - 1).any_not_finite())
}

/// The most telling kind of value that is not finite.
pub(super) fn name_of(found: Kinds) -> &'static str {
    match found {
        Kinds { nan: true, .. } => "NaN",
        Kinds { positive_infinity: true, .. } => "infinity",
        _ => "-infinity",
    }
}

fn union(all: impl Iterator<Item = Kinds>) -> Kinds {
    all.fold(Kinds::default(), |a, b| a | b)
}

/// Names a kind of value among `found` that the inputs, which hold `given`, do not account for.
fn unexplained(found: Kinds, given: impl FnOnce() -> Kinds) -> Option<&'static str> {
    let given = found.any_not_finite().then(given)?;
    let new = Kinds {
        nan: found.nan && !given.nan,
        positive_infinity: found.positive_infinity && !given.any_not_finite(),
        // Masks often hold a type's lowest number, which the next sum or cast makes infinite.
        negative_infinity: found.negative_infinity && !given.any_not_finite() && !given.lowest,
        lowest: false,
    };
    new.any_not_finite().then(|| name_of(new))
}

/// What each of `count` equal parts of a tensor holds.
fn by_part((desc, bytes): Contents, count: usize) -> Vec<Kinds> {
    let len = desc.bytes() / count.max(1);
    (0..count).map(|part| kinds(desc.dtype(), &bytes[part * len..][..len], true)).collect()
}

/// What the element of `tensor` is that broadcasts to element `at` of `shape`.
fn kind_at((desc, bytes): Contents, shape: &[usize], mut at: usize) -> Kinds {
    let (mut place, mut stride) = (0, 1);
    for (&own, &length) in desc.shape().iter().rev().zip(shape.iter().rev()) {
        place += if own == 1 { 0 } else { at % length * stride };
        (at, stride) = (at / length, stride * own);
    }
    let size = desc.dtype().size();
    kinds(desc.dtype(), &bytes[place * size..][..size], true)
}

/// For an operator that works on each element alone, so that a mask hides nothing beside it.
fn unexplained_element(inputs: &[Contents], (desc, bytes): Contents) -> Option<&'static str> {
    let elements = bytes[..desc.bytes()].chunks_exact(desc.dtype().size());
    elements.enumerate().find_map(|(at, element)| {
        let given = || union(inputs.iter().map(|&x| kind_at(x, desc.shape(), at)));
        unexplained(kinds(desc.dtype(), element, false), given)
    })
}

/// What each token reads: its query, and the positions of the caches that are in its context.
fn read_by_tokens([query, keys, values, table, lengths]: [Contents; 5]) -> Vec<Kinds> {
    let (tokens, block_size) = (query.0.shape()[0], keys.0.shape()[1]);
    let [keys, values] = [keys, values].map(|x| by_part(x, x.0.shape()[0] * block_size));
    let integer = |(_, bytes): Contents, at: usize| {
        bytes.get(4 * at..4 * at + 4).map_or(0, bytemuck::pod_read_unaligned::<u32>) as usize
    };
    let (mut read, blocks) = (by_part(query, tokens), table.0.shape()[1]);
    for (token, read) in read.iter_mut().enumerate() {
        let slot = |at| {
            integer(table, token % table.0.shape()[0] * blocks + at / block_size) * block_size
                + at % block_size
        };
        let slots = (0..integer(lengths, token).min(blocks * block_size)).map(slot);
        *read = *read | union(slots.filter_map(|at| Some(*keys.get(at)? | *values.get(at)?)));
    }
    read
}

/// Cuts the output into equal parts, as finely as we can trace them, and says what each one reads.
fn read_by_parts(op: &Op, inputs: &[Contents], output: &TensorDesc) -> Vec<Kinds> {
    let whole = |inputs: &[Contents]| union(inputs.iter().map(|&x| kinds_in(x, true)));
    let rows = |desc: &TensorDesc| desc.shape().iter().rev().skip(1).product::<usize>();
    let works_on_rows = match op {
        Op::MatMul(_) | Op::LinearActivation(_) | Op::GatedLinear(_) => true,
        Op::RmsNorm(_) | Op::LayerNorm(_) => true,
        Op::Softmax(softmax) => [-1, output.shape().len() as i64 - 1].contains(&softmax.axis),
        _ => false,
    };
    match (op, inputs) {
        (Op::PagedAttention(_), &[a, b, c, d, e]) => read_by_tokens([a, b, c, d, e]),
        (Op::AddNorm(_), [x, residual, others @ ..]) => {
            let ([x, residual], shared) =
                ([x, residual].map(|&x| by_part(x, rows(output))), whole(others));
            x.into_iter().zip(residual).map(|(x, residual)| x | residual | shared).collect()
        }
        (_, [first, others @ ..]) if works_on_rows && rows(first.0) == rows(output) => {
            let shared = whole(others);
            by_part(*first, rows(output)).into_iter().map(|row| row | shared).collect()
        }
        _ => vec![whole(inputs)],
    }
}

impl Trigger {
    /// Says what is wrong with an output that holds `found`, if anything is.
    pub(super) fn judge(
        self,
        op: &Op,
        inputs: &[Contents],
        (port, output, found): (usize, Contents, Kinds),
    ) -> Option<String> {
        if self == Self::FaultOrNan {
            // A cache may hold anything where it has not been written.
            let before = op.in_place().get(port).and_then(|&input| inputs.get(input));
            let is_new = found.nan && !before.is_some_and(|&before| kinds_in(before, false).nan);
            return is_new.then(|| format!("output {port} holds NaN"));
        }
        let name = match op {
            Op::Unary(_) | Op::Binary(_) | Op::Cast(_) | Op::Gated(_) => {
                unexplained_element(inputs, output)
            }
            Op::Formula(_) | Op::Elu(_) | Op::LeakyRelu(_) | Op::HardSigmoid(_) => {
                unexplained_element(inputs, output)
            }
            _ => {
                let read = read_by_parts(op, inputs, output.0);
                let mut parts = by_part(output, read.len()).into_iter().zip(read);
                parts.find_map(|(found, read)| unexplained(found, || read))
            }
        }?;
        Some(format!("output {port} holds {name} that its inputs do not account for"))
    }
}
