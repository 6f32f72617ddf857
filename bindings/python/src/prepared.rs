//! Transfers that are described once, and the layouts of the caches whose pages they move.

use crate::{
    blocks::{Blocks, Word, Words},
    call::{invalid, raise, seconds},
};
use kvferry::{Direction, LocalAddr, PreparedTransfer, Selection, Tensor, TensorFormat};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyType};

/// The address, dtype, bytes of an element, shape, strides, page axis and head axis.
pub(crate) type TensorFields = (Word, String, u64, Vec<u64>, Vec<u64>, usize, Option<usize>);
/// Our layers and the peer's, and then the start and the end of our heads and the peer's.
type SelectionFields =
    (Option<Vec<usize>>, Option<Vec<usize>>, Option<(u64, u64)>, Option<(u64, u64)>);

/// All that a peer needs in order to reach the pages of a cache. Pickle it, or send
/// `bytes(layout)` and read that with `CacheLayout(data)`.
#[pyclass(frozen, eq, module = "kvferry")]
#[derive(PartialEq)]
pub(crate) struct CacheLayout(pub(crate) kvferry::CacheLayout);

#[pymethods]
impl CacheLayout {
    #[new]
    fn new(py: Python<'_>, data: &[u8]) -> PyResult<Self> {
        raise(py, kvferry::CacheLayout::from_bytes(data)).map(Self)
    }

    /// The name of the engine that has the cache.
    #[getter]
    fn engine(&self) -> &str {
        self.0.engine()
    }

    /// How many tensors the cache has.
    #[getter]
    fn layer_count(&self) -> usize {
        self.0.layer_count()
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
        (py.get_type::<Self>(), (self.0.to_bytes(),))
    }

    fn __repr__(&self) -> String {
        format!("<kvferry.CacheLayout of {} layers at {:?}>", self.layer_count(), self.engine())
    }
}

pub(crate) fn tensor(fields: TensorFields) -> Tensor {
    let (Word(address), dtype, element_len, shape, strides, page_axis, head_axis) = fields;
    let format = TensorFormat { dtype, element_len, shape, strides, page_axis, head_axis };
    Tensor { address: LocalAddr(address), format }
}

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Prepared(PreparedTransfer);

#[pymethods]
impl Prepared {
    #[new]
    fn new(py: Python<'_>, peer: &str, is_write: bool, blocks: &Blocks) -> PyResult<Self> {
        raise(py, PreparedTransfer::new(peer, direction(is_write), blocks.0.as_slice())).map(Self)
    }

    #[staticmethod]
    fn of_pages(
        is_write: bool,
        local: &CacheLayout,
        remote: &CacheLayout,
        pages: &Bound<'_, PyAny>,
        remote_pages: &Bound<'_, PyAny>,
        selection: SelectionFields,
    ) -> PyResult<Self> {
        let (layers, remote_layers, heads, remote_heads) = selection;
        let [heads, remote_heads] =
            [heads, remote_heads].map(|it| it.map(|(start, end)| start..end));
        let selection = Selection { layers, remote_layers, heads, remote_heads };
        let prepare = if is_write { PreparedTransfer::write } else { PreparedTransfer::read };
        let (ours, theirs) = (page_numbers(pages)?, page_numbers(remote_pages)?);
        raise(pages.py(), prepare(&local.0, &remote.0, &ours, &theirs, &selection)).map(Self)
    }
}

impl Prepared {
    /// A copy of the transfer, with the timeout and the notification for one start of it.
    pub(crate) fn with(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        notify: Option<(String, String)>,
    ) -> PyResult<PreparedTransfer> {
        let mut transfer = self.0.clone();
        if let Some(timeout) = seconds(py, timeout)? {
            transfer = transfer.with_timeout(timeout);
        }
        if let Some((name, message)) = notify {
            transfer = transfer.with_notification(name, message);
        }
        Ok(transfer)
    }
}

fn page_numbers(pages: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
    let py = pages.py();
    let unfit = || invalid(py, "pages must be a flat list of integers from 0 to 2**32 - 1".into());
    match pages.extract() {
        Ok(Words(words)) => {
            words.iter().map(|word| word.0.try_into().map_err(|_| unfit())).collect()
        }
        Err(error) if error.is_instance_of::<PyTypeError>(py) => Err(unfit()),
        Err(error) => Err(error),
    }
}

pub(crate) fn direction(is_write: bool) -> Direction {
    if is_write { Direction::Write } else { Direction::Read }
}
