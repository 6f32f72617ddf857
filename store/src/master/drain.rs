//! Moving a segment's objects to other holders, the most valuable first.
//!
//! A replica is dropped once its object has another, so readers leave before the holder does.

use super::{
    State, Time,
    copies::{COPY_COUNT_MAX, Copies},
    invalid, later,
    pool::{ReplicaId, SegmentId},
};
use crate::protocol::{DrainSummary, LogRecord, Outcome, PREFERENCE_COUNT_MAX, Scope};
use hashbrown::HashSet;
use std::time::Duration;

/// So that a drain that is cut short has moved all but its last batch.
const BATCH_LEN_MAX: u64 = 32 << 20;
/// The most replicas that one request looks at, so that others have their turns.
const STEP_COUNT_MAX: usize = 4 * COPY_COUNT_MAX;
const REMINDER_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Drain {
    scope: Scope,
    /// The names of the segments to try first.
    targets: Vec<String>,
    /// The last is next.
    queue: Vec<ReplicaId>,
    /// Those that found no space.
    left: HashSet<ReplicaId>,
    reminder_at: Time,
    pub(super) summary: DrainSummary,
}

impl Drain {
    fn new(scope: Scope, targets: Vec<String>) -> Self {
        let (queue, left, summary) = (Vec::new(), HashSet::new(), DrainSummary::default());
        Self { scope, targets, queue, left, reminder_at: 0, summary }
    }
}

impl State {
    pub(super) fn start_drains(&mut self, names: &[&str], targets: &[&str]) -> Outcome<()> {
        if names.is_empty() || names.len().max(targets.len()) > PREFERENCE_COUNT_MAX {
            return Err(invalid(format!("a drain takes 1 to {PREFERENCE_COUNT_MAX} segments")));
        }
        if let Some(name) = names.iter().chain(targets).find(|it| self.pool.named(it).count() == 0)
        {
            return Err(invalid(format!("no segment is called {name:?}")));
        }
        for id in names.iter().flat_map(|name| self.pool.named(name)).collect::<Vec<_>>() {
            let targets = targets.iter().map(|&name| name.into()).collect();
            self.pool.segment_mut(id).drain = Some(Drain::new(Scope::All, targets));
        }
        self.remind_drains();
        Ok(())
    }

    /// The segments take objects again.
    pub(super) fn cancel_drains(&mut self, names: &[&str]) {
        for id in names.iter().flat_map(|name| self.pool.named(name)).collect::<Vec<_>>() {
            self.pool.segment_mut(id).drain = None;
            self.pool.roomy.insert(id);
        }
    }

    /// For a holder that is about to leave. What an earlier drain left may have space by now.
    pub(super) fn begin_drain(&mut self, id: SegmentId, scope: Scope) {
        let drain = &mut self.pool.segment_mut(id).drain;
        if drain.as_ref().is_none_or(|it| it.summary.is_over) {
            *drain = Some(Drain::new(scope, Vec::new()));
        }
    }

    /// A holder stops copying after any failure, until it is told again.
    pub(super) fn remind_drains(&mut self) {
        let is_due = |drain: &Drain| !drain.summary.is_over && drain.reminder_at <= self.now;
        let due = self
            .pool
            .segments()
            .filter(|it| it.1.is_present() && it.1.drain.as_ref().is_some_and(is_due));
        for id in due.map(|it| it.0).collect::<Vec<_>>() {
            let drain = self.pool.segment_mut(id).drain.iter_mut();
            drain.for_each(|it| it.reminder_at = later(self.now, REMINDER_PERIOD));
            self.record_at_once(id, &LogRecord::Copy);
        }
    }

    /// Plans the next batch, or gives how many objects the drain has left if it is over.
    pub(super) fn plan_drain(&mut self, copies: &mut Copies) -> Option<u64> {
        let id = copies.segment;
        // While we work on it, the segment must still count as draining.
        let fence_index = self.pool.segment_mut(id).drain.as_mut()?;
        let mut drain = std::mem::replace(fence_index, Drain::new(Scope::All, Vec::new()));
        copies.preferred = drain.targets.iter().flat_map(|name| self.pool.named(name)).collect();
        if drain.queue.is_empty() {
            self.refill(id, &mut drain);
        }
        let mut copied = Vec::new();
        for _ in 0..STEP_COUNT_MAX {
            let has_space = copies.len < BATCH_LEN_MAX && copied.len() < COPY_COUNT_MAX;
            let Some(replica) = drain.queue.pop_if(|_| has_space) else { break };
            let source = self.pool.replicas.get(replica).filter(|it| it.segment == Some(id));
            let object = source.and_then(|it| it.object);
            let Some(object) = object.filter(|&it| self.objects.all[it].is_stored) else {
                continue;
            };
            let stays = |&it: &SegmentId| {
                self.pool.segment(it).is_present() && self.pool.segment(it).drain.is_none()
            };
            if self.places_of(object).iter().any(stays) {
                drain.summary.moved_objects += 1;
                drain.summary.moved_bytes += self.objects.all[object].len;
                self.drop_replica(replica);
            // What could be evicted is not worth the eviction of another.
            } else if self.plan_copy(copies, replica, self.is_durable(object)) {
                copied.push(replica);
            } else {
                drain.left.insert(replica);
            }
        }
        // They are looked at again, to be dropped or else copied elsewhere.
        drain.queue.extend(copied);
        let is_over = drain.summary.is_over;
        drain.summary.left_objects = drain.left.len() as u64;
        if is_over {
            let (name, DrainSummary { moved_objects, left_objects, .. }) =
                (&self.pool.segment(id).mount.name, drain.summary);
            log::info!("drained {name:?}: moved {moved_objects} objects, and left {left_objects}");
        }
        let left_count = drain.summary.left_objects;
        self.pool.segment_mut(id).drain = Some(drain);
        is_over.then_some(left_count)
    }

    /// Queues what is yet to move. The drain is over if nothing is, and nobody uses what has moved.
    fn refill(&self, id: SegmentId, drain: &mut Drain) {
        // The holders that have space may be about to come.
        if self.expects_arrivals() {
            return;
        }
        let mut is_busy = false;
        for replica in self.pool.replicas_in(id) {
            let object = self.pool.replicas[replica].object;
            match object {
                _ if drain.scope == Scope::Durable
                    && !object.is_some_and(|it| self.is_durable(it)) => {}
                Some(object) if self.objects.all[object].is_stored => {
                    drain.queue.extend(Some(replica).filter(|it| !drain.left.contains(it)));
                }
                _ => is_busy = true,
            }
        }
        drain.queue.sort_by_cached_key(|&replica| {
            let replica = &self.pool.replicas[replica];
            let object = replica.object.map(|it| &self.objects.all[it]);
            (object.map(|it| (it.is_hard_pinned, it.soft_pin_end > 0)), replica.last_use().at)
        });
        drain.summary.is_over = drain.queue.is_empty() && !is_busy;
    }
}
