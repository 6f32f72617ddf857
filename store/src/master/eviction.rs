//! Making space in a segment.
//!
//! Objects go in the order of their worth. With mixed sizes that alone would empty much of a
//! segment before a long hole appears. So once a little of it is free, a window of neighbours goes
//! instead. Where leases and pins leave no window, the new object is stored in pieces.

use super::{
    State,
    objects::{GroupId, ObjectId},
    placement::Need,
    pool::{Rank, ReplicaId, SegmentId},
};
use hashbrown::HashSet;
use std::cmp::Reverse;

/// A window is evicted once this many hundredths of its segment are free.
const SLACK_PERCENT: u64 = 3;
/// The most that the watermark evicts before requests have their turn.
const WATERMARK_STEP_COUNT: usize = 4096;

/// The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Worth {
    pub(super) is_soft_pinned: bool,
    /// Those of a number that is not negative, which order as it does.
    yield_bits: u64,
    youth: Reverse<u64>,
}

impl State {
    /// Makes space in whichever of `segments` gives up the least for it.
    pub(super) fn evict_among(
        &mut self,
        segments: &[SegmentId],
        need: Need<'_>,
    ) -> Option<SegmentId> {
        need.may_evict.then_some(())?;
        let victims = self.victims(segments.iter().copied(), need.preferred);
        self.counters.eviction_attempt_count += 1;
        let makes_space =
            |&(worth, id): &(Worth, _)| self.make_space(id, need, worth.is_soft_pinned);
        let (_, id) = victims.into_iter().find(makes_space)?;
        self.counters.eviction_success_count += 1;
        Some(id)
    }

    /// Segments by the worth of what they would give up. Within a rank that is the order of age,
    /// although a yield may rise with it.
    fn victims(
        &self,
        segments: impl Iterator<Item = SegmentId> + Clone,
        preferred: &[SegmentId],
    ) -> Vec<(Worth, SegmentId)> {
        let mut victims = Vec::new();
        for rank in Rank::all(false).chain(Rank::all(true)) {
            let offer = |id| Some((self.worth(self.pool.queue(id, rank).next()?)?, id));
            let start = victims.len();
            victims.extend(segments.clone().filter_map(offer));
            let oldest = victims[start..].iter().map(|it| it.0).min_by_key(|worth| worth.youth);
            for (worth, id) in &mut victims[start..] {
                worth.yield_bits = oldest.map_or(0, |oldest| oldest.yield_bits);
                *worth = if preferred.contains(id) { worth.halved() } else { *worth };
            }
        }
        victims.sort_unstable();
        let mut seen = HashSet::new();
        victims.retain(|&(worth, id)| seen.insert((worth.is_soft_pinned, id)));
        victims
    }

    /// Returns whether there is more to do.
    pub(super) fn evict_to_watermark(&mut self) -> bool {
        let Some(watermark) = self.policy.watermark else { return false };
        let fill = |state: &Self| state.pool.used() as f64 / state.pool.capacity().max(1) as f64;
        self.is_above_watermark |= fill(self) > watermark.high;
        for _ in 0..WATERMARK_STEP_COUNT {
            let must_evict = self.is_above_watermark && fill(self) > watermark.low;
            let victim = must_evict.then(|| self.next_to_evict()).flatten();
            let Some((worth, replica)) = victim else {
                self.is_above_watermark = false;
                break;
            };
            self.evict(&[replica], worth.is_soft_pinned, None);
        }
        self.is_above_watermark
    }

    fn next_to_evict(&mut self) -> Option<(Worth, ReplicaId)> {
        let offer =
            |state: &Self, id| state.cheapest(id, false).or_else(|| state.cheapest(id, true));
        let sample = self.sample(|state, id| offer(state, id).is_some());
        sample.into_iter().filter_map(|id| offer(self, id)).min()
    }

    /// Nothing for a replica that cannot be evicted now.
    pub(super) fn worth(&self, id: ReplicaId) -> Option<Worth> {
        let (rank, last) = (self.pool.replicas[id].rank?, self.pool.replicas[id].last_use());
        let is_soft_pinned = rank == Rank::SOFT_PINNED;
        let expected =
            if is_soft_pinned { 0.0 } else { self.history.hit_density(last, self.pool.capacity()) };
        let worth = Worth {
            is_soft_pinned,
            yield_bits: expected.to_bits(),
            youth: Reverse(self.history.age(last)),
        };
        (self.policy.evicts && (!is_soft_pinned || self.policy.evicts_soft_pinned)).then_some(worth)
    }

    /// The least worth among the longest unused replicas of each rank.
    fn cheapest(&self, segment: SegmentId, is_soft_pinned: bool) -> Option<(Worth, ReplicaId)> {
        let oldest =
            Rank::all(is_soft_pinned).filter_map(|rank| self.pool.queue(segment, rank).next());
        oldest.filter_map(|id| Some((self.worth(id)?, id))).min()
    }

    /// Evicts nothing unless it can succeed.
    fn make_space(&mut self, id: SegmentId, need: Need<'_>, takes_soft_pinned: bool) -> bool {
        let mut window = self.best_window(id, need.len, takes_soft_pinned);
        let is_in_order = match window.as_deref() {
            None => return self.make_pieces(id, need, takes_soft_pinned),
            Some(replicas) => replicas == self.cheapest(id, false).map(|it| it.1).as_slice(),
        };
        while self.pool.segment(id).ranges.largest_free() < need.len {
            let (len, used) = (self.pool.segment(id).mount.len, self.pool.segment(id).used);
            let is_tight = len - used < len / 100 * SLACK_PERCENT;
            if let Some((_, cheapest)) =
                self.cheapest(id, false).filter(|_| is_tight && !is_in_order)
            {
                window = None;
                self.evict(&[cheapest], false, need.group);
                continue;
            }
            match window.take().or_else(|| self.best_window(id, need.len, takes_soft_pinned)) {
                Some(replicas) => self.evict(&replicas, takes_soft_pinned, need.group),
                None => return self.make_pieces(id, need, takes_soft_pinned),
            }
        }
        true
    }

    /// The same, with no regard to where the holes are.
    fn make_pieces(&mut self, id: SegmentId, need: Need<'_>, takes_soft_pinned: bool) -> bool {
        let ranks = Rank::all(false).chain(Rank::all(true).filter(|_| takes_soft_pinned));
        let mut len = self.pool.segment(id).free_len();
        let is_enough = len >= need.len
            || ranks.flat_map(|rank| self.pool.queue(id, rank)).any(|replica| {
                len += self.pool.space_len(id, replica);
                len >= need.len
            });
        while is_enough && self.pool.segment(id).free_len() < need.len {
            let next = self.cheapest(id, false).or_else(|| self.cheapest(id, true));
            let Some((worth, replica)) = next else { return false };
            self.evict(&[replica], worth.is_soft_pinned, need.group);
        }
        is_enough
    }

    /// Evicts their objects, and what can go of their groups.
    fn evict(&mut self, replicas: &[ReplicaId], takes_soft_pinned: bool, spared: Option<GroupId>) {
        let owners = || replicas.iter().filter_map(|&id| self.pool.replicas[id].object);
        let mates = self.group_members(owners().filter(|&id| self.objects.all[id].group != spared));
        let is_loose = |&id: &ObjectId| {
            let worth = self.objects.all[id].first_replica.and_then(|replica| self.worth(replica));
            worth.is_some_and(|worth| takes_soft_pinned || !worth.is_soft_pinned)
        };
        for id in owners().chain(mates.into_iter().filter(is_loose)).collect::<Vec<_>>() {
            // An owner may be listed again as a mate.
            if self.objects.all.get(id).is_some() {
                let (last, object) = (self.last_use(id), self.delete(id));
                self.history.record_eviction(self.objects.hash(&object.key), last);
                self.counters.evicted_count += 1;
                self.counters.evicted_len += object.len;
            }
        }
    }
}

impl Worth {
    /// A preferred segment gives up objects that are worth twice what another would have to.
    fn halved(self) -> Self {
        let yield_bits = (f64::from_bits(self.yield_bits) / 2.0).to_bits();
        Self { yield_bits, youth: Reverse(self.youth.0.saturating_mul(2)), ..self }
    }
}
