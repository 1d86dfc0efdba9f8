use ar_core::device::{Lowering, Operand};
use ar_core::op::{
    AddNorm, ArgReduce, ArgReduceFn, Operator, Reduce, ReduceFn, Softmax, axis_index,
};
use ar_core::{Result, Shape, TensorDesc};
use ar_kernels::elementwise::{binary, zip};
use ar_kernels::reduce::{self as kernels, Combine, Max, Min, Product, Sum};
use ar_kernels::{Element, Number, Real, Walk, norm};

use super::{movement, task};
use crate::kernel::CpuKernel;

fn length_of(x: &TensorDesc, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| x.shape()[axis]).product()
}

/// If `axes` (ascending) are adjacent, the number of elements after them.
fn inner_length(x: &TensorDesc, axes: &[usize]) -> Option<usize> {
    let Some(last) = axes.last() else { return Some(1) };
    (last - axes[0] + 1 == axes.len()).then(|| x.shape()[last + 1..].iter().product())
}

/// Adds a task that transposes the node's input so that `axes` come last.
/// Returns the temporary that holds the result, and the order of its axes.
fn move_last(lowering: &mut Lowering, x: &TensorDesc, axes: &[usize]) -> Result<(Operand, Shape)> {
    let others = (0..x.shape().len()).filter(|axis| !axes.contains(axis));
    let order: Shape = others.chain(axes.iter().copied()).collect();
    let shape: Shape = order.iter().map(|&axis| x.shape()[axis]).collect();
    let moved = Operand::Temporary(lowering.temporaries.len());
    lowering.temporaries.push(TensorDesc::new(x.dtype(), &shape)?);
    lowering.tasks.push(task(
        "Transpose",
        Operand::Input(0),
        moved,
        movement::transpose(x, &order),
    ));
    Ok((moved, order))
}

fn reducing<T: Element, C: Combine<T::Wide>>(
    x: &TensorDesc,
    [length, inner]: [usize; 2],
    finish: impl Fn(T::Wide) -> T::Wide + Send + Sync + 'static,
) -> CpuKernel {
    CpuKernel::new(x.elements(), move |args| {
        let (xs, out) = (args.input(), args.output());
        if !out.is_empty() {
            kernels::reduce::<T, C>(xs, length, inner, out, &finish);
        }
    })
}

pub(super) fn reduce(params: &Reduce, x: &TensorDesc) -> Result<Lowering> {
    let (axes, mut lowering) = (params.axes(x.shape().len())?, Lowering::default());
    let (source, inner) = match inner_length(x, &axes) {
        Some(inner) => (Operand::Input(0), inner),
        None => (move_last(&mut lowering, x, &axes)?.0, 1),
    };
    let (dtype, sizes @ [length, _]) = (x.dtype(), [length_of(x, &axes), inner]);
    let kernel = match params.function {
        ReduceFn::Sum => with_type!(dtype, T in all, reducing::<T, Sum>(x, sizes, |sum| sum)),
        ReduceFn::Prod => with_type!(dtype, T in all, reducing::<T, Product>(x, sizes, |all| all)),
        ReduceFn::Max => with_type!(dtype, T in all, reducing::<T, Max>(x, sizes, |most| most)),
        ReduceFn::Min => with_type!(dtype, T in all, reducing::<T, Min>(x, sizes, |least| least)),
        ReduceFn::Any => reducing::<u8, Max>(x, sizes, |most| u8::from(most != 0)),
        ReduceFn::All => reducing::<u8, Min>(x, sizes, |least| u8::from(least != 0)),
        ReduceFn::Mean => with_type!(dtype, T in floats, {
            let count = <T as Element>::Wide::from_f64(length as f64);
            reducing::<T, Sum>(x, sizes, move |sum| sum / count)
        }),
    };
    lowering.tasks.push(task(params.type_name(), source, Operand::Output(0), kernel));
    Ok(lowering)
}

pub(super) fn position(params: &ArgReduce, x: &TensorDesc) -> Result<Lowering> {
    let (axes, mut lowering) = (params.axes(x.shape().len())?, Lowering::default());
    let source = match inner_length(x, &axes) {
        Some(1) => Operand::Input(0),
        _ => move_last(&mut lowering, x, &axes)?.0,
    };
    let length = length_of(x, &axes);
    let kernel = with_type!(x.dtype(), T in all, {
        let find = match params.function {
            ArgReduceFn::Argmax => kernels::position::<T, Max>,
            ArgReduceFn::Argmin => kernels::position::<T, Min>,
        };
        CpuKernel::new(x.elements(), move |args| find(args.input(), length, args.output()))
    });
    lowering.tasks.push(task(params.type_name(), source, Operand::Output(0), kernel));
    Ok(lowering)
}

pub(super) fn softmax(params: &Softmax, x: &TensorDesc) -> Result<Lowering> {
    let (axis, mut lowering) = (axis_index(params.axis, x.shape().len())?, Lowering::default());
    let width = x.shape()[axis];
    let kernel = with_type!(x.dtype(), T in floats, {
        CpuKernel::new(x.elements().saturating_mul(4), move |args| {
            norm::softmax::<T>(args.input(), width, args.output());
        })
    });
    if inner_length(x, &[axis]) == Some(1) {
        lowering.tasks.push(task(
            params.type_name(),
            Operand::Input(0),
            Operand::Output(0),
            kernel,
        ));
        return Ok(lowering);
    }
    let (moved, order) = move_last(&mut lowering, x, &[axis])?;
    let (desc, result) = (lowering.temporaries[0], Operand::Temporary(1));
    let mut undo = order;
    for (place, &axis) in order.iter().enumerate() {
        undo[axis] = place;
    }
    lowering.temporaries.push(desc);
    lowering.tasks.push(task(params.type_name(), moved, result, kernel));
    lowering.tasks.push(task(
        "Transpose",
        result,
        Operand::Output(0),
        movement::transpose(&desc, &undo),
    ));
    Ok(lowering)
}

pub(super) fn normalize(x: &TensorDesc, eps: f64, has_bias: bool) -> CpuKernel {
    with_type!(x.dtype(), T in floats, CpuKernel::new(2 * x.elements(), move |args| {
        let (xs, weight, bias) = (args.input(), args.input(), has_bias.then(|| args.input()));
        norm::Norm::<T> { weight, bias, eps }.apply(xs, args.output());
    }))
}

pub(super) fn add_norm(params: &AddNorm, x: &TensorDesc) -> CpuKernel {
    let (AddNorm { eps, is_centered, has_sum }, walk) =
        (params.clone(), Walk::broadcast(x.shape(), [x.shape(); 2]));
    with_type!(x.dtype(), T in floats, CpuKernel::new(3 * x.elements(), move |args| {
        let (xs, residual, weight) = (args.input(), args.input(), args.input());
        let norm = norm::Norm::<T> { weight, bias: is_centered.then(|| args.input()), eps };
        let out = args.output();
        if !has_sum {
            return norm.apply_to_sum(xs, residual, out);
        }
        let sum = args.output();
        binary::<T, T>(&walk, xs, residual, sum, |xs, ys, out| zip(xs, ys, out, Number::plus));
        norm.apply(sum, out);
    }))
}
