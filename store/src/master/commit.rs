//! The second phase of a put.
//!
//! The objects of a *durable* put are first sealed and recorded by their holders, and only then
//! stored. So they outlast the master, and an old value goes only once its successor is safe.

use super::{
    Call, ConnectionId, State, later,
    objects::{Object, ObjectId},
    operations::Purpose,
    pool::{ReplicaId, SegmentId},
    removals::Removal,
    waits::Barrier,
};
use crate::protocol::{Outcome, Refusal, Reply, SoftPin};
use hashbrown::HashSet;

/// What the first phase leaves for the second.
#[derive(Clone)]
pub(super) struct Put {
    /// For each object, how many of the operation's replicas are its own.
    pub(super) replica_counts: Vec<usize>,
    pub(super) soft_pin: SoftPin,
    /// The hashes of its keys, if it replaces their values.
    pub(super) replaced: Vec<u64>,
    pub(super) is_durable: bool,
}

impl Put {
    fn replaces(&self) -> bool {
        !self.replaced.is_empty()
    }
}

impl State {
    pub(super) fn commit(
        &mut self,
        connection: ConnectionId,
        failed: &[u32],
    ) -> Outcome<Option<(Reply, Barrier)>> {
        let failed = self.check_on_failed(connection, failed);
        let operation = self.operations.of(connection).ok_or(Refusal::Lost)?;
        let Purpose::Put(put @ Put { is_durable: true, .. }) = &operation.purpose else {
            return self.finish(connection, &failed).map(Some);
        };
        let (put, held) = (put.clone(), operation.held.clone());
        for id in self.filled_objects(&put, &held, &failed).into_iter().flatten() {
            let old = self.rival_of(id);
            if old.is_none_or(|old| put.replaces() || self.may_supersede(old)) {
                self.seal(id, old, put.soft_pin);
            }
        }
        self.record_filled(&held, &failed);
        self.commit_once_applied(connection, failed);
        Ok(None)
    }

    /// Goes on with a durable put whose holders have recorded it, or have `failed`.
    pub(super) fn resume_commit(
        &mut self,
        connection: ConnectionId,
        failed: &HashSet<SegmentId>,
    ) -> Option<Reply> {
        let answer = self.finish(connection, failed);
        self.answer(connection, Some(Call::PutEnd), answer)
    }

    /// Gives an outcome for each object that had replicas to fill.
    fn finish(
        &mut self,
        connection: ConnectionId,
        failed: &HashSet<SegmentId>,
    ) -> Outcome<(Reply, Barrier)> {
        let (fence_index, operation) = self.operations.take(connection).ok_or(Refusal::Lost)?;
        let answer = match &operation.purpose {
            Purpose::Put(put) => Some(self.store_filled(put, &operation.held, failed)),
            Purpose::Copy => Some(self.keep_copies(&operation.held, failed)),
            Purpose::Read | Purpose::Fencing => None,
        };
        self.settle(fence_index, operation, |segment| failed.contains(&segment));
        answer.map(|(outcomes, barrier)| (Reply::Outcomes(outcomes), barrier)).ok_or(Refusal::Lost)
    }

    fn store_filled(
        &mut self,
        put: &Put,
        held: &[ReplicaId],
        failed: &HashSet<SegmentId>,
    ) -> (Vec<Outcome<()>>, Barrier) {
        let filled = self.filled_objects(put, held, failed);
        let (mut outcomes, mut removals, mut relied_on) = (Vec::new(), Vec::new(), Vec::new());
        for &id in &filled {
            outcomes.push(id.ok_or(Refusal::Lost).and_then(|id| {
                let Object { key, version, .. } = &self.objects.all[id];
                let removal = put
                    .replaces()
                    .then(|| (self.objects.hash(key), Removal::of_key(key, *version)));
                let winner = self.store(id, put)?;
                removals.extend(removal);
                if put.is_durable && winner != id {
                    relied_on.extend(self.places_of(winner));
                }
                Ok(())
            }));
        }
        self.record_filled(held, failed);
        // The whole batch is of one age, and as in `settle` its later blocks are a little older.
        for &id in filled.iter().flatten().rev() {
            if self.objects.all.get(id).is_some() {
                let now = self.history.now(self.last_use(id).class);
                self.set_last_use(id, now);
            }
        }
        (
            outcomes,
            if put.replaces() { Barrier::Keys(removals) } else { Barrier::Records(relied_on) },
        )
    }

    fn is_filled(&self, id: ReplicaId, failed: &HashSet<SegmentId>) -> bool {
        self.pool.replicas[id].segment.is_some_and(|segment| !failed.contains(&segment))
    }

    /// Each object of the put, if a replica of it has all its bytes.
    fn filled_objects(
        &self,
        put: &Put,
        mut held: &[ReplicaId],
        failed: &HashSet<SegmentId>,
    ) -> Vec<Option<ObjectId>> {
        let one_filled = |&count: &usize| {
            let filled = held.split_off(..count)?.iter().find(|&&it| self.is_filled(it, failed))?;
            self.pool.replicas[*filled].object
        };
        put.replica_counts.iter().map(one_filled).collect()
    }

    fn record_filled(&mut self, held: &[ReplicaId], failed: &HashSet<SegmentId>) {
        for &replica in held {
            self.is_filled(replica, failed).then(|| self.record_stored(replica));
        }
    }

    /// Marks the sealed objects whose keys are being removed.
    pub(super) fn overtake_sealed(&mut self, is_removed: impl Fn(&[u8]) -> bool) {
        let operations =
            self.waits.committing().filter_map(|connection| self.operations.of(connection));
        for id in operations.flat_map(|it| &it.held).filter_map(|&it| self.pool.replicas[it].object)
        {
            let object = &mut self.objects.all[id];
            object.is_overtaken |= object.is_sealed && is_removed(&object.key);
        }
    }

    /// The stored object that has the key of the unfinished `id`.
    fn rival_of(&self, id: ObjectId) -> Option<ObjectId> {
        self.objects.find(&self.objects.all[id].key).filter(|&it| self.objects.all[it].is_stored)
    }

    /// Whether a plain put may take its key: nobody can read it, and eviction could take it too.
    pub(super) fn may_supersede(&self, id: ObjectId) -> bool {
        self.is_hidden(id) && self.policy.evicts && !self.objects.all[id].is_kept()
    }

    /// Gives it its version, and the pins and the group of `old`, which it is to replace.
    fn seal(&mut self, id: ObjectId, old: Option<ObjectId>, soft_pin: SoftPin) {
        let old = old.map(|old| &self.objects.all[old]);
        let (group, is_hard_pinned, inherited_end) =
            old.map_or((None, false, 0), |it| (it.group, it.is_hard_pinned, it.soft_pin_end));
        if let (None, Some(group)) = (self.objects.all[id].group, group) {
            self.objects.join(id, group);
        }
        let soft_pin_end = match soft_pin {
            SoftPin::Inherited => inherited_end,
            SoftPin::Off => 0,
            SoftPin::On(time) => later(self.now, time.unwrap_or(self.policy.soft_pin)),
        };
        let version = self.next_stamp();
        let object = &mut self.objects.all[id];
        (object.is_sealed, object.version) = (true, version);
        object.is_hard_pinned |= is_hard_pinned;
        if soft_pin_end > 0 {
            self.change(id, |object| object.soft_pin_end = soft_pin_end);
        }
    }

    /// Gives the object that has its key afterwards. If that is another, it is deleted.
    fn store(&mut self, id: ObjectId, put: &Put) -> Outcome<ObjectId> {
        let listed = self.objects.find(&self.objects.all[id].key);
        let old = listed.filter(|&it| self.objects.all[it].is_stored);
        if !self.objects.all[id].is_sealed {
            self.seal(id, old, put.soft_pin);
        }
        // A later master could not tell it from a value that is gone. Its writer tries again.
        let Object { is_overtaken, version, .. } = self.objects.all[id];
        if is_overtaken || version.epoch != self.stamp.epoch {
            self.delete(id);
            return Err(Refusal::Lost);
        }
        if let Some(old) = old {
            // A later master would keep the higher version, so this one must too.
            let is_later = self.objects.all[old].version < self.objects.all[id].version;
            if !(is_later && (put.replaces() || self.may_supersede(old))) {
                self.delete(id);
                return if self.is_hidden(old) { Err(Refusal::Unavailable) } else { Ok(old) };
            }
            let (last, old) = (self.last_use(old), self.delete(old));
            self.history.record_eviction(self.objects.hash(&old.key), last);
            self.objects.all[id].lease_end = old.lease_end;
        }
        if listed != Some(id) {
            listed.filter(|_| old.is_none()).into_iter().for_each(|it| self.objects.unlist(it));
            self.objects.list(id);
        }
        let Object { key, len, .. } = &self.objects.all[id];
        self.counters.record_value(*len);
        let first_use = self.history.admit(self.objects.hash(key), *len, self.pool.capacity());
        self.set_last_use(id, first_use);
        self.change(id, |object| object.is_stored = true);
        Ok(id)
    }
}
