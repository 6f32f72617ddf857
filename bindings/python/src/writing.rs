//! Writing objects in ranges. Each object goes by its position among the reserved ones.

use crate::{
    blocks::Words,
    call::call_store,
    keys::outcomes,
    reading::{fragments, lens_of},
    store::{Outcomes, check_raw},
};
use kvferry_store::internal;
use pyo3::prelude::*;
use std::sync::Arc;

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Writing {
    pub(crate) writing: internal::Writing,
    pub(crate) engine: Arc<kvferry::Engine>,
}

#[pymethods]
impl Writing {
    /// Gives whether each object got space, as opposed to its key having a value.
    fn outcomes(&self, py: Python<'_>) -> Outcomes {
        outcomes(py, self.writing.outcomes())
    }

    fn is_expired(&self) -> bool {
        self.writing.is_expired()
    }

    /// Gives the length of each fragment that arrived.
    fn write(
        &self,
        py: Python<'_>,
        objects: Words,
        offsets: Words,
        starts: Words,
        lens: Words,
    ) -> Outcomes {
        let fragments = fragments(py, objects, offsets, starts, lens)?;
        check_raw(py, &self.engine, true, fragments.iter().map(|it| &it.destination))?;
        // SAFETY: in Mooncake's API, the application keeps the memory valid during the call.
        let results = call_store(py, || unsafe { self.writing.write(&fragments) })?;
        lens_of(py, results, &fragments)
    }

    /// Makes the objects readable, or else gives them up.
    fn end(&self, py: Python<'_>, objects: Vec<usize>, commits: bool) -> Outcomes {
        let end = if commits { internal::Writing::commit } else { internal::Writing::revoke };
        let results = call_store(py, || end(&self.writing, &objects))?;
        outcomes(py, results.into_iter().map(|result| result.map(|()| 0)))
    }
}
