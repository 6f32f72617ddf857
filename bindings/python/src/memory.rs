//! Managed buffers, and raw copies that survive a bad address.

use crate::{blocks::Word, call::invalid};
use nix::{
    errno::Errno,
    sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev},
    unistd::getpid,
};
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use std::{
    io::{IoSlice, IoSliceMut},
    ptr,
};

/// The kernel moves less than 2 GiB in one call.
const CALL_LEN_MAX: usize = 1 << 30;

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Buffer(pub(crate) kvferry::Buffer);

#[pymethods]
impl Buffer {
    #[getter]
    fn address(&self) -> u64 {
        self.0.address().0
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }
}

/// Where the contents of `bytes` are.
#[pyfunction]
pub(crate) fn bytes_address(bytes: &[u8]) -> u64 {
    kvferry::LocalAddr::of(bytes.as_ptr()).0
}

/// The `len` bytes at `address`.
#[pyfunction]
pub(crate) fn peek(py: Python<'_>, address: Word, len: Word) -> PyResult<Bound<'_, PyBytes>> {
    let (address, len) = (address.to_usize(), len.to_usize());
    // The last byte is tried before the result is allocated, so that a wild length costs nothing.
    if let Some(last) = len.checked_sub(1) {
        read(address.saturating_add(last), &mut [0]).map_err(|_| unmapped(py, address, len))?;
    }
    PyBytes::new_with(py, len, |bytes| {
        let mut parts = bytes.chunks_mut(CALL_LEN_MAX).enumerate();
        py.detach(|| parts.try_for_each(|(at, part)| read(address + at * CALL_LEN_MAX, part)))
            .map_err(|_| unmapped(py, address, len))
    })
}

/// Copies the first `len` bytes of `data` to `address`.
#[pyfunction]
pub(crate) fn poke(py: Python<'_>, address: Word, data: PyBackedBytes, len: Word) -> PyResult<()> {
    let (address, len) = (address.to_usize(), len.to_usize());
    let too_short = || invalid(py, format!("cannot copy {len} bytes out of {}", data.len()));
    let mut parts = data.get(..len).ok_or_else(too_short)?.chunks(CALL_LEN_MAX).enumerate();
    py.detach(|| parts.try_for_each(|(at, part)| write(address + at * CALL_LEN_MAX, part)))
        .map_err(|_| unmapped(py, address, len))
}

fn read(base: usize, bytes: &mut [u8]) -> nix::Result<()> {
    let len = bytes.len();
    let copied =
        process_vm_readv(getpid(), &mut [IoSliceMut::new(bytes)], &[RemoteIoVec { base, len }]);
    // SAFETY: the application answers for its raw pointer, where the kernel cannot check it.
    whole_or_unchecked(copied, len, || unsafe {
        ptr::copy(ptr::with_exposed_provenance(base), bytes.as_mut_ptr(), len);
    })
}

fn write(base: usize, bytes: &[u8]) -> nix::Result<()> {
    let len = bytes.len();
    let copied = process_vm_writev(getpid(), &[IoSlice::new(bytes)], &[RemoteIoVec { base, len }]);
    // SAFETY: the application answers for its raw pointer, where the kernel cannot check it.
    whole_or_unchecked(copied, len, || unsafe {
        ptr::copy(bytes.as_ptr(), ptr::with_exposed_provenance_mut(base), len);
    })
}

fn whole_or_unchecked(
    copied: nix::Result<usize>,
    len: usize,
    copy: impl FnOnce(),
) -> nix::Result<()> {
    match copied {
        // Some containers forbid the system call.
        Err(Errno::EPERM | Errno::ENOSYS) => copy(),
        _ if copied == Ok(len) => {}
        _ => return Err(Errno::EFAULT),
    }
    Ok(())
}

fn unmapped(py: Python<'_>, address: usize, len: usize) -> PyErr {
    invalid(py, format!("the {len} bytes at {address:#x} are not accessible host memory"))
}
