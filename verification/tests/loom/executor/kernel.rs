//! Stand-ins for epoll and event descriptors. A socket is ready as soon as it is watched, and an
//! alarm goes off only if it is due as it is set, since the clock stands still.

use crate::sync::{Condvar, Mutex};
use kvferry_core::slots::Id;
use kvferry_hal::Wait;
use std::{
    io, mem,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

/// Edge-triggered: one wait takes all the notifications so far.
#[derive(Default)]
pub(crate) struct Reactor {
    /// `None` is a notification.
    due: Mutex<Vec<Option<Event>>>,
    change: Condvar,
}

pub(crate) enum Event {
    Alarm,
    Ready(Id),
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self::default())
    }

    pub(crate) fn wait(&self, may_sleep: bool) -> impl Iterator<Item = Event> {
        let due = self.change.wait_while(self.due.lock().unwrap(), |it| may_sleep && it.is_empty());
        mem::take(&mut *due.unwrap()).into_iter().flatten()
    }

    pub(crate) fn notify(&self) {
        self.give(None);
    }

    pub(crate) fn watch(&self, id: Id, events: &[Wait]) -> io::Result<()> {
        events.iter().for_each(|_| self.give(Some(Event::Ready(id))));
        Ok(())
    }

    pub(crate) fn set_alarm(&self, time: Duration) -> io::Result<()> {
        if time.is_zero() {
            self.give(Some(Event::Alarm));
        }
        Ok(())
    }

    fn give(&self, event: Option<Event>) {
        self.due.lock().unwrap().push(event);
        self.change.notify_one();
    }
}

/// Level-triggered: whether it is set, and who sleeps on it.
pub(crate) struct Notifier(Mutex<(bool, Vec<Waker>)>);

impl Notifier {
    pub(crate) fn new() -> kvferry_hal::Result<Arc<Self>> {
        Ok(Arc::new(Self(Mutex::default())))
    }

    pub(super) fn sleep(&self, other: &Notifier, _: &super::Interest) {
        let sleeper = Arc::new(Reactor::default());
        let is_set = |notifier: &Notifier| {
            let (is_set, sleepers) = &mut *notifier.0.lock().unwrap();
            sleepers.push(sleeper.clone().into());
            *is_set
        };
        if !is_set(self) && !is_set(other) {
            drop(sleeper.wait(true));
        }
        self.0.lock().unwrap().0 = false;
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        let (is_set, sleepers) = &mut *self.0.lock().unwrap();
        *is_set = true;
        sleepers.drain(..).for_each(Waker::wake);
    }
}

impl Wake for Reactor {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
