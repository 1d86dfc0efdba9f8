//! Tells from a node's trials what it does that it must not.

use std::ops::Range;
use std::sync::Arc;

use ar_core::device::Launch;
use ar_core::{Error, HostBuffer, Result};

use super::arena::{Arena, Place, Poison};
use super::node::{CheckedNode, Slot, Trial, Use};

/// One trial: the arena before and after.
struct Tried {
    before: HostBuffer,
    after: HostBuffer,
}

fn first_difference(a: &[u8], b: &[u8], span: Range<usize>) -> Option<usize> {
    (a[span.clone()] != b[span.clone()]).then(|| span.into_iter().find(|&at| a[at] != b[at]))?
}

impl Slot {
    /// Names the element that holds the arena's byte `at`, be it outside the tensor.
    fn describe(&self, place: &Place, at: usize) -> String {
        let Self { name, desc, .. } = self;
        let offset = at as isize - place.own.start as isize;
        if self.arg.buffer.is_none() {
            return format!("byte {offset} of {name}, which has {} bytes", desc.bytes());
        }
        let element = offset.div_euclid(desc.dtype().size() as isize);
        if !place.own.contains(&at) {
            return format!("element {element} of {name}, which is {desc}");
        }
        let mut rest = element as usize;
        let mut index = desc.shape().to_vec();
        for length in index.iter_mut().rev() {
            (rest, *length) = (rest / *length, rest % *length);
        }
        format!("{index:?} of {name}, which is {desc}")
    }

    /// The parts of the arena around it that are nobody's.
    fn guards(&self, Place { guarded, own }: &Place, is_padded: bool) -> Vec<Range<usize>> {
        let end = if is_padded { own.start + own.len().next_multiple_of(32) + 32 } else { own.end };
        let gaps = self.gaps.iter().map(|gap| own.start + gap.start..own.start + gap.end);
        gaps.chain([end.min(guarded.end)..guarded.end, guarded.start..own.start]).collect()
    }
}

impl Arena<'_> {
    fn slots(&self) -> impl Iterator<Item = (&Slot, &Place)> {
        self.node.slots.iter().zip(&self.places).filter(|(slot, _)| slot.usage != Use::None)
    }

    fn results(&self) -> impl Iterator<Item = (&Slot, &Place)> {
        self.slots().filter(|(slot, _)| matches!(slot.usage, Use::Result | Use::Updated))
    }

    fn stray_write(&self, trials: &[Tried]) -> Option<String> {
        let changed = |span: Range<usize>| {
            trials.iter().filter_map(|x| first_difference(&x.before, &x.after, span.clone())).min()
        };
        // A long overrun reaches the next slot too, so the slots that it writes come first.
        let mut slots: Vec<_> = self.slots().collect();
        slots.sort_by_key(|(slot, _)| slot.usage == Use::Read);
        slots.into_iter().find_map(|(slot, place)| {
            let mut guards = slot.guards(place, self.node.may_touch_padding).into_iter();
            if let Some(at) = guards.find_map(changed) {
                let is_scratch = slot.arg.buffer.is_none();
                let how = if is_scratch {
                    "outside the workspace that it declared"
                } else {
                    "out of bounds"
                };
                return Some(format!("it writes {how}, at {}", slot.describe(place, at)));
            }
            let at = changed(place.own.clone()).filter(|_| slot.usage == Use::Read)?;
            Some(format!("it changes what it may only read, at {}", slot.describe(place, at)))
        })
    }

    fn unwritten(&self, trials: &[Tried]) -> Option<String> {
        self.results().filter(|(slot, _)| slot.usage == Use::Result).find_map(|(slot, place)| {
            let size = slot.desc.dtype().size();
            let is_poison = |&at: &usize| {
                trials.iter().all(|x| x.before[at..at + size] == x.after[at..at + size])
            };
            let mut elements = place.own.clone().step_by(size).filter(is_poison);
            let mut message =
                format!("it has never written {}", slot.describe(place, elements.next()?));
            if let more @ 1.. = elements.count() {
                message += &format!(", nor {more} more");
            }
            Some(
                slot.first_reader
                    .iter()
                    .fold(message, |text, x| format!("{text}; {x} reads it first")),
            )
        })
    }

    fn dependence(&self, number: &Tried, other: &Tried) -> Result<Option<String>> {
        let differs = |a: &[u8], b: &[u8]| {
            self.results().find_map(|(slot, place)| {
                Some((slot, place, first_difference(a, b, place.own.clone())?))
            })
        };
        let Some((slot, place, at)) = differs(&other.after, &number.after) else { return Ok(None) };
        for trial in [number, other] {
            if differs(&trial.after, &self.try_on(&trial.before)?).is_some() {
                // It gives other results each time, as with random numbers or atomic sums.
                return Ok(None);
            }
        }
        let size = slot.desc.dtype().size();
        let element = at - (at - place.own.start) % size;
        let matters = |span: Range<usize>| -> Result<bool> {
            let mut image = HostBuffer::copy_of(&number.before)?;
            image[span.clone()].copy_from_slice(&other.before[span]);
            let after = self.try_on(&image)?;
            Ok(first_difference(&after, &number.after, element..element + size).is_some())
        };
        let result = slot.describe(place, at);
        for (source, place) in self.slots() {
            let unset =
                matches!(source.usage, Use::Result | Use::Private).then(|| place.own.clone());
            for span in source.guards(place, false).into_iter().chain(unset) {
                if !matters(span.clone())? {
                    continue;
                }
                let (mut low, mut high) = (span.start, span.end);
                while low + 1 < high {
                    let middle = low.midpoint(high);
                    *(if matters(span.start..middle)? { &mut high } else { &mut low }) = middle;
                }
                let kind = if span == place.own { "uninitialised" } else { "out-of-bounds" };
                let source = source.describe(place, low);
                return Ok(Some(format!("{result}, depends on {kind} memory, at {source}")));
            }
        }
        Ok(Some(format!("{result}, depends on uninitialised or out-of-bounds memory")))
    }
}

/// # Safety
///
/// As for `CheckedNode::run_in_plan`.
pub(super) unsafe fn hunt(node: &CheckedNode, launch: &Arc<Launch>) -> Result<()> {
    if node.trial == Trial::Skipped {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let arena = unsafe { Arena::new(node, launch) }?;
    let tried = |poison| -> Result<_> {
        let before = arena.image(poison)?;
        Ok(Tried { after: arena.try_on(&before)?, before })
    };
    let poisons = [Poison::Number, Poison::Nan, Poison::Negative, Poison::Zero];
    let trials = poisons.map(tried).into_iter().collect::<Result<Vec<_>>>()?;
    let mut fault = arena.stray_write(&trials);
    if node.trial == Trial::Full {
        fault = fault.or_else(|| arena.unwritten(&trials));
        for other in &trials[1..] {
            fault = fault.map_or_else(|| arena.dependence(&trials[0], other), |x| Ok(Some(x)))?;
        }
    }
    fault.map_or(Ok(()), |fault| Err(launch.bound.blame(node.tasks.start, Error::new(fault))))
}
