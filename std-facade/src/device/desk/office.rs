//! What all the desks of a target share.

use super::{lent::Lent, wire::Wire};
use crate::sync::{Mutex, Unpoisoned};
use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicUsize},
    task::Waker,
};

#[derive(Default)]
pub(crate) struct Office {
    changes: Mutex<Changes>,
    pub(super) window_count: AtomicUsize,
    /// The desks that had loans out when the engine closed.
    stranded: Mutex<Vec<(Wire, Vec<Arc<Lent>>)>>,
}

#[derive(Default)]
struct Changes {
    count: u64,
    watch_count: u64,
    watchers: HashMap<u64, Waker>,
}

impl Office {
    /// To be called after a device region has come or was closed, or the engine was displaced.
    pub(crate) fn announce_change(&self) {
        let changes = &mut *self.changes.lock().unpoisoned();
        changes.count += 1;
        changes.watchers.values().for_each(Waker::wake_by_ref);
    }

    pub(super) fn change_count(&self) -> u64 {
        self.changes.lock().unpoisoned().count
    }

    /// `waker` is called at each change, until the result is given to [`unwatch`](Self::unwatch).
    pub(super) fn watch(&self, waker: Waker) -> u64 {
        let changes = &mut *self.changes.lock().unpoisoned();
        changes.watch_count += 1;
        changes.watchers.insert(changes.watch_count, waker);
        changes.watch_count
    }

    pub(super) fn unwatch(&self, watch: u64) {
        self.changes.lock().unpoisoned().watchers.remove(&watch);
    }

    /// Keeps `loans` out until their borrower has hung up.
    pub(super) fn strand(&self, wire: Wire, loans: Vec<Arc<Lent>>) {
        wire.stop_sending();
        self.stranded.lock().unpoisoned().push((wire, loans));
    }

    pub(crate) fn sweep(&self) {
        self.stranded.lock().unpoisoned().retain(|(wire, _)| !wire.has_ended());
    }
}
