//! Stand-ins for epoll and event descriptors. A socket is ready as soon as it is watched, and an
//! alarm goes off as soon as it is set.

use crate::sync::{Condvar, Mutex};
use kvferry_core::slots::Id;
use kvferry_hal::Wait;
use std::{
    io, mem,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

/// Edge-triggered: one wait takes all the rings so far.
#[derive(Default)]
pub(crate) struct Reactor {
    /// A ring is none.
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

    pub(crate) fn ring(&self) {
        self.give(None);
    }

    pub(crate) fn watch(&self, id: Id, _: Wait) -> io::Result<()> {
        self.give(Some(Event::Ready(id)));
        Ok(())
    }

    pub(crate) fn set_alarm(&self, _: Duration) -> io::Result<()> {
        self.give(Some(Event::Alarm));
        Ok(())
    }

    fn give(&self, event: Option<Event>) {
        self.due.lock().unwrap().push(event);
        self.change.notify_one();
    }
}

/// Level-triggered: whether it rings, and who sleeps on it.
pub(crate) struct Bell(Mutex<(bool, Vec<Waker>)>);

impl Bell {
    pub(crate) fn new() -> crate::Result<Arc<Self>> {
        Ok(Arc::new(Self(Mutex::default())))
    }

    pub(super) fn sleep(&self, other: &Bell, _: super::Wish) {
        let sleeper = Arc::new(Reactor::default());
        let rings = |bell: &Bell| {
            let (rings, sleepers) = &mut *bell.0.lock().unwrap();
            sleepers.push(sleeper.clone().into());
            *rings
        };
        if !rings(self) && !rings(other) {
            drop(sleeper.wait(true));
        }
        self.0.lock().unwrap().0 = false;
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let (rings, sleepers) = &mut *self.0.lock().unwrap();
        *rings = true;
        sleepers.drain(..).for_each(Waker::wake);
    }
}

impl Wake for Reactor {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
