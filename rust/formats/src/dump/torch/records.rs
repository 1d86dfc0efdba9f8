//! From the records of `dump.json` to nodes, and from `construct.json` to their tree.

use std::collections::HashMap;

use ar_core::Result;
use jiter::JsonValue as Json;

use super::values::{Listed, get, items, object, plain, text};
use crate::dump::{Entry, Kind, Node, Slot};
use crate::notes::{Given, Notes};
use crate::stored::Stored;

const MAX_DEPTH: usize = 64;

/// `Functional.linear.3.forward` or `Module.model.norm.RMSNorm.forward.0`, read from the right.
pub(super) struct Name<'a> {
    /// `Functional.linear`, or `Module.RMSNorm`, with `.backward` or the like if it is no forward call.
    pub type_name: String,
    pub count: Option<u64>,
    pub module: Option<&'a str>,
}

impl<'a> Name<'a> {
    pub fn of(name: &'a str) -> Self {
        let (mut rest, mut count, mut direction) = (name, None, None);
        while let Some((before, last)) = rest.rsplit_once('.') {
            match last {
                "forward" | "backward" | "parameters_grad" if direction.is_none() => {
                    direction = Some(last)
                }
                _ if count.is_none() && last.parse::<u64>().is_ok() => count = last.parse().ok(),
                _ => break,
            }
            rest = before;
        }
        let suffix =
            direction.filter(|&x| x != "forward").map_or_else(String::new, |x| format!(".{x}"));
        match rest.split_once('.') {
            Some((prefix @ ("Module" | "Cell"), inner)) => {
                let (module, class) = inner.rsplit_once('.').unwrap_or(("", inner));
                Self { type_name: format!("{prefix}.{class}{suffix}"), count, module: Some(module) }
            }
            _ => Self { type_name: format!("{rest}{suffix}"), count, module: None },
        }
    }
}

pub(super) fn entry(name: String, is_output: bool, index: usize, stored: Result<Stored>) -> Entry {
    Entry::new(name, Slot::usual(is_output, index), stored)
}

pub(super) fn named(name: &str) -> Node {
    let Name { type_name, count, module } = Name::of(name);
    // A module is the same one though its class is another.
    let direction = || type_name.splitn(3, '.').nth(2).unwrap_or_default();
    let identity = module.map(|path| format!("{path}.{}.{}", direction(), count.unwrap_or(0)));
    let source = module.filter(|path| !path.is_empty()).map(str::to_owned);
    let notes = Some(Box::new(Notes { source, ..Notes::default() }));
    Node { folder: name.to_owned(), type_name, number: count, identity, notes, ..Node::default() }
}

/// With the name of each entry's file.
pub(super) fn node(name: &str, record: &Json, saves_tensors: bool) -> (Node, Vec<Option<String>>) {
    let (mut node, mut inputs, mut outputs) = (named(name), Vec::new(), Vec::new());
    let mut part = |key, name| get(record, key).map(|value| plain(value, name, &mut inputs));
    let (args, kwargs) = (part("input_args", "input"), part("input_kwargs", "kwargs"));
    part("parameters", "parameters");
    if name.contains(".parameters_grad")
        || !(args.is_some() || ["input", "output"].iter().any(|key| get(record, key).is_some()))
    {
        plain(record, "output", &mut outputs);
    } else {
        part("input", "input");
        get(record, "output").map(|value| plain(value, "output", &mut outputs));
    }
    if let Some(args) = args {
        let params = object(vec![("args", args), ("kwargs", kwargs.unwrap_or(Json::Null))]);
        node.params = Some(Ok(String::from_utf8_lossy(&params.to_json()).into_owned()));
    }
    // A meta tensor has no values to check.
    let is_real = |x: &Listed| {
        let is_meta =
            |stored: &Stored| stored.figures.is_none() && x.file.is_none() && saves_tensors;
        !x.stored.as_ref().is_ok_and(is_meta)
    };
    let mut files = Vec::new();
    for (is_output, listed) in [(false, inputs), (true, outputs)] {
        for (index, Listed { name, stored, file }) in listed.into_iter().filter(is_real).enumerate()
        {
            node.entries.push(entry(name, is_output, index, stored));
            files.push(file);
        }
    }
    node.entries.shrink_to_fit();
    (node, files)
}

/// Names a module's parameters, also where the calls inside it read them.
fn name_parameters(module: &mut Node, kind: &str) {
    let key = |entry: &Entry| {
        let stored = entry.stored.as_ref().ok().filter(|_| !entry.slot.is_output)?;
        Some((
            stored.element,
            stored.dims,
            stored.figures.map(|x| x.map(f64::to_bits)),
            stored.sample.clone(),
        ))
    };
    let path = module.notes.as_ref().and_then(|notes| notes.source.clone());
    let parameter = |entry: &Entry| {
        let own = entry.name.strip_prefix("parameters.")?;
        let name = path.as_ref().map_or_else(|| own.to_owned(), |path| format!("{path}.{own}"));
        Some((key(entry)?, Given { kind: kind.to_owned(), name }))
    };
    let parameters: Vec<_> = module.entries.iter().filter_map(parameter).collect();
    let mark = |node: &mut Node| {
        for entry in node.entries.iter().filter(|_| !parameters.is_empty()) {
            let own = key(entry);
            if let Some((_, given)) = parameters.iter().find(|(key, _)| Some(key) == own.as_ref()) {
                node.notes
                    .get_or_insert_default()
                    .inputs
                    .entry(entry.slot.index)
                    .or_insert_with(|| given.clone());
            }
        }
    };
    module.children.iter_mut().for_each(mark);
    mark(module);
}

/// The innermost frame of each call that is neither PyTorch's nor msprobe's.
pub(super) fn lines<'a>(stacks: &'a Json) -> HashMap<&'a str, String> {
    let line = |frames: &[Json]| {
        let is_users = |frame: &&str| {
            !["/torch/", "/msprobe/", "/mindspore/"].iter().any(|x| frame.contains(x))
        };
        let frame = frames.iter().filter_map(text).find(is_users)?.strip_prefix("File ")?;
        let (file, rest) = frame.split_once(", line ")?;
        Some(format!("{file}:{}", rest.split(',').next()?))
    };
    let (Json::Object(stacks), mut found) = (stacks, HashMap::new()) else { return HashMap::new() };
    for (key, stack) in stacks.iter() {
        match items(stack) {
            [Json::Array(names), Json::Array(frames)] => {
                let own = line(frames);
                found.extend(names.iter().filter_map(|name| text(name).zip(own.clone())));
            }
            frames => found.extend(line(frames).map(|line| (&**key, line))),
        }
    }
    found
}

/// A module's record follows those of its calls. One that does not directly is left outside it,
/// so that the tree keeps the order of execution. Parameters are named as of this `kind`.
pub(super) fn nested(nodes: Vec<Node>, parents: &Json, kind: &str) -> Vec<Node> {
    let pairs = if let Json::Object(pairs) = parents { &pairs[..] } else { &[] };
    // Megatron gives the parent with a micro step.
    let parent = |value| text(items(value).first().unwrap_or(value));
    let parents: HashMap<_, _> =
        pairs.iter().filter_map(|(key, x)| Some((&**key, parent(x)?))).collect();
    let above =
        |name: &str| std::iter::successors(parents.get(name), |x| parents.get(**x)).take(MAX_DEPTH);
    let mut done: Vec<(Node, usize)> = Vec::new();
    for mut node in nodes {
        let is_inside = |(own, depth): &&(Node, usize)| {
            let is_gradient =
                own.folder.contains(".parameters_grad") && node.folder.contains(".backward.");
            *depth < MAX_DEPTH
                && (is_gradient || above(&own.folder).any(|name| *name == node.folder))
        };
        let count = if node.identity.is_some() {
            done.iter().rev().take_while(is_inside).count()
        } else {
            0
        };
        let inside = done.split_off(done.len() - count);
        let depth = inside.iter().map(|(_, depth)| depth + 1).max().unwrap_or(0);
        node.children = inside.into_iter().map(|(child, _)| child).collect();
        if !node.children.is_empty() {
            node.kind = Kind::Scope;
        }
        name_parameters(&mut node, kind);
        let notes = node.notes.get_or_insert_default();
        if node.identity.is_none() {
            notes.source =
                above(&node.folder).find_map(|name| Name::of(name).module).map(str::to_owned);
        }
        done.push((node, depth));
    }
    done.into_iter().map(|(node, _)| node).collect()
}
