//! `0_Block.graph.json`, beside a step's `statistic.csv`: what our dumps add to msprobe's tree.

use std::collections::BTreeMap;
use std::path::Path;

use ar_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::stored::read_text;

/// It follows the name of the graph's folder.
pub const NOTES_SUFFIX: &str = ".graph.json";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 30;

/// A tensor that no operator makes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Given {
    /// `input`, `weight`, `variable`, or `constant` for what was computed from the weights that it names.
    pub kind: String,
    pub name: String,
}

/// A written node or scope that has no folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Removed {
    /// `fused`, `folded`, `shared` or `unneeded`; for a scope, `empty`.
    pub why: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

/// On one folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// Its name in the model that it was imported from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The file and line of a PyTorch call.
    #[serde(skip)]
    pub line: Option<String>,
    /// By port.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: BTreeMap<usize, Given>,
    /// The types of a fused operator's members. It has the id of the last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fused: Vec<String>,
    /// A scope's children, by the folders that they would have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub removed: BTreeMap<String, Removed>,
    /// A scope's ports that the optimiser has done away with.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub absent_inputs: Vec<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub absent_outputs: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct NotesFile {
    version: u32,
    /// By folder, from the step's down.
    pub nodes: BTreeMap<String, Notes>,
}

impl NotesFile {
    pub fn new(nodes: BTreeMap<String, Notes>) -> Self {
        Self { version: VERSION, nodes }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("strings and numbers serialise")
    }

    pub fn read(path: &Path) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| Error::io("read", path, cause);
        match serde_json::from_str::<Self>(&read_text(path, MAX_BYTES)?).map_err(|x| failed(&x))? {
            file if file.version == VERSION => Ok(file),
            file => {
                Err(failed(&format_args!("given version {}, expected {VERSION}", file.version)))
            }
        }
    }
}
