//! Telling each holder what its segment holds.
//!
//! Notes gather for a moment, unless something waits for the holder to record them.

use super::{
    Action, State, Time, later,
    pool::{ReplicaId, SegmentId},
    waits::WaitId,
};
use crate::protocol::{IndexEntry, LogBatch, LogRecord, Reply, encoder};
use hashbrown::{HashMap, HashSet};
use std::{collections::VecDeque, mem, time::Duration};

const BATCH_LEN: usize = 256 << 10;
const BATCH_PERIOD_MAX: Duration = Duration::from_millis(250);

/// Pages that have log records are numbered from one.
#[derive(Default)]
pub(super) struct ReplicaLog {
    unsent: Vec<u8>,
    sent_at: Time,
    /// The pages that are sent and not yet recorded, each with where the log of removals then ended.
    unconfirmed: VecDeque<(Vec<u8>, u64)>,
    pub(super) applied_count: u64,
    /// The holder's time in its latest heartbeat.
    pub(super) echo: Duration,
    /// Whether a page is due even if it has no log records.
    pub(super) owes_echo: bool,
    /// The hashes of the keys whose drops are not yet recorded, each with the page of its last.
    drops: HashMap<u64, u64>,
    /// Each with the page that it needs recorded.
    pub(super) waiters: VecDeque<(u64, WaitId)>,
}

impl ReplicaLog {
    /// The page of the latest note.
    pub(super) fn last_batch(&self) -> u64 {
        self.sent_count() + u64::from(!self.unsent.is_empty())
    }

    fn sent_count(&self) -> u64 {
        self.applied_count + self.unconfirmed.len() as u64
    }

    pub(super) fn is_applied(&self) -> bool {
        self.applied_count == self.last_batch()
    }

    /// The log records that the holder has not confirmed.
    pub(super) fn backlog(&self) -> Vec<u8> {
        self.unconfirmed.iter().flat_map(|batch| &batch.0).chain(&self.unsent).copied().collect()
    }

    pub(super) fn dropped_hashes(&self) -> impl Iterator<Item = u64> {
        self.drops.keys().copied()
    }

    /// Whether the replica index may still list a replica that is gone.
    pub(super) fn lags(&self) -> bool {
        !self.drops.is_empty()
    }

    pub(super) fn lags_on(&self, key_hashes: &HashSet<u64>) -> bool {
        if self.drops.len() < key_hashes.len() {
            self.drops.keys().any(|hash| key_hashes.contains(hash))
        } else {
            key_hashes.iter().any(|hash| self.drops.contains_key(hash))
        }
    }

    fn write(&mut self, record: &LogRecord<'_>) {
        self.unsent = encoder(record)(mem::take(&mut self.unsent));
    }
}

impl State {
    pub(super) fn record(&mut self, segment: SegmentId, record: &LogRecord<'_>) {
        self.pool.segment_mut(segment).replica_log.write(record);
        self.send_batch_if_full(segment);
    }

    pub(super) fn record_at_once(&mut self, segment: SegmentId, record: &LogRecord<'_>) {
        self.record(segment, record);
        self.send_batch(segment);
    }

    /// The replica is whole. It is noted once, and only if its object is sealed.
    pub(super) fn record_stored(&mut self, id: ReplicaId) {
        let replica = &mut self.pool.replicas[id];
        let (Some(segment), Some(object)) = (replica.segment, replica.object) else { return };
        let object = &self.objects.all[object];
        if !object.is_sealed || mem::replace(&mut replica.is_logged, true) {
            return;
        }
        let mut space = self.pool.space(segment, id);
        let entry = IndexEntry {
            extent: space.next().unwrap_or_default(),
            more_extents: space.collect(),
            len: object.len,
            key: object.key[..].into(),
            group: object.group.map_or(&[][..], |group| self.objects.group_name(group)).into(),
            version: object.version,
            replica_count: object.replica_count,
            is_hard_pinned: object.is_hard_pinned,
            soft_pin: Duration::from_nanos(object.soft_pin_end.saturating_sub(self.now)),
        };
        self.pool.segment_mut(segment).replica_log.write(&LogRecord::Stored(entry));
        self.send_batch_if_full(segment);
    }

    /// The replica is about to leave its object.
    pub(super) fn record_dropped(&mut self, id: ReplicaId, key_hash: u64) {
        let replica = &mut self.pool.replicas[id];
        if let Some(segment) = replica.segment.filter(|_| mem::take(&mut replica.is_logged)) {
            self.log_drop(segment, self.pool.offset(segment, id), key_hash);
        }
    }

    /// Has the holder forget its record at `offset`.
    pub(super) fn log_drop(&mut self, segment: SegmentId, offset: u64, key_hash: u64) {
        let replica_log = &mut self.pool.segment_mut(segment).replica_log;
        replica_log.write(&LogRecord::Dropped(offset));
        replica_log.drops.insert(key_hash, replica_log.last_batch());
        self.send_batch_if_full(segment);
    }

    pub(super) fn confirm_batches(&mut self, segment: SegmentId, count: u64) {
        let replica_log = &mut self.pool.segment_mut(segment).replica_log;
        let mut log_end = None;
        while replica_log.applied_count < count
            && let Some(batch) = replica_log.unconfirmed.pop_front()
        {
            (replica_log.applied_count, log_end) = (replica_log.applied_count + 1, Some(batch.1));
        }
        let count = replica_log.applied_count;
        let log_end = if replica_log.lags() { log_end } else { Some(self.log.numbers.end) };
        replica_log.drops.retain(|_, &mut batch| count < batch);
        replica_log.drops.shrink_to(2 * replica_log.drops.len());
        let end = replica_log.waiters.partition_point(|it| it.0 <= count);
        let waiters: Vec<_> = replica_log.waiters.drain(..end).collect();
        let holder = self.pool.segment(segment);
        if let Some(log_end) = log_end.filter(|_| holder.loading.is_none()) {
            self.member_list.record_caught_up(holder.member, log_end);
        }
        waiters.into_iter().for_each(|(_, wait)| self.count_down(wait));
    }

    pub(super) fn send_due_batches(&mut self) {
        let period = BATCH_PERIOD_MAX.min(self.policy.holder_timeout / 4);
        let due =
            self.pool.segments().filter(|it| later(it.1.replica_log.sent_at, period) <= self.now);
        due.map(|it| it.0).collect::<Vec<_>>().into_iter().for_each(|id| self.send_batch(id));
    }

    pub(super) fn send_batch(&mut self, id: SegmentId) {
        let is_enrolled =
            self.saving.has_saved(self.member_list.revision_of(self.pool.segment(id).member));
        let segment = self.pool.segment_mut(id);
        let replica_log = &mut segment.replica_log;
        // A holder reads nothing while it sends its inventory.
        let Some(connection) = segment.connection.filter(|_| segment.loading.is_none()) else {
            return;
        };
        if !mem::take(&mut replica_log.owes_echo) && replica_log.unsent.is_empty() {
            return;
        }
        replica_log.sent_at = self.now;
        let records = mem::take(&mut replica_log.unsent);
        if !records.is_empty() {
            replica_log.unconfirmed.push_back((records.clone(), self.log.numbers.end));
        }
        let echo = is_enrolled.then_some(replica_log.echo);
        let batch = LogBatch { stamp: self.stamp, echo, records: records.into() };
        self.actions.push((connection, Action::Send(Reply::LogBatch(batch))));
    }

    /// Sends every note now. Gives whether all the holders that answer have recorded theirs.
    pub(crate) fn flush(&mut self) -> bool {
        let present: Vec<_> = self.pool.present_after(None).collect();
        present.iter().for_each(|&id| self.send_batch(id));
        present.iter().all(|&id| self.pool.segment(id).replica_log.is_applied())
            && self.saving.has_saved_all()
    }

    fn send_batch_if_full(&mut self, segment: SegmentId) {
        if self.pool.segment(segment).replica_log.unsent.len() >= BATCH_LEN {
            self.send_batch(segment);
        }
    }
}
