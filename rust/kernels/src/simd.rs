use rten_simd::{Isa, SimdOp};

/// Runs `body` compiled for the widest instruction set that this processor has.
///
/// Only inlined code is compiled that way, so `body` must be marked `#[inline(always)]`.
#[inline]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    struct Body<F>(F);

    impl<R, F: FnOnce() -> R> SimdOp for Body<F> {
        type Output = R;

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) -> R {
            (self.0)()
        }
    }

    Body(body).dispatch()
}

const LANES: usize = 32;

/// Combines `term` of each element in independent lanes, an order that compilers can vectorise.
#[inline]
pub(crate) fn fold<T: Copy>(
    xs: &[T],
    identity: T,
    term: impl Fn(T) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    vectorized(
        #[inline(always)]
        || {
            let (chunks, tail) = xs.as_chunks::<LANES>();
            let rest = tail.iter().fold(identity, |total, &x| combine(total, term(x)));
            if chunks.is_empty() {
                return rest;
            }
            let mut lanes = [identity; LANES];
            for chunk in chunks {
                for (lane, &x) in lanes.iter_mut().zip(chunk) {
                    *lane = combine(*lane, term(x));
                }
            }
            lanes.into_iter().fold(rest, &combine)
        },
    )
}

#[inline]
pub fn map<T: Copy, U>(xs: &[T], out: &mut [U], function: impl Fn(T) -> U) {
    vectorized(
        #[inline(always)]
        || out.iter_mut().zip(xs).for_each(|(out, &x)| *out = function(x)),
    );
}

/// Covers `0..$len` with pieces of a constant length `$N`, which start at `$at` and may overlap.
/// For short rows, that beats a loop with a remainder.
macro_rules! in_pieces {
    ($len:expr, $at:ident, $N:ident, $body:block) => {{
        let len: usize = $len;
        if len >= 8 {
            const $N: usize = 8;
            for start in (0..len).step_by($N) {
                let $at = start.min(len - $N);
                $body
            }
        } else if len >= 4 {
            const $N: usize = 4;
            for $at in [0, len - $N] $body
        } else {
            const $N: usize = 1;
            for $at in 0..len $body
        }
    }};
}
pub(crate) use in_pieces;

/// The `N` elements from `at` on.
#[inline(always)]
pub(crate) fn piece<const N: usize>(xs: &[f32], at: usize) -> [f32; N] {
    *xs[at..].first_chunk().expect("the piece lies inside")
}
