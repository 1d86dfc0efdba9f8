//! Finds each node's and each tensor's counterpart, by structure and not by numbers or port names.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::ptr;

use ar_core::{Result, ensure};
use ar_formats::dump::{Dump, Entry, Kind, Level, Node, Step};
use ar_formats::stored::Element;

use crate::align::{by_occurrence, in_order, merged};
use crate::processes;
use crate::rewritten::*;
use crate::values::widened;

/// The golden one and the target's. At least one is there.
pub(crate) type Both<'a, T> = [Option<&'a T>; 2];

pub(crate) struct NodePair<'a> {
    pub nodes: Both<'a, Node>,
    pub parent: Option<usize>,
    /// What it counts as. A scope whose insides are not in both dumps stands for them.
    pub kind: Kind,
    /// Its own tensors.
    pub inputs: Range<usize>,
    pub outputs: Range<usize>,
    /// The step's number, and how many nodes of its process's step ended before it.
    pub order: (u64, usize),
    /// Whether it is a kernel folder of an operator that has none in the other dump.
    pub is_detail_of_one: bool,
    /// That of its step, on each side.
    pub steps: Both<'a, Step>,
}

/// Nodes come before those below them, and tensors in order of execution.
#[derive(Default)]
pub(crate) struct Pairing<'a> {
    pub nodes: Vec<NodePair<'a>>,
    pub tensors: Vec<(usize, Both<'a, Entry>)>,
    /// The tensors that the other side lacks only because its graph was optimised.
    pub optimised_away: HashSet<usize>,
}

pub(crate) fn either<'a, T>([golden, target]: Both<'a, T>) -> &'a T {
    target.or(golden).expect("one side has it")
}

/// Enough of a tensor to tell which of several candidates it resembles.
struct Look {
    is_output: bool,
    index: usize,
    elements: usize,
    first_values: Vec<f32>,
}

impl Look {
    fn of(entry: &Entry) -> Self {
        let stored = entry.stored.as_ref().ok();
        let first_values = stored.map(|stored| match (stored.element, stored.figures) {
            (_, Some(figures)) => figures.map(|figure| figure as f32).to_vec(),
            (Element::Known(dtype), _) => widened(dtype, &stored.sample),
            _ => Vec::new(),
        });
        let elements =
            stored.map_or(0, |stored| stored.logical.unwrap_or(stored.dims).iter().product());
        Self {
            is_output: entry.slot.is_output,
            index: entry.slot.index,
            elements,
            first_values: first_values.unwrap_or_default(),
        }
    }

    /// From 0 to 1.
    fn likeness(&self, other: &Self) -> f32 {
        let pairs = self.first_values.iter().zip(&other.first_values).take(16);
        let (apart, size) = pairs.fold((0f32, 0f32), |(apart, size), (a, b)| {
            (apart + (a - b).abs(), size + a.abs() + b.abs())
        });
        let closeness =
            if apart == 0.0 { 1.0 } else { 0.9 * (1.0 - (apart / size).sqrt()).max(0.0) };
        0.3 * f32::from(self.elements == other.elements) + 0.7 * closeness
    }
}

/// The first few tensors of a node and of those below it.
fn looks_of(node: &Node) -> Vec<Look> {
    const MAX_LOOKS: usize = 8;
    let mut looks: Vec<_> = node.entries.iter().rev().take(MAX_LOOKS).map(Look::of).collect();
    if looks.is_empty() {
        looks = node.children.first().map(looks_of).unwrap_or_default();
    }
    looks
}

fn likeness(golden: &[Look], target: &[Look]) -> f32 {
    let partner =
        |own: &Look| target.iter().find(|x| (x.is_output, x.index) == (own.is_output, own.index));
    let total: f32 = golden.iter().filter_map(|own| Some(own.likeness(partner(own)?))).sum();
    total / golden.len().max(target.len()).max(1) as f32
}

/// A call's tensors pair by name. One that a side passes by position and the other by keyword is
/// told by its shape.
fn by_name(entries: [&[&Entry]; 2]) -> Vec<Option<usize>> {
    let [ours, theirs] = entries.map(|all| Vec::from_iter(all.iter().map(|x| Some(&x.name))));
    let named = by_occurrence(&ours, &theirs);
    let taken: HashSet<_> = named.iter().flatten().collect();
    let [ours, theirs] = [0, 1].map(|side| {
        let is_free =
            |at: usize| if side == 0 { !taken.contains(&at) } else { named[at].is_none() };
        let shape =
            |(at, x): (usize, &&Entry)| Some(x.stored.as_ref().ok().filter(|_| is_free(at))?.dims);
        Vec::from_iter(entries[side].iter().enumerate().map(shape))
    });
    named.iter().zip(by_occurrence(&ours, &theirs)).map(|(a, b)| a.or(b)).collect()
}

struct Pairer<'a> {
    pairing: Pairing<'a>,
    renamed: &'a HashMap<String, String>,
    /// The golden node that the mapping gives each of these target nodes, and the set of those.
    forced: HashMap<*const Node, &'a Node>,
    taken: HashSet<*const Node>,
    used_keys: HashSet<&'a str>,
    order: (u64, usize),
    steps: Both<'a, Step>,
}

fn all_below<'a>(nodes: &'a [Node], found: &mut Vec<&'a Node>) {
    for node in nodes {
        found.push(node);
        all_below(&node.children, found);
    }
}

impl<'a> Pairer<'a> {
    fn is_torch(&self) -> bool {
        self.steps.iter().flatten().all(|step| step.is_torch)
    }

    fn translated(&mut self, name: &'a str) -> &'a str {
        let Some((key, other)) = self.renamed.get_key_value(name) else { return name };
        self.used_keys.insert(key);
        other
    }

    fn partners(&mut self, golden: &[&'a Node], target: &[&'a Node]) -> Vec<Option<usize>> {
        // GE's files spell a name without its dots and slashes, and their headers in full.
        let full_name = |node: &'a Node| {
            node.ge.as_ref().map(|ge| ge.name.as_str()).filter(|name| !name.is_empty())
        };
        let identity =
            |node: &&'a Node| node.identity.as_deref().map(|own| full_name(node).unwrap_or(own));
        let identities: Vec<_> =
            golden.iter().map(|node| identity(node).map(|name| self.translated(name))).collect();
        let mut partners =
            by_occurrence(&identities, &target.iter().map(identity).collect::<Vec<_>>());

        let taken: HashSet<_> = partners.iter().flatten().copied().collect();
        let golden: Vec<_> =
            golden.iter().copied().enumerate().filter(|(at, _)| !taken.contains(at)).collect();
        let target: Vec<_> =
            target.iter().copied().enumerate().filter(|&(at, _)| partners[at].is_none()).collect();
        let golden_types: Vec<_> =
            golden.iter().map(|(_, node)| self.translated(written_type(node))).collect();
        let target_types: Vec<_> = target.iter().map(|(_, node)| written_type(node)).collect();
        let is_same_place = |i: usize, j: usize| golden[i].1.number == target[j].1.number;
        let params = |node: &'a Node| {
            node.params.as_ref().and_then(|text| text.as_ref().ok()).map(|text| text.trim())
        };
        let has_same_params = |i: usize, j: usize| params(golden[i].1) == params(target[j].1);
        let rest =
            if golden_types == target_types && (0..golden.len()).all(|at| is_same_place(at, at)) {
                (0..golden.len()).map(Some).collect()
            } else {
                let [ours, theirs] = [&golden, &target]
                    .map(|nodes| nodes.iter().map(|(_, node)| looks_of(node)).collect::<Vec<_>>());
                in_order(&golden_types, &target_types, |i, j| {
                    1.0 + likeness(&ours[i], &theirs[j])
                        + 0.2 * f32::from(has_same_params(i, j))
                        + 0.001 * f32::from(is_same_place(i, j))
                })
            };
        for ((at, _), partner) in target.iter().zip(rest) {
            partners[*at] = partner.map(|index: usize| golden[index].0);
        }
        partners
    }

    /// Returns whether any of them, or anything below them, is an operator that both sides have.
    fn add_siblings(&mut self, siblings: [&'a [Node]; 2], parent: Option<usize>) -> bool {
        let scopes = parent.map_or([None; 2], |parent| self.pairing.nodes[parent].nodes);
        let is_remade = !self.is_torch() && are_imported_differently(scopes);
        let is_gone = |side: usize, node: &Node| is_remade || lacks(scopes[1 - side], node);
        let (golden, target) = (siblings[0].iter(), siblings[1]);
        let golden: Vec<_> =
            golden.filter(|node| !self.taken.contains(&ptr::from_ref(*node))).collect();
        let is_free =
            |node: &Node| !self.forced.contains_key(&ptr::from_ref(node)) && !is_gone(1, node);
        let places: Vec<_> = (0..target.len()).filter(|&at| is_free(&target[at])).collect();
        let kept: Vec<_> = (0..golden.len()).filter(|&at| !is_gone(0, golden[at])).collect();
        let found = self.partners(
            &Vec::from_iter(kept.iter().map(|&at| golden[at])),
            &Vec::from_iter(places.iter().map(|&at| &target[at])),
        );
        let mut partners = vec![None; target.len()];
        places
            .into_iter()
            .zip(found)
            .for_each(|(at, found)| partners[at] = found.map(|at| kept[at]));
        let is_one_sided = golden.is_empty() || target.is_empty();
        let mut has_pair = false;
        for (g, t) in merged(golden.len(), &partners) {
            let t = t.map(|at| &target[at]);
            let forced = t.and_then(|node| self.forced.get(&ptr::from_ref(node)).copied());
            let (nodes, first) =
                ([forced.or(g.map(|at| golden[at])), t], self.pairing.tensors.len());
            has_pair |= self.add_node(nodes, parent, is_one_sided);
            if (0..2).any(|side| nodes[1 - side].is_none() && is_gone(side, either(nodes))) {
                self.pairing.optimised_away.extend(first..self.pairing.tensors.len());
            }
        }
        has_pair
    }

    fn add_node(
        &mut self,
        nodes: Both<'a, Node>,
        parent: Option<usize>,
        is_one_sided: bool,
    ) -> bool {
        let (own, is_paired) = (self.pairing.nodes.len(), nodes.iter().all(Option::is_some));
        let mut kind = either(nodes).kind;
        let is_in_pair = parent
            .is_some_and(|parent| self.pairing.nodes[parent].nodes.iter().all(Option::is_some));
        let is_detail_of_one = kind == Kind::Kernel && is_one_sided && is_in_pair;
        let inputs = self.add_tensors(own, nodes, false);
        self.pairing.nodes.push(NodePair {
            nodes,
            parent,
            kind,
            inputs,
            outputs: 0..0,
            order: self.order,
            is_detail_of_one,
            steps: self.steps,
        });
        let has_pair = self
            .add_siblings(nodes.map(|node| node.map_or(&[][..], |node| &node.children)), Some(own));
        let outputs = self.add_tensors(own, nodes, true);
        if kind == Kind::Scope && is_paired && !has_pair && !outputs.is_empty() {
            kind = Kind::Operator;
        }
        let pair = &mut self.pairing.nodes[own];
        (pair.kind, pair.outputs, pair.order) = (kind, outputs, self.order);
        self.order.1 += 1;
        has_pair || (is_paired && kind == Kind::Operator)
    }

    fn add_tensors(
        &mut self,
        own: usize,
        nodes: Both<'a, Node>,
        are_outputs: bool,
    ) -> Range<usize> {
        let [golden, target] = nodes.map(|node| -> Vec<_> {
            node.iter()
                .flat_map(|node| &node.entries)
                .filter(|entry| entry.slot.is_output == are_outputs)
                .collect()
        });
        let absent = nodes.map(|node| absent_ports(node, are_outputs));
        let last = |side: usize, entries: &[&Entry]| {
            entries.last().map(|entry| entry.slot.index).max(absent[side].last().copied())
        };
        let is_scope = nodes.iter().all(|node| node.is_some_and(|node| node.kind == Kind::Scope));
        let is_fused = are_fused_differently(nodes);
        let is_remade = !are_outputs && !self.is_torch() && may_be_imported_differently(nodes);
        let partners = if self.is_torch() {
            by_name([&golden, &target])
        } else if is_fused && !are_outputs {
            vec![None; target.len()]
        } else if is_remade {
            let [ours, theirs] =
                [&golden, &target].map(|all| Vec::from_iter(all.iter().map(|&x| Look::of(x))));
            let keys = |side: usize, entries: &[&'a Entry]| {
                Vec::from_iter(
                    entries.iter().map(|x| weight_key(x).map(|key| (key, x.slot.side)).ok_or(side)),
                )
            };
            in_order(&keys(0, &golden), &keys(1, &target), |i, j| {
                0.1 + ours[i].likeness(&theirs[j])
            })
        } else if is_scope && last(0, &golden) != last(1, &target) {
            // An inserted operator may bring a weight, and so move its scopes' later ports.
            let [ours, theirs] = [&golden, &target]
                .map(|entries| entries.iter().map(|&entry| Look::of(entry)).collect::<Vec<_>>());
            let [a, b] = [&golden, &target].map(|entries| {
                entries.iter().map(|x| (x.slot.side, x.slot.record)).collect::<Vec<_>>()
            });
            in_order(&a, &b, |i, j| {
                0.1 + ours[i].likeness(&theirs[j])
                    + 0.001 * f32::from(ours[i].index == theirs[j].index)
            })
        } else {
            let [a, b] = [&golden, &target]
                .map(|entries| entries.iter().map(|entry| Some(entry.slot)).collect::<Vec<_>>());
            let mut partners = by_occurrence(&a, &b);
            if !are_outputs && partners.iter().all(Option::is_none) {
                // One dump may have saved its inputs before the operator, and the other after it.
                let [a, b] = [a, b].map(|slots| {
                    slots.iter().map(|slot| slot.map(|x| (x.index, x.record))).collect::<Vec<_>>()
                });
                partners = by_occurrence(&a, &b);
            }
            partners
        };
        let (tensors, pairs) = (&mut self.pairing.tensors, merged(golden.len(), &partners));
        let start = tensors.len();
        for (g, t) in pairs {
            let entries = [g.map(|at| golden[at]), t.map(|at| target[at])];
            let is_absent =
                |side: usize| absent[side].binary_search(&either(entries).slot.index).is_ok();
            if (0..2)
                .any(|side| entries[side].is_none() && (is_fused || is_remade || is_absent(side)))
            {
                self.pairing.optimised_away.insert(tensors.len());
            }
            tensors.push((own, entries));
        }
        start..tensors.len()
    }

    /// Pairs the nodes that the mapping names by path, with or without the step in front.
    fn force(&mut self, steps: [&'a Step; 2]) {
        let [golden, target] = steps.map(|step| {
            let mut nodes = Vec::new();
            all_below(&step.nodes, &mut nodes);
            let paths = |node: &'a Node| {
                [node.path.as_str(), node.path[step.label.len()..].trim_start_matches('/')]
                    .map(|path| (path, node))
            };
            nodes.into_iter().flat_map(paths).collect::<HashMap<_, _>>()
        });
        for (from, to) in self.renamed {
            if let (Some(&golden), Some(&target)) =
                (golden.get(from.as_str()), target.get(to.as_str()))
            {
                let is_free =
                    !self.forced.contains_key(&ptr::from_ref(target)) && self.taken.insert(golden);
                self.forced.extend(is_free.then_some((ptr::from_ref(target), golden)));
                self.used_keys.insert(from);
            }
        }
    }

    fn add_steps(&mut self, steps: Both<'a, Step>) {
        if let ([Some(golden), Some(target)], false) = (steps, self.renamed.is_empty()) {
            self.force([golden, target]);
        }
        self.steps = steps;
        self.order = (either(steps).number.unwrap_or(0), 0);
        self.add_siblings(steps.map(|step| step.map_or(&[][..], |step| &step.nodes)), None);
    }
}

/// Whatever a mapping may call it.
fn names_of(node: &Node) -> impl Iterator<Item = &str> {
    let tails = node.path.match_indices('/').map(|(at, _)| &node.path[at + 1..]);
    let own = [node.identity.as_deref(), node.ge.as_ref().map(|ge| ge.name.as_str())];
    [&*node.path, written_type(node)].into_iter().chain(own.into_iter().flatten()).chain(tails)
}

fn given_node(dump: &Dump) -> Option<&Node> {
    let (Level::OneNode(depth), [step]) = (dump.level, &dump.steps[..]) else { return None };
    (0..depth).try_fold(step.nodes.first()?, |node, _| node.children.first())
}

/// `renamed` takes a golden name, type or path to the target's.
pub(crate) fn pair<'a>(
    dumps: [&'a Dump; 2],
    renamed: &'a HashMap<String, String>,
) -> Result<Pairing<'a>> {
    let (pairing, forced, taken, used_keys, order, steps) = Default::default();
    let mut pairer = Pairer { pairing, renamed, forced, taken, used_keys, order, steps };
    let [golden, target] = dumps.map(|dump| &dump.steps);
    if let [Some(golden), Some(target)] = dumps.map(given_node) {
        // Whoever names two things means them to be compared, whatever they are called.
        pairer.steps = dumps.map(|dump| dump.steps.first());
        pairer.add_node([Some(golden), Some(target)], None, false);
    } else {
        let are_single =
            dumps.iter().all(|dump| dump.level != Level::Steps && dump.steps.len() == 1);
        let first_number = |steps: &[Step]| steps.iter().find_map(|step| step.number);
        let [ours, theirs] = [golden, target].map(|steps| {
            let unnumbered = steps.iter().filter(|step| step.number.is_none());
            unnumbered.map(|step| &step.label).filter(|x| !x.is_empty()).collect::<HashSet<_>>()
        });
        let share_names = !ours.is_disjoint(&theirs);
        let processes = processes::keys_of([golden, target]);
        let [ours, theirs] = [0, 1].map(|side| -> Vec<_> {
            // A step that was renamed has lost its number.
            let number = |step: &Step| step.number.or(first_number(&dumps[1 - side].steps));
            let key = |step: &'a Step| match share_names && step.number.is_none() {
                _ if are_single => Err(""),
                true => Err(step.label.as_str()),
                false => Ok((processes[side].get(&step.process.place), number(step))),
            };
            dumps[side].steps.iter().map(key).map(Some).collect()
        });
        for (g, t) in merged(golden.len(), &by_occurrence(&ours, &theirs)) {
            pairer.add_steps([g.map(|at| &golden[at]), t.map(|at| &target[at])]);
        }
    }
    let mut nodes = Vec::new();
    for step in target.iter().filter(|_| !renamed.is_empty()) {
        all_below(&step.nodes, &mut nodes);
    }
    let known: HashSet<_> = nodes.into_iter().flat_map(names_of).collect();
    let is_unused = |(key, value): &(&String, &String)| {
        !pairer.used_keys.contains(key.as_str()) || !known.contains(value.as_str())
    };
    let mut unused: Vec<_> = renamed.iter().filter(is_unused).collect();
    unused.sort();
    ensure!(
        unused.is_empty(),
        "the mapping takes {:?} to {:?}, but the two dumps have no such names, or no such paths",
        unused[0].0,
        unused[0].1
    );
    Ok(pairer.pairing)
}
