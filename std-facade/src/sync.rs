//! What the engine's synchronisation is built on. The loom models compile the same files against a
//! `sync` that is loom's.

use std::{
    os::unix::thread::JoinHandleExt,
    sync::{LockResult, PoisonError},
};
pub(crate) use std::{
    sync::{
        Condvar, Mutex, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
};

pub(crate) trait Unpoisoned<G> {
    /// The guard, even after a panic elsewhere: one failed task must not take the engine with it.
    fn unpoisoned(self) -> G;
}

impl<G> Unpoisoned<G> for LockResult<G> {
    fn unpoisoned(self) -> G {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}

/// Unlike `thread::current`, this leaves nothing behind on a thread that C has started.
pub(crate) fn is_this_thread(thread: &thread::JoinHandle<()>) -> bool {
    // SAFETY: it has no conditions.
    thread.as_pthread_t() == unsafe { nix::libc::pthread_self() }
}
