//! Giving jobs to the workers of disks, and taking their results.
//!
//! A job is an operation like any other. If its worker falls silent, it is fenced before its space
//! is used again.

use super::{Barrier, State};
use crate::{
    master::{
        ConnectionId,
        operations::{Kind, PlacementBuilder},
        pool::{ReplicaId, SegmentId},
    },
    protocol::{Copied, DiskJob, DiskPoll, DiskStatus, Outcome, Refusal, Reply, Role},
};

impl State {
    /// The reply follows as an action: a job, or else after a moment that there is none.
    pub(super) fn poll_disk(&mut self, connection: ConnectionId, poll: &DiskPoll) -> Outcome<()> {
        self.finish_job(connection, &poll.results);
        let disk = self.holders.segment_of(poll.member).filter(|&id| self.pool[id].is_disk());
        let disk = disk.ok_or(Refusal::Lost)?;
        self.pool.zones_mut(disk).set_writable_len(poll.writable_len);
        self.disks[disk].add_worker(poll.role, connection, self.now);
        self.disks.mark_due(disk);
        Ok(())
    }

    /// Does the periodic work of the disks.
    pub(super) fn review_all_disks(&mut self) {
        self.free_memory_for_loads();
        for disk in self.disks.ids() {
            self.expire_loads(disk);
            self.load_under_replicated(disk);
            self.retry_writes(disk);
            self.dismiss_workers(disk, self.now);
            self.disks.mark_due(disk);
        }
        self.loads.mark_reads_due();
        self.review_due_disks();
    }

    /// Answers the reads, and starts the jobs, that the latest event has made possible.
    pub(super) fn review_due_disks(&mut self) {
        self.answer_waiting_reads();
        while let Some(disk) = self.disks.next_due() {
            self.update_offloading(disk);
            if self.pool[disk].is_present {
                self.recycle_zones(disk);
                self.start_jobs(disk, Role::Load, Self::plan_loads);
                self.start_jobs(disk, Role::Write, Self::plan_writes);
            }
        }
    }

    /// Ends all work of a disk that is about to be unmounted.
    pub(super) fn remove_disk(&mut self, disk: SegmentId) {
        self.dismiss_workers(disk, u64::MAX);
        for replica in self.disks.confirm(disk, u64::MAX).into_flattened() {
            self.objects.release(&mut self.pool, replica);
        }
        for source in self.loads.sources_on(disk) {
            self.end_load(source);
        }
        self.disks.remove(disk);
    }

    /// The disk of the holder that has this memory.
    pub(super) fn disk_status(&self, memory: SegmentId) -> Option<DiskStatus> {
        let disk = &self.pool[self.pool[memory].sibling?];
        Some(DiskStatus {
            capacity_bytes: disk.mount.len,
            used_bytes: disk.used,
            unwritten_bytes: self.pool[memory].unwritten_len,
            takes_writes: self.pool[memory].is_offloading,
        })
    }

    /// Deals with the copies that a job has not made. `replicas` are the job's.
    pub(super) fn end_job(&mut self, role: Role, replicas: &[ReplicaId]) {
        for &[source, _] in replicas.as_chunks().0 {
            match role {
                Role::Write => self.end_write(source),
                Role::Load => self.end_load_if_running(source),
            }
        }
    }

    fn dismiss_workers(&mut self, disk: SegmentId, due_by: u64) {
        for connection in self.disks[disk].take_idle_workers(due_by) {
            self.send(connection, Reply::Done);
        }
    }

    fn start_jobs(
        &mut self,
        disk: SegmentId,
        role: Role,
        plan: fn(&mut Self, SegmentId, &mut PlacementBuilder),
    ) {
        while let Some(connection) = self.disks[disk].next_worker(role)
            && let Ok(mut builder) = self.begin_placement(connection)
        {
            plan(self, disk, &mut builder);
            if builder.kept().is_empty() {
                return;
            }
            self.disks[disk].take_next_worker(role);
            let disk = builder.position_of(disk);
            let placement = self.start_operation(connection, builder, Kind::DiskJob(role));
            // A load writes to memory, as a put does. A zone is free only once its drops are
            // applied.
            let barrier =
                if role == Role::Load { Barrier::Write(Vec::new()) } else { Barrier::None };
            let job = Reply::DiskJob(DiskJob { placement, disk });
            if let Some(job) = self.reply_after(barrier, connection, job) {
                self.send(connection, job);
            }
        }
    }

    fn finish_job(&mut self, connection: ConnectionId, results: &[Copied]) {
        let Some((id, operation)) = self.operations.take(connection) else { return };
        let pairs = operation.replicas.as_chunks().0;
        let (Kind::DiskJob(role), true) = (&operation.kind, pairs.len() == results.len()) else {
            return self.end_operation(id, operation, |_| true);
        };
        let mut written = None;
        for (&[source, copy], &copied) in pairs.iter().zip(results) {
            match (self.verify(source, copied), role) {
                (Some(checksum), Role::Write) => {
                    written = self.commit_write(source, copy, checksum).or(written);
                }
                (Some(_), Role::Load) => self.commit_load(source, copy),
                (None, _) => {}
            }
        }
        if let Some(disk) = written {
            self.send_batch(disk);
        }
        // A transfer that has failed may still be going on.
        let may_go_on = results.contains(&Copied::Failed);
        self.end_operation(id, operation, |_| may_go_on);
    }

    /// The checksum of the copy, if it has the bytes that were put. A damaged source is dropped.
    fn verify(&mut self, source: ReplicaId, copied: Copied) -> Option<u64> {
        let segment = self.pool[source].segment?;
        let checksum = match copied {
            Copied::Whole(checksum) => Some(checksum),
            Copied::Unreadable => None,
            Copied::Failed => return None,
        };
        if !self.pool[segment].is_disk() {
            return checksum;
        }
        if checksum == Some(self.pool.zones(segment).checksum(source)?) {
            return checksum;
        }
        self.pool.zones_mut(segment).set_checksum(source, None);
        self.count_damaged(segment, 1);
        self.drop_replica(source);
        None
    }

    /// Warns each time that the total has doubled.
    pub(super) fn count_damaged(&mut self, disk: SegmentId, count: u64) {
        let before = self.counters.disks.damaged_replicas;
        let total = before.saturating_add(count);
        self.counters.disks.damaged_replicas = total;
        if total.checked_ilog2() != before.checked_ilog2() {
            let disk = self.pool[disk].mount.label();
            log::warn!(
                "{disk} has damaged objects, which are discarded: {total} in the pool so far"
            );
        }
    }
}
