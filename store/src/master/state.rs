//! The master's parts for one term, and the requests that span them.
//!
//! The modules below this one are the only code that sees more than one part's state at a time, and
//! they use only the parts' methods.

mod copy;
mod disk_jobs;
mod load;
mod membership;
mod offload;
mod put;
mod read;
mod reclaim;
mod remove;
mod replication;
mod session;
mod space;
#[cfg(test)]
mod tests;

use super::{
    Action, ConnectionId, InitialState, Policy, Probe, Save, Time,
    copies::{Drains, Rebuild},
    disks::Disks,
    events::Events,
    eviction::Eviction,
    holders::Holders,
    loads::Loads,
    member_list::MemberList,
    objects::Objects,
    operations::Operations,
    pattern::Pattern,
    persistence::Persistence,
    placement::RoundRobin,
    pool::{Pool, Segment},
    recovery::Recovery,
    removals::RemovalLog,
    replica_log::ReplicaLog,
    status::{Call, Counters, SegmentStatus, Status},
    table::SideTable,
    waits::Waits,
};
use crate::protocol::{Outcome, Refusal, Reply, Request, SegmentSummary, Stamp, Summary};
use replication::Barrier;

/// A reply, and what must happen before it is sent.
type Answer = (Reply, Barrier);

#[derive(Default)]
pub(crate) struct State {
    policy: Policy,
    now: Time,
    /// The latest stamp that was given out.
    stamp: Stamp,
    objects: Objects,
    pool: Pool,
    round_robin: RoundRobin,
    eviction: Eviction,
    operations: Operations,
    holders: Holders,
    logs: SideTable<Segment, ReplicaLog>,
    members: MemberList,
    removals: RemovalLog,
    /// The pattern of the latest removal that has more steps to take.
    pattern: Option<Pattern>,
    persistence: Persistence,
    recovery: Recovery,
    disks: Disks,
    loads: Loads,
    drains: Drains,
    rebuild: Rebuild,
    waits: Waits,
    counters: Counters,
    actions: Vec<(ConnectionId, Action)>,
}

impl State {
    pub(super) fn new(policy: Policy, initial: InitialState) -> Self {
        let persistence = Persistence::new(&initial);
        let members = MemberList::restore(initial.members, initial.removals.numbers().end);
        Self {
            stamp: Stamp { epoch: initial.epoch, sequence: 0 },
            objects: Objects::new(policy.clone(), initial.epoch),
            eviction: Eviction::new(policy.watermark),
            recovery: Recovery::new(initial.earlier_epoch, &members),
            removals: initial.removals,
            policy,
            members,
            persistence,
            ..Self::default()
        }
    }

    /// A reply that has to wait for holders, or for the storage, follows as an action.
    pub(super) fn handle(
        &mut self,
        now: Time,
        connection: ConnectionId,
        request: Request<'_>,
    ) -> Option<Reply> {
        self.advance(now);
        if let Err(refusal) = request.check_size().and_then(|()| self.check_recovered(&request)) {
            return Some(refusal.into());
        }
        let call = Call::of(&request);
        let answer = self.perform(connection, request).transpose();
        let reply = answer.and_then(|answer| self.answer(connection, call, answer));
        self.review_due_disks();
        reply
    }

    fn perform(
        &mut self,
        connection: ConnectionId,
        request: Request<'_>,
    ) -> Outcome<Option<Answer>> {
        let at_once = |reply| Ok(Some((reply, Barrier::None)));
        match request {
            Request::Ping => {
                self.ping(connection);
                return at_once(Reply::Done);
            }
            Request::Summarize => return at_once(Reply::Summary(self.summarize())),
            Request::Exists(keys) => return at_once(Reply::Found(self.exists(&keys))),
            Request::Probe(keys) => return at_once(Reply::Found(self.probe(&keys))),
            Request::Describe(keys) => return at_once(Reply::Placed(self.describe(&keys))),
            Request::Open(keys) => return at_once(Reply::Placed(self.open(connection, &keys)?)),
            Request::Reserve { items, options, writer, avoided, waits_for_disks, is_session } => {
                let preferences = self.preferences(&options, writer, &avoided, waits_for_disks)?;
                return self
                    .reserve(connection, &items, &options, preferences, is_session)
                    .map(Some);
            }
            Request::Split { session, positions } => {
                self.split(connection, session, &positions)?;
                return at_once(Reply::Done);
            }
            Request::RemoveReplicas { keys, segment } => {
                return Ok(Some(self.remove_replicas(&keys, segment)));
            }
            Request::Commit { failed } => return self.commit(connection, &failed),
            Request::Remove { keys, force } => return Ok(Some(self.remove_keys(&keys, force))),
            Request::RemoveMatching { pattern, force, from, tenant } => {
                return self.remove_matching((tenant, pattern), force, from).map(Some);
            }
            Request::Mount(mount) => {
                return at_once(Reply::Mounted(self.mount(connection, mount)?));
            }
            Request::Copy { member, drain, avoided } => {
                return self.start_copies(connection, member, drain, &avoided).map(Some);
            }
            Request::Drain { segments, is_cancelled: true, .. } => {
                self.cancel_drains(&segments);
                return at_once(Reply::Done);
            }
            Request::Drain { segments, targets, .. } => {
                self.start_drains(&segments, &targets)?;
                return at_once(Reply::Done);
            }
            Request::AreMembers(ids) => {
                let check =
                    |id| if self.members.contains(id) { Ok(()) } else { Err(Refusal::Missing) };
                return at_once(Reply::Outcomes(ids.into_iter().map(check).collect()));
            }
            Request::Load { read, positions } => self.read_indirect(connection, read, positions)?,
            Request::DiskPoll(poll) => self.poll_disk(connection, &poll)?,
            Request::Release { failed } => self.release(connection, &failed),
            Request::Renew => self.operations.renew(connection, self.now),
            Request::Inventory { entries, is_last } => {
                self.load_inventory(connection, &entries, is_last)
            }
            Request::Heartbeat(heartbeat) => self.heartbeat(connection, &heartbeat),
            Request::Leave => self.leave(connection),
        }
        Ok(None)
    }

    /// Counts the call, and returns its reply unless that has to wait.
    fn answer(
        &mut self,
        connection: ConnectionId,
        call: Option<Call>,
        answer: Outcome<Answer>,
    ) -> Option<Reply> {
        let (reply, barrier) = answer.unwrap_or_else(|refusal| (refusal.into(), Barrier::None));
        if let Some(call) = call {
            self.counters.count_reply(call, &reply);
        }
        self.reply_after(barrier, connection, reply)
    }

    pub(super) fn handle_close(&mut self, now: Time, connection: ConnectionId) {
        self.advance(now);
        self.waits.remove_connection(connection);
        self.disks.remove_connection(connection);
        self.loads.remove_connection(connection);
        self.abandon(connection);
        self.disconnect(connection);
    }

    /// Does the periodic work. Returns whether there is more to do at once.
    pub(super) fn handle_time(&mut self, now: Time) -> bool {
        self.advance(now);
        for connection in self.operations.overdue(now) {
            self.abandon(connection);
        }
        self.review_holders();
        self.review_members();
        self.trim_removals();
        self.review_waits();
        self.request_rebuild();
        self.remind_drains();
        self.review_all_disks();
        self.send_due_batches();
        for connection in self.waits.take_keepalives(now) {
            self.send(connection, Reply::Waiting);
        }
        self.evict_to_watermark()
    }

    pub(super) fn take_events(&mut self) -> Events {
        self.objects.take_events()
    }

    pub(super) fn take_actions(&mut self) -> Vec<(ConnectionId, Action)> {
        std::mem::take(&mut self.actions)
    }

    /// The connections that expect more from this term.
    pub(super) fn open_connections(&self) -> impl Iterator<Item = ConnectionId> {
        let queued = self.actions.iter().map(|&(connection, _)| connection);
        let waiting = self.waits.connections().chain(self.loads.connections());
        self.holders.connections().chain(self.disks.connections()).chain(waiting).chain(queued)
    }

    pub(super) fn wants_save(&self) -> bool {
        self.persistence.wants_save(self.now)
    }

    pub(super) fn take_save(&mut self) -> Option<Save> {
        let members = || self.members.to_saved();
        self.persistence.take_save(self.now, self.stamp.epoch, &self.removals, members)
    }

    pub(super) fn handle_save(&mut self, result: crate::Result<()>) {
        if self.persistence.finish_save(self.now, result) {
            self.review_waits();
        }
    }

    pub(super) fn take_probes(&mut self) -> Vec<Probe> {
        let mut probes = self.members.take_due_probes(self.now);
        let (pool, holders) = (&self.pool, &self.holders);
        let is_mounted = |member| holders.segment_of(member).is_some();
        let has_mounted_since = |name: &str, time| {
            let mut of_host = pool.on_host_of(name).iter();
            of_host.any(|&id| pool[id].is_present && time <= holders[id].mounted_at)
        };
        let persistence = &mut self.persistence;
        probes.extend(self.members.sweep(self.now, is_mounted, has_mounted_since, persistence));
        probes
    }

    pub(super) fn handle_refusal(&mut self, probe: &Probe) {
        if let Some(member) = self.members.probed_by(probe) {
            self.give_up_dead(member);
        }
        self.members.expel_if_replaced(probe, &mut self.persistence);
    }

    /// Sends every log record now. Returns whether all the present holders have applied theirs,
    /// their disks have nothing to write, and the state is saved.
    pub(super) fn flush(&mut self) -> bool {
        let present: Vec<_> = self.pool.segments().filter(|&id| self.pool[id].is_present).collect();
        present.iter().for_each(|&id| self.send_batch(id));
        present.iter().all(|&id| self.logs[id].is_applied() && !self.is_writing_out(id))
            && self.persistence.has_saved_all()
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.stamp.epoch
    }

    pub(crate) fn summarize(&self) -> Summary {
        let segments = self.pool.present_after(None).map(|id| SegmentSummary {
            name: self.pool[id].mount.name.clone(),
            engine: self.pool[id].mount.engine.clone(),
            capacity_bytes: self.pool[id].mount.len,
            used_bytes: self.pool[id].used,
            drain: self.drains.summary(id),
            disk: self.disk_status(id),
        });
        let (lookups, lookup_hits) = self.counters.items_and_hits(Call::Exists);
        let (reads, read_hits) = self.counters.items_and_hits(Call::Locate);
        Summary {
            segments: segments.collect(),
            absent_holders: self.absent_count() as u64,
            objects: self.objects.totals().count,
            under_replicated_objects: self.objects.under_replicated().len() as u64,
            lookups,
            lookup_hits,
            reads,
            read_hits,
            evicted_objects: self.counters.evicted_count,
            evicted_bytes: self.counters.evicted_len,
            lost_objects: self.counters.losses,
            recovered_replicas: self.counters.recovered_count,
            disks: self.counters.disks,
            tenants: self.objects.tenants(),
            epoch: self.stamp.epoch,
            absent_names: self.absent_names(),
            put_bytes: self.counters.stored_len,
            read_bytes: self.counters.memory_hits.1.wrapping_add(self.counters.disk_hits.1),
            misses: self.eviction.misses(),
        }
    }

    pub(super) fn status(&self) -> Status {
        let segments = self.pool.present_after(None).map(|id| {
            let Segment { mount, used, .. } = &self.pool[id];
            let disk = self.disk_status(id);
            SegmentStatus { name: mount.name.clone(), len: mount.len, used: *used, disk }
        });
        Status {
            epoch: Some(self.stamp.epoch),
            segments: segments.collect(),
            absent_count: self.absent_count(),
            wanting_count: self.objects.under_replicated().len() as u64,
            object_count: self.objects.totals().count,
            soft_pinned_count: self.objects.totals().soft_pinned_count,
            tenants: self.objects.tenants(),
            replica_counts: self.pool.replica_counts(),
            operation_count: self.operations.len(),
            misses: self.eviction.misses(),
            counters: self.counters.clone(),
        }
    }

    fn advance(&mut self, now: Time) {
        self.now = now;
        self.objects.expire_leases_and_pins(&mut self.pool, now);
    }

    fn next_stamp(&mut self) -> Stamp {
        self.stamp.sequence += 1;
        self.stamp
    }

    fn send(&mut self, connection: ConnectionId, reply: Reply) {
        self.actions.push((connection, Action::Send(reply)));
    }
}
