//! The planner's arithmetic, for `ascend_runner.memory`.

use ar_core::ensure;
use ar_plan::Lifetimes;
use pyo3::prelude::*;

use crate::arguments::{self, Object, extract, unexpected};
use crate::error::Result;

fn items<'py>(given: &Object<'py>, what: &str) -> Result<Vec<Object<'py>>> {
    let iterator = given.try_iter().map_err(|_| unexpected(given, what, "a sequence"))?;
    Ok(iterator.collect::<PyResult<_>>()?)
}

/// Round `size` up to a multiple of 512 bytes.
#[pyfunction]
pub fn align(size: &Object) -> Result<usize> {
    Ok(ar_plan::align(arguments::size(size, "size")?)?)
}

/// Where each stream's scratch memory starts, given what each one needs.
#[pyfunction]
pub fn stream_offsets(sizes: &Object) -> Result<Vec<usize>> {
    let sizes = items(sizes, "sizes")?.into_iter().map(|size| arguments::size(&size, "size"));
    Ok(ar_plan::stream_offsets(&sizes.collect::<Result<Vec<_>>>()?)?.0)
}

/// Give each `(lower, upper, size)`, alive over `[lower, upper)`, an offset at which it overlaps no
/// buffer that is alive with it. Sizes are used as given. `seconds` allows a longer search.
#[pyfunction]
#[pyo3(signature = (buffers, seconds=None))]
pub fn pack(buffers: &Object, seconds: Option<&Object>) -> Result<Vec<usize>> {
    let patience = seconds.map(|seconds| arguments::seconds(seconds, "seconds")).transpose()?;
    let mut lifetimes = Lifetimes::new(1);
    let mut place = |(index, buffer): (usize, &Object)| -> Result<_> {
        let expected = "(lower, upper, size) as integers, none negative";
        let [lower, upper, size] = extract(buffer, &format!("buffer {index}"), expected)?;
        ensure!(
            lower <= upper,
            "buffer {index}: its life ends at {upper}, before it starts at {lower}"
        );
        // A buffer with no life or no bytes overlaps nothing.
        Ok((lower < upper && size > 0)
            .then(|| lifetimes.add(size, 0, lower, [upper]))
            .transpose()?)
    };
    let numbers = items(buffers, "buffers")?
        .iter()
        .enumerate()
        .map(&mut place)
        .collect::<Result<Vec<_>>>()?;
    let offsets = buffers.py().detach(|| lifetimes.pack(patience)).offsets;
    Ok(numbers.into_iter().map(|number| number.map_or(0, |number| offsets[number])).collect())
}
