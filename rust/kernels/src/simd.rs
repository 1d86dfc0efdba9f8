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
