//! Telling a target's control channels that its device regions have changed.

use kvferry_os::sync::{Mutex, Unpoisoned};
use std::{collections::HashMap, task::Waker};

#[derive(Default)]
pub(crate) struct Changes(Mutex<State>);

#[derive(Default)]
struct State {
    count: u64,
    watch_count: u64,
    watchers: HashMap<u64, Waker>,
}

impl Changes {
    /// To be called after a device region has come or was closed, or the engine was paused.
    pub(crate) fn announce(&self) {
        let state = &mut *self.0.lock().unpoisoned();
        state.count += 1;
        state.watchers.values().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.lock().unpoisoned().count
    }

    /// `waker` is called at each change, until the result is given to [`unwatch`](Self::unwatch).
    pub(crate) fn watch(&self, waker: Waker) -> u64 {
        let state = &mut *self.0.lock().unpoisoned();
        state.watch_count += 1;
        state.watchers.insert(state.watch_count, waker);
        state.watch_count
    }

    pub(crate) fn unwatch(&self, watch: u64) {
        self.0.lock().unpoisoned().watchers.remove(&watch);
    }
}
