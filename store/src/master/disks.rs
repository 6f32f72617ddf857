//! For each disk: the workers that wait for a job, and the writes that wait for a worker.

use super::{
    ConnectionId, Time, later,
    pool::{ReplicaId, SegmentId},
    zones::ZoneId,
};
use crate::protocol::Role;
use hashbrown::HashMap;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::{Index, IndexMut},
    time::Duration,
};

/// A worker that gets no job hears so after this long, which is before it would doubt its master.
const POLL_TIME: Duration = Duration::from_millis(400);
/// A disk none of whose writers has asked for a job for this long takes no writes.
const STALL_TIME: Duration = Duration::from_secs(3);
/// Puts wait for a disk that has been mounted and is not yet present, for this long at most.
const JOIN_TIME: Duration = Duration::from_secs(3);
/// Writes gather until they have this many bytes, or are this old, since each job costs two syncs.
const GATHER_LEN: u64 = 1 << 20;
const GATHER_TIME: Duration = Duration::from_millis(10);
/// A zone that is being reclaimed counts as about to be free for this long. If a reader keeps it
/// for longer, another is reclaimed.
const RECLAIM_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Disks {
    all: BTreeMap<SegmentId, Disk>,
    /// The disks for which something has changed since they were last reviewed.
    due: BTreeSet<SegmentId>,
    /// The sources of the writes under way, each with whether its copy is whole and only waits to
    /// be in the holder's replica index.
    writing: HashMap<ReplicaId, bool>,
}

#[derive(Default)]
pub(super) struct Disk {
    /// By role: the connections of the waiting workers, each with when its wait ends.
    workers: [VecDeque<(ConnectionId, Time)>; 2],
    /// When a writer last asked for a job.
    polled_at: Time,
    /// Until this time, the disk is expected to become present at any moment.
    joins_by: Time,
    /// The replicas in memory to write, each with its length. Some may be gone.
    writes: VecDeque<(ReplicaId, u64)>,
    writes_len: u64,
    /// When `writes` was last empty.
    gathering_since: Time,
    /// The replicas to copy out of zones that are being reclaimed. Some may be gone.
    relocations: VecDeque<ReplicaId>,
    /// Pairs of a source and its whole copy, each with the log batch that tells the holder of that
    /// copy. The disk has a reference to each replica.
    unconfirmed: VecDeque<(u64, [ReplicaId; 2])>,
    reclaiming: Vec<(Time, ZoneId)>,
    /// After a search for a zone to reclaim has failed, there is none until this time.
    pub(super) search_at: Time,
    /// When to look again at the replicas that found no room.
    pub(super) retry_at: Option<Time>,
}

impl Index<SegmentId> for Disks {
    type Output = Disk;

    fn index(&self, id: SegmentId) -> &Disk {
        &self.all[&id]
    }
}

impl IndexMut<SegmentId> for Disks {
    fn index_mut(&mut self, id: SegmentId) -> &mut Disk {
        self.all.get_mut(&id).expect("the segment is a mounted disk")
    }
}

impl Disks {
    pub(super) fn ids(&self) -> Vec<SegmentId> {
        self.all.keys().copied().collect()
    }

    pub(super) fn add(&mut self, id: SegmentId, now: Time) {
        self.all.insert(
            id,
            Disk { polled_at: now, joins_by: later(now, JOIN_TIME), ..Disk::default() },
        );
    }

    pub(super) fn remove(&mut self, id: SegmentId) {
        self.all.remove(&id);
        self.due.remove(&id);
    }

    /// Does nothing for a segment that is no disk.
    pub(super) fn mark_due(&mut self, id: SegmentId) {
        if self.all.contains_key(&id) {
            self.due.insert(id);
        }
    }

    pub(super) fn next_due(&mut self) -> Option<SegmentId> {
        self.due.pop_first()
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.all.values().flat_map(|disk| &disk.workers).flatten().map(|worker| worker.0)
    }

    pub(super) fn remove_connection(&mut self, connection: ConnectionId) {
        for workers in self.all.values_mut().flat_map(|disk| &mut disk.workers) {
            workers.retain(|worker| worker.0 != connection);
        }
    }

    pub(super) fn is_writing(&self, source: ReplicaId) -> bool {
        self.writing.contains_key(&source)
    }

    pub(super) fn writing(&self) -> impl Iterator<Item = ReplicaId> {
        self.writing.keys().copied()
    }

    pub(super) fn begin_write(&mut self, source: ReplicaId) {
        self.writing.insert(source, false);
    }

    /// The copy of a pair is whole, and `batch` tells its holder so. Takes a reference to both.
    pub(super) fn await_confirmation(&mut self, id: SegmentId, pair: [ReplicaId; 2], batch: u64) {
        self.writing.insert(pair[0], true);
        self[id].unconfirmed.push_back((batch, pair));
    }

    /// The job of `source` is over. Returns whether it has left no copy.
    pub(super) fn end_job(&mut self, source: ReplicaId) -> bool {
        let has_failed = self.writing.get(&source) == Some(&false);
        if has_failed {
            self.writing.remove(&source);
        }
        has_failed
    }

    /// The pairs whose copies the holder has in its index after `count` log batches. The caller
    /// takes over the references.
    pub(super) fn confirm(&mut self, id: SegmentId, count: u64) -> Vec<[ReplicaId; 2]> {
        let unconfirmed = &mut self[id].unconfirmed;
        let end = unconfirmed.partition_point(|&(batch, _)| batch <= count);
        let pairs: Vec<_> = unconfirmed.drain(..end).map(|(_, pair)| pair).collect();
        pairs.iter().for_each(|[source, _]| _ = self.writing.remove(source));
        pairs
    }
}

impl Disk {
    pub(super) fn add_worker(&mut self, role: Role, connection: ConnectionId, now: Time) {
        self.workers[role as usize].push_back((connection, later(now, POLL_TIME)));
        if role == Role::Write {
            self.polled_at = now;
        }
    }

    /// The worker that came last, which is the likeliest to have allocated its buffers already.
    pub(super) fn next_worker(&self, role: Role) -> Option<ConnectionId> {
        self.workers[role as usize].back().map(|worker| worker.0)
    }

    pub(super) fn take_next_worker(&mut self, role: Role) {
        self.workers[role as usize].pop_back();
    }

    /// The workers whose waits have ended by `now`.
    pub(super) fn take_idle_workers(&mut self, now: Time) -> Vec<ConnectionId> {
        let mut idle = Vec::new();
        for workers in &mut self.workers {
            let end = workers.partition_point(|&(_, end)| end <= now);
            idle.extend(workers.drain(..end).map(|worker| worker.0));
        }
        idle
    }

    pub(super) fn is_joining(&self, now: Time) -> bool {
        now < self.joins_by
    }

    pub(super) fn end_joining(&mut self) {
        self.joins_by = 0;
    }

    pub(super) fn has_stalled(&self, now: Time) -> bool {
        later(self.polled_at, STALL_TIME) < now
    }

    pub(super) fn push_write(&mut self, source: ReplicaId, len: u64, now: Time) {
        if self.writes.is_empty() {
            self.gathering_since = now;
        }
        self.writes.push_back((source, len));
        self.writes_len = self.writes_len.saturating_add(len);
    }

    pub(super) fn push_relocation(&mut self, source: ReplicaId) {
        self.relocations.push_back(source);
    }

    pub(super) fn has_relocations(&self) -> bool {
        !self.relocations.is_empty()
    }

    /// `memory_len` is that of the disk's sibling, which must not fill up while writes gather.
    pub(super) fn is_write_due(&self, now: Time, memory_len: u64) -> bool {
        self.has_relocations()
            || self.writes_len >= GATHER_LEN.min(memory_len / 16)
            || later(self.gathering_since, GATHER_TIME) <= now
    }

    /// Relocations go first, since they make room for the rest.
    pub(super) fn next_write(&self) -> Option<ReplicaId> {
        self.relocations.front().or(self.writes.front().map(|write| &write.0)).copied()
    }

    pub(super) fn take_next_write(&mut self) {
        if self.relocations.pop_front().is_none()
            && let Some((_, len)) = self.writes.pop_front()
        {
            self.writes_len = self.writes_len.saturating_sub(len);
        }
    }

    pub(super) fn clear_writes(&mut self) {
        (self.writes, self.writes_len, self.relocations) = Default::default();
    }

    pub(super) fn begin_reclaim(&mut self, zone: ZoneId, now: Time) {
        self.reclaiming.push((later(now, RECLAIM_TIME), zone));
    }

    pub(super) fn is_reclaiming(&self, zone: ZoneId) -> bool {
        self.reclaiming.iter().any(|it| it.1 == zone)
    }

    /// How many zones are expected to be empty soon, and are not yet.
    pub(super) fn count_reclaiming(
        &mut self,
        now: Time,
        is_empty: impl Fn(ZoneId) -> bool,
    ) -> usize {
        self.reclaiming.retain(|&(end, zone)| now < end && !is_empty(zone));
        self.reclaiming.len()
    }
}
