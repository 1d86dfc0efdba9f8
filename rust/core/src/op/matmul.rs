use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::inference::{axes, broadcast, has_dtype, same};
use super::{Inference, Operator, Outputs};
use crate::{DType, Result, bail, ensure};

/// `input @ weight + bias`, with broadcast batch axes and an optional bias.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatMul {
    /// Whether the weight is stored as `[n, k]`.
    pub transpose_b: bool,
}

impl Operator for MatMul {
    fn type_name(&self) -> &'static str {
        "MatMul"
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let ([input, weight], bias) = cx.with_optional()?;
        ensure!(input.dtype != DType::Bool, "input must be a number, not bool");
        has_dtype("weight", weight, input.dtype)?;
        let (Some((input_batch, &[m, k])), Some((weight_batch, &[rows, columns]))) =
            (input.dims.split_last_chunk(), weight.dims.split_last_chunk())
        else {
            bail!("input and weight must have at least 2 axes");
        };
        let (depth, n) = if self.transpose_b { (columns, rows) } else { (rows, columns) };
        same("the inner lengths of input and weight", k, depth)?;
        if let Some(bias) = bias {
            has_dtype("bias", bias, input.dtype)?;
            let [length] = axes("bias", bias, "[n]")?;
            same("the lengths of bias and of an output row", length, n)?;
        }
        let mut dims = broadcast(input_batch, weight_batch)?;
        dims.extend([m, n]);
        Ok(smallvec![input.with_dims(dims)])
    }

    fn prepacked_input(&self) -> Option<usize> {
        Some(1)
    }
}
