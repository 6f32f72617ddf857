//! Reading objects: whole, into new `bytes`, or in ranges.

use crate::{
    blocks::{Words, pair_up, spans},
    call::{call_store, invalid},
    keys::outcomes,
    store::check_raw,
};
use kvferry::{LocalAddr, Span};
use kvferry_store::Fragment;
use pyo3::{ffi, prelude::*};
use std::{ptr, sync::Arc};

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Reading {
    pub(crate) reading: kvferry_store::Reading,
    pub(crate) key_count: usize,
    pub(crate) engine: Arc<kvferry::Engine>,
}

#[pymethods]
impl Reading {
    fn lens(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        outcomes(py, (0..self.key_count).map(|object| self.reading.len_of(object)))
    }

    fn is_expired(&self) -> bool {
        self.reading.is_expired()
    }

    /// Gives the length of each fragment that arrived.
    fn read(
        &self,
        py: Python<'_>,
        objects: Words,
        offsets: Words,
        starts: Words,
        lens: Words,
        is_raw: bool,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let fragments = fragments(py, objects, offsets, starts, lens)?;
        check_raw(py, &self.engine, is_raw, fragments.iter().map(|it| &it.destination))?;
        // SAFETY: the application answers for the memory.
        let results = call_store(py, || unsafe { self.reading.read(&fragments) })?;
        lens_of(py, results, &fragments)
    }
}

pub(crate) fn fragments(
    py: Python<'_>,
    objects: Words,
    offsets: Words,
    starts: Words,
    lens: Words,
) -> PyResult<Vec<Fragment>> {
    let buffers = spans(py, starts, lens)?;
    pair_up(py, (objects.0.len(), "keys"), (buffers.len(), "buffers"))?;
    pair_up(py, (offsets.0.len(), "offsets"), (buffers.len(), "buffers"))?;
    let all = objects.0.iter().zip(offsets.0).zip(buffers);
    Ok(all
        .map(|((object, offset), buffer)| Fragment::new(object.to_usize(), offset.0, buffer))
        .collect())
}

/// The length of each fragment that has moved.
pub(crate) fn lens_of(
    py: Python<'_>,
    results: Vec<kvferry_store::Result<()>>,
    fragments: &[Fragment],
) -> PyResult<Vec<Py<PyAny>>> {
    outcomes(
        py,
        results.into_iter().zip(fragments).map(|(result, it)| result.map(|()| it.destination.len)),
    )
}

/// Reads each object into `bytes`. An object that would bring the total above `len_max` is an
/// error.
pub(crate) fn into_bytes(
    py: Python<'_>,
    reading: Reading,
    len_max: u64,
) -> PyResult<Vec<Py<PyAny>>> {
    let Reading { reading, key_count, .. } = reading;
    let (mut values, mut fragments, mut room) = (Vec::new(), Vec::new(), len_max);
    for object in 0..key_count {
        let len = reading.len_of(object).unwrap_or(0);
        let fits = len <= room;
        let (value, destination) = blank_bytes(py, if fits { len } else { 0 })?;
        room -= destination.len;
        let excess = || {
            invalid(
                py,
                format!("with {len} bytes more, the call exceeds local_buffer_size, {len_max}"),
            )
        };
        values.push(if fits { value } else { excess().into_value(py).into_bound(py).into_any() });
        fragments.push(Fragment::new(object, 0, destination));
    }
    // SAFETY: the destinations are those of `values`, which Python has not seen.
    let results = call_store(py, move || unsafe { reading.read(&fragments) })?;
    outcomes(py, results.into_iter().zip(values).map(|(it, value)| it.map(|()| value)))
}

/// A `bytes` whose contents are yet to be written, which saves zeroing them under the GIL.
fn blank_bytes(py: Python<'_>, len: u64) -> PyResult<(Bound<'_, PyAny>, Span)> {
    // SAFETY: a null source asks for blank contents, and the result is a new reference or null.
    let bytes = unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyBytes_FromStringAndSize(ptr::null(), len.try_into()?),
        )
    }?;
    // SAFETY: the object was just made as a `bytes`.
    let start = unsafe { ffi::PyBytes_AsString(bytes.as_ptr()) };
    Ok((bytes, Span::new(LocalAddr::of(start).0, len)))
}
