//! Convolution and pooling: their pages' rules on Atlas A2, and their maths by plain loops.

use ar_acl_sys::Operator::{self, *};
use ar_core::Format;

use super::Operands;
use super::rules::{Checked, has_dims, require};
use super::view::Live;

/// One axis of a call.
#[derive(Clone, Copy)]
struct Axis {
    kernel: i64,
    stride: i64,
    dilation: i64,
    pads: [i64; 2],
}

fn axes(operator: Operator, Operands { tensors, lists, .. }: &Operands) -> Checked<Vec<Axis>> {
    let (count, ones) = (tensors[0].dims.len() - 2, vec![1; 3]);
    let lengths = Vec::from_iter(tensors[1].dims[2..].iter().map(|&x| x as i64));
    let [kernel, strides, pads, dilations] = match operator {
        Convolution => [&lengths, &lists[0], &lists[1], &lists[2]],
        MaxPool => [&lists[0], &lists[1], &lists[2], &lists[3]],
        _ => [&lists[0], &lists[1], &lists[2], &ones],
    };
    let has_both_ends = pads.len() == 4 && count == 2 && operator != AvgPool2d;
    let is_whole = kernel.len() == count && strides.len() == count && dilations.len() >= count;
    require(is_whole && (pads.len() == count || has_both_ends), || {
        "a list has the wrong length".into()
    })?;
    let axis = |at: usize| {
        let pads = match operator {
            _ if !has_both_ends => [pads[at]; 2],
            Convolution => [pads[2 * at], pads[2 * at + 1]],
            _ => [pads[at], pads[at + 2]],
        };
        Axis { kernel: kernel[at], stride: strides[at], dilation: dilations[at], pads }
    };
    Ok((0..count).map(axis).collect())
}

pub fn check(operator: Operator, operands: &Operands) -> Checked {
    let Operands { tensors, ints, lists, .. } = operands;
    let (x, out) = (&tensors[0], &tensors[tensors.len() - 1]);
    let rank = x.dims.len();
    require(
        (3..=5).contains(&rank)
            && [1, tensors.len() - 1].iter().all(|&at| tensors[at].dims.len() == rank),
        || "the ranks differ, or are not 3 to 5".into(),
    )?;
    let format = [Format::NCL, Format::NCHW, Format::NCDHW][rank - 3];
    let is_labelled = [x, &tensors[1], out].iter().all(|view| view.format == format);
    require(operator == MaxPool || is_labelled, || format!("the format has to be {format}"))?;
    require(operator == MaxPool || ints.last() == Some(&0), || {
        "a cubeMathType other than 0 loses precision".into()
    })?;
    let (axes, mut dims) = (axes(operator, operands)?, x.dims.clone());
    let is_transposed = operator == Convolution && ints[0] != 0;
    for (at, &Axis { kernel, stride, dilation, pads }) in axes.iter().enumerate() {
        let is_within = (1..=63).contains(&stride)
            && (1..=255).contains(&dilation)
            && pads.iter().all(|pad| (0..=255).contains(pad));
        require(is_within, || "a stride is over 63, or a pad or dilation over 255".into())?;
        let (length, reach) = (x.dims[at + 2] as i64, (kernel - 1) * dilation + 1);
        let spare = length + pads[0] + pads[1] - reach;
        dims[at + 2] = if is_transposed {
            require(lists[3][at] < stride && kernel <= 255, || {
                "the output padding or the kernel is too large".into()
            })?;
            (length - 1) * stride + reach + lists[3][at] - pads[0] - pads[1]
        } else if operator == Convolution {
            spare.div_euclid(stride) + 1
        } else {
            require(dilation == 1 && pads[0].max(pads[1]) <= kernel / 2, || {
                "a pool is dilated, or padded by over half".into()
            })?;
            let rounds_up = ints[usize::from(operator == MaxPool)] != 0;
            let count = (spare + if rounds_up { stride - 1 } else { 0 }).div_euclid(stride) + 1;
            count - i64::from((count - 1) * stride >= length + pads[0])
        } as usize;
    }
    if operator == Convolution {
        let (weight, groups) = (&tensors[1].dims, ints[1] as usize);
        let mut channels = [weight[1] * groups, weight[0]];
        channels.rotate_left(is_transposed.into());
        require(x.dims[1] == channels[0] && weight[0].is_multiple_of(groups), || {
            "the channels do not fit".into()
        })?;
        dims[1] = channels[1];
        tensors[2..tensors.len() - 1].iter().try_for_each(|bias| has_dims(bias, &channels[1..]))?;
    }
    has_dims(out, &dims)
}

/// A tap of a window: its number, the window's, and its place unless that is a pad.
struct Tap {
    tap: usize,
    window: usize,
    place: Option<usize>,
}

/// Those that reach past the pads are left out.
fn taps(axes: &[Axis], lengths: &[usize], windows: &[usize]) -> Vec<Tap> {
    let mut all = vec![Tap { tap: 0, window: 0, place: Some(0) }];
    for ((axis, &length), &count) in axes.iter().zip(lengths).zip(windows) {
        let mut longer = Vec::new();
        for outer in all {
            for (tap, window) in
                (0..axis.kernel).flat_map(|tap| (0..count).map(move |window| (tap, window)))
            {
                let at = window as i64 * axis.stride + tap * axis.dilation - axis.pads[0];
                let inside = usize::try_from(at).ok().filter(|&at| at < length);
                longer.extend((at < length as i64 + axis.pads[1]).then(|| Tap {
                    tap: outer.tap * axis.kernel as usize + tap as usize,
                    window: outer.window * count + window,
                    place: outer.place.zip(inside).map(|(outer, at)| outer * length + at),
                }));
            }
        }
        all = longer;
    }
    all
}

fn plane(tensor: &Live) -> usize {
    tensor.dims[2..].iter().product()
}

fn convolve(tensors: &[Live], axes: &[Axis], is_transposed: bool, groups: usize) -> Vec<f64> {
    let (x, weight, out) = (&tensors[0], &tensors[1], &tensors[tensors.len() - 1]);
    let (slid, windows) = if is_transposed { (out, x) } else { (x, out) };
    let pair = |Tap { tap, window, place }| {
        place.map(|place| if is_transposed { (tap, window, place) } else { (tap, place, window) })
    };
    let pairs = Vec::from_iter(
        taps(axes, &slid.dims[2..], &windows.dims[2..]).into_iter().filter_map(pair),
    );
    let (xs, weights, mut sums) = (x.floats(), weight.floats(), vec![0.0; out.len()]);
    let bias = if tensors.len() == 4 { tensors[2].floats() } else { vec![0.0; out.dims[1]] };
    let (inputs, outputs) = (x.dims[1] / groups, out.dims[1] / groups);
    for (at, sums) in sums.chunks_mut(plane(out)).enumerate() {
        let (group, own) = (at / outputs, at % outputs);
        sums.fill(bias[at % out.dims[1]]);
        for input in 0..inputs {
            let filter = match is_transposed {
                true => (group % groups * inputs + input) * outputs + own,
                false => at % out.dims[1] * inputs + input,
            };
            let (xs, weights) =
                (&xs[(group * inputs + input) * plane(x)..], &weights[filter * plane(weight)..]);
            pairs.iter().for_each(|&(tap, from, to)| sums[to] += xs[from] * weights[tap]);
        }
    }
    sums
}

pub fn compute(operator: Operator, tensors: &[Live], operands: &Operands) {
    let (x, out, ints) = (&tensors[0], &tensors[tensors.len() - 1], &operands.ints);
    let axes = axes(operator, operands).expect("the first phase has passed");
    if operator == Convolution {
        return out.write_floats(convolve(tensors, &axes, ints[0] != 0, ints[1] as usize));
    }
    let (taps, mut results) = (taps(&axes, &x.dims[2..], &out.dims[2..]), Vec::new());
    for xs in x.floats().chunks(plane(x)) {
        let mut windows = vec![Vec::new(); plane(out)];
        for &Tap { window, place, .. } in &taps {
            let pad = (operator == AvgPool2d && ints[1] != 0).then_some(0.0);
            windows[window].extend(place.map(|place| xs[place]).or(pad));
        }
        results.extend(windows.into_iter().map(|own| {
            match (operator, ints.get(2)) {
                (MaxPool, _) => own
                    .into_iter()
                    .fold(f64::NEG_INFINITY, |a, b| if a >= b || a.is_nan() { a } else { b }),
                (_, Some(&divisor @ 1..)) => own.iter().sum::<f64>() / divisor as f64,
                _ => own.iter().sum::<f64>() / own.len() as f64,
            }
        }));
    }
    out.write_floats(results);
}
