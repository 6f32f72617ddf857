//! Finding, reading and removing objects.

use super::{
    ConnectionId, State, invalid, later,
    objects::{GroupId, Object, ObjectId},
    operations::Draft,
    pool::ReplicaId,
    removals::Removal,
    table::Id,
    waits::Barrier,
};
use crate::protocol::{Key, Outcome, Placed, Placement, Presence, Refusal, Reply, Stamp};
use hashbrown::HashSet;
use regex_lite::{Regex, RegexBuilder};
use std::cell::LazyCell;

/// Matching takes time for each state of a pattern, of which this allows some hundreds.
const PATTERN_SIZE_MAX: usize = 32 << 10;
/// In objects, and bytes of keys that are matched.
const SWEEP_EFFORT_MAX: usize = 16 << 10;

pub(super) fn compile(pattern: &str) -> Outcome<Regex> {
    let compiled = RegexBuilder::new(pattern).size_limit(PATTERN_SIZE_MAX).build();
    compiled.map_err(|error| invalid(format!("the pattern is unusable: {error}")))
}

/// No pattern stands for every key.
pub(super) fn matches(pattern: Option<&Regex>, key: &[u8]) -> bool {
    pattern.is_none_or(|it| it.is_match(&String::from_utf8_lossy(key)))
}

impl State {
    pub(super) fn exists(&mut self, keys: &[Key<'_>]) -> Vec<Presence> {
        let (found, end) = (self.want(keys), later(self.now, self.policy.lease));
        // A prefix's later blocks are of no use without the earlier, so their leases end first.
        for (id, rank) in found.iter().zip((1..=found.len() as u64).rev()) {
            id.iter().for_each(|&id| self.lease(id, end.saturating_add(rank)));
        }
        for member in self.group_members(found.iter().flatten().copied()) {
            self.lease(member, end.saturating_add(1));
        }
        let presence = |found| match found {
            Ok(_) => Presence::Leased,
            Err(Refusal::Unavailable) => Presence::Unavailable,
            Err(_) => Presence::Missing,
        };
        found.into_iter().map(presence).collect()
    }

    pub(super) fn describe(&mut self, keys: &[Key<'_>]) -> Placement {
        self.exists(keys);
        self.locate(keys)
    }

    /// Changes nothing.
    pub(crate) fn locate(&self, keys: &[Key<'_>]) -> Placement {
        let mut draft = Draft::default();
        for key in keys {
            let placed = self.find(key).map(|id| self.place_object(&mut draft, id));
            draft.placement.objects.push(placed);
        }
        self.name_holders(&mut draft, None)
    }

    pub(super) fn open(
        &mut self,
        connection: ConnectionId,
        keys: &[Key<'_>],
    ) -> Outcome<Placement> {
        let mut draft = self.start_draft(connection)?;
        let found = self.want(keys);
        for &id in found.iter().flatten() {
            draft.operation.held.extend(self.present_replicas(id));
        }
        draft.operation.held.iter().for_each(|&held| self.hold(held));
        for id in found {
            let placed = id.map(|id| self.place_object(&mut draft, id));
            draft.placement.objects.push(placed);
        }
        let timeout = Some(self.policy.lease).filter(|lease| !lease.is_zero());
        Ok(self.start(connection, draft, timeout.unwrap_or(self.policy.put_timeout)))
    }

    pub(super) fn remove_keys(&mut self, keys: &[Key<'_>], force: bool) -> (Reply, Barrier) {
        let stamp = self.next_stamp();
        let outcomes: Vec<_> = keys.iter().map(|key| self.remove(key, force)).collect();
        // To be told that there is no value promises as much as to have removed it.
        let gone = keys.iter().zip(&outcomes).filter(|it| *it.1 != Err(Refusal::Leased));
        let removals = gone.map(|(key, _)| (self.objects.hash(key), Removal::of_key(key, stamp)));
        let barrier = Barrier::Keys(removals.collect());
        let named = LazyCell::new(|| keys.iter().map(|key| &key[..]).collect::<HashSet<_>>());
        self.overtake_sealed(|key| named.contains(key));
        (Reply::Outcomes(outcomes), barrier)
    }

    pub(super) fn remove(&mut self, key: &[u8], force: bool) -> Outcome<()> {
        let id = self.find_stored(key)?;
        if self.objects.all[id].lease_end > 0 && !force {
            return Err(Refusal::Leased);
        }
        self.delete(id);
        Ok(())
    }

    /// Looks at some objects from `from` on, so that other requests have their turns.
    pub(super) fn remove_matching(
        &mut self,
        pattern: Option<&str>,
        force: bool,
        from: Stamp,
    ) -> Outcome<(Reply, Barrier)> {
        let (text, pattern) = (pattern, pattern.map(compile).transpose()?);
        let (mut count, mut effort) = (0, 0);
        // A holder that returns may bring objects to places that the sweep has passed.
        let (epoch, start) = (self.stamp.epoch, u64::from(self.recovery.load_count) << u32::BITS);
        let first = from.sequence.checked_sub(start).filter(|_| from.epoch == epoch);
        let first = first.and_then(|first| u32::try_from(first).ok());
        for number in first.unwrap_or(0)..self.objects.all.number_end() {
            if effort > SWEEP_EFFORT_MAX {
                let next = Some(Stamp { epoch, sequence: start + u64::from(number) });
                return Ok((Reply::RemovedMatching { count, next }, Barrier::Open));
            }
            effort += 1;
            let id = Id::from_number(number);
            let is_loose = |it: &&Object| it.is_stored && (force || it.lease_end == 0);
            let Some(object) = self.objects.all.get(id).filter(is_loose) else { continue };
            effort += pattern.as_ref().map_or(0, |_| object.key.len());
            if matches(pattern.as_ref(), &object.key) {
                self.delete(id);
                count += 1;
            }
        }
        self.overtake_sealed(|key| matches(pattern.as_ref(), key));
        let removal = Removal::of_sweep(text, self.next_stamp());
        Ok((Reply::RemovedMatching { count, next: None }, Barrier::RemoveMatching(removal)))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let shown = self.objects.all.iter().filter(|&(id, it)| it.is_stored && !self.is_hidden(id));
        shown.map(|(_, it)| &*it.key)
    }

    /// Finds the objects, and log records that their keys and their groups are wanted.
    fn want(&mut self, keys: &[Key<'_>]) -> Vec<Outcome<ObjectId>> {
        // In a pass of its own, so that the cache misses of several keys overlap.
        let found: Vec<_> = keys.iter().map(|key| self.find(key)).collect();
        self.group_members(found.iter().flatten().copied())
            .into_iter()
            .for_each(|id| self.touch(id));
        for (key, id) in keys.iter().zip(&found).rev() {
            match id {
                Ok(id) => self.touch(*id),
                Err(_) => self.history.miss(self.objects.hash(key), self.pool.capacity()),
            }
        }
        found
    }

    /// Whether all its holders are absent.
    pub(super) fn is_hidden(&self, id: ObjectId) -> bool {
        let mut replicas = self.pool.chain(self.objects.all[id].first_replica);
        !self.pool.is_all_present() && !replicas.any(|replica| self.pool.is_present(replica))
    }

    fn find(&self, key: &[u8]) -> Outcome<ObjectId> {
        match self.find_stored(key) {
            Ok(id) if self.is_hidden(id) => Err(Refusal::Unavailable),
            Err(_) if self.member_list.awaited_count() > 0 => Err(Refusal::Unavailable),
            found => found,
        }
    }

    pub(super) fn find_stored(&self, key: &[u8]) -> Outcome<ObjectId> {
        let id = self.objects.find(key).ok_or(Refusal::Missing)?;
        if self.objects.all[id].is_stored { Ok(id) } else { Err(Refusal::Unfinished) }
    }

    fn place_object(&self, draft: &mut Draft, id: ObjectId) -> Placed {
        self.place_in(draft, self.objects.all[id].len, self.present_replicas(id))
    }

    fn present_replicas(&self, id: ObjectId) -> impl Iterator<Item = ReplicaId> {
        self.pool.chain(self.objects.all[id].first_replica).filter(|&it| self.pool.is_present(it))
    }

    /// The stored members of the groups of `ids`, each once.
    pub(super) fn group_members(&self, ids: impl Iterator<Item = ObjectId>) -> Vec<ObjectId> {
        let mut seen = HashSet::<GroupId>::new();
        let groups = ids.filter_map(|id| self.objects.all[id].group).filter(|&it| seen.insert(it));
        let members = groups.flat_map(|group| self.objects.members(group)).copied();
        members.filter(|&id| self.objects.all[id].is_stored).collect()
    }
}
