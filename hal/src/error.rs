//! The one error type of the engine and its transports.

use crate::{Fault, FaultKind};
use alloc::{
    format,
    string::{String, ToString},
};
use core::{
    fmt::{self, Display},
    time::Duration,
};

/// The result of an engine's call.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// A failure. Its text names the operation, the peer, the cause and any remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    is_port_closed: bool,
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
    /// One end does not admit the other: see the engine's settings `token` and
    /// `trusted_networks`.
    Denied,
    /// The metadata service does not know the peer's name.
    Unlisted,
    /// The metadata service cannot be reached, or turns us down. The next call tries afresh.
    Service,
    /// A copy failed in a GPU or an NPU, at either end.
    Device,
}

impl Error {
    /// `message` names the cause. The engine adds the operation and the peer.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), is_port_closed: false }
    }

    /// A wrong argument or setting.
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// The engine's `timeout` has passed.
    pub fn timed_out(timeout: Duration) -> Self {
        let remedy = "if the peer is only slow, raise KVFERRY_TIMEOUT";
        Self::new(ErrorKind::TimedOut, format!("timed out after {timeout:.1?}; {remedy}"))
    }

    /// A peer's descriptor or handshake cannot be read.
    pub fn malformed(cause: impl Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("the peer's control message is unusable: {cause}"))
    }

    /// An error of the operating system, which is of `kind` unless fds ran out.
    #[cfg(feature = "std")]
    pub fn os(kind: ErrorKind, what: impl Display, error: impl Into<std::io::Error>) -> Self {
        const EMFILE: i32 = 24;
        let error = error.into();
        if error.raw_os_error() == Some(EMFILE) {
            return Self::new(ErrorKind::Exhausted, format!("{what}: {error}; raise `ulimit -n`"));
        }
        let is_port_closed = error.kind() == std::io::ErrorKind::ConnectionRefused;
        Self::new(kind, format!("{what}: {error}")).with_port_closed(is_port_closed)
    }

    /// Puts the operation that failed before the cause.
    pub fn during(self, operation: impl Display) -> Self {
        Self { message: format!("cannot {operation}: {self}"), ..self }
    }

    /// Puts a remedy after the cause.
    pub fn with_hint(self, hint: impl Display) -> Self {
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

    #[doc(hidden)]
    pub fn with_port_closed(self, is_port_closed: bool) -> Self {
        Self { is_port_closed, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl core::error::Error for Error {}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let kind = match fault.kind {
            FaultKind::Disconnected | FaultKind::HungUp => ErrorKind::Unreachable,
            FaultKind::Denied => ErrorKind::Denied,
            FaultKind::Refused => ErrorKind::Refused,
            FaultKind::BadLocalMemory => ErrorKind::InvalidInput,
            FaultKind::Protocol => ErrorKind::Protocol,
            FaultKind::Unsupported => ErrorKind::Unsupported,
            FaultKind::Exhausted => ErrorKind::Exhausted,
            FaultKind::Device => ErrorKind::Device,
            FaultKind::Busy => ErrorKind::TimedOut,
        };
        match fault.os_code {
            #[cfg(feature = "std")]
            Some(code) => Self::os(kind, fault, std::io::Error::from_raw_os_error(code)),
            _ => Self::new(kind, fault),
        }
    }
}
