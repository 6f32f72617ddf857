//! The office under its lock, and the orders that wait for their lines.

use crate::{
    candidate::Seat,
    machine,
    master::{LineId, Office, Order},
    sync::{Mutex, MutexGuard, Unpoisoned},
};
use hashbrown::HashMap;
use kvferry_os::panic::AbortOnPanic;
use std::{
    mem,
    task::Waker,
    time::{Duration, SystemTime},
};

pub(super) struct Hall {
    office: Mutex<Office>,
    /// Taken after the office, so that orders keep their sequence.
    mailboxes: Mutex<HashMap<LineId, Mailbox>>,
    leader: Mutex<Option<String>>,
}

#[derive(Default)]
struct Mailbox {
    orders: Vec<Order>,
    waker: Option<Waker>,
}

impl Hall {
    pub(super) fn new(office: Office) -> Self {
        Self { office: office.into(), mailboxes: Mutex::default(), leader: Mutex::default() }
    }

    pub(super) fn leader(&self) -> Option<String> {
        lock(&self.leader).clone()
    }

    pub(super) fn open_line(&self) -> LineId {
        let line = lock(&self.office).open_line();
        lock(&self.mailboxes).insert(line, Mailbox::default());
        line
    }

    pub(super) fn close_line(&self, line: LineId) {
        lock(&self.mailboxes).remove(&line);
        self.tell(|office, now| office.handle_close(now, line));
    }

    /// What `look` says of the line's orders. `waker` is called when another comes.
    pub(super) fn watch(&self, line: LineId, waker: &Waker, look: fn(&[Order]) -> bool) -> bool {
        lock(&self.mailboxes).get_mut(&line).is_some_and(|mailbox| {
            mailbox.waker = Some(waker.clone());
            look(&mailbox.orders)
        })
    }

    pub(super) fn take_orders(&self, line: LineId) -> Vec<Order> {
        lock(&self.mailboxes).get_mut(&line).map(|it| mem::take(it).orders).unwrap_or_default()
    }
}

impl Seat for Hall {
    fn tell<T>(&self, change: impl FnOnce(&mut Office, Duration) -> T) -> T {
        // On any thread: a half-changed office must serve nobody, and a successor can take over.
        let _abort = AbortOnPanic;
        let mut office = lock(&self.office);
        let (result, mut wakers) = (change(&mut office, machine::now()), Vec::new());
        for (line, order) in office.take_orders() {
            if let Some(mailbox) = lock(&self.mailboxes).get_mut(&line) {
                mailbox.orders.push(order);
                wakers.extend(mailbox.waker.take());
            }
        }
        drop(office);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    fn note_leader(&self, address: Option<String>) {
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
