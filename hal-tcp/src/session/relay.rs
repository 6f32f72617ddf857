//! A request that names device memory. Staging makes the copies, and tells the session part by part
//! which host memory the payload passes through.

use super::{Activity, Phase, Session};
use kvferry_core::{
    address::{Direction, Span},
    frame::native::Status,
};
use kvferry_hal::{ErrorKind, Fault, Result};
use kvferry_os::device_service::Relay;
use std::{mem, ops::ControlFlow};

pub(super) struct Relayed {
    relay: Box<dyn Relay>,
    direction: Direction,
    len: u64,
    /// Whether a read's status has gone ahead of its payload.
    has_answered: bool,
}

impl Session {
    /// Starts to relay a request of `len` bytes. `held` has the regions of `spans`, in order.
    pub(super) fn start_relay(
        &mut self,
        direction: Direction,
        spans: impl Iterator<Item = Span>,
        len: u64,
    ) -> Activity {
        let Some(devices) = self.server.devices.clone() else {
            self.answer(Status::Revoked);
            return Activity::Progress;
        };
        let mut at = 0;
        let with_region = |span| {
            at += usize::from(!self.held[at].span().contains(span));
            (span, self.held[at].clone())
        };
        let ranges = spans.map(with_region).collect();
        // A write's expiry and fencing token are checked before each copy into the device. A read's
        // token is checked only as each part is sent, which is after its copy out of the device.
        let expiry =
            (direction == Direction::Write).then(|| self.expiry().under(self.fencing.clone()));
        let relay = devices.relay(ranges, expiry);
        self.relayed = Some(Relayed { relay, direction, len, has_answered: false });
        self.phase = Phase::Relay;
        Activity::Progress
    }

    /// Answers [`Activity::Relay`] by waiting for the next part. An error is only for the log: the
    /// session goes on, and tells the peer.
    pub(crate) async fn relay(&mut self) -> Result<()> {
        let Some(Relayed { relay, direction, len, has_answered }) = &mut self.relayed else {
            return Ok(());
        };
        match relay.next().await {
            Ok([]) => self.phase = Phase::Relayed,
            Ok(spans) => {
                let (spans, is_read) = (spans.to_vec(), *direction == Direction::Read);
                self.phase = if is_read { Phase::Send(*len) } else { Phase::Receive };
                self.iovecs.clear();
                if is_read && !mem::replace(has_answered, true) {
                    self.queue_status(Status::Ok);
                }
                spans.into_iter().for_each(|span| self.iovecs.push(span));
            }
            // The relay reports a revoked token as an expiry, so the token is looked at first.
            Err(_)
                if self
                    .fencing
                    .as_ref()
                    .is_some_and(|(token, table)| !table.has_current(*token)) =>
            {
                self.fail_relayed(Status::Revoked)
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => self.phase = Phase::Expired,
            Err(error) if error.kind() == ErrorKind::Refused => {
                self.fail_relayed(Status::MemoryGone)
            }
            Err(error) => {
                self.fail_relayed(Status::DeviceFailed);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Once a read's status has gone, only closing the connection can tell of a failure.
    fn fail_relayed(&mut self, status: Status) {
        match self.relayed.take() {
            Some(Relayed { has_answered: true, .. }) => self.phase = Phase::Closed,
            _ => self.answer(status),
        }
    }

    /// Goes on with an expired write, once its initiator has extended it.
    pub(super) fn resume_relay(&mut self) -> Result<Activity, Fault> {
        if let ControlFlow::Break(activity) = self.start_copy()? {
            return Ok(activity);
        }
        self.phase = Phase::Relay;
        Ok(Activity::Relay)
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
