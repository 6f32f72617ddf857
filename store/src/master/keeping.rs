//! What keeps an object, and how it ends: leases, pins, and deletion.

use super::{
    State, Time,
    objects::{Object, ObjectId},
    pool::{ReplicaId, padded},
};
use std::collections::BTreeSet;

/// In tenths of the room that hard pins leave.
const FULL_TENTHS: u128 = 9;
const LEASED_TENTHS_MAX: u128 = 8;

#[derive(Default)]
pub(super) struct Keeping {
    /// No later than each object's lease or soft pin ends.
    timers: BTreeSet<(Time, ObjectId)>,
    pub(super) totals: Totals,
}

/// Over the stored objects.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Totals {
    pub(super) count: u64,
    pub(super) soft_pinned_count: u64,
    pub(super) hard_pinned_len: u64,
    /// Of those without a hard pin.
    pub(super) leased_len: u64,
}

impl Totals {
    /// Counts an object in or out, as `apply` says.
    fn count(&mut self, object: &Object, replica_count: usize, apply: fn(u64, u64) -> u64) {
        let len = padded(object.len) * replica_count as u64;
        let count = |total: &mut u64, amount, counts| {
            *total = apply(*total, if object.is_stored && counts { amount } else { 0 });
        };
        count(&mut self.count, 1, true);
        count(&mut self.soft_pinned_count, 1, object.soft_pin_end > 0);
        count(&mut self.hard_pinned_len, len, object.is_hard_pinned);
        count(&mut self.leased_len, len, !object.is_hard_pinned && object.lease_end > 0);
    }
}

impl State {
    /// Every change to what keeps an object goes through here. It also counts as a use.
    pub(super) fn change(&mut self, id: ObjectId, change: impl FnOnce(&mut Object)) {
        self.tally(id, u64::wrapping_sub);
        change(&mut self.objects.all[id]);
        self.tally(id, u64::wrapping_add);

        let object = &mut self.objects.all[id];
        let ends = [object.lease_end, object.soft_pin_end].into_iter().filter(|&end| end > 0);
        let due = ends.min().unwrap_or(0);
        if due != object.timer {
            self.keeping.timers.remove(&(object.timer, id));
            self.keeping.timers.extend((due > 0).then_some((due, id)));
            object.timer = due;
        }
        self.touch(id);
    }

    /// Makes it the last of its rank to be evicted.
    pub(super) fn touch(&mut self, id: ObjectId) {
        let object = &self.objects.all[id];
        let mut next = object.first_replica;
        while let Some(replica) = next {
            self.pool.requeue(replica, object.rank(), self.now);
            next = self.pool.replicas[replica].next_of_object;
        }
    }

    /// Keeps it until `end`, unless that would leave a full pool too little to evict.
    pub(super) fn lease(&mut self, id: ObjectId, end: Time) -> bool {
        let object = &mut self.objects.all[id];
        if object.lease_end > 0 {
            // Its timer finds the new end when the old one comes.
            object.lease_end = object.lease_end.max(end);
            return true;
        }
        let may_lease = object.is_hard_pinned || !self.is_leased_out();
        if may_lease {
            self.change(id, |object| object.lease_end = end);
        }
        may_lease
    }

    fn is_leased_out(&self) -> bool {
        let Totals { hard_pinned_len, leased_len, .. } = self.keeping.totals;
        let room = u128::from(self.pool.capacity() - hard_pinned_len);
        10 * u128::from(self.pool.used() - hard_pinned_len) >= FULL_TENTHS * room
            && 10 * u128::from(leased_len) >= LEASED_TENTHS_MAX * room
    }

    pub(super) fn end_leases_and_pins(&mut self) {
        let now = self.now;
        while let Some(&(_, id)) = self.keeping.timers.first().filter(|timer| timer.0 <= now) {
            self.change(id, |object| {
                for end in [&mut object.lease_end, &mut object.soft_pin_end] {
                    *end = if *end <= now { 0 } else { *end };
                }
            });
        }
    }

    pub(super) fn delete(&mut self, id: ObjectId) -> Object {
        self.tally(id, u64::wrapping_sub);
        let object = self.objects.remove(id);
        self.keeping.timers.remove(&(object.timer, id));
        let mut next = object.first_replica;
        while let Some(replica) = next {
            next = self.pool.orphan(replica);
        }
        object
    }

    /// Takes it from its object, which ends with its last.
    pub(super) fn drop_replica(&mut self, replica: ReplicaId) {
        let Some(id) = self.pool.replicas[replica].object else { return };
        self.tally(id, u64::wrapping_sub);
        let first = &mut self.objects.all[id].first_replica;
        let before = self.pool.chain(*first).take_while(|&each| each != replica).last();
        let after = self.pool.orphan(replica);
        *before.map_or(first, |before| &mut self.pool.replicas[before].next_of_object) = after;
        self.tally(id, u64::wrapping_add);
        if self.objects.all[id].first_replica.is_none() {
            self.delete(id);
        }
    }

    fn tally(&mut self, id: ObjectId, apply: fn(u64, u64) -> u64) {
        let object = &self.objects.all[id];
        self.keeping.totals.count(object, self.pool.chain(object.first_replica).count(), apply);
    }
}
