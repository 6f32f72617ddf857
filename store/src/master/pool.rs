//! The segments, the space of the replicas in them, and each segment's eviction queues.
//!
//! Other modules can read a [`Segment`] or a [`Replica`], but only the [`Pool`] changes one.

use super::{
    history::{Densities, Profile, Room, Use},
    objects::ObjectId,
    queues::{Links, NEW, OLD, Protection, Queue, Queued, Queues},
    table::{Id, Table},
    zones::Zones,
};
use crate::protocol::{IndexEntry, Mount, Place, host_of};
use hashbrown::HashMap;
use kvferry_core::{
    address::word,
    ranges::{HoleKey, Node, RangeId, Ranges},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    iter, mem,
    ops::{
        Bound::{Excluded, Unbounded},
        Index,
    },
    sync::Arc,
};

const ALIGNMENT: u64 = 8;
/// Keeps a replica's place to a small part of a message.
const EXTENT_COUNT_MAX: usize = 1 << 16;
/// A replica has *few* extents if it has at most this many, of at least this mean length.
const FEW_EXTENTS_COUNT_MAX: u64 = 8;
const FEW_EXTENTS_LEN_MIN: u64 = 16 << 10;

pub(super) type SegmentId = Id<Segment>;
pub(super) type ReplicaId = Id<Replica>;

pub(super) struct Segment {
    pub(super) mount: Mount,
    /// Whether the holder answers. Only then can the segment's objects be read.
    pub(super) is_present: bool,
    /// Whether the segment has a drain, even a finished one. It then takes no objects.
    pub(super) is_draining: bool,
    pub(super) used: u64,
    /// The holder's other segment: the disk of a memory, or the memory of a disk.
    pub(super) sibling: Option<SegmentId>,
    /// Whether this is memory whose sibling takes writes now.
    pub(super) is_offloading: bool,
    /// The bytes of the replicas that wait to be written to the sibling. On a disk, of those that
    /// its holder has yet to confirm.
    pub(super) unwritten_len: u64,
    /// The bytes of the replicas that can never be evicted until the sibling has written them.
    pub(super) pinned_len: u64,
    /// The length of the longest object that the holder's disk has had.
    pub(super) load_len_max: u64,
    /// The space of a disk, and `None` for memory.
    zones: Option<Box<Zones>>,
    /// The space of memory. Each range is marked with the number of its replica.
    pub(super) ranges: Ranges<Vec<Node>, BTreeMap<HoleKey, RangeId>>,
    queues: Queues,
}

/// A replica lives until it has neither an object nor a reference.
pub(super) struct Replica {
    /// `None` once the segment is unmounted.
    pub(super) segment: Option<SegmentId>,
    /// In memory, the replica's first extent, and usually its only one.
    pub(super) range: RangeId,
    pub(super) object: Option<ObjectId>,
    pub(super) next_of_object: Option<ReplicaId>,
    /// How many operations, or inventories, keep the space from being reused.
    pub(super) ref_count: u32,
    /// Whether the replica is in its segment's replica log.
    pub(super) is_logged: bool,
    /// `None` while the replica cannot be evicted.
    queued: Option<Queued>,
    // The fields of a `Use`, which pack more tightly apart.
    profile: Profile,
    used_at: u64,
    links: Links,
    /// Rises along the replica's queue, and along the like queues of all segments as if they were
    /// one.
    pub(super) order: i64,
}

#[derive(Default)]
pub(super) struct Pool {
    replicas: Table<Replica>,
    /// For the few replicas that found no long enough hole, the other extents by rising offset.
    more_ranges: HashMap<ReplicaId, Vec<RangeId>>,
    segments: Table<Segment>,
    absent: BTreeSet<SegmentId>,
    disk_capacity: u64,
    /// What each replica counts for in its segment's `unwritten_len`, and in its `pinned_len`.
    unwritten: HashMap<ReplicaId, u64>,
    pinned: HashMap<ReplicaId, u64>,
    // From here on, the fields leave out the disks.
    present: BTreeSet<SegmentId>,
    /// Leaves out the segments that were found full and have had nothing freed since.
    not_full: BTreeSet<SegmentId>,
    by_host: HashMap<String, Vec<SegmentId>>,
    capacity: u64,
    used: u64,
    /// How often a replica was queued.
    push_count: i64,
}

/// The space that `len` bytes take.
pub(super) fn padded(len: u64) -> u64 {
    len.checked_next_multiple_of(ALIGNMENT).unwrap_or(len)
}

/// Sets what a replica counts for in `total`, the sum of some of `lens`. `None` takes it out.
fn recount(lens: &mut HashMap<ReplicaId, u64>, total: &mut u64, id: ReplicaId, len: Option<u64>) {
    let earlier = match len {
        Some(len) => lens.insert(id, len),
        None => lens.remove(&id),
    };
    *total = *total - earlier.unwrap_or(0) + len.unwrap_or(0);
}

/// All of `set`, starting after `last` and wrapping around.
fn round_robin(
    set: &BTreeSet<SegmentId>,
    last: Option<SegmentId>,
) -> impl Iterator<Item = SegmentId> {
    let later = set.range((last.map_or(Unbounded, Excluded), Unbounded));
    later.chain(set.iter().take_while(move |&&id| Some(id) <= last)).copied()
}

impl Segment {
    pub(super) fn takes_objects(&self) -> bool {
        self.is_present && !self.is_draining && !self.mount.has_old_writer
    }

    pub(super) fn is_disk(&self) -> bool {
        self.zones.is_some()
    }

    /// Whether `len` bytes fit in so few extents that their transfers are hardly slower.
    pub(super) fn has_space_in_few_holes(&self, len: u64) -> bool {
        let count = (len / FEW_EXTENTS_LEN_MIN).clamp(1, FEW_EXTENTS_COUNT_MAX);
        let holes = self.ranges.hole_lens().take(word(count));
        holes.map(|len| len / ALIGNMENT * ALIGNMENT).sum::<u64>() >= len
    }

    /// The bytes of all the segment's holes.
    pub(super) fn free_len(&self) -> u64 {
        (self.mount.len - self.used) / ALIGNMENT * ALIGNMENT
    }
}

impl Replica {
    /// A replica with no object and one reference.
    fn new(segment: SegmentId, range: RangeId) -> Self {
        Self {
            segment: Some(segment),
            range,
            object: None,
            next_of_object: None,
            ref_count: 1,
            is_logged: false,
            queued: None,
            profile: Profile::default(),
            used_at: 0,
            links: [None; 2],
            order: 0,
        }
    }

    pub(super) fn last_use(&self) -> Use {
        Use { profile: self.profile, at: self.used_at }
    }
}

impl Index<SegmentId> for Pool {
    type Output = Segment;

    fn index(&self, id: SegmentId) -> &Segment {
        &self.segments[id]
    }
}

impl Index<ReplicaId> for Pool {
    type Output = Replica;

    fn index(&self, id: ReplicaId) -> &Replica {
        &self.replicas[id]
    }
}

impl Pool {
    pub(super) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(super) fn room(&self) -> Room {
        Room { memory: self.capacity, total: self.capacity + self.disk_capacity }
    }

    pub(super) fn used(&self) -> u64 {
        self.used
    }

    pub(super) fn replicas(&self) -> &Table<Replica> {
        &self.replicas
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.segments.iter().map(|(id, _)| id)
    }

    /// All present segments of memory, starting after `last` and wrapping around.
    pub(super) fn present_after(&self, last: Option<SegmentId>) -> impl Iterator<Item = SegmentId> {
        round_robin(&self.present, last)
    }

    pub(super) fn present_count(&self) -> usize {
        self.present.len()
    }

    pub(super) fn is_all_present(&self) -> bool {
        self.absent.is_empty()
    }

    /// How many holders have a segment that is absent.
    pub(super) fn absent_count(&self) -> usize {
        let is_second =
            |id: SegmentId| self[id].sibling.is_some_and(|it| it < id && !self[it].is_present);
        self.absent.iter().filter(|&&id| !is_second(id)).count()
    }

    /// How many replicas are in memory, and how many on disks.
    pub(super) fn replica_counts(&self) -> (usize, usize) {
        let disks = self.segments.iter().filter_map(|(_, segment)| segment.zones.as_ref());
        let on_disks = disks.map(|zones| zones.replicas().len()).sum();
        (self.replicas.len() - on_disks, on_disks)
    }

    pub(super) fn has_disks(&self) -> bool {
        self.disk_capacity > 0
    }

    pub(super) fn zones(&self, disk: SegmentId) -> &Zones {
        self[disk].zones.as_ref().expect("the segment is a disk")
    }

    pub(super) fn zones_mut(&mut self, disk: SegmentId) -> &mut Zones {
        self.segments[disk].zones.as_mut().expect("the segment is a disk")
    }

    /// The disk that has the replica, unless that is in memory or its segment is gone.
    pub(super) fn disk_of(&self, id: ReplicaId) -> Option<SegmentId> {
        self[id].segment.filter(|&segment| self[segment].is_disk())
    }

    /// The memory of the holder that has this segment.
    pub(super) fn memory_of(&self, id: SegmentId) -> Option<SegmentId> {
        if self[id].is_disk() { self[id].sibling } else { Some(id) }
    }

    pub(super) fn have_same_holder(&self, one: ReplicaId, other: ReplicaId) -> bool {
        let pair = |id: ReplicaId| self[self[id].segment?].mount.pair;
        self[one].segment == self[other].segment || pair(one).is_some() && pair(one) == pair(other)
    }

    pub(super) fn set_offloading(&mut self, id: SegmentId, is_offloading: bool) {
        self.segments[id].is_offloading = is_offloading;
    }

    pub(super) fn is_unwritten(&self, id: ReplicaId) -> bool {
        self.unwritten.contains_key(&id)
    }

    /// False for a replica on a disk that is absent, or whose holder has yet to confirm it.
    pub(super) fn is_reliable(&self, id: ReplicaId) -> bool {
        self.disk_of(id).is_none_or(|disk| self[disk].is_present && !self.is_unwritten(id))
    }

    /// The caller must requeue the replica.
    pub(super) fn set_unwritten(&mut self, id: ReplicaId, is_unwritten: bool) {
        if let Some(segment) = self[id].segment
            && (is_unwritten || self[segment].unwritten_len > 0)
        {
            let len = is_unwritten.then(|| self.len_of(id));
            recount(&mut self.unwritten, &mut self.segments[segment].unwritten_len, id, len);
        }
    }

    pub(super) fn set_pinned(&mut self, id: ReplicaId, is_pinned: bool) {
        if let Some(segment) = self[id].segment
            && (is_pinned || self[segment].pinned_len > 0)
        {
            let len = is_pinned.then(|| self.len_of(id));
            recount(&mut self.pinned, &mut self.segments[segment].pinned_len, id, len);
        }
    }

    pub(super) fn set_present(&mut self, id: SegmentId, is_present: bool) {
        self.segments[id].is_present = is_present;
        _ = if is_present { self.absent.remove(&id) } else { self.absent.insert(id) };
        if !self[id].is_disk() {
            _ = if is_present { self.present.insert(id) } else { self.present.remove(&id) };
        }
    }

    pub(super) fn set_has_old_writer(&mut self, id: SegmentId, has_old_writer: bool) {
        self.segments[id].mount.has_old_writer = has_old_writer;
    }

    /// The segments on the host that a segment's `name` starts with.
    pub(super) fn on_host_of(&self, name: &str) -> &[SegmentId] {
        self.by_host.get(host_of(name)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn host_count(&self) -> usize {
        self.by_host.len()
    }

    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = SegmentId> {
        self.on_host_of(name).iter().copied().filter(move |&id| self[id].mount.name == name)
    }

    /// The segments of memory that the holder of this one has. They fail together.
    pub(super) fn of_holder(&self, id: SegmentId) -> impl Iterator<Item = SegmentId> {
        let mount = &self[id].mount;
        let is_sibling =
            move |&other: &SegmentId| other != id && self[other].mount.engine == mount.engine;
        self.named(&mount.name).filter(is_sibling).chain([id])
    }

    pub(super) fn all_named(&self, names: &[impl AsRef<str>]) -> Vec<SegmentId> {
        names.iter().flat_map(|name| self.named(name.as_ref())).collect()
    }

    /// The next `suitable` segment after `last`. Later searches skip the segments that this one
    /// finds nearly full, with no hole of `len` bytes.
    pub(super) fn next_not_full(
        &mut self,
        last: Option<SegmentId>,
        len: u64,
        suitable: impl Fn(SegmentId, &Segment) -> bool,
    ) -> Option<SegmentId> {
        let mut full = Vec::new();
        let found = round_robin(&self.not_full, last).find(|&id| {
            if self[id].used > self[id].mount.len / 8 * 7 && self[id].ranges.largest_free() < len {
                full.push(id);
            }
            suitable(id, &self[id])
        });
        for id in full {
            self.not_full.remove(&id);
        }
        found
    }

    pub(super) fn set_draining(&mut self, id: SegmentId, is_draining: bool) {
        self.segments[id].is_draining = is_draining;
        if !is_draining {
            self.not_full.insert(id);
        }
    }

    /// The mounted disk, or else memory, of the holder of `mount`, if that holder has both.
    pub(super) fn half_of_pair(&self, mount: &Mount, is_disk: bool) -> Option<SegmentId> {
        let pair = Some(mount.pair?);
        self.segments().find(|&id| self[id].mount.pair == pair && self[id].is_disk() == is_disk)
    }

    /// Adds a segment, which is not yet present.
    pub(super) fn mount(&mut self, mount: Mount) -> SegmentId {
        let id = self.segments.next_id();
        let zones = mount.disk.as_ref().map(|it| Zones::new(mount.len, it.object_count_max).into());
        if zones.is_some() {
            self.disk_capacity += mount.len;
        } else {
            self.capacity += mount.len;
            self.not_full.insert(id);
            self.by_host.entry_ref(host_of(&mount.name)).or_default().push(id);
        }
        let sibling = self.half_of_pair(&mount, zones.is_none());
        if let Some(sibling) = sibling {
            self.segments[sibling].sibling = Some(id);
        }
        self.absent.insert(id);
        let segment = Segment {
            ranges: Ranges::new(if zones.is_some() { 0 } else { mount.len }),
            mount,
            is_present: false,
            is_draining: false,
            used: 0,
            sibling,
            is_offloading: false,
            unwritten_len: 0,
            pinned_len: 0,
            load_len_max: sibling.map_or(0, |it| self[it].load_len_max),
            zones,
            queues: Queues::default(),
        };
        self.segments.insert(segment)
    }

    /// Removes an absent segment, none of whose replicas has an object.
    pub(super) fn unmount(&mut self, id: SegmentId) {
        for referenced in self.replicas_in(id) {
            self.replicas[referenced].segment = None;
            self.more_ranges.remove(&referenced);
        }
        self.not_full.remove(&id);
        self.absent.remove(&id);
        let Segment { mount, used, sibling, .. } = self.segments.remove(id);
        if let Some(sibling) = sibling {
            self.segments[sibling].sibling = None;
        }
        if mount.disk.is_some() {
            self.disk_capacity -= mount.len;
            return;
        }
        if let Some(on_host) = self.by_host.get_mut(host_of(&mount.name)) {
            on_host.retain(|&other| other != id);
            if on_host.is_empty() {
                self.by_host.remove(host_of(&mount.name));
            }
        }
        self.capacity -= mount.len;
        self.used -= used;
    }

    /// Where a replica starts in its segment.
    pub(super) fn offset(&self, segment: SegmentId, id: ReplicaId) -> u64 {
        self.extents(segment, id).next().map_or(0, |extent| extent.0)
    }

    /// The offset and the length of each extent of a replica.
    pub(super) fn extents(
        &self,
        segment: SegmentId,
        id: ReplicaId,
    ) -> impl Iterator<Item = (u64, u64)> {
        let Segment { ranges, zones, .. } = &self[segment];
        let first = zones.is_none().then_some(&self[id].range);
        let in_memory = first.into_iter().chain(self.more_ranges.get(&id).into_iter().flatten());
        let in_memory = in_memory.map(|&range| ranges.span(range)).map(|it| (it.start, it.len));
        in_memory.chain(zones.iter().flat_map(move |zones| zones.extents(id)))
    }

    /// The bytes that a replica takes, or zero if its segment is gone.
    pub(super) fn len_of(&self, id: ReplicaId) -> u64 {
        self[id].segment.map_or(0, |segment| self.extents(segment, id).map(|(_, len)| len).sum())
    }

    /// The replica's addresses in memory, or its offsets on a disk.
    pub(super) fn place(&self, segment: SegmentId, id: ReplicaId) -> Place {
        let start = self[segment].mount.start;
        if self[segment].is_disk() || self.more_ranges.contains_key(&id) {
            Place::Extents(self.extents(segment, id).map(|(at, len)| (start + at, len)).collect())
        } else {
            Place::Contiguous(start + self[segment].ranges.span(self[id].range).start)
        }
    }

    /// `None` for a replica that is in memory, or is not whole.
    pub(super) fn checksum(&self, id: ReplicaId) -> Option<u64> {
        self.zones(self.disk_of(id)?).checksum(id)
    }

    /// The segment's replicas, each once.
    pub(super) fn replicas_in(&self, id: SegmentId) -> Vec<ReplicaId> {
        let mut replicas: Vec<_> = self[id].ranges.owners().map(Id::from_number).collect();
        replicas.extend(self[id].zones.iter().flat_map(|zones| zones.replicas()));
        replicas.sort_unstable();
        replicas.dedup();
        replicas
    }

    /// A replica with no object and one reference. It has several extents if no hole is long
    /// enough.
    pub(super) fn allocate(&mut self, segment: SegmentId, len: u64) -> Option<ReplicaId> {
        let (id, len) = (self.replicas.next_id(), padded(len));
        let range = self.take(segment, len, id).or_else(|| self.take_extents(segment, len, id))?;
        Some(self.replicas.insert(Replica::new(segment, range)))
    }

    /// Works as [`allocate`](Self::allocate), on a disk that has room. `name_len` counts the bytes
    /// of the object's key and group.
    pub(super) fn append(&mut self, disk: SegmentId, len: u64, name_len: u64) -> ReplicaId {
        let id = self.replicas.insert(Replica::new(disk, RangeId::default()));
        self.zones_mut(disk).append(id, len, name_len);
        self.count_on_disk(disk, len);
        id
    }

    /// Works as [`append`](Self::append), for an entry of the disk's inventory.
    pub(super) fn restore(&mut self, disk: SegmentId, entry: &IndexEntry<'_>) -> Option<ReplicaId> {
        let (id, extents) = (self.replicas.next_id(), [&[entry.extent], &entry.more_extents[..]]);
        if !self.zones_mut(disk).restore(id, &extents.concat(), entry.len, entry.checksum?) {
            return None;
        }
        self.count_on_disk(disk, entry.len);
        Some(self.replicas.insert(Replica::new(disk, RangeId::default())))
    }

    /// Gives the replica one more extent. The segment's only hole must lie above its others.
    pub(super) fn extend(&mut self, segment: SegmentId, id: ReplicaId, len: u64) {
        let range = self.take(segment, len, id);
        self.more_ranges.entry(id).or_default().extend(range);
    }

    /// Keeps the replica from being evicted or freed, until it is released.
    pub(super) fn acquire(&mut self, id: ReplicaId) {
        self.replicas[id].ref_count += 1;
        self.requeue(id, None);
    }

    /// Drops a reference. Returns whether the replica has an object, which must then requeue it.
    pub(super) fn release(&mut self, id: ReplicaId) -> bool {
        self.replicas[id].ref_count -= 1;
        let has_object = self[id].object.is_some();
        self.free_if_unused(id);
        has_object
    }

    /// Returns the earlier value.
    pub(super) fn set_logged(&mut self, id: ReplicaId, is_logged: bool) -> bool {
        mem::replace(&mut self.replicas[id].is_logged, is_logged)
    }

    /// Takes the replica out of its queue.
    pub(super) fn set_last_use(&mut self, id: ReplicaId, last: Use) {
        self.requeue(id, None);
        self.replicas[id].profile = last.profile;
        self.replicas[id].used_at = last.at;
    }

    /// `first` and the later replicas of its object.
    pub(super) fn chain(
        &self,
        first: Option<ReplicaId>,
    ) -> impl Iterator<Item = ReplicaId> + Clone {
        iter::successors(first, |&id| self[id].next_of_object)
    }

    pub(super) fn present_in_chain(
        &self,
        first: Option<ReplicaId>,
    ) -> impl Iterator<Item = ReplicaId> + Clone {
        self.chain(first).filter(|&id| self[id].segment.is_some_and(|it| self[it].is_present))
    }

    /// Appends the replica to the chain of `object`, which starts at `first`.
    pub(super) fn attach(
        &mut self,
        first: &mut Option<ReplicaId>,
        id: ReplicaId,
        object: ObjectId,
    ) {
        match self.chain(*first).last() {
            Some(last) => self.replicas[last].next_of_object = Some(id),
            None => *first = Some(id),
        }
        self.replicas[id].object = Some(object);
    }

    /// Takes the replica out of the chain that starts at `first`.
    pub(super) fn detach_from(&mut self, first: &mut Option<ReplicaId>, id: ReplicaId) {
        match self.chain(*first).take_while(|&other| other != id).last() {
            Some(before) => self.replicas[before].next_of_object = self.detach(id),
            None => *first = self.detach(id),
        }
    }

    /// Takes the replica from its object, and returns the next of the chain.
    pub(super) fn detach(&mut self, id: ReplicaId) -> Option<ReplicaId> {
        self.requeue(id, None);
        self.set_unwritten(id, false);
        self.set_pinned(id, false);
        self.replicas[id].object = None;
        let next = self.replicas[id].next_of_object.take();
        self.free_if_unused(id);
        next
    }

    /// `None` for a replica that cannot be evicted now.
    pub(super) fn queue_of(&self, id: ReplicaId) -> Option<Queue> {
        let replica = &self[id];
        Some(self[replica.segment?].queues.queue_of(replica.queued?, replica.last_use()))
    }

    /// The first replica of each of the segment's queues with this protection, the cheapest first.
    pub(super) fn heads(
        &self,
        id: SegmentId,
        protection: Protection,
    ) -> impl Iterator<Item = ReplicaId> + Clone {
        self[id].queues.heads(protection)
    }

    /// `head` and the replicas that follow it in its queue.
    pub(super) fn queue_from(&self, head: ReplicaId) -> impl Iterator<Item = ReplicaId> {
        iter::successors(Some(head), |&id| self[id].links[NEW])
    }

    pub(super) fn sort_queues(&mut self, id: SegmentId, densities: &Arc<Densities>) {
        self.segments[id].queues.sort_by(densities);
    }

    /// Makes the replica the newest of the queue for its last use, or takes it out of the queues.
    pub(super) fn requeue(&mut self, id: ReplicaId, protection: Option<Protection>) {
        self.relink(id, protection, NEW);
    }

    /// Makes the replica the next of its queue to be evicted.
    pub(super) fn move_to_front(&mut self, id: ReplicaId) {
        self.relink(id, self[id].queued.map(|it| it.protection), OLD);
    }

    fn relink(&mut self, id: ReplicaId, protection: Option<Protection>, end: usize) {
        let Replica { segment: Some(segment), links, queued, .. } = self[id] else { return };
        if queued.is_some() {
            for (side, other) in [(OLD, NEW), (NEW, OLD)] {
                if let Some(neighbour) = links[side] {
                    self.replicas[neighbour].links[other] = links[other];
                }
            }
            if links.contains(&None)
                && let Some(queue) = self.queue_of(id)
            {
                self.segments[segment].queues.unlink(queue, links);
            }
        }
        let period_bits = self.room().period_bits();
        self.replicas[id].queued = protection.map(|protection| Queued { protection, period_bits });
        if let Some(queue) = self.queue_of(id) {
            self.push_count += 1;
            self.replicas[id].order = if end == NEW { self.push_count } else { -self.push_count };
            let neighbour = self.segments[segment].queues.push(queue, id, end);
            self.replicas[id].links =
                if end == NEW { [neighbour, None] } else { [None, neighbour] };
            if let Some(neighbour) = neighbour {
                self.replicas[neighbour].links[end] = Some(id);
            }
        }
    }

    fn count_on_disk(&mut self, disk: SegmentId, len: u64) {
        self.segments[disk].used += len;
        for id in iter::once(disk).chain(self[disk].sibling) {
            self.segments[id].load_len_max = self[id].load_len_max.max(padded(len));
        }
    }

    fn take(&mut self, segment: SegmentId, len: u64, owner: ReplicaId) -> Option<RangeId> {
        let range = self.segments[segment].ranges.allocate(len, owner.number()).ok()?;
        self.segments[segment].used += len;
        self.used += len;
        Some(range)
    }

    /// Takes the longest holes until they add up to `len`, and returns the lowest of them.
    fn take_extents(&mut self, segment: SegmentId, mut len: u64, id: ReplicaId) -> Option<RangeId> {
        let mut ranges = Vec::new();
        while len > 0 && ranges.len() < EXTENT_COUNT_MAX {
            let part = len.min(self[segment].ranges.largest_free() / ALIGNMENT * ALIGNMENT);
            let range = if part > 0 { self.take(segment, part, id) } else { None };
            let Some(range) = range else { break };
            ranges.push(range);
            len -= part;
        }
        if len > 0 {
            ranges.into_iter().for_each(|range| self.free(segment, range));
            return None;
        }
        ranges.sort_unstable_by_key(|&range| self[segment].ranges.span(range).start);
        let (&first, more) = ranges.split_first()?;
        self.more_ranges.insert(id, more.into());
        Some(first)
    }

    fn free_if_unused(&mut self, id: ReplicaId) {
        if self[id].object.is_none()
            && self[id].ref_count == 0
            && let Replica { segment: Some(segment), range, .. } = self.replicas.remove(id)
        {
            if let Segment { zones: Some(zones), used, .. } = &mut self.segments[segment] {
                *used -= zones.remove(id);
                return;
            }
            self.free(segment, range);
            // The check saves hashing the id.
            if !self.more_ranges.is_empty() {
                for range in self.more_ranges.remove(&id).unwrap_or_default() {
                    self.free(segment, range);
                }
            }
        }
    }

    fn free(&mut self, segment: SegmentId, range: RangeId) {
        let len = self.segments[segment].ranges.free(range).map_or(0, |span| span.len);
        self.segments[segment].used -= len;
        self.used -= len;
        self.not_full.insert(segment);
    }
}
