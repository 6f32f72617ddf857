//! Choosing a segment for a replica, and making room in it.
//!
//! Objects go in the order of their last use. With mixed sizes that alone would empty much of a
//! segment before a long hole appears. So once a little of it is free, a *window* of neighbours
//! around an old object goes instead.

use super::{
    State, Time,
    objects::ObjectId,
    pool::{Rank, ReplicaId, SegmentId, padded},
    table::Id,
};
use hashbrown::HashSet;
use kvferry_core::ranges::{RangeId, Side};

/// A window is evicted once this many hundredths of its segment are free.
const SLACK_PERCENT: u64 = 3;
/// How many windows are compared.
const WINDOW_COUNT: usize = 8;
/// A search gives up after it has passed this many objects in runs that are too short.
const FUTILE_STEP_COUNT_MAX: usize = 100_000;
/// The most that the watermark evicts before requests have their turn.
const WATERMARK_STEP_COUNT: usize = 4096;

/// Neighbours whose eviction leaves a long enough hole.
struct Window {
    replicas: Vec<ReplicaId>,
    /// That of the one that is most worth keeping.
    worth: (Rank, Time),
}

impl State {
    /// A segment that is not `taken`, and now has a hole for `len` bytes. If there is none, nothing
    /// was evicted.
    pub(super) fn find_room(
        &mut self,
        len: u64,
        preferred: &[SegmentId],
        taken: &[SegmentId],
    ) -> Option<SegmentId> {
        let len = padded(len);
        let may_use =
            |id: &SegmentId| !taken.contains(id) && self.pool.segment(*id).mount.len >= len;
        let has_hole = |id: &SegmentId| self.pool.segment(*id).ranges.largest_free() >= len;
        let usable = self.pool.segments().map(|(id, _)| id).filter(may_use);
        let next_in_turn = || {
            let is_past = |id: &SegmentId| Some(*id) <= self.last_chosen;
            usable.clone().filter(has_hole).min_by_key(is_past)
        };
        let roomy = preferred.iter().copied().filter(may_use).find(has_hole).or_else(next_in_turn);
        if roomy.is_some() {
            self.last_chosen = roomy;
            return roomy;
        }

        // A preferred segment gives up objects that are half as old as another would have to.
        let mut victims = Vec::new();
        for (id, rank) in usable.flat_map(|id| self.evictable_ranks().map(move |rank| (id, rank))) {
            if let Some(oldest) = self.oldest(id, rank) {
                let age = self.now - self.pool.replicas[oldest].used_at + 1;
                let age = age.saturating_mul(1 + u64::from(preferred.contains(&id)));
                victims.push((rank, std::cmp::Reverse(age), id));
            }
        }
        victims.sort_unstable();
        self.counters.eviction_attempt_count += 1;
        let (.., id) = victims.into_iter().find(|&(rank, _, id)| self.make_room(id, len, rank))?;
        self.counters.eviction_success_count += 1;
        Some(id)
    }

    /// Returns whether there is more to do.
    pub(super) fn evict_to_watermark(&mut self) -> bool {
        let Some(watermark) = self.policy.watermark else { return false };
        let fill = |state: &Self| state.pool.used() as f64 / state.pool.capacity().max(1) as f64;
        self.is_draining |= fill(self) > watermark.high;
        for _ in 0..WATERMARK_STEP_COUNT {
            if !self.is_draining {
                break;
            }
            let candidates =
                self.pool.segments().filter_map(|(id, _)| self.oldest(id, Rank::Ordinary));
            match candidates.min_by_key(|&id| self.pool.replicas[id].used_at) {
                Some(oldest) if fill(self) > watermark.low => self.evict(&[oldest], Rank::Ordinary),
                _ => self.is_draining = false,
            }
        }
        self.is_draining
    }

    fn evictable_ranks(&self) -> impl Iterator<Item = Rank> {
        let count = 1 + usize::from(self.policy.evicts_soft_pinned);
        [Rank::Ordinary, Rank::SoftPinned].into_iter().take(count)
    }

    fn oldest(&self, segment: SegmentId, rank: Rank) -> Option<ReplicaId> {
        self.pool.queue(segment, rank).find(|&id| self.pool.replicas[id].hold_count == 0)
    }

    fn make_room(&mut self, id: SegmentId, len: u64, rank: Rank) -> bool {
        let Some(window) = self.best_window(id, len, rank) else { return false };
        let is_in_order = window.replicas[..] == *self.oldest(id, rank).as_slice();
        let mut window = Some(window);
        while self.pool.segment(id).ranges.largest_free() < len {
            let segment = self.pool.segment(id);
            let is_tight =
                segment.mount.len - segment.used < segment.mount.len / 100 * SLACK_PERCENT;
            match self.oldest(id, Rank::Ordinary).filter(|_| is_tight && !is_in_order) {
                Some(oldest) => {
                    window = None;
                    self.evict(&[oldest], Rank::Ordinary);
                }
                None => match window.take().or_else(|| self.best_window(id, len, rank)) {
                    Some(window) => self.evict(&window.replicas, rank),
                    None => return false,
                },
            }
        }
        true
    }

    fn best_window(&self, id: SegmentId, len: u64, rank: Rank) -> Option<Window> {
        let (mut windows, mut hopeless) = (Vec::new(), HashSet::new());
        for seed in self.pool.queue(id, rank) {
            if !hopeless.contains(&seed) {
                match self.window_around(seed, id, len, rank) {
                    // No later one can be better.
                    Ok(window) if window.replicas == [seed] => {
                        windows.push(window);
                        break;
                    }
                    Ok(window) => windows.push(window),
                    Err(run) => hopeless.extend(run),
                }
            }
            if windows.len() == WINDOW_COUNT || hopeless.len() > FUTILE_STEP_COUNT_MAX {
                break;
            }
        }
        windows.into_iter().min_by_key(|window| window.worth)
    }

    /// Grows towards whichever neighbour is worth less. Fails with the whole run, if that is short.
    fn window_around(
        &self,
        seed: ReplicaId,
        segment: SegmentId,
        len: u64,
        rank_max: Rank,
    ) -> Result<Window, Vec<ReplicaId>> {
        let ranges = &self.pool.segment(segment).ranges;
        // A hole is worth nothing, and what cannot be evicted has no price.
        let price = |range: RangeId| match ranges.owner(range) {
            None => Some(None),
            Some(number) => {
                let replica = &self.pool.replicas[Id::from_number(number)];
                let rank = replica.rank.filter(|&it| it <= rank_max && replica.hold_count == 0);
                rank.map(|rank| Some((rank, replica.used_at)))
            }
        };
        let start = self.pool.replicas[seed].range;
        let worth = price(start).flatten().ok_or_else(|| vec![seed])?;
        let mut window = Window { replicas: vec![seed], worth };
        let (mut edges, mut covered) = ([start; 2], ranges.span(start).len);
        while covered < len {
            let offer = |side| {
                let range = ranges.neighbour(edges[side as usize], side)?;
                Some((price(range)?, side, range))
            };
            let offers = [Side::Below, Side::Above].into_iter().filter_map(offer);
            let Some((worth, side, range)) = offers.min_by_key(|offer| offer.0) else {
                return Err(window.replicas);
            };
            edges[side as usize] = range;
            covered += ranges.span(range).len;
            window.replicas.extend(ranges.owner(range).map(Id::from_number));
            window.worth = worth.map_or(window.worth, |worth| worth.max(window.worth));
        }
        Ok(window)
    }

    /// Evicts their objects, and what can go of their groups.
    fn evict(&mut self, replicas: &[ReplicaId], rank_max: Rank) {
        let owners = || replicas.iter().filter_map(|&id| self.pool.replicas[id].object);
        let doomed: Vec<ObjectId> = owners().chain(self.group_members(owners())).collect();
        for id in doomed {
            if self.objects.all.get(id).and_then(|it| it.rank()).is_some_and(|it| it <= rank_max) {
                self.counters.evicted_count += 1;
                self.counters.evicted_len += self.delete(id).len;
            }
        }
    }
}
