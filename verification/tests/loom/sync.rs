//! The one `sync` that every shipped file gets here.

pub(crate) use crate::panic::Unpoisoned;
pub(crate) use kvferry_verification::clock::Instant;
pub(crate) use loom::sync::{
    Mutex, MutexGuard, RwLock,
    atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence},
};
use std::{ops::Deref, sync::LockResult};

pub(crate) mod thread {
    pub(crate) use loom::thread::*;

    /// loom's default stack is too small for a driver.
    pub(crate) struct Builder;

    impl Builder {
        #[expect(clippy::new_ret_no_self, reason = "the shipped code calls it by this name")]
        pub(crate) fn new() -> loom::thread::Builder {
            loom::thread::Builder::new().stack_size(1 << 15)
        }
    }

    pub(crate) fn sleep(_: std::time::Duration) {
        yield_now();
    }
}

/// loom's lacks `wait_while`.
#[derive(Default)]
pub(crate) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn wait_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> LockResult<MutexGuard<'a, T>> {
        while condition(&mut guard) {
            guard = self.wait(guard)?;
        }
        Ok(guard)
    }
}

impl Deref for Condvar {
    type Target = loom::sync::Condvar;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub(crate) fn is_this_thread(thread: &thread::JoinHandle<()>) -> bool {
    thread.thread().id() == thread::current().id()
}
