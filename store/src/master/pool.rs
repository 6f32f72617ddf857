//! The segments, the replicas in them, and the order in which those would be evicted.

use super::{
    LineId, Time,
    objects::ObjectId,
    table::{Id, Table},
};
use crate::protocol::Mount;
use hashbrown::HashMap;
use kvferry_core::ranges::{HoleKey, Node, RangeId, Ranges};
use std::{collections::BTreeMap, iter};

const ALIGNMENT: u64 = 8;

pub(super) type SegmentId = Id<Segment>;
pub(super) type ReplicaId = Id<Replica>;

/// Replicas of a lower rank are evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Ordinary,
    SoftPinned,
}

pub(super) struct Segment {
    pub(super) mount: Mount,
    pub(super) line: LineId,
    pub(super) heard_at: Time,
    pub(super) used: u64,
    /// Each range is marked with the number of its replica.
    pub(super) ranges: Ranges<Vec<Node>, BTreeMap<HoleKey, RangeId>>,
    /// How often the permit of each slot was revoked.
    pub(super) revocation_counts: HashMap<u32, u64>,
    /// By rank.
    queues: [Queue; 2],
}

#[derive(Clone, Copy, Default)]
struct Queue {
    oldest: Option<ReplicaId>,
    newest: Option<ReplicaId>,
}

pub(super) struct Replica {
    /// Gone if the segment was unmounted while an operation held this.
    pub(super) segment: Option<SegmentId>,
    pub(super) range: RangeId,
    /// Gone likewise.
    pub(super) object: Option<ObjectId>,
    pub(super) next_of_object: Option<ReplicaId>,
    pub(super) hold_count: u32,
    /// The queue that it is in, and since when.
    pub(super) rank: Option<Rank>,
    pub(super) used_at: Time,
    older: Option<ReplicaId>,
    newer: Option<ReplicaId>,
}

#[derive(Default)]
pub(super) struct Pool {
    pub(super) replicas: Table<Replica>,
    segments: Table<Segment>,
    capacity: u64,
    used: u64,
}

/// The room that an object of `len` bytes takes.
pub(super) fn padded(len: u64) -> u64 {
    len.checked_next_multiple_of(ALIGNMENT).unwrap_or(len)
}

impl Pool {
    pub(super) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(super) fn used(&self) -> u64 {
        self.used
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = (SegmentId, &Segment)> + Clone {
        self.segments.iter()
    }

    pub(super) fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id]
    }

    pub(super) fn segment_mut(&mut self, id: SegmentId) -> &mut Segment {
        &mut self.segments[id]
    }

    pub(super) fn mount(&mut self, mount: Mount, line: LineId, now: Time) -> SegmentId {
        self.capacity += mount.len;
        self.segments.insert(Segment {
            ranges: Ranges::new(mount.len),
            mount,
            line,
            heard_at: now,
            used: 0,
            revocation_counts: HashMap::new(),
            queues: Default::default(),
        })
    }

    /// None of its replicas may have an object.
    pub(super) fn unmount(&mut self, id: SegmentId) {
        for held in self.replicas_in(id) {
            self.replicas[held].segment = None;
        }
        let segment = self.segments.remove(id);
        self.capacity -= segment.mount.len;
        self.used -= segment.used;
    }

    pub(super) fn replicas_in(&self, id: SegmentId) -> Vec<ReplicaId> {
        self.segments[id].ranges.owners().map(Id::from_number).collect()
    }

    /// A replica with no object, which the caller holds.
    pub(super) fn allocate(&mut self, id: SegmentId, len: u64) -> Option<ReplicaId> {
        let (segment, len) = (&mut self.segments[id], padded(len));
        let range = segment.ranges.allocate(len, self.replicas.next_id().number()).ok()?;
        segment.used += len;
        self.used += len;
        Some(self.replicas.insert(Replica {
            segment: Some(id),
            range,
            object: None,
            next_of_object: None,
            hold_count: 1,
            rank: None,
            used_at: 0,
            older: None,
            newer: None,
        }))
    }

    /// `first` and the later replicas of its object.
    pub(super) fn chain(&self, first: Option<ReplicaId>) -> impl Iterator<Item = ReplicaId> {
        iter::successors(first, |&id| self.replicas[id].next_of_object)
    }

    pub(super) fn let_go(&mut self, id: ReplicaId) {
        self.replicas[id].hold_count -= 1;
        self.free_if_unused(id);
    }

    /// Takes it from its object, and returns the next of that.
    pub(super) fn orphan(&mut self, id: ReplicaId) -> Option<ReplicaId> {
        self.requeue(id, None, 0);
        self.replicas[id].object = None;
        let next = self.replicas[id].next_of_object.take();
        self.free_if_unused(id);
        next
    }

    fn free_if_unused(&mut self, id: ReplicaId) {
        if self.replicas[id].object.is_none()
            && self.replicas[id].hold_count == 0
            && let Replica { segment: Some(segment), range, .. } = self.replicas.remove(id)
        {
            let len = self.segments[segment].ranges.free(range).map_or(0, |span| span.len);
            self.segments[segment].used -= len;
            self.used -= len;
        }
    }

    /// The segment's replicas of `rank`, the longest unused first.
    pub(super) fn queue(&self, id: SegmentId, rank: Rank) -> impl Iterator<Item = ReplicaId> {
        let oldest = self.segments[id].queues[rank as usize].oldest;
        iter::successors(oldest, |&id| self.replicas[id].newer)
    }

    /// Makes it the newest of `rank`, or takes it out of the queues.
    pub(super) fn requeue(&mut self, id: ReplicaId, rank: Option<Rank>, now: Time) {
        let Replica { segment, rank: old_rank, older, newer, .. } = self.replicas[id];
        let Some(segment) = segment else { return };
        let (queues, replicas) = (&mut self.segments[segment].queues, &mut self.replicas);
        if let Some(queue) = old_rank.map(|rank| &mut queues[rank as usize]) {
            *older.map_or(&mut queue.oldest, |id| &mut replicas[id].newer) = newer;
            *newer.map_or(&mut queue.newest, |id| &mut replicas[id].older) = older;
        }
        let older = rank.map(|rank| &mut queues[rank as usize]).and_then(|queue| {
            *queue.newest.map_or(&mut queue.oldest, |id| &mut replicas[id].newer) = Some(id);
            queue.newest.replace(id)
        });
        replicas[id] = Replica { rank, used_at: now, older, newer: None, ..replicas[id] };
    }
}
