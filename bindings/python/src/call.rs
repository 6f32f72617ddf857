//! Calling the engine: without the GIL, open to Ctrl-C, and with its errors as exceptions.

use kvferry::ErrorKind;
use nix::unistd::{getpid, gettid};
use pyo3::prelude::*;
use std::{cell::Cell, time::Duration};

thread_local!(static RAISED_BY_HANDLER: Cell<Option<PyErr>> = const { Cell::new(None) });

/// Runs `work` without the GIL. An exception from a signal handler replaces its result.
pub(crate) fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> kvferry::Result<T> + Send,
) -> PyResult<T> {
    raise(py, detach(py, work)?)
}

/// As [`call`], where `work` keeps the GIL, and is given the means to let go of it.
pub(crate) fn call_attached<T>(
    py: Python<'_>,
    work: impl FnOnce(&dyn Fn(&mut (dyn FnMut() + Send))) -> kvferry::Result<T>,
) -> PyResult<T> {
    let result = work(&|rest| py.detach(rest));
    RAISED_BY_HANDLER.take().map_or(Ok(()), Err)?;
    raise(py, result)
}

pub(crate) fn raise<T>(py: Python<'_>, result: kvferry::Result<T>) -> PyResult<T> {
    result.map_err(|error| exception(py, class_of(error.kind()), error.to_string()))
}

/// Runs a store's `work` without the GIL, as [`call`] does an engine's.
pub(crate) fn call_store<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> kvferry_store::Result<T> + Send,
) -> PyResult<T> {
    detach(py, work)?.map_err(|error| store_exception(py, &error))
}

fn detach<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let result = py.detach(work);
    RAISED_BY_HANDLER.take().map_or(Ok(result), Err)
}

/// The engine's interrupt hook: runs Python's signal handlers, and tells whether one raised.
pub(crate) fn is_interrupted() -> bool {
    // Only the main thread runs handlers, so the others need not queue for the GIL.
    if gettid() != getpid() {
        return false;
    }
    // The earlier exception is taken out first, since a handler may itself call the engine.
    let earlier = RAISED_BY_HANDLER.take();
    let raised = earlier.or_else(|| Python::try_attach(|py| py.check_signals().err()).flatten());
    let is_raised = raised.is_some();
    RAISED_BY_HANDLER.set(raised);
    is_raised
}

pub(crate) fn invalid(py: Python<'_>, message: String) -> PyErr {
    exception(py, class_of(ErrorKind::InvalidInput), message)
}

pub(crate) fn seconds(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let time = seconds.map(Duration::try_from_secs_f64).transpose();
    time.map_err(|error| invalid(py, format!("bad timeout or duration: {error}")))
}

pub(crate) fn store_exception(py: Python<'_>, error: &kvferry_store::Error) -> PyErr {
    use kvferry_store::ErrorKind as Kind;
    let name = match error.kind() {
        Kind::InvalidInput => "InvalidInputError",
        Kind::Unfinished => "UnfinishedError",
        Kind::Leased => "LeasedError",
        Kind::LeaseExpired => "LeaseExpiredError",
        Kind::NoSpace => "NoSpaceError",
        Kind::Transfer => "TransferError",
        Kind::Master(kind) | Kind::Engine(kind) => class_of(kind),
        _ => "Error",
    };
    exception(py, name, error.to_string())
}

fn class_of(kind: ErrorKind) -> &'static str {
    match kind {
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
        ErrorKind::Device => "DeviceError",
        ErrorKind::Service => "ServiceError",
        _ => "Error",
    }
}

fn exception(py: Python<'_>, name: &str, message: String) -> PyErr {
    let built =
        py.import("kvferry._errors").and_then(|module| module.call_method1(name, (message,)));
    built.map_or_else(|failure| failure, PyErr::from_value)
}
