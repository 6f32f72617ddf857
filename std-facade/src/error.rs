//! The one error type of the engine.

use kvferry_hal::{Fault, FaultKind};
use nix::errno::Errno;
use std::{fmt::Display, io, time::Duration};

/// The result of an engine's call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its text names the operation, the peer, the cause and any remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    pub(crate) is_port_closed: bool,
}

/// What kind of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong.
    InvalidInput,
    /// The memory overlaps a registered region.
    Overlap,
    /// No registered region starts at the address.
    NotRegistered,
    /// The peer's host name does not resolve.
    UnknownHost,
    /// The peer cannot be reached, or went away. The next call tries afresh.
    Unreachable,
    /// The peer turned the request down, as for a range that it has not registered. Or a running
    /// engine has the name.
    Refused,
    /// The peer's answer makes no sense.
    Protocol,
    /// The deadline passed.
    TimedOut,
    /// The caller gave the operation up, or closed the engine under it.
    Cancelled,
    /// A limit of the engine or of the system is reached.
    Exhausted,
    /// This build, this machine or the peer lacks what the call needs.
    Unsupported,
    /// The engine is closed, or belongs to the parent of this forked process.
    Closed,
    /// One end does not admit the other: see [`Config::token`](crate::Config::token).
    Denied,
    /// The metadata service does not know the peer's name.
    Unlisted,
    /// The metadata service cannot be reached, or turns us down. The next call tries afresh.
    Service,
    /// A copy failed in a GPU or an NPU, at either end.
    Device,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), is_port_closed: false }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn timed_out(timeout: Duration) -> Self {
        let remedy = "if the peer is only slow, raise KVFERRY_TIMEOUT";
        Self::new(ErrorKind::TimedOut, format!("timed out after {timeout:.1?}; {remedy}"))
    }

    /// An error of the operating system, which is of `kind` unless a resource ran out.
    pub(crate) fn os(kind: ErrorKind, what: impl Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EMFILE) => {
                Self::new(ErrorKind::Exhausted, format!("{what}: {error}; raise `ulimit -n`"))
            }
            code => Self {
                is_port_closed: code == Some(Errno::ECONNREFUSED),
                ..Self::new(kind, format!("{what}: {error}"))
            },
        }
    }

    /// Puts the operation that failed before the cause.
    pub(crate) fn during(self, operation: impl Display) -> Self {
        Self { message: format!("cannot {operation}: {self}"), ..self }
    }

    pub(crate) fn with_hint(self, hint: impl Display) -> Self {
        Self { message: format!("{self}; {hint}"), ..self }
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether a host answered that nothing listens on the port.
    #[doc(hidden)]
    pub fn is_port_closed(&self) -> bool {
        self.is_port_closed
    }
}

pub(crate) fn from_fault(fault: Fault) -> Error {
    let kind = match fault.kind {
        FaultKind::Denied => ErrorKind::Denied,
        FaultKind::Refused => ErrorKind::Refused,
        FaultKind::BadLocalMemory => ErrorKind::InvalidInput,
        FaultKind::Protocol => ErrorKind::Protocol,
        FaultKind::Unsupported => ErrorKind::Unsupported,
        FaultKind::Exhausted => ErrorKind::Exhausted,
        FaultKind::Device => ErrorKind::Device,
        FaultKind::Busy => ErrorKind::TimedOut,
        _ => ErrorKind::Unreachable,
    };
    match fault.os_code {
        Some(code) => Error::os(kind, fault, io::Error::from_raw_os_error(code)),
        None => Error::new(kind, fault),
    }
}
