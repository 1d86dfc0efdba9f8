//! Follows NaN and infinity that no operator is blamed for, from their source to the run's outputs.
//!
//! A mask's infinities end in a softmax and do no harm. Those that reach an output are reported.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use ar_core::graph::{Graph, ValueId};
use ar_core::program::Region;
use ar_kernels::finite::Kinds;

use super::alarm::name_of;
use crate::dump::KeptOperator;

pub(super) struct BadValueSource {
    pub description: String,
    /// For an input, a weight or a variable: the first operator that passed its values on.
    pub reader: OnceLock<Arc<KeptOperator>>,
    pub is_given: bool,
}

/// The source of each value that is not finite, by its storage. `None` is an ignored operator.
#[derive(Default)]
pub(super) struct Trails(HashMap<ValueId, Option<Arc<BadValueSource>>>);

fn given_name(graph: &Graph, storage: ValueId) -> String {
    match graph.home(storage) {
        Some(Region::Input(index)) => format!("the input {:?}", graph.inputs()[index].name),
        Some(Region::Weight(index)) => match graph.constants()[index].name.as_str() {
            "" => format!("an unnamed weight of {}", graph.constants()[index].desc),
            name => format!("the weight {name:?}"),
        },
        Some(Region::Variable(index)) => {
            format!("the variable {:?}", graph.variables()[index].name)
        }
        _ => "a value that was computed at setup".to_owned(),
    }
}

impl Trails {
    fn source_of(
        &mut self,
        graph: &Graph,
        value: ValueId,
        holds: Kinds,
    ) -> Option<Arc<BadValueSource>> {
        let storage = |value: &ValueId| graph.values()[*value].storage;
        let own = storage(&value);
        if let Some(known) = self.0.get(&own) {
            return known.clone();
        }
        // Updates in place are not watched, so a variable takes the source of what it was given.
        let updates = graph.nodes().iter().filter(|node| {
            !node.op.in_place().is_empty() && node.outputs.iter().any(|x| storage(x) == own)
        });
        let written = updates.flat_map(|node| &node.inputs).find_map(|x| self.0.get(&storage(x)));
        let source = written.cloned().unwrap_or_else(|| {
            let description = format!("{}, which holds {}", given_name(graph, own), name_of(holds));
            Some(Arc::new(BadValueSource { description, reader: OnceLock::new(), is_given: true }))
        });
        self.0.entry(own).or_insert(source).clone()
    }

    pub fn exempt(&mut self, graph: &Graph, output: ValueId) {
        self.0.insert(graph.values()[output].storage, None);
    }

    /// Notes that `output` holds `found`, and returns its source. `operator` names its maker.
    pub fn follow(
        &mut self,
        graph: &Graph,
        inputs: &[(ValueId, Kinds)],
        (output, found): (ValueId, Kinds),
        operator: impl FnOnce() -> String,
    ) -> Option<Arc<BadValueSource>> {
        // Beside a mask, the input to follow is the one that holds what the output holds.
        let closeness =
            |holds: Kinds| holds.any_not_finite().then(|| name_of(holds) == name_of(found));
        let source = match inputs.iter().filter_map(|&(_, holds)| closeness(holds)).max() {
            Some(best) => inputs
                .iter()
                .filter(|&&(_, holds)| closeness(holds) == Some(best))
                .find_map(|&(value, holds)| self.source_of(graph, value, holds)),
            None => Some(Arc::new(BadValueSource {
                description: format!("{}, which makes it of its dtype's lowest number", operator()),
                reader: OnceLock::new(),
                is_given: false,
            })),
        };
        self.0.insert(graph.values()[output].storage, source.clone());
        source
    }
}
