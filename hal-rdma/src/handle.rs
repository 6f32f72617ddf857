//! What calls of libibverbs give: objects, and faults.

use kvferry_hal::{Fault, FaultKind};
use nix::{
    errno::Errno,
    libc::RLIM_INFINITY,
    sys::resource::{Resource, getrlimit},
};
use std::{ffi::c_int, process, ptr::NonNull};

/// An object of the library's, which any thread may use.
pub(crate) struct Handle<T> {
    object: NonNull<T>,
    process: u32,
}

// SAFETY: libibverbs locks what its calls share.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: libibverbs locks what its calls share, so threads may use one object at once.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Wraps the object that a call has just returned. If that is null, fails with `cause`.
    pub(crate) fn made(object: *mut T, cause: &'static str) -> Result<Self, Fault> {
        let object = NonNull::new(object).ok_or_else(|| explain(Errno::last(), cause))?;
        Ok(Self { object, process: process::id() })
    }

    pub(crate) fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Whether this is a forked child, where destroying the object would take it from the parent.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }
}

fn explain(error: Errno, cause: &'static str) -> Fault {
    let is_limited = || getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|it| it.0 != RLIM_INFINITY);
    let fault = match error {
        Errno::ENOMEM if is_limited() => Fault::new(
            FaultKind::Exhausted,
            "RDMA cannot pin more memory, probably because of the memlock limit; \
             raise it with `ulimit -l unlimited`, or Docker's `--ulimit memlock=-1`",
        ),
        Errno::EFAULT => Fault::new(
            FaultKind::BadLocalMemory,
            "RDMA cannot pin the memory, which must be mapped for writing",
        ),
        _ => Fault::new(FaultKind::Exhausted, cause),
    };
    fault.with_os_code(Some(error as i32))
}

/// Checks the result of a call that returns an error number.
pub(crate) fn check(code: c_int, cause: &'static str) -> Result<(), Fault> {
    match code {
        0 => Ok(()),
        code => Err(Fault::new(FaultKind::Disconnected, cause).with_os_code(Some(code.abs()))),
    }
}
