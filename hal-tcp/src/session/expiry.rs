//! Keeping a write to its expiry, and asking its initiator for more time.

use super::{Activity, Phase, Session};
use crate::fault::{CLOSED, unless_blocked};
use kvferry_core::frame::{
    STATUS_LEN,
    native::{Amendment, Status},
};
use kvferry_hal::{Fault, FaultKind};
use kvferry_os::{
    expiry::{Expiry, Rejection, Running},
    socket,
};
use std::{io::Write, ops::ControlFlow, time::Duration};

/// How often to ask for an extension, in milliseconds, since one can be lost.
const ASK_PERIOD: u64 = 1000;
const PAUSE_MIN: Duration = Duration::from_millis(1);
/// An expired write polls for its extension after the time since its expiry, divided by this.
const PAUSE_RATIO: u64 = 8;
const PAUSE_MAX: Duration = Duration::from_millis(250);

const ABORTED: Fault = Fault::new(FaultKind::Disconnected, "the peer has given its write up");

/// The times of the current write, on the engine's clock.
#[derive(Clone, Copy)]
pub(super) struct WriteTimes {
    /// The expiry, with the extensions that were seen so far.
    expiry: u64,
    /// When to ask for an extension.
    ask_at: u64,
}

impl WriteTimes {
    /// Asks for an extension after half of the time left, so that the answer comes before expiry.
    pub(super) fn new(expiry: u64, time: u64) -> Self {
        Self { expiry, ask_at: expiry.midpoint(time).min(expiry) }
    }
}

impl Session {
    /// The right to one copy of the current write, or else what to wait for.
    pub(super) fn start_copy(&mut self) -> Result<ControlFlow<Activity, Running>, Fault> {
        // The kernel still delivers what came before a reset, but the peer has given that write up.
        if socket::is_broken(&self.socket) {
            return Err(CLOSED);
        }
        let (expiry, time) = (self.expiry(), self.session_entry.expiries.time());
        if let Some(write_times) = self.write_times.filter(|write_times| write_times.ask_at <= time)
        {
            match expiry.time() {
                Ok(extended) if write_times.expiry < extended => {
                    self.write_times = Some(WriteTimes::new(extended, time))
                }
                _ => self.ask(time)?,
            }
        }
        let pause = match expiry.start_copy() {
            Ok(running) => return Ok(ControlFlow::Continue(running)),
            Err(Rejection::Aborted) => return Err(ABORTED),
            Err(Rejection::Behind) => 0,
            Err(Rejection::Expired) => {
                self.write_times.map_or(0, |write_times| time.saturating_sub(write_times.expiry))
                    / PAUSE_RATIO
            }
        };
        let pause = Duration::from_millis(pause).clamp(PAUSE_MIN, PAUSE_MAX);
        Ok(ControlFlow::Break(Activity::Paused(pause)))
    }

    /// The current write's expiry.
    pub(super) fn expiry(&self) -> Expiry {
        self.session_entry
            .expiry(self.request_count, self.write_times.map(|write_times| write_times.expiry))
    }

    fn ask(&mut self, time: u64) -> Result<(), Fault> {
        if let Some(write_times) = &mut self.write_times {
            write_times.ask_at = time + ASK_PERIOD;
        }
        match unless_blocked((&**self.socket).write(&Status::Expiring(time).encode()))? {
            None | Some(STATUS_LEN) => Ok(()),
            Some(_) => Err(Fault::new(FaultKind::Protocol, "the peer does not read its statuses")),
        }
    }

    pub(super) fn amend(&mut self, amendment: Amendment) -> Activity {
        if amendment != Amendment::KEEP_ALIVE {
            self.session_entry.expiries.amend(amendment);
            self.phase = Phase::Amend(amendment);
        }
        Activity::Progress
    }

    /// Confirms an abort only after any running copy of that session has ended.
    pub(super) fn confirm(&mut self, Amendment { session, expiry, .. }: Amendment) -> Activity {
        if expiry.is_none() && self.session_entry.expiries.is_copying(session) {
            return Activity::Paused(PAUSE_MIN);
        }
        self.answer(Status::Ok);
        Activity::Progress
    }
}
