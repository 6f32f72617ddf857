//! The peers that were looked up, remembered for when the metadata service fails.

use crate::control::Contact;
use kvferry_hal::Result;
use kvferry_os::{
    executor::Oneshot,
    sync::{Mutex, Unpoisoned},
};
use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// Long enough that a burst of connections or notifications shares one lookup.
const AGE_MAX: Duration = Duration::from_millis(100);
/// The pause after a lookup that has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const COUNT_MAX: usize = 16_384;

#[derive(Clone)]
pub(super) struct PendingLookup {
    pub(super) start: Instant,
    pub(super) answer: Oneshot<Result<Arc<Contact>>>,
}

#[derive(Default)]
pub(super) struct Contacts(Mutex<HashMap<String, Entry>>);

struct Entry {
    contact: Arc<Contact>,
    next_lookup: Instant,
    /// A lookup that is under way, or has failed.
    lookup: Option<PendingLookup>,
    /// How often the service had lost its records when it listed this peer.
    loss_count: u64,
}

impl Contacts {
    pub(super) fn get(&self, name: &str) -> Option<Arc<Contact>> {
        self.0.lock().unpoisoned().get(name).map(|entry| entry.contact.clone())
    }

    /// The lookup of a remembered peer that is under way, after starting one if that is due.
    pub(super) fn review(
        &self,
        name: &str,
        start: impl FnOnce() -> PendingLookup,
    ) -> Option<PendingLookup> {
        let mut entries = self.0.lock().unpoisoned();
        let (entry, now) = (entries.get_mut(name)?, Instant::now());
        entry.lookup.take_if(|lookup| lookup.answer.is_sent());
        if entry.lookup.is_none() && entry.next_lookup <= now {
            (entry.lookup, entry.next_lookup) = (Some(start()), now + RETRY_PAUSE);
        }
        entry.lookup.clone()
    }

    pub(super) fn remember(&self, name: &str, contact: Arc<Contact>, loss_count: u64) {
        let mut entries = self.0.lock().unpoisoned();
        let next_lookup = Instant::now() + AGE_MAX;
        entries.insert(name.into(), Entry { contact, next_lookup, lookup: None, loss_count });
        if entries.len() > COUNT_MAX {
            // The older half goes at once, so that this is rare.
            let mut times: Vec<_> = entries.values().map(|entry| entry.next_lookup).collect();
            let median = *times.select_nth_unstable(COUNT_MAX / 2).1;
            entries.retain(|_, entry| entry.next_lookup > median);
        }
    }

    pub(super) fn forget(&self, name: &str) {
        self.0.lock().unpoisoned().remove(name);
    }

    /// Forgets a peer that is no longer listed, unless a loss of records explains that.
    pub(super) fn forget_unless_lost(&self, name: &str, loss_count: u64) {
        let mut entries = self.0.lock().unpoisoned();
        if entries.get(name).is_some_and(|entry| entry.loss_count == loss_count) {
            entries.remove(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earliest_contacts_make_room() {
        let contacts = Contacts::default();
        let contact = Arc::new(Contact {
            host: "h".into(),
            port: 1,
            name: None,
            descriptor: None,
            is_self: false,
        });
        (0..=COUNT_MAX).for_each(|name| contacts.remember(&name.to_string(), contact.clone(), 0));
        assert!(contacts.0.lock().unwrap().len() <= COUNT_MAX / 2);
        assert!(contacts.get("0").is_none() && contacts.get(&COUNT_MAX.to_string()).is_some());
    }
}
