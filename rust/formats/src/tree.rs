//! msprobe's dump tree for ATB: its names, its index and its topology files.

use ar_core::TensorDesc;
use ar_core::device::Side;
use serde::Serialize;

use crate::statistics::Statistics;

pub const DATA_FOLDER: &str = "atb_dump_data/data";
pub const TOPOLOGY_FOLDER: &str = "atb_dump_data/info/layer";
pub const PARAMS_FILE: &str = "op_param.json";
pub const TILING_FILE: &str = "kernel_tilingdata.bin";
/// The error of an operator that failed when it ran.
pub const FAULT_FILE: &str = "fault.txt";
pub const LIST_FOLDER: &str = "operation_io_tensors";
pub const LIST_HEADER: &str = "CaseNum|CaseName|OpName|OpParam|InNum|InDType|InFormat|InShape|OutNum|\
                               OutDType|OutFormat|OutShape|DataGenType|DataGenRange|InTensorFile|\
                               OutTensorFile|TestType|TestLevel|FromModel|SocVersion|ExpectedError\n";
pub const INDEX_FILE: &str = "statistic.csv";
pub const INDEX_HEADER: &str = "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,\
                                Index,Dtype,Format,Shape,Max,Min,Mean,Norm,Tensor Path\n";

/// An operator's or scope's place in the tree. No part needs quoting in a CSV file.
#[derive(Default)]
pub struct Place {
    /// `0_Block/2_LinearOperation`
    pub folder: String,
    /// `Block/LinearOperation`
    pub names: String,
    /// `0_2`
    pub id: String,
}

impl Place {
    pub fn below(&self, number: u64, kind: &str) -> Self {
        let join = |above: &str, separator, own: &str| match above {
            "" => own.to_owned(),
            _ => format!("{above}{separator}{own}"),
        };
        Self {
            folder: join(&self.folder, '/', &format!("{number}_{kind}")),
            names: join(&self.names, '/', kind),
            id: join(&self.id, '_', &number.to_string()),
        }
    }

    fn kind(&self) -> &str {
        self.names.rsplit('/').next().unwrap_or_default()
    }
}

fn joined(lengths: &[usize], separator: &str) -> String {
    lengths.iter().map(usize::to_string).collect::<Vec<_>>().join(separator)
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
        Slot { is_output, index, side, .. }: Slot,
        port: Option<&str>,
        desc: &TensorDesc,
    ) -> Self {
        let Place { folder, names, id } = place;
        let side = if side == Side::Before { "before" } else { "after" };
        let direction = if is_output { "out" } else { "in" };
        let index = port.map_or_else(|| index.to_string(), |port| format!("{index}_{port}"));
        let kind = place.kind();
        let (dtype, format) = (desc.dtype().dump_name(), desc.format().to_string().to_lowercase());
        let shape = joined(desc.shape(), "x");
        Self {
            path: format!("{folder}/{side}/{direction}tensor{index}.bin"),
            columns: format!("{names},{kind},{id},{direction}put,{index},{dtype},{format},{shape}"),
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

/// An operator's row in msit's list of operators and their tensors.
pub struct Case {
    name: String,
    /// The columns from OpName to DataGenRange.
    columns: String,
    /// The inputs' and the outputs', relative to the step's folder.
    pub files: [Vec<String>; 2],
}

impl Case {
    pub fn new(place: &Place, params: &str, ports: [&[TensorDesc]; 2]) -> Self {
        let [inputs, outputs] = ports.map(|descs| {
            let column = |field: fn(&TensorDesc) -> String| {
                descs.iter().map(field).collect::<Vec<_>>().join(";")
            };
            let dtypes = column(|desc| desc.dtype().dump_name().to_owned());
            let formats = column(|desc| desc.format().to_string().to_lowercase());
            format!(
                "{}|{dtypes}|{formats}|{}",
                descs.len(),
                column(|desc| joined(desc.shape(), ","))
            )
        });
        // The format has no quoting, but JSON has escapes.
        let (kind, params) = (place.kind(), params.replace('|', "\\u007c"));
        let sources = vec!["customize"; ports[0].len()].join(";");
        let columns = format!("{kind}|{params}|{inputs}|{outputs}|{sources}| ");
        Self { name: format!("{kind}_{}", place.id), columns, files: Default::default() }
    }

    pub fn row(&self, number: usize, process: &str, step: u64) -> String {
        let Self { name, columns, files } = self;
        let [inputs, outputs] = files.each_ref().map(|files| {
            let path = |file| format!("{DATA_FOLDER}/{process}/{step}/{file}");
            files.iter().map(path).collect::<Vec<_>>().join(";")
        });
        format!("{number}|{name}|{columns}|{inputs}|{outputs}| | | | |NO_ERROR\n")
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

/// Which of a node's tensors a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot {
    pub is_output: bool,
    pub index: usize,
    /// msit may save both inputs and outputs on both sides.
    pub side: Side,
    /// Its place among the records of a file that was appended to.
    pub record: usize,
}

impl Slot {
    /// An input before its operator, or an output after it.
    pub fn usual(is_output: bool, index: usize) -> Self {
        Self {
            is_output,
            index,
            side: if is_output { Side::After } else { Side::Before },
            record: 0,
        }
    }

    /// An output's memory before the operator has written it.
    pub fn is_unwritten(self) -> bool {
        self.is_output && self.side == Side::Before
    }
}
