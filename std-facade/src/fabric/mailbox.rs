//! Items for one reader, who takes no lock while there are none.

use crate::sync::{AtomicBool, Mutex, Ordering, Unpoisoned};
use std::mem;

pub(super) struct Mailbox<T> {
    items: Mutex<Vec<T>>,
    has_items: AtomicBool,
}

impl<T> Mailbox<T> {
    pub(super) fn new() -> Self {
        Self { items: Mutex::default(), has_items: AtomicBool::new(false) }
    }

    /// Whoever has heard `ring` finds the item.
    pub(super) fn post(&self, item: T, ring: impl FnOnce()) {
        let mut items = self.items.lock().unpoisoned();
        items.push(item);
        self.has_items.store(true, Ordering::Release);
        ring();
    }

    pub(super) fn take(&self) -> Vec<T> {
        // Acquire: pairs with `post`.
        if !self.has_items.load(Ordering::Acquire) {
            return Vec::new();
        }
        let mut items = self.items.lock().unpoisoned();
        self.has_items.store(false, Ordering::Relaxed);
        mem::take(&mut items)
    }
}
