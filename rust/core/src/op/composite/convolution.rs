//! Convolution in one to three dimensions, with channels before positions.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::window::{padded, patches};
use super::{Activation, IntegerMatMul, Pads, Same, Span, Window};
use crate::op::inference::{axes, floats, has_dtype, same, same_dims};
use crate::op::{AxisSlice, Inference, MatMul, Operator, Outputs, Ports, Slice, Term};
use crate::{DType, Dim, Error, Expr, Result, Shape, Signature, ensure};

fn times(dim: Dim, factor: usize) -> Dim {
    dim.expr().and_then(|x| x.times(&Expr::number(factor.try_into().ok()?))).into()
}

fn check_weight(x: &Signature, weight: &Signature, groups: usize) -> Result<()> {
    has_dtype("weight", weight, x.dtype)?;
    ensure!(x.rank() >= 3, "x must have 3 to 5 axes, not {}", x.rank());
    ensure!(weight.rank() == x.rank(), "weight must have {} axes, as x has", x.rank());
    let first = weight.dims[0].known().unwrap_or(groups);
    ensure!(
        groups > 0 && first.is_multiple_of(groups),
        "the weight's first axis, of {first}, does not split into {groups} groups"
    );
    Ok(())
}

fn check_per_channel(port: &str, value: &Signature, y: &Signature) -> Result<()> {
    has_dtype(port, value, y.dtype)?;
    let [length] = axes(port, value, "[output channels]")?;
    same("the output channels and the numbers given for them", y.dims[1], length).map(drop)
}

/// One number for each channel, shaped to broadcast to `y`.
fn by_channel<'a>(numbers: Term<'a>, y: Term<'a>) -> Term<'a> {
    let mut shape = y.shape();
    shape[2..].fill(1);
    numbers.reshape(&shape[1..])
}

/// What a device may do to a convolution's result before it stores it, in this order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Epilogue {
    pub has_scale: bool,
    pub has_shift: bool,
    pub has_residual: bool,
    pub activation: Option<Activation>,
}

impl Epilogue {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The weight is `[output channels, input channels / groups, kernel...]`. int16 gives int32.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conv {
    #[serde(flatten)]
    pub window: Window,
    pub groups: usize,
    pub has_bias: bool,
    #[serde(default, skip_serializing_if = "Epilogue::is_empty")]
    pub epilogue: Epilogue,
}

impl Conv {
    /// As a product of the weight and each window's elements.
    fn by_patches<'a>(&self, x: Term<'a>, weight: Term<'a>) -> Term<'a> {
        let (given, filters, groups) = (x.shape(), weight.shape(), self.groups);
        let spans = self.window.spans(&given, &filters[2..]);
        let lengths = spans.iter().map(|span| span.output);
        let shape: Shape = [given[0], filters[0]].into_iter().chain(lengths.clone()).collect();
        let depth = filters[1..].iter().product();
        let columns =
            patches(x, &spans, 0.0).reshape(&[given[0], groups, depth, lengths.product()]);
        let rows = weight.reshape(&[groups, filters[0] / groups, depth]);
        let product = match x.dtype() {
            DType::I16 => x.apply(IntegerMatMul {}, &[rows, columns.transpose(&[0, 1, 3, 2])]),
            _ => x.apply(MatMul { transpose_b: false }, &[rows, columns]),
        };
        product.reshape(&shape)
    }
}

impl Operator for Conv {
    fn type_name(&self) -> &'static str {
        "Convolution"
    }

    fn ports(&self) -> Ports {
        let Epilogue { has_scale, has_shift, has_residual, .. } = self.epilogue;
        let ports = Ports::new(&["x", "weight"]).with("bias", self.has_bias);
        ports.with("scale", has_scale).with("shift", has_shift).with("residual", has_residual)
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let (x, weight) = (&cx.inputs[0], &cx.inputs[1]);
        let y = if x.dtype == DType::I16 { x.with_dtype(DType::I32) } else { *x };
        if x.dtype != DType::I16 || !self.epilogue.is_empty() {
            floats("x", x)?;
        }
        check_weight(x, weight, self.groups)?;
        let expected = times(weight.dims[1], self.groups);
        same("the channels of x and those that the weight takes", x.dims[1], expected)?;
        let y = y.with_dims(self.window.dims(x, &weight.dims[2..], weight.dims[0])?);
        for (&port, value) in self.ports().names().iter().zip(cx.inputs).skip(2) {
            if port == "residual" {
                has_dtype(port, value, y.dtype)?;
                same_dims("the shapes of the output and of residual", &y.dims, &value.dims)?;
            } else {
                check_per_channel(port, value, &y)?;
            }
        }
        Ok(smallvec![y])
    }

    fn prepacked_input(&self) -> Option<usize> {
        Some(1)
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (ports, dtype) = (self.ports(), inputs[0].dtype());
        let given = |port| ports.find(port, inputs).map(|x| x.widened());
        let mut y = self.by_patches(inputs[0].widened(), inputs[1].widened());
        y = given("bias").map_or(y, |bias| y + by_channel(bias, y));
        y = given("scale").map_or(y, |scale| y * by_channel(scale, y));
        y = given("shift").map_or(y, |shift| y + by_channel(shift, y));
        y = given("residual").map_or(y, |residual| y + residual);
        y = self.epilogue.activation.map_or(y, |activation| activation.of(y));
        Some(vec![if dtype.is_float() { y.cast(dtype) } else { y }])
    }
}

/// The weight is `[input channels, output channels / groups, kernel...]`. Pads trim the output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConvTranspose {
    #[serde(flatten)]
    pub window: Window,
    pub groups: usize,
    pub has_bias: bool,
    /// Further positions after each axis.
    pub output_padding: Vec<usize>,
    /// The output's lengths. They take the place of fixed pads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_shape: Option<Vec<usize>>,
}

impl ConvTranspose {
    /// Added to the stride times an axis's length, it gives the output's before it is trimmed.
    fn surplus(&self, axis: usize, kernel: usize) -> i64 {
        let reach = (kernel - 1) * self.window.dilations[axis] + 1;
        (reach + self.output_padding[axis]) as i64 - self.window.strides[axis] as i64
    }

    fn length(&self, axis: usize, dim: Dim, kernel: Dim) -> Dim {
        let (strided, Some(kernel)) = (times(dim, self.window.strides[axis]), kernel.known())
        else {
            return Dim::Unknown;
        };
        let added = match (&self.output_shape, &self.window.pads) {
            (Some(lengths), _) => return Dim::Known(lengths[axis]),
            (_, Pads::Same(_)) => 0,
            (_, Pads::Fixed(pads)) => {
                self.surplus(axis, kernel) - pads[axis].iter().sum::<usize>() as i64
            }
        };
        strided.expr().and_then(|x| x.plus(&Expr::number(added))).into()
    }

    /// `before` and `after` are what is trimmed. `shape` is the whole input's.
    pub fn spans(&self, shape: &[usize], kernel: &[usize]) -> Vec<Span> {
        let span = |(axis, (&input, &kernel)): (usize, (&usize, &usize))| {
            let (stride, dilation) = (self.window.strides[axis], self.window.dilations[axis]);
            let output = self.length(axis, Dim::Known(input), Dim::Known(kernel));
            let output = output.known().expect("known inputs give known outputs");
            let whole = (input * stride).saturating_add_signed(self.surplus(axis, kernel) as isize);
            let trimmed = whole.saturating_sub(output);
            let before = match (&self.output_shape, &self.window.pads) {
                (_, Pads::Same(same)) => same.before(trimmed),
                (Some(_), _) => Same::SameLower.before(trimmed),
                (None, Pads::Fixed(pads)) => pads[axis][0],
            };
            Span { input, kernel, stride, dilation, before, after: trimmed - before, output }
        };
        shape[2..].iter().zip(kernel).enumerate().map(span).collect()
    }

    /// A plain convolution's weight, with output channels for each offset within the strides.
    fn by_offset<'a>(&self, weight: Term<'a>, spans: &[Span]) -> Term<'a> {
        let (given, groups) = (weight.shape(), self.groups);
        let (inputs, outputs) = (given[0] / groups, given[1]);
        let (mut weight, mut offsets, mut kernel) = (weight, 1, Vec::new());
        for (axis, span) in spans.iter().enumerate() {
            let Span { stride, dilation, .. } = *span;
            let (outer, done) = (given[0] * outputs * offsets, kernel.iter().product());
            let (taps, rest) = (span.reach().div_ceil(stride), given[axis + 3..].iter().product());
            let spaced = weight.reshape(&[outer * done, span.kernel, 1, rest]);
            let spaced = padded(spaced, &[[0, dilation as i64 - 1], [0, 0]], 0.0);
            let spaced = spaced.reshape(&[outer * done, span.kernel * dilation, rest]);
            let added = (taps * stride) as i64 - (span.kernel * dilation) as i64;
            let split = padded(spaced, &[[0, added], [0, 0]], 0.0);
            let mut slices = vec![AxisSlice::Range(None, None, 1); 5];
            slices[2] = AxisSlice::Range(None, None, -1);
            let flipped = split.reshape(&[outer, done, taps, stride, rest]).then(Slice { slices });
            weight = flipped.transpose(&[0, 3, 1, 2, 4]);
            offsets *= stride;
            kernel.push(taps);
        }
        let grouped = weight.reshape(&[groups, inputs, outputs * offsets, kernel.iter().product()]);
        let shape = [&[groups * outputs * offsets, inputs], &kernel[..]].concat();
        grouped.transpose(&[0, 2, 1, 3]).reshape(&shape)
    }
}

impl Operator for ConvTranspose {
    fn type_name(&self) -> &'static str {
        "ConvolutionTranspose"
    }

    fn ports(&self) -> Ports {
        Ports::new(&["x", "weight"]).with("bias", self.has_bias)
    }

    fn infer(&self, cx: &Inference) -> Result<Outputs> {
        let (x, weight) = (&cx.inputs[0], &cx.inputs[1]);
        floats("x", x)?;
        check_weight(x, weight, self.groups)?;
        self.window.check(x, &weight.dims[2..])?;
        for given in self.output_shape.iter().chain([&self.output_padding]) {
            let is_sane = given.len() == x.rank() - 2 && given.iter().all(|&x| x < 1 << 40);
            ensure!(
                is_sane,
                "given {given:?}, expected a length for each of {} axes",
                x.rank() - 2
            );
        }
        same("the channels of x and those that the weight takes", x.dims[1], weight.dims[0])?;
        let mut y = *x;
        y.dims[1] = times(weight.dims[1], self.groups);
        for axis in 2..x.rank() {
            y.dims[axis] = self.length(axis - 2, x.dims[axis], weight.dims[axis]);
            let is_known = x.dims[axis].known().and(weight.dims[axis].known()).is_some();
            if is_known && y.dims[axis] == Dim::Unknown {
                return Err(Error::new(format!("the pads trim more than all of axis {axis}")));
            }
        }
        cx.inputs.get(2).map_or(Ok(()), |bias| check_per_channel("bias", bias, &y))?;
        Ok(smallvec![y])
    }

    fn expand<'a>(&self, inputs: &[Term<'a>]) -> Option<Vec<Term<'a>>> {
        let (x, given, filters) = (inputs[0].widened(), inputs[0].shape(), inputs[1].shape());
        let spans = self.spans(&given, &filters[2..]);
        let weight = self.by_offset(inputs[1].widened(), &spans);
        let window = Window::plain(weight.shape()[2..].iter().map(|taps| [taps - 1; 2]).collect());
        let plain =
            Conv { window, groups: self.groups, has_bias: false, epilogue: Epilogue::default() };
        let parts = x.apply(plain, &[x, weight]);

        let (count, channels, lengths) = (spans.len(), filters[1] * self.groups, parts.shape());
        let (strides, lengths) = (&self.window.strides, &lengths[2..]);
        let mut order = vec![0];
        (1..=count).for_each(|axis| order.extend([count + axis, axis]));
        let mut whole = vec![given[0], channels];
        whole.extend(lengths.iter().zip(strides).map(|(length, stride)| length * stride));
        let parts = parts.reshape(&[&[given[0] * channels], &strides[..], lengths].concat());
        let trim = |(span, &length): (&Span, &usize)| {
            [-(span.before as i64), (span.before + span.output) as i64 - length as i64]
        };
        let trims = Vec::from_iter(spans.iter().zip(&whole[2..]).map(trim));
        let y = padded(parts.transpose(&order).reshape(&whole), &trims, 0.0);
        let y = inputs.get(2).map_or(y, |bias| y + by_channel(bias.widened(), y));
        Some(vec![y.cast(inputs[0].dtype())])
    }
}
