//! Collects a node's calls and temporaries, with the small steps that decompositions share.

use std::sync::Arc;

use ar_acl_sys::{Operator, aclrtMemcpyKind};
use ar_core::device::{Lowering, Operand, TaskSpec};
use ar_core::{DType, Error, Op, Result, TensorDesc};
use smallvec::{SmallVec, smallvec};

use super::view::Tensor;
use crate::call::{Call, Param, Scalar};
use crate::context::Current;
use crate::executable::{Check, NpuKernel};
use crate::status::AclResult;

/// One parameter of a call.
pub(super) enum Arg {
    In(Tensor),
    /// Written, and perhaps read too.
    Out(Tensor),
    Plain(Param),
}

pub(super) fn int(value: i64) -> Arg {
    Arg::Plain(Param::Int(value))
}

pub(super) fn flag(value: bool) -> Arg {
    Arg::Plain(Param::Bool(value))
}

/// A scalar for tensors of `dtype`. aclnn refuses a float beside integers.
pub(super) fn scalar(dtype: DType, value: i64) -> Arg {
    if dtype.is_float() {
        float(value as f64)
    } else {
        Arg::Plain(Param::Scalar(Scalar::Int(value)))
    }
}

pub(super) fn float(value: f64) -> Arg {
    Arg::Plain(Param::Scalar(Scalar::Float(value)))
}

/// Whether the operator's page lists `dtype` for its data.
pub(super) fn accepts(operator: Operator, dtype: DType) -> bool {
    use DType::*;
    use Operator::*;
    let is_narrow_float = matches!(dtype, F16 | BF16 | F32);
    match operator {
        Cast => true,
        Matmul | Addmm | Tanh | GeluV2 | Silu | LayerNorm | RmsNorm | RotaryPositionEmbedding => {
            is_narrow_float
        }
        Relu => is_narrow_float || matches!(dtype, I8 | I32 | I64),
        InplaceMaskedFillScalar => is_narrow_float || matches!(dtype, I8 | I32 | I64 | Bool),
        Neg => dtype.is_float() || matches!(dtype, I8 | I32 | I64),
        RemainderTensorTensor | Arange => dtype.is_float() || matches!(dtype, I32 | I64),
        Erf => matches!(dtype, F16 | F32 | F64),
        ArgMax | ArgMin | Clamp | Cumsum | Topk => !matches!(dtype, U16 | U32 | U64 | Bool),
        _ => !matches!(dtype, U16 | U32 | U64),
    }
}

/// Runs the first phase with addresses that stand for the real ones. They differ, because a copy
/// from an address to itself would be planned as nothing.
pub(super) fn workspace_size(cx: &Current, call: &Call) -> AclResult<usize> {
    call.prepare(cx, |slot| (slot + 1) << 40).map(|prepared| prepared.workspace_size)
}

pub(super) struct Builder<'a> {
    cx: &'a Current<'a>,
    lowering: Lowering,
}

impl<'a> Builder<'a> {
    pub fn new(cx: &'a Current<'a>) -> Self {
        Self { cx, lowering: Lowering::default() }
    }

    pub fn finish(mut self, op: &Op, inputs: &[TensorDesc], outputs: &[TensorDesc]) -> Lowering {
        if self.lowering.tasks.is_empty() {
            let read = (0..inputs.len()).filter(|port| !op.in_place().contains(port));
            let written = (0..outputs.len()).map(Operand::Output).collect();
            self.push("", read.map(Operand::Input).collect(), written, 0, NpuKernel::Nothing);
        }
        // A node of one task is described alike on every device.
        if let [only] = &mut self.lowering.tasks[..] {
            only.type_name = op.type_name();
        }
        self.lowering
    }

    fn push(
        &mut self,
        type_name: &'static str,
        inputs: SmallVec<[Operand; 3]>,
        outputs: SmallVec<[Operand; 1]>,
        scratch: usize,
        kernel: NpuKernel,
    ) {
        self.lowering.tasks.push(TaskSpec {
            type_name,
            inputs,
            outputs,
            scratch,
            custom: None,
            kernel: Arc::new(kernel),
        });
    }

    pub fn has(&self, operator: Operator) -> bool {
        self.cx.context.library.phases(operator).is_some()
    }

    pub fn check_values(&mut self, op: &Op, inputs: &[TensorDesc]) {
        let ports = op.checked_inputs(inputs);
        if !ports.is_empty() {
            let check = Check { op: op.clone(), inputs: inputs.to_vec() };
            let read = ports.iter().copied().map(Operand::Input).collect();
            self.push("MemcpyAsync", read, SmallVec::new(), 0, NpuKernel::Check(check));
        }
    }

    pub fn memcpy(&mut self, target: Operand, source: Operand, kind: aclrtMemcpyKind) {
        self.push("MemcpyAsync", smallvec![source], smallvec![target], 0, NpuKernel::Memcpy(kind));
    }

    pub fn temporary(&mut self, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        let operand = Operand::Temporary(self.lowering.temporaries.len());
        self.lowering.temporaries.push(TensorDesc::new(dtype, dims)?);
        Ok(Tensor::whole(operand, dtype, dims))
    }

    pub fn call<const N: usize>(&mut self, operator: Operator, args: [Arg; N]) -> Result<()> {
        let name = operator.name();
        let phases = self.cx.context.library.phases(operator);
        let phases =
            phases.ok_or_else(|| Error::unsupported(format_args!("this CANN has no {name}")))?;
        let tensors = || {
            args.iter()
                .filter_map(|arg| if let Arg::In(t) | Arg::Out(t) = arg { Some(t) } else { None })
        };
        if let Some(refused) =
            tensors().find(|t| t.dtype != DType::Bool && !accepts(operator, t.dtype))
        {
            return Err(Error::unsupported(format_args!("{name} does not take {}", refused.dtype)));
        }
        let input_count = args.iter().filter(|arg| matches!(arg, Arg::In(_))).count();
        let (mut inputs, mut outputs) = (SmallVec::new(), SmallVec::new());
        let param = |arg| match arg {
            Arg::In(tensor) => {
                inputs.push(tensor.operand);
                Param::Tensor(Box::new(tensor.in_slot(inputs.len() - 1)))
            }
            Arg::Out(tensor) => {
                outputs.push(tensor.operand);
                Param::Tensor(Box::new(tensor.in_slot(input_count + outputs.len() - 1)))
            }
            Arg::Plain(param) => param,
        };
        let call = Call { operator, phases, params: args.into_iter().map(param).collect() };
        let scratch = workspace_size(self.cx, &call)?;
        self.push(&name["aclnn".len()..], inputs, outputs, scratch, NpuKernel::Call(call));
        Ok(())
    }

    /// A new tensor that `fill` writes.
    pub fn make(
        &mut self,
        dtype: DType,
        dims: &[usize],
        fill: impl FnOnce(&mut Self, Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let made = self.temporary(dtype, dims)?;
        fill(self, made).map(|()| made)
    }

    /// `operator(x, y)` as a new tensor of `dtype` and `dims`.
    pub fn pair(
        &mut self,
        operator: Operator,
        x: Tensor,
        y: Tensor,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Tensor> {
        self.make(dtype, dims, |b, out| b.pair_into(operator, x, y, out))
    }

    pub fn pair_into(
        &mut self,
        operator: Operator,
        x: Tensor,
        y: Tensor,
        out: Tensor,
    ) -> Result<()> {
        match operator {
            Operator::Add | Operator::Sub => {
                self.call(operator, [Arg::In(x), Arg::In(y), scalar(x.dtype, 1), Arg::Out(out)])
            }
            _ => self.call(operator, [Arg::In(x), Arg::In(y), Arg::Out(out)]),
        }
    }

    /// `source` broadcasts, and either may be strided.
    pub fn copy(&mut self, target: Tensor, source: Tensor) -> Result<()> {
        if target.is_empty() {
            return Ok(());
        }
        self.call(Operator::InplaceCopy, [Arg::Out(target.signed()), Arg::In(source.signed())])
    }

    pub fn contiguous(&mut self, x: Tensor) -> Result<Tensor> {
        if x.is_contiguous() { Ok(x) } else { self.make(x.dtype, &x.dims, |b, out| b.copy(out, x)) }
    }

    pub fn cast_into(&mut self, out: Tensor, x: Tensor) -> Result<()> {
        self.call(Operator::Cast, [Arg::In(x), Arg::Plain(Param::DType(out.dtype)), Arg::Out(out)])
    }

    pub fn cast(&mut self, x: Tensor, dtype: DType) -> Result<Tensor> {
        if x.dtype == dtype {
            Ok(x)
        } else {
            self.make(dtype, &x.dims, |b, out| b.cast_into(out, x))
        }
    }

    /// Lets `fill` write the result in `dtype`, and converts it into `out`.
    pub fn through(
        &mut self,
        dtype: DType,
        out: Tensor,
        fill: impl FnOnce(&mut Self, Tensor) -> Result<()>,
    ) -> Result<()> {
        if dtype == out.dtype {
            return fill(self, out);
        }
        let wide = self.make(dtype, &out.dims, fill)?;
        self.cast_into(out, wide)
    }

    pub fn fill(&mut self, out: Tensor, value: i64) -> Result<()> {
        // aclnn converts no number to bool.
        let out = if out.dtype == DType::Bool { out.bits_as(DType::U8) } else { out.signed() };
        self.call(Operator::InplaceFillScalar, [Arg::Out(out), scalar(out.dtype, value)])
    }

    /// One element, for broadcasting.
    pub fn constant(&mut self, dtype: DType, value: i64) -> Result<Tensor> {
        self.make(dtype, &[1], |b, out| b.fill(out, value))
    }

    /// `0, 1, ..., count - 1`, as int32. `count` is above 0.
    pub fn counting(&mut self, count: usize) -> Result<Tensor> {
        let [start, end, step] = [0, count as i64, 1].map(|value| scalar(DType::I32, value));
        self.make(DType::I32, &[count], |b, out| {
            b.call(Operator::Arange, [start, end, step, Arg::Out(out)])
        })
    }

    pub fn clamp_into(&mut self, out: Tensor, x: Tensor, low: i64, high: i64) -> Result<()> {
        // A bound past the type's range would wrap.
        let fit = |bound: i64| {
            if x.dtype == DType::I32 {
                bound.clamp(i32::MIN.into(), i32::MAX.into())
            } else {
                bound
            }
        };
        self.call(
            Operator::Clamp,
            [Arg::In(x), scalar(x.dtype, fit(low)), scalar(x.dtype, fit(high)), Arg::Out(out)],
        )
    }

    pub fn clamp(&mut self, x: Tensor, low: i64, high: i64) -> Result<Tensor> {
        self.make(x.dtype, &x.dims, |b, out| b.clamp_into(out, x, low, high))
    }

    pub fn select_into(
        &mut self,
        out: Tensor,
        condition: Tensor,
        x: Tensor,
        y: Tensor,
    ) -> Result<()> {
        self.call(
            Operator::SWhere,
            [Arg::In(condition), Arg::In(x.signed()), Arg::In(y.signed()), Arg::Out(out.signed())],
        )
    }

    pub fn select(
        &mut self,
        dims: &[usize],
        condition: Tensor,
        x: Tensor,
        y: Tensor,
    ) -> Result<Tensor> {
        self.make(x.dtype, dims, |b, out| b.select_into(out, condition, x, y))
    }

    /// `indices` has one axis, and every one is on `axis`.
    pub fn take_into(
        &mut self,
        out: Tensor,
        x: Tensor,
        axis: usize,
        indices: Tensor,
    ) -> Result<()> {
        self.call(
            Operator::GatherV2,
            [Arg::In(x.signed()), int(axis as i64), Arg::In(indices), Arg::Out(out.signed())],
        )
    }

    pub fn take(&mut self, x: Tensor, axis: usize, indices: Tensor) -> Result<Tensor> {
        let mut dims = x.dims;
        dims[axis] = indices.len();
        self.make(x.dtype, &dims, |b, out| b.take_into(out, x, axis, indices))
    }
}

/// `dtype` if the operator takes it. Otherwise a type that holds it exactly, where there is one.
pub(super) fn working_type(operator: Operator, dtype: DType) -> DType {
    match dtype {
        _ if accepts(operator, dtype) => dtype,
        DType::F16 | DType::BF16 => DType::F32,
        DType::Bool | DType::I8 | DType::U8 | DType::I16 | DType::U16 => DType::I32,
        DType::U32 => DType::I64,
        _ => dtype,
    }
}

/// The type that a decomposition of several steps computes in, so that it rounds only once.
pub(super) fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}
