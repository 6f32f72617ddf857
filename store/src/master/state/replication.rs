//! Sending holders their log records, and delaying replies until a later master would agree.
//!
//! A holder applies the records to its replica index, and confirms that in its next heartbeat. When
//! it mounts again it sends the whole index, as an *inventory*. Each value has a version, which is
//! the epoch of its master and a sequence number, and the later version wins.
//!
//! A later master believes the holders' replica indexes, less what the removal log covers. So
//! nobody may write over a replica that an index still lists, and a removal succeeds only once no
//! index lists the value, or the saved removal log has it.

use super::State;
use crate::{
    master::{
        ConnectionId, later,
        operations::Failed,
        pool::{ReplicaId, SegmentId},
        removals::Removal,
        replica_log::ReplicaLog,
        waits::{Continuation, Wait, WaitId},
    },
    protocol::{IndexEntry, LogRecord, Refusal, Reply, SILENCE_MAX},
};
use hashbrown::HashSet;
use std::time::Duration;

const BATCH_PERIOD_MAX: Duration = Duration::from_millis(250);

/// What a reply waits for.
pub(super) enum Barrier {
    None,
    /// These segments have applied all their log records.
    Applied(Vec<SegmentId>),
    /// These segments have applied all their log records, and the memory that the operation is
    /// to write has applied its drops.
    Write(Vec<SegmentId>),
    /// No index lists these keys, or the removal log has them. Each comes with its hash.
    KeysRemoved(Vec<(u64, Removal)>),
    /// No index lists a dropped replica, or the removal log has this pattern.
    PatternRemoved(Removal),
}

impl State {
    pub(super) fn log_now(&mut self, segment: SegmentId, record: &LogRecord<'_>) {
        self.logs[segment].append(record);
        self.send_batch(segment);
    }

    /// Logs a replica that has all its bytes: once, and only if its object is sealed.
    pub(super) fn log_stored(&mut self, replica: ReplicaId) {
        let (Some(segment), Some(id)) = (self.pool[replica].segment, self.pool[replica].object)
        else {
            return;
        };
        let object = &self.objects[id];
        if !object.is_sealed || self.pool.set_logged(replica, true) {
            return;
        }
        let mut extents = self.pool.extents(segment, replica);
        self.logs[segment].append(&LogRecord::Stored(IndexEntry {
            extent: extents.next().unwrap_or_default(),
            more_extents: extents.collect(),
            len: object.len,
            key: object.key[..].into(),
            group: self.objects.group_name(id).into(),
            version: object.version,
            replica_count: object.replica_count,
            is_hard_pinned: object.is_hard_pinned,
            soft_pin: Duration::from_nanos(object.soft_pin_end.saturating_sub(self.now)),
            checksum: self.pool.checksum(replica),
        }));
        self.send_batch_if_full(segment);
    }

    /// Logs that a replica is about to leave its object, if its holder was told of it.
    pub(super) fn log_dropped(&mut self, replica: ReplicaId, key_hash: u64) {
        if self.pool.set_logged(replica, false)
            && let Some(segment) = self.pool[replica].segment
        {
            self.logs[segment].append_drop(self.pool.offset(segment, replica), key_hash);
            self.send_batch_if_full(segment);
        }
    }

    pub(super) fn send_due_batches(&mut self) {
        let period = BATCH_PERIOD_MAX.min(self.policy.holder_timeout / 4);
        for id in self.segments_whose_log(|log| later(log.sent_at(), period) <= self.now) {
            self.send_batch(id);
        }
    }

    fn segments_whose_log(&self, test: impl Fn(&ReplicaLog) -> bool) -> Vec<SegmentId> {
        self.pool.segments().filter(|&id| test(&self.logs[id])).collect()
    }

    pub(super) fn send_batch_if_full(&mut self, id: SegmentId) {
        if self.logs[id].has_full_batch() {
            self.send_batch(id);
        }
    }

    pub(super) fn send_batch(&mut self, id: SegmentId) {
        // A holder reads nothing while it sends its inventory.
        while let Some(connection) = self.holders[id].connection()
            && !self.recovery.is_loading(id)
            && let Some(mut batch) =
                self.logs[id].take_batch(self.now, self.stamp, self.removals.numbers().end)
        {
            if !self.persistence.has_saved(self.members.revision_of(self.holders[id].member)) {
                batch.echo = None;
            }
            self.send(connection, Reply::LogBatch(batch));
        }
    }

    /// The holder has applied `count` log batches.
    pub(super) fn confirm_batches(&mut self, id: SegmentId, count: u64) {
        let (needs_from, waits) = self.logs[id].confirm(count, self.removals.numbers().end);
        if let Some(needs_from) = needs_from
            && !self.recovery.is_loading(id)
        {
            self.members.mark_caught_up(self.holders[id].member, needs_from);
        }
        if self.pool[id].is_disk() {
            self.confirm_writes(id);
        }
        for wait in waits {
            self.waits.count_down(wait, None);
            self.review_wait(wait);
        }
    }

    /// Returns the reply, unless it has to wait.
    pub(super) fn reply_after(
        &mut self,
        barrier: Barrier,
        connection: ConnectionId,
        reply: Reply,
    ) -> Option<Reply> {
        let (awaited, revision, then) =
            match barrier {
                Barrier::None => return Some(reply),
                Barrier::Applied(segments) => {
                    let revision = self.revision_listing(&segments);
                    (self.unapplied(segments), revision, Continuation::Reply(reply))
                }
                Barrier::Write(mut segments) => {
                    let revision = self.revision_listing(&segments);
                    let written = self.operations.segments_of(connection);
                    segments.extend(written.filter(|&id| {
                        !self.pool[id].is_disk() && self.logs[id].has_pending_drops()
                    }));
                    (self.unapplied(segments), revision, Continuation::Placement(reply))
                }
                Barrier::KeysRemoved(removals) => {
                    let hashes: HashSet<_> = removals.iter().map(|&(hash, _)| hash).collect();
                    let awaited = self.segments_whose_log(|log| log.has_pending_drop_of(&hashes));
                    let (mut to_log, mut unconfirmed) = (Vec::new(), Vec::new());
                    for (hash, removal) in removals {
                        match self.members.away_may_have(hash) {
                            true => to_log.push(removal),
                            false => unconfirmed.push(removal),
                        }
                    }
                    self.plan_removal(awaited, to_log, unconfirmed, reply)
                }
                Barrier::PatternRemoved(removal) => {
                    let awaited = self.segments_whose_log(ReplicaLog::has_pending_drops);
                    match self.members.has_away() {
                        true => self.plan_removal(awaited, vec![removal], Vec::new(), reply),
                        false => self.plan_removal(awaited, Vec::new(), vec![removal], reply),
                    }
                }
            };
        if awaited.is_empty() && self.persistence.has_saved(revision) {
            return self.resume(connection, then);
        }
        self.wait_for(&awaited, revision, connection, then);
        None
    }

    /// An away member may have the values of `to_log`. Only the `awaited` may have the others.
    fn plan_removal(
        &mut self,
        awaited: Vec<SegmentId>,
        to_log: Vec<Removal>,
        unconfirmed: Vec<Removal>,
        reply: Reply,
    ) -> (Vec<SegmentId>, u64, Continuation) {
        self.recovery.mark_removal();
        let heard_at = awaited.iter().map(|&id| self.holders[id].heard_at).max();
        let due = later(heard_at.unwrap_or(0), SILENCE_MAX);
        let revision = self.persistence.log_removals(&mut self.removals, to_log);
        (awaited, revision, Continuation::Removal { reply, unconfirmed, due })
    }

    /// Goes on with the connection's put once its holders have applied it.
    pub(super) fn commit_once_applied(&mut self, connection: ConnectionId, mut failed: Failed) {
        let written = self.operations.segments_of(connection).filter(|id| !failed.contains(id));
        let (awaited, absent): (Vec<_>, Vec<_>) = written.partition(|&id| self.pool[id].is_present);
        failed.extend(absent);
        let revision = self.revision_listing(&awaited);
        self.wait_for(&self.unapplied(awaited), revision, connection, Continuation::Commit(failed));
    }

    /// The revision of the state from which a later master accepts the indexes of `segments`.
    pub(super) fn revision_listing(&self, segments: &[SegmentId]) -> u64 {
        let revisions =
            segments.iter().map(|&id| self.members.revision_of(self.holders[id].member));
        revisions.max().map_or(0, |latest| latest.max(self.persistence.critical_revision()))
    }

    /// The present segments that have log records to apply, each once.
    fn unapplied(&self, mut segments: Vec<SegmentId>) -> Vec<SegmentId> {
        segments.sort_unstable();
        segments.dedup();
        segments.retain(|&id| self.pool[id].is_present && !self.logs[id].is_applied());
        segments
    }

    fn wait_for(
        &mut self,
        segments: &[SegmentId],
        revision: u64,
        connection: ConnectionId,
        then: Continuation,
    ) {
        let id = self.waits.add(Wait { connection, holder_count: segments.len(), revision, then });
        for &segment in segments {
            self.logs[segment].add_wait(id);
            self.send_batch(segment);
        }
        self.review_wait(id);
    }

    pub(super) fn review_waits(&mut self) {
        self.waits.ids().into_iter().for_each(|id| self.review_wait(id));
    }

    fn review_wait(&mut self, id: WaitId) {
        let log = |removals| self.persistence.log_removals(&mut self.removals, removals);
        self.waits.log_if_due(id, self.now, log);
        let Some(wait @ &Wait { connection, .. }) = self.waits.get(id) else { return };
        let may_replace = !matches!(wait.then, Continuation::Commit(_))
            || self.may_remove(self.operations.replaced_by(connection).iter().copied());
        if wait.holder_count > 0 || !self.persistence.has_saved(wait.revision) || !may_replace {
            // The client waits for us, and so cannot renew its operation.
            self.operations.renew(connection, self.now);
        } else if let Some(wait) = self.waits.remove(id)
            && let Some(reply) = self.resume(connection, wait.then)
        {
            self.send(connection, reply);
        }
    }

    fn resume(&mut self, connection: ConnectionId, then: Continuation) -> Option<Reply> {
        match then {
            Continuation::Placement(reply)
            | Continuation::Reply(reply)
            | Continuation::Removal { reply, .. } => Some(reply),
            Continuation::Commit(failed) => self.resume_commit(connection, &failed),
        }
    }

    /// The segment's holder is absent or gone. Only removals still wait for it, until they are due.
    pub(super) fn stop_waiting_for(&mut self, segment: SegmentId) {
        for id in self.logs[segment].take_waits_unless(|id| self.waits.is_removal(id)) {
            if let Some(&Wait { connection, then: Continuation::Placement(_), .. }) =
                self.waits.get(id)
            {
                self.waits.remove(id);
                self.abandon(connection);
                self.send(connection, Refusal::NotYet.into());
            } else {
                self.waits.count_down(id, Some(segment));
                self.review_wait(id);
            }
        }
    }
}
