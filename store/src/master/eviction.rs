//! Choosing what to evict.
//!
//! Objects go in the order of their [`Cost`]. With mixed sizes that alone might empty much of a
//! segment before a few holes are long enough for a new object. So once a little of it is free, a
//! *window* goes instead: cheap neighbours whose eviction leaves a long enough hole.

use super::{
    Watermark,
    history::{History, Use},
    objects::{GroupId, ObjectId, Objects},
    pool::{Pool, ReplicaId, SegmentId},
    queues::{Protection, Queue},
    table::Id,
};
use crate::protocol::Misses;
use hashbrown::HashSet;
use kvferry_core::ranges::{RangeId, Side};
use std::cmp::Reverse;

/// How many windows are compared.
const WINDOW_COUNT: usize = 8;
/// Once one put has passed this many objects in runs that are too short, each of its searches ends
/// at the first such run.
const FUTILE_STEP_COUNT_MAX: usize = 16_384;

/// What the pool loses by evicting a replica. The cheapest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub(super) protection: Protection,
    /// The bits of a float that is not negative, which have the same order as the float.
    hit_density: u32,
    /// The age of the replica's period.
    age: Reverse<u64>,
    class: u8,
    order: i64,
}

/// Describes the space that eviction is to free.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) segment: SegmentId,
    pub(super) len: u64,
    /// Replicas with more protection than this stay.
    pub(super) protection: Protection,
}

struct Window {
    replicas: Vec<ReplicaId>,
    /// The highest cost among the replicas.
    cost: Cost,
}

#[derive(Default)]
pub(super) struct Eviction {
    watermark: Option<Watermark>,
    history: History,
    /// Whether the pool is on its way down from the high watermark to the low one.
    is_descending: bool,
    /// How many objects the current put has passed in runs that are too short.
    futile_step_count: usize,
}

impl Cost {
    /// A preferred segment gives up objects that cost twice what another segment would have to.
    fn halved(self) -> Self {
        let hit_density = (f32::from_bits(self.hit_density) / 2.0).to_bits();
        Self { hit_density, age: Reverse(self.age.0.saturating_mul(2)), ..self }
    }
}

impl Eviction {
    pub(super) fn new(watermark: Option<Watermark>) -> Self {
        Self { watermark, ..Self::default() }
    }

    pub(super) fn history(&mut self) -> &mut History {
        &mut self.history
    }

    pub(super) fn misses(&self) -> Misses {
        self.history.misses()
    }

    pub(super) fn begin_put(&mut self) {
        self.futile_step_count = 0;
    }

    /// Whether the pool has passed the high watermark, and is not yet down to the low one.
    pub(super) fn check_watermark(&mut self, pool: &Pool) -> bool {
        let Some(watermark) = self.watermark else { return false };
        let fill = pool.used() as f64 / pool.capacity().max(1) as f64;
        self.is_descending = (self.is_descending || fill > watermark.high) && fill > watermark.low;
        self.is_descending
    }

    pub(super) fn stop_descending(&mut self) {
        self.is_descending = false;
    }

    /// The cheapest replica of the segment.
    pub(super) fn next_victim(
        &self,
        pool: &mut Pool,
        segment: SegmentId,
    ) -> Option<(Cost, ReplicaId)> {
        pool.sort_queues(segment, self.history.densities());
        Protection::ALL.into_iter().find_map(|it| self.cheapest(pool, segment, it))
    }

    /// The cheapest replica with just this protection, in a segment that has been ranked.
    fn cheapest(
        &self,
        pool: &Pool,
        segment: SegmentId,
        protection: Protection,
    ) -> Option<(Cost, ReplicaId)> {
        let id = self.heads(pool, segment, protection).next()?;
        Some((self.cost(pool, id)?, id))
    }

    /// The first replica of each queue, the cheapest first.
    fn heads(
        &self,
        pool: &Pool,
        segment: SegmentId,
        protection: Protection,
    ) -> impl Iterator<Item = ReplicaId> {
        let heads = pool.heads(segment, protection);
        let is_spared = |&id: &ReplicaId| self.history.is_spared(pool[id].last_use());
        heads.clone().filter(move |id| !is_spared(id)).chain(heads.filter(is_spared))
    }

    /// Sorts segments by the cost of what they would give up, once for each protection.
    pub(super) fn rank(
        &self,
        pool: &mut Pool,
        segments: &[SegmentId],
        preferred: &[SegmentId],
    ) -> Vec<(Cost, SegmentId)> {
        let mut offers = Vec::with_capacity(segments.len());
        for &id in segments {
            pool.sort_queues(id, self.history.densities());
            let cheapest = Protection::ALL.into_iter().filter_map(|it| self.cheapest(pool, id, it));
            let offer =
                |(cost, _): (Cost, _)| if preferred.contains(&id) { cost.halved() } else { cost };
            offers.extend(cheapest.map(|it| (offer(it), id)));
        }
        offers.sort_unstable();
        offers
    }

    /// The hits to be expected of each byte of a replica, for the time that it is kept.
    pub(super) fn worth(&self, pool: &Pool, id: ReplicaId) -> f64 {
        let last = pool[id].last_use();
        let density = self.history.densities().of(last.profile.class(), last.at);
        // The second term is small beside any density. It makes the older of equals worth less.
        f64::from(density) + 1e-6 / (self.history.age(last) as f64 + 1.0)
    }

    /// The objects of `replicas`, and the evictable ones of their groups other than `spared`, less
    /// those that a disk has. An object may be listed twice.
    pub(super) fn with_groups(
        &self,
        pool: &Pool,
        objects: &Objects,
        replicas: &[ReplicaId],
        protection: Protection,
        spared: Option<GroupId>,
    ) -> Vec<ObjectId> {
        let is_only_in_memory = |&id: &ObjectId| !objects.is_on_a_disk(pool, id);
        let owners = || replicas.iter().filter_map(|&id| pool[id].object).filter(is_only_in_memory);
        let grouped = objects.in_groups_of(owners().filter(|&id| objects[id].group != spared));
        let may_go = |&id: &ObjectId| {
            let cost = objects[id].first_replica.and_then(|replica| self.cost(pool, replica));
            cost.is_some_and(|cost| cost.protection <= protection)
        };
        owners().chain(grouped.into_iter().filter(may_go).filter(is_only_in_memory)).collect()
    }

    /// The replicas of the cheapest window, among a few around the cheapest replicas.
    pub(super) fn best_window(
        &mut self,
        pool: &mut Pool,
        target: Target,
    ) -> Option<Vec<ReplicaId>> {
        let (mut windows, mut in_short_runs, mut passed) = (Vec::new(), HashSet::new(), Vec::new());
        let heads = self.heads(pool, target.segment, target.protection);
        let mut step_count = self.futile_step_count;
        for start in heads.flat_map(|head| pool.queue_from(head)) {
            let grown = match in_short_runs.contains(&start) {
                true => Err(Vec::new()),
                false => self.grow(pool, start, target),
            };
            let is_done = match grown {
                Ok(window) => {
                    // No later window can be cheaper than a lone replica.
                    let is_best = window.replicas.len() == 1;
                    windows.push(window);
                    is_best || windows.len() == WINDOW_COUNT
                }
                Err(run) => {
                    step_count += run.len();
                    in_short_runs.extend(run);
                    passed.push(start);
                    step_count > FUTILE_STEP_COUNT_MAX
                }
            };
            if is_done {
                break;
            }
        }
        self.futile_step_count = step_count;
        // The passed replicas count as just used, so that the next search does not pass them again.
        for id in passed {
            pool.set_last_use(id, self.history.now(pool[id].last_use().profile));
            pool.requeue(id, Some(target.protection));
        }
        windows.into_iter().min_by_key(|window| window.cost).map(|window| window.replicas)
    }

    /// Whether evictions could make the segment's holes add up to the target.
    pub(super) fn can_free(pool: &Pool, Target { segment, len, protection }: Target) -> bool {
        let taken = Protection::ALL.into_iter().filter(|&it| it <= protection);
        let heads = taken.flat_map(|it| pool.heads(segment, it));
        let mut evictable = heads.flat_map(|head| pool.queue_from(head));
        let mut free_len = pool[segment].free_len();
        while free_len < len {
            let Some(replica) = evictable.next() else { return false };
            free_len += pool.len_of(replica);
        }
        true
    }

    /// Grows a window towards the cheaper neighbour. Fails with the whole run, if that is too
    /// short.
    fn grow(
        &self,
        pool: &Pool,
        start: ReplicaId,
        target: Target,
    ) -> Result<Window, Vec<ReplicaId>> {
        let Target { segment, len, protection } = target;
        let ranges = &pool[segment].ranges;
        // Gives `Some(None)` for a hole, and `None` for a replica that must stay.
        let cost_of = |range: RangeId| {
            let Some(number) = ranges.owner(range) else { return Some(None) };
            let cost = self.cost(pool, Id::from_number(number));
            cost.filter(|cost| cost.protection <= protection).map(Some)
        };
        let first = pool[start].range;
        let cost = cost_of(first).flatten().ok_or_else(|| vec![start])?;
        let mut window = Window { replicas: vec![start], cost };
        let (mut edges, mut covered) = ([first; 2], ranges.span(first).len);
        while covered < len {
            let offer = |side| {
                let range = ranges.neighbour(edges[side as usize], side)?;
                Some((cost_of(range)?, side, range))
            };
            let offers = [Side::Below, Side::Above].into_iter().filter_map(offer);
            let Some((cost, side, range)) = offers.min_by_key(|offer| offer.0) else {
                return Err(window.replicas);
            };
            edges[side as usize] = range;
            covered += ranges.span(range).len;
            window.replicas.extend(ranges.owner(range).map(Id::from_number));
            window.cost = cost.map_or(window.cost, |cost| cost.max(window.cost));
        }
        Ok(window)
    }

    /// `None` for a replica that cannot be evicted now.
    fn cost(&self, pool: &Pool, id: ReplicaId) -> Option<Cost> {
        let (queue, last) = (pool.queue_of(id)?, pool[id].last_use());
        let hit_density =
            if self.history.is_spared(last) { f32::MAX.to_bits() } else { queue.density };
        let (Queue { protection, class, .. }, order) = (queue, pool[id].order);
        let age = Reverse(self.history.age(Use { at: queue.period_start, ..last }));
        Some(Cost { protection, hit_density, age, class, order })
    }

    #[cfg(test)]
    pub(super) fn futile_step_count(&self) -> usize {
        self.futile_step_count
    }
}
