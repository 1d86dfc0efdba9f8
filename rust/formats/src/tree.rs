//! msprobe's dump tree for ATB: its names, its index and its topology files.

use ar_core::TensorDesc;
use ar_core::device::Side;
use serde::Serialize;

use crate::statistics::Statistics;

pub const DATA_FOLDER: &str = "atb_dump_data/data";
pub const TOPOLOGY_FOLDER: &str = "atb_dump_data/info/layer";
pub const PARAMS_FILE: &str = "op_param.json";
pub const INDEX_FILE: &str = "statistic.csv";
pub const INDEX_HEADER: &str = "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,\
                                Index,Dtype,Format,Shape,Max,Min,Mean,Norm,Tensor Path\n";

/// An operator's or scope's place in the tree. No part needs quoting in a CSV file.
pub struct Place {
    /// `0_Block/2_LinearOperation`
    pub folder: String,
    /// `Block/LinearOperation`
    pub names: String,
    /// `0_2`
    pub id: String,
}

/// One tensor file of a step, and its row in the step's index.
pub struct Entry {
    /// Relative to the step's folder.
    pub path: String,
    /// The columns from Op Name to Shape.
    columns: String,
}

impl Entry {
    pub fn new(
        place: &Place,
        side: Side,
        index: usize,
        port: Option<&str>,
        desc: &TensorDesc,
    ) -> Self {
        let Place { folder, names, id } = place;
        let (stem, direction) = match side {
            Side::Before => ("before/intensor", "input"),
            Side::After => ("after/outtensor", "output"),
        };
        let index = port.map_or_else(|| index.to_string(), |port| format!("{index}_{port}"));
        let kind = names.rsplit('/').next().unwrap_or_default();
        let (dtype, format) = (desc.dtype().dump_name(), desc.format().to_string().to_lowercase());
        let shape = desc.shape().iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        Self {
            path: format!("{folder}/{stem}{index}.bin"),
            columns: format!("{names},{kind},{id},{direction},{index},{dtype},{format},{shape}"),
        }
    }

    /// The path in the row starts at `atb_dump_data`, which is all of it that msprobe reads. That
    /// keeps commas and other text in the dump's own location out of the file.
    pub fn row(
        &self,
        process: &str,
        step: u64,
        statistics: Option<&Statistics>,
        has_file: bool,
    ) -> String {
        let Self { path, columns } = self;
        let figures = statistics.map_or_else(|| "N/A,N/A,N/A,N/A".into(), Statistics::to_string);
        let path = if has_file { &format!("{DATA_FOLDER}/{process}/{step}/{path}") } else { "N/A" };
        format!("{process},{step},{columns},{figures},{path}\n")
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Topology {
    pub op_name: String,
    pub op_type: String,
    /// An empty string if there are no parameters.
    pub param: serde_json::Value,
    pub in_tensors: Vec<String>,
    pub out_tensors: Vec<String>,
    /// This and `nodes` are for scopes alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub internal_tensors: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Vec<Topology>>,
}
