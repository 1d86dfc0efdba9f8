//! Reductions. They combine pairwise, so rounding error grows with the logarithm of the length.

use crate::element::BLOCK;
use crate::elementwise::zip;
use crate::parallel::{for_each_piece, for_each_row, join};
use crate::simd::fold;
use crate::{Element, Number};

/// The longest stretch that is combined in lanes rather than by halving.
const LEAF: usize = BLOCK;
const LEAF_ROWS: usize = 32;

/// An associative way to combine two numbers.
pub trait Combine<W: Number> {
    const IDENTITY: W;
    fn combine(a: W, b: W) -> W;
}

macro_rules! combiners {
    ($($name:ident: $identity:ident, $method:ident;)+) => {$(
        pub struct $name;

        impl<W: Number> Combine<W> for $name {
            const IDENTITY: W = W::$identity;

            #[inline(always)]
            fn combine(a: W, b: W) -> W {
                a.$method(b)
            }
        }
    )+};
}

combiners! {
    Sum: ZERO, plus;
    Product: ONE, times;
    Max: LOWEST, larger;
    Min: HIGHEST, smaller;
}

/// Combines `leaf` of each short stretch of `xs`.
pub(crate) fn pairwise<T: Element, C: Combine<T::Wide>>(
    xs: &[T],
    leaf: &(impl Fn(&[T::Wide]) -> T::Wide + Sync),
) -> T::Wide {
    if xs.len() <= LEAF {
        return T::read(xs, leaf);
    }
    let (left, right) = xs.split_at((xs.len() / 2).next_multiple_of(LEAF));
    let (left, right) =
        join(xs.len(), || pairwise::<T, C>(left, leaf), || pairwise::<T, C>(right, leaf));
    C::combine(left, right)
}

/// Combines `term` of every element.
pub(crate) fn total<T: Element, C: Combine<T::Wide>>(
    xs: &[T],
    term: impl Fn(T::Wide) -> T::Wide + Sync,
) -> T::Wide {
    pairwise::<T, C>(xs, &|xs| fold(xs, C::IDENTITY, &term, C::combine))
}

/// Combines the first `out.len()` columns of `rows` rows that lie `stride` apart.
fn columns<T: Element, C: Combine<T::Wide>>(
    xs: &[T],
    rows: usize,
    stride: usize,
    out: &mut [T::Wide],
) {
    let (mut first, mut second) = ([C::IDENTITY; BLOCK], [C::IDENTITY; BLOCK]);
    let (mut so_far, mut next) = (&mut first[..out.len()], &mut second[..out.len()]);
    if rows > LEAF_ROWS {
        let half = rows / 2;
        join(
            rows * out.len(),
            || columns::<T, C>(xs, half, stride, so_far),
            || columns::<T, C>(&xs[half * stride..], rows - half, stride, next),
        );
        return zip(so_far, next, out, C::combine);
    }
    for row in 0..rows {
        T::read(&xs[row * stride..][..out.len()], |row| zip(so_far, row, next, C::combine));
        std::mem::swap(&mut so_far, &mut next);
    }
    out.copy_from_slice(so_far);
}

/// Reduces the middle axis of `[outer, length, inner]`, then applies `finish` to each result.
pub fn reduce<T: Element, C: Combine<T::Wide>>(
    xs: &[T],
    length: usize,
    inner: usize,
    out: &mut [T],
    finish: &(dyn Fn(T::Wide) -> T::Wide + Sync),
) {
    if length == 0 {
        return out.fill(T::from_wide(finish(C::IDENTITY)));
    } else if inner == 1 {
        return for_each_row(out, 1, length, |row, out| {
            out[0] = T::from_wide(finish(total::<T, C>(&xs[row * length..][..length], |x| x)));
        });
    }
    for_each_row(out, inner, length * inner, |outer, out| {
        for_each_piece(out, BLOCK, length * BLOCK, |start, out| {
            for (column, out) in (start..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
                T::write(out, |out| {
                    columns::<T, C>(&xs[outer * length * inner + column..], length, inner, out);
                    out.iter_mut().for_each(|total| *total = finish(*total));
                });
            }
        });
    });
}

/// For each row of `length`, the position of the first element that `C` picks. A NaN wins.
pub fn position<T: Element, C: Combine<T::Wide>>(xs: &[T], length: usize, out: &mut [i64]) {
    for_each_row(out, 1, length, |row, out| {
        let row = &xs[row * length..][..length];
        let picked = total::<T, C>(row, |x| x);
        let is_picked = |x: &T| x.to_wide() == picked || x.to_wide().is_nan();
        out[0] = row.iter().position(is_picked).unwrap_or(0) as i64;
    });
}
