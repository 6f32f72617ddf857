//! What lets another thread end a caller's sleep.

use super::{Wish, poll_fd};
use crate::{Error, ErrorKind, Result};
use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::eventfd::{EfdFlags, EventFd},
};
use std::{os::fd::AsFd, sync::Arc, task::Wake, time::Instant};

pub(super) struct Bell(EventFd);

impl Bell {
    pub(super) fn new() -> Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let event = event.map_err(|e| Error::os(ErrorKind::Exhausted, "no event descriptor", e))?;
        Ok(Arc::new(Self(event)))
    }

    fn ringing(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLIN)
    }

    /// Sleeps until either bell rings or the wish comes true, and silences this one.
    pub(super) fn sleep(&self, other: &Bell, wish: Wish) {
        let wished = wish.event.as_ref().map_or_else(|| self.ringing(), poll_fd);
        let mut events = [self.ringing(), other.ringing(), wished];
        let timeout =
            wish.deadline.map(|time| time.saturating_duration_since(Instant::now()).into());
        // A signal ends the sleep early, which every task allows for.
        if ppoll(&mut events, timeout, None).is_ok() && events[0].any() == Some(true) {
            let _ = self.0.read();
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // This fails only when the count is full, and then the bell is already ringing.
        let _ = self.0.write(1);
    }
}
