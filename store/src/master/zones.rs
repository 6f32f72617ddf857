//! The space of one disk. It is cut into equal *zones*, which are filled from start to end, one
//! after another, and reused only as a whole. So the disk sees long sequential writes, which wear
//! flash the least.

use super::pool::ReplicaId;
use crate::protocol::BLOCK_LEN;
use hashbrown::HashMap;
use kvferry_core::address::word;
use std::{
    collections::{BTreeSet, VecDeque},
    iter, mem,
};

/// A disk has about this many zones, unless that would make them too short or too long.
const ZONE_COUNT: u64 = 64;
const ZONE_LEN_MIN: u64 = 16 * BLOCK_LEN;
const ZONE_LEN_MAX: u64 = 64 << 20;
/// On a disk so large, zones are longer still.
const ZONE_COUNT_MAX: u64 = 1 << 16;
/// Requests wait while a zone's objects are evicted, so a zone has no more than this.
const ZONE_OBJECT_COUNT_MAX: u64 = 1 << 14;

/// A zone's position on its disk.
pub(super) type ZoneId = usize;

pub(super) struct Zones {
    /// The disk's length. A last zone that this cuts short keeps its replicas, but takes no writes.
    len: u64,
    zone_len: u64,
    /// The least that an object adds to `Head::weight`, which caps a zone's number of objects.
    weight_min: u64,
    zones: Vec<Zone>,
    /// Only the zones below this take writes.
    writable_count: usize,
    head: Option<Head>,
    /// Zones that have no replica, but may still be listed in the holder's replica index.
    emptied: BTreeSet<ZoneId>,
    /// Emptied zones, each with the log batch after which the index lists nothing in it.
    awaiting: VecDeque<(u64, ZoneId)>,
    free: BTreeSet<ZoneId>,
    records: HashMap<ReplicaId, Record>,
    /// The other extents of the few replicas that go on in another zone.
    more_extents: HashMap<ReplicaId, Vec<(u64, u64)>>,
    /// Counts the zones that were opened, and those that were sampled.
    clock: u64,
}

#[derive(Clone, Default)]
struct Zone {
    /// The bytes of its replicas.
    used: u64,
    /// The replicas that were placed in it, of which some may be gone.
    replicas: Vec<ReplicaId>,
    /// When it was opened, or was last the oldest of a sample.
    turn: u64,
}

/// The zone that is being filled.
struct Head {
    zone: ZoneId,
    len: u64,
    /// Stands for the memory that the zone's objects take in the master, and in the index. The zone
    /// is full once either this or `len` reaches its length.
    weight: u64,
}

struct Record {
    extent: (u64, u64),
    /// `None` until the bytes are written, and once they are found damaged.
    checksum: Option<u64>,
}

impl Zones {
    pub(super) fn new(len: u64, object_count_max: u64) -> Self {
        let usual = (1 << (len / ZONE_COUNT).max(ZONE_LEN_MIN).ilog2()).min(ZONE_LEN_MAX);
        let zone_len = len.div_ceil(ZONE_COUNT_MAX).next_power_of_two().max(usual);
        let count = len / zone_len;
        let object_count = (object_count_max / count.max(1)).clamp(1, ZONE_OBJECT_COUNT_MAX);
        Self {
            len,
            zone_len,
            weight_min: zone_len.div_ceil(object_count),
            zones: vec![Zone::default(); word(len.div_ceil(zone_len))],
            writable_count: word(count),
            head: None,
            emptied: (0..word(count)).collect(),
            awaiting: VecDeque::new(),
            free: BTreeSet::new(),
            records: HashMap::new(),
            more_extents: HashMap::new(),
            clock: 0,
        }
    }

    pub(super) fn zone_len(&self) -> u64 {
        self.zone_len
    }

    pub(super) fn writable_len(&self) -> u64 {
        self.writable_count as u64 * self.zone_len
    }

    pub(super) fn set_writable_len(&mut self, len: u64) {
        self.writable_count = word(len.min(self.len) / self.zone_len);
        if len > 0 && self.head.as_ref().is_some_and(|head| head.zone >= self.writable_count) {
            self.close_head();
        }
    }

    /// How much of a zone an object takes, whose key and group have `name_len` bytes.
    pub(super) fn footprint(&self, len: u64, name_len: u64) -> u64 {
        len.max(name_len).max(self.weight_min)
    }

    /// Whether `len` bytes can be appended now.
    pub(super) fn has_room(&self, len: u64) -> bool {
        self.missing_count(len) == 0
    }

    /// How many more zones must be emptied before `len` bytes can be appended.
    pub(super) fn count_to_empty(&self, len: u64) -> usize {
        let on_their_way = self.emptied.iter().chain(self.awaiting.iter().map(|it| &it.1));
        let count = self.missing_count(len);
        count - on_their_way.filter(|&&zone| zone < self.writable_count).take(count).count()
    }

    /// Places a replica at the head. The disk must [have room](Self::has_room) for it.
    pub(super) fn append(&mut self, id: ReplicaId, mut len: u64, name_len: u64) {
        let mut extents = Vec::new();
        while len > 0 {
            let mut head = self.head.take().unwrap_or_else(|| self.open_head());
            let part = len.min(self.zone_len - head.len);
            extents.push((head.zone as u64 * self.zone_len + head.len, part));
            len -= part;
            head.len += part;
            head.weight += if len == 0 { self.footprint(0, name_len) } else { 0 };
            self.head = Some(head).filter(|head| head.len.max(head.weight) < self.zone_len);
        }
        self.insert(id, &extents, None);
    }

    /// Moves the head to the next block, so that no later write touches the replicas before it.
    pub(super) fn align_head(&mut self) {
        if let Some(head) = &mut self.head {
            head.len = head.len.next_multiple_of(BLOCK_LEN);
            if head.len == self.zone_len {
                self.close_head();
            }
        }
    }

    /// Adds a replica of `len` bytes from an inventory. Returns false if that is impossible.
    pub(super) fn restore(
        &mut self,
        id: ReplicaId,
        extents: &[(u64, u64)],
        len: u64,
        checksum: u64,
    ) -> bool {
        let end = self.len;
        let add = |sum: u64, &(offset, len): &(u64, u64)| {
            offset.checked_add(len).filter(|&it| len > 0 && it <= end).and(sum.checked_add(len))
        };
        if len > end || extents.iter().try_fold(0, add) != Some(len) {
            return false;
        }
        self.insert(id, extents, Some(checksum));
        let is_overfull = self.parts(extents).any(|it| self.zones[it.0].used > self.zone_len);
        if is_overfull {
            self.remove(id);
        }
        !is_overfull
    }

    /// Returns the replica's length.
    pub(super) fn remove(&mut self, id: ReplicaId) -> u64 {
        let extents: Vec<_> = self.extents(id).collect();
        self.records.remove(&id);
        self.more_extents.remove(&id);
        for (zone, len) in self.parts(&extents) {
            self.zones[zone].used -= len;
            self.check_emptied(zone);
        }
        extents.iter().map(|extent| extent.1).sum()
    }

    /// Has the emptied zones wait until the holder has applied `batch`. Returns whether there are
    /// any.
    pub(super) fn await_batch(&mut self, batch: u64) -> bool {
        let emptied = mem::take(&mut self.emptied);
        self.awaiting.extend(emptied.iter().map(|&zone| (batch, zone)));
        !emptied.is_empty()
    }

    /// The holder has applied `count` log batches.
    pub(super) fn confirm(&mut self, count: u64) {
        let end = self.awaiting.partition_point(|&(batch, _)| batch <= count);
        self.free.extend(self.awaiting.drain(..end).map(|(_, zone)| zone));
    }

    /// The offset and the length of each extent of a replica.
    pub(super) fn extents(&self, id: ReplicaId) -> impl Iterator<Item = (u64, u64)> {
        let more = self.more_extents.get(&id).into_iter().flatten();
        self.records.get(&id).map(|record| record.extent).into_iter().chain(more.copied())
    }

    pub(super) fn checksum(&self, id: ReplicaId) -> Option<u64> {
        self.records.get(&id)?.checksum
    }

    pub(super) fn set_checksum(&mut self, id: ReplicaId, checksum: Option<u64>) {
        if let Some(record) = self.records.get_mut(&id) {
            record.checksum = checksum;
        }
    }

    /// The disk's replicas, in any order.
    pub(super) fn replicas(&self) -> impl ExactSizeIterator<Item = ReplicaId> {
        self.records.keys().copied()
    }

    pub(super) fn used_in(&self, zone: ZoneId) -> u64 {
        self.zones[zone].used
    }

    /// The zone's replicas, each once. If it has had more than `count`, only an even sample.
    pub(super) fn replicas_in(&self, zone: ZoneId, count: usize) -> Vec<ReplicaId> {
        let (start, placed) = (zone as u64 * self.zone_len, &self.zones[zone].replicas);
        let overlaps = |(offset, len)| offset < start + self.zone_len && start < offset + len;
        let sample = placed.iter().copied().step_by(placed.len().div_ceil(count).max(1));
        let mut replicas: Vec<_> = sample.filter(|&id| self.extents(id).any(overlaps)).collect();
        replicas.sort_unstable();
        replicas.dedup();
        replicas
    }

    /// The oldest of the zones that could be emptied, and up to `count` others from all over the
    /// disk.
    pub(super) fn sample(&mut self, count: u64) -> Vec<ZoneId> {
        let head = self.head.as_ref().map(|head| head.zone);
        let is_filled = |&zone: &ZoneId| self.zones[zone].used > 0 && Some(zone) != head;
        let oldest =
            (0..self.writable_count).filter(is_filled).min_by_key(|&it| self.zones[it].turn);
        let Some(oldest) = oldest else { return Vec::new() };
        // Fibonacci hashing spreads consecutive numbers evenly.
        let spread = |number: u64| number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> u32::BITS;
        let zone_of = |number| word((spread(number) * self.writable_count as u64) >> u32::BITS);
        let others = (self.clock..self.clock + count).map(zone_of).filter(is_filled);
        let sample = iter::once(oldest).chain(others).collect();
        self.clock += count;
        self.zones[oldest].turn = self.clock;
        sample
    }

    /// How many more zones than are free `len` bytes would need.
    fn missing_count(&self, len: u64) -> usize {
        let at_head = self.head.as_ref().map_or(0, |head| self.zone_len - head.len);
        let count = word(len.saturating_sub(at_head).div_ceil(self.zone_len));
        count - self.free.range(..self.writable_count).take(count).count()
    }

    /// Takes the lowest free zone, so that the holder's file grows no further than it must.
    fn open_head(&mut self) -> Head {
        let zone = self.free.pop_first().expect("the caller has checked for room");
        self.clock += 1;
        self.zones[zone].turn = self.clock;
        Head { zone, len: 0, weight: 0 }
    }

    fn close_head(&mut self) {
        if let Some(head) = self.head.take() {
            self.check_emptied(head.zone);
        }
    }

    fn check_emptied(&mut self, zone: ZoneId) {
        if self.zones[zone].used == 0 && self.head.as_ref().is_none_or(|head| head.zone != zone) {
            self.zones[zone].replicas = Vec::new();
            self.emptied.insert(zone);
        }
    }

    fn insert(&mut self, id: ReplicaId, extents: &[(u64, u64)], checksum: Option<u64>) {
        let Some((&extent, more)) = extents.split_first() else { return };
        self.records.insert(id, Record { extent, checksum });
        if !more.is_empty() {
            self.more_extents.insert(id, more.into());
        }
        for (zone, len) in self.parts(extents) {
            self.zones[zone].used += len;
            self.zones[zone].replicas.push(id);
            self.emptied.remove(&zone);
        }
    }

    /// Each zone that has a part of the extents, with the length of that part. An extent crosses
    /// zones only if the disk had another size when it was written.
    fn parts<'a>(
        &self,
        extents: &'a [(u64, u64)],
    ) -> impl Iterator<Item = (ZoneId, u64)> + use<'a> {
        let zone_len = self.zone_len;
        extents.iter().flat_map(move |&(start, len)| {
            (start / zone_len..(start + len).div_ceil(zone_len)).map(move |zone| {
                let end = (start + len).min((zone + 1) * zone_len);
                (word(zone), end - start.max(zone * zone_len))
            })
        })
    }
}
