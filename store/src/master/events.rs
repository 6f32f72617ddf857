//! The objects that come and go, as a queue for whoever tells cache-aware routers of them.

use crate::tenant::{self, Tenant};
use std::{collections::VecDeque, mem};

/// The most bytes of keys and groups that wait in the queue.
const QUEUE_LEN_MAX: usize = 64 << 20;

/// An object has been stored, or is gone for any cause.
pub struct Event {
    /// False if the object is gone.
    pub is_stored: bool,
    scoped_key: Box<[u8]>,
    scoped_group: Box<[u8]>,
}

/// What has happened in one term since the events were last taken.
pub struct Events {
    /// The first epoch of the term. A new term starts with no objects, and has no events for that.
    pub term: u64,
    /// How many events before these found the queue full.
    pub dropped_count: u64,
    /// The events, in order.
    pub events: VecDeque<Event>,
}

#[derive(Default)]
pub(super) struct EventQueue {
    term: u64,
    count_max: usize,
    events: VecDeque<Event>,
    len: usize,
    dropped_count: u64,
}

impl Event {
    /// The name of the object's tenant.
    pub fn tenant(&self) -> String {
        Tenant::name_of(tenant::split(&self.scoped_key).0)
    }

    /// The object's key.
    pub fn key(&self) -> &[u8] {
        tenant::split(&self.scoped_key).1
    }

    /// The name of the object's group, or an empty one.
    pub fn group(&self) -> &[u8] {
        tenant::split(&self.scoped_group).1
    }

    fn len(&self) -> usize {
        self.scoped_key.len() + self.scoped_group.len()
    }
}

impl EventQueue {
    pub(super) fn new(term: u64, count_max: usize) -> Self {
        Self { term, count_max, ..Self::default() }
    }

    /// A full queue drops its oldest events, so that the master never waits.
    pub(super) fn push(&mut self, is_stored: bool, key: &[u8], group: &[u8]) {
        if self.count_max == 0 {
            return;
        }
        let event = Event { is_stored, scoped_key: key.into(), scoped_group: group.into() };
        self.len += event.len();
        self.events.push_back(event);
        while self.events.len() > self.count_max || self.len > QUEUE_LEN_MAX {
            self.len -= self.events.pop_front().map_or(0, |oldest| oldest.len());
            self.dropped_count += 1;
        }
    }

    pub(super) fn take(&mut self) -> Events {
        let Self { term, events, dropped_count, .. } =
            mem::replace(self, Self::new(self.term, self.count_max));
        Events { term, dropped_count, events }
    }
}
