//! The words on which peers' transfers may depend, and how a change to one waits for sessions.

use crate::{
    Span,
    sync::{RwLock, Unpoisoned},
};
use kvferry_core::address::{FencingToken, pointer};
use std::sync::atomic::{AtomicU64, Ordering};

pub(super) const WORD_LEN: u64 = size_of::<AtomicU64>() as u64;

/// The tables of such words. A session holds the lock for reading during one bounded copy.
#[derive(Default)]
pub(super) struct Permits(RwLock<Vec<Span>>);

impl Permits {
    /// # Safety
    /// `table` must stay mapped until it is removed, and be reached only through atomics.
    pub(super) unsafe fn add(&self, table: Span) {
        self.0.write().unpoisoned().push(table);
    }

    pub(super) fn remove(&self, table: Span) {
        self.0.write().unpoisoned().retain(|&other| other != table);
    }

    pub(super) fn while_permitted<T>(
        &self,
        fencing_token: FencingToken,
        copy: impl FnOnce() -> T,
    ) -> Option<T> {
        let tables = self.0.read().unpoisoned();
        (word(&tables, fencing_token.word.0)?.load(Ordering::Relaxed) == fencing_token.value)
            .then(copy)
    }

    /// On return, no session copies under the old values of `words`.
    pub(super) fn change(&self, words: Span, change: impl Fn(u64) -> u64) {
        let tables = self.0.write().unpoisoned();
        let addresses = (0..words.len / WORD_LEN).map(|index| words.start + index * WORD_LEN);
        for word in addresses.filter_map(|address| word(&tables, address)) {
            word.store(change(word.load(Ordering::Relaxed)), Ordering::Relaxed);
        }
    }
}

fn word(tables: &[Span], address: u64) -> Option<&AtomicU64> {
    let is_word = address.is_multiple_of(WORD_LEN)
        && tables.iter().any(|table| table.contains(Span::new(address, WORD_LEN)));
    // SAFETY: it is aligned, and in a table that cannot be removed while `tables` is borrowed.
    is_word.then(|| unsafe { AtomicU64::from_ptr(pointer(address)) })
}
