//! Taking the objects of a returning holder's replica index into the map.

use super::{
    ConnectionId, State,
    history::Use,
    later,
    objects::{Object, ObjectId},
    pool::{ReplicaId, SegmentId, padded},
};
use crate::protocol::{IndexEntry, KEY_LEN_MAX, REPLICA_COUNT_MAX, Stamp};
use std::{collections::BTreeMap, iter};

/// An inventory that is on its way.
#[derive(Default)]
pub(super) struct Loading {
    /// The replica index has every note up to this.
    seen: Stamp,
    /// All that is below `end`, gaps too. So the segment has one hole, where the next range goes.
    held: Vec<ReplicaId>,
    end: u64,
    /// Pieces above `end` of replicas that begin below it: by offset, each with its length.
    later_pieces: BTreeMap<u64, (u64, ReplicaId)>,
}

impl Loading {
    /// Whether the record's pieces are in order, below `limit`, and in no other's space.
    fn has_space_for(&self, entry: &IndexEntry<'_>, limit: u64) -> bool {
        let (mut end, mut total) = (self.end, 0);
        let is_free = |&(offset, len): &(u64, u64)| {
            let is_valid = (end <= offset && offset == padded(offset))
                && (len > 0
                    && len == padded(len)
                    && offset.checked_add(len).is_some_and(|it| it <= limit));
            is_valid && {
                (end, total) = (offset + len, total + len);
                let below = self.later_pieces.range(..end).next_back();
                below.is_none_or(|(start, (len, _))| start + len <= offset)
            }
        };
        iter::once(&entry.extent).chain(&entry.more_extents).all(is_free) && entry.len <= total
    }
}

impl State {
    pub(super) fn start_loading(&mut self, segment: SegmentId, seen: Stamp) {
        self.pool.segment_mut(segment).loading = Some(Loading { seen, ..Loading::default() });
        self.recovery.loading_count += 1;
        self.recovery.load_count = self.recovery.load_count.wrapping_add(1);
    }

    pub(super) fn take_inventory(
        &mut self,
        connection: ConnectionId,
        entries: &[IndexEntry<'_>],
        is_last: bool,
    ) {
        let Some(segment) = self.hear(connection) else { return };
        let Some(Loading { seen, .. }) = self.pool.segment(segment).loading else { return };
        let filter = self.log.filter(seen);
        let are_removed: Vec<_> = entries.iter().map(|entry| filter.covers(entry)).collect();
        for (entry, is_removed) in entries.iter().zip(are_removed) {
            if is_removed || self.load(segment, entry).is_none() {
                self.log_drop(segment, entry.extent.0, self.objects.hash(entry.key));
            }
        }
        if is_last {
            self.claim_up_to(segment, u64::MAX);
            self.end_loading(segment);
            self.member_list.record_back(self.pool.segment(segment).member);
            self.saving.record_member_list_change();
            self.judge(segment);
            self.review_waits();
        }
    }

    /// Fails if the record is impossible, or its key has a later value.
    fn load(&mut self, segment: SegmentId, entry: &IndexEntry<'_>) -> Option<()> {
        let replica = self.claim_space(segment, entry)?;
        let id = match self.objects.find(entry.key) {
            None => None,
            Some(id) if self.is_copy_of(id, entry, segment) => Some(id),
            Some(id) if !self.objects.all[id].is_stored => {
                self.objects.unlist(id);
                None
            }
            Some(id) => {
                (self.objects.all[id].version < entry.version).then(|| self.delete(id))?;
                None
            }
        };
        let id = id.unwrap_or_else(|| self.revive(entry));
        self.pool.replicas[replica].is_logged = true;
        self.add_replica(id, replica);
        self.counters.recovered_count += 1;
        Some(())
    }

    fn claim_space(&mut self, id: SegmentId, entry: &IndexEntry<'_>) -> Option<ReplicaId> {
        let (segment, (offset, len)) = (self.pool.segment(id), entry.extent);
        let is_possible = segment.loading.as_ref()?.has_space_for(entry, segment.mount.len)
            && (entry.len > 0 && (1..=KEY_LEN_MAX).contains(&entry.key.len()))
            && entry.group.len() <= KEY_LEN_MAX;
        is_possible.then_some(())?;
        self.claim_up_to(id, offset);
        self.skip_to(id, (offset, len));
        let replica = self.pool.allocate(id, len)?;
        let loading = self.pool.segment_mut(id).loading.as_mut()?;
        loading.held.push(replica);
        loading.later_pieces.extend(entry.more_extents.iter().map(|it| (it.0, (it.1, replica))));
        Some(replica)
    }

    /// Claims the later pieces that begin below `limit`.
    fn claim_up_to(&mut self, id: SegmentId, limit: u64) {
        while let Some(loading) = &mut self.pool.segment_mut(id).loading
            && let Some(piece) = loading.later_pieces.first_entry().filter(|it| *it.key() < limit)
        {
            let (offset, (len, replica)) = piece.remove_entry();
            self.skip_to(id, (offset, len));
            self.pool.extend(id, replica, len);
        }
    }

    /// Holds the gap below a range, which the caller takes next.
    fn skip_to(&mut self, id: SegmentId, (offset, len): (u64, u64)) {
        let end = self.pool.segment(id).loading.as_ref().map_or(offset, |it| it.end);
        let gap = (offset > end).then(|| self.pool.allocate(id, offset - end)).flatten();
        if let Some(loading) = &mut self.pool.segment_mut(id).loading {
            loading.held.extend(gap);
            loading.end = offset + len;
        }
    }

    fn is_copy_of(&self, id: ObjectId, entry: &IndexEntry<'_>, segment: SegmentId) -> bool {
        let Object { version, len, is_stored, .. } = self.objects.all[id];
        (is_stored && version == entry.version && len == entry.len) && {
            let places = self.places_of(id);
            places.len() < REPLICA_COUNT_MAX && !places.contains(&segment)
        }
    }

    fn revive(&mut self, entry: &IndexEntry<'_>) -> ObjectId {
        let id = self.objects.all.insert(Object::new(entry.key, entry.len));
        self.objects.list(id);
        if !entry.group.is_empty() {
            self.objects.join_named(id, entry.group);
        }
        let soft_pin_end =
            if entry.soft_pin.is_zero() { 0 } else { later(self.now, entry.soft_pin) };
        self.change(id, |object| {
            (object.version, object.replica_count) = (entry.version, entry.replica_count);
            (object.is_hard_pinned, object.soft_pin_end) = (entry.is_hard_pinned, soft_pin_end);
            (object.is_sealed, object.is_stored) = (true, true);
        });
        id
    }

    /// Ledgers know nothing of uses, so the objects are as old as their puts.
    pub(super) fn end_loading(&mut self, segment: SegmentId) {
        let Some(Loading { mut held, .. }) = self.pool.segment_mut(segment).loading.take() else {
            return;
        };
        self.recovery.loading_count -= 1;
        let object_of = |state: &Self, replica: ReplicaId| state.pool.replicas[replica].object;
        held.sort_by_cached_key(|&it| object_of(self, it).map(|id| self.objects.all[id].version));
        let mut at = self.history.now(0).at.wrapping_sub(self.pool.segment(segment).used);
        for replica in held {
            if let Some(id) = object_of(self, replica) {
                at = at.wrapping_add(self.objects.all[id].len);
                self.set_last_use(id, Use { class: 0, at });
            }
            self.let_go(replica);
        }
    }
}
