//! Estimating which misses a pool with more room would not have had.
//!
//! The history tells how many objects of each class reach each age, and in which order the policy
//! would give those ages up. Filling a larger pool in that order shows which of them it would keep.
//! An evicted key that is wanted again then counts by the chance that such a pool still had it.

use crate::protocol::Misses;
use std::{collections::BTreeMap, ops::Range};

/// The larger pools, as multiples of the real one.
const FACTORS: [f64; 2] = [2.0, 4.0];

/// The objects of one class at some buckets of age, which the policy keeps or gives up together.
pub(super) struct Cohort {
    pub(super) class: usize,
    pub(super) buckets: Range<usize>,
    pub(super) hit_density: f32,
    /// How many objects the cohort has at one time, if the pool keeps them all.
    pub(super) object_count: f64,
}

#[derive(Default)]
pub(super) struct Forecast {
    /// The cohorts, by their class and the end of their buckets. Each comes with the number of
    /// objects in all the cohorts that the policy prefers to it.
    ranking: BTreeMap<(usize, usize), (f64, Cohort)>,
    miss_count: u64,
    /// For each of [`FACTORS`].
    avoidable_counts: [f64; FACTORS.len()],
}

impl Forecast {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are counts")]
    pub(super) fn misses(&self) -> Misses {
        let [hits_with_2x_room, hits_with_4x_room] = self.avoidable_counts.map(|it| it as u64);
        Misses { keys: self.miss_count, hits_with_2x_room, hits_with_4x_room }
    }

    pub(super) fn is_ranked(&self) -> bool {
        !self.ranking.is_empty()
    }

    pub(super) fn forget_ranking(&mut self) {
        self.ranking.clear();
    }

    pub(super) fn rank(&mut self, mut cohorts: Vec<Cohort>) {
        // Among equal densities the policy keeps the younger objects.
        cohorts.sort_unstable_by(|a, b| {
            b.hit_density.total_cmp(&a.hit_density).then(a.buckets.start.cmp(&b.buckets.start))
        });
        let mut better_count = 0.0;
        for cohort in cohorts {
            let own_count = cohort.object_count;
            self.ranking.insert((cohort.class, cohort.buckets.end), (better_count, cohort));
            better_count += own_count;
        }
    }

    /// A key that is not stored is wanted.
    pub(super) fn count_miss(&mut self) {
        self.miss_count += 1;
    }

    /// An evicted key of this class and bucket of age is wanted, in a pool of `stored_count`
    /// objects.
    pub(super) fn count_evicted(&mut self, class: usize, bucket: usize, stored_count: u64) {
        let mut older = self.ranking.range((class, bucket + 1)..(class + 1, 0));
        let Some((_, (better_count, cohort))) = older.next() else { return };
        let kept_share = |factor: f64| {
            let room = factor * stored_count as f64 - better_count;
            (room / cohort.object_count.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0)
        };
        // The key is known to be among those of its cohort that the real pool does not keep.
        let evicted_share = 1.0 - kept_share(1.0);
        for (factor, count) in FACTORS.into_iter().zip(&mut self.avoidable_counts) {
            let still_evicted = 1.0 - kept_share(factor);
            *count += 1.0 - still_evicted / evicted_share.max(f64::MIN_POSITIVE);
        }
    }
}
