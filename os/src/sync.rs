//! The locks, atomics and clock of the crates above this one. The loom models and the simulation
//! compile the same files against a `sync` of their own.

pub use crate::panic::Unpoisoned;
use std::os::unix::thread::JoinHandleExt;
pub use std::{
    sync::{
        Condvar, Mutex, MutexGuard, RwLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    thread,
    time::Instant,
};

/// Whether the caller runs on `thread`. Unlike `thread::current`, this leaks nothing on a thread
/// that C has started.
pub fn is_this_thread(thread: &thread::JoinHandle<()>) -> bool {
    // SAFETY: `pthread_self` takes no argument and cannot fail.
    thread.as_pthread_t() == unsafe { nix::libc::pthread_self() }
}
