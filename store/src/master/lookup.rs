//! Finding, reading and removing objects.

use super::{
    LineId, State, invalid, later,
    objects::{GroupId, ObjectId},
    operations::Draft,
};
use crate::protocol::{Key, Outcome, Placed, Placement, Refusal};
use hashbrown::HashSet;
use regex_lite::Regex;

impl State {
    pub(super) fn exists(&mut self, keys: &[Key<'_>]) -> Vec<bool> {
        // Apart from the leasing, so that the cache misses of several keys overlap.
        let found: Vec<_> = keys.iter().map(|key| self.find(key).ok()).collect();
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
        let found: Vec<_> = keys.iter().map(|key| self.find(key)).collect();
        let ids = || found.iter().flatten().copied();
        // In reverse, for the same reason as in `exists`.
        self.group_members(ids()).into_iter().chain(ids().rev()).for_each(|id| self.touch(id));
        for id in ids() {
            draft.operation.held.extend(self.pool.chain(self.objects.all[id].first_replica));
        }
        draft.operation.held.iter().for_each(|&held| self.pool.replicas[held].hold_count += 1);
        for id in found {
            let placed = id.map(|id| self.place_object(&mut draft, id));
            draft.placement.objects.push(placed);
        }
        Ok(self.start(line, draft, self.policy.lease))
    }

    pub(super) fn remove(&mut self, key: &[u8], force: bool) -> Outcome<()> {
        let id = self.find(key)?;
        if self.objects.all[id].lease_end > 0 && !force {
            return Err(Refusal::Leased);
        }
        self.delete(id);
        Ok(())
    }

    pub(super) fn sweep(&mut self, pattern: Option<&str>, force: bool) -> Outcome<u64> {
        let malformed = |error| invalid(format!("the pattern is malformed: {error}"));
        let pattern = pattern.map(Regex::new).transpose().map_err(malformed)?;
        let matches =
            |key| pattern.as_ref().is_none_or(|it| it.is_match(&String::from_utf8_lossy(key)));
        let doomed: Vec<_> = (self.objects.all.iter())
            .filter(|(_, it)| it.is_stored && (force || it.lease_end == 0) && matches(&it.key))
            .map(|(id, _)| id)
            .collect();
        doomed.iter().for_each(|&id| drop(self.delete(id)));
        Ok(doomed.len() as u64)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.objects.all.iter().filter(|(_, it)| it.is_stored).map(|(_, it)| &*it.key)
    }

    fn find(&self, key: &[u8]) -> Outcome<ObjectId> {
        let id = self.objects.find(key).ok_or(Refusal::Missing)?;
        if self.objects.all[id].is_stored { Ok(id) } else { Err(Refusal::Unfinished) }
    }

    fn place_object(&self, draft: &mut Draft, id: ObjectId) -> Placed {
        let object = &self.objects.all[id];
        self.place_in(draft, object.len, self.pool.chain(object.first_replica))
    }

    /// The stored members of the groups of `ids`, each once.
    pub(super) fn group_members(&self, ids: impl Iterator<Item = ObjectId>) -> Vec<ObjectId> {
        let mut seen = HashSet::<GroupId>::new();
        let groups = ids.filter_map(|id| self.objects.all[id].group).filter(|&it| seen.insert(it));
        let members = groups.flat_map(|group| self.objects.members(group)).copied();
        members.filter(|&id| self.objects.all[id].is_stored).collect()
    }
}
