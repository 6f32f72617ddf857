//! Replacing lost replicas, at the policy's rate.

use super::{
    State, Time,
    copies::{COPY_COUNT_MAX, Copies},
    later,
    objects::ObjectId,
    pool::SegmentId,
    table::Id,
};
use crate::protocol::LogRecord;
use std::{collections::BTreeSet, time::Duration};

const BATCHES_PER_SECOND: u64 = 10;
/// A batch ends once this many objects have found no space.
const FAILURE_COUNT_MAX: usize = 8;
/// For a segment whose objects found none.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Rebuilding {
    /// The objects that lack a replica, each under the segment of its first.
    pub(super) wanting: BTreeSet<(SegmentId, ObjectId)>,
    /// When the policy's rate allows another batch.
    next_at: Time,
    last_asked: Option<SegmentId>,
}

/// How far the rebuilding out of one segment has come.
#[derive(Default)]
pub(super) struct Progress {
    next_number: u32,
    next_at: Time,
}

impl State {
    /// Asks one holder, in turn, to start a batch.
    pub(super) fn request_rebuild(&mut self) {
        if self.rebuilding.wanting.is_empty() || !self.may_rebuild() {
            return;
        }
        let is_ready = |&id: &SegmentId| {
            let segment = self.pool.segment(id);
            (segment.progress.next_at <= self.now && segment.drain.is_none())
                && self.wanting_in(id, 0).next().is_some()
        };
        let next = self.pool.present_after(self.rebuilding.last_asked).find(is_ready);
        self.rebuilding.last_asked = next;
        next.into_iter().for_each(|segment| self.record_at_once(segment, &LogRecord::Copy));
    }

    pub(super) fn plan_rebuild(&mut self, copies: &mut Copies) {
        if !self.may_rebuild() {
            return;
        }
        let segment = copies.segment;
        let from = self.pool.segment(segment).progress.next_number;
        let earlier = self.wanting_in(segment, 0).take_while(|id| id.number() < from);
        let batch: Vec<_> =
            self.wanting_in(segment, from).chain(earlier).take(COPY_COUNT_MAX).collect();

        let mut failure_count = 0;
        for id in batch {
            // An earlier one may have evicted it.
            if !self.rebuilding.wanting.contains(&(segment, id)) {
                continue;
            }
            self.pool.segment_mut(segment).progress.next_number = id.number() + 1;
            let source = self.objects.all[id].first_replica;
            failure_count +=
                usize::from(!source.is_some_and(|it| self.plan_copy(copies, it, true)));
            if copies.len >= self.policy.rebuild_rate / BATCHES_PER_SECOND
                || failure_count == FAILURE_COUNT_MAX
            {
                break;
            }
        }
        if copies.sources.is_empty() {
            self.pool.segment_mut(segment).progress.next_at = later(self.now, RETRY_PAUSE);
        } else {
            let seconds = copies.len as f64 / self.policy.rebuild_rate as f64;
            let pause = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            self.rebuilding.next_at = later(self.now, pause);
        }
    }

    /// During a recovery the other replica may yet come.
    fn may_rebuild(&self) -> bool {
        (self.policy.rebuild_rate > 0 && self.rebuilding.next_at <= self.now)
            && (self.pool.present_count() > 1 && !self.is_recovering())
    }

    fn wanting_in(&self, segment: SegmentId, from: u32) -> impl Iterator<Item = ObjectId> {
        let later = self.rebuilding.wanting.range((segment, Id::from_number(from))..);
        later.take_while(move |it| it.0 == segment).map(|it| it.1)
    }
}
