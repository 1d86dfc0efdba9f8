use ar_core::op::MatMul;
use ar_core::{DType, TensorDesc};
use ar_kernels::matmul::{Product, widen};
use ar_kernels::parallel::for_each_row;
use ar_kernels::{Rows, Walk};
use half::{bf16, f16};

use crate::kernel::{Args, CpuKernel};

/// Pairs of matrices under broadcast batch axes.
struct Batch {
    product: Product,
    walk: Walk<2>,
    has_bias: bool,
    cost: usize,
}

struct Operands<'a, T> {
    a: &'a [T],
    b: &'a [T],
    bias: Option<&'a [T]>,
    out: &'a mut [T],
}

impl Batch {
    fn operands<'a, T: Rows>(&self, args: &mut Args<'a>) -> Operands<'a, T> {
        let (a, b) = (args.input(), args.input());
        Operands { a, b, bias: self.has_bias.then(|| args.input()), out: args.output() }
    }

    fn pair<'a, A, B>(&self, index: usize, a: &'a [A], b: &'a [B]) -> (&'a [A], &'a [B]) {
        let (Product { m, k, n, .. }, [left, right]) = (self.product, self.walk.locate(index));
        (&a[left * m * k..][..m * k], &b[right * k * n..][..k * n])
    }

    fn for_each<A: Sync, T: Rows>(
        &self,
        a: &[A],
        Operands { b, bias, out, .. }: Operands<T>,
        multiply: impl Fn(&Product, &[A], &[T], Option<&[T]>, &mut [T]) + Sync,
    ) {
        let product = &self.product;
        for_each_row(out, product.m * product.n, product.cost(), |index, out| {
            let (a, b) = self.pair(index, a, b);
            multiply(product, a, b, bias, out);
        });
    }

    /// For types that are computed as they are stored, with no scratch.
    fn direct<T: Rows>(
        self,
        multiply: impl Fn(&Product, &[T], &[T], Option<&[T]>, &mut [T]) + Copy + Send + Sync + 'static,
    ) -> (CpuKernel, usize) {
        let kernel = CpuKernel::new(self.cost, move |args| {
            let operands = self.operands::<T>(args);
            self.for_each(operands.a, operands, multiply);
        });
        (kernel, 0)
    }

    /// For half types, which widen `a` into scratch first.
    fn widened<T: Rows<Wide = f32>>(self, a_elements: usize) -> (CpuKernel, usize) {
        let product = self.product;
        let panels = if product.repays_packing() { product.half_scratch() } else { 0 };
        // Never empty, so that the scratch argument is always there.
        let scratch = (a_elements + panels).max(1).saturating_mul(size_of::<f32>());
        let kernel = CpuKernel::new(self.cost, move |args| {
            let operands = self.operands::<T>(args);
            let (a, panels) = args.output::<f32>().split_at_mut(a_elements);
            widen(operands.a, a);
            if !product.repays_packing() {
                return self.for_each(a, operands, Product::streamed);
            }
            for (index, out) in operands.out.chunks_exact_mut(product.m * product.n).enumerate() {
                let (a, b) = self.pair(index, a, operands.b);
                product.packed_half(a, b, operands.bias, out, panels);
            }
        });
        (kernel, scratch)
    }
}

/// The kernel, and the bytes of scratch that it needs.
pub(super) fn matmul(
    params: &MatMul,
    inputs: &[TensorDesc],
    out: &TensorDesc,
) -> (CpuKernel, usize) {
    let [(a_batch, &[_, k]), (b_batch, _), (batch, &[m, n])] = [&inputs[0], &inputs[1], out]
        .map(|desc| desc.shape().split_last_chunk().expect("matrices have two axes"));
    // With one weight for the whole batch, the batch is just more rows.
    let (m, walk) = match b_batch.iter().product() {
        1 => (out.elements() / n, Walk::broadcast(&[], [&[], &[]])),
        _ => (m, Walk::broadcast(batch, [a_batch, b_batch])),
    };
    // One column is also one row, and rows are quicker to read.
    let product = Product { m, k, n, transpose_b: params.transpose_b || n == 1 };
    let cost = out.elements().saturating_mul(k.max(1));
    let batch = Batch { product, walk, has_bias: inputs.len() == 3, cost };
    match out.dtype() {
        DType::F16 => batch.widened::<f16>(inputs[0].elements()),
        DType::BF16 => batch.widened::<bf16>(inputs[0].elements()),
        DType::F32 if product.repays_packing() => batch.direct(Product::packed),
        DType::F64 if product.repays_packing() && m >= 8 => batch.direct(Product::packed_double),
        dtype => with_type!(
            dtype,
            T in [F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64],
            batch.direct::<T>(Product::streamed)
        ),
    }
}
