//! Items for one reader, who takes no lock while there are none.

use kvferry_os::sync::{AtomicBool, Mutex, Ordering, Unpoisoned};
use std::mem;

pub(crate) struct EventQueue<T> {
    items: Mutex<Vec<T>>,
    has_items: AtomicBool,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Self {
        Self { items: Mutex::default(), has_items: AtomicBool::new(false) }
    }

    /// Whoever `notify` has woken finds the item.
    pub(crate) fn post(&self, item: T, notify: impl FnOnce()) {
        let mut items = self.items.lock().unpoisoned();
        items.push(item);
        self.has_items.store(true, Ordering::Release);
        notify();
    }

    pub(crate) fn take(&self) -> Vec<T> {
        // Acquire: pairs with `post`.
        if !self.has_items.load(Ordering::Acquire) {
            return Vec::new();
        }
        let mut items = self.items.lock().unpoisoned();
        self.has_items.store(false, Ordering::Relaxed);
        mem::take(&mut items)
    }
}
