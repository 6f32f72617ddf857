//! Calling the engine: without the GIL, open to Ctrl-C, and with its errors as exceptions.

use kvferry::ErrorKind;
use nix::unistd::{getpid, gettid};
use pyo3::prelude::*;
use std::cell::Cell;

thread_local!(static RAISED_BY_HANDLER: Cell<Option<PyErr>> = const { Cell::new(None) });

/// Runs `work` without the GIL. An exception from a signal handler replaces its result.
pub(crate) fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> kvferry::Result<T> + Send,
) -> PyResult<T> {
    let result = py.detach(work);
    match RAISED_BY_HANDLER.take() {
        Some(exception) => Err(exception),
        None => result.map_err(|error| exception(py, error.kind(), error.to_string())),
    }
}

/// The engine's interrupt hook: runs Python's signal handlers, and tells whether one raised.
pub(crate) fn is_interrupted() -> bool {
    // Only the main thread runs handlers, so the others need not queue for the GIL.
    if gettid() != getpid() {
        return false;
    }
    // Taken out first, since a handler may itself call the engine.
    let earlier = RAISED_BY_HANDLER.take();
    let raised = earlier.or_else(|| Python::try_attach(|py| py.check_signals().err()).flatten());
    let is_raised = raised.is_some();
    RAISED_BY_HANDLER.set(raised);
    is_raised
}

pub(crate) fn invalid(py: Python<'_>, message: String) -> PyErr {
    exception(py, ErrorKind::InvalidInput, message)
}

fn exception(py: Python<'_>, kind: ErrorKind, message: String) -> PyErr {
    let name = match kind {
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::Overlap => "OverlapError",
        ErrorKind::NotRegistered => "NotRegisteredError",
        ErrorKind::UnknownHost => "UnknownHostError",
        ErrorKind::Unreachable => "UnreachableError",
        ErrorKind::Refused => "RefusedError",
        ErrorKind::Protocol => "ProtocolError",
        ErrorKind::TimedOut => "TimedOutError",
        ErrorKind::Cancelled => "CancelledError",
        ErrorKind::Exhausted => "ExhaustedError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::Denied => "DeniedError",
        ErrorKind::Unlisted => "UnlistedError",
        ErrorKind::Service => "ServiceError",
        _ => "Error",
    };
    let built =
        py.import("kvferry._errors").and_then(|module| module.call_method1(name, (message,)));
    built.map_or_else(|failure| failure, PyErr::from_value)
}
