//! The log that tells one holder what its segment gains and loses.
//!
//! Log records gather for a moment, unless a reply waits for the holder to apply them.

use super::{Time, waits::WaitId};
use crate::protocol::{LogBatch, LogRecord, Stamp, encoder};
use hashbrown::{HashMap, HashSet};
use std::{collections::VecDeque, mem, time::Duration};

const BATCH_LEN: usize = 256 << 10;
/// These hold the records and the drops of a usual put, so that neither grows anew for each.
const BATCH_CAPACITY_MIN: usize = 2 << 10;
const DROP_CAPACITY_MIN: usize = 64;
/// A backlog must fit in a message. To cut it short is safe, since a new master has none at all.
const BACKLOG_LEN_MAX: usize = 32 << 20;

/// The batches that have records are numbered from one.
#[derive(Default)]
pub(super) struct ReplicaLog {
    /// The batches that are not yet sent. There are several only during an inventory.
    unsent: VecDeque<Vec<u8>>,
    sent_at: Time,
    /// The batches that are sent and not yet applied, each with where the removal log then ended.
    unapplied: VecDeque<(Vec<u8>, u64)>,
    applied_count: u64,
    /// The holder's time in its latest heartbeat.
    echo: Duration,
    /// Whether a batch is due even if it has no records.
    is_echo_due: bool,
    /// By the hash of a key, the batch with its latest drop, until that is applied.
    drops: HashMap<u64, u64>,
    /// The waits for this holder, each with the batch that it needs applied.
    waits: VecDeque<(u64, WaitId)>,
}

impl ReplicaLog {
    /// The number of the batch that has the latest record.
    pub(super) fn last_batch(&self) -> u64 {
        self.applied_count + (self.unapplied.len() + self.unsent.len()) as u64
    }

    pub(super) fn applied_count(&self) -> u64 {
        self.applied_count
    }

    pub(super) fn sent_at(&self) -> Time {
        self.sent_at
    }

    pub(super) fn is_applied(&self) -> bool {
        self.applied_count == self.last_batch()
    }

    pub(super) fn has_full_batch(&self) -> bool {
        self.unsent.front().is_some_and(|batch| batch.len() >= BATCH_LEN)
    }

    /// The encoded records that the holder has not confirmed.
    pub(super) fn backlog(&self) -> Vec<u8> {
        let batches = self.unapplied.iter().map(|batch| &batch.0).chain(&self.unsent);
        let mut backlog = Vec::new();
        for batch in batches {
            if backlog.len() < BACKLOG_LEN_MAX {
                backlog.extend(batch);
            }
        }
        backlog
    }

    /// The hashes of the keys whose dropped replicas the holder's index may still list.
    pub(super) fn pending_drops(&self) -> impl Iterator<Item = u64> {
        self.drops.keys().copied()
    }

    pub(super) fn has_pending_drops(&self) -> bool {
        !self.drops.is_empty()
    }

    pub(super) fn has_pending_drop_of(&self, key_hashes: &HashSet<u64>) -> bool {
        if self.drops.len() < key_hashes.len() {
            self.drops.keys().any(|hash| key_hashes.contains(hash))
        } else {
            key_hashes.iter().any(|hash| self.drops.contains_key(hash))
        }
    }

    pub(super) fn append(&mut self, record: &LogRecord<'_>) {
        let batch = self.unsent.pop_back_if(|batch| batch.len() < BATCH_LEN);
        let batch = batch.unwrap_or_else(|| Vec::with_capacity(BATCH_CAPACITY_MIN));
        self.unsent.push_back(encoder(record)(batch));
    }

    pub(super) fn append_drop(&mut self, offset: u64, key_hash: u64) {
        self.append(&LogRecord::Dropped(offset));
        self.drops.insert(key_hash, self.last_batch());
    }

    /// The batch to send now, if there is anything to say.
    pub(super) fn take_batch(
        &mut self,
        now: Time,
        stamp: Stamp,
        removals_end: u64,
    ) -> Option<LogBatch> {
        if !mem::take(&mut self.is_echo_due) && self.unsent.is_empty() {
            return None;
        }
        self.sent_at = now;
        let records = self.unsent.pop_front().unwrap_or_default();
        let is_last = self.unsent.is_empty();
        if !records.is_empty() {
            self.unapplied.push_back((records.clone(), if is_last { removals_end } else { 0 }));
        }
        let (stamp, echo) = is_last.then_some((stamp, self.echo)).unzip();
        Some(LogBatch { stamp, echo, records: records.into() })
    }

    /// Has the next batch echo a heartbeat's time.
    pub(super) fn echo(&mut self, sent_at: Duration) {
        self.echo = sent_at;
        self.is_echo_due = true;
    }

    /// The holder has applied `count` batches. Returns the number of the first removal that it may
    /// still need, if that is news, and the waits that it no longer delays.
    pub(super) fn confirm(&mut self, count: u64, removals_end: u64) -> (Option<u64>, Vec<WaitId>) {
        let mut needs_from = None;
        while self.applied_count < count
            && let Some((_, removals_end_then)) = self.unapplied.pop_front()
        {
            self.applied_count += 1;
            needs_from = Some(removals_end_then);
        }
        if !self.has_pending_drops() {
            needs_from = Some(removals_end);
        }
        self.drops.retain(|_, &mut batch| self.applied_count < batch);
        self.drops.shrink_to(DROP_CAPACITY_MIN.max(2 * self.drops.len()));
        let end = self.waits.partition_point(|&(batch, _)| batch <= self.applied_count);
        (needs_from, self.waits.drain(..end).map(|(_, id)| id).collect())
    }

    /// Has `confirm` return the wait once every record up to now is applied.
    pub(super) fn add_wait(&mut self, id: WaitId) {
        self.waits.push_back((self.last_batch(), id));
    }

    pub(super) fn take_waits_unless(&mut self, stays: impl Fn(WaitId) -> bool) -> Vec<WaitId> {
        let taken = self.waits.iter().map(|&(_, id)| id).filter(|&id| !stays(id)).collect();
        self.waits.retain(|&(_, id)| stays(id));
        taken
    }
}
