//! The master's decisions, apart from its I/O. It is told of requests, closed connections and the time.
//!
//! An *object* has a *replica* in each of some segments. An operation *holds* the replicas whose
//! bytes it moves. A replica's range is free once its object is gone and nothing holds it, so an
//! object can always be removed at once.

mod commit;
mod copies;
mod drain;
mod eviction;
mod history;
mod loading;
mod lookup;
mod member_list;
mod members;
mod objects;
mod operations;
mod placement;
mod policy;
mod pool;
mod rebuild;
mod recovery;
mod removals;
mod replica_log;
mod reserve;
mod retention;
mod saved;
mod status;
mod table;
mod term;
#[cfg(test)]
mod tests;
mod waits;
mod window;

pub use member_list::Probe;
pub use policy::{Policy, Watermark};
pub use saved::{InitialState, Save};
pub use status::{Call, CallCounts, Counters, SegmentStatus, Status};
pub use term::MasterCore;

use crate::protocol::{Outcome, Refusal, Reply, Request, Stamp};
use history::History;
use member_list::MemberList;
use members::Members;
use objects::Objects;
use operations::Operations;
use placement::Turns;
use pool::Pool;
use rebuild::Rebuilding;
use recovery::Recovery;
use removals::Log;
use retention::Retention;
use saved::Saving;
use std::time::Duration;
use waits::{Barrier, Waits};

/// Nanoseconds on the master's own clock.
pub(crate) type Time = u64;
/// Names a connection.
pub type ConnectionId = u64;

/// What the server is to do with a connection, unasked.
#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Send(Reply),
    Close,
}

#[derive(Default)]
pub(crate) struct State {
    policy: Policy,
    now: Time,
    objects: Objects,
    pool: Pool,
    retention: Retention,
    history: History,
    operations: Operations,
    members: Members,
    member_list: MemberList,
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
    actions: Vec<(ConnectionId, Action)>,
    counters: Counters,
}

impl State {
    pub(crate) fn new(policy: Policy, initial: InitialState) -> Self {
        let saving = Saving::new(&initial);
        let InitialState { epoch, earlier_epoch, member_list, log, .. } = initial;
        let stamp = Stamp { epoch, sequence: 0 };
        let mut state = Self { policy, stamp, log, saving, ..Self::default() };
        state.begin_recovery(earlier_epoch, member_list);
        state
    }

    /// A reply that has to wait for holders, or for the storage, follows as an order.
    pub(crate) fn handle(
        &mut self,
        now: Time,
        connection: ConnectionId,
        request: Request<'_>,
    ) -> Option<Reply> {
        self.advance(now);
        if let Err(refusal) = request.check_size().and_then(|()| self.check_recovered(&request)) {
            return Some(refusal.into());
        }
        let call = Call::of(&request);
        let answer = self.perform(connection, request).transpose()?;
        self.answer(connection, call, answer)
    }

    fn perform(
        &mut self,
        connection: ConnectionId,
        request: Request<'_>,
    ) -> Outcome<Option<(Reply, Barrier)>> {
        let open = |reply| Ok(Some((reply, Barrier::Open)));
        match request {
            Request::Ping => return open(Reply::Done),
            Request::Exists(keys) => return open(Reply::Found(self.exists(&keys))),
            Request::Describe(keys) => return open(Reply::Placed(self.describe(&keys))),
            Request::Open(keys) => return open(Reply::Placed(self.open(connection, &keys)?)),
            Request::Reserve { items, options, writer, avoided } => {
                let preferences = self.preferences(&options, writer, &avoided)?;
                return self.reserve(connection, &items, &options, preferences).map(Some);
            }
            Request::Commit { failed } => return self.commit(connection, &failed),
            Request::Remove { keys, force } => return Ok(Some(self.remove_keys(&keys, force))),
            Request::RemoveMatching { pattern, force, from } => {
                return self.remove_matching(pattern, force, from).map(Some);
            }
            Request::Mount(mount) => return open(Reply::Mounted(self.mount(connection, mount)?)),
            Request::Summarize => return open(Reply::Summary(self.summarize())),
            Request::Copy { member, drain, avoided } => {
                return self.start_copies(connection, member, drain, &avoided).map(Some);
            }
            Request::Drain { segments, is_cancelled: true, .. } => {
                self.cancel_drains(&segments);
                return open(Reply::Done);
            }
            Request::Drain { segments, targets, .. } => {
                return self.start_drains(&segments, &targets).and_then(|()| open(Reply::Done));
            }
            Request::Release { failed } => self.release(connection, &failed),
            Request::Renew => self.operations.renew(connection, self.now),
            Request::Inventory { entries, is_last } => {
                self.take_inventory(connection, &entries, is_last)
            }
            Request::Heartbeat(heartbeat) => self.heartbeat(connection, &heartbeat),
            Request::Leave => self.leave(connection),
        }
        Ok(None)
    }

    /// Counts the call, and gives its reply unless that has to wait.
    fn answer(
        &mut self,
        connection: ConnectionId,
        call: Option<Call>,
        answer: Outcome<(Reply, Barrier)>,
    ) -> Option<Reply> {
        let (reply, barrier) = answer.unwrap_or_else(|refusal| (refusal.into(), Barrier::Open));
        call.into_iter().for_each(|call| self.counters.record(call, &reply));
        self.pass(barrier, connection, reply)
    }

    pub(crate) fn handle_close(&mut self, now: Time, connection: ConnectionId) {
        self.advance(now);
        self.waits.forget(connection);
        self.abandon(connection);
        self.disconnect(connection);
    }

    /// To be called some twenty times a second. Returns whether it has more to do at once.
    pub(crate) fn handle_time(&mut self, now: Time) -> bool {
        self.advance(now);
        for connection in self.operations.overdue(now) {
            self.abandon(connection);
        }
        self.review_members();
        self.review_member_list();
        self.trim_log();
        self.review_waits();
        self.request_rebuild();
        self.remind_drains();
        self.send_due_batches();
        self.reassure_waiting();
        self.evict_to_watermark()
    }

    pub(crate) fn take_actions(&mut self) -> Vec<(ConnectionId, Action)> {
        std::mem::take(&mut self.actions)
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
