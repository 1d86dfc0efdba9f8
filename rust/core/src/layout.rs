//! Between row-major order and the blocked storage formats.

use crate::{DType, Error, Format, HostBuffer, Result, Shape, TensorDesc, bail, ensure};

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

/// C0, the length of a block.
fn block_of(dtype: DType, format: Format) -> usize {
    format.fixed_block().unwrap_or(if dtype.size() == 1 { 32 } else { 16 })
}

/// Each way in which `desc` can be read as logical axes. `wanted` supplies what it does not record.
fn readings(desc: &TensorDesc, wanted: Option<&[usize]>) -> Result<Vec<Vec<Axis>>> {
    Ok(match (desc.format(), desc.shape()) {
        (format, shape) if format.is_plain() => vec![row_major(shape, 1)],
        (format, shape) if format.is_fractal_nz() => {
            // ATB spells it [B, C1, M, C0], and GE [..., C1, M / 16, 16, C0].
            let mut readings = Vec::new();
            if let &[batch, c1, rows, c0] = shape {
                readings.push(fractal_nz(&[batch], c1, rows, c0));
                readings.extend((batch == 1).then(|| fractal_nz(&[], c1, rows, c0)));
            }
            if let &[ref batch @ .., c1, m1, FRACTAL_ROWS, c0] = shape {
                readings.push(fractal_nz(batch, c1, m1 * FRACTAL_ROWS, c0));
                // GE stores a vector as a matrix of one row.
                let is_vector = batch.is_empty() && m1 == 1;
                readings.extend(is_vector.then(|| vec![Axis::blocked(c1, c0, FRACTAL_ROWS * c0)]));
            }
            // PyTorch's tensors keep their logical shape when their bytes are blocked.
            let c0 = block_of(desc.dtype(), format);
            if let &[ref batch @ .., rows, columns] = shape
                && batch.len() < 2
                && columns % c0 == 0
            {
                let blocked = Axis::blocked(columns / c0, c0, rows * c0);
                let mut axes = row_major(batch, rows * columns);
                axes.extend([Axis::plain(rows, c0), Axis { rounding: 1, ..blocked }]);
                readings.push(axes);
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

/// How a tensor of `shape` is stored in `format`. FRACTAL_NZ gets GE's spelling.
pub fn stored_desc(dtype: DType, shape: &[usize], format: Format) -> Result<TensorDesc> {
    let logical = TensorDesc::new(dtype, shape)?;
    let c0 = block_of(dtype, format);
    let (blocks, fractals) = (|c: usize| c.div_ceil(c0), |m: usize| m.div_ceil(FRACTAL_ROWS));
    let stored = match (format, shape) {
        _ if format.is_plain() => return Ok(logical.in_format(format, None)),
        (_, &[c]) if format.is_fractal_nz() => vec![blocks(c), 1, FRACTAL_ROWS, c0],
        (_, &[ref batch @ .., m, c]) if format.is_fractal_nz() => {
            [batch, &[blocks(c), fractals(m), FRACTAL_ROWS, c0]].concat()
        }
        (Format::NC1HWC0, &[n, c, h, w]) => vec![n, blocks(c), h, w, c0],
        (Format::NDC1HWC0, &[n, c, d, h, w]) => vec![n, d, blocks(c), h, w, c0],
        (Format::FRACTAL_Z, &[n, c, h, w]) => {
            vec![blocks(c) * h * w, fractals(n), FRACTAL_ROWS, c0]
        }
        (Format::NC1HWC0 | Format::FRACTAL_Z, _) => {
            bail!("{format} stores 4 axes, [N, C, H, W], not {}", shape.len())
        }
        (Format::NDC1HWC0, _) => {
            bail!("{format} stores 5 axes, [N, C, D, H, W], not {}", shape.len())
        }
        _ if format.is_fractal_nz() => bail!("{format} cannot store a scalar"),
        _ => return Err(Error::unsupported(format_args!("cannot convert to {format}"))),
    };
    Ok(TensorDesc::new(dtype, &stored)?.in_format(format, Some(shape.iter().copied().collect())))
}

/// Elements of a tensor that lie at even steps in both orders. Steps and starts count elements.
pub struct Part {
    pub dims: Shape,
    pub logical: (usize, Shape),
    pub stored: (usize, Shape),
}

/// How to fetch a box of a tensor: `span` elements from each of `starts`, put end to end.
pub struct Window {
    pub starts: Vec<usize>,
    pub span: usize,
    /// Where the box's elements then are.
    pub layout: Layout,
}

/// Where each logical element of a tensor is stored.
#[derive(Clone)]
pub struct Layout {
    axes: Vec<Axis>,
    logical: TensorDesc,
}

impl Layout {
    /// With no logical shape given or known, the padding counts as elements.
    pub fn of(desc: &TensorDesc, shape: Option<&[usize]>) -> Result<Self> {
        let wanted = shape.or(desc.logical_shape());
        let fits = |axes: &Vec<Axis>| {
            wanted.is_none_or(|wanted| {
                let pads_to = |(axis, length): (&Axis, &usize)| {
                    length.checked_next_multiple_of(axis.rounding) == Some(axis.padded)
                };
                axes.len() == wanted.len() && axes.iter().zip(wanted).all(pads_to)
            })
        };
        let axes = match (readings(desc, wanted)?.into_iter().find(fits), wanted) {
            (Some(axes), _) => axes,
            (None, Some(wanted)) => {
                bail!("{desc} is not how a tensor of shape {wanted:?} is stored")
            }
            (None, None) => bail!("{desc} does not have the axes of that format"),
        };
        let padded: Shape = axes.iter().map(|axis| axis.padded).collect();
        Ok(Self { logical: TensorDesc::new(desc.dtype(), wanted.unwrap_or(&padded))?, axes })
    }

    /// The row-major tensor.
    pub fn logical(&self) -> &TensorDesc {
        &self.logical
    }

    /// With its axes in another order. A blocked axis must not come second to last.
    pub fn permuted(&self, order: &[usize]) -> Result<Self> {
        let shape: Shape = order.iter().map(|&axis| self.logical.shape()[axis]).collect();
        let axes = order.iter().map(|&axis| self.axes[axis]).collect();
        Ok(Self { axes, logical: TensorDesc::new(self.logical.dtype(), &shape)? })
    }

    /// Whether the stored order is the logical one.
    pub fn is_row_major(&self) -> bool {
        let shape = self.logical.shape();
        let mut axes = self.axes.iter().zip(row_major(shape, 1)).zip(shape);
        axes.all(|((own, plain), &length)| {
            length == 1 || (own.block, own.outer) == (1, plain.outer)
        })
    }

    /// What a window's origin has to be a multiple of, along `axis`.
    pub fn grain(&self, axis: usize) -> usize {
        self.axes[axis].block
    }

    /// For a box that lies inside the tensor and is not empty.
    pub fn window(&self, origin: &[usize], extent: &[usize]) -> Result<Window> {
        /// Reading over a gap of this many elements costs less than another read would.
        const SMALL_GAP: usize = 64;
        let mut axes = self.axes.clone();
        let mut starts = vec![axes.iter().zip(origin).map(|(axis, &at)| axis.offset(at)).sum()];
        let mut span = axes.iter().map(|axis| axis.block).max().unwrap_or(1);
        let mut order: Vec<_> = axes.iter_mut().zip(extent).collect();
        order.sort_by_key(|(axis, _)| axis.outer);
        for (axis, &length) in order {
            let (count, step) = (length.div_ceil(axis.block), axis.outer);
            if starts.len() == 1 && step <= SMALL_GAP.max(span) {
                span += (count - 1) * step;
            } else {
                axis.outer = span * starts.len();
                starts =
                    (0..count).flat_map(|at| starts.iter().map(move |s| s + at * step)).collect();
            }
        }
        let logical = TensorDesc::new(self.logical.dtype(), extent)?;
        Ok(Window { starts, span, layout: Self { axes, logical } })
    }

    pub fn read(&self, stored: &[u8], logical: &mut [u8]) {
        self.for_each_run(|at, place, len| copy_run(&stored[at..], &mut logical[place..], len));
    }

    /// Padding becomes zero.
    pub fn write(&self, logical: &[u8], stored: &mut [u8]) {
        if stored.len() != logical.len() {
            stored.fill(0);
        }
        self.for_each_run(|at, place, len| copy_run(&logical[place..], &mut stored[at..], len));
    }

    /// The whole blocks and the ragged last one, for a device that copies strided views.
    pub fn parts(&self) -> Vec<Part> {
        let (dims, plain) = (self.logical.shape(), row_major(self.logical.shape(), 1));
        let steps = |axes: &[Axis]| -> Shape { axes.iter().map(|axis| axis.outer).collect() };
        let whole = Part {
            dims: dims.iter().copied().collect(),
            logical: (0, steps(&plain)),
            stored: (0, steps(&self.axes)),
        };
        let Some(split) = self.axes.iter().position(|axis| axis.block > 1) else {
            return vec![whole];
        };
        let (Axis { block, outer, .. }, step) = (self.axes[split], plain[split].outer);
        let part = |first: usize, blocks: usize, width: usize| {
            let Part { mut dims, logical: (_, mut logical), stored: (_, mut stored) } = whole;
            (dims[split], logical[split]) = (blocks, step * block);
            dims.insert(split + 1, width);
            logical.insert(split + 1, step);
            stored.insert(split + 1, 1);
            Part { dims, logical: (first * block * step, logical), stored: (first * outer, stored) }
        };
        let (full, rest) = (dims[split] / block, dims[split] % block);
        let parts = [part(0, full, block), part(full, 1, rest)];
        parts.into_iter().filter(|part| !part.dims.contains(&0)).collect()
    }

    /// Calls `copy` with the stored and the logical offset, and the length, of each run of bytes.
    #[inline]
    fn for_each_run(&self, mut copy: impl FnMut(usize, usize, usize)) {
        const ROWS_AT_ONCE: usize = 256;
        const BLOCKS_AT_ONCE: usize = 8;
        let (shape, item) = (self.logical.shape(), self.logical.dtype().size());
        if self.logical.bytes() == 0 {
            return;
        }
        let outer = shape.len().saturating_sub(2);
        let single = (Axis::plain(1, 0), 1);
        let mut last = self.axes.iter().copied().zip(shape.iter().copied()).rev();
        let ((columns, width), (rows, height)) =
            (last.next().unwrap_or(single), last.next().unwrap_or(single));
        let is_dense = (columns.block, columns.outer) == (1, 1);
        let columns = if is_dense { Axis::blocked(1, width, 0) } else { columns };
        let blocks = width.div_ceil(columns.block);
        for matrix in 0..shape[..outer].iter().product() {
            let (mut rest, mut origin) = (matrix, 0);
            for (axis, length) in self.axes.iter().zip(&shape[..outer]).rev() {
                (origin, rest) = (origin + axis.offset(rest % length), rest / length);
            }
            // A patch at a time, so that both sides use whole cache lines and few pages.
            for top in (0..height).step_by(ROWS_AT_ONCE) {
                for first in (0..blocks).step_by(BLOCKS_AT_ONCE) {
                    for row in top..height.min(top + ROWS_AT_ONCE) {
                        let (at, place) =
                            (origin + row * rows.outer, (matrix * height + row) * width);
                        for block in first..blocks.min(first + BLOCKS_AT_ONCE) {
                            let left = block * columns.block;
                            let len = columns.block.min(width - left) * item;
                            copy((at + block * columns.outer) * item, (place + left) * item, len);
                        }
                    }
                }
            }
        }
    }
}

/// The usual lengths become single moves.
#[inline(always)]
fn copy_run(source: &[u8], target: &mut [u8], len: usize) {
    match len {
        32 => target[..32].copy_from_slice(&source[..32]),
        64 => target[..64].copy_from_slice(&source[..64]),
        2 => target[..2].copy_from_slice(&source[..2]),
        4 => target[..4].copy_from_slice(&source[..4]),
        _ => target[..len].copy_from_slice(&source[..len]),
    }
}

/// The row-major tensor behind `stored`. With no logical shape given or known, padding stays.
pub fn to_logical(
    desc: &TensorDesc,
    stored: &[u8],
    shape: Option<&[usize]>,
) -> Result<(TensorDesc, HostBuffer)> {
    ensure!(stored.len() == desc.bytes(), "{} bytes are not a {desc}", stored.len());
    let layout = Layout::of(desc, shape)?;
    let mut out = HostBuffer::zeroed(layout.logical.bytes())?;
    layout.read(stored, &mut out);
    Ok((layout.logical, out))
}

/// The row-major tensor `desc` in `format`.
pub fn to_stored(
    desc: &TensorDesc,
    logical: &[u8],
    format: Format,
) -> Result<(TensorDesc, HostBuffer)> {
    ensure!(logical.len() == desc.bytes(), "{} bytes are not a {desc}", logical.len());
    let stored = stored_desc(desc.dtype(), desc.shape(), format)?;
    let mut out = HostBuffer::zeroed(stored.bytes())?;
    if !out.is_empty() {
        Layout::of(&stored, None)?.write(logical, &mut out);
    }
    Ok((stored, out))
}
