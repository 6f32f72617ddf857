//! What the engine's synchronisation is built on. The loom models compile the same files against a
//! `sync` that is loom's.

pub(crate) use kvferry_os::panic::Unpoisoned;
use std::os::unix::thread::JoinHandleExt;
pub(crate) use std::{
    sync::{
        Condvar, Mutex, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
};

/// Unlike `thread::current`, this leaves nothing behind on a thread that C has started.
pub(crate) fn is_this_thread(thread: &thread::JoinHandle<()>) -> bool {
    // SAFETY: it has no conditions.
    thread.as_pthread_t() == unsafe { nix::libc::pthread_self() }
}
