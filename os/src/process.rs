//! State that belongs to one process, and not to its forked children.

use crate::fork::generation;
use kvferry_hal::{Error, ErrorKind, Result};
use std::{
    marker::PhantomData,
    ops::Deref,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// The process that made something.
///
/// A child inherits the engine's sockets and locks but none of its threads. Using them would hang
/// the child or corrupt the parent's connections, so the child may not even tear them down.
#[derive(Clone, Copy)]
pub struct Owner(u32);

impl Owner {
    /// The process that calls this.
    pub fn this_process() -> Self {
        Self(generation())
    }

    /// Fails in a forked child of that process.
    pub fn check(self) -> Result<()> {
        if self.0 == generation() {
            return Ok(());
        }
        let message = "the engine belongs to the parent process; start a new one after a fork";
        Err(Error::new(ErrorKind::Closed, message))
    }
}

/// One `T` for each process, made when it is first used. A forked child makes its own, since it may
/// have inherited the parent's with a lock held.
pub struct PerProcess<T> {
    /// Null, or a box that is never freed.
    current: AtomicPtr<(Owner, T)>,
    make: fn() -> T,
    shared: PhantomData<T>,
}

impl<T> PerProcess<T> {
    /// `make` may be called more often than its result is kept.
    pub const fn new(make: fn() -> T) -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), make, shared: PhantomData }
    }
}

impl<T: Send + Sync> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            // Acquire: pairs with the exchange below.
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or leads to a box that is never freed.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && owner.check().is_ok()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Owner::this_process(), (self.make)())));
            let (success, failure) = (Ordering::Release, Ordering::Relaxed);
            if self.current.compare_exchange(seen, fresh, success, failure).is_err() {
                // SAFETY: `fresh` came from a box, and no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// What tells this host, as it is running now, from any other. Containers show their host's.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}
