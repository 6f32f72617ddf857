//! Keeping `fork` away from a moment in which a child would inherit too much.

use nix::libc;
use std::{
    cell::Cell,
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
};

/// Not std's, since the handlers lock it in one call and unlock it in another.
static mut LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

thread_local! {
    /// The handlers may be there twice. A recursive mutex would not know its owner in the child.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Runs `work`, for which a `fork` on another thread waits.
pub(crate) fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    struct Unlock;
    impl Drop for Unlock {
        fn drop(&mut self) {
            unlock();
        }
    }

    // No `Once`, which would hang a child forked meanwhile.
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.load(Acquire) {
        // SAFETY: to lock before a fork and unlock after it is what these handlers are for.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
        HAS_HANDLERS.store(true, Release);
    }
    lock();
    let _unlock = Unlock;
    work()
}

extern "C" fn lock() {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        // SAFETY: the mutex is initialised, and only ever reached through these two calls.
        unsafe { libc::pthread_mutex_lock(&raw mut LOCK) };
    }
}

extern "C" fn unlock() {
    if DEPTH.replace(DEPTH.get() - 1) == 1 {
        // SAFETY: as in `lock`, which this thread has called.
        unsafe { libc::pthread_mutex_unlock(&raw mut LOCK) };
    }
}
