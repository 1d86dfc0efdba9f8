//! Operators. Each one's parameters, checks, shapes and dump names stand together.

mod attention;
mod custom;
mod elementwise;
mod inference;
mod matmul;
mod movement;
mod ordering;
mod reduction;
mod transfer;
mod view;

pub use attention::{PagedAttention, ReshapeAndCache, Rope};
pub use custom::{Attributes, Collect, Custom, Definition, intern};
pub use elementwise::{Binary, BinaryFn, Cast, Unary, UnaryFn, Where};
pub use inference::{Axes, DimSpec, Inference, axis_index};
pub use matmul::MatMul;
pub use movement::{
    Assign, AxisSlice, BroadcastTo, Concat, Duplicate, Gather, IndexCopy, Slice, Transpose,
};
pub use ordering::{Arange, CumSum, Merge, Scatter, ShapeOf, TakeAlong, TopK};
pub use reduction::{ArgReduce, ArgReduceFn, LayerNorm, Reduce, ReduceFn, RmsNorm, Softmax};
pub use transfer::{Direction, Memcpy, TransData, check_capacity};
pub use view::{ExpandDims, Reshape, Squeeze};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smallvec::SmallVec;

use crate::{Error, Result, Signature, TensorDesc, ensure};

pub type Outputs = SmallVec<[Signature; 2]>;

pub trait Operator {
    /// GE's name for the operation.
    fn type_name(&self) -> &'static str;

    /// Checks the inputs and gives the outputs' types, both while building and at setup.
    fn infer(&self, cx: &Inference) -> Result<Outputs>;

    /// How the operator appears in a dump, given inputs that passed [`Operator::infer`].
    fn dump_form(&self, _inputs: &[Signature]) -> DumpForm {
        DumpForm::own(self.type_name())
    }

    /// For each output, the input (a variable) that it overwrites. Empty for most operators.
    fn in_place(&self) -> &'static [usize] {
        &[]
    }

    /// The inputs whose values can be wrong, such as indices, for [`Operator::check_values`].
    fn checked_inputs(&self, _inputs: &[TensorDesc]) -> &'static [usize] {
        &[]
    }

    /// Checks the contents of [`Operator::checked_inputs`], which are aligned for their types.
    fn check_values(&self, _inputs: &[TensorDesc], _contents: &[&[u8]]) -> Result<()> {
        Ok(())
    }

    /// Whether the output is the input's bytes under another shape, so that nothing runs.
    fn is_view(&self) -> bool {
        false
    }

    /// Otherwise its inputs have to be ND.
    fn takes_any_format(&self) -> bool {
        false
    }
}

/// An operator's name, port names and `op_param.json`: ATB's, where ATB has the same maths.
#[derive(Clone, Debug)]
pub struct DumpForm {
    /// Without the `Operation` suffix.
    pub name: &'static str,
    pub inputs: Vec<&'static str>,
    pub outputs: Vec<&'static str>,
    pub params: Option<Value>,
}

impl DumpForm {
    /// An operator that ATB lacks. Like ATB's plugins, it has no port names.
    pub fn own(name: &'static str) -> Self {
        Self::atb(name, &[], &[])
    }

    fn atb(name: &'static str, inputs: &[&'static str], outputs: &[&'static str]) -> Self {
        Self { name, inputs: inputs.to_vec(), outputs: outputs.to_vec(), params: None }
    }

    fn with(self, params: Value) -> Self {
        Self { params: Some(params), ..self }
    }
}

macro_rules! operators {
    ($($name:ident),+ $(,)?) => {
        /// An operator with its parameters. In JSON, `{"op": "Softmax", "axis": -1}`.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "op")]
        pub enum Op {
            $($name($name),)+
            #[serde(skip_deserializing)]
            Custom(Box<Custom>),
        }

        impl std::ops::Deref for Op {
            type Target = dyn Operator;

            fn deref(&self) -> &Self::Target {
                match self { $(Self::$name(op) => op,)+ Self::Custom(op) => &**op }
            }
        }
    };
}

operators! {
    Unary, Binary, Cast, Where,
    MatMul,
    Reduce, ArgReduce, Softmax, RmsNorm, LayerNorm,
    Rope, ReshapeAndCache, PagedAttention,
    Duplicate, Assign, IndexCopy, Transpose, Slice, BroadcastTo, Concat, Gather,
    ShapeOf, Arange, CumSum, TopK, TakeAlong, Scatter,
    Reshape, ExpandDims, Squeeze,
    Collect, TransData, Memcpy,
}

/// The keys that say which operator this is, as opposed to how it is set.
const IDENTITY_KEYS: [&str; 2] = ["op", "function"];

impl Op {
    pub fn from_json(json: &str) -> Result<Self> {
        let fields: Value = serde_json::from_str(json).map_err(Error::new)?;
        serde_json::from_value(fields).map_err(Error::new)
    }

    fn fields(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(fields)) => fields,
            _ => unreachable!("operators serialise as objects"),
        }
    }

    /// The parameters that [`Op::with_params`] can change.
    pub fn params(&self) -> Map<String, Value> {
        match self {
            Self::Custom(custom) => custom.attributes.clone(),
            Self::Collect(_) | Self::TransData(_) | Self::Memcpy(_) => Map::new(),
            _ => {
                let mut fields = self.fields();
                fields.retain(|key, _| !IDENTITY_KEYS.contains(&key.as_str()));
                fields
            }
        }
    }

    /// With a value put at each JSON pointer, such as `/shape`.
    pub fn with_late(&self, values: Vec<(String, Value)>) -> Result<Self> {
        let mut fields = Value::Object(self.fields());
        for (place, value) in values {
            *fields
                .pointer_mut(&place)
                .ok_or_else(|| Error::new(format!("no parameter {place}")))? = value;
        }
        Self::deserialize(&fields)
            .map_err(|cause| Error::new(format_args!("given {fields}: {cause}")))
    }

    pub fn with_params(&self, changes: Map<String, Value>) -> Result<Self> {
        let params = self.params();
        for key in changes.keys() {
            let known: Vec<_> = params.keys().collect();
            ensure!(params.contains_key(key), "no parameter {key:?}; it has {known:?}");
        }
        if let Self::Custom(custom) = self {
            let mut custom = custom.clone();
            custom.attributes.extend(changes);
            return Ok(Self::Custom(custom));
        }
        let mut fields = self.fields();
        fields.extend(changes);
        serde_json::from_value(Value::Object(fields)).map_err(Error::new)
    }
}
