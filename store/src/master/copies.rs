//! The progress of the two jobs that copy replicas between holders.
//!
//! A *drain* moves a segment's objects to other holders, the most valuable first. A *rebuild*
//! replaces lost replicas, at the policy's rate.

use super::{
    Time, later,
    objects::{ObjectId, Objects},
    pool::{Pool, ReplicaId, SegmentId},
    table::Id,
};
use crate::protocol::{DrainSummary, Scope};
use hashbrown::{HashMap, HashSet};
use std::{collections::BTreeMap, iter, time::Duration};

const REMINDER_PERIOD: Duration = Duration::from_secs(1);
/// How long a rebuild skips a segment whose objects found no space.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Drains(BTreeMap<SegmentId, Drain>);

pub(super) struct Drain {
    scope: Scope,
    /// Whether the objects on the holder's disk move too. They stay if the holder is only
    /// restarting.
    includes_disk: bool,
    /// The names of the segments to try first.
    targets: Vec<String>,
    /// The replicas to look at. The last is next.
    queue: Vec<ReplicaId>,
    /// The replicas whose copies found no space.
    left: HashSet<ReplicaId>,
    /// For each replica on disk that was loaded into another holder: that holder's segment, and the
    /// log batch that tells it of the copy.
    loaded: HashMap<ReplicaId, (SegmentId, u64)>,
    reminder_at: Time,
    summary: DrainSummary,
}

#[derive(Default)]
pub(super) struct Rebuild {
    /// When the policy's rate allows more copies.
    next_at: Time,
    last_asked: Option<SegmentId>,
    by_source: BTreeMap<SegmentId, Progress>,
}

/// How far the rebuild out of one segment has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    next_number: u32,
    retry_at: Time,
}

impl Drains {
    pub(super) fn summary(&self, segment: SegmentId) -> Option<DrainSummary> {
        self.0.get(&segment).map(|drain| drain.summary)
    }

    pub(super) fn get_mut(&mut self, segment: SegmentId) -> Option<&mut Drain> {
        self.0.get_mut(&segment)
    }

    pub(super) fn start(
        &mut self,
        pool: &mut Pool,
        id: SegmentId,
        (scope, includes_disk): (Scope, bool),
        targets: &[&str],
    ) {
        pool.set_draining(id, true);
        let targets = targets.iter().map(|&name| name.into()).collect();
        let (queue, left, loaded, reminder_at, summary) = Default::default();
        self.0.insert(
            id,
            Drain { scope, includes_disk, targets, queue, left, loaded, reminder_at, summary },
        );
    }

    pub(super) fn remove(&mut self, pool: &mut Pool, segment: SegmentId) {
        pool.set_draining(segment, false);
        self.0.remove(&segment);
    }

    /// The holders to tell again, since a holder stops copying after any failure.
    pub(super) fn take_reminders(&mut self, pool: &Pool, now: Time) -> Vec<SegmentId> {
        let mut due = Vec::new();
        for (&segment, drain) in &mut self.0 {
            if pool[segment].is_present && !drain.summary.is_over && drain.reminder_at <= now {
                drain.reminder_at = later(now, REMINDER_PERIOD);
                due.push(segment);
            }
        }
        due
    }
}

impl Drain {
    pub(super) fn includes_disk(&self) -> bool {
        self.includes_disk
    }

    pub(super) fn targets(&self, pool: &Pool) -> Vec<SegmentId> {
        pool.all_named(&self.targets)
    }

    /// Fills an empty queue with what is yet to move. The drain is over if nothing is, and nobody
    /// uses what has moved.
    pub(super) fn refill(
        &mut self,
        pool: &Pool,
        objects: &Objects,
        segment: SegmentId,
        evicts: bool,
    ) {
        if !self.queue.is_empty() {
            return;
        }
        let object_of = |replica: ReplicaId| pool[replica].object.map(|id| &objects[id]);
        let mut is_busy = false;
        let disk = pool[segment].sibling.filter(|_| self.includes_disk);
        for replica in disk.into_iter().chain([segment]).flat_map(|id| pool.replicas_in(id)) {
            let object = object_of(replica);
            if self.scope == Scope::Durable && !object.is_some_and(|it| it.is_durable(evicts)) {
                continue;
            }
            if !object.is_some_and(|object| object.is_stored) {
                is_busy = true;
            } else if !self.left.contains(&replica) {
                self.queue.push(replica);
            }
        }
        self.queue.sort_by_cached_key(|&replica| value(pool, objects, replica));
        self.summary.is_over = self.queue.is_empty() && !is_busy;
    }

    pub(super) fn pop(&mut self) -> Option<ReplicaId> {
        iter::from_fn(|| self.queue.pop()).find(|replica| !self.left.contains(replica))
    }

    pub(super) fn await_copy(&mut self, source: ReplicaId, segment: SegmentId, batch: u64) {
        self.loaded.insert(source, (segment, batch));
    }

    /// The segment and the batch that `await_copy` was given.
    pub(super) fn take_awaited(&mut self, source: ReplicaId) -> Option<(SegmentId, u64)> {
        self.loaded.remove(&source)
    }

    pub(super) fn count_moved(&mut self, len: u64) {
        self.summary.moved_objects += 1;
        self.summary.moved_bytes += len;
    }

    pub(super) fn leave_behind(&mut self, replica: ReplicaId) {
        self.left.insert(replica);
        self.summary.left_objects = self.left.len() as u64;
    }

    /// Queues replicas that are being copied, to be dropped afterwards or else copied elsewhere.
    pub(super) fn revisit(&mut self, replicas: Vec<ReplicaId>) {
        self.queue.extend(replicas);
    }
}

impl Rebuild {
    pub(super) fn is_due(&self, now: Time) -> bool {
        self.next_at <= now
    }

    /// The next segment in turn that has objects to copy.
    pub(super) fn next_source(
        &mut self,
        pool: &Pool,
        objects: &Objects,

        now: Time,
    ) -> Option<SegmentId> {
        self.last_asked = pool.present_after(self.last_asked).find(|&id| {
            let is_ready = self.progress(id).retry_at <= now && !pool[id].is_draining;
            is_ready && under_replicated(objects, id, 0).next().is_some()
        });
        self.last_asked
    }

    /// The objects to copy out of `source`, starting after the one that was last tried.
    pub(super) fn pending(
        &self,
        objects: &Objects,
        source: SegmentId,
    ) -> impl Iterator<Item = ObjectId> {
        let from = self.progress(source).next_number;
        let earlier = under_replicated(objects, source, 0).take_while(move |id| id.number() < from);
        under_replicated(objects, source, from).chain(earlier)
    }

    pub(super) fn mark_tried(&mut self, source: SegmentId, object: ObjectId) {
        self.by_source.entry(source).or_default().next_number = object.number() + 1;
    }

    /// Waits as long as `len` bytes take at `rate`, or with no bytes skips `source` for a while.
    pub(super) fn pause_after(&mut self, source: SegmentId, len: u64, rate: u64, now: Time) {
        if len == 0 {
            self.by_source.entry(source).or_default().retry_at = later(now, RETRY_PAUSE);
        } else {
            let pause = Duration::try_from_secs_f64(len as f64 / rate as f64);
            self.next_at = later(now, pause.unwrap_or(Duration::MAX));
        }
    }

    pub(super) fn remove_segment(&mut self, segment: SegmentId) {
        self.by_source.remove(&segment);
    }

    fn progress(&self, source: SegmentId) -> Progress {
        self.by_source.get(&source).copied().unwrap_or_default()
    }
}

/// Rises with how much would be lost with a replica: by its pins, and then by its last use.
pub(super) fn value(pool: &Pool, objects: &Objects, replica: ReplicaId) -> impl Ord + use<> {
    let object = pool[replica].object.map(|id| &objects[id]);
    (object.map(|it| (it.is_hard_pinned, it.soft_pin_end > 0)), pool[replica].last_use().at)
}

/// The objects that lack a replica and would be copied from `source`, from the number `from` on.
pub(super) fn under_replicated(
    objects: &Objects,
    source: SegmentId,
    from: u32,
) -> impl Iterator<Item = ObjectId> {
    let later = objects.under_replicated().range((source, Id::from_number(from))..);
    later.take_while(move |it| it.0 == source).map(|it| it.1)
}
