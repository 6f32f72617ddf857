//! The faults that several modules give.

use kvferry_hal::{Fault, FaultKind};
use nix::errno::Errno;
use std::io;

pub(crate) const GONE: Fault =
    Fault::new(FaultKind::Disconnected, "the peer has exited, or closed its engine");

pub(crate) const IMPOSTOR: Fault = unsupported(
    "the process with the peer's id is not the peer, or /proc is another pid namespace's",
);

pub(crate) const fn unsupported(cause: &'static str) -> Fault {
    Fault::new(FaultKind::Unsupported, cause)
}

/// For `map_err` on a system call that leaves this transport of no use.
pub(crate) fn because<E: Into<io::Error>>(cause: &'static str) -> impl Fn(E) -> Fault {
    move |error| unsupported(cause).with_os_code(error.into().raw_os_error())
}

pub(crate) fn of_cross_memory(errno: Errno) -> Fault {
    let cause = match errno {
        Errno::ESRCH => return GONE,
        Errno::EFAULT => "the kernel cannot copy between the two processes at that address",
        _ => {
            "the kernel refuses process_vm_readv or process_vm_writev: under Yama, start the peer \
             with KVFERRY_ALLOW_PTRACE=1; under seccomp, allow those calls"
        }
    };
    because(cause)(errno)
}
