//! The second phase of a put.

use super::{
    LineId, State, later,
    objects::{Object, ObjectId},
    operations::Purpose,
    pool::{ReplicaId, SegmentId},
};
use crate::protocol::{Outcome, Refusal, SoftPin};
use hashbrown::HashSet;

/// What the first phase leaves for the second.
pub(super) struct Put {
    /// For each object, how many of the operation's replicas are its own.
    pub(super) replica_counts: Vec<usize>,
    pub(super) soft_pin: SoftPin,
    /// The hashes of its keys, if it replaces their values.
    pub(super) replaced: Vec<u64>,
}

impl State {
    /// Gives an outcome for each object that had replicas to fill.
    pub(super) fn commit(&mut self, line: LineId, failed: &[u32]) -> Outcome<Vec<Outcome<()>>> {
        let (slot, operation) = self.operations.take(line).ok_or(Refusal::Lost)?;
        let failed = self.check_on_failed(&operation, failed);
        let outcomes = match &operation.purpose {
            Purpose::Put(put) => Some(self.store_filled(put, &operation.held, &failed)),
            Purpose::Rebuild => Some(self.keep_copies(&operation.held, &failed)),
            Purpose::Read | Purpose::CutOff => None,
        };
        self.settle(slot, operation, |segment| failed.contains(&segment));
        outcomes.ok_or(Refusal::Lost)
    }

    fn store_filled(
        &mut self,
        put: &Put,
        held: &[ReplicaId],
        failed: &HashSet<SegmentId>,
    ) -> Vec<Outcome<()>> {
        let is_filled = |state: &Self, id: ReplicaId| {
            state.pool.replicas[id].segment.is_some_and(|segment| !failed.contains(&segment))
        };
        let mut rest = held;
        let one_filled = |&count: &usize| {
            rest.split_off(..count)?.iter().copied().find(|&it| is_filled(self, it))
        };
        let filled: Vec<_> = put.replica_counts.iter().map(one_filled).collect();
        // One with no object was replaced, perhaps by a later item of this put.
        let object_of = |state: &Self, replica: &ReplicaId| state.pool.replicas[*replica].object;
        for replica in filled.iter().flatten() {
            object_of(self, replica).into_iter().for_each(|id| self.store(id, put.soft_pin));
        }
        for &replica in held {
            is_filled(self, replica).then(|| self.note_stored(replica));
        }
        // The whole batch is of one age, and as in `settle` its later blocks are a little older.
        for replica in filled.iter().flatten().rev() {
            if let Some(id) = object_of(self, replica) {
                let now = self.history.now(self.last_use(id).class);
                self.set_last_use(id, now);
            }
        }
        filled.into_iter().map(|replica| replica.map(drop).ok_or(Refusal::Lost)).collect()
    }

    fn store(&mut self, id: ObjectId, soft_pin: SoftPin) {
        match self.objects.find(&self.objects.all[id].key) {
            Some(old) if old != id => self.succeed(id, old),
            Some(_) => {}
            None => self.objects.list(id),
        }
        let Object { key, len, soft_pin_end, .. } = &self.objects.all[id];
        let soft_pin_end = match soft_pin {
            SoftPin::Inherited => *soft_pin_end,
            SoftPin::Off => 0,
            SoftPin::On(time) => later(self.now, time.unwrap_or(self.policy.soft_pin)),
        };
        self.counters.note_value(*len);
        let first_use = self.history.admit(self.objects.hash(key), *len, self.pool.capacity());
        self.set_last_use(id, first_use);
        let version = self.next_stamp();
        self.change(id, |object| {
            (object.is_stored, object.version, object.soft_pin_end) = (true, version, soft_pin_end);
        });
    }

    /// Gives `heir` the key, the lease, the pins, the group and the history of `old`, which ends.
    pub(super) fn succeed(&mut self, heir: ObjectId, old: ObjectId) {
        if let (None, Some(group)) = (self.objects.all[heir].group, self.objects.all[old].group) {
            self.objects.join(heir, group);
        }
        let (last, old) = (self.last_use(old), self.delete(old));
        if old.is_stored {
            self.history.bury(self.objects.hash(&old.key), last);
        }
        self.objects.list(heir);
        self.change(heir, |heir| {
            heir.lease_end = heir.lease_end.max(old.lease_end);
            heir.soft_pin_end = old.soft_pin_end;
            heir.is_hard_pinned |= old.is_hard_pinned;
        });
    }
}
