//! The target's side of a write's expiry, after which no copy of that write starts.
//! [`grant`](crate::grant) is the initiator's side.

use crate::panic::Unpoisoned;
use kvferry_core::{
    address::{FencingToken, Span},
    frame::native::Amendment,
};
use kvferry_hal::Region;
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
    running: Vec<RunningCopy>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct RunningCopy {
    session: u64,
    /// The time from which copies into host memory wait for this one. Never, for a device's.
    overdue_at: u64,
    /// The address of the fencing word under which it runs.
    fencing_word: Option<u64>,
}

/// One session's entry in the [`Expiries`].
#[derive(Debug)]
pub struct SessionEntry {
    /// The table that it is in.
    pub expiries: Arc<Expiries>,
    /// The number by which amendments name the session.
    pub session: u64,
}

/// One write of a session, for whoever makes its copies.
#[derive(Clone)]
pub struct Expiry {
    expiries: Arc<Expiries>,
    session: u64,
    /// How many requests the session had made, with this one.
    request_count: u64,
    /// The expiry that the request itself gives.
    time: u64,
    /// The token that a copy into a device needs, and the table that has its word.
    fencing: Option<(FencingToken, Arc<Region>)>,
}

/// Marks a copy as running until it is dropped.
#[derive(Debug)]
pub struct Running {
    expiries: Arc<Expiries>,
    entry: RunningCopy,
}

/// Why a copy may not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The write's expiry has passed, though its initiator may yet extend it.
    Expired,
    /// Its initiator has given it up, its session has ended, or its fencing token is revoked.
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

    /// Adds the session of a new connection.
    pub fn add_session(self: &Arc<Self>) -> SessionEntry {
        let State { last_session, sessions, .. } = &mut *self.state();
        *last_session += 1;
        sessions.insert(*last_session, None);
        SessionEntry { expiries: self.clone(), session: *last_session }
    }

    /// Extends or aborts the writes of a session. An abort is final. A session that has ended
    /// needs no amending.
    pub fn amend(&self, amendment: Amendment) {
        if let Some(latest) = self.state().sessions.get_mut(&amendment.session)
            && latest.is_none_or(|latest| latest.expiry.is_some())
        {
            *latest = Some(amendment);
        }
    }

    /// Whether a copy of `session` is running.
    pub fn is_copying(&self, session: u64) -> bool {
        self.state().running.iter().any(|running| running.session == session)
    }

    /// Whether a copy into a device is running under one of these fencing words. Ask after changing
    /// them: a copy that starts later then sees the change, since both take one lock.
    pub fn is_copying_under(&self, words: Span) -> bool {
        let is_wanted = |word| words.contains(Span::new(word, 1));
        self.state().running.iter().any(|running| running.fencing_word.is_some_and(is_wanted))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unpoisoned()
    }
}

impl SessionEntry {
    /// The expiry of the write that is the session's request number `request_count`, from 1 on.
    /// With no `time` it never expires.
    pub fn expiry(&self, request_count: u64, time: Option<u64>) -> Expiry {
        let Self { expiries, session } = self;
        let time = time.unwrap_or(u64::MAX);
        Expiry { expiries: expiries.clone(), session: *session, request_count, time, fencing: None }
    }
}

impl Expiry {
    /// Lets a copy into a device start only while the token is current in its table.
    #[must_use]
    pub fn under(self, fencing: Option<(FencingToken, Arc<Region>)>) -> Self {
        Self { fencing, ..self }
    }

    /// When the write expires, with its extensions so far.
    pub fn time(&self) -> Result<u64, Rejection> {
        self.time_in(&self.expiries.state())
    }

    /// To be called just before each copy into host memory.
    pub fn start_copy(&self) -> Result<Running, Rejection> {
        let state = &mut *self.expiries.state();
        let (expiry, now) = (self.time_in(state)?, self.expiries.time());
        if expiry <= now {
            return Err(Rejection::Expired);
        }
        if state.running.iter().any(|running| running.overdue_at <= now) {
            return Err(Rejection::Behind);
        }
        Ok(self.run(state, expiry))
    }

    /// To be called just before each copy into a device. No other copy is held [behind] such a
    /// one, since a stuck device would then stall every write of the engine. So the caller must
    /// keep copies to the same bytes in order.
    ///
    /// [behind]: Rejection::Behind
    pub fn start_device_copy(&self) -> Result<Running, Rejection> {
        let state = &mut *self.expiries.state();
        if self.time_in(state)? <= self.expiries.time() {
            return Err(Rejection::Expired);
        }
        if self.fencing.as_ref().is_some_and(|(token, table)| !table.has_current(*token)) {
            return Err(Rejection::Aborted);
        }
        Ok(self.run(state, u64::MAX))
    }

    fn time_in(&self, state: &State) -> Result<u64, Rejection> {
        match state.sessions.get(&self.session) {
            None | Some(Some(Amendment { expiry: None, .. })) => Err(Rejection::Aborted),
            Some(Some(Amendment { expiry: Some(extended), request_count, .. }))
                if self.request_count <= *request_count =>
            {
                Ok(self.time.max(*extended))
            }
            Some(_) => Ok(self.time),
        }
    }

    fn run(&self, state: &mut State, overdue_at: u64) -> Running {
        let fencing_word = self.fencing.as_ref().map(|(token, _)| token.word.0);
        let entry = *state.running.push_mut(RunningCopy {
            session: self.session,
            overdue_at,
            fencing_word,
        });
        Running { expiries: self.expiries.clone(), entry }
    }
}

impl Drop for SessionEntry {
    fn drop(&mut self) {
        self.expiries.state().sessions.remove(&self.session);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let running = &mut self.expiries.state().running;
        if let Some(at) = running.iter().position(|entry| *entry == self.entry) {
            running.swap_remove(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kvferry_core::address::RemoteAddr;
    use kvferry_hal::{Memory, PeerAccess};
    use std::{
        sync::atomic::{AtomicU64, Ordering},
        thread,
        time::Duration,
    };

    const FAR: u64 = 1 << 30;

    #[test]
    fn extension_covers_only_its_requests_and_abort_is_final() {
        let expiries = Arc::<Expiries>::default();
        let session_entry = expiries.add_session();
        let amend = |expiry| {
            expiries.amend(Amendment { session: session_entry.session, request_count: 2, expiry });
        };
        let rejection =
            |request_count, expiry| session_entry.expiry(request_count, expiry).start_copy().err();
        assert_eq!(rejection(2, Some(1)), Some(Rejection::Expired));
        amend(Some(FAR));
        assert_eq!(
            [rejection(2, Some(1)), rejection(3, Some(1))],
            [None, Some(Rejection::Expired)]
        );
        amend(None);
        amend(Some(FAR));
        assert_eq!(rejection(3, Some(FAR)), Some(Rejection::Aborted));
    }

    #[test]
    fn device_copy_holds_up_its_fence_and_none_starts_after_it() {
        let word = AtomicU64::new(7);
        let span = Span::new(word.as_ptr().expose_provenance() as u64, 8);
        // SAFETY: `word` outlives the region, and is only ever accessed atomically.
        let table = unsafe { Region::new(span, Memory::Host) }.with_peer_access(PeerAccess::Read);
        let token = FencingToken { word: RemoteAddr(span.start), value: 7 };
        let session_entry = Arc::<Expiries>::default().add_session();
        let write = session_entry.expiry(1, None).under(Some((token, table.into())));
        let running = write.start_device_copy().unwrap();
        word.store(8, Ordering::Relaxed);
        assert!(session_entry.expiries.is_copying_under(span));
        assert!(!session_entry.expiries.is_copying_under(Span::new(span.start + 8, 8)));
        drop(running);
        assert!(!session_entry.expiries.is_copying_under(span));
        assert_eq!(write.start_device_copy().err(), Some(Rejection::Aborted));
    }

    #[test]
    fn later_write_waits_for_a_copy_that_has_outlasted_its_expiry() {
        let expiries = Arc::<Expiries>::default();
        let (old, new) = (expiries.add_session(), expiries.add_session());
        let start = || old.expiry(1, Some(expiries.time() + 5)).start_copy().ok();
        let running = std::iter::repeat_with(start).flatten().next().unwrap();
        thread::sleep(Duration::from_millis(6));
        assert_eq!(new.expiry(1, None).start_copy().err(), Some(Rejection::Behind));
        drop(running);
        assert!(new.expiry(1, None).start_copy().is_ok());
    }
}
