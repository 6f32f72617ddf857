//! Replacing lost replicas. A holder of the object writes the new one, as in a put.

use super::{
    LineId, State, Time, later,
    objects::ObjectId,
    operations::{Draft, Purpose},
    placement::Need,
    pool::{ReplicaId, SegmentId},
    table::Id,
};
use crate::protocol::{Note, Outcome, Refusal, Reply, Stamp};
use hashbrown::HashSet;
use std::{collections::BTreeSet, time::Duration};

const BATCHES_PER_SECOND: u64 = 10;
const BATCH_COUNT_MAX: usize = 1024;
/// A batch ends once this many objects have found no room.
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
    pub(super) fn order_rebuild(&mut self) {
        if self.rebuilding.wanting.is_empty() || !self.may_rebuild() {
            return;
        }
        let is_ready = |&id: &SegmentId| {
            self.pool.segment(id).progress.next_at <= self.now
                && self.wanting_in(id, 0).next().is_some()
        };
        let next = self.pool.present_after(self.rebuilding.last_asked).find(is_ready);
        self.rebuilding.last_asked = next;
        next.into_iter().for_each(|segment| self.note_at_once(segment, &Note::Rebuild));
    }

    pub(super) fn start_rebuild(&mut self, line: LineId, member: Stamp) -> Outcome<Reply> {
        let mut draft = self.start_draft(line)?;
        let source = self.members.segment_of(member).filter(|_| self.may_rebuild());
        let source = source.ok_or(Refusal::Lost)?;
        let from = self.pool.segment(source).progress.next_number;
        let earlier = self.wanting_in(source, 0).take_while(|id| id.number() < from);
        let batch: Vec<_> =
            self.wanting_in(source, from).chain(earlier).take(BATCH_COUNT_MAX).collect();

        let (mut starts, mut len, mut failure_count) = (Vec::new(), 0, 0);
        for id in batch {
            // An earlier one may have evicted it.
            if !self.rebuilding.wanting.contains(&(source, id)) {
                continue;
            }
            self.pool.segment_mut(source).progress.next_number = id.number() + 1;
            len += self.objects.all[id].len;
            match self.plan_copy(&mut draft, id, source) {
                Some(start) => starts.push(start),
                None => failure_count += 1,
            }
            if len >= self.policy.rebuild_rate / BATCHES_PER_SECOND
                || failure_count == FAILURE_COUNT_MAX
            {
                break;
            }
        }
        if starts.is_empty() {
            self.pool.segment_mut(source).progress.next_at = later(self.now, RETRY_PAUSE);
        } else {
            let pause = Duration::try_from_secs_f64(len as f64 / self.policy.rebuild_rate as f64);
            self.rebuilding.next_at = later(self.now, pause.unwrap_or(Duration::MAX));
        }
        draft.operation.purpose = Purpose::Rebuild;
        Ok(Reply::Copies(self.start(line, draft, self.policy.put_timeout), starts))
    }

    /// Has the operation hold the source and then the copy. Gives the address of the source.
    fn plan_copy(&mut self, draft: &mut Draft, id: ObjectId, segment: SegmentId) -> Option<u64> {
        let (object, taken) = (&self.objects.all[id], self.places_of(id));
        let need = Need { len: object.len, preferred: &[], taken: &taken, group: object.group };
        let source = object.first_replica?;
        self.hold(source);
        let copy = self.find_room(need).and_then(|room| self.pool.allocate(room, need.len));
        let Some(copy) = copy else {
            self.let_go(source);
            return None;
        };
        draft.operation.held.extend([source, copy]);
        let placed = self.place_in(draft, need.len, [copy].into_iter());
        draft.placement.objects.push(Ok(placed));
        Some(self.pool.address(segment, source))
    }

    pub(super) fn keep_copies(
        &mut self,
        held: &[ReplicaId],
        failed: &HashSet<SegmentId>,
    ) -> Vec<Outcome<()>> {
        let keep = |&[source, copy]: &[ReplicaId; 2]| {
            // Only then did the source keep its bytes throughout.
            let id = self.pool.replicas[source].object?;
            let segment = self.pool.replicas[copy].segment.filter(|it| !failed.contains(it))?;
            let places = self.places_of(id);
            let is_wanted = places.len() < self.objects.all[id].replica_count.into();
            (is_wanted && !places.contains(&segment)).then(|| {
                self.add_replica(id, copy);
                self.note_stored(copy);
                self.counters.rebuilt_count += 1;
            })
        };
        held.as_chunks().0.iter().map(keep).map(|kept| kept.ok_or(Refusal::Lost)).collect()
    }

    /// During a recovery the other replica may yet come.
    fn may_rebuild(&self) -> bool {
        (self.policy.rebuild_rate > 0 && self.rebuilding.next_at <= self.now)
            && (self.pool.present_count() > 1 && self.recovery.pending_count() == 0)
    }

    fn wanting_in(&self, segment: SegmentId, from: u32) -> impl Iterator<Item = ObjectId> {
        let later = self.rebuilding.wanting.range((segment, Id::from_number(from))..);
        later.take_while(move |it| it.0 == segment).map(|it| it.1)
    }
}
