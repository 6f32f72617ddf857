//! A handle is a number that is never given out twice, so a stale one, or one of another kind, is
//! simply unknown.

use crate::boundary::{Failure, Result};
use std::{
    collections::BTreeMap,
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicU64, Ordering},
    },
};

/// The next handle. Callers keep handles as pointers, and Go's runtime aborts on a pointer that is
/// small or that points to a free part of its heap, so they start far above both.
static NEXT: AtomicU64 = AtomicU64::new(1 << 62);

pub(crate) struct Handles<T> {
    kind: &'static str,
    open: RwLock<BTreeMap<u64, Arc<T>>>,
}

impl<T> Handles<T> {
    pub(crate) const fn new(kind: &'static str) -> Self {
        Self { kind, open: RwLock::new(BTreeMap::new()) }
    }

    pub(crate) fn insert(&self, item: T) -> u64 {
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.open.write().unwrap_or_else(PoisonError::into_inner).insert(handle, item.into());
        handle
    }

    pub(crate) fn get(&self, handle: u64) -> Result<Arc<T>> {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        open.get(&handle).cloned().ok_or_else(|| self.unknown(handle))
    }

    pub(crate) fn remove(&self, handle: u64) -> Result<Arc<T>> {
        let mut open = self.open.write().unwrap_or_else(PoisonError::into_inner);
        open.remove(&handle).ok_or_else(|| self.unknown(handle))
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.open.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }

    fn unknown(&self, handle: u64) -> Failure {
        Failure::invalid(format!("{handle:#x} is no {}, or one that is gone", self.kind))
    }
}
