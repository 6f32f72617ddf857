//! Choosing what to evict.
//!
//! Objects go in the order of their [`Cost`]. With mixed sizes that alone would empty much of a
//! segment before a long hole appears. So once a little of it is free, a *window* goes instead:
//! cheap neighbours whose eviction leaves a long enough hole.

use super::{
    Policy,
    history::History,
    objects::{GroupId, ObjectId, Objects},
    pool::{Pool, Queue, ReplicaId, SegmentId},
    table::Id,
};
use hashbrown::HashSet;
use kvferry_core::ranges::{RangeId, Side};
use std::cmp::Reverse;

/// How many windows of each queue are compared.
const WINDOW_COUNT: usize = 4;
/// Once one put has passed this many objects in runs that are too short, each of its searches ends
/// at the first such run.
const FUTILE_STEP_COUNT_MAX: usize = 16_384;

/// What the pool loses by evicting a replica. The cheapest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    pub(super) is_soft_pinned: bool,
    /// The bits of a float that is not negative, which have the same order as the float.
    hit_density: u64,
    age: Reverse<u64>,
}

/// Describes the space that eviction is to free.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) segment: SegmentId,
    pub(super) len: u64,
    pub(super) takes_soft_pinned: bool,
}

struct Window {
    replicas: Vec<ReplicaId>,
    /// The highest cost among the replicas.
    cost: Cost,
}

#[derive(Default)]
pub(super) struct Eviction {
    policy: Policy,
    history: History,
    /// Whether the pool is on its way down from the high watermark to the low one.
    is_descending: bool,
    /// How many objects the current put has passed in runs that are too short.
    futile_step_count: usize,
}

impl Cost {
    /// A preferred segment gives up objects that cost twice what another segment would have to.
    fn halved(self) -> Self {
        let hit_density = (f64::from_bits(self.hit_density) / 2.0).to_bits();
        Self { hit_density, age: Reverse(self.age.0.saturating_mul(2)), ..self }
    }
}

impl Eviction {
    pub(super) fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub(super) fn history(&mut self) -> &mut History {
        &mut self.history
    }

    pub(super) fn begin_put(&mut self) {
        self.futile_step_count = 0;
    }

    /// Whether the pool has passed the high watermark, and is not yet down to the low one.
    pub(super) fn check_watermark(&mut self, pool: &Pool) -> bool {
        let Some(watermark) = self.policy.watermark else { return false };
        let fill = pool.used() as f64 / pool.capacity().max(1) as f64;
        self.is_descending = (self.is_descending || fill > watermark.high) && fill > watermark.low;
        self.is_descending
    }

    pub(super) fn stop_descending(&mut self) {
        self.is_descending = false;
    }

    /// The cheapest replica that has no soft pin, or else the oldest that has one.
    pub(super) fn next_victim(&self, pool: &Pool, segment: SegmentId) -> Option<(Cost, ReplicaId)> {
        self.cheapest(pool, segment, false).or_else(|| self.cheapest(pool, segment, true))
    }

    /// The cheapest among the oldest replicas of each queue.
    pub(super) fn cheapest(
        &self,
        pool: &Pool,
        segment: SegmentId,
        is_soft_pinned: bool,
    ) -> Option<(Cost, ReplicaId)> {
        let oldest = Queue::all(is_soft_pinned).filter_map(|it| pool.queue(segment, it).next());
        oldest.filter_map(|id| Some((self.cost(pool, id)?, id))).min()
    }

    /// Sorts segments by the cost of what they would give up. Within a class that is the order of
    /// age, although the hit density may rise with age.
    pub(super) fn rank(
        &self,
        pool: &Pool,
        segments: &[SegmentId],
        preferred: &[SegmentId],
    ) -> Vec<(Cost, SegmentId)> {
        let mut offers = Vec::new();
        for queue in Queue::all(false).chain(Queue::all(true)) {
            let offer = |&id| Some((self.cost(pool, pool.queue(id, queue).next()?)?, id));
            let start = offers.len();
            offers.extend(segments.iter().filter_map(offer));
            let oldest = offers[start..].iter().map(|offer| offer.0).min_by_key(|cost| cost.age);
            for (cost, id) in &mut offers[start..] {
                cost.hit_density = oldest.map_or(0, |oldest| oldest.hit_density);
                if preferred.contains(id) {
                    *cost = cost.halved();
                }
            }
        }
        offers.sort_unstable();
        let mut seen = HashSet::new();
        offers.retain(|&(cost, id)| seen.insert((cost.is_soft_pinned, id)));
        offers
    }

    /// The objects of `replicas`, and the evictable ones of their groups other than `spared`. An
    /// object may be listed twice.
    pub(super) fn with_groups(
        &self,
        pool: &Pool,
        objects: &Objects,
        replicas: &[ReplicaId],
        takes_soft_pinned: bool,
        spared: Option<GroupId>,
    ) -> Vec<ObjectId> {
        let owners = || replicas.iter().filter_map(|&id| pool[id].object);
        let grouped = objects.in_groups_of(owners().filter(|&id| objects[id].group != spared));
        let may_go = |&id: &ObjectId| {
            let cost = objects[id].first_replica.and_then(|replica| self.cost(pool, replica));
            cost.is_some_and(|cost| takes_soft_pinned || !cost.is_soft_pinned)
        };
        owners().chain(grouped.into_iter().filter(may_go)).collect()
    }

    /// The replicas of the cheapest window, among a few around the oldest replicas.
    pub(super) fn best_window(
        &mut self,
        pool: &mut Pool,
        target: Target,
    ) -> Option<Vec<ReplicaId>> {
        let (mut windows, mut in_short_runs, mut passed) = (Vec::new(), HashSet::new(), Vec::new());
        for queue in Queue::all(target.takes_soft_pinned) {
            let enough = windows.len() + WINDOW_COUNT;
            for start in pool.queue(target.segment, queue) {
                let grown = match in_short_runs.contains(&start) {
                    true => Err(Vec::new()),
                    false => self.grow(pool, start, target),
                };
                let is_done = match grown {
                    Ok(window) => {
                        // No later window of this queue can be cheaper than a lone replica.
                        let is_best = window.replicas.len() == 1;
                        windows.push(window);
                        is_best || windows.len() == enough
                    }
                    Err(run) => {
                        self.futile_step_count += run.len();
                        in_short_runs.extend(run);
                        passed.push((start, queue));
                        self.futile_step_count > FUTILE_STEP_COUNT_MAX
                    }
                };
                if is_done {
                    break;
                }
            }
        }
        // The passed replicas go to the back, so that the next search does not pass them again.
        for (id, queue) in passed {
            pool.requeue(id, Some(queue));
        }
        windows.into_iter().min_by_key(|window| window.cost).map(|window| window.replicas)
    }

    /// Whether evictions could make the segment's holes add up to the target.
    pub(super) fn can_free(
        pool: &Pool,
        Target { segment, len, takes_soft_pinned }: Target,
    ) -> bool {
        let queues = Queue::all(false).chain(Queue::all(true).filter(|_| takes_soft_pinned));
        let mut evictable = queues.flat_map(|queue| pool.queue(segment, queue));
        let mut free_len = pool[segment].free_len();
        while free_len < len {
            let Some(replica) = evictable.next() else { return false };
            free_len += pool.allocated_len(segment, replica);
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
        let Target { segment, len, takes_soft_pinned } = target;
        let ranges = &pool[segment].ranges;
        // Gives `Some(None)` for a hole, and `None` for a replica that must stay.
        let cost_of = |range: RangeId| {
            let Some(number) = ranges.owner(range) else { return Some(None) };
            let cost = self.cost(pool, Id::from_number(number));
            cost.filter(|cost| takes_soft_pinned || !cost.is_soft_pinned).map(Some)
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
        let (is_soft_pinned, last) = (pool[id].queue? == Queue::SOFT_PINNED, pool[id].last_use());
        if !self.policy.evicts || is_soft_pinned && !self.policy.evicts_soft_pinned {
            return None;
        }
        let density =
            if is_soft_pinned { 0.0 } else { self.history.hit_density(last, pool.capacity()) };
        let age = Reverse(self.history.age(last));
        Some(Cost { is_soft_pinned, hit_density: density.to_bits(), age })
    }

    #[cfg(test)]
    pub(super) fn futile_step_count(&self) -> usize {
        self.futile_step_count
    }
}
