//! `statistic.csv`, which adds to the folders and is all there is of a statistics-only dump.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use ar_core::device::Side;
use ar_core::{Error, Format, Result, bail, ensure, shape_from};
use csv::StringRecord;

use super::{Entry, Node, Slot, names, table};
use crate::stored::{Element, Stored, read_text};

/// The columns that are read. They may stand in any order, among others.
const TITLES: [&str; 13] = [
    "Execution Count",
    "Op Name",
    "Op Id",
    "Input/Output",
    "Index",
    "Dtype",
    "Format",
    "Shape",
    "Max",
    "Min",
    "Mean",
    "Norm",
    "Tensor Path",
];
const MAX_BYTES: usize = 1 << 30;
const MAX_DEPTH: usize = 64;
/// How many rows of notes may stand above the titles.
const MAX_NOTES: usize = 20;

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

/// Where each of [`TITLES`] stands.
struct Columns {
    places: [usize; TITLES.len()],
    count: usize,
    separator: u8,
}

impl Columns {
    fn of(header: &StringRecord, separator: u8) -> Option<Self> {
        let place = |title| header.iter().position(|field| field.eq_ignore_ascii_case(title));
        let places = TITLES.into_iter().map(place).collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(Self { places, count: header.len(), separator })
    }

    /// The writer quotes nothing, so a complex figure or a path may spill into further fields.
    fn cells(&self, fields: &StringRecord) -> Result<[String; TITLES.len()]> {
        let mut cells: Vec<String> = Vec::with_capacity(self.count);
        for field in fields {
            let is_full = cells.len() == self.count && self.places[12] + 1 == self.count;
            match cells.last_mut() {
                Some(last) if is_full || (last.starts_with('(') && !last.contains(')')) => {
                    *last += field;
                }
                _ => cells.push(field.to_owned()),
            }
        }
        let (given, needed) = (cells.len(), self.places.iter().max().map_or(0, |last| last + 1));
        ensure!(given >= needed, "it has {given} fields, expected {needed}");
        Ok(self.places.map(|place| std::mem::take(&mut cells[place])))
    }

    /// The row, and its step.
    fn parse(&self, fields: &StringRecord) -> Result<(Row, u64)> {
        let [step, names, ids, direction, index, dtype, format, shape, figures @ .., path] =
            &self.cells(fields)?;
        let Some(step) = names::number(step) else { bail!("the execution count is {step:?}") };
        let depth = ids.split('_').count();
        ensure!(
            depth <= MAX_DEPTH
                && depth == names.split('/').count()
                && ids.split('_').all(|id| names::number(id).is_some()),
            "the id {ids:?} does not go with the name {names:?}"
        );
        let folders = ids.split('_').zip(names.split('/')).map(|(id, name)| format!("{id}_{name}"));
        let has_file = !path.eq_ignore_ascii_case("N/A");
        ensure!(!has_file || names::is_binfile(path), "the path {path:?} is not a .bin file's");
        let is_after = path.to_ascii_lowercase().contains("/after/intensor");
        let name = match direction.to_ascii_lowercase().as_str() {
            "input" if is_after => format!("after/intensor{index}.bin"),
            "input" => format!("before/intensor{index}.bin"),
            "output" => format!("after/outtensor{index}.bin"),
            _ => bail!("given {direction:?}, expected input or output"),
        };
        let place = name.split_once('/').and_then(|(_, file)| names::tensor(file));
        let Some((is_output, index)) = place else { bail!("the index is {index:?}") };
        let dims = shape.split_terminator(['x', 'X']).map(|dim| Some(names::number(dim)? as usize));
        let Some(dims) = dims.collect::<Option<Vec<_>>>() else { bail!("the shape is {shape:?}") };
        let element = Element::from_dump_name(dtype).unwrap_or(Element::UNDEFINED);
        let format: Format = format.to_ascii_uppercase().parse()?;
        let mut stored = Stored::new(element, format, shape_from(dims)?)?;
        if !figures[0].eq_ignore_ascii_case("N/A") && !figures[0].starts_with('(') {
            let [max, min, mean, norm] =
                figures.each_ref().map(|x| table::number(x, self.separator));
            stored.figures = Some([max?, min?, mean?, norm?]);
        }
        let side = if is_output || is_after { Side::After } else { Side::Before };
        let slot = Slot { is_output, index, side, record: 0 };
        let entry = Entry::new(name, slot, Ok(stored));
        Ok((Row { folders: folders.collect(), entry, has_file }, step))
    }
}

impl Index {
    pub fn read(path: &Path) -> Self {
        let mut index = Self::default();
        let add = |text: String| index.add_rows(&text).map_err(|x| Error::io("read", path, x));
        index.damage = read_text(path, MAX_BYTES).and_then(add).err();
        index
    }

    fn add_rows(&mut self, text: &str) -> Result<()> {
        let found = table::SEPARATORS.into_iter().find_map(|separator| {
            let mut rows = table::rows(text, separator);
            let mut first = rows.by_ref().take(MAX_NOTES + 1).flatten();
            Some((first.find_map(|row| Columns::of(&row, separator))?, rows))
        });
        let Some((columns, rows)) = found else {
            bail!("none of its first lines has the titles {}", TITLES.join(", "));
        };
        let mut first_damage = Ok(());
        for fields in rows {
            let added = fields.and_then(|fields| {
                // Two writers may each have begun the file.
                if fields.get(columns.places[0]).is_some_and(|x| x.eq_ignore_ascii_case(TITLES[0]))
                {
                    return Ok(());
                }
                let line = fields.position().map_or(0, csv::Position::line);
                let (row, step) =
                    columns.parse(&fields).map_err(|e| e.within(format_args!("line {line}")))?;
                self.rows.push(row);
                self.step = Some(step);
                Ok(())
            });
            first_damage = first_damage.and(added);
        }
        first_damage
    }

    /// Adds the tensors under `prefix` that have no file, and counts those whose file is lost.
    ///
    /// Beside other files, a lost one is an error in its place. With none, its figures stand in.
    pub fn add_to(self, nodes: &mut Vec<Node>, prefix: &[String], path: &Path) -> usize {
        let (is_all_there_is, mut lost) = (!has_entries(nodes), 0);
        let mut rows: Vec<_> =
            self.rows.into_iter().filter(|row| row.folders.starts_with(prefix)).collect();
        rows.sort_by(|a, b| a.folders.cmp(&b.folders));
        merge(nodes, rows, 0, &mut |Row { folders, mut entry, has_file }| {
            lost += usize::from(has_file && is_all_there_is);
            if has_file && !is_all_there_is {
                let file = format!("{}/{}", folders.join("/"), entry.name);
                let message = format!("{} lists {file}, which is not there", path.display());
                (entry.stored, entry.is_lost) = (Err(Error::new(message)), true);
            }
            entry
        });
        lost
    }
}

pub(super) fn has_entries(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| !node.entries.is_empty() || has_entries(&node.children))
}

/// `rows` are sorted, and lie below `nodes`, which are at `depth`.
fn merge(nodes: &mut Vec<Node>, rows: Vec<Row>, depth: usize, admit: &mut dyn FnMut(Row) -> Entry) {
    let places: HashMap<_, _> = nodes.iter().map(|node| node.folder.clone()).zip(0..).collect();
    let mut rows = rows.into_iter().peekable();
    while let Some(folder) = rows.peek().map(|row| row.folders[depth].clone()) {
        let group = std::iter::from_fn(|| rows.next_if(|row| row.folders[depth] == folder));
        let (own, deeper): (Vec<_>, Vec<_>) = group.partition(|row| row.folders.len() == depth + 1);
        let mut new = Node::named(&folder);
        let node = places.get(&folder).map_or(&mut new, |&place: &usize| &mut nodes[place]);
        let on_disk: HashSet<_> = node.entries.iter().map(|entry| entry.slot).collect();
        let mut records = HashMap::new();
        let absent = own.into_iter().filter(|row| !on_disk.contains(&row.entry.slot));
        for mut entry in absent.map(&mut *admit) {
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
