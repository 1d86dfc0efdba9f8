//! The aclnn operators that we call. Each has two phases: `aclnnXGetWorkspaceSize` and `aclnnX`.

use std::ffi::c_void;

use crate::functions::function_at;
use crate::*;

/// Calls `$then!` with each operator and the leading parameters of its first phase.
/// Every first phase ends with `workspaceSize: *mut u64, executor: *mut *mut aclOpExecutor`.
#[macro_export]
macro_rules! with_operators {
    ($then:ident) => {
        $then! {
            Abs(input: Tensor, out: Tensor);
            Add(input: Tensor, other: Tensor, alpha: Scalar, out: Tensor);
            Addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: Scalar, alpha: Scalar, out: Tensor, cubeMathType: Int8);
            Amax(input: Tensor, dim: IntArray, keepDim: Bool, out: Tensor);
            Amin(input: Tensor, dim: IntArray, keepDim: Bool, out: Tensor);
            Arange(start: Scalar, end: Scalar, step: Scalar, out: Tensor);
            ArgMax(input: Tensor, dim: Int, keepdim: Bool, out: Tensor);
            // hicann/ops-math: math/arg_min/docs/aclnnArgMin.md
            ArgMin(input: Tensor, dim: Int, keepdim: Bool, out: Tensor);
            Cast(input: Tensor, dtype: DataType, out: Tensor);
            // hicann/ops-math: math/ceil/docs/aclnnCeil&aclnnInplaceCeil.md
            Ceil(input: Tensor, out: Tensor);
            Clamp(input: Tensor, clipValueMin: Scalar, clipValueMax: Scalar, out: Tensor);
            Cos(input: Tensor, out: Tensor);
            Cumsum(input: Tensor, dim: Int, dtype: DataType, out: Tensor);
            Div(input: Tensor, other: Tensor, out: Tensor);
            EqTensor(input: Tensor, other: Tensor, out: Tensor);
            Erf(input: Tensor, out: Tensor);
            Exp(input: Tensor, out: Tensor);
            // hicann/ops-nn: index/reverse_v2/docs/aclnnFlip.md
            Flip(input: Tensor, dims: IntArray, out: Tensor);
            // hicann/ops-math: math/floor/docs/aclnnFloor&aclnnInplaceFloor.md
            Floor(input: Tensor, out: Tensor);
            // hicann/ops-math: math/floor_div/docs/aclnnFloorDivide&aclnnInplaceFloorDivide.md
            FloorDivide(input: Tensor, other: Tensor, out: Tensor);
            Gather(input: Tensor, dim: Int, index: Tensor, out: Tensor);
            GatherV2(input: Tensor, dim: Int, index: Tensor, out: Tensor);
            GeTensor(input: Tensor, other: Tensor, out: Tensor);
            GeluV2(x: Tensor, approximate: Int, y: Tensor);
            GtTensor(input: Tensor, other: Tensor, out: Tensor);
            InplaceCopy(selfRef: Tensor, src: Tensor);
            InplaceFillScalar(selfRef: Tensor, value: Scalar);
            InplaceIndexCopy(selfRef: Tensor, dim: Int, index: Tensor, source: Tensor);
            InplaceMaskedFillScalar(selfRef: Tensor, mask: Tensor, value: Scalar);
            LayerNorm(input: Tensor, normalizedShape: IntArray, weightOptional: Tensor, biasOptional: Tensor, eps: Double, out: Tensor, meanOutOptional: Tensor, rstdOutOptional: Tensor);
            LeTensor(input: Tensor, other: Tensor, out: Tensor);
            Log(input: Tensor, out: Tensor);
            LogicalAnd(input: Tensor, other: Tensor, out: Tensor);
            LogicalNot(input: Tensor, out: Tensor);
            LogicalOr(input: Tensor, other: Tensor, out: Tensor);
            LtTensor(input: Tensor, other: Tensor, out: Tensor);
            Matmul(input: Tensor, mat2: Tensor, out: Tensor, cubeMathType: Int8);
            Maximum(input: Tensor, other: Tensor, out: Tensor);
            Mean(input: Tensor, dim: IntArray, keepDim: Bool, dtype: DataType, out: Tensor);
            Minimum(input: Tensor, other: Tensor, out: Tensor);
            Mul(input: Tensor, other: Tensor, out: Tensor);
            Muls(input: Tensor, other: Scalar, out: Tensor);
            NeTensor(input: Tensor, other: Tensor, out: Tensor);
            Neg(input: Tensor, out: Tensor);
            PowTensorTensor(input: Tensor, exponent: Tensor, out: Tensor);
            // hicann/ops-math: math/reduce_prod/docs/aclnnProdDim.md
            ProdDim(input: Tensor, dim: Int, keepDim: Bool, dtype: DataType, out: Tensor);
            ReduceSum(input: Tensor, dims: IntArray, keepDims: Bool, dtype: DataType, out: Tensor);
            Relu(input: Tensor, out: Tensor);
            // hicann/ops-math: math/floor_mod/docs/aclnnRemainderTensorTensor&aclnnInplaceRemainderTensorTensor.md
            RemainderTensorTensor(input: Tensor, other: Tensor, out: Tensor);
            RmsNorm(x: Tensor, gamma: Tensor, epsilon: Double, yOut: Tensor, rstdOut: Tensor);
            RotaryPositionEmbedding(x: Tensor, cos: Tensor, sin: Tensor, mode: Int, out: Tensor);
            // hicann/ops-math: math/round/docs/aclnnRound&aclnnInplaceRound.md
            Round(input: Tensor, out: Tensor);
            Rsqrt(input: Tensor, out: Tensor);
            SWhere(condition: Tensor, input: Tensor, other: Tensor, out: Tensor);
            Scatter(input: Tensor, dim: Int, index: Tensor, src: Tensor, reduce: Int, out: Tensor);
            Sigmoid(input: Tensor, out: Tensor);
            Silu(input: Tensor, out: Tensor);
            Sin(input: Tensor, out: Tensor);
            Softmax(input: Tensor, dim: Int, out: Tensor);
            Sqrt(input: Tensor, out: Tensor);
            Sub(input: Tensor, other: Tensor, alpha: Scalar, out: Tensor);
            Tanh(input: Tensor, out: Tensor);
            Topk(input: Tensor, k: Int, dim: Int, largest: Bool, sorted: Bool, valuesOut: Tensor, indicesOut: Tensor);
        }
    };
}

/// The C type behind each kind of parameter.
#[macro_export]
macro_rules! param_type {
    (Tensor) => { *mut $crate::aclTensor };
    (Scalar) => { *mut $crate::aclScalar };
    (IntArray) => { *mut $crate::aclIntArray };
    (DataType) => { $crate::aclDataType };
    (Int) => { i64 };
    (Int8) => { i8 };
    (Bool) => { bool };
    (Double) => { f64 };
}

#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Tensor(param_type!(Tensor)),
    Scalar(param_type!(Scalar)),
    IntArray(param_type!(IntArray)),
    DataType(param_type!(DataType)),
    Int(param_type!(Int)),
    Int8(param_type!(Int8)),
    Bool(param_type!(Bool)),
    Double(param_type!(Double)),
}

pub type SecondPhase =
    unsafe extern "C" fn(*mut c_void, u64, *mut aclOpExecutor, aclrtStream) -> aclnnStatus;

/// An operator's two entry points in a loaded library.
#[derive(Clone, Copy)]
pub struct Phases {
    operator: Operator,
    first: usize,
    pub second: SecondPhase,
}

impl Phases {
    /// # Safety
    ///
    /// `find` gives the address of AscendCL's function of that name, which stays loaded.
    pub(crate) unsafe fn resolve(
        operator: Operator,
        find: impl Fn(&str) -> Option<*mut c_void>,
    ) -> Option<Self> {
        let first = find(operator.signature().name)? as usize;
        // SAFETY: every second phase has this signature.
        Some(Self { operator, first, second: unsafe { function_at(find(operator.name())?) } })
    }
}

macro_rules! declare {
    ($($name:ident($($param:ident: $kind:ident),+);)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operator {
            $($name,)+
        }

        impl Operator {
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The second phase's symbol, such as `aclnnAdd`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$name => concat!("aclnn", stringify!($name)),)+ }
            }

            /// The first phase, without its last two parameters.
            pub fn signature(self) -> Signature {
                match self {
                    $(Self::$name => Signature {
                        name: concat!("aclnn", stringify!($name), "GetWorkspaceSize"),
                        params: &[$((stringify!($param), stringify!($kind))),+],
                        returns: "aclnnStatus",
                    },)+
                }
            }
        }

        impl Phases {
            /// Calls the first phase. Panics if `arguments` are not of the declared kinds.
            ///
            /// # Safety
            ///
            /// The descriptors among `arguments` are live, and a context is current.
            pub unsafe fn plan(
                &self,
                arguments: &[Argument],
                size: &mut u64,
                executor: &mut *mut aclOpExecutor,
            ) -> aclnnStatus {
                match (self.operator, arguments) {
                    $((Operator::$name, &[$(Argument::$kind($param)),+]) => {
                        type First = unsafe extern "C" fn(
                            $(param_type!($kind),)+ *mut u64, *mut *mut aclOpExecutor,
                        ) -> aclnnStatus;
                        // SAFETY: `first` is this operator's, and the caller vouches for the rest.
                        unsafe { function_at::<First>(self.first as _)($($param,)+ size, executor) }
                    })+
                    (operator, _) => panic!("{operator:?} does not take {arguments:?}"),
                }
            }
        }
    };
}

with_operators!(declare);
