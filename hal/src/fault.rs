//! The error type that all backends share.

use core::fmt;
use kvferry_core::address::Span;

/// What went wrong, in terms that hold for every backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The peer could not be reached, or is gone.
    Disconnected,
    /// The peer does not let us at a range.
    Refused,
    /// Memory of this process cannot be accessed.
    BadLocalMemory,
    /// The peer's answer makes no sense.
    Protocol,
    /// The backend cannot do what was asked.
    Unsupported,
    /// The system lacks a resource.
    Exhausted,
    /// A peer is still using the memory. Ask again.
    Busy,
}

/// A backend's failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// What callers match on.
    pub kind: FaultKind,
    /// What people read.
    pub cause: &'static str,
    /// The range at fault, if it is known.
    pub span: Option<Span>,
    /// The operating system's error number, if there is one.
    pub os_code: Option<i32>,
}

impl Fault {
    /// That of an operation whose permit does not hold.
    pub const REVOKED: Self =
        Self::new(FaultKind::Refused, "the peer has revoked the transfer's permit");

    /// A fault with no range and no error number.
    pub const fn new(kind: FaultKind, cause: &'static str) -> Self {
        Self { kind, cause, span: None, os_code: None }
    }

    /// Names the range at fault.
    pub const fn with_span(self, span: Option<Span>) -> Self {
        Self { span, ..self }
    }

    /// Adds the operating system's error number.
    pub const fn with_os_code(self, os_code: Option<i32>) -> Self {
        Self { os_code, ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause)?;
        self.span.map_or(Ok(()), |span| write!(f, " ({span})"))
    }
}

impl core::error::Error for Fault {}
