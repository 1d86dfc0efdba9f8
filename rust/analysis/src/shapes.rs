//! Brings two stored tensors into one logical shape.

use ar_core::{Format, Shape};
use ar_formats::stored::Stored;

use crate::summary::elements;
use crate::tiles::Readable;

/// How a plain format's axes are ordered so that channels come second, as in the blocked ones.
fn channels_second(stored: &Stored) -> Option<&'static [usize]> {
    match (stored.format, stored.dims.len()) {
        (Format::NHWC, 4) => Some(&[0, 3, 1, 2]),
        (Format::HWCN, 4) => Some(&[3, 2, 0, 1]),
        (Format::NDHWC, 5) => Some(&[0, 4, 1, 2, 3]),
        _ => None,
    }
}

/// ATB spells an NZ matrix with a batch of one, and GE with none.
fn as_matrix(stored: &Stored) -> Option<[usize; 2]> {
    let [1, c1, rows, c0] = stored.dims[..] else { return None };
    stored.format.is_fractal_nz().then_some([rows, c1.checked_mul(c0)?])
}

/// Both tensors in one logical shape, or `None` if there is none that suits both.
pub(crate) fn in_common_shape<'a>(pair: [&'a Stored; 2]) -> Option<[Readable<'a>; 2]> {
    // ND says nothing about the order of its axes, so it is not one to convert to.
    let names_axes =
        pair[0].format != pair[1].format && pair.iter().all(|x| x.format != Format::ND);
    let read =
        |stored: &'a Stored, shape: Option<&[usize]>, reorder: bool| match channels_second(stored)
            .filter(|_| reorder)
        {
            Some(order) => Readable::of(stored, None)
                .and_then(|x| Ok(Readable { layout: x.layout.permuted(order)?, ..x }))
                .ok(),
            None => Readable::of(
                stored,
                stored.logical.as_deref().filter(|_| !stored.format.is_plain()).or(shape),
            )
            .ok(),
        };
    // A side that knows its logical shape goes first, and says how much of the other is padding.
    let knows = |side: &usize| pair[*side].format.is_plain() || pair[*side].logical.is_some();
    let mut leaders =
        (0..2).filter(knows).chain((0..2).filter(|side| !knows(side) && !knows(&(1 - side))));
    let converted = leaders.find_map(|leader| {
        let readings = [(None, names_axes), (None, false), (as_matrix(pair[leader]), false)];
        readings.into_iter().find_map(|(shape, reorder)| {
            let first = read(pair[leader], shape.as_ref().map(|x| &x[..]), reorder)?;
            let second = read(pair[1 - leader], Some(first.shape()), reorder)
                .filter(|x| x.shape() == first.shape())?;
            Some(if leader == 0 { [first, second] } else { [second, first] })
        })
    });
    let is_alike = (pair[0].format, pair[0].dims) == (pair[1].format, pair[1].dims);
    let as_stored =
        || Some([Readable::as_stored(pair[0]).ok()?, Readable::as_stored(pair[1]).ok()?]);
    converted.or_else(|| (is_alike && !(0..2).all(|side| knows(&side))).then(as_stored)?)
}

/// For tensors with no data to convert: whether their stored shapes could hold the same one.
pub(crate) fn shapes_may_agree([golden, target]: [&Stored; 2]) -> bool {
    let fits = |blocked: &Stored, plain: &Stored| {
        blocked
            .desc()
            .is_ok_and(|desc| ar_core::layout::Layout::of(&desc, Some(&plain.dims)).is_ok())
    };
    match (golden.format.is_plain(), target.format.is_plain()) {
        _ if golden.dims == target.dims => true,
        (true, false) if target.format.is_fractal_nz() => fits(target, golden),
        (false, true) if golden.format.is_fractal_nz() => fits(golden, target),
        (false, false) if golden.format == target.format => {
            elements(&golden.dims) == elements(&target.dims)
        }
        _ => {
            golden.format != target.format
                && (![golden, target].iter().all(|x| x.format.is_plain())
                    || elements(&golden.dims) == elements(&target.dims))
        }
    }
}

/// Its lengths with channels second, if its format names each of its axes.
fn named_lengths(stored: &Stored) -> Option<Shape> {
    let is_named = stored.format.is_plain() && stored.format != Format::ND;
    let reordered = |order: &[usize]| order.iter().map(|&axis| stored.dims[axis]).collect();
    (is_named && stored.format.to_string().len() == stored.dims.len())
        .then(|| channels_second(stored).map_or(stored.dims, reordered))
}

/// Whether the formats say that the tensors have different shapes, whatever their bytes are.
pub(crate) fn named_axes_disagree(pair: [&Stored; 2]) -> bool {
    matches!(pair.map(named_lengths), [Some(a), Some(b)] if a != b)
}

/// Whether both name the order of their axes, differently, in a way that cannot be acted on.
pub(crate) fn labels_are_ignored(pair: [&Stored; 2]) -> bool {
    pair[0].format != pair[1].format
        && pair.iter().all(|x| x.format.is_plain() && x.format != Format::ND)
        && pair.iter().any(|x| named_lengths(x).is_none())
}
