//! The faults that several modules give.

use kvferry_hal::{Fault, FaultKind, RemoteSpan};
use std::io;

pub(crate) const GONE: Fault =
    Fault::new(FaultKind::Disconnected, "the peer has exited, or closed its engine");

pub(crate) const BAD_LOCAL_MEMORY: Fault =
    Fault::new(FaultKind::BadLocalMemory, "a local buffer is invalid");

pub(crate) const fn unsupported(cause: &'static str) -> Fault {
    Fault::new(FaultKind::Unsupported, cause)
}

/// For `map_err` on a system call that leaves this transport of no use.
pub(crate) fn because<E: Into<io::Error>>(cause: &'static str) -> impl Fn(E) -> Fault {
    move |error| unsupported(cause).with_os_code(error.into().raw_os_error())
}

pub(crate) fn refused(span: Option<RemoteSpan>) -> Fault {
    let cause = "the peer's range is not inside one of its registered regions";
    Fault::new(FaultKind::Refused, cause).with_span(span.map(RemoteSpan::for_peer))
}
