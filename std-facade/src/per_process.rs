//! Globals that a forked child makes afresh, since it may have inherited their locks held.

use crate::owner::Owner;
use std::{
    marker::PhantomData,
    ops::Deref,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// One `T` for each process, made when it is first used.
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
            // SAFETY: it is null, or stays valid for good.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && owner.check().is_ok()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Owner::this_process(), (self.make)())));
            let (success, failure) = (Ordering::Release, Ordering::Relaxed);
            if self.current.compare_exchange(seen, fresh, success, failure).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
