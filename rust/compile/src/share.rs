//! Keeps one of each set of equal literals, and of equal nodes.

use std::hash::BuildHasher;
use std::mem::discriminant;

use ar_core::Op;
use ar_core::graph::{Fate, Node, ValueId};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::draft::Draft;

/// Larger literals are rarely equal, and are not read.
const MAX_LITERAL_BYTES: usize = 1 << 12;
/// How many settings of one operator are told apart for the same inputs.
const MAX_SETTINGS: usize = 16;

#[derive(Clone, Copy)]
enum FirstReader {
    None,
    Alone(u32),
    Hashed,
}

fn key(node: &Node) -> u64 {
    FxBuildHasher.hash_one((discriminant(&node.op), &node.inputs[..]))
}

pub(crate) struct Seen {
    /// Nodes by a hash of their operator's type and their inputs.
    nodes: FxHashMap<u64, SmallVec<[u32; 2]>>,
    /// By value: the first node whose newest input it is. Most have one, which spares the hash.
    first_readers: Vec<FirstReader>,
    /// Literals by a hash of their type and bytes.
    literals: FxHashMap<u64, ValueId>,
    /// How many of the graph's constants have been looked at.
    constants: usize,
    has_shared_literals: bool,
}

fn is_same(a: &Node, b: &Node) -> bool {
    (&a.op, &a.inputs, &a.late, &a.computed, a.stream)
        == (&b.op, &b.inputs, &b.late, &b.computed, b.stream)
}

impl Seen {
    pub fn new(draft: &mut Draft) -> Self {
        let (nodes, literals) = Default::default();
        let first_readers = vec![FirstReader::None; draft.graph.values().len()];
        let mut seen =
            Self { nodes, first_readers, literals, constants: 0, has_shared_literals: false };
        seen.share_literals(draft);
        seen
    }

    /// Takes those that were added since the last call. All of this counts as one change.
    pub fn share_literals(&mut self, draft: &mut Draft) {
        while let Some(new) = draft.graph.constants().get(self.constants) {
            self.constants += 1;
            if !new.name.is_empty() || new.data.len() > MAX_LITERAL_BYTES {
                continue;
            }
            let (value, key) =
                (new.value, FxBuildHasher.hash_one((new.desc.shape(), &new.data[..])));
            let first = *self.literals.entry(key ^ new.desc.dtype() as u64).or_insert(value);
            let is_equal = first != value
                && draft
                    .constant(first)
                    .is_some_and(|x| x.desc == new.desc && x.data[..] == new.data[..]);
            if is_equal
                && (self.has_shared_literals || draft.may_change(None, "equal literals are shared"))
            {
                self.has_shared_literals = true;
                draft.succeed(value, first);
            }
        }
    }

    pub fn share(&mut self, draft: &mut Draft, index: usize) -> bool {
        let node = draft.node(index);
        // A variable may have changed in between. A shape that only the host needs stays off the
        // device, and so out of dumps.
        if !node.op.is_pure()
            || matches!(node.op, Op::ShapeOf(_))
            || node.inputs.iter().any(|&x| draft.is_variable(x))
        {
            return false;
        }
        let reader = &mut self.first_readers[node.inputs.iter().max().copied().unwrap_or(0)];
        match std::mem::replace(reader, FirstReader::Hashed) {
            FirstReader::None => {
                *reader = FirstReader::Alone(index as u32);
                return false;
            }
            FirstReader::Alone(first) => {
                self.nodes.entry(key(draft.node(first as usize))).or_default().push(first)
            }
            FirstReader::Hashed => {}
        }
        let known = self.nodes.entry(key(node)).or_default();
        let mut earlier = known.iter().map(|&first| first as usize);
        let Some(first) = earlier.find(|&first| is_same(draft.node(first), node)) else {
            known.extend((known.len() < MAX_SETTINGS).then_some(index as u32));
            return false;
        };
        if draft.makes_output(index)
            || !draft.may_change(Some(index), "an earlier node computes the same")
        {
            return false;
        }
        let [own, theirs] = [index, first].map(|node| draft.node(node).outputs.clone());
        own.into_iter().zip(theirs).for_each(|(old, new)| draft.succeed(old, new));
        draft.remove(index, Fate::SharedWith(first));
        true
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn equal_work_is_done_once_even_with_literals_of_its_own() {
        let mut g = Sketch::new();
        let x = g.input(&["n"]);
        let [a, b] = [(); 2].map(|()| {
            let scaled = g.with_number("multiply", x, 2.0);
            g.unary("exp", scaled)
        });
        let y = g.binary("subtract", a, b);
        assert_eq!(g.compiled(y), ["Mul", "Exp", "Sub"]);
    }

    #[test]
    fn reads_of_a_variable_are_not_shared() {
        let mut g = Sketch::new();
        let (x, state) = (g.input(&[]), g.variable(&[]));
        let before = g.unary("exp", state);
        g.op(r#""Assign""#, &[state, x]);
        let after = g.unary("exp", state);
        let y = g.binary("subtract", before, after);
        assert_eq!(g.compiled(y), ["Exp", "Assign", "Exp", "Sub"]);
    }
}
