//! Where in a tensor the differences are.

use ar_core::Result;
use ar_formats::stored::{Element, Stored};
use serde::Serialize;

use crate::Progress;
use crate::shapes::in_common_shape;
use crate::tiles::{self, Tile};
use crate::values::{parts, widened};

const MAX_ROWS: usize = 32;
const MAX_COLUMNS: usize = 64;

/// The tensor as a matrix, with its last axis across, in a grid of cells.
#[derive(Debug, Serialize)]
pub struct HeatMap {
    /// The matrix's rows and columns, and the grid's.
    size: [usize; 2],
    grid: [usize; 2],
    /// Row by row, each cell's worst error as a multiple of what is allowed.
    cells: Vec<f32>,
}

impl HeatMap {
    pub(crate) fn between(
        pair: [&Stored; 2],
        [rtol, atol]: [f64; 2],
        progress: &Progress,
    ) -> Result<Option<Self>> {
        let are_numbers = pair.iter().all(|stored| matches!(stored.element, Element::Known(_)));
        let Some([golden, target]) = in_common_shape(pair).filter(|_| are_numbers) else {
            return Ok(None);
        };
        let (columns, count) =
            (golden.shape().last().map_or(1, |&n| n.max(1)), golden.layout.logical().elements());
        let (size, parts) = ([count / columns, columns], parts(golden.dtype()));
        let grid = [size[0].min(MAX_ROWS), size[1].min(MAX_COLUMNS)];
        let cell_along = |axis: usize, at: usize| {
            (at as u128 * grid[axis] as u128 / size[axis] as u128) as usize
        };
        let of_tile = |tile: &Tile, [g, t]: [&[u8]; 2]| {
            let mut cells = vec![0f32; grid[0] * grid[1]];
            let (g, t) = (widened::<f64>(golden.dtype(), g), widened::<f64>(target.dtype(), t));
            // A stretch of a row at a time, which lies within one cell.
            let mut local = 0;
            while local * parts < g.len() {
                let place = tile.place_of(local);
                let (row, column) = (place / columns, place % columns);
                let across = cell_along(1, column);
                let cell_end =
                    ((across as u128 + 1) * columns as u128).div_ceil(grid[1] as u128) as usize;
                let len = (cell_end - column).min(tile.width() - local % tile.width());
                let cell = &mut cells[cell_along(0, row) * grid[1] + across];
                let stretch = local * parts..(local + len) * parts;
                for (&g, &t) in g[stretch.clone()].iter().zip(&t[stretch]) {
                    let is_same = g == t || (g.is_nan() && t.is_nan());
                    // `min` turns a NaN into the largest number too.
                    let usage = (((t - g).abs() / (atol + rtol * g.abs())) as f32).min(f32::MAX);
                    *cell = cell.max(if is_same { 0.0 } else { usage });
                }
                local += len;
            }
            cells
        };
        let merge = |all: Vec<f32>, mut part: Vec<f32>| {
            part.iter_mut().zip(all).for_each(|(cell, earlier)| *cell = cell.max(earlier));
            part
        };
        Ok(Some(Self {
            size,
            grid,
            cells: tiles::fold([&golden, &target], progress, of_tile, merge)?,
        }))
    }
}
