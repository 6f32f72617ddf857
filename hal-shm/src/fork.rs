//! Keeping `fork` away from a moment in which a child would inherit too much.

use nix::libc;
use std::sync::Once;

/// Not std's, since the handlers lock it in one call and unlock it in another.
static mut LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

/// Runs `work`, for which a `fork` on another thread waits.
pub(crate) fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    struct Unlock;
    impl Drop for Unlock {
        fn drop(&mut self) {
            unlock();
        }
    }

    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: to lock before a fork and unlock after it is what these handlers are for.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) };
    });
    lock();
    let _unlock = Unlock;
    work()
}

extern "C" fn lock() {
    // SAFETY: the mutex is initialised, and only ever reached through these two calls.
    unsafe { libc::pthread_mutex_lock(&raw mut LOCK) };
}

extern "C" fn unlock() {
    // SAFETY: as in `lock`, which this thread has called.
    unsafe { libc::pthread_mutex_unlock(&raw mut LOCK) };
}
