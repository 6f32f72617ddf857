//! A failure that needs no heap, for the parts of a backend that are close to the hardware.

use core::fmt;
use kvferry_core::address::Span;

/// What went wrong, in terms that hold for every backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The peer could not be reached, or is gone.
    Disconnected,
    /// The peer has closed or reset the connection.
    HungUp,
    /// The peer does not admit us.
    Denied,
    /// The peer refuses access to a range.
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
    /// A device, or its library, has failed.
    Device,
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
    /// The error code of a device's library, if there is one.
    pub vendor_code: Option<i32>,
}

impl Fault {
    /// The fault of an operation whose fencing token does not hold.
    pub const REVOKED: Self =
        Self::new(FaultKind::Refused, "the peer has revoked the transfer's fencing token");

    /// The fault of an access to a region that is being unregistered.
    pub const MEMORY_GONE: Self =
        Self::new(FaultKind::Refused, "the memory is unmapped, or was unregistered meanwhile");

    /// A fault with no range and no error number.
    pub const fn new(kind: FaultKind, cause: &'static str) -> Self {
        Self { kind, cause, span: None, os_code: None, vendor_code: None }
    }

    /// The fault of a call into a device's library, which returned `code`.
    pub const fn of_device(cause: &'static str, code: i32) -> Self {
        Self { vendor_code: Some(code), ..Self::new(FaultKind::Device, cause) }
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
        self.vendor_code.map_or(Ok(()), |code| write!(f, " (code {code})"))?;
        self.span.map_or(Ok(()), |span| write!(f, " ({span})"))
    }
}

impl core::error::Error for Fault {}
