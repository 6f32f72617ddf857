//! Copying objects from one holder to others, for a rebuild or a drain.
//!
//! The holder that has the objects writes the new replicas, as in a put. A drain drops a replica
//! once its object has another, so readers leave before the holder does.

use super::{Answer, Barrier, State};
use crate::{
    master::{
        ConnectionId, invalid,
        loads::Purpose,
        objects::Object,
        operations::{Failed, Kind, PlacementBuilder},
        placement::{Need, Patience},
        pool::{ReplicaId, SegmentId},
    },
    protocol::{
        DrainSummary, LogRecord, Outcome, PREFERENCE_COUNT_MAX, Place, Refusal, Reply, Scope, Stamp,
    },
};

/// The most objects that one operation copies.
const COPY_COUNT_MAX: usize = 1024;
/// A drain that is cut short has moved all but its last operation, so those are kept small.
const DRAIN_LEN_MAX: u64 = 32 << 20;
/// The most replicas that one request of a drain looks at, so that others have their turns.
const DRAIN_STEP_COUNT_MAX: usize = 4 * COPY_COUNT_MAX;
const REBUILDS_PER_SECOND: u64 = 10;
/// An operation of a rebuild takes no more objects once this many have found no space.
const REBUILD_FAILURE_COUNT_MAX: usize = 8;

/// One operation's copies out of one segment, as they are put together.
struct CopyPlan {
    segment: SegmentId,
    preferred: Vec<SegmentId>,
    /// The segments that the copying holder cannot reach.
    avoided: Vec<SegmentId>,
    builder: PlacementBuilder,
    sources: Vec<Place>,
    /// The bytes of the planned copies.
    len: u64,
}

impl State {
    pub(super) fn start_drains(&mut self, names: &[&str], targets: &[&str]) -> Outcome<()> {
        if names.is_empty() || names.len().max(targets.len()) > PREFERENCE_COUNT_MAX {
            return Err(invalid(format!("a drain takes 1 to {PREFERENCE_COUNT_MAX} segments")));
        }
        let is_unknown = |name: &&&str| self.pool.named(name).next().is_none();
        if let Some(name) = names.iter().chain(targets).find(is_unknown) {
            return Err(invalid(format!("no segment is called {name:?}")));
        }
        for id in self.pool.all_named(names) {
            self.drains.start(&mut self.pool, id, (Scope::All, true), targets);
        }
        self.remind_drains();
        Ok(())
    }

    /// Lets the segments take objects again.
    pub(super) fn cancel_drains(&mut self, names: &[&str]) {
        for id in self.pool.all_named(names) {
            self.drains.remove(&mut self.pool, id);
        }
    }

    pub(super) fn remind_drains(&mut self) {
        for id in self.drains.take_reminders(&self.pool, self.now) {
            self.log_now(id, &LogRecord::Copy);
        }
    }

    /// Asks the next holder that has under-replicated objects to copy some.
    pub(super) fn request_rebuild(&mut self) {
        if !self.objects.under_replicated().is_empty()
            && self.may_rebuild()
            && let Some(id) = self.rebuild.next_source(&self.pool, &self.objects, self.now)
        {
            self.log_now(id, &LogRecord::Copy);
        }
    }

    pub(super) fn may_rebuild(&self) -> bool {
        // During a recovery the missing replica may yet come.
        let is_recovered =
            self.recovery.has_all_indexes(&self.members) && self.members.awaited_count() == 0;
        let is_due = self.policy.rebuild_rate > 0 && self.rebuild.is_due(self.now);
        is_recovered && is_due && self.pool.present_count() > 1
    }

    pub(super) fn start_copies(
        &mut self,
        connection: ConnectionId,
        member: Stamp,
        drain: Option<Scope>,
        avoided: &[&str],
    ) -> Outcome<Answer> {
        let builder = self.begin_placement(connection)?;
        let segment = self
            .holders
            .segment_of(member)
            .filter(|&id| self.pool[id].is_present && !self.pool[id].is_disk());
        let (segment, avoided) = (segment.ok_or(Refusal::Lost)?, self.served_by(avoided));
        let (preferred, sources) = (Vec::new(), Vec::new());
        let mut plan = CopyPlan { segment, preferred, avoided, builder, sources, len: 0 };

        // What an earlier drain left behind may have space by now.
        if let Some(scope) = drain
            && self.drains.summary(segment).is_none_or(|it| it.is_over)
        {
            self.drains.start(&mut self.pool, segment, (scope, false), &[]);
            self.queue_all_writes(segment);
        }
        let is_draining = self.pool[segment].is_draining;
        if is_draining {
            self.plan_drain(&mut plan);
        } else if self.may_rebuild() {
            self.plan_rebuild(&mut plan);
        }
        if let Some(DrainSummary { is_over: true, moved_objects, left_objects, .. }) =
            self.drains.summary(segment)
        {
            let name = &self.pool[segment].mount.name;
            log::info!("drained {name:?}: moved {moved_objects} objects, and left {left_objects}");
            return Ok((Reply::Drained { left_count: left_objects }, Barrier::None));
        }
        let placement = self.start_operation(connection, plan.builder, Kind::Copy);
        let reply = Reply::Copies { placement, sources: plan.sources, is_draining };
        Ok((reply, Barrier::Write(Vec::new())))
    }

    /// Plans the next copies of a drain. Returns `None` if the segment has no drain.
    fn plan_drain(&mut self, plan: &mut CopyPlan) -> Option<()> {
        let (id, evicts) = (plan.segment, self.policy.evicts);
        // What is only in memory goes to the holder's own disk first.
        if self.is_writing_out(id) {
            return Some(());
        }
        // The holders that have space may be about to come.
        if !self.expects_arrivals() {
            self.drains.get_mut(id)?.refill(&self.pool, &self.objects, id, evicts);
        }
        plan.preferred = self.drains.get_mut(id)?.targets(&self.pool);
        let mut copied = Vec::new();
        for _ in 0..DRAIN_STEP_COUNT_MAX {
            if plan.len >= DRAIN_LEN_MAX || copied.len() >= COPY_COUNT_MAX {
                break;
            }
            let Some(replica) = self.drains.get_mut(id)?.pop() else { break };
            if self.plan_move(plan, replica) == Some(true) {
                copied.push(replica);
            }
        }
        self.drains.get_mut(id)?.revisit(copied);
        Some(())
    }

    /// Takes a drain's next step with a replica. Returns whether it is being copied.
    fn plan_move(&mut self, plan: &mut CopyPlan, replica: ReplicaId) -> Option<bool> {
        let (id, includes_disk) =
            (plan.segment, self.drains.get_mut(plan.segment)?.includes_disk());
        // The replica may be gone since it was queued, and its id another's.
        let source = self.pool.replicas().get(replica)?;
        let is_ours =
            |&it: &SegmentId| it == id || includes_disk && self.pool[id].sibling == Some(it);
        let segment = source.segment.filter(is_ours)?;
        let object = source.object.filter(|&it| self.objects[it].is_stored)?;
        let is_draining = |it| self.pool.memory_of(it).is_some_and(|it| self.pool[it].is_draining);
        let stays = |&other: &SegmentId| self.pool[other].is_present && !is_draining(other);
        let has_twin = self.objects.twins(&self.pool, replica).any(|it| self.pool.is_reliable(it));
        let Object { len, .. } = self.objects[object];
        if !self.objects.segments_of(&self.pool, object).iter().any(stays) {
            // An object that could be evicted is not worth the eviction of another.
            let may_evict = self.objects[object].is_durable(self.policy.evicts);
            if segment != id {
                // A replica in memory is moved in its place, if need be after the next refill.
                if !has_twin {
                    self.start_load(segment, replica, Purpose::Drain);
                    plan.len += len;
                }
                return Some(!has_twin);
            } else if self.plan_copy(plan, replica, may_evict) {
                return Some(true);
            } else if !has_twin {
                self.drains.get_mut(id)?.leave_behind(replica);
                return Some(false);
            }
        }
        // As after a copy from memory, the source stays until a later master would find the copy.
        if let Some((target, batch)) = self.drains.get_mut(id)?.take_awaited(replica)
            && self.objects.segments_of(&self.pool, object).contains(&target)
            && (self.logs[target].applied_count() < batch
                || !self.persistence.has_saved(self.revision_listing(&[target])))
        {
            self.drains.get_mut(id)?.await_copy(replica, target, batch);
            return Some(true);
        }
        if !(has_twin && includes_disk) {
            self.drains.get_mut(id)?.count_moved(len);
        }
        self.end_load_if_done(replica);
        self.drop_replica(replica);
        Some(false)
    }

    fn plan_rebuild(&mut self, plan: &mut CopyPlan) {
        let (segment, rate) = (plan.segment, self.policy.rebuild_rate);
        let pending = self.rebuild.pending(&self.objects, segment).take(COPY_COUNT_MAX);
        let mut failure_count = 0;
        for id in pending.collect::<Vec<_>>() {
            // The copy of an earlier object may have evicted this one.
            if !self.objects.under_replicated().contains(&(segment, id)) {
                continue;
            }
            self.rebuild.mark_tried(segment, id);
            if !self.objects.source(&self.pool, id).is_some_and(|it| self.plan_copy(plan, it, true))
            {
                failure_count += 1;
            }
            if plan.len >= rate / REBUILDS_PER_SECOND || failure_count == REBUILD_FAILURE_COUNT_MAX
            {
                break;
            }
        }
        self.rebuild.pause_after(segment, plan.len, rate, self.now);
    }

    /// Adds `source` and a copy of it to the operation. Fails if the copy finds no space.
    fn plan_copy(&mut self, plan: &mut CopyPlan, source: ReplicaId, may_evict: bool) -> bool {
        let Some(id) = self.pool[source].object else { return false };
        let (len, group) = (self.objects[id].len, self.objects[id].group);
        let segments = self.objects.segments_of(&self.pool, id).into_iter();
        let mut others: Vec<_> = segments.filter_map(|it| self.pool.memory_of(it)).collect();
        let of_holders = others.iter().flat_map(|&it| self.pool.of_holder(it));
        let excluded = &of_holders.chain(plan.avoided.iter().copied()).collect::<Vec<_>>();
        others.retain(|&other| !self.pool[other].is_draining);
        let space = self.pool.len_of(source);
        let is_durable = self.objects[id].is_durable(self.policy.evicts);
        let (preferred, patience) = (&plan.preferred, Patience::None);
        let need = Need { len: space, preferred, excluded, group, may_evict, patience, is_durable };
        self.pool.acquire(source);
        let Some(copy) = self.allocate_apart(need, &others) else {
            self.objects.release(&mut self.pool, source);
            return false;
        };
        plan.builder.keep([source, copy]);
        let placed = plan.builder.place(&self.pool, len, [copy].into_iter());
        plan.builder.push(Ok(placed));
        plan.sources.push(self.pool.place(plan.segment, source));
        plan.len += len;
        true
    }

    /// The reply waits until the copies are applied, since a drain goes on to drop their sources.
    pub(super) fn commit_copies(&mut self, replicas: &[ReplicaId], failed: &Failed) -> Answer {
        let (mut outcomes, mut segments) = (Vec::new(), Vec::new());
        for &[source, copy] in replicas.as_chunks().0 {
            let segment = self.commit_copy(source, copy, failed);
            outcomes.push(if segment.is_some() { Ok(()) } else { Err(Refusal::Lost) });
            segments.extend(segment);
        }
        (Reply::Outcomes(outcomes), Barrier::Applied(segments))
    }

    /// Returns the segment of the copy, if it is whole and still needed.
    fn commit_copy(
        &mut self,
        source: ReplicaId,
        copy: ReplicaId,
        failed: &Failed,
    ) -> Option<SegmentId> {
        // Only a source that still has its object has kept its bytes throughout.
        let id = self.pool[source].object?;
        let segment = self.pool[copy].segment.filter(|it| !failed.contains(it))?;
        let is_moved = self.pool[source].segment.is_some_and(|it| self.pool[it].is_draining);
        let segments = self.objects.segments_of(&self.pool, id);
        let is_needed = is_moved
            || self.objects.holder_count(&self.pool, id) < self.objects[id].replica_count.into();
        if !is_needed || segments.contains(&segment) {
            return None;
        }
        self.objects.add_replica(&mut self.pool, id, copy);
        self.log_stored(copy);
        self.queue_write(copy);
        self.counters.rebuilt_count += u64::from(!is_moved);
        Some(segment)
    }
}
