//! What lets another thread end a caller's sleep.

use super::{Interest, interest::EVENT_COUNT_MAX, poll_fd};
use kvferry_hal::{Error, ErrorKind, Result};
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::eventfd::{EfdFlags, EventFd},
};
use std::{array, os::fd::AsFd, sync::Arc, task::Wake, time::Instant};

pub(super) struct Notifier(EventFd);

impl Notifier {
    pub(super) fn new() -> Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let event = event.map_err(|e| Error::os(ErrorKind::Exhausted, "no event fd", e))?;
        Ok(Arc::new(Self(event)))
    }

    fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }

    /// Sleeps until either notifier is woken or the interest is met, and resets this one.
    pub(super) fn sleep(&self, other: &Self, interest: &Interest) {
        let events = interest.events();
        let mut all: [_; 2 + EVENT_COUNT_MAX] = array::from_fn(|at| match at {
            0 => self.poll_fd(),
            1 => other.poll_fd(),
            _ => events.get(at - 2).map_or_else(|| self.poll_fd(), poll_fd),
        });
        let timeout =
            interest.deadline.map(|time| time.saturating_duration_since(Instant::now()).into());
        // A signal ends the sleep early, which every task allows for.
        if ppoll(&mut all[..2 + events.len()], timeout, None).is_ok() && all[0].any() == Some(true)
        {
            let _ = self.0.read();
        }
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        // The write fails only when the count is full, and then the sleeper is woken anyway.
        let _ = self.0.write(1);
    }
}
