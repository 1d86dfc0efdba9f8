//! From the blocked storage formats back to row-major order.

use ar_core::{Error, Format, HostBuffer, Result, Shape, TensorDesc, bail, ensure};

/// Rows of a fractal.
const FRACTAL_ROWS: usize = 16;

/// How a logical axis maps to storage: position `i` is at `i / block * outer + i % block`.
#[derive(Clone, Copy)]
struct Axis {
    /// The length with its padding.
    padded: usize,
    /// The lengths that pad to `padded` lie within this much of it.
    rounding: usize,
    block: usize,
    outer: usize,
}

impl Axis {
    fn plain(length: usize, stride: usize) -> Self {
        Self { padded: length, rounding: 1, block: 1, outer: stride }
    }

    fn fractal_rows(padded: usize, stride: usize) -> Self {
        Self { rounding: FRACTAL_ROWS, ..Self::plain(padded, stride) }
    }

    fn blocked(blocks: usize, block: usize, stride: usize) -> Self {
        Self { padded: blocks * block, rounding: block.max(1), block: block.max(1), outer: stride }
    }

    fn offset(self, position: usize) -> usize {
        position / self.block * self.outer + position % self.block
    }
}

fn row_major(shape: &[usize], unit: usize) -> Vec<Axis> {
    let stride = |axis: usize| unit * shape[axis + 1..].iter().product::<usize>();
    (0..shape.len()).map(|axis| Axis::plain(shape[axis], stride(axis))).collect()
}

fn fractal_nz(batch: &[usize], c1: usize, rows: usize, c0: usize) -> Vec<Axis> {
    let mut axes = row_major(batch, c1 * rows * c0);
    axes.extend([Axis::fractal_rows(rows, c0), Axis::blocked(c1, c0, rows * c0)]);
    axes
}

/// Each way in which `desc` can be read as logical axes. `wanted` supplies what it does not record.
fn readings(desc: &TensorDesc, wanted: Option<&[usize]>) -> Result<Vec<Vec<Axis>>> {
    Ok(match (desc.format(), desc.shape()) {
        (format, shape) if format.is_plain() => vec![row_major(shape, 1)],
        (Format::FRACTAL_NZ, shape) => {
            // ATB spells it [B, C1, M, C0], and GE [..., C1, M / 16, 16, C0].
            let mut readings = Vec::new();
            if let &[batch, c1, rows, c0] = shape {
                readings.push(fractal_nz(&[batch], c1, rows, c0));
                readings.extend((batch == 1).then(|| fractal_nz(&[], c1, rows, c0)));
            }
            if let &[ref batch @ .., c1, m1, FRACTAL_ROWS, c0] = shape {
                readings.push(fractal_nz(batch, c1, m1 * FRACTAL_ROWS, c0));
            }
            readings
        }
        (Format::NC1HWC0, &[n, c1, h, w, c0]) => {
            let stored = row_major(&[n, c1, h, w], c0);
            vec![vec![stored[0], Axis::blocked(c1, c0, stored[1].outer), stored[2], stored[3]]]
        }
        (Format::NDC1HWC0, &[n, d, c1, h, w, c0]) => {
            let stored = row_major(&[n, d, c1, h, w], c0);
            let channels = Axis::blocked(c1, c0, stored[2].outer);
            vec![vec![stored[0], channels, stored[1], stored[3], stored[4]]]
        }
        (Format::FRACTAL_Z, &[planes, n1, FRACTAL_ROWS, c0]) => {
            let Some(&[_, _, h, w]) = wanted else {
                bail!("{desc} does not record its height and width; give the shape [N, C, H, W]");
            };
            let area = h.checked_mul(w).filter(|&area| area > 0 && planes % area == 0);
            let reading = area.map(|area| {
                let stored = row_major(&[planes / area, h, w], n1 * FRACTAL_ROWS * c0);
                let channels = Axis::blocked(planes / area, c0, stored[0].outer);
                vec![Axis::fractal_rows(n1 * FRACTAL_ROWS, c0), channels, stored[1], stored[2]]
            });
            reading.into_iter().collect()
        }
        _ => return Err(Error::unsupported(format_args!("cannot convert {desc} to ND"))),
    })
}

/// The first reading of `desc` that `wanted` pads to.
fn logical_axes(desc: &TensorDesc, wanted: Option<&[usize]>) -> Result<Vec<Axis>> {
    let fits = |axes: &Vec<Axis>| {
        wanted.is_none_or(|wanted| {
            let pads_to = |(axis, length): (&Axis, &usize)| {
                length.checked_next_multiple_of(axis.rounding) == Some(axis.padded)
            };
            axes.len() == wanted.len() && axes.iter().zip(wanted).all(pads_to)
        })
    };
    match (readings(desc, wanted)?.into_iter().find(fits), wanted) {
        (Some(axes), _) => Ok(axes),
        (None, Some(wanted)) => bail!("{desc} is not how a tensor of shape {wanted:?} is stored"),
        (None, None) => bail!("{desc} does not have the axes of that format"),
    }
}

/// Checks that a tensor of `shape` would be stored as `desc`.
pub fn check_logical_shape(desc: &TensorDesc, shape: &[usize]) -> Result<()> {
    logical_axes(desc, Some(shape)).map(drop)
}

/// The row-major tensor behind `stored`. With no logical shape given or known, padding stays.
pub fn to_logical(
    desc: &TensorDesc,
    stored: &[u8],
    shape: Option<&[usize]>,
) -> Result<(TensorDesc, HostBuffer)> {
    ensure!(stored.len() == desc.bytes(), "{} bytes are not a {desc}", stored.len());
    let wanted = shape.or(desc.logical_shape());
    let axes = logical_axes(desc, wanted)?;
    let padded: Shape = axes.iter().map(|axis| axis.padded).collect();
    let logical = TensorDesc::new(desc.dtype(), wanted.unwrap_or(&padded))?;
    let mut out = HostBuffer::zeroed(logical.bytes())?;
    copy_axes(&axes, logical.shape(), desc.dtype().size(), stored, &mut out);
    Ok((logical, out))
}

fn copy_axes(axes: &[Axis], shape: &[usize], item: usize, stored: &[u8], out: &mut [u8]) {
    let Some((axis, inner)) = axes.split_first().filter(|_| !out.is_empty()) else {
        return out.copy_from_slice(&stored[..out.len()]);
    };
    // Along the last axis, a block is contiguous.
    let run = if inner.is_empty() { axis.block } else { 1 };
    let bytes = out.len() / shape[0] * run;
    for (position, out) in (0..).step_by(run).zip(out.chunks_mut(bytes)) {
        copy_axes(inner, &shape[1..], item, &stored[axis.offset(position) * item..], out);
    }
}
