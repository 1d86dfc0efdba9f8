//! One run of one operator on its way into a GE file: its inputs, and later its outputs.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use ar_core::device::Side;
use ar_core::sync::lock;
use ar_core::{Result, TensorDesc};
use ar_formats::files::PendingFile;
use ar_formats::ge;

use super::step::Step;
use super::writers::chunks_of;

/// What a schedule knows of an operator's file.
pub(super) struct Operator {
    pub node: usize,
    pub stream: usize,
    pub type_name: &'static str,
    pub name: String,
    /// Buffers and their types, the inputs first. Outputs of a later segment are only stand-ins.
    pub tensors: Vec<(usize, TensorDesc)>,
    pub input_count: usize,
}

/// A piece of a tensor.
pub(super) struct Piece {
    pub buffer: usize,
    pub bytes: Range<usize>,
    /// Where it goes, counted from the end of the header.
    pub offset: usize,
}

impl Operator {
    pub fn pieces(&self, side: Side) -> Vec<Piece> {
        let (mut pieces, mut start) = (Vec::new(), 0);
        for (index, &(buffer, desc)) in self.tensors.iter().enumerate() {
            if (index < self.input_count) == (side == Side::Before) {
                let piece = |bytes: Range<_>| Piece { buffer, offset: start + bytes.start, bytes };
                pieces.extend(chunks_of(desc.bytes()).map(piece));
            }
            start += desc.bytes();
        }
        pieces
    }

    /// The side whose tensors come last.
    pub fn last_side(&self) -> Side {
        if self.input_count == self.tensors.len() { Side::Before } else { Side::After }
    }

    fn header(&self, time: u64) -> Vec<u8> {
        let descs: Vec<_> = self.tensors.iter().map(|&(_, desc)| desc).collect();
        let (inputs, outputs) = descs.split_at(self.input_count);
        ge::header(&self.name, time, inputs, outputs)
    }
}

pub(super) struct OperatorFile {
    time: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The file, and the room that was left for its header.
    pending: Option<(PendingFile, usize)>,
    written: usize,
    /// The operator with every shape known, and its number of pieces.
    whole: Option<(Arc<Operator>, usize)>,
}

impl OperatorFile {
    pub fn new() -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        Self { time, state: Mutex::default() }
    }

    /// To be called before the last side's pieces are written.
    pub fn settle(&self, operator: &Arc<Operator>) {
        let pieces = [Side::Before, Side::After].map(|side| operator.pieces(side).len());
        lock(&self.state).whole = Some((operator.clone(), pieces.iter().sum()));
    }

    /// Pieces may arrive in any order. The last one completes the file.
    pub fn write(
        &self,
        step: &Step,
        operator: &Operator,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let (mut state, budget) = (lock(&self.state), &step.session.budget);
        let (mut file, room) = match state.pending.take() {
            Some(pending) => pending,
            None => {
                let Operator { type_name, name, node, stream, .. } = operator;
                let path =
                    step.prepare(&ge::file_name(type_name, name, *node, *stream, self.time))?;
                (PendingFile::create(&path, 0)?, operator.header(self.time).len())
            }
        };
        budget.spend(bytes.len(), || file.write_at(room + offset, bytes))?;
        state.written += 1;
        let Some((whole, _)) = state.whole.as_ref().filter(|(_, all)| state.written == *all) else {
            state.pending = Some((file, room));
            return Ok(());
        };
        let header = whole.header(self.time);
        if header.len() != room {
            // The outputs' shapes came from data, after the inputs were written.
            file = file.with_start_moved(room, header.len())?;
        }
        file.write_at(0, &header)?;
        file.commit()?;
        whole.tensors.iter().for_each(|(_, desc)| step.count_tensor(desc.bytes()));
        Ok(())
    }
}
