//! The master's decisions, apart from its I/O. It is told of requests, closed lines and the time.
//!
//! An *object* has a *replica* in each of some segments. An operation *holds* the replicas whose
//! bytes it moves. A replica's range is free once its object is gone and nothing holds it, so an
//! object can always be removed at once.

mod commit;
mod copies;
mod drain;
mod eviction;
mod history;
mod journal;
mod keeping;
mod loading;
mod lookup;
mod members;
mod objects;
mod office;
mod operations;
mod placement;
mod policy;
mod pool;
mod rebuild;
mod recovery;
mod removals;
mod reserve;
mod roster;
mod saved;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod waits;
mod window;

pub use office::Office;
pub use policy::{Policy, Watermark};
pub use roster::Probe;
pub use saved::{Inheritance, Save};
pub use status::{Call, CallCounts, Counters, SegmentStatus, Status};

use crate::protocol::{Outcome, Refusal, Reply, Request, Stamp};
use history::History;
use keeping::Keeping;
use members::Members;
use objects::Objects;
use operations::Operations;
use placement::Turns;
use pool::Pool;
use rebuild::Rebuilding;
use recovery::Recovery;
use removals::Log;
use roster::Roster;
use saved::Saving;
use std::time::Duration;
use waits::{Gate, Waits};

/// Nanoseconds on the master's own clock.
pub(crate) type Time = u64;
/// Names a connection.
pub type LineId = u64;

/// What the server is to do with a line, unasked.
#[derive(Debug, PartialEq)]
pub(crate) enum Order {
    Send(Reply),
    Close,
}

#[derive(Default)]
pub(crate) struct State {
    policy: Policy,
    now: Time,
    objects: Objects,
    pool: Pool,
    keeping: Keeping,
    history: History,
    operations: Operations,
    members: Members,
    roster: Roster,
    log: Log,
    saving: Saving,
    recovery: Recovery,
    rebuilding: Rebuilding,
    waits: Waits,
    turns: Turns,
    /// The latest that was given out.
    stamp: Stamp,
    /// Whether the pool is on its way down from the high watermark.
    is_above_watermark: bool,
    /// Of the searches for windows in the current put.
    futile_step_count: usize,
    orders: Vec<(LineId, Order)>,
    counters: Counters,
}

impl State {
    pub(crate) fn new(policy: Policy, inheritance: Inheritance) -> Self {
        let saving = Saving::new(&inheritance);
        let Inheritance { epoch, earlier_epoch, roster, log, .. } = inheritance;
        let stamp = Stamp { epoch, sequence: 0 };
        let mut state = Self { policy, stamp, log, saving, ..Self::default() };
        state.begin_recovery(earlier_epoch, roster);
        state
    }

    /// A reply that has to wait for holders, or for the storage, follows as an order.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        line: LineId,
        request: Request<'_>,
    ) -> Option<Reply> {
        self.advance(now);
        if let Err(refusal) = request.check_size().and_then(|()| self.check_recovered(&request)) {
            return Some(refusal.into());
        }
        let call = Call::of(&request);
        let answer = self.perform(line, request).transpose()?;
        self.answer(line, call, answer)
    }

    fn perform(&mut self, line: LineId, request: Request<'_>) -> Outcome<Option<(Reply, Gate)>> {
        let open = |reply| Ok(Some((reply, Gate::Open)));
        match request {
            Request::Ping => {
                self.hear(line);
                return open(Reply::Done);
            }
            Request::Exists(keys) => return open(Reply::Found(self.exists(&keys))),
            Request::Describe(keys) => return open(Reply::Placed(self.describe(&keys))),
            Request::Open(keys) => return open(Reply::Placed(self.open(line, &keys)?)),
            Request::Reserve { items, options, writer, shunned } => {
                let wish = self.wish(&options, writer, &shunned)?;
                return self.reserve(line, &items, &options, wish).map(Some);
            }
            Request::Commit { failed } => return self.commit(line, &failed),
            Request::Remove { keys, force } => return Ok(Some(self.remove_keys(&keys, force))),
            Request::Sweep { pattern, force, from } => {
                return self.sweep(pattern, force, from).map(Some);
            }
            Request::Mount(mount) => return open(Reply::Mounted(self.mount(line, mount)?)),
            Request::Summarize => return open(Reply::Summary(self.summarize())),
            Request::Copy { member, drain, shunned } => {
                return self.start_copies(line, member, drain, &shunned).map(Some);
            }
            Request::Drain { segments, is_cancelled: true, .. } => {
                self.cancel_drains(&segments);
                return open(Reply::Done);
            }
            Request::Drain { segments, targets, .. } => {
                return self.order_drains(&segments, &targets).and_then(|()| open(Reply::Done));
            }
            Request::Release { failed } => self.release(line, &failed),
            Request::Renew => self.operations.renew(line, self.now),
            Request::Inventory { records, is_last } => self.take_inventory(line, &records, is_last),
            Request::Beat(beat) => self.beat(line, &beat),
            Request::Leave => self.leave(line),
        }
        Ok(None)
    }

    /// Counts the call, and gives its reply unless that has to wait.
    fn answer(
        &mut self,
        line: LineId,
        call: Option<Call>,
        answer: Outcome<(Reply, Gate)>,
    ) -> Option<Reply> {
        let (reply, gate) = answer.unwrap_or_else(|refusal| (refusal.into(), Gate::Open));
        call.into_iter().for_each(|call| self.counters.note(call, &reply));
        self.pass(gate, line, reply)
    }

    pub(crate) fn handle_close(&mut self, now: Time, line: LineId) {
        self.advance(now);
        self.waits.forget(line);
        self.abandon(line);
        self.disconnect(line);
    }

    /// To be called some twenty times a second. Returns whether it has more to do at once.
    pub(crate) fn handle_time(&mut self, now: Time) -> bool {
        self.advance(now);
        for line in self.operations.overdue(now) {
            self.abandon(line);
        }
        self.review_members();
        self.review_roster();
        self.trim_log();
        self.review_waits();
        self.order_rebuild();
        self.remind_drains();
        self.send_due_pages();
        self.reassure_waiting();
        self.evict_to_watermark()
    }

    pub(crate) fn take_orders(&mut self) -> Vec<(LineId, Order)> {
        std::mem::take(&mut self.orders)
    }

    fn advance(&mut self, now: Time) {
        self.now = now;
        self.end_leases_and_pins();
    }

    fn next_stamp(&mut self) -> Stamp {
        self.stamp.sequence += 1;
        self.stamp
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

fn invalid(cause: impl Into<String>) -> Refusal {
    Refusal::Invalid(cause.into())
}

pub(crate) fn later(time: Time, delay: Duration) -> Time {
    time.saturating_add(delay.as_nanos().try_into().unwrap_or(Time::MAX))
}
