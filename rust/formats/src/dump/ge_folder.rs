//! GE's operator files as nodes.

use std::collections::HashMap;
use std::path::Path;

use ar_core::{Error, Result, ensure};

use super::names::{self, name_of};
use super::{Entry, GeFacts, Node, Slot, table};
use crate::ge::{self, FileName, Port};
use crate::stored::{Opened, read_text};

pub(super) const MAPPING_FILE: &str = "mapping.csv";
const MAX_MAPPING_BYTES: usize = 256 << 20;

/// The real names of the files that are stored under a hash, because those were too long.
pub(super) fn real_names(mapping: &Path) -> Result<HashMap<String, String>> {
    let text = read_text(mapping, MAX_MAPPING_BYTES)?;
    let first_separator = text.bytes().find(|byte| table::SEPARATORS.contains(byte));
    let pair = |fields: Result<csv::StringRecord>| {
        let fields = fields?;
        // The writer quotes nothing, and a name may have commas.
        let (hash, name) = (&fields[0], fields.iter().skip(1).collect::<Vec<_>>().join(","));
        let is_hash = hash.bytes().all(|byte| byte.is_ascii_digit());
        ensure!(is_hash, "a line starts with {hash:?}, expected digits and then a comma");
        Ok((hash.to_owned(), name.trim_end_matches(',').trim_matches('"').to_owned()))
    };
    let pairs = table::rows(&text, first_separator.unwrap_or(b',')).map(pair);
    pairs.collect::<Result<_>>().map_err(|cause| Error::io("read", mapping, cause))
}

/// Whether it starts with a length, whose high bytes are zero, and then the header's version field.
pub(super) fn looks_like_ge(file: &Path) -> bool {
    Opened::new(file).and_then(|file| file.read(4, 5)).is_ok_and(|start| start == [0, 0, 0, 0, 10])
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
        Entry::new(name, Slot::usual(is_output, index), stored)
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
            node.entries.push(Entry::new("file".to_owned(), Slot::usual(false, 0), stored));
        }
    }
    let time = parts
        .map_or((node.ge.as_ref().map_or(0, |ge| ge.time), 0), |parts| (parts.time, parts.task));
    (node, time)
}
