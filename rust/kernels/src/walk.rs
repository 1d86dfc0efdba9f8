use std::ops::Range;

const MAX_AXES: usize = 8;

#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    length: usize,
    strides: [isize; N],
}

/// Visits a row-major output in runs, giving the matching position in each of `N` strided inputs.
#[derive(Clone)]
pub struct Walk<const N: usize> {
    starts: [usize; N],
    inner: Axis<N>,
    /// Innermost first.
    outer: Vec<Axis<N>>,
}

impl<const N: usize> Walk<N> {
    /// `axes` gives each output axis's length and its stride in every input, innermost first.
    pub fn new(starts: [usize; N], axes: impl IntoIterator<Item = (usize, [isize; N])>) -> Self {
        let mut walk =
            Self { starts, inner: Axis { length: 1, strides: [1; N] }, outer: Vec::new() };
        for (length, strides) in axes.into_iter().filter(|&(length, _)| length != 1) {
            let last = walk.outer.last_mut().unwrap_or(&mut walk.inner);
            if last.length == 1 {
                *last = Axis { length, strides };
            } else if last.strides.map(|stride| stride * last.length as isize) == strides {
                last.length *= length;
            } else {
                walk.outer.push(Axis { length, strides });
            }
        }
        assert!(walk.outer.len() < MAX_AXES, "too many axes");
        walk
    }

    /// Row-major inputs that broadcast to `shape`.
    pub fn broadcast(shape: &[usize], inputs: [&[usize]; N]) -> Self {
        let mut spans = [1; N];
        let axis = |(back, &length)| {
            let stride = |input: usize| match inputs[input].iter().rev().nth(back) {
                None | Some(1) => 0,
                Some(&own) => {
                    let stride = spans[input];
                    spans[input] *= own as isize;
                    stride
                }
            };
            (length, std::array::from_fn(stride))
        };
        Self::new([0; N], shape.iter().rev().enumerate().map(axis))
    }

    /// Each input's stride within a run.
    pub fn steps(&self) -> [isize; N] {
        self.inner.strides
    }

    /// Where each input is at flat output position `index`.
    pub fn locate(&self, index: usize) -> [usize; N] {
        let mut found = self.starts;
        self.for_each_run(index..index + 1, |_, at| found = at);
        found
    }

    /// Calls `body` for each run in `range` with its place in `range` and its start in each input.
    #[inline]
    pub fn for_each_run(
        &self,
        range: Range<usize>,
        mut body: impl FnMut(Range<usize>, [usize; N]),
    ) {
        let advance = |at: [usize; N], axis: &Axis<N>, count: isize| {
            std::array::from_fn(|input| at[input].wrapping_add_signed(axis.strides[input] * count))
        };
        if range.is_empty() {
            return;
        } else if self.outer.is_empty() {
            return body(0..range.len(), advance(self.starts, &self.inner, range.start as isize));
        }
        let (mut rest, mut column) =
            (range.start / self.inner.length, range.start % self.inner.length);
        let (mut counters, mut row) = ([0; MAX_AXES], self.starts);
        for (counter, axis) in counters.iter_mut().zip(&self.outer) {
            (*counter, rest) = (rest % axis.length, rest / axis.length);
            row = advance(row, axis, *counter as isize);
        }
        let mut done = 0;
        while done < range.len() {
            let count = (self.inner.length - column).min(range.len() - done);
            body(done..done + count, advance(row, &self.inner, column as isize));
            (done, column) = (done + count, 0);
            for (counter, axis) in counters.iter_mut().zip(&self.outer) {
                *counter += 1;
                if *counter < axis.length {
                    row = advance(row, axis, 1);
                    break;
                }
                (*counter, row) = (0, advance(row, axis, 1 - axis.length as isize));
            }
        }
    }
}
