//! *Reclaiming* a zone of a full disk: its objects are evicted, or else *relocated* to the zone
//! that is being filled.
//!
//! Pinned and leased objects are always relocated, and the most valuable others while all fit in a
//! quarter of a zone. Soft-pinned objects go only if no zone could otherwise be reclaimed.
//!
//! Objects are ranked by hit density, as in memory, and the zone that loses the least for the space
//! that it frees goes first. That is the cleaning of Rosenblum and Ousterhout's log-structured file
//! system, 1992, with the reinsertion of hot objects from Berg et al., "CacheLib", OSDI 2020.

use super::State;
use crate::master::{
    later,
    objects::ObjectId,
    pool::{ReplicaId, SegmentId},
    zones::ZoneId,
};
use std::time::Duration;

/// How many zones are compared, and how many if none of those would do.
const ZONE_SAMPLE_COUNTS: [u64; 2] = [16, 128];
/// A zone is judged by this many of its replicas.
const REPLICA_SAMPLE_COUNT: usize = 32;
/// Only relocations may use the last free zones, since without any no zone could be reclaimed. One
/// would do, but a crash may leave that one partly filled.
pub(super) const SPARE_ZONE_COUNT: u64 = 2;
/// Zones are reclaimed until this many are free or about to be, so that writes seldom wait.
const FREE_ZONE_COUNT: u64 = SPARE_ZONE_COUNT + 2;
/// A zone is reclaimed only if that frees its length divided by this.
const GAIN_PARTS: u64 = 8;
/// Objects that could be evicted are relocated only up to the zone's length divided by this.
const KEEP_PARTS: u64 = 4;
const SEARCH_PAUSE: Duration = Duration::from_millis(200);

/// A zone that could be reclaimed.
struct Candidate {
    zone: ZoneId,
    /// The worth of what would be evicted, for each byte that is freed.
    cost: f64,
}

impl State {
    /// Frees the emptied zones in which the holder's replica index lists nothing any more.
    pub(super) fn recycle_zones(&mut self, disk: SegmentId) {
        if self.pool.zones_mut(disk).await_batch(self.logs[disk].last_batch()) {
            self.send_batch(disk);
        }
        self.pool.zones_mut(disk).confirm(self.logs[disk].applied_count());
    }

    /// Returns whether the disk has, or will soon have, its usual free zones.
    pub(super) fn reclaim_ahead(&mut self, disk: SegmentId) -> bool {
        self.reclaim(disk, FREE_ZONE_COUNT * self.pool.zones(disk).zone_len())
    }

    /// Reclaims zones for `len` bytes. Returns whether that room is on its way.
    pub(super) fn reclaim(&mut self, disk: SegmentId, len: u64) -> bool {
        let mut has_reclaimed = false;
        loop {
            let zones = self.pool.zones(disk);
            let is_empty = |zone| zones.used_in(zone) == 0;
            if zones.count_to_empty(len) <= self.disks[disk].count_reclaiming(self.now, is_empty) {
                return true;
            }
            // A spare zone has room for the relocations of one zone only.
            if self.disks[disk].has_relocations() || self.now < self.disks[disk].search_at {
                return has_reclaimed;
            }
            let may_take_soft_pinned = self.policy.evicts_soft_pinned;
            if self.reclaim_one(disk, false) || may_take_soft_pinned && self.reclaim_one(disk, true)
            {
                has_reclaimed = true;
                self.disks.mark_due(disk);
            } else {
                self.disks[disk].search_at = later(self.now, SEARCH_PAUSE);
            }
        }
    }

    fn reclaim_one(&mut self, disk: SegmentId, takes_soft_pinned: bool) -> bool {
        for count in ZONE_SAMPLE_COUNTS {
            let mut sample = self.pool.zones_mut(disk).sample(count);
            sample.retain(|&zone| !self.disks[disk].is_reclaiming(zone));
            let mut worths = Vec::new();
            let judge = |zone| self.judge(disk, zone, takes_soft_pinned, &mut worths);
            let mut candidates: Vec<_> = sample.into_iter().filter_map(judge).collect();
            candidates.sort_by(|one, other| one.cost.total_cmp(&other.cost));
            worths.sort_by(f64::total_cmp);
            let median = worths.get(worths.len() / 2).copied().unwrap_or(0.0);
            if candidates.iter().any(|it| self.empty(disk, it.zone, takes_soft_pinned, median)) {
                return true;
            }
        }
        false
    }

    /// `None` if the zone seems to free too little. Adds the worth of its replicas to `worths`.
    fn judge(
        &self,
        disk: SegmentId,
        zone: ZoneId,
        takes_soft_pinned: bool,
        worths: &mut Vec<f64>,
    ) -> Option<Candidate> {
        let zones = self.pool.zones(disk);
        let (mut len, mut kept_len, mut loss) = (0.0, 0.0, 0.0);
        for replica in zones.replicas_in(zone, REPLICA_SAMPLE_COUNT) {
            let id = self.pool[replica].object?;
            let (object_len, worth) =
                (self.objects[id].len as f64, self.eviction.worth(&self.pool, replica));
            len += object_len;
            worths.push(worth);
            if self.must_keep(replica, id, takes_soft_pinned) {
                kept_len += object_len;
            } else {
                loss += worth * object_len;
            }
        }
        let scale = zones.used_in(zone) as f64 / len.max(1.0);
        let gain = zones.zone_len() as f64 - kept_len * scale;
        let is_enough = gain >= (zones.zone_len() / GAIN_PARTS) as f64;
        is_enough.then(|| Candidate { zone, cost: loss * scale / gain })
    }

    /// Evicts or relocates all of a zone, unless that would free too little. Of the objects that
    /// could be evicted, the best of those that are worth more than `median` stay.
    fn empty(
        &mut self,
        disk: SegmentId,
        zone: ZoneId,
        takes_soft_pinned: bool,
        median: f64,
    ) -> bool {
        let zones = self.pool.zones(disk);
        let (zone_len, mut kept_len) = (zones.zone_len(), 0u64);
        let (mut kept, mut others) = (Vec::new(), Vec::new());
        for replica in zones.replicas_in(zone, usize::MAX) {
            // A replica with no object is being written, or is removed but still being read.
            let Some(id) = self.pool[replica].object else { return false };
            let footprint = zones.footprint(self.objects[id].len, self.objects.name_len(id));
            if self.must_keep(replica, id, takes_soft_pinned) {
                kept.push(replica);
                kept_len = kept_len.saturating_add(footprint);
            } else {
                others.push((self.eviction.worth(&self.pool, replica), footprint, replica));
            }
        }
        if kept_len > zone_len - zone_len / GAIN_PARTS {
            return false;
        }
        others.sort_by(|one, other| other.0.total_cmp(&one.0));
        for (worth, footprint, replica) in others {
            if worth > median && kept_len + footprint <= zone_len / KEEP_PARTS {
                kept.push(replica);
                kept_len += footprint;
            } else {
                self.evict_from_disk(replica, takes_soft_pinned);
            }
        }
        kept.into_iter().for_each(|replica| self.disks[disk].push_relocation(replica));
        self.disks[disk].begin_reclaim(zone, self.now);
        true
    }

    fn must_keep(&self, replica: ReplicaId, id: ObjectId, takes_soft_pinned: bool) -> bool {
        self.pool[replica].ref_count > 0 || !self.may_evict(id, takes_soft_pinned)
    }

    fn may_evict(&self, id: ObjectId, takes_soft_pinned: bool) -> bool {
        let object = &self.objects[id];
        self.policy.evicts
            && object.is_evictable()
            && (object.soft_pin_end == 0 || takes_soft_pinned)
    }

    /// An object goes with its last replica, and takes along what can go of its group.
    fn evict_from_disk(&mut self, replica: ReplicaId, takes_soft_pinned: bool) {
        // It may have gone with another of its group.
        let Some(id) = self.pool.replicas().get(replica).and_then(|it| it.object) else { return };
        if self.pool.chain(self.objects[id].first_replica).nth(1).is_some() {
            return self.evict_replica(replica);
        }
        let mut group = self.objects.in_groups_of([id].into_iter());
        group.retain(|&other| other != id && self.may_evict(other, takes_soft_pinned));
        group.into_iter().chain([id]).for_each(|id| self.evict_object(id));
    }
}
