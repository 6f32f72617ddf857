//! What keeps an object, and how it ends: leases, pins, and deletion.

use super::{
    State, Time,
    history::Use,
    objects::{Object, ObjectId},
    pool::{Rank, ReplicaId, SegmentId},
};
use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
};

#[derive(Default)]
pub(super) struct Retention {
    /// An entry counts only if its time is the object's `lease_timer`.
    lease_timers: BinaryHeap<Reverse<(Time, ObjectId)>>,
    soft_pin_ends: BTreeSet<(Time, ObjectId)>,
    pub(super) totals: Totals,
}

/// Over the stored objects.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Totals {
    pub(super) count: u64,
    pub(super) soft_pinned_count: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Tally {
    In,
    Out,
}

impl Totals {
    fn count(&mut self, object: &Object, way: Tally) {
        let apply = if way == Tally::In { u64::wrapping_add } else { u64::wrapping_sub };
        self.count = apply(self.count, object.is_stored.into());
        let is_soft_pinned = object.is_stored && object.soft_pin_end > 0;
        self.soft_pinned_count = apply(self.soft_pinned_count, is_soft_pinned.into());
    }
}

impl State {
    /// Every change to what keeps an object goes through here.
    pub(super) fn change(&mut self, id: ObjectId, change: impl FnOnce(&mut Object)) {
        let soft_pin_end = self.objects.all[id].soft_pin_end;
        self.tally(id, Tally::Out);
        change(&mut self.objects.all[id]);
        self.tally(id, Tally::In);

        let (object, retention) = (&mut self.objects.all[id], &mut self.retention);
        if object.lease_timer == 0 && object.lease_end > 0 {
            object.lease_timer = object.lease_end;
            retention.lease_timers.push(Reverse((object.lease_end, id)));
        }
        if object.soft_pin_end != soft_pin_end {
            retention.soft_pin_ends.remove(&(soft_pin_end, id));
            retention.soft_pin_ends.extend(Some((object.soft_pin_end, id)).filter(|it| it.0 > 0));
        }
        self.set_last_use(id, self.last_use(id));
    }

    /// The object is wanted.
    pub(super) fn touch(&mut self, id: ObjectId) {
        if self.objects.all[id].is_stored {
            let now = self.history.reuse(self.last_use(id), self.pool.capacity());
            self.set_last_use(id, now);
        }
    }

    pub(super) fn last_use(&self, id: ObjectId) -> Use {
        let first = self.objects.all[id].first_replica;
        first.map(|replica| self.pool.replicas[replica].last_use()).unwrap_or_default()
    }

    pub(super) fn set_last_use(&mut self, id: ObjectId, last: Use) {
        let mut next = self.objects.all[id].first_replica;
        while let Some(replica) = next {
            self.pool.replicas[replica].set_last_use(last);
            self.requeue(replica);
            next = self.pool.replicas[replica].next_of_object;
        }
    }

    /// Keeps the replica's space from being used again, until `let_go`.
    pub(super) fn hold(&mut self, replica: ReplicaId) {
        self.pool.replicas[replica].hold_count += 1;
        self.requeue(replica);
    }

    pub(super) fn let_go(&mut self, replica: ReplicaId) {
        self.pool.replicas[replica].hold_count -= 1;
        self.requeue(replica);
        self.pool.free_if_unused(replica);
    }

    fn requeue(&mut self, id: ReplicaId) {
        let replica = &self.pool.replicas[id];
        let object = replica.object.map(|object| &self.objects.all[object]);
        let rank = object.filter(|object| replica.hold_count == 0 && !object.is_kept()).map(|it| {
            if it.soft_pin_end > 0 { Rank::SOFT_PINNED } else { Rank(replica.last_use().class) }
        });
        self.pool.requeue(id, rank);
    }

    /// Keeps it until `end`.
    pub(super) fn lease(&mut self, id: ObjectId, end: Time) {
        match &mut self.objects.all[id].lease_end {
            0 => self.change(id, |object| object.lease_end = end),
            // Its timer finds the new end when the old one comes.
            lease_end => *lease_end = end.max(*lease_end),
        }
    }

    /// Whether it is never evicted.
    pub(super) fn is_durable(&self, id: ObjectId) -> bool {
        self.objects.all[id].is_hard_pinned || !self.policy.evicts
    }

    pub(super) fn end_leases_and_pins(&mut self) {
        let now = self.now;
        while let Some(&Reverse((time, id))) =
            self.retention.lease_timers.peek().filter(|it| it.0.0 <= now)
        {
            self.retention.lease_timers.pop();
            if self.objects.all.get(id).is_some_and(|object| object.lease_timer == time) {
                self.change(id, |object| {
                    object.lease_timer = 0;
                    object.lease_end = if object.lease_end <= now { 0 } else { object.lease_end };
                });
            }
        }
        while let Some(&(_, id)) = self.retention.soft_pin_ends.first().filter(|it| it.0 <= now) {
            self.change(id, |object| object.soft_pin_end = 0);
            let replicas: Vec<_> = self.pool.chain(self.objects.all[id].first_replica).collect();
            replicas.into_iter().for_each(|replica| self.pool.sort_in(replica));
        }
    }

    pub(super) fn delete(&mut self, id: ObjectId) -> Object {
        self.tally(id, Tally::Out);
        let object = self.objects.remove(id);
        self.retention.soft_pin_ends.remove(&(object.soft_pin_end, id));
        let (mut next, key_hash) = (object.first_replica, self.objects.hash(&object.key));
        while let Some(replica) = next {
            self.record_dropped(replica, key_hash);
            next = self.pool.orphan(replica);
        }
        object
    }

    /// Makes it the last replica of the object.
    pub(super) fn add_replica(&mut self, id: ObjectId, replica: ReplicaId) {
        self.tally(id, Tally::Out);
        let (last_use, first) = (self.last_use(id), &mut self.objects.all[id].first_replica);
        let last = self.pool.chain(*first).last();
        *last.map_or(first, |last| &mut self.pool.replicas[last].next_of_object) = Some(replica);
        self.pool.replicas[replica].object = Some(id);
        self.pool.replicas[replica].set_last_use(last_use);
        self.tally(id, Tally::In);
    }

    pub(super) fn places_of(&self, id: ObjectId) -> Vec<SegmentId> {
        let replicas = self.pool.chain(self.objects.all[id].first_replica);
        replicas.filter_map(|replica| self.pool.replicas[replica].segment).collect()
    }

    /// Takes it from its object, which ends with its last.
    pub(super) fn drop_replica(&mut self, replica: ReplicaId) {
        let Some(id) = self.pool.replicas[replica].object else { return };
        if self.pool.replicas[replica].is_logged {
            self.record_dropped(replica, self.objects.hash(&self.objects.all[id].key));
        }
        self.tally(id, Tally::Out);
        let first = &mut self.objects.all[id].first_replica;
        let before = self.pool.chain(*first).take_while(|&each| each != replica).last();
        let after = self.pool.orphan(replica);
        *before.map_or(first, |before| &mut self.pool.replicas[before].next_of_object) = after;
        self.tally(id, Tally::In);
        if self.objects.all[id].first_replica.is_none() {
            self.delete(id);
        }
    }

    fn tally(&mut self, id: ObjectId, way: Tally) {
        let object = &self.objects.all[id];
        let replica_count = self.pool.chain(object.first_replica).count();
        self.retention.totals.count(object, way);
        if object.is_stored
            && replica_count < object.replica_count.into()
            && let Some(home) = object.first_replica.and_then(|it| self.pool.replicas[it].segment)
        {
            let (wanting, entry) = (&mut self.rebuilding.wanting, (home, id));
            _ = if way == Tally::In { wanting.insert(entry) } else { wanting.remove(&entry) };
        }
    }
}
