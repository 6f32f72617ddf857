//! The target's side of an expiry: no copy of a write starts after it.

use kvferry_core::frame::native::Amendment;
use kvferry_os::panic::Unpoisoned;
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

/// One engine's clock, and what its sessions must know of each other to keep writes in order.
#[derive(Debug)]
pub struct Expiries {
    epoch: Instant,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    last_session: u64,
    /// Every session, with its latest amendment.
    sessions: HashMap<u64, Option<Amendment>>,
    /// The session and the expiry of each copy that is running.
    running: Vec<(u64, u64)>,
}

/// One session's entry in the [`Expiries`].
#[derive(Debug)]
pub struct Enrolment {
    expiries: Arc<Expiries>,
    pub(crate) session: u64,
}

/// Marks a copy as running until it is dropped.
#[derive(Debug)]
pub struct Running {
    expiries: Arc<Expiries>,
    session: u64,
    /// As amended.
    pub(crate) expiry: u64,
}

/// Why a copy may not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barred {
    /// The write's expiry has passed, though its initiator may yet extend it.
    Expired,
    /// Its initiator has given it up.
    Aborted,
    /// Another session's copy has outlasted its expiry. That write may have been reported as failed
    /// and repeated as this one, so it must end first.
    Behind,
}

impl Default for Expiries {
    fn default() -> Self {
        Self { epoch: Instant::now(), state: Mutex::default() }
    }
}

impl Expiries {
    /// The engine's clock, in milliseconds from 1 on.
    pub fn time(&self) -> u64 {
        u64::try_from(self.epoch.elapsed().as_millis() + 1).unwrap_or(u64::MAX)
    }

    /// For a new connection.
    pub fn enrol(self: &Arc<Self>) -> Enrolment {
        let State { last_session, sessions, .. } = &mut *self.state();
        *last_session += 1;
        sessions.insert(*last_session, None);
        Enrolment { expiries: self.clone(), session: *last_session }
    }

    /// An abort is final. A session that has ended needs no amending.
    pub(crate) fn amend(&self, amendment: Amendment) {
        if let Some(latest) = self.state().sessions.get_mut(&amendment.session)
            && latest.is_none_or(|latest| latest.expiry.is_some())
        {
            *latest = Some(amendment);
        }
    }

    pub(crate) fn is_copying(&self, session: u64) -> bool {
        self.state().running.iter().any(|running| running.0 == session)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}

impl Enrolment {
    /// Those that it is in.
    pub fn expiries(&self) -> &Expiries {
        &self.expiries
    }

    /// To be called just before each copy of a write. `request_count` counts the session's requests
    /// up to and with that write.
    pub fn start_copy(&self, request_count: u64, expiry: Option<u64>) -> Result<Running, Barred> {
        let (Self { expiries, session }, mut state) = (self, self.expiries.state());
        let mut expiry = expiry.unwrap_or(u64::MAX);
        if let Some(amendment) = state.sessions[session] {
            let extended = amendment.expiry.ok_or(Barred::Aborted)?;
            if request_count <= amendment.request_count {
                expiry = expiry.max(extended);
            }
        }
        let time = expiries.time();
        if expiry <= time {
            return Err(Barred::Expired);
        }
        if state.running.iter().any(|running| running.1 <= time) {
            return Err(Barred::Behind);
        }
        state.running.push((*session, expiry));
        Ok(Running { expiries: expiries.clone(), session: *session, expiry })
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        self.expiries.state().sessions.remove(&self.session);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.expiries.state().running.retain(|running| running.0 != self.session);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{thread, time::Duration};

    const FAR: u64 = 1 << 30;

    #[test]
    fn extension_covers_only_its_requests_and_abort_is_final() {
        let expiries = Arc::<Expiries>::default();
        let enrolment = expiries.enrol();
        let amend = |expiry| {
            expiries.amend(Amendment { session: enrolment.session, request_count: 2, expiry });
        };
        let barred = |request_count, expiry| enrolment.start_copy(request_count, expiry).err();
        assert_eq!(barred(2, Some(1)), Some(Barred::Expired));
        amend(Some(FAR));
        assert_eq!([barred(2, Some(1)), barred(3, Some(1))], [None, Some(Barred::Expired)]);
        amend(None);
        amend(Some(FAR));
        assert_eq!(barred(3, Some(FAR)), Some(Barred::Aborted));
    }

    #[test]
    fn later_write_waits_for_a_copy_that_has_outlasted_its_expiry() {
        let expiries = Arc::<Expiries>::default();
        let (old, new) = (expiries.enrol(), expiries.enrol());
        let start = || old.start_copy(1, Some(expiries.time() + 5)).ok();
        let running = std::iter::repeat_with(start).flatten().next().unwrap();
        thread::sleep(Duration::from_millis(6));
        assert_eq!(new.start_copy(1, None).err(), Some(Barred::Behind));
        drop(running);
        assert!(new.start_copy(1, None).is_ok());
    }
}
