//! An operator's port names and `op_param.json`. They are ATB's where ATB has the same maths.
//! Any other operator needs nothing here: it is written with its own ports and its own JSON.

use ar_core::op::*;
use ar_core::{Op, Signature};
use serde_json::{Value, json};

#[derive(Default)]
pub(super) struct Form {
    pub inputs: Vec<&'static str>,
    pub outputs: Vec<&'static str>,
    pub params: Option<Value>,
}

fn named(inputs: &[&'static str], outputs: &[&'static str], params: Value) -> Form {
    Form {
        inputs: inputs.to_vec(),
        outputs: outputs.to_vec(),
        params: Some(params).filter(|x| !x.is_null()),
    }
}

/// Like ATB's plugins, it has no port names.
fn unnamed(params: Value) -> Form {
    named(&[], &[], params)
}

fn one_to_one(params: Value) -> Form {
    named(&["x"], &["output"], params)
}

fn unary(function: UnaryFn) -> Form {
    use UnaryFn::*;
    let mut params = match function {
        Relu => json!({ "activationType": 1 }),
        // ATB leaves the mode out, which makes the two forms of GELU look alike.
        GeluTanh => json!({ "activationType": 2, "geluMode": 0 }),
        Gelu => json!({ "activationType": 2, "geluMode": 1 }),
        Silu => json!({ "activationType": 4 }),
        Log => json!({ "activationType": 5 }),
        Sigmoid => json!({ "activationType": 8 }),
        Cos => return one_to_one(json!({ "elewiseType": 3 })),
        Sin => return one_to_one(json!({ "elewiseType": 4 })),
        Negative => return one_to_one(json!({ "elewiseType": 5 })),
        LogicalNot => return one_to_one(json!({ "elewiseType": 7 })),
        Tanh => return one_to_one(json!({ "elewiseType": 20 })),
        _ => return Form::default(),
    };
    (params["dim"], params["scale"]) = (json!(-1), json!(1.0));
    named(&["x"], &["y"], params)
}

fn binary(function: BinaryFn) -> Form {
    let code = match function {
        BinaryFn::Add => 8,
        BinaryFn::Multiply => 9,
        BinaryFn::Divide => 10,
        BinaryFn::LogicalAnd => 11,
        BinaryFn::LogicalOr => 12,
        BinaryFn::Less => 13,
        BinaryFn::Greater => 14,
        BinaryFn::Subtract => 15,
        BinaryFn::Equal => 16,
        _ => return Form::default(),
    };
    named(&["x", "y"], &["output"], json!({ "elewiseType": code }))
}

fn reduce(op: &Reduce, rank: usize) -> Form {
    let mut params = json!({ "axis": op.axes(rank).unwrap_or_default()[..] });
    if op.keepdims {
        params["keepDims"] = true.into();
    }
    params["reduceType"] = match op.function {
        ReduceFn::Max => 1.into(),
        ReduceFn::Min => 2.into(),
        ReduceFn::Sum => 3.into(),
        _ => return unnamed(params),
    };
    one_to_one(params)
}

/// `kind` is ATB's: 1 alone, 2 with a residual whose sum is an output too, and 3 with one that is not.
fn norm(is_centered: bool, kind: usize, eps: f64, rank: usize) -> Form {
    let (own, with_residual) = match is_centered {
        true => (
            json!({ "beginNormAxis": rank - 1, "beginParamsAxis": rank - 1 }),
            json!({ "opMode": 0, "zoomScaleValue": 1.0 }),
        ),
        false => (
            json!({ "layerNormEps": 1e-5, "rstd": false, "precisionMode": 0, "modelType": 0, "dynamicQuantType": 0 }),
            json!({ "hasBias": false }),
        ),
    };
    let mut params = json!({ "layerType": kind });
    let sections = [
        ("normParam", own),
        ("preNormParam", with_residual.clone()),
        ("postNormParam", with_residual),
    ];
    for (at, (name, mut section)) in (1..).zip(sections) {
        (section["quantType"], section["epsilon"]) =
            (json!(0), json!(if at == kind { eps } else { 1e-5 }));
        params[name] = section;
    }
    named(&["x1", "x2", "x3", "x4"], &[if is_centered { "y" } else { "output" }, "sum"], params)
}

fn slice(op: &Slice, x: &Signature) -> Form {
    let resolve = |(slice, length): (&AxisSlice, usize)| slice.resolve(length).unwrap_or_default();
    let (offsets, size): (Vec<_>, Vec<_>) =
        op.slices.iter().zip(x.known_shape().unwrap_or_default()).map(resolve).unzip();
    let steps: Vec<_> = op.slices.iter().map(|slice| slice.step()).collect();
    match steps.iter().all(|&step| step == 1) {
        true => one_to_one(json!({ "offsets": offsets, "size": size })),
        false => unnamed(json!({ "offsets": offsets, "size": size, "steps": steps })),
    }
}

impl Form {
    /// `inputs` have passed the operator's checks, and their lengths are known.
    pub fn of(op: &Op, inputs: &[Signature]) -> Self {
        let rank = inputs.first().map_or(0, Signature::rank);
        let length = |port: usize, axis: usize| inputs[port].dims[axis].known().unwrap_or_default();
        let from_start = |axis| axis_index(axis, rank).unwrap_or_default();
        match op {
            Op::Unary(op) => unary(op.function),
            Op::Binary(op) => binary(op.function),
            Op::Cast(op) => {
                one_to_one(json!({ "elewiseType": 1, "outTensorType": op.dtype.code() }))
            }
            Op::Where(_) => named(&["x1", "x2", "x3"], &["output1"], Value::Null),
            Op::MatMul(op) => {
                let params = json!({
                    "transposeA": false, "transposeB": op.transpose_b, "hasBias": inputs.len() == 3,
                    "outDataType": -1, "enAccum": false, "matmulType": 0, "quantMode": 0,
                });
                named(&["input", "weight", "bias"], &["output"], params)
            }
            Op::Reduce(op) => reduce(op, rank),
            Op::ArgReduce(op) => unnamed(json!({ "axis": op.axis, "keepDims": op.keepdims })),
            // -1 is the only negative axis that ATB accepts.
            Op::Softmax(op) if op.axis == -1 => one_to_one(json!({ "axes": [-1] })),
            Op::Softmax(op) => one_to_one(json!({ "axes": [from_start(op.axis)] })),
            Op::RmsNorm(op) => norm(false, 1, op.eps, rank),
            Op::LayerNorm(op) => norm(true, 1, op.eps, rank),
            Op::AddNorm(op) => norm(op.is_centered, if op.has_sum { 2 } else { 3 }, op.eps, rank),
            Op::Rope(op) => {
                let params = json!({ "rotaryCoeff": if op.interleaved { length(2, 1) } else { 2 }, "cosFormat": 0 });
                named(&["x1", "x2", "x3", "x4", "x5"], &["output1", "output2"], params)
            }
            Op::ReshapeAndCache(_) => {
                let ports = ["key", "value", "keyCache", "valueCache", "slots"];
                named(&ports, &["outKeyCache", "outValueCache"], Value::Null)
            }
            Op::PagedAttention(op) => {
                let mut params = json!({
                    "headNum": length(0, 1), "kvHeadNum": length(1, 2), "qkScale": op.scale_for(length(0, 2)),
                    "maskType": 0, "batchRunStatusEnable": false, "quantType": 0, "hasQuantOffset": false,
                    "compressType": 0, "calcType": 0, "mlaVHeadSize": 0,
                });
                op.window.into_iter().for_each(|size| params["windowSize"] = size.get().into());
                named(&["query", "key", "value", "blockTable", "contextLen"], &["paOut"], params)
            }
            Op::Transpose(op) => {
                one_to_one(json!({ "perm": op.permutation(rank).unwrap_or_default()[..] }))
            }
            Op::Slice(op) => slice(op, &inputs[0]),
            Op::Concat(op) if inputs.len() == 2 => {
                named(&["x", "y"], &["output"], json!({ "concatDim": op.axis }))
            }
            Op::Concat(op) => unnamed(json!({ "concatDim": op.axis })),
            Op::Gather(op) => named(
                &["x", "indices"],
                &["output"],
                json!({ "axis": from_start(op.axis), "batchDims": 0 }),
            ),
            Op::CumSum(op) => unnamed(
                json!({ "axes": [from_start(op.axis)], "exclusive": false, "reverse": false }),
            ),
            // The mark tells it from an operator of ATB's that has the same name.
            Op::Custom(op) => named(
                &op.ports[0],
                &op.ports[1],
                json!({ "custom": true, "attributes": op.attributes }),
            ),
            Op::TransData(op) => unnamed(json!({ "source": op.source, "target": op.target })),
            Op::IndexCopy(_) | Op::TopK(_) | Op::TakeAlong(_) | Op::Scatter(_) => {
                unnamed(op.params().into())
            }
            // Their tensors say it all.
            Op::Duplicate(_) | Op::Assign(_) | Op::BroadcastTo(_) | Op::ShapeOf(_) => {
                Self::default()
            }
            Op::Arange(_) | Op::Memcpy(_) | Op::Collect(_) => Self::default(),
            _ => named(op.ports().names(), &[], json!(op)),
        }
    }
}
