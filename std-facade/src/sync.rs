//! What `transfer/completion.rs` is built on. The loom models compile that file against their own
//! `sync`.

pub(crate) use std::sync::{Condvar, Mutex};
use std::sync::{LockResult, PoisonError};

pub(crate) trait Unpoisoned<G> {
    /// The guard, even after a panic elsewhere: one failed task must not take the engine with it.
    fn unpoisoned(self) -> G;
}

impl<G> Unpoisoned<G> for LockResult<G> {
    fn unpoisoned(self) -> G {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}
