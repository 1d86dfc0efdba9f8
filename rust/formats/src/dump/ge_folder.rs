//! GE's operator files as nodes.

use std::collections::HashMap;
use std::path::Path;

use ar_core::{Error, Result};

use super::names::{self, name_of};
use super::{Entry, GeFacts, Node, Slot};
use crate::ge::{self, FileName, Port};

pub(super) const MAPPING_FILE: &str = "mapping.csv";

/// The real names of the files that are stored under a hash, because those were too long.
pub(super) fn real_names(mapping: &Path) -> Result<HashMap<String, String>> {
    let read = || -> csv::Result<_> {
        let mut builder = csv::ReaderBuilder::new();
        let reader =
            builder.has_headers(false).flexible(true).trim(csv::Trim::All).from_path(mapping)?;
        // The writer quotes nothing, and a name may have commas.
        let pair = |fields: csv::StringRecord| {
            (fields[0].to_owned(), fields.iter().skip(1).collect::<Vec<_>>().join(","))
        };
        reader.into_records().map(|fields| fields.map(pair)).collect()
    };
    read().map_err(|cause| Error::io("read", mapping, cause))
}

/// The device that a folder of GE files is below, and whether the folder is that device's own.
pub(super) fn device_of(folder: &Path) -> Option<(u64, bool)> {
    let is_above_devices =
        |name: &str| name == "data-dump" || (name.len() == 14 && names::number(name).is_some());
    folder.ancestors().enumerate().find_map(|(height, device)| {
        let number = names::number(&name_of(device))?;
        is_above_devices(&name_of(device.parent()?)).then_some((number, height == 0))
    })
}

fn entries(ports: Vec<Port>, is_output: bool) -> impl Iterator<Item = Entry> {
    // An exception dump leaves out null arguments. Outputs' numbers go on from the inputs'.
    let by_argument = !is_output && ports.is_sorted_by(|a, b| a.arg_index < b.arg_index);
    ports.into_iter().enumerate().map(move |(place, Port { arg_index, stored })| {
        let index = if by_argument { arg_index as usize } else { place };
        let name = format!("{}.{index}", if is_output { "output" } else { "input" });
        Entry { name, slot: Slot::usual(is_output, index), stored }
    })
}

/// `LinearOperation_0_1_2` says where an operator stands, and not which one it is.
fn is_positional(name: &str) -> bool {
    name.rsplit_once("Operation_")
        .is_some_and(|(_, id)| id.split('_').all(|n| names::number(n).is_some()))
}

/// A file's node, and when it ran. A file that cannot be read has one entry, with the cause.
pub(super) fn read_node(path: &Path, real_name: &str) -> (Node, (u64, u64)) {
    let parts = FileName::parse(real_name);
    let mut node = Node {
        folder: real_name.to_owned(),
        type_name: parts.as_ref().map_or("", |parts| parts.op_type).to_owned(),
        identity: parts
            .as_ref()
            .map(|parts| parts.op_name.to_owned())
            .filter(|name| !is_positional(name)),
        ..Node::default()
    };
    match ge::read(path) {
        Ok(ge::OperatorFile {
            name,
            time,
            attributes,
            message,
            inputs,
            outputs,
            buffers,
            workspaces,
        }) => {
            node.entries = entries(inputs, false).chain(entries(outputs, true)).collect();
            node.ge =
                Some(Box::new(GeFacts { name, time, attributes, message, buffers, workspaces }));
        }
        Err(error) => {
            let stored = Err(error.within(format_args!("cannot read {}", path.display())));
            node.entries.push(Entry {
                name: "file".to_owned(),
                slot: Slot::usual(false, 0),
                stored,
            });
        }
    }
    let time = parts
        .map_or((node.ge.as_ref().map_or(0, |ge| ge.time), 0), |parts| (parts.time, parts.task));
    (node, time)
}
