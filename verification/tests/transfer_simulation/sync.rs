//! Stands in for `kvferry_os::sync`, on the one thread of the simulation.

use crate::executor;
pub(crate) use crate::panic::Unpoisoned;
pub(crate) use kvferry_verification::clock::Instant;
use std::{
    ops::{Deref, DerefMut},
    sync::{
        self, LockResult,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

#[derive(Default)]
pub(crate) struct Mutex<T>(sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T>(&'a Mutex<T>, sync::MutexGuard<'a, T>);

/// Has one sleeper at most.
pub(crate) struct Condvar(AtomicBool);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    pub(crate) fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        Ok(MutexGuard(self, self.0.try_lock().expect("a thread takes a lock that it holds")))
    }
}

impl Condvar {
    pub(crate) fn new() -> Self {
        Self(false.into())
    }

    pub(crate) fn notify_all(&self) {
        self.0.store(true, Relaxed);
    }

    /// The workers run meanwhile.
    pub(crate) fn wait_timeout<'a, T>(
        &self,
        MutexGuard(mutex, guard): MutexGuard<'a, T>,
        timeout: Duration,
    ) -> LockResult<(MutexGuard<'a, T>, ())> {
        drop(guard);
        executor::run_until(Instant::now() + timeout, || self.0.swap(false, Relaxed));
        Ok((mutex.lock().unpoisoned(), ()))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.1
    }
}
