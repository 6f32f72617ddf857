//! Finding, reading and removing objects.

use super::{
    LineId, State, invalid, later,
    objects::{GroupId, Object, ObjectId},
    operations::Draft,
    pool::ReplicaId,
    table::Id,
};
use crate::protocol::{Key, Outcome, Placed, Placement, Refusal, Reply, Stamp};
use hashbrown::HashSet;
use regex_lite::RegexBuilder;

/// Matching takes time for each state of a pattern, of which this allows some hundreds.
const PATTERN_SIZE_MAX: usize = 32 << 10;
/// In objects, and bytes of keys that are matched.
const SWEEP_EFFORT_MAX: usize = 16 << 10;

impl State {
    pub(super) fn exists(&mut self, keys: &[Key<'_>]) -> Vec<bool> {
        let found: Vec<_> = self.want(keys).into_iter().map(Result::ok).collect();
        let end = later(self.now, self.policy.lease);
        // A prefix's later blocks are of no use without the earlier, so their leases end first.
        let ends = (1..=found.len() as u64).rev().map(|rank| end.saturating_add(rank));
        let answers: Vec<_> = found
            .iter()
            .zip(ends)
            .map(|(id, end)| id.is_some_and(|id| self.lease(id, end)))
            .collect();
        for member in self.group_members(found.into_iter().flatten()) {
            self.lease(member, end.saturating_add(1));
        }
        answers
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

    pub(super) fn open(&mut self, line: LineId, keys: &[Key<'_>]) -> Outcome<Placement> {
        let mut draft = self.start_draft(line)?;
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
        Ok(self.start(line, draft, timeout.unwrap_or(self.policy.put_timeout)))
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
    pub(super) fn sweep(
        &mut self,
        pattern: Option<&str>,
        force: bool,
        from: Stamp,
    ) -> Outcome<Reply> {
        let compile = |pattern| RegexBuilder::new(pattern).size_limit(PATTERN_SIZE_MAX).build();
        let unusable = |error| invalid(format!("the pattern is unusable: {error}"));
        let pattern = pattern.map(compile).transpose().map_err(unusable)?;
        let (mut count, mut effort) = (0, 0);
        let epoch = self.stamp.epoch;
        let first = u32::try_from(from.sequence).ok().filter(|_| from.epoch == epoch);
        for number in first.unwrap_or(0)..self.objects.all.number_end() {
            if effort > SWEEP_EFFORT_MAX {
                return Ok(Reply::Swept {
                    count,
                    next: Some(Stamp { epoch, sequence: number.into() }),
                });
            }
            effort += 1;
            let id = Id::from_number(number);
            let is_loose = |it: &&Object| it.is_stored && (force || it.lease_end == 0);
            let Some(object) = self.objects.all.get(id).filter(is_loose) else { continue };
            effort += pattern.as_ref().map_or(0, |_| object.key.len());
            if pattern.as_ref().is_none_or(|it| it.is_match(&String::from_utf8_lossy(&object.key)))
            {
                self.delete(id);
                count += 1;
            }
        }
        Ok(Reply::Swept { count, next: None })
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let shown = self.objects.all.iter().filter(|&(id, it)| it.is_stored && !self.is_hidden(id));
        shown.map(|(_, it)| &*it.key)
    }

    /// Finds the objects, and notes that their keys and their groups are wanted.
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
        let id = self.find_stored(key)?;
        if self.is_hidden(id) { Err(Refusal::Missing) } else { Ok(id) }
    }

    fn find_stored(&self, key: &[u8]) -> Outcome<ObjectId> {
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
