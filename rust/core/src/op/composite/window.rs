//! A window that slides over the axes after batch and channels, as convolution and pooling have.

use serde::{Deserialize, Serialize};

use super::{Pad, PadMode};
use crate::op::{Gather, Term};
use crate::{Dim, Dims, Error, Expr, Result, Signature, ensure};

/// The most that a stride, dilation, pad or kernel length may be.
const MAX_SETTING: usize = 1 << 24;

/// Pads that make the output's length the input's over the stride. They differ in where an odd one goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Same {
    SameUpper,
    SameLower,
}

impl Same {
    /// The share of `total` that comes before the axis.
    pub(super) fn before(self, total: usize) -> usize {
        if self == Self::SameUpper { total / 2 } else { total.div_ceil(2) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected pads of at least 0, \"same_upper\" or \"same_lower\"")]
pub enum Pads {
    /// Before and after each axis.
    Fixed(Vec<[usize; 2]>),
    Same(Same),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub pads: Pads,
    /// Whether a last window may reach past the pads, if it starts before they do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ceil_mode: bool,
}

/// A window along one axis, at setup.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub input: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
    pub output: usize,
}

impl Span {
    /// From a window's first element to just after its last.
    pub fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// How far the last window goes past the input.
    fn overhang(&self) -> usize {
        let covered = self.output.saturating_sub(1) * self.stride + self.reach();
        covered.saturating_sub(self.before + self.input)
    }
}

impl Window {
    /// One that moves a position at a time.
    pub(super) fn plain(pads: Vec<[usize; 2]>) -> Self {
        let ones = vec![1; pads.len()];
        Self { strides: ones.clone(), dilations: ones, pads: Pads::Fixed(pads), ceil_mode: false }
    }

    pub(super) fn check(&self, x: &Signature, kernel: &[Dim]) -> Result<()> {
        let count = x.rank().saturating_sub(2);
        ensure!((1..=3).contains(&count), "x must have 3 to 5 axes, not {}", x.rank());
        let pads = if let Pads::Fixed(pads) = &self.pads { Some(pads) } else { None };
        let counts = [
            ("kernel lengths", kernel.len()),
            ("strides", self.strides.len()),
            ("dilations", self.dilations.len()),
            ("pairs of pads", pads.map_or(count, Vec::len)),
        ];
        for (what, given) in counts {
            ensure!(given == count, "given {given} {what}, expected {count}");
        }
        let lengths = kernel.iter().filter_map(|dim| dim.known());
        let mut steps = self.strides.iter().chain(&self.dilations).copied().chain(lengths);
        ensure!(
            steps.all(|step| (1..=MAX_SETTING).contains(&step)),
            "expected strides, dilations and kernel lengths of 1 to {MAX_SETTING}"
        );
        let is_sane = pads.into_iter().flatten().flatten().all(|&pad| pad <= MAX_SETTING);
        ensure!(is_sane, "expected pads of at most {MAX_SETTING}");
        Ok(())
    }

    /// Added to an axis's length, it gives the number that divided by the stride is the output's.
    fn surplus(&self, axis: usize, kernel: usize) -> i64 {
        let stride = self.strides[axis] as i64;
        let Pads::Fixed(pads) = &self.pads else { return stride - 1 };
        let [before, after] = pads[axis].map(|pad| pad as i64);
        let spare = before + after - ((kernel - 1) * self.dilations[axis] + 1) as i64;
        stride + if self.ceil_mode { (spare + stride - 1).min(before - 1) } else { spare }
    }

    /// The output's shape.
    pub(super) fn dims(&self, x: &Signature, kernel: &[Dim], channels: Dim) -> Result<Dims> {
        self.check(x, kernel)?;
        let length = |(axis, (dim, kernel)): (usize, (&Dim, &Dim))| {
            let Some(kernel) = kernel.known() else { return Ok(Dim::Unknown) };
            let sum = dim.expr().and_then(|x| x.plus(&Expr::number(self.surplus(axis, kernel))));
            match (dim, Dim::from(sum.and_then(|x| x.floor_over(self.strides[axis] as i64)))) {
                (Dim::Known(length @ 1..), Dim::Unknown | Dim::Known(0)) => {
                    Err(Error::new(format!(
                        "axis {} has length {length}, which with its pads is shorter than the window",
                        axis + 2
                    )))
                }
                (Dim::Known(0), Dim::Unknown) => Ok(Dim::Known(0)),
                (_, dim) => Ok(dim),
            }
        };
        let lengths = x.dims[2..].iter().zip(kernel).enumerate().map(length);
        [Ok(x.dims[0]), Ok(channels)].into_iter().chain(lengths).collect()
    }

    /// `shape` is the whole input's.
    pub fn spans(&self, shape: &[usize], kernel: &[usize]) -> Vec<Span> {
        let span = |(axis, (&input, &kernel)): (usize, (&usize, &usize))| {
            let (stride, dilation) = (self.strides[axis], self.dilations[axis]);
            let output = (input as i64 + self.surplus(axis, kernel)).max(0) as usize / stride;
            let bare = Span { input, kernel, stride, dilation, before: 0, after: 0, output };
            let [before, after] = match &self.pads {
                Pads::Fixed(pads) => pads[axis],
                Pads::Same(same) => {
                    let before = same.before(bare.overhang());
                    [before, bare.overhang() - before]
                }
            };
            Span { before, after, ..bare }
        };
        shape[2..].iter().zip(kernel).enumerate().map(span).collect()
    }
}

/// `x` with `fill` before and after its last axes.
pub(super) fn padded<'a>(x: Term<'a>, pads: &[[i64; 2]], fill: f64) -> Term<'a> {
    let side = |side: usize| {
        let leading = std::iter::repeat_n(0, x.shape().len() - pads.len());
        leading.chain(pads.iter().map(|pair| pair[side])).collect()
    };
    if pads.iter().all(|&pair| pair == [0, 0]) {
        return x;
    }
    x.apply(Pad { before: side(0), after: side(1), mode: PadMode::Constant }, &[x, x.number(fill)])
}

/// Each window's elements, as `[batch * channels, elements, windows]`.
pub(super) fn patches<'a>(x: Term<'a>, spans: &[Span], fill: f64) -> Term<'a> {
    let pads = Vec::from_iter(spans.iter().map(|x| [x.before as i64, x.overhang() as i64]));
    let x = padded(x, &pads, fill);
    let (shape, mut places) = (x.shape(), x.positions(1).reshape(&[1, 1]));
    for (span, &length) in spans.iter().zip(&shape[2..]) {
        let taps = (x.positions(span.kernel) * span.dilation as f64).reshape(&[span.kernel, 1, 1]);
        let own = taps + x.positions(span.output) * span.stride as f64;
        let [elements, windows] = [0, 1].map(|axis| places.shape()[axis]);
        let joined = places.reshape(&[elements, 1, windows, 1]) * length as f64 + own;
        places = joined.reshape(&[elements * span.kernel, windows * span.output]);
    }
    let planes = x.reshape(&[shape[0] * shape[1], shape[2..].iter().product()]);
    x.apply(Gather { axis: 1 }, &[planes, places])
}
