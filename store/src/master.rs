//! The master's decisions, apart from its I/O. It is told of requests, closed lines and the time.
//!
//! An *object* has a *replica* in each of some segments. An operation *holds* the replicas whose
//! bytes it moves. A replica's range is free once its object is gone and nothing holds it, so an
//! object can always be removed at once.

mod commit;
mod eviction;
mod history;
mod keeping;
mod lookup;
mod objects;
mod operations;
mod placement;
mod policy;
mod pool;
mod reserve;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod window;

pub use policy::{Policy, Watermark};
pub use status::{Call, CallCounts, Counters, SegmentStatus, Status};

use crate::protocol::{KEY_COUNT_MAX, Mount, Refusal, Reply, Request};
use hashbrown::HashMap;
use history::History;
use keeping::Keeping;
use objects::Objects;
use operations::Operations;
use pool::{Pool, SegmentId};
use std::time::Duration;

/// Nanoseconds on the master's own clock.
pub(crate) type Time = u64;
pub(crate) type LineId = u64;

const BEAT_PERIOD_MAX: Duration = Duration::from_secs(1);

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
    mounts: HashMap<LineId, SegmentId>,
    /// Segments that have room take turns.
    last_chosen: Option<SegmentId>,
    /// Whether the pool is on its way down from the high watermark.
    is_draining: bool,
    /// Of the searches for windows in the current put.
    futile_step_count: usize,
    orders: Vec<(LineId, Order)>,
    counters: Counters,
}

impl State {
    pub(crate) fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub(crate) fn handle(
        &mut self,
        now: Time,
        line: LineId,
        request: Request<'_>,
    ) -> Option<Reply> {
        self.advance(now);
        let (call, key_count) = (Call::of(&request), request.key_count());
        let result = match request {
            _ if key_count > KEY_COUNT_MAX => Err(invalid("the batch has too many keys")),
            Request::Ping => Ok(Reply::Done),
            Request::Exists(keys) => Ok(Reply::Found(self.exists(&keys))),
            Request::Describe(keys) => Ok(Reply::Placed(self.describe(&keys))),
            Request::Open(keys) => self.open(line, &keys).map(Reply::Placed),
            Request::Reserve { items, options, writer } => {
                self.reserve(line, &items, &options, writer).map(Reply::Placed)
            }
            Request::Commit { failed } => self.commit(line, failed).map(Reply::Outcomes),
            Request::Remove { keys, force } => {
                Ok(Reply::Outcomes(keys.iter().map(|key| self.remove(key, force)).collect()))
            }
            Request::Sweep { pattern, force, from } => self.sweep(pattern, force, from),
            Request::Mount(mount) => self.mount(line, mount).map(Reply::Mounted),
            Request::Release => {
                self.release(line);
                return None;
            }
            Request::Beat { cut_off } => {
                self.beat(line, &cut_off);
                return None;
            }
        };
        let reply = result.unwrap_or_else(Refusal::into);
        call.into_iter().for_each(|call| self.counters.note(call, &reply));
        Some(reply)
    }

    pub(crate) fn handle_close(&mut self, now: Time, line: LineId) {
        self.advance(now);
        self.abandon(line);
        self.unmount(line, "its connection closed");
    }

    /// To be called a few times a second. Returns whether it has more to do at once.
    pub(crate) fn handle_time(&mut self, now: Time) -> bool {
        self.advance(now);
        for line in self.operations.overdue(now) {
            self.abandon(line);
        }
        let is_silent = |&(_, segment): &(_, &pool::Segment)| {
            later(segment.heard_at, self.policy.holder_timeout) < now
        };
        let silent: Vec<_> = self.pool.segments().filter(is_silent).map(|it| it.1.line).collect();
        for line in silent {
            self.unmount(line, "its holder is silent");
            self.orders.push((line, Order::Close));
        }
        self.evict_to_watermark()
    }

    pub(crate) fn take_orders(&mut self) -> Vec<(LineId, Order)> {
        std::mem::take(&mut self.orders)
    }

    fn advance(&mut self, now: Time) {
        self.now = now;
        self.end_leases_and_pins();
    }

    fn mount(&mut self, line: LineId, mount: Mount) -> Result<Duration, Refusal> {
        let fits = mount.start.checked_add(mount.len).is_some()
            && (1..1 << 56).contains(&mount.len)
            && self.pool.capacity().checked_add(mount.len).is_some();
        if !fits || self.mounts.contains_key(&line) {
            return Err(invalid("the segment is empty or impossible, or its line has another"));
        }
        log::info!("mounted the segment {:?} of {} bytes", mount.name, mount.len);
        self.mounts.insert(line, self.pool.mount(mount, line, self.now));
        Ok(BEAT_PERIOD_MAX.min(self.policy.holder_timeout / 4))
    }

    fn beat(&mut self, line: LineId, cut_off: &[u32]) {
        let Some(&segment) = self.mounts.get(&line) else { return };
        self.counters.note(Call::Ping, &Reply::Done);
        self.pool.segment_mut(segment).heard_at = self.now;
        cut_off.iter().for_each(|&slot| self.confirm_cut(segment, slot));
    }

    fn unmount(&mut self, line: LineId, cause: &str) {
        let Some(segment) = self.mounts.remove(&line) else { return };
        log::info!("unmounted the segment {:?}: {cause}", self.pool.segment(segment).mount.name);
        self.counters.note(Call::Unmount, &Reply::Done);
        for replica in self.pool.replicas_in(segment) {
            self.drop_replica(replica);
        }
        // Nothing is placed there again before the holder has revoked every permit.
        for slot in self.operations.awaiting(segment) {
            self.confirm_cut(segment, slot);
        }
        self.pool.unmount(segment);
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
