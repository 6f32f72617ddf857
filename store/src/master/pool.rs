//! The segments, the replicas in them, and the order in which those would be evicted.

use super::{
    LineId, Time,
    history::{CLASS_COUNT, Use},
    objects::ObjectId,
    table::{Id, Table},
};
use crate::protocol::Mount;
use hashbrown::HashMap;
use kvferry_core::ranges::{HoleKey, Node, RangeId, Ranges};
use std::{collections::BTreeMap, iter};

const ALIGNMENT: u64 = 8;
const OLD: usize = 0;
const NEW: usize = 1;

pub(super) type SegmentId = Id<Segment>;
pub(super) type ReplicaId = Id<Replica>;

/// Names a queue: that of a class, or that of the soft-pinned replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rank(pub(super) u8);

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
    queues: [Links; CLASS_COUNT + 1],
}

/// The ends of a queue, or the neighbours in one.
type Links = [Option<ReplicaId>; 2];

pub(super) struct Replica {
    /// Gone if the segment was unmounted while an operation held this.
    pub(super) segment: Option<SegmentId>,
    pub(super) range: RangeId,
    /// Gone likewise.
    pub(super) object: Option<ObjectId>,
    pub(super) next_of_object: Option<ReplicaId>,
    pub(super) hold_count: u32,
    /// The queue that it is in, while it can be evicted.
    pub(super) rank: Option<Rank>,
    /// The fields of a [`Use`], which pack more tightly apart.
    class: u8,
    used_at: u64,
    links: Links,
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

impl Rank {
    #[expect(clippy::cast_possible_truncation, reason = "there are four classes")]
    pub(super) const SOFT_PINNED: Self = Self(CLASS_COUNT as u8);

    pub(super) fn all(is_soft_pinned: bool) -> impl Iterator<Item = Self> {
        (0..=Self::SOFT_PINNED.0)
            .map(Self)
            .filter(move |&it| (it == Self::SOFT_PINNED) == is_soft_pinned)
    }
}

impl Replica {
    pub(super) fn last_use(&self) -> Use {
        Use { class: self.class, at: self.used_at }
    }

    pub(super) fn set_last_use(&mut self, last: Use) {
        (self.class, self.used_at) = (last.class, last.at);
    }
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
            class: 0,
            used_at: 0,
            links: [None; 2],
        }))
    }

    /// `first` and the later replicas of its object.
    pub(super) fn chain(&self, first: Option<ReplicaId>) -> impl Iterator<Item = ReplicaId> {
        iter::successors(first, |&id| self.replicas[id].next_of_object)
    }

    /// Takes it from its object, and returns the next of that.
    pub(super) fn orphan(&mut self, id: ReplicaId) -> Option<ReplicaId> {
        self.requeue(id, None);
        self.replicas[id].object = None;
        let next = self.replicas[id].next_of_object.take();
        self.free_if_unused(id);
        next
    }

    pub(super) fn free_if_unused(&mut self, id: ReplicaId) {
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
        let oldest = self.segments[id].queues[usize::from(rank.0)][OLD];
        iter::successors(oldest, |&id| self.replicas[id].links[NEW])
    }

    /// Makes it the newest of `rank`, or takes it out of the queues.
    pub(super) fn requeue(&mut self, id: ReplicaId, rank: Option<Rank>) {
        self.relink(id, rank, NEW);
    }

    /// Moves it to the old end of its queue, if its last use is nearer to that.
    pub(super) fn sort_in(&mut self, id: ReplicaId) {
        let Replica { segment: Some(segment), rank: Some(rank), used_at, .. } = self.replicas[id]
        else {
            return;
        };
        let ends = [self.queue(segment, rank).next(), self.replicas[id].links[OLD]];
        let [to_oldest, to_newest] =
            ends.map(|end| end.map(|it| self.replicas[it].used_at.abs_diff(used_at)));
        if to_oldest < to_newest {
            self.relink(id, Some(rank), OLD);
        }
    }

    fn relink(&mut self, id: ReplicaId, rank: Option<Rank>, end: usize) {
        let Replica { segment: Some(segment), rank: old_rank, links, .. } = self.replicas[id]
        else {
            return;
        };
        let (queues, replicas) = (&mut self.segments[segment].queues, &mut self.replicas);
        if let Some(queue) = old_rank.map(|rank| &mut queues[usize::from(rank.0)]) {
            for (side, other) in [(OLD, NEW), (NEW, OLD)] {
                *links[side].map_or(&mut queue[side], |it| &mut replicas[it].links[other]) =
                    links[other];
            }
        }
        (replicas[id].rank, replicas[id].links) = (rank, [None; 2]);
        if let Some(queue) = rank.map(|rank| &mut queues[usize::from(rank.0)]) {
            let next = queue[end].replace(id);
            *next.map_or(&mut queue[1 - end], |it| &mut replicas[it].links[end]) = Some(id);
            replicas[id].links[1 - end] = next;
        }
    }
}
