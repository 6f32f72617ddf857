//! Writing objects to their holders' disks.
//!
//! Each replica that enters the memory of a holder with a disk is *unwritten* until the disk has a
//! copy of it, and the holder has that copy in its replica index. From then on the replica in
//! memory can be evicted at no loss.

use super::{State, reclaim::SPARE_ZONE_COUNT};
use crate::master::{
    copies::value,
    later,
    objects::ObjectId,
    operations::PlacementBuilder,
    pool::{ReplicaId, SegmentId},
};
use std::{cmp::Reverse, time::Duration};

/// A job takes no more objects once it has this many bytes, or this many objects.
const JOB_LEN: u64 = 4 << 20;
const JOB_COUNT: usize = 4096;
/// How often to try again the replicas that have found no room on their disk.
const RETRY_PERIOD: Duration = Duration::from_secs(5);

impl State {
    /// Queues a replica in memory to be written, if its holder's disk takes writes and lacks it.
    pub(super) fn queue_write(&mut self, replica: ReplicaId) {
        let Some(memory) = self.pool[replica].segment else { return };
        let (true, Some(disk)) = (self.pool[memory].is_offloading, self.pool[memory].sibling)
        else {
            return;
        };
        if let Some(id) = self.pool[replica].object.filter(|&id| self.objects[id].is_stored)
            && self.objects.twins(&self.pool, replica).next().is_none()
        {
            self.objects.set_unwritten(&mut self.pool, replica, true);
            self.disks[disk].push_write(replica, self.objects[id].len, self.now);
            self.disks.mark_due(disk);
        }
    }

    /// Queues anew all that the sibling of this memory lacks: pinned objects first, and then the
    /// most recently used.
    pub(super) fn queue_all_writes(&mut self, memory: SegmentId) {
        let Some(disk) = self.pool[memory].sibling else { return };
        self.disks[disk].clear_writes();
        let mut replicas = self.pool.replicas_in(memory);
        replicas.sort_by_cached_key(|&it| Reverse(value(&self.pool, &self.objects, it)));
        replicas.into_iter().for_each(|replica| self.queue_write(replica));
    }

    /// The disk has become present or absent, and with that its sibling's replicas evictable or
    /// not.
    pub(super) fn requeue_sibling(&mut self, disk: SegmentId) {
        let Some(memory) = self.pool[disk].sibling else { return };
        let mut replicas = self.pool.replicas_in(memory);
        replicas.sort_by_key(|&replica| self.pool[replica].order);
        replicas.into_iter().for_each(|replica| self.objects.requeue(&mut self.pool, replica));
    }

    /// Whether this is memory, and its sibling is yet to write some of its stored objects.
    pub(super) fn is_writing_out(&self, id: SegmentId) -> bool {
        let is_queued = |disk| self.disks[disk].next_write().is_some();
        self.pool[id].is_offloading
            && (self.pool[id].sibling.is_some_and(is_queued)
                || self.disks.writing().any(|source| self.pool[source].segment == Some(id)))
    }

    /// Starts or stops the writes to a disk. While they are stopped, no put waits for it.
    pub(super) fn update_offloading(&mut self, disk: SegmentId) {
        let Some(memory) = self.pool[disk].sibling else { return };
        let takes_writes = self.pool[disk].is_present
            && self.pool[memory].is_present
            && !self.pool[disk].mount.has_old_writer
            && self.pool.zones(disk).writable_len() > 0
            && !self.disks[disk].has_stalled(self.now);
        if takes_writes == self.pool[memory].is_offloading {
            return;
        }
        self.pool.set_offloading(memory, takes_writes);
        if takes_writes {
            return self.queue_all_writes(memory);
        }
        self.disks[disk].clear_writes();
        for replica in self.pool.replicas_in(memory) {
            if self.pool.is_unwritten(replica) {
                self.objects.set_unwritten(&mut self.pool, replica, false);
            }
        }
    }

    pub(super) fn retry_writes(&mut self, disk: SegmentId) {
        let now = self.now;
        if self.disks[disk].retry_at.take_if(|time| *time <= now).is_none() {
            return;
        }
        let memory = self.pool[disk].sibling;
        match memory {
            Some(memory) if self.reclaim_ahead(disk) => self.queue_all_writes(memory),
            _ => self.disks[disk].retry_at = Some(later(now, RETRY_PERIOD)),
        }
    }

    pub(super) fn plan_writes(&mut self, disk: SegmentId, builder: &mut PlacementBuilder) {
        let memory = self.pool[disk].sibling.filter(|&id| self.pool[id].is_offloading);
        if !memory
            .is_some_and(|id| self.disks[disk].is_write_due(self.now, self.pool[id].mount.len))
        {
            return;
        }
        let (mut job_len, zone_len) = (0, self.pool.zones(disk).zone_len());
        while job_len < JOB_LEN
            && builder.kept().len() < 2 * JOB_COUNT
            && let Some((source, id)) = self.next_write(disk)
        {
            let len = self.objects[id].len;
            let room = if self.pool.disk_of(source).is_some() {
                len
            } else {
                len + SPARE_ZONE_COUNT * zone_len
            };
            if self.pool.zones(disk).has_room(room) {
                let copy = self.pool.append(disk, len, self.objects.name_len(id));
                self.pool.acquire(source);
                self.disks.begin_write(source);
                builder.push_pair(&self.pool, len, [source, copy]);
                job_len += len;
                self.disks[disk].take_next_write();
            } else if len > self.pool.zones(disk).writable_len() / 2 {
                self.skip_write(disk, source);
            } else if self.reclaim(disk, room) {
                break;
            } else if self.next_write(disk) == Some((source, id)) {
                self.skip_write(disk, source);
                self.disks[disk].retry_at.get_or_insert(later(self.now, RETRY_PERIOD));
            }
        }
        if job_len > 0 {
            self.pool.zones_mut(disk).align_head();
            self.reclaim_ahead(disk);
        }
    }

    /// Adds a whole copy to the object of its source, if that is still there. Returns the disk.
    pub(super) fn commit_write(
        &mut self,
        source: ReplicaId,
        copy: ReplicaId,
        checksum: u64,
    ) -> Option<SegmentId> {
        // Only a source that still has its object has kept its bytes throughout.
        let (id, disk) = (self.pool[source].object?, self.pool[copy].segment?);
        self.pool.zones_mut(disk).set_checksum(copy, Some(checksum));
        // A later master would not find the copy until the holder has applied it.
        self.pool.set_unwritten(copy, true);
        [source, copy].into_iter().for_each(|replica| self.pool.acquire(replica));
        self.objects.add_replica(&mut self.pool, id, copy);
        self.log_stored(copy);
        self.disks.await_confirmation(disk, [source, copy], self.logs[disk].last_batch());
        let (counts, len) = (&mut self.counters.disks, self.objects[id].len);
        if self.pool.disk_of(source).is_some() {
            counts.relocated_bytes = counts.relocated_bytes.wrapping_add(len);
        } else {
            counts.written_objects += 1;
            counts.written_bytes = counts.written_bytes.wrapping_add(len);
        }
        Some(disk)
    }

    /// The holder of a disk has applied more of its log records.
    pub(super) fn confirm_writes(&mut self, disk: SegmentId) {
        for pair @ [source, copy] in self.disks.confirm(disk, self.logs[disk].applied_count()) {
            pair.into_iter().for_each(|replica| self.pool.set_unwritten(replica, false));
            if let Some(id) = self.pool[copy].object {
                self.objects.requeue_for_disks(&mut self.pool, id);
                if self.pool.disk_of(source).is_some() {
                    self.drop_replica(source);
                }
            }
            pair.into_iter().for_each(|replica| self.objects.release(&mut self.pool, replica));
        }
        self.disks.mark_due(disk);
    }

    /// The job that was to copy `source` is over.
    pub(super) fn end_write(&mut self, source: ReplicaId) {
        if self.disks.end_job(source) {
            self.queue_write(source);
        }
    }

    /// The first queued replica that is still to be written, and its object.
    fn next_write(&mut self, disk: SegmentId) -> Option<(ReplicaId, ObjectId)> {
        loop {
            let source = self.disks[disk].next_write()?;
            match self.object_to_write(disk, source) {
                Some(id) => return Some((source, id)),
                None => self.disks[disk].take_next_write(),
            }
        }
    }

    /// The replica may be gone since it was queued, and its id another's.
    fn object_to_write(&self, disk: SegmentId, source: ReplicaId) -> Option<ObjectId> {
        let replica = self.pool.replicas().get(source)?;
        let is_wanted = if self.disks[disk].has_relocations() {
            replica.segment == Some(disk)
        } else {
            replica.segment == self.pool[disk].sibling && self.pool.is_unwritten(source)
        };
        let is_free = is_wanted && !self.disks.is_writing(source);
        replica.object.filter(|&id| is_free && self.objects[id].is_stored)
    }

    /// Leaves the next queued replica, `source`, where it is.
    fn skip_write(&mut self, disk: SegmentId, source: ReplicaId) {
        self.disks[disk].take_next_write();
        self.objects.set_unwritten(&mut self.pool, source, false);
    }
}
