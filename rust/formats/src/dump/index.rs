//! `statistic.csv`, which adds to the folders and is all there is of a statistics-only dump.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use ar_core::device::Side;
use ar_core::{Error, Format, Result, bail, ensure, shape_from};

use super::names;
use super::{Entry, Node, Slot};
use crate::stored::{Element, Stored, parse_figures};
use crate::tree::INDEX_HEADER;

const COLUMNS: usize = 15;
const FIRST_FIGURE: usize = 10;
const MAX_DEPTH: usize = 64;

struct Row {
    folders: Vec<String>,
    entry: Entry,
    /// Whether a file was written for it.
    has_file: bool,
}

#[derive(Default)]
pub(super) struct Index {
    rows: Vec<Row>,
    pub step: Option<u64>,
    /// What is wrong with it, or with its first bad row.
    pub damage: Option<Error>,
}

fn parse_row(fields: &csv::StringRecord) -> Result<Row> {
    // A complex figure has a comma of its own, unquoted.
    ensure!(fields.len() >= COLUMNS, "it has {} fields, expected {COLUMNS}", fields.len());
    let [names, ids, direction, index, dtype, format, shape] =
        [2, 4, 5, 6, 7, 8, 9].map(|at| &fields[at]);
    ensure!(names::number(&fields[1]).is_some(), "the execution count is {:?}", &fields[1]);
    let depth = ids.split('_').count();
    ensure!(
        depth <= MAX_DEPTH
            && depth == names.split('/').count()
            && ids.split('_').all(|id| names::number(id).is_some()),
        "the id {ids:?} does not go with the name {names:?}"
    );
    let folders = ids.split('_').zip(names.split('/')).map(|(id, name)| format!("{id}_{name}"));
    let is_after = fields[fields.len() - 1].contains("/after/intensor");
    let name = match direction.to_ascii_lowercase().as_str() {
        "input" if is_after => format!("after/intensor{index}.bin"),
        "input" => format!("before/intensor{index}.bin"),
        "output" => format!("after/outtensor{index}.bin"),
        _ => bail!("given {direction:?}, expected input or output"),
    };
    let place = name.split_once('/').and_then(|(_, file)| names::tensor(file));
    let (is_output, index) = place.ok_or_else(|| Error::new(format!("the index is {index:?}")))?;
    let dims = shape.split_terminator(['x', 'X']).map(|dim| Some(names::number(dim)? as usize));
    let dims = dims
        .collect::<Option<Vec<_>>>()
        .ok_or_else(|| Error::new(format!("the shape is {shape:?}")))?;
    let element = Element::from_dump_name(dtype).unwrap_or(Element::UNDEFINED);
    let mut stored =
        Stored::new(element, format.to_ascii_uppercase().parse::<Format>()?, shape_from(dims)?)?;
    stored.figures = parse_figures(fields.iter().skip(FIRST_FIGURE).take(4));
    let is_text = |figure: &str| figure.eq_ignore_ascii_case("N/A") || figure.starts_with('(');
    ensure!(
        stored.figures.is_some() || is_text(&fields[FIRST_FIGURE]),
        "its figures are not numbers"
    );
    let side = if is_output || is_after { Side::After } else { Side::Before };
    let entry =
        Entry { name, slot: Slot { is_output, index, side, record: 0 }, stored: Ok(stored) };
    Ok(Row {
        folders: folders.collect(),
        entry,
        has_file: !fields[fields.len() - 1].eq_ignore_ascii_case("N/A"),
    })
}

impl Index {
    pub fn read(path: &Path) -> Self {
        let mut index = Self::default();
        let outcome = index.add_rows(path);
        index.damage =
            outcome.err().map(|error| error.within(format_args!("cannot read {}", path.display())));
        index
    }

    fn add_rows(&mut self, path: &Path) -> Result<()> {
        let reader = csv::ReaderBuilder::new().flexible(true).trim(csv::Trim::All).from_path(path);
        let mut reader = reader.map_err(Error::new)?;
        let header = reader.headers().map_err(Error::new)?.iter().collect::<Vec<_>>().join(",");
        let expected = INDEX_HEADER.trim_end();
        ensure!(
            header.trim_end_matches(',').eq_ignore_ascii_case(expected),
            "its first line is not {expected}"
        );
        let mut first_damage = Ok(());
        for fields in reader.records() {
            let added = fields.map_err(Error::new).and_then(|mut fields| {
                // Two writers may each have begun the file, and a spreadsheet pads its rows.
                if fields.iter().all(str::is_empty)
                    || expected.starts_with(&fields[0]) && !fields[0].is_empty()
                {
                    return Ok(());
                }
                while fields.len() > COLUMNS && fields[fields.len() - 1].is_empty() {
                    fields.truncate(fields.len() - 1);
                }
                let line = fields.position().map_or(0, csv::Position::line);
                self.rows
                    .push(parse_row(&fields).map_err(|e| e.within(format_args!("line {line}")))?);
                self.step = names::number(&fields[1]);
                Ok(())
            });
            first_damage = first_damage.and(added);
        }
        first_damage
    }

    /// Whether it may hold anything that `nodes` lack.
    pub fn is_needed_beside(&self, nodes: &[Node]) -> bool {
        !has_entries(nodes) || self.rows.is_empty() || self.rows.iter().any(|row| !row.has_file)
    }

    /// Adds the tensors under `prefix` that have no file, and counts those whose file is missing.
    pub fn add_to(self, nodes: &mut Vec<Node>, prefix: &[String]) -> usize {
        let (is_all_there_is, mut missing) = (!has_entries(nodes), 0);
        let mut rows: Vec<_> =
            self.rows.into_iter().filter(|row| row.folders.starts_with(prefix)).collect();
        rows.sort_by(|a, b| a.folders.cmp(&b.folders));
        merge(nodes, rows, 0, &mut |row| {
            let is_lost = row.has_file && !is_all_there_is;
            missing += usize::from(is_lost);
            !is_lost
        });
        missing
    }
}

fn has_entries(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| !node.entries.is_empty() || has_entries(&node.children))
}

/// `rows` are sorted, and lie below `nodes`, which are at `depth`.
fn merge(nodes: &mut Vec<Node>, rows: Vec<Row>, depth: usize, admit: &mut dyn FnMut(&Row) -> bool) {
    let places: HashMap<_, _> = nodes.iter().map(|node| node.folder.clone()).zip(0..).collect();
    let mut rows = rows.into_iter().peekable();
    while let Some(folder) = rows.peek().map(|row| row.folders[depth].clone()) {
        let group = std::iter::from_fn(|| rows.next_if(|row| row.folders[depth] == folder));
        let (own, deeper): (Vec<_>, Vec<_>) = group.partition(|row| row.folders.len() == depth + 1);
        let mut new = Node::named(&folder);
        let node = places.get(&folder).map_or(&mut new, |&place: &usize| &mut nodes[place]);
        let on_disk: HashSet<_> = node.entries.iter().map(|entry| entry.slot).collect();
        let mut records = HashMap::new();
        for Row { mut entry, .. } in
            own.into_iter().filter(|row| !on_disk.contains(&row.entry.slot) && admit(row))
        {
            entry.slot.record =
                *records.entry(entry.slot).and_modify(|count| *count += 1).or_insert(0);
            if entry.slot.record > 0 {
                entry.name += &format!("#{}", entry.slot.record);
            }
            node.entries.push(entry);
        }
        merge(&mut node.children, deeper, depth + 1, admit);
        if !new.entries.is_empty() || !new.children.is_empty() {
            nodes.push(new);
        }
    }
}
