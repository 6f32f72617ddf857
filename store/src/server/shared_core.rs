//! The master's core behind its mutex, with a queue of outgoing actions for each connection.

use crate::{
    election::CoreAccess,
    machine,
    master::{Action, ConnectionId, MasterCore},
    sync::{Mutex, MutexGuard, Unpoisoned},
};
use hashbrown::HashMap;
use kvferry_os::panic::AbortOnPanic;
use std::{
    mem,
    task::Waker,
    time::{Duration, SystemTime},
};

pub(super) struct SharedCore {
    core: Mutex<MasterCore>,
    /// This lock is taken after the core's, so that actions keep their order.
    outboxes: Mutex<HashMap<ConnectionId, Outbox>>,
    leader: Mutex<Option<String>>,
}

#[derive(Default)]
struct Outbox {
    actions: Vec<Action>,
    waker: Option<Waker>,
}

impl SharedCore {
    pub(super) fn new(core: MasterCore) -> Self {
        Self { core: core.into(), outboxes: Mutex::default(), leader: Mutex::default() }
    }

    pub(super) fn leader(&self) -> Option<String> {
        lock(&self.leader).clone()
    }

    pub(super) fn open_connection(&self) -> ConnectionId {
        let connection = lock(&self.core).open_connection();
        lock(&self.outboxes).insert(connection, Outbox::default());
        connection
    }

    pub(super) fn close_connection(&self, connection: ConnectionId) {
        lock(&self.outboxes).remove(&connection);
        self.with_core(|core, now| core.handle_close(now, connection));
    }

    /// Returns what `look` says of the connection's actions. `waker` is called when another comes.
    pub(super) fn watch(
        &self,
        connection: ConnectionId,
        waker: &Waker,
        look: fn(&[Action]) -> bool,
    ) -> bool {
        lock(&self.outboxes).get_mut(&connection).is_some_and(|outbox| {
            outbox.waker = Some(waker.clone());
            look(&outbox.actions)
        })
    }

    pub(super) fn take_actions(&self, connection: ConnectionId) -> Vec<Action> {
        lock(&self.outboxes)
            .get_mut(&connection)
            .map(|it| mem::take(it).actions)
            .unwrap_or_default()
    }
}

impl CoreAccess for SharedCore {
    fn with_core<T>(&self, change: impl FnOnce(&mut MasterCore, Duration) -> T) -> T {
        // A half-changed core must serve nobody, on any thread, and a successor can take over.
        let _abort = AbortOnPanic;
        let mut core = lock(&self.core);
        let (result, mut wakers) = (change(&mut core, machine::now()), Vec::new());
        for (connection, action) in core.take_actions() {
            if let Some(outbox) = lock(&self.outboxes).get_mut(&connection) {
                outbox.actions.push(action);
                wakers.extend(outbox.waker.take());
            }
        }
        drop(core);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    fn set_leader(&self, address: Option<String>) {
        *lock(&self.leader) = address;
    }

    fn fresh_epoch(&self) -> u64 {
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        micros.try_into().unwrap_or_default()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unpoisoned()
}
