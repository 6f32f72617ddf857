//! The rules for the settings of a store's client.

use crate::call::{call_store, invalid};
use kvferry_cli::store_settings::{self, SETTINGS, Source, Value};
use kvferry_store::Tenant;
use pyo3::{IntoPyObjectExt, exceptions::PyValueError, prelude::*, types::PyString};

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Setting(&'static store_settings::Setting);

#[pymethods]
impl Setting {
    #[staticmethod]
    fn all() -> Vec<Self> {
        SETTINGS.iter().map(Self).collect()
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name
    }

    #[getter]
    fn keyword(&self) -> &str {
        self.0.keyword
    }

    #[getter]
    fn variable(&self) -> &str {
        self.0.variable
    }

    #[getter]
    fn is_text(&self) -> bool {
        self.0.is_text()
    }

    fn default_in(&self, py: Python<'_>, source: &str) -> PyResult<Option<Py<PyAny>>> {
        let source = match source {
            "file" => Source::File,
            "environment" => Source::Environment,
            _ => Source::Setup,
        };
        self.0.default_in(source).map(|value| to_python(py, value)).transpose()
    }

    fn parse(&self, value: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let parsed = match self.0.is_text() {
            true if value.is_none() => self.0.parse(""),
            true if !value.is_instance_of::<PyString>() => {
                let cause = format!("{} is {}, which is no text", self.0.name, value.repr()?);
                return Err(PyValueError::new_err(cause));
            }
            _ => self.0.parse(&value.str()?.to_cow()?),
        };
        to_python(value.py(), parsed.map_err(|error| PyValueError::new_err(format!("{error:#}")))?)
    }
}

fn to_python(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Text(text) => text.into_py_any(py),
        Value::Number(number) => number.into_py_any(py),
        Value::Switch(is_on) => is_on.into_py_any(py),
    }
}

#[pyfunction]
pub(crate) fn is_possible_segment_len(len: crate::blocks::Word) -> bool {
    store_settings::is_possible_segment_len(len.0)
}

/// How long `setup` goes on trying to reach its services, and what it says meanwhile.
#[pyclass(module = "kvferry._native")]
pub(crate) struct Waiting(kvferry_cli::Waiting);

#[pymethods]
impl Waiting {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let limit =
            store_settings::setup_timeout().map_err(|error| invalid(py, format!("{error:#}")))?;
        Ok(Self(kvferry_cli::Waiting::new(Some(limit))))
    }

    /// The seconds to sleep after an attempt that failed for `cause`, or `None` to give up.
    fn pause_after(&mut self, py: Python<'_>, cause: &str) -> Option<f64> {
        py.detach(|| self.0.pause_after(cause)).map(|pause| pause.as_secs_f64())
    }
}

/// Raises an error if no tenant can have this name.
#[pyfunction]
pub(crate) fn check_tenant(py: Python<'_>, name: &str) -> PyResult<()> {
    call_store(py, || Tenant::new(name).map(drop))
}
