//! Copying objects from one holder to others, for a rebuild or a drain. The holder that has them
//! writes the new replicas, as in a put.

use super::{
    ConnectionId, State,
    operations::{Draft, Purpose},
    placement::Need,
    pool::{ReplicaId, SegmentId},
    waits::Barrier,
};
use crate::protocol::{Outcome, Place, Refusal, Reply, Scope, Stamp};
use hashbrown::HashSet;

pub(super) const COPY_COUNT_MAX: usize = 1024;

/// One operation's copies out of one segment, as they are put together.
pub(super) struct Copies {
    pub(super) segment: SegmentId,
    /// The segments to try first.
    pub(super) preferred: Vec<SegmentId>,
    /// Those that the holder cannot reach.
    avoided: Vec<SegmentId>,
    draft: Draft,
    pub(super) sources: Vec<Place>,
    /// Of those that found space.
    pub(super) len: u64,
}

impl State {
    pub(super) fn start_copies(
        &mut self,
        connection: ConnectionId,
        member: Stamp,
        drain: Option<Scope>,
        avoided: &[&str],
    ) -> Outcome<(Reply, Barrier)> {
        let draft = self.start_draft(connection)?;
        let segment = self.members.segment_of(member);
        let segment = segment.filter(|&it| self.pool.segment(it).is_present());
        let (segment, avoided) = (segment.ok_or(Refusal::Lost)?, self.served_by(avoided));
        let (preferred, sources) = (Vec::new(), Vec::new());
        let mut copies = Copies { segment, preferred, avoided, draft, sources, len: 0 };

        drain.into_iter().for_each(|scope| self.begin_drain(segment, scope));
        let is_draining = self.pool.segment(segment).drain.is_some();
        if !is_draining {
            self.plan_rebuild(&mut copies);
        } else if let Some(left_count) = self.plan_drain(&mut copies) {
            return Ok((Reply::Drained { left_count }, Barrier::Open));
        }
        let Copies { mut draft, sources, .. } = copies;
        draft.operation.purpose = Purpose::Copy;
        let placement = self.start(connection, draft, self.policy.put_timeout);
        Ok((Reply::Copies { placement, sources, is_draining }, Barrier::Space(Vec::new())))
    }

    /// Has the operation hold `source` and then its copy. Fails if that finds no space.
    pub(super) fn plan_copy(
        &mut self,
        copies: &mut Copies,
        source: ReplicaId,
        may_evict: bool,
    ) -> bool {
        let Some(id) = self.pool.replicas[source].object else { return false };
        let (len, group) = (self.objects.all[id].len, self.objects.all[id].group);
        let mut siblings = self.places_of(id);
        let taken = [&siblings[..], &copies.avoided].concat();
        siblings.retain(|&it| self.pool.segment(it).drain.is_none());
        let (space, preferred) = (self.pool.space_len(copies.segment, source), &copies.preferred);
        self.hold(source);
        let need = Need { len: space, preferred, taken: &taken, group, may_evict };
        let Some(copy) = self.allocate_apart(need, &siblings) else {
            self.let_go(source);
            return false;
        };
        copies.draft.operation.held.extend([source, copy]);
        let placed = self.place_in(&mut copies.draft, len, [copy].into_iter());
        copies.draft.placement.objects.push(Ok(placed));
        copies.sources.push(self.pool.place(copies.segment, source));
        copies.len += len;
        true
    }

    /// The reply waits for the copies' records, since a drain goes on to drop their sources.
    pub(super) fn keep_copies(
        &mut self,
        held: &[ReplicaId],
        failed: &HashSet<SegmentId>,
    ) -> (Vec<Outcome<()>>, Barrier) {
        let mut segments = Vec::new();
        let keep = |&[source, copy]: &[ReplicaId; 2]| {
            // Only then did the source keep its bytes throughout.
            let id = self.pool.replicas[source].object?;
            let segment = self.pool.replicas[copy].segment.filter(|it| !failed.contains(it))?;
            let is_drained = |&it: &SegmentId| self.pool.segment(it).drain.is_some();
            let is_moved = self.pool.replicas[source].segment.as_ref().is_some_and(is_drained);
            let places = self.places_of(id);
            let is_wanted = is_moved || places.len() < self.objects.all[id].replica_count.into();
            (is_wanted && !places.contains(&segment)).then(|| {
                self.add_replica(id, copy);
                self.record_stored(copy);
                self.counters.rebuilt_count += u64::from(!is_moved);
                segments.push(segment);
            })
        };
        let kept = held.as_chunks().0.iter().map(keep).map(|kept| kept.ok_or(Refusal::Lost));
        (kept.collect(), Barrier::Records(segments))
    }
}
