//! Keeping peers' writes to the same bytes in the order of their arrival. A peer that has given a
//! write up may send a newer one, and the old copy must not land over that.

use kvferry_core::address::{Span, overlap};
use kvferry_hal::DeviceCopy;
use kvferry_os::sync::{Condvar, Mutex, Unpoisoned};
use std::sync::Arc;

/// In order of their starts.
type Destinations = Arc<[Span]>;

/// The copies that are queued or running.
#[derive(Default)]
pub(crate) struct WriteOrder {
    /// The earliest first.
    queue: Mutex<Vec<Destinations>>,
    has_ended: Condvar,
}

/// A place in the queue, given up on drop.
pub(crate) struct Turn(Arc<WriteOrder>, Destinations);

impl WriteOrder {
    /// Turns must reach the device's threads in this order, or the threads could all wait for a
    /// turn that is still queued.
    pub(crate) fn take_turn(self: &Arc<Self>, copies: &[DeviceCopy]) -> Turn {
        let mut spans: Vec<_> = copies.iter().map(|it| Span::new(it.to, it.len)).collect();
        spans.sort_unstable_by_key(|span| span.start);
        let ours = Destinations::from(spans);
        self.queue.lock().unpoisoned().push(ours.clone());
        Turn(self.clone(), ours)
    }
}

impl Turn {
    /// Returns once no earlier write to the same bytes is left.
    pub(crate) fn wait(&self) {
        let Self(writes, ours) = self;
        let is_blocked = |queue: &mut Vec<Destinations>| {
            queue.iter().take_while(|it| !Arc::ptr_eq(it, ours)).any(|it| overlap(it, ours))
        };
        drop(writes.has_ended.wait_while(writes.queue.lock().unpoisoned(), is_blocked));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.queue.lock().unpoisoned().retain(|it| !Arc::ptr_eq(it, &self.1));
        self.0.has_ended.notify_all();
    }
}
