//! Reads tensors a box at a time, in logical order, so that memory does not grow with their size.

use std::cell::Cell;
use std::sync::Mutex;

use ar_core::layout::Layout;
use ar_core::sync::lock;
use ar_core::{DType, Format, HostBuffer, Result, Shape, TensorDesc};
use ar_formats::stored::{Span, Stored};
use rayon::prelude::*;

use crate::Progress;

/// Elements in a tile: what stays in the second-level cache, or more to spare reads of short rows.
const FLAT_TILE: usize = 1 << 16;
const BOX_TILE: usize = 1 << 18;

/// A tensor's bytes, and where each logical element is among them.
#[derive(Clone)]
pub(crate) struct Readable<'a> {
    pub data: &'a Span,
    pub layout: Layout,
}

impl<'a> Readable<'a> {
    /// With its format undone, for that logical shape or else for the best known.
    pub fn of(stored: &'a Stored, shape: Option<&[usize]>) -> Result<Self> {
        let (data, own) = (Self::as_stored(stored)?.data, stored.unblocked_shape());
        Ok(Self { data, layout: Layout::of(&stored.desc()?, shape.or(own.as_deref()))? })
    }

    /// In its stored shape, with any padding.
    pub fn as_stored(stored: &'a Stored) -> Result<Self> {
        let data = stored.span()?;
        Ok(Self { data, layout: Layout::of(&stored.desc()?.in_format(Format::ND, None), None)? })
    }

    pub fn dtype(&self) -> DType {
        self.layout.logical().dtype()
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.logical().shape()
    }
}

pub(crate) struct Tile<'a> {
    shape: &'a [usize],
    origin: Shape,
    extent: Shape,
}

/// The position along each axis of the element that is `flat` in row-major order.
pub(crate) fn unravel(mut flat: usize, shape: &[usize]) -> Shape {
    let mut index: Shape = shape.iter().map(|_| 0).collect();
    for (at, &length) in index.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % length, flat / length);
    }
    index
}

impl Tile<'_> {
    /// From an element's place in the tile to its row-major place in the tensor.
    pub fn place_of(&self, local: usize) -> usize {
        let index = unravel(local, &self.extent);
        (0..index.len())
            .fold(0, |flat, axis| flat * self.shape[axis] + self.origin[axis] + index[axis])
    }

    /// How many elements in a row are neighbours in the tensor too.
    pub fn width(&self) -> usize {
        self.extent.last().copied().unwrap_or(1)
    }
}

thread_local! {
    static BUFFERS: Cell<Vec<Vec<u64>>> = const { Cell::new(Vec::new()) };
}

fn resized(buffer: &mut Vec<u64>, bytes: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(bytes.div_ceil(8)), 0);
    &mut bytemuck::cast_slice_mut(buffer)[..bytes]
}

/// Halves the longest axis until a tile is small, keeping to whole blocks.
fn tile_extent(layouts: &[Layout], limit: usize) -> Shape {
    let mut extent: Shape = layouts[0].logical().shape().iter().copied().collect();
    let grain = |axis| {
        layouts
            .iter()
            .map(|layout| layout.grain(axis))
            .fold(1, |a: usize, b| if a.is_multiple_of(b) { a } else { a.saturating_mul(b) })
    };
    while extent.iter().product::<usize>() > limit {
        let halved = |axis: usize| extent[axis].div_ceil(2).next_multiple_of(grain(axis));
        let splittable = (0..extent.len()).rev().filter(|&axis| halved(axis) < extent[axis]);
        let Some(axis) = splittable.max_by_key(|&axis| extent[axis]) else { break };
        extent[axis] = halved(axis);
    }
    extent
}

/// Folds `visit` of each tile, in an order that does not depend on the threads. The sources have
/// one logical shape, and `visit` gets the tile's row-major bytes from each.
pub(crate) fn fold<const N: usize, T: Default + Send>(
    sources: [&Readable; N],
    progress: &Progress,
    visit: impl Fn(&Tile, [&[u8]; N]) -> T + Sync,
    merge: impl Fn(T, T) -> T,
) -> Result<T> {
    /// Tiles whose results are held at once.
    const BATCH: usize = 256;
    let count = sources[0].layout.logical().elements();
    if count == 0 {
        return Ok(T::default());
    }
    let is_flat = sources.iter().all(|source| source.layout.is_row_major());
    let layout = |source: &&Readable| match is_flat {
        true => Layout::of(&TensorDesc::new(source.dtype(), &[count])?, None),
        false => Ok(source.layout.clone()),
    };
    let layouts = sources.iter().map(layout).collect::<Result<Vec<_>>>()?;
    let readers = sources.iter().map(|source| source.data.open()).collect::<Result<Vec<_>>>()?;
    let (shape, full) = (
        layouts[0].logical().shape(),
        tile_extent(&layouts, if is_flat { FLAT_TILE } else { BOX_TILE }),
    );
    let grid: Shape =
        shape.iter().zip(&full).map(|(length, &step)| length.div_ceil(step)).collect();

    let work = |number: usize| {
        let origin: Shape =
            unravel(number, &grid).iter().zip(&full).map(|(at, step)| at * step).collect();
        let extent: Shape =
            (0..shape.len()).map(|axis| full[axis].min(shape[axis] - origin[axis])).collect();
        let (mut buffers, elements) = (BUFFERS.take(), extent.iter().product());
        progress.advance(elements)?;
        buffers.resize(buffers.len().max(N + 1), Vec::new());
        let (spare, own) = buffers.split_first_mut().expect("there are several");
        let mut tiles = [&[][..]; N];
        for (index, buffer) in own.iter_mut().enumerate().take(N) {
            let (window, item) =
                (layouts[index].window(&origin, &extent)?, sources[index].dtype().size());
            let fetch = |bytes: &mut [u8]| {
                let mut pieces = bytes.chunks_mut(window.span * item).zip(&window.starts);
                pieces.try_for_each(|(piece, start)| readers[index].read_at(start * item, piece))
            };
            let logical = resized(buffer, elements * item);
            if window.layout.is_row_major() && window.span * window.starts.len() == elements {
                fetch(logical)?;
            } else {
                let stored = resized(spare, window.span * window.starts.len() * item);
                fetch(stored)?;
                window.layout.read(stored, logical);
            }
            tiles[index] = logical;
        }
        let result = visit(&Tile { shape, origin, extent }, tiles);
        BUFFERS.set(buffers);
        Ok(result)
    };
    let tiles: usize = grid.iter().product();
    if tiles == 1 {
        return work(0);
    }
    (0..tiles).step_by(BATCH).try_fold(T::default(), |total, first| {
        let parts: Result<Vec<_>> =
            (first..tiles.min(first + BATCH)).into_par_iter().map(work).collect();
        Ok(parts?.into_iter().fold(total, &merge))
    })
}

/// A tensor with its format undone, which needs no second copy of it in memory.
pub fn read_logical(
    stored: &Stored,
    shape: Option<&[usize]>,
    progress: &Progress,
) -> Result<(TensorDesc, HostBuffer)> {
    let source = Readable::of(stored, shape)?;
    let (desc, item) = (*source.layout.logical(), source.dtype().size());
    let mut bytes = HostBuffer::zeroed(desc.bytes())?;
    let whole = Mutex::new(&mut *bytes);
    let put = |tile: &Tile, [piece]: [&[u8]; 1]| {
        let mut whole = lock(&whole);
        for (number, row) in piece.chunks(tile.width() * item).enumerate() {
            whole[tile.place_of(number * tile.width()) * item..][..row.len()].copy_from_slice(row);
        }
    };
    fold([&source], progress, put, |(), ()| ())?;
    Ok((desc, bytes))
}
