//! The store's keys and per-key results, as Python has them.

use crate::call::store_exception;
use kvferry_store::ErrorKind;
use pyo3::{
    IntoPyObjectExt,
    exceptions::PyTypeError,
    prelude::*,
    pybacked::{PyBackedBytes, PyBackedStr},
    types::{PyBytes, PyList, PyString},
};

pub(crate) enum Key {
    Text(PyBackedStr),
    Bytes(PyBackedBytes),
}

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(key: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let key = match key.is_instance_of::<PyString>() {
            true => key.extract().map(Self::Text).ok(),
            false => key.extract().map(Self::Bytes).ok(),
        };
        key.ok_or_else(|| PyTypeError::new_err("a key must be bytes, or text that UTF-8 can hold"))
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// A sequence. Unlike a `Vec`, it does not allocate in advance for the length that Python claims.
pub(crate) struct Many<T>(pub(crate) Vec<T>);

impl<'py, T: FromPyObjectOwned<'py, Error = PyErr>> FromPyObject<'_, 'py> for Many<T> {
    type Error = PyErr;

    fn extract(sequence: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(list) = sequence.cast_exact::<PyList>() {
            return list.iter().map(|item| item.extract()).collect::<PyResult<_>>().map(Self);
        }
        if sequence.is_instance_of::<PyString>() || sequence.is_instance_of::<PyBytes>() {
            return Err(PyTypeError::new_err("expected a list, and not a single key"));
        }
        let items = sequence.try_iter()?.take(sequence.len()?);
        items.map(|item| item?.extract()).collect::<PyResult<_>>().map(Self)
    }
}

/// For each key its value, `None` for a miss, or an exception that is not raised.
pub(crate) fn outcomes<'py, T: IntoPyObject<'py>>(
    py: Python<'py>,
    results: impl IntoIterator<Item = kvferry_store::Result<T>>,
) -> PyResult<Vec<Py<PyAny>>> {
    let convert = |result: kvferry_store::Result<T>| match result {
        Ok(value) => value.into_py_any(py),
        Err(error) if error.kind() == ErrorKind::Missing => Ok(py.None()),
        Err(error) => Ok(store_exception(py, &error).into_value(py).into_any()),
    };
    results.into_iter().map(convert).collect()
}
