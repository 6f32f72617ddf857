//! Removing objects. An object can always go at once: its replicas keep their space for as long as
//! an operation has a reference to them.

use super::{Answer, Barrier, State};
use crate::{
    master::{
        objects::{Object, ObjectId},
        pattern::Pattern,
        pool::ReplicaId,
        removals::Removal,
        table::Id,
    },
    protocol::{Key, Outcome, Refusal, Reply, Stamp},
};
use hashbrown::HashSet;
use std::cell::LazyCell;

/// The bound on one step of a removal by pattern, in bytes of keys that are matched.
const STEP_EFFORT_MAX: usize = 128 << 10;
/// To look at an object, and to remove one, count as this many bytes.
const VISIT_EFFORT: usize = 8;
const REMOVAL_EFFORT: usize = 128;

impl State {
    pub(super) fn remove_keys(&mut self, keys: &[Key<'_>], force: bool) -> Answer {
        let stamp = self.next_stamp();
        let outcomes: Vec<_> = keys.iter().map(|key| self.remove(key, force)).collect();
        // To be told that there is no value promises as much as to have removed it.
        let gone = keys.iter().zip(&outcomes).filter(|it| *it.1 != Err(Refusal::Leased));
        let removals = gone.map(|(key, _)| (self.objects.hash(key), Removal::of_key(key, stamp)));
        let barrier = Barrier::KeysRemoved(removals.collect());
        let named = LazyCell::new(|| keys.iter().map(|key| &key[..]).collect::<HashSet<_>>());
        self.cancel_sealed(|key| named.contains(key));
        (Reply::Outcomes(outcomes), barrier)
    }

    pub(super) fn remove(&mut self, key: &[u8], force: bool) -> Outcome<()> {
        let id = self.objects.find_stored(key)?;
        if self.objects[id].lease_end > 0 && !force {
            return Err(Refusal::Leased);
        }
        self.delete(id);
        Ok(())
    }

    /// An object that has no other holder is removed as by `remove_keys`.
    pub(super) fn remove_replicas<'a>(&mut self, keys: &[Key<'a>], segment: &str) -> Answer {
        let (stamp, mut removals, mut removed) =
            (self.next_stamp(), Vec::new(), HashSet::<&[u8]>::new());
        let remove = |&key: &Key<'a>| {
            let id = self.objects.find_stored(key)?;
            let is_named = |&it: &ReplicaId| {
                self.pool[it].segment.is_some_and(|it| self.pool[it].mount.name == segment)
            };
            let (named, others): (Vec<_>, Vec<_>) =
                self.pool.chain(self.objects[id].first_replica).partition(is_named);
            if named.is_empty() {
                return Err(Refusal::Missing);
            } else if self.objects[id].lease_end > 0 {
                return Err(Refusal::Leased);
            } else if others.is_empty() {
                self.delete(id);
                removed.insert(key);
                removals.push((self.objects.hash(key), Removal::of_key(key, stamp)));
            } else {
                named.into_iter().for_each(|replica| self.evict_replica(replica));
            }
            Ok(())
        };
        let outcomes: Vec<_> = keys.iter().map(remove).collect();
        self.cancel_sealed(|key| removed.contains(key));
        (Reply::Outcomes(outcomes), Barrier::KeysRemoved(removals))
    }

    /// Takes one step, from the cursor `from` on, so that other requests have their turns.
    pub(super) fn remove_matching(
        &mut self,
        (tenant, text): (&str, Option<&str>),
        force: bool,
        from: Stamp,
    ) -> Outcome<Answer> {
        let compiled = self.pattern.take().filter(|it| it.is_of(tenant, text));
        let pattern = compiled.map_or_else(|| Pattern::compile(tenant, text), Ok)?;
        let (mut count, mut effort) = (0, 0);
        // A holder that returns may bring objects behind the cursor, so each inventory resets it.
        let (epoch, start) =
            (self.stamp.epoch, u64::from(self.recovery.begun_count()) << u32::BITS);
        let first = from.sequence.checked_sub(start).filter(|_| from.epoch == epoch);
        let first = first.and_then(|first| u32::try_from(first).ok());
        for number in first.unwrap_or(0)..self.objects.all().number_end() {
            if effort > STEP_EFFORT_MAX {
                let next = Some(Stamp { epoch, sequence: start + u64::from(number) });
                self.pattern = Some(pattern);
                return Ok((Reply::RemovedMatching { count, next }, Barrier::None));
            }
            effort += VISIT_EFFORT;
            let id = Id::from_number(number);
            let may_go = |it: &&Object| it.is_stored && (force || it.lease_end == 0);
            let Some(object) = self.objects.all().get(id).filter(may_go) else { continue };
            let (is_match, search_effort) = pattern.search(&object.key)?;
            effort += search_effort;
            if is_match {
                effort += REMOVAL_EFFORT;
                self.delete(id);
                count += 1;
            }
        }
        self.cancel_sealed(|key| pattern.matches(key) != Ok(false));
        let removal = Removal::of_pattern(tenant, text, self.next_stamp());
        Ok((Reply::RemovedMatching { count, next: None }, Barrier::PatternRemoved(removal)))
    }

    /// Makes the durable puts fail that have sealed an object whose key is being removed.
    fn cancel_sealed(&mut self, is_removed: impl Fn(&[u8]) -> bool) {
        let operations = self.waits.committing().filter_map(|it| self.operations.of(it));
        for id in operations.flat_map(|it| &it.replicas).filter_map(|&it| self.pool[it].object) {
            if self.objects[id].is_sealed && is_removed(&self.objects[id].key) {
                self.objects.mark_removed_since_seal(id);
            }
        }
    }

    pub(super) fn delete(&mut self, id: ObjectId) -> Object {
        let object = self.objects.remove(&self.pool, id);
        let (mut next, key_hash) = (object.first_replica, self.objects.hash(&object.key));
        while let Some(replica) = next {
            self.log_dropped(replica, key_hash);
            next = self.pool.detach(replica);
        }
        object
    }

    /// Deletes an object whose key may be wanted again, and remembers its last use.
    pub(super) fn delete_into_history(&mut self, id: ObjectId) -> Object {
        let last_use = self.objects.last_use(&self.pool, id);
        let object = self.delete(id);
        self.eviction.history().remember_evicted(self.objects.hash(&object.key), last_use);
        object
    }

    /// Takes a replica from its object, and deletes the object with its last replica.
    pub(super) fn drop_replica(&mut self, replica: ReplicaId) {
        let Some(id) = self.pool[replica].object else { return };
        if self.pool[replica].is_logged {
            self.log_dropped(replica, self.objects.hash(&self.objects[id].key));
        }
        self.objects.remove_replica(&mut self.pool, id, replica);
        if self.objects[id].first_replica.is_none() {
            self.delete(id);
        }
    }
}
