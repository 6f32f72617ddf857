//! Finding space for new replicas, and evicting to make it.
//!
//! Where leases and pins leave no long enough hole, a replica is stored in several extents.
//!
//! With mixed sizes, a large object may take up to 8 holes. If those are too short although 3% of
//! the segment is free, neighbours are evicted together to make a long hole.

use super::State;
use crate::{
    master::{
        eviction::{Eviction, Target},
        invalid,
        objects::{GroupId, ObjectId},
        placement::{Need, Patience, SAMPLE_COUNT},
        pool::{Pool, ReplicaId, SegmentId, padded},
        queues::Protection,
    },
    protocol::{Outcome, PREFERENCE_COUNT_MAX, PutOptions, REPLICA_COUNT_MAX, Refusal},
};

/// A window is evicted once this many hundredths of its segment are free.
const SLACK_PERCENT: u64 = 3;
/// The most that the watermark evicts before requests have their turn.
const WATERMARK_STEP_COUNT: usize = 4096;

/// Where the objects of one put are to go.
pub(super) struct Preferences {
    preferred: Vec<SegmentId>,
    avoided: Vec<SegmentId>,
    replica_count: usize,
    /// False if the writer has named segments for several replicas, which may share a host.
    spreads_over_hosts: bool,
    patience: Patience,
    is_durable: bool,
    /// By the number of replicas that an object had by then, the least length that found no space.
    refused_lens: [u64; REPLICA_COUNT_MAX],
}

impl State {
    pub(super) fn preferences(
        &self,
        options: &PutOptions,
        writer: &str,
        avoided: &[&str],
        waits_for_disks: bool,
    ) -> Outcome<Preferences> {
        if options.replica_count == 0 {
            return Err(invalid("a put needs a replica"));
        }
        if options.preferred_segments.len().max(avoided.len()) > PREFERENCE_COUNT_MAX {
            let cause = format!("a put may prefer {PREFERENCE_COUNT_MAX} segments at most");
            return Err(invalid(cause));
        }
        let near = options.prefers_same_host.then_some(writer);
        let names = options.preferred_segments.iter().map(String::as_str).chain(near);
        let on_same_host = near.into_iter().flat_map(|name| self.pool.on_host_of(name)).copied();
        let mut preferred = Vec::new();
        for id in names.flat_map(|name| self.pool.named(name)).chain(on_same_host) {
            if !preferred.contains(&id) {
                preferred.push(id);
            }
        }
        Ok(Preferences {
            preferred,
            avoided: self.served_by(avoided),
            spreads_over_hosts: options.preferred_segments.len() < 2,
            patience: if waits_for_disks { Patience::OfPut } else { Patience::None },
            is_durable: options.is_hard_pinned || !self.policy.evicts,
            replica_count: options.replica_count.min(REPLICA_COUNT_MAX),
            refused_lens: [u64::MAX; _],
        })
    }

    pub(super) fn served_by(&self, engines: &[&str]) -> Vec<SegmentId> {
        let served_by =
            |&engine| self.pool.segments().filter(move |&id| self.pool[id].mount.engine == engine);
        engines.iter().take(PREFERENCE_COUNT_MAX).flat_map(served_by).collect()
    }

    /// At least one replica of `len` bytes. The caller has a reference to each.
    pub(super) fn allocate_replicas(
        &mut self,
        len: u64,
        group: Option<GroupId>,
        preferences: &mut Preferences,
    ) -> Outcome<Vec<ReplicaId>> {
        let Preferences { preferred, avoided, replica_count, refused_lens, .. } = preferences;
        let (mut replicas, mut excluded) = (Vec::new(), avoided.clone());
        let (patience, is_durable) = (preferences.patience, preferences.is_durable);
        while replicas.len() < *replica_count && len < refused_lens[replicas.len()] {
            let others =
                if preferences.spreads_over_hosts { &excluded[avoided.len()..] } else { &[] };
            let need = Need {
                len,
                preferred,
                excluded: &excluded,
                group,
                may_evict: true,
                patience,
                is_durable,
            };
            if let Some(replica) = self.allocate_apart(need, others) {
                replicas.push(replica);
                let segment =
                    self.pool[replica].segment.filter(|_| replicas.len() < *replica_count);
                excluded.extend(segment.into_iter().flat_map(|it| self.pool.of_holder(it)));
            } else if self.will_have_space(len, &excluded, patience) || !self.give_up_oldest_loads()
            {
                refused_lens[replicas.len()] = len;
            }
        }
        if replicas.len() < *replica_count && self.will_have_space(len, &excluded, patience) {
            replicas.into_iter().for_each(|replica| self.objects.release(&mut self.pool, replica));
            Err(Refusal::Later)
        } else if !replicas.is_empty() {
            Ok(replicas)
        } else if self.pool.present_after(None).any(|id| self.pool[id].mount.len >= padded(len)) {
            Err(Refusal::NoSpace)
        } else if self.pool.present_count() == 0 && self.absent_count() > 0 {
            Err(Refusal::Unavailable)
        } else {
            Err(Refusal::NoSegment)
        }
    }

    /// Whether a put that waits may find space for `len` bytes once a disk has caught up.
    fn will_have_space(&self, len: u64, excluded: &[SegmentId], patience: Patience) -> bool {
        if patience != Patience::OfPut || !self.pool.has_disks() {
            return false;
        }
        let is_behind = |&id: &SegmentId| self.pool[id].unwritten_len > 0 || self.awaits_disk(id);
        let behind = self.pool.present_after(None).filter(is_behind);
        // A job keeps its sources until it ends, even if its disk takes no more writes.
        let works =
            |disk: SegmentId| self.pool[disk].is_present && !self.disks[disk].has_stalled(self.now);
        let in_jobs = self
            .disks
            .writing()
            .filter_map(|source| self.pool[source].segment)
            .filter(|&id| !self.pool[id].is_disk() && self.pool[id].sibling.is_some_and(works));
        behind.chain(in_jobs).any(|id| {
            let segment = &self.pool[id];
            segment.takes_objects() && segment.mount.len >= padded(len) && !excluded.contains(&id)
        })
    }

    /// Whether this memory's disk is about to join, and then to write what the memory has.
    fn awaits_disk(&self, id: SegmentId) -> bool {
        self.pool[id].sibling.is_some_and(|disk| {
            self.disks[disk].is_joining(self.now) && self.holders[disk].connection().is_some()
        })
    }

    /// A new replica in just this segment.
    pub(super) fn allocate_in(&mut self, id: SegmentId, need: Need<'_>) -> Option<ReplicaId> {
        let need = Need { len: padded(need.len), ..need };
        if self.pool[id].ranges.largest_free() < need.len {
            self.eviction.begin_put();
            self.evict_among(&[id], need);
        }
        self.pool.allocate(id, need.len)
    }

    /// A new replica, on another host than those of `others` if one has space.
    pub(super) fn allocate_apart(
        &mut self,
        need: Need<'_>,
        others: &[SegmentId],
    ) -> Option<ReplicaId> {
        let mut segment = None;
        if !others.is_empty() && self.pool.host_count() > 1 {
            let on_host = |&id: &SegmentId| self.pool.on_host_of(&self.pool[id].mount.name);
            let excluded: Vec<_> =
                others.iter().flat_map(on_host).chain(need.excluded).copied().collect();
            segment = self.find_space(Need { excluded: &excluded, ..need });
        }
        let segment = segment.or_else(|| self.find_space(need))?;
        self.pool.allocate(segment, need.len)
    }

    /// A segment that now has space for the need.
    fn find_space(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let need = Need { len: padded(need.len), ..need };
        self.round_robin.begin_turn(&self.pool);
        let id = (self.hole_among(need.preferred, need))
            .or_else(|| self.round_robin.next_hole(&mut self.pool, need))
            .or_else(|| self.space_in_sample(need))
            .or_else(|| self.space_anywhere(need))?;
        self.round_robin.end_turn(&self.pool, id, need.len);
        Some(id)
    }

    fn hole_among(&self, segments: &[SegmentId], need: Need<'_>) -> Option<SegmentId> {
        segments.iter().copied().find(|&id| need.fits_hole(id, &self.pool[id]))
    }

    fn space_in_sample(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let sample = self.round_robin.candidates(&self.pool, need);
        self.hole_among(&sample, need).or_else(|| self.evict_among(&sample, need))
    }

    fn space_anywhere(&mut self, need: Need<'_>) -> Option<SegmentId> {
        let allowed = |&id: &SegmentId| need.allows(id, &self.pool[id]);
        let all: Vec<_> = self.pool.present_after(None).filter(allowed).collect();
        let was_sampled = all.len() <= SAMPLE_COUNT;
        self.hole_among(&all, need)
            .or_else(|| if was_sampled { None } else { self.evict_among(&all, need) })
            .or_else(|| all.into_iter().find(|&id| self.pool[id].free_len() >= need.len))
    }

    /// Makes space in whichever of `segments` gives up the least for it.
    fn evict_among(&mut self, segments: &[SegmentId], need: Need<'_>) -> Option<SegmentId> {
        if !need.may_evict {
            return None;
        }
        self.counters.eviction_attempt_count += 1;
        for (cost, segment) in self.eviction.rank(&mut self.pool, segments, need.preferred) {
            let target = Target { segment, len: need.len, protection: cost.protection };
            if need.may_take(&self.pool[segment], cost.protection)
                && !(need.patience == Patience::OfPut && self.awaits_disk(segment))
                && Eviction::can_free(&self.pool, target)
                && self.make_space(target, need.group)
            {
                self.counters.eviction_success_count += 1;
                return Some(segment);
            }
        }
        None
    }

    /// Evicts until a few holes are long enough, or else until all holes together are.
    fn make_space(&mut self, target: Target, spared: Option<GroupId>) -> bool {
        let (id, mut has_windows) = (target.segment, true);
        loop {
            let segment = &self.pool[id];
            let is_short = segment.free_len() < target.len;
            if !is_short && (!has_windows || segment.has_space_in_few_holes(target.len)) {
                return true;
            }
            let is_tight = segment.free_len() < segment.mount.len / 100 * SLACK_PERCENT;
            let victim = self.eviction.next_victim(&mut self.pool, id);
            let Some((cost, replica)) = victim.filter(|it| it.0.protection <= target.protection)
            else {
                return !is_short;
            };
            if !has_windows || is_tight && (is_short || cost.protection == Protection::None) {
                self.evict(&[replica], cost.protection, spared);
            } else if let Some(window) = self.eviction.best_window(&mut self.pool, target) {
                self.evict(&window, target.protection, spared);
            } else {
                has_windows = false;
            }
        }
    }

    /// Returns whether there is more to do.
    pub(super) fn evict_to_watermark(&mut self) -> bool {
        for _ in 0..WATERMARK_STEP_COUNT {
            if !self.eviction.check_watermark(&self.pool) {
                return false;
            }
            let has_victim =
                |id| Protection::ALL.iter().any(|&it| self.pool.heads(id, it).next().is_some());
            let sample = self.round_robin.sample(&self.pool, |_, id| has_victim(id));
            let victim = |id| self.eviction.next_victim(&mut self.pool, id);
            let cheapest = sample.into_iter().filter_map(victim).min();
            // What a disk has yet to write is evicted only for a put.
            let Some((cost, replica)) = cheapest.filter(|it| !self.pool.is_unwritten(it.1)) else {
                self.eviction.stop_descending();
                return false;
            };
            self.evict(&[replica], cost.protection, None);
        }
        true
    }

    /// Evicts the objects of `replicas`, and what can go of their groups other than `spared`. An
    /// object that a disk has loses only that replica.
    fn evict(&mut self, replicas: &[ReplicaId], protection: Protection, spared: Option<GroupId>) {
        let has_disk = |pool: &Pool, it: ReplicaId| {
            pool[it].segment.is_some_and(|it| pool[it].mount.pair.is_some())
        };
        for id in self.eviction.with_groups(&self.pool, &self.objects, replicas, protection, spared)
        {
            if let Some(object) = self.objects.all().get(id) {
                let was_for_disk =
                    self.pool.chain(object.first_replica).any(|it| has_disk(&self.pool, it));
                self.counters.disks.dropped_objects += u64::from(was_for_disk);
                self.evict_object(id);
            }
        }
        for &replica in replicas {
            if self.pool.replicas().get(replica).is_none() {
                continue;
            }
            // The disk of another holder, on which the replica relied, may have become absent.
            match self.objects.protection(&self.pool, replica) {
                Some(now) if now <= protection => self.evict_replica(replica),
                _ => self.objects.requeue(&mut self.pool, replica),
            }
        }
    }

    pub(super) fn evict_object(&mut self, id: ObjectId) {
        self.counters.evicted_len += self.delete_into_history(id).len;
        self.counters.evicted_count += 1;
    }

    /// Evicts one replica of an object that has others.
    pub(super) fn evict_replica(&mut self, replica: ReplicaId) {
        let Some(id) = self.pool[replica].object else { return };
        let is_holders_last = self.objects.twins(&self.pool, replica).next().is_none();
        self.drop_replica(replica);
        if is_holders_last {
            self.objects.settle_for_its_holders(&self.pool, id);
        }
    }
}
