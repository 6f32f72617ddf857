//! Loading replicas from disks into memory: for a reader, after a lookup, or for a drain.
//!
//! A read that needs a disk keeps its replicas, but is not told where they are: they are
//! *indirect*. Its client asks for some of them to be loaded, reads the copies in a second read,
//! and asks for more. So a batch may be larger than all memory.

use super::State;
use crate::{
    master::{
        ConnectionId,
        copies::under_replicated,
        invalid, later,
        loads::{Load, Purpose, Stage, WaitingRead},
        objects::ObjectId,
        operations::{Kind, PlacementBuilder},
        placement::{LOAD_PARTS, Need, Patience},
        pool::{ReplicaId, Segment, SegmentId},
    },
    protocol::{LOAD_COUNT_MAX, Outcome, Placement, Refusal, Reply, Stamp},
};
use std::{mem, time::Duration};

/// A job takes no more objects once it has this many bytes, or this many objects. Both are small,
/// so that the workers share one read's objects.
const JOB_LEN: u64 = 512 << 10;
const JOB_COUNT: usize = 32;
/// A read that waits for a disk is answered after this long in any case, so that it can be renewed.
const WAIT_TIME: Duration = Duration::from_millis(50);
/// How many objects of a disk are loaded at a time, to be copied in place of lost replicas.
const REBUILD_COUNT: usize = 64;

impl State {
    /// Whether the object can be read only by loading it.
    pub(super) fn is_only_on_disks(&self, id: ObjectId) -> bool {
        let mut present = self.pool.present_in_chain(self.objects[id].first_replica);
        present.all(|replica| self.pool.disk_of(replica).is_some())
    }

    /// Starts to load those of the objects that are in no memory, as far as memory is kept for
    /// that.
    pub(super) fn prefetch(&mut self, ids: impl Iterator<Item = ObjectId>) {
        if !self.pool.has_disks() {
            return;
        }
        for id in ids {
            let source = self.pool.present_in_chain(self.objects[id].first_replica).next();
            if let Some(source) = source.filter(|_| self.is_only_on_disks(id))
                && let Some(disk) = self.pool.disk_of(source)
                && self.loads.len_on(disk) + self.objects[id].len <= self.load_window(disk)
            {
                self.start_load(disk, source, Purpose::Prefetch);
            }
        }
    }

    pub(super) fn load_under_replicated(&mut self, disk: SegmentId) {
        let is_idle = |memory| under_replicated(&self.objects, memory, 0).next().is_none();
        if self.may_rebuild() && self.pool[disk].sibling.is_some_and(is_idle) {
            let ids: Vec<_> =
                under_replicated(&self.objects, disk, 0).take(REBUILD_COUNT).collect();
            self.prefetch(ids.into_iter());
        }
    }

    pub(super) fn start_load(&mut self, disk: SegmentId, source: ReplicaId, purpose: Purpose) {
        if self.loads.want(disk, source, self.pool.len_of(source), purpose) {
            self.pool.acquire(source);
        }
        self.disks.mark_due(disk);
    }

    /// The reply follows as an action.
    pub(super) fn read_indirect(
        &mut self,
        connection: ConnectionId,
        keeper: Stamp,
        positions: Vec<u32>,
    ) -> Outcome<()> {
        if positions.len() > LOAD_COUNT_MAX {
            return Err(invalid(format!("a request may load {LOAD_COUNT_MAX} replicas at most")));
        }
        let due = later(self.now, WAIT_TIME);
        self.answer_or_wait(WaitingRead { connection, keeper, positions, due });
        Ok(())
    }

    pub(super) fn answer_waiting_reads(&mut self) {
        self.loads.take_due_reads().into_iter().for_each(|read| self.answer_or_wait(read));
    }

    pub(super) fn plan_loads(&mut self, disk: SegmentId, builder: &mut PlacementBuilder) {
        let mut job_len = 0;
        while job_len < JOB_LEN
            && builder.kept().len() < 2 * JOB_COUNT
            && let Some((source, len, purpose)) = self.loads.begin_next(disk)
        {
            if let Some(copy) = self.allocate_copy(disk, source, len, purpose) {
                self.pool.acquire(source);
                builder.push_pair(&self.pool, len, [source, copy]);
                job_len += len;
                continue;
            }
            let drain = self.pool[disk].sibling.and_then(|memory| self.drains.get_mut(memory));
            if let Some(drain) =
                drain.filter(|_| purpose == Purpose::Drain && self.pool[source].object.is_some())
            {
                drain.leave_behind(source);
            }
            // A reader asks again.
            self.loads.lacks_memory |= purpose == Purpose::Read;
            self.end_load(source);
        }
    }

    /// `copy` has the bytes of `source`. It becomes a replica of that one's object, if there is
    /// one.
    pub(super) fn commit_load(&mut self, source: ReplicaId, copy: ReplicaId) {
        let Some(memory) = self.pool[copy].segment else { return };
        if !self.loads.finish(source, copy, self.now) {
            return;
        }
        self.pool.acquire(copy);
        self.loads.mark_reads_due();
        let len = self.loads.get(source).map_or(0, |load| load.len);
        self.eviction.history().advance(len);
        self.counters.disks.loaded_objects += 1;
        self.counters.disks.loaded_bytes = self.counters.disks.loaded_bytes.wrapping_add(len);
        if let Some(id) = self.pool[source].object
            && !self.objects.segments_of(&self.pool, id).contains(&memory)
        {
            self.objects.add_replica(&mut self.pool, id, copy);
            self.log_stored(copy);
            self.queue_write(copy);
            let own = self.pool.disk_of(source).and_then(|disk| self.pool[disk].sibling);
            if let Some(drain) =
                own.filter(|&it| it != memory).and_then(|it| self.drains.get_mut(it))
            {
                drain.await_copy(source, memory, self.logs[memory].last_batch());
                self.send_batch(memory);
            }
        }
    }

    /// Lets the loaded replicas be evicted whose readers have not come.
    pub(super) fn expire_loads(&mut self, disk: SegmentId) {
        while let Some(source) = self.loads.oldest_done(disk, self.now) {
            self.end_load(source);
        }
    }

    /// Lets the oldest loaded replica of each disk be evicted. Returns whether there was any.
    pub(super) fn give_up_oldest_loads(&mut self) -> bool {
        let oldest = |disk| self.loads.oldest_done(disk, u64::MAX);
        let sources: Vec<_> = self.disks.ids().into_iter().filter_map(oldest).collect();
        sources.iter().for_each(|&source| self.end_load(source));
        !sources.is_empty()
    }

    /// A reader has come for the object of `source`.
    pub(super) fn end_load_if_done(&mut self, source: ReplicaId) {
        if matches!(self.loads.get(source), Some(Load { stage: Stage::Done { .. }, .. })) {
            self.end_load(source);
        }
    }

    pub(super) fn end_load_if_running(&mut self, source: ReplicaId) {
        if matches!(self.loads.get(source), Some(Load { stage: Stage::Running, .. })) {
            self.end_load(source);
            self.loads.mark_reads_due();
        }
    }

    pub(super) fn end_load(&mut self, source: ReplicaId) {
        let Some(load) = self.loads.remove(source) else { return };
        if let Stage::Done { copy, .. } = load.stage {
            self.objects.release(&mut self.pool, copy);
        }
        self.objects.release(&mut self.pool, source);
    }

    /// How many bytes one read, or all prefetches together, may have loaded from a disk at a time.
    fn load_window(&self, disk: SegmentId) -> u64 {
        self.pool[disk].sibling.map_or(0, |memory| self.pool[memory].mount.len / LOAD_PARTS)
    }

    fn answer_or_wait(&mut self, read: WaitingRead) {
        // This may end an operation and free replicas, so it comes before any is chosen.
        let builder = match self.begin_placement(read.connection) {
            Ok(builder) => builder,
            Err(refusal) => return self.send(read.connection, refusal.into()),
        };
        let mut len = 0;
        let copies: Vec<_> =
            read.positions.iter().map(|&it| self.find_or_load(read.keeper, it, &mut len)).collect();
        if self.now < read.due && copies.iter().all(|copy| *copy == Err(Refusal::Later)) {
            return self.loads.add_read(read);
        }
        let placement = self.open_copies(read.connection, builder, copies);
        self.send(read.connection, Reply::Placed(placement));
    }

    /// A replica that a read keeps, its copy in memory, and how many bytes both have. `read_len`
    /// sums the lengths of one request.
    fn find_or_load(
        &mut self,
        keeper: Stamp,
        position: u32,
        read_len: &mut u64,
    ) -> Outcome<(ReplicaId, ReplicaId, u64)> {
        let source = self.operations.kept_by(keeper, position).ok_or(Refusal::Lost)?;
        let segment = self.pool[source].segment.ok_or(Refusal::Lost)?;
        if self.pool[segment].is_disk() && self.pool.checksum(source).is_none() {
            return Err(Refusal::Damaged);
        }
        let (len, is_first) = (self.pool.len_of(source), *read_len == 0);
        *read_len = read_len.saturating_add(len);
        let loaded = match self.loads.get(source).map(|load| load.stage) {
            Some(Stage::Done { copy, .. }) => Some(copy),
            _ => None,
        };
        let is_readable = |&copy: &ReplicaId| {
            self.pool[copy]
                .segment
                .is_some_and(|it| self.pool[it].is_present && !self.pool[it].is_disk())
        };
        let copy = loaded
            .into_iter()
            .chain([source])
            .chain(self.objects.twins(&self.pool, source))
            .find(is_readable);
        if let Some(copy) = copy {
            return Ok((source, copy, len.min(self.pool.len_of(copy))));
        } else if !self.pool[segment].is_present {
            return Err(Refusal::Unavailable);
        }
        if loaded.is_none() && (is_first || *read_len <= self.load_window(segment)) {
            self.start_load(segment, source, Purpose::Read);
        }
        Err(Refusal::Later)
    }

    fn open_copies(
        &mut self,
        connection: ConnectionId,
        mut builder: PlacementBuilder,
        copies: Vec<Outcome<(ReplicaId, ReplicaId, u64)>>,
    ) -> Placement {
        builder.keep(copies.iter().flatten().map(|it| it.1));
        builder.kept().iter().for_each(|&copy| self.pool.acquire(copy));
        for found in copies {
            let placed = found.map(|(source, copy, len)| {
                self.end_load_if_done(source);
                builder.place(&self.pool, len, [copy].into_iter())
            });
            builder.push(placed);
        }
        self.start_operation(connection, builder, Kind::Read)
    }

    /// Space in the memory of the disk's own holder if that can take it, or else in another's.
    fn allocate_copy(
        &mut self,
        disk: SegmentId,
        source: ReplicaId,
        len: u64,
        purpose: Purpose,
    ) -> Option<ReplicaId> {
        let object = self.pool[source].object.map(|id| &self.objects[id]);
        let (group, is_durable) = match object {
            Some(object) => (object.group, object.is_durable(self.policy.evicts)),
            None if purpose == Purpose::Read => (None, false),
            None => return None,
        };
        let need = Need {
            len: len.max(self.pool[source].object.map_or(0, |id| self.objects.name_len(id))),
            preferred: &[],
            excluded: &[],
            group,
            // In a drain, an object that could be evicted is not worth the eviction of another.
            may_evict: purpose != Purpose::Drain || is_durable,
            patience: if purpose == Purpose::Drain { Patience::None } else { Patience::OfLoad },
            is_durable: is_durable && purpose == Purpose::Drain,
        };
        let is_usable = |Segment { is_present, mount, .. }: &Segment| {
            purpose != Purpose::Drain
                && *is_present
                && !mount.has_old_writer
                && need.len <= mount.len
        };
        let own = self.pool[disk].sibling.filter(|&id| is_usable(&self.pool[id]));
        loop {
            let copy = match own {
                Some(memory) => self.allocate_in(memory, need),
                None => self.allocate_apart(need, &[]),
            };
            if copy.is_some() || purpose == Purpose::Prefetch || !self.give_up_oldest_loads() {
                return copy;
            }
        }
    }

    /// If a load has found no memory, switches the indirect reads from replicas in memory to their
    /// copies on disk, so that the memory can be evicted.
    pub(super) fn free_memory_for_loads(&mut self) {
        let Self { operations, objects, pool, loads, .. } = self;
        if !mem::take(&mut loads.lacks_memory) {
            return;
        }
        operations.exchange_indirect(|kept| {
            let twin = objects.twins(pool, *kept).find(|&it| pool.is_reliable(it));
            if let Some(twin) =
                twin.filter(|&it| pool.disk_of(it).is_some() && pool.disk_of(*kept).is_none())
            {
                pool.acquire(twin);
                objects.release(pool, mem::replace(kept, twin));
            }
        });
    }
}
