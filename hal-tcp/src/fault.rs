//! The kernel's errors, as faults.

use kvferry_hal::{Fault, FaultKind};
use nix::libc;
use std::io;

/// `None` if the call would have blocked.
pub(crate) fn unless_blocked<T>(result: io::Result<T>) -> Result<Option<T>, Fault> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some).map_err(fault),
    }
}

pub(crate) const CLOSED: Fault = Fault::new(
    FaultKind::HungUp,
    "the peer closed the connection: it has exited, or has not registered that memory",
);

pub(crate) fn fault(error: io::Error) -> Fault {
    let fault = match error.raw_os_error() {
        Some(libc::EFAULT) => Fault::new(FaultKind::BadLocalMemory, "a local buffer is invalid"),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS) => {
            Fault::new(FaultKind::Exhausted, "the system has no room for the connection")
        }
        Some(libc::ECONNRESET | libc::EPIPE) => CLOSED,
        _ => Fault::new(FaultKind::Disconnected, "the data connection failed"),
    };
    fault.with_os_code(error.raw_os_error())
}
