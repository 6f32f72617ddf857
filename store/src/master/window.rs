//! Finding a *window*: neighbours of little worth, whose eviction leaves a long enough hole.

use super::{
    State,
    eviction::Worth,
    pool::{Rank, ReplicaId, SegmentId},
    table::Id,
};
use hashbrown::HashSet;
use kvferry_core::ranges::{RangeId, Side};

/// How many windows of each rank are compared.
const WINDOW_COUNT: usize = 4;
/// Once one put has passed this many objects in runs that are too short, each of its searches ends
/// at the first such run.
const FUTILE_STEP_COUNT_MAX: usize = 16_384;

struct Window {
    replicas: Vec<ReplicaId>,
    /// That of the one that is most worth keeping.
    worth: Worth,
}

impl State {
    pub(super) fn best_window(
        &mut self,
        segment: SegmentId,
        len: u64,
        takes_soft_pinned: bool,
    ) -> Option<Vec<ReplicaId>> {
        let (mut windows, mut hopeless, mut passed) = (Vec::new(), HashSet::new(), Vec::new());
        for rank in Rank::all(takes_soft_pinned) {
            let enough = windows.len() + WINDOW_COUNT;
            for start in self.pool.queue(segment, rank) {
                let is_hopeless = hopeless.contains(&start);
                let found =
                    (!is_hopeless).then(|| self.grow(start, segment, len, takes_soft_pinned));
                if let Some(Ok(window)) = found {
                    // No later one of this rank can be better than a lone replica.
                    let is_best = window.replicas.len() == 1;
                    windows.push(window);
                    if is_best || windows.len() == enough {
                        break;
                    }
                    continue;
                }
                let run = found.and_then(Result::err).unwrap_or_default();
                self.futile_step_count += run.len();
                hopeless.extend(run);
                passed.push((start, rank));
                if self.futile_step_count > FUTILE_STEP_COUNT_MAX {
                    break;
                }
            }
        }
        // They go to the back, so that the next search does not pass them all again.
        passed.into_iter().for_each(|(id, rank)| self.pool.requeue(id, Some(rank)));
        windows.into_iter().min_by_key(|window| window.worth).map(|window| window.replicas)
    }

    /// Grows towards whichever neighbour is worth less. Fails with the whole run, if that is short.
    fn grow(
        &self,
        start: ReplicaId,
        segment: SegmentId,
        len: u64,
        takes_soft_pinned: bool,
    ) -> Result<Window, Vec<ReplicaId>> {
        let ranges = &self.pool.segment(segment).ranges;
        // A hole is worth nothing, and what cannot be evicted has no price.
        let price = |range: RangeId| {
            let Some(number) = ranges.owner(range) else { return Some(None) };
            let worth = self.worth(Id::from_number(number));
            worth.filter(|worth| takes_soft_pinned || !worth.is_soft_pinned).map(Some)
        };
        let first = self.pool.replicas[start].range;
        let worth = price(first).flatten().ok_or_else(|| vec![start])?;
        let mut window = Window { replicas: vec![start], worth };
        let (mut edges, mut covered) = ([first; 2], ranges.span(first).len);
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
}
