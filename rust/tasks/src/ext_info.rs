//! Ext-info: the records that tell an AI CPU kernel its shapes, and in which it may answer.
//!
//! Each is a packed `i32` type, a `u32` length and a payload. A kernel writes to them, so nothing
//! here reads a byte before its bounds are checked.

use ar_core::{Error, MAX_RANK, Result, bail, ensure};

const HEAD_BYTES: usize = 8;
const SHAPE_BYTES: usize = 4 + 8 * MAX_RANK;
/// Follows the last axis of a shape that has fewer than eight.
const END_OF_SHAPE: i64 = i64::MIN;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypedShape {
    pub dtype: i32,
    pub dims: Vec<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// When the outputs' shapes are known: 1 and 2 before the launch, 3 bounded, 4 unbounded.
    ShapeKind(i32),
    InputShapes(Vec<TypedShape>),
    OutputShapes(Vec<TypedShape>),
    /// Which addresses change between launches: 0 none, 1 inputs, 2 outputs, 3 both.
    UpdateAddress(i32),
    OpName(Vec<u8>),
    Session {
        session_id: u64,
        kernel_id: u64,
        flag: u8,
    },
    /// Bit 0 says that this kernel id always has these shapes.
    Bitmap(u64),
    /// Where it may run: 0 device only, 1 device first, 2 host only, 3 host first.
    Topic(i32),
    AsyncWait {
        wait_type: u8,
        event_id: u32,
        timeout: u32,
    },
}

fn shape_bytes(shape: &TypedShape) -> Result<Vec<u8>> {
    let rank = shape.dims.len();
    ensure!(rank <= MAX_RANK, "ext-info holds at most {MAX_RANK} axes, not {rank}");
    let dims = shape.dims.iter().copied().chain([END_OF_SHAPE]).chain(std::iter::repeat(0));
    let dims = dims.take(MAX_RANK).flat_map(i64::to_le_bytes);
    Ok(shape.dtype.to_le_bytes().into_iter().chain(dims).collect())
}

pub fn build(records: &[Record]) -> Result<Vec<u8>> {
    let shapes = |shapes: &[TypedShape]| {
        shapes.iter().map(shape_bytes).collect::<Result<Vec<_>>>().map(|each| each.concat())
    };
    let mut blob = Vec::new();
    for record in records {
        let (kind, payload): (i32, Vec<u8>) = match record {
            Record::ShapeKind(kind) => (0, kind.to_le_bytes().into()),
            Record::InputShapes(inputs) => (1, shapes(inputs)?),
            Record::OutputShapes(outputs) => (2, shapes(outputs)?),
            Record::UpdateAddress(which) => (3, which.to_le_bytes().into()),
            Record::OpName(name) => (4, name.clone()),
            Record::Session { session_id, kernel_id, flag } => {
                (5, [&session_id.to_le_bytes()[..], &kernel_id.to_le_bytes(), &[*flag]].concat())
            }
            Record::Bitmap(bits) => (6, bits.to_le_bytes().into()),
            Record::Topic(topic) => (7, topic.to_le_bytes().into()),
            Record::AsyncWait { wait_type, event_id, timeout } => {
                let (event, timeout) = (event_id.to_le_bytes(), timeout.to_le_bytes());
                (8, [&[*wait_type][..], &event, &timeout, &[0; 8]].concat())
            }
        };
        let len = u32::try_from(payload.len()).map_err(|_| Error::new("a record is too long"))?;
        blob.extend([&kind.to_le_bytes()[..], &len.to_le_bytes(), &payload].concat());
    }
    Ok(blob)
}

/// For a payload whose length has been checked.
fn field<const N: usize>(payload: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| payload[at + index])
}

fn parse_shapes(payload: &[u8]) -> Vec<TypedShape> {
    let shape = |bytes: &[u8]| {
        let dims = (0..MAX_RANK).map(|axis| i64::from_le_bytes(field(bytes, 4 + 8 * axis)));
        let dims = dims.take_while(|&dim| dim != END_OF_SHAPE).collect();
        TypedShape { dtype: i32::from_le_bytes(field(bytes, 0)), dims }
    };
    payload.chunks_exact(SHAPE_BYTES).map(shape).collect()
}

/// The records of a kernel with that many inputs and outputs. Unknown types are skipped.
pub fn parse(mut blob: &[u8], inputs: usize, outputs: usize) -> Result<Vec<Record>> {
    ensure!(!blob.is_empty(), "the ext-info is empty");
    let mut records = Vec::new();
    while !blob.is_empty() {
        let Some((head, rest)) = blob.split_first_chunk::<HEAD_BYTES>() else {
            bail!("the ext-info ends with {} bytes, too few for a record", blob.len());
        };
        let kind = i32::from_le_bytes(field(head, 0));
        let len = u32::from_le_bytes(field(head, 4)) as usize;
        let Some((payload, rest)) = rest.split_at_checked(len) else {
            bail!("ext-info record {kind} claims {len} bytes, but {} are left", rest.len());
        };
        blob = rest;
        let expected = match kind {
            0 | 3 | 7 => 4,
            1 => inputs.saturating_mul(SHAPE_BYTES),
            2 => outputs.saturating_mul(SHAPE_BYTES),
            4 => len,
            5 | 8 => 17,
            6 => 8,
            _ => continue,
        };
        ensure!(len == expected, "ext-info record {kind} has {len} bytes, expected {expected}");
        let number = || i32::from_le_bytes(field(payload, 0));
        records.push(match kind {
            0 => Record::ShapeKind(number()),
            1 => Record::InputShapes(parse_shapes(payload)),
            2 => Record::OutputShapes(parse_shapes(payload)),
            3 => Record::UpdateAddress(number()),
            4 => Record::OpName(payload.to_vec()),
            5 => Record::Session {
                session_id: u64::from_le_bytes(field(payload, 0)),
                kernel_id: u64::from_le_bytes(field(payload, 8)),
                flag: payload[16],
            },
            6 => Record::Bitmap(u64::from_le_bytes(field(payload, 0))),
            7 => Record::Topic(number()),
            _ => Record::AsyncWait {
                wait_type: payload[0],
                event_id: u32::from_le_bytes(field(payload, 1)),
                timeout: u32::from_le_bytes(field(payload, 5)),
            },
        });
    }
    Ok(records)
}
