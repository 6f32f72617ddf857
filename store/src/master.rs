//! The master's decisions, apart from its I/O. It is told of requests, closed lines and the time.
//!
//! An *object* has a *replica* in each of some segments. An operation *holds* the replicas whose
//! bytes it moves. A replica's range is free once its object is gone and nothing holds it, so an
//! object can always be removed at once.

mod commit;
mod eviction;
mod history;
mod journal;
mod keeping;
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
mod reserve;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod waits;
mod window;

pub use office::{Lineage, Office};
pub use policy::{Policy, Watermark};
pub use status::{Call, CallCounts, Counters, SegmentStatus, Status};

use crate::protocol::{KEY_COUNT_MAX, Refusal, Reply, Request, Stamp};
use history::History;
use keeping::Keeping;
use members::Members;
use objects::Objects;
use operations::Operations;
use placement::Turns;
use pool::Pool;
use rebuild::Rebuilding;
use recovery::Recovery;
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
    recovery: Recovery,
    rebuilding: Rebuilding,
    waits: Waits,
    turns: Turns,
    /// The latest that was given out.
    stamp: Stamp,
    /// Whether the pool is on its way down from the high watermark.
    is_draining: bool,
    /// Of the searches for windows in the current put.
    futile_step_count: usize,
    orders: Vec<(LineId, Order)>,
    counters: Counters,
}

impl State {
    pub(crate) fn new(policy: Policy, epoch: u64, lineage: Lineage) -> Self {
        let mut state = Self { policy, stamp: Stamp { epoch, sequence: 0 }, ..Self::default() };
        state.begin_recovery(lineage);
        state
    }

    /// A reply that has to wait for holders follows as an order.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        line: LineId,
        request: Request<'_>,
    ) -> Option<Reply> {
        self.advance(now);
        let (call, key_count) = (Call::of(&request), request.key_count());
        if key_count > KEY_COUNT_MAX {
            return Some(invalid("the batch has too many keys").into());
        }
        if let Request::Reserve { first_epoch, .. }
        | Request::Remove { first_epoch, .. }
        | Request::Sweep { first_epoch, .. } = request
        {
            self.note_client(first_epoch);
        }
        if removes(&request) && !self.conclude_recovery() {
            return Some(Refusal::NotYet.into());
        }
        let gate = self.gate_of(line, &request);
        let reply = self.perform(line, request).unwrap_or_else(|refusal| Some(refusal.into()))?;
        call.into_iter().for_each(|call| self.counters.note(call, &reply));
        let is_refused = matches!(reply, Reply::Refused(_));
        self.pass(if is_refused { Gate::Open } else { gate }, line, reply)
    }

    fn perform(&mut self, line: LineId, request: Request<'_>) -> Result<Option<Reply>, Refusal> {
        Ok(Some(match request {
            Request::Ping => Reply::Epoch(self.stamp.epoch),
            Request::Exists(keys) => Reply::Found(self.exists(&keys)),
            Request::Describe(keys) => Reply::Placed(self.describe(&keys)),
            Request::Open(keys) => Reply::Placed(self.open(line, &keys)?),
            Request::Reserve { items, options, writer, shunned, .. } => {
                let wish = self.wish(&options, writer, &shunned)?;
                Reply::Placed(self.reserve(line, &items, &options, wish)?)
            }
            Request::Commit { failed } => Reply::Outcomes(self.commit(line, &failed)?),
            Request::Remove { keys, force, .. } => {
                Reply::Outcomes(keys.iter().map(|key| self.remove(key, force)).collect())
            }
            Request::Sweep { pattern, force, from, .. } => self.sweep(pattern, force, from)?,
            Request::Mount(mount) => Reply::Mounted(self.mount(line, mount)?),
            Request::Summarize => Reply::Summary(self.summarize()),
            Request::Rebuild(member) => self.start_rebuild(line, member)?,
            Request::Release { failed } => {
                self.release(line, &failed);
                return Ok(None);
            }
            Request::Inventory { records, is_last } => {
                self.take_inventory(line, &records, is_last);
                return Ok(None);
            }
            Request::Beat(beat) => {
                self.beat(line, &beat);
                return Ok(None);
            }
        }))
    }

    pub(crate) fn handle_close(&mut self, now: Time, line: LineId) {
        self.advance(now);
        self.abandon(line);
        self.unmount(line, "its connection closed");
    }

    /// To be called some twenty times a second. Returns whether it has more to do at once.
    pub(crate) fn handle_time(&mut self, now: Time) -> bool {
        self.advance(now);
        for line in self.operations.overdue(now) {
            self.abandon(line);
        }
        self.review_recovery();
        self.review_members();
        self.order_rebuild();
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

/// Whether its success promises that some value is gone for good.
fn removes(request: &Request<'_>) -> bool {
    match request {
        Request::Remove { .. } | Request::Sweep { .. } => true,
        Request::Reserve { options, .. } => options.replaces,
        _ => false,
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
