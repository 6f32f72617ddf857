//! A request that names device memory. The session's owner makes the copies, and tells it piece by
//! piece which host memory the payload passes through.

use super::{Activity, Phase, Session};
use kvferry_core::{
    address::{Direction, Span},
    frame::native::Status,
};
use kvferry_hal::{Fault, FaultKind, RegionSource};
use std::ops::ControlFlow;

pub(super) struct Relayed<H> {
    direction: Direction,
    len: u64,
    /// Until the owner takes them.
    spans: Option<Vec<(Span, H)>>,
    /// Whether a read's status has gone ahead of its payload.
    has_answered: bool,
}

/// A request's direction, and each of its ranges with the region that holds it.
type Request<H> = (Direction, Vec<(Span, H)>);

impl<R: RegionSource> Session<R> {
    /// `held` has the regions of `spans`, in order.
    pub(super) fn defer(
        &mut self,
        direction: Direction,
        spans: impl Iterator<Item = Span>,
        len: u64,
    ) -> Activity {
        // To revoke a fencing token waits for the copies under it, and a device's could take any time.
        if self.fencing_token.is_some() {
            self.answer(Status::Revoked);
            return Activity::Progress;
        }
        let mut at = 0;
        let pair = |span| {
            at += usize::from(!self.held[at].span.contains(span));
            (span, self.held[at].clone())
        };
        let spans = Some(spans.map(pair).collect());
        self.relayed = Some(Relayed { direction, len, spans, has_answered: false });
        self.phase = Phase::Relay;
        Activity::Progress
    }

    /// At a request's first [`Activity::Relay`], what it asks for.
    pub fn take_request(&mut self) -> Option<Request<R::Handle>> {
        self.relayed.as_mut().and_then(|it| Some((it.direction, it.spans.take()?)))
    }

    /// Answers [`Activity::Relay`]: a copy into the device found the write [expired](Self::expiry).
    /// The next `Relay` comes once it is extended.
    pub fn await_extension(&mut self) {
        self.phase = Phase::Expired;
    }

    pub(super) fn resume_relay(&mut self) -> Result<Activity, Fault> {
        if let ControlFlow::Break(activity) = self.start_copy()? {
            return Ok(activity);
        }
        self.phase = Phase::Relay;
        Ok(Activity::Relay)
    }

    /// Answers [`Activity::Relay`]: the next bytes of payload go to, or come from, `spans`.
    ///
    /// # Safety
    /// There must be one or more, and none empty. Each must lie in a host region of the request, or
    /// be the session's to read and write for as long as it is polled and has not asked again.
    pub unsafe fn relay(&mut self, spans: &[Span]) {
        let Some(Relayed { direction, len, has_answered, .. }) = &mut self.relayed else { return };
        let is_read = *direction == Direction::Read;
        self.phase = if is_read { Phase::Send(*len) } else { Phase::Receive };
        self.segments.clear();
        if is_read && !std::mem::replace(has_answered, true) {
            self.queue_status(Status::Ok);
        }
        spans.iter().for_each(|&span| self.segments.push(span));
    }

    /// Answers [`Activity::Relay`]: all of the payload is in its destination, or never will be.
    pub fn conclude(&mut self, result: Result<(), Fault>) {
        match result {
            Ok(()) => self.phase = Phase::Relayed,
            Err(_) if self.relayed.as_ref().is_some_and(|it| it.has_answered) => {
                self.phase = Phase::Closed
            }
            Err(fault) if fault.kind == FaultKind::Device => self.answer(Status::DeviceFailed),
            Err(_) => self.answer(Status::MemoryGone),
        }
    }

    pub(super) fn finish_relayed(&mut self) -> Activity {
        self.held.clear();
        self.phase = Phase::Request;
        let Some(Relayed { direction, len, .. }) = self.relayed.take() else {
            return Activity::Progress;
        };
        if direction == Direction::Write {
            self.answer(Status::Ok);
        }
        Activity::Served(direction, len)
    }
}
