//! Which runs, operators and tensors a dump records, and in what form.

use std::collections::BTreeSet;
use std::ops::Range;

use ar_core::{Result, bail};
use ar_formats::tree::Place;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    Tensors,
    Statistics,
    Descriptors,
}

/// An operator is selected by any of `ids`, `names` and `paths`. An empty list asks for nothing.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub ids: Vec<String>,
    /// Prefixes, in any case.
    pub names: Vec<String>,
    pub paths: Vec<String>,
    /// Whether what is inside a selected scope is selected too.
    pub children: bool,
    pub steps: Vec<Range<u64>>,
    pub devices: Vec<u32>,
    /// Whether each node's tasks have folders, and can be selected.
    pub tasks: bool,
    pub inputs_before: bool,
    pub inputs_after: bool,
    pub outputs: bool,
    pub content: Content,
    pub tiling: bool,
    pub operator_list: bool,
    /// GE's operator files, in place of msprobe's tree.
    pub as_ge: bool,
}

impl Default for Selection {
    fn default() -> Self {
        let (ids, names, paths, steps, devices) = Default::default();
        Self {
            ids,
            names,
            paths,
            children: true,
            steps,
            devices,
            tasks: false,
            inputs_before: true,
            inputs_after: false,
            outputs: true,
            content: Content::Tensors,
            tiling: false,
            operator_list: false,
            as_ge: false,
        }
    }
}

/// What a selection has been tried on.
#[derive(Default)]
pub(super) struct Offer {
    /// The places, among the selection's terms, of those that took something.
    matched: BTreeSet<usize>,
    kinds: BTreeSet<String>,
    /// The outer folders.
    folders: BTreeSet<String>,
}

impl Offer {
    pub fn extend(&mut self, other: &Self) {
        self.matched.extend(&other.matched);
        for (own, theirs) in [(&mut self.kinds, &other.kinds), (&mut self.folders, &other.folders)]
        {
            own.append(&mut theirs.difference(own).cloned().collect());
        }
    }
}

pub(crate) fn some_of(items: &BTreeSet<String>) -> String {
    const LISTED: usize = 30;
    let listed: Vec<_> = items.iter().take(LISTED).map(String::as_str).collect();
    listed.join(", ") + if items.len() > LISTED { " and more" } else { "" }
}

impl Selection {
    fn terms(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let lists = [("id", &self.ids), ("name", &self.names), ("path", &self.paths)];
        lists.into_iter().flat_map(|(kind, terms)| terms.iter().map(move |term| (kind, term)))
    }

    pub(super) fn has_terms(&self) -> bool {
        self.terms().next().is_some()
    }

    pub(super) fn takes_all(&self) -> bool {
        !self.has_terms()
            && self.children
            && self.steps.is_empty()
            && self.devices.is_empty()
            && self.outputs
    }

    pub(super) fn takes_run(&self, step: u64, device: u32) -> bool {
        (self.steps.is_empty() || self.steps.iter().any(|steps| steps.contains(&step)))
            && self.takes_device(device)
    }

    pub(super) fn takes_device(&self, device: u32) -> bool {
        self.devices.is_empty() || self.devices.contains(&device)
    }

    pub(super) fn takes(&self, place: &Place, offer: &mut Offer) -> bool {
        let depth = place.folder.matches('/').count();
        if !self.has_terms() {
            return self.children || depth == 0;
        }
        let own_first = || place.names.rsplit('/');
        offer.kinds.extend(own_first().next().map(str::to_owned));
        offer.folders.extend((depth < 2).then(|| place.folder.clone()));
        let is_within = |own: &str, term: &str, separator: char| {
            let rest = own.strip_prefix(term);
            rest.is_some_and(|rest| {
                rest.is_empty() || (self.children && rest.starts_with(separator))
            })
        };
        let mut is_taken = false;
        for (index, (kind, term)) in self.terms().enumerate() {
            let is_match = match kind {
                "id" => is_within(&place.id, term, '_'),
                "path" => is_within(&place.folder, term, '/'),
                _ => own_first()
                    .take(if self.children { usize::MAX } else { 1 })
                    .any(|name| name.to_lowercase().starts_with(&term.to_lowercase())),
            };
            offer.matched.extend(is_match.then_some(index));
            is_taken |= is_match;
        }
        is_taken
    }

    /// Fails if it took no run, or has a term that took nothing.
    pub(super) fn check_took(&self, offer: &Offer, runs: Runs) -> Result<()> {
        let Runs { steps, devices, taken, recorded } = runs;
        if steps.is_none() && !self.takes_all() {
            bail!("the dump selected nothing: no run was launched");
        }
        if let Some((first, last)) = steps.filter(|_| taken == 0) {
            bail!(
                "the dump selected no run: there were steps {first} to {last}, on devices {devices:?}"
            );
        }
        let mut terms = self.terms().enumerate();
        if let Some((_, (kind, term))) = terms.find(|(index, _)| !offer.matched.contains(index)) {
            let known = match kind {
                "name" => some_of(&offer.kinds),
                _ => some_of(&offer.folders) + "; an id is a path's numbers, joined by _",
            };
            bail!(
                "the dump selected no operator by the {kind} {term:?}; there were {known}. \
                 One that is folded or unused runs only with optimize=False"
            );
        }
        if recorded == 0 && !self.takes_all() {
            bail!("the dump selected no tensor: what it selected has none of those ports");
        }
        Ok(())
    }
}

/// The runs that a dump has seen.
pub(super) struct Runs {
    /// The lowest and highest.
    pub steps: Option<(u64, u64)>,
    pub devices: Vec<u32>,
    /// How many were of a selected step and device.
    pub taken: u64,
    /// How many of those had a selected tensor.
    pub recorded: u64,
}
