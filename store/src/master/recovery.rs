//! Whose replica index a master accepts, and the inventories that are on their way.
//!
//! A master accepts a member's index, less what the removal log covers. A master whose state is
//! lost has no members. It still accepts the index of a holder that has *stayed in contact*, as
//! long as it has itself removed nothing: no removal is acknowledged without the knowledge of a
//! holder that was heard in the last [`SILENCE_MAX`]. Any other index could bring a removed value
//! back.

use super::{
    Time, later,
    member_list::MemberList,
    pool::{Pool, ReplicaId, SegmentId, padded},
};
use crate::{
    protocol::{IndexEntry, KEY_LEN_MAX, PreviousMount, SILENCE_MAX, Stamp},
    tenant::SCOPE_LEN_MAX,
};
use std::{collections::BTreeMap, iter, time::Duration};

/// A master with no state takes its pool to be whole once no holder has come for this long. Holders
/// dial five times as often.
const ARRIVAL_GAP: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Recovery {
    /// The epoch of the master that saved this one's state.
    earlier_epoch: u64,
    /// The epochs that this term has had before its present one.
    own_epochs: Vec<u64>,
    /// Until this time, holders that are no members are expected.
    arrivals_end: Time,
    /// Whether this term has acknowledged a removal, or may be about to.
    has_removed: bool,
    inventories: BTreeMap<SegmentId, Inventory>,
    /// How many inventories have begun in this term.
    begun_count: u32,
}

/// A replica index that is arriving, by rising offset.
///
/// In memory, the inventory allocates all space below `end`, gaps too. So the segment has one hole,
/// and the next extent lands at its old offset.
#[derive(Default)]
pub(super) struct Inventory {
    /// The index reflects every log record up to this stamp.
    seen: Stamp,
    /// The replicas and the gaps below `end`. The inventory has a reference to each.
    allocated: Vec<ReplicaId>,
    end: u64,
    /// The extents above `end` of replicas that begin below it: by offset, each with its length.
    later_extents: BTreeMap<u64, (u64, ReplicaId)>,
}

impl Recovery {
    pub(super) fn new(earlier_epoch: u64, members: &MemberList) -> Self {
        let arrivals_end = if members.is_open() { later(0, ARRIVAL_GAP) } else { 0 };
        Self { earlier_epoch, arrivals_end, ..Self::default() }
    }

    /// Whether this master's state accounts for the master of `epoch`. `now` is our latest stamp.
    pub(super) fn knows_epoch(&self, epoch: u64, now: Stamp) -> bool {
        epoch <= self.earlier_epoch || epoch == now.epoch || self.own_epochs.contains(&epoch)
    }

    /// Whether the index of a holder that is no member can have missed no removal.
    pub(super) fn trusts_non_member(&self, previous: &PreviousMount) -> bool {
        previous.has_stayed_in_contact && !self.has_removed
    }

    /// Accepts the index of a holder that is no member. Our clock may be behind that of its master,
    /// so this returns a new epoch if our versions would not be above those in the index.
    pub(super) fn accept_non_member(
        &mut self,
        previous: &PreviousMount,
        epoch: u64,
        now: Time,
    ) -> Option<u64> {
        self.arrivals_end = later(now, ARRIVAL_GAP);
        let latest = previous.stamp.epoch.max(previous.member.epoch);
        if previous.entry_count == 0 || latest < epoch {
            return None;
        }
        self.own_epochs.push(epoch);
        Some(latest.saturating_add(1))
    }

    pub(super) fn mark_removal(&mut self) {
        self.has_removed = true;
    }

    pub(super) fn has_all_indexes(&self, members: &MemberList) -> bool {
        !members.is_open() && self.inventories.is_empty()
    }

    /// Whether more holders are likely to mount at any moment.
    pub(super) fn expects_arrivals(&self, members: &MemberList, now: Time) -> bool {
        now < self.arrivals_end || members.awaited_count() > 0 && now < later(0, SILENCE_MAX)
    }

    pub(super) fn is_loading(&self, segment: SegmentId) -> bool {
        self.inventories.contains_key(&segment)
    }

    pub(super) fn is_loading_any(&self) -> bool {
        !self.inventories.is_empty()
    }

    pub(super) fn begun_count(&self) -> u32 {
        self.begun_count
    }

    pub(super) fn begin_inventory(&mut self, segment: SegmentId, seen: Stamp) {
        self.inventories.insert(segment, Inventory { seen, ..Inventory::default() });
        self.begun_count = self.begun_count.wrapping_add(1);
    }

    pub(super) fn inventory(&mut self, segment: SegmentId) -> Option<&mut Inventory> {
        self.inventories.get_mut(&segment)
    }

    /// Returns the inventory's references, for the caller to release.
    pub(super) fn end_inventory(&mut self, segment: SegmentId) -> Option<Vec<ReplicaId>> {
        self.inventories.remove(&segment).map(|inventory| inventory.allocated)
    }
}

impl Inventory {
    pub(super) fn seen(&self) -> Stamp {
        self.seen
    }

    /// Allocates the entry's space where it was. Fails if the entry is impossible.
    pub(super) fn allocate(
        &mut self,
        pool: &mut Pool,
        segment: SegmentId,
        entry: &IndexEntry<'_>,
    ) -> Option<ReplicaId> {
        let has_valid_names = !entry.key.is_empty()
            && entry.key.len().max(entry.group.len()) <= KEY_LEN_MAX + SCOPE_LEN_MAX;
        if !has_valid_names || entry.len == 0 {
            return None;
        }
        if pool[segment].is_disk() {
            return pool.restore(segment, entry).inspect(|&replica| self.allocated.push(replica));
        }
        if !self.fits(entry, pool[segment].mount.len) {
            return None;
        }
        let (offset, len) = entry.extent;
        self.allocate_later_extents(pool, segment, offset);
        self.skip_to(pool, segment, offset, len);
        let replica = pool.allocate(segment, len)?;
        self.allocated.push(replica);
        self.later_extents.extend(entry.more_extents.iter().map(|&(at, len)| (at, (len, replica))));
        Some(replica)
    }

    /// Allocates the later extents that begin below `limit`.
    pub(super) fn allocate_later_extents(
        &mut self,
        pool: &mut Pool,
        segment: SegmentId,
        limit: u64,
    ) {
        while let Some(extent) = self.later_extents.first_entry().filter(|it| *it.key() < limit) {
            let (offset, (len, replica)) = extent.remove_entry();
            self.skip_to(pool, segment, offset, len);
            pool.extend(segment, replica, len);
        }
    }

    /// Allocates the gap below an extent, which the caller allocates next.
    fn skip_to(&mut self, pool: &mut Pool, segment: SegmentId, offset: u64, len: u64) {
        if offset > self.end {
            let gap = pool.allocate(segment, offset - self.end);
            self.allocated.extend(gap);
        }
        self.end = offset + len;
    }

    /// Whether the entry's extents are aligned, in order, below `limit`, and free.
    fn fits(&self, entry: &IndexEntry<'_>, limit: u64) -> bool {
        let (mut end, mut total) = (self.end, 0);
        for &(offset, len) in iter::once(&entry.extent).chain(&entry.more_extents) {
            let is_aligned = offset == padded(offset) && len == padded(len) && len > 0;
            if !is_aligned || offset < end || offset.checked_add(len).is_none_or(|it| it > limit) {
                return false;
            }
            end = offset + len;
            total += len;
            let below = self.later_extents.range(..end).next_back();
            if below.is_some_and(|(start, (len, _))| offset < start + len) {
                return false;
            }
        }
        entry.len <= total
    }
}
