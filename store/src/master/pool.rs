//! The segments, the replicas in them, and the order in which those would be evicted.

use super::{
    ConnectionId,
    drain::Drain,
    history::{CLASS_COUNT, Use},
    loading::Loading,
    members::Liveness,
    objects::ObjectId,
    rebuild::Progress,
    replica_log::ReplicaLog,
    table::{Id, Table},
};
use crate::protocol::{Mount, Place, Stamp, host_of};
use hashbrown::HashMap;
use kvferry_core::ranges::{HoleKey, Node, RangeId, Ranges};
use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    ops::Bound::{Excluded, Unbounded},
};

const ALIGNMENT: u64 = 8;
/// So that a replica's place is a small part of a message.
const PIECE_COUNT_MAX: usize = 1 << 16;
const OLD: usize = 0;
const NEW: usize = 1;

pub(super) type SegmentId = Id<Segment>;
pub(super) type ReplicaId = Id<Replica>;

/// Names a queue: that of a class, or that of the soft-pinned replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rank(pub(super) u8);

pub(super) struct Segment {
    pub(super) mount: Mount,
    /// None once it has closed.
    pub(super) connection: Option<ConnectionId>,
    pub(super) member: Stamp,
    pub(super) replica_log: ReplicaLog,
    pub(super) liveness: Liveness,
    pub(super) loading: Option<Loading>,
    pub(super) progress: Progress,
    pub(super) drain: Option<Drain>,
    /// For one that joined a full pool and is not full yet, the first turn that it may take.
    pub(super) next_turn: Option<u64>,
    is_present: bool,
    pub(super) used: u64,
    /// Each range is marked with the number of its replica.
    pub(super) ranges: Ranges<Vec<Node>, BTreeMap<HoleKey, RangeId>>,
    /// How often the fencing token of each fence index was revoked.
    pub(super) revocation_counts: HashMap<u32, u64>,
    /// By rank.
    queues: [Links; CLASS_COUNT + 1],
}

/// The ends of a queue, or the neighbours in one.
type Links = [Option<ReplicaId>; 2];

pub(super) struct Replica {
    /// Gone if the segment was unmounted while an operation held this.
    pub(super) segment: Option<SegmentId>,
    /// Its space, or the first piece of that.
    pub(super) range: RangeId,
    /// Gone likewise.
    pub(super) object: Option<ObjectId>,
    pub(super) next_of_object: Option<ReplicaId>,
    pub(super) hold_count: u32,
    /// Whether its holder was told of it.
    pub(super) is_logged: bool,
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
    /// For the few replicas that found no long enough hole, the other pieces by rising offset.
    more_ranges: HashMap<ReplicaId, Vec<RangeId>>,
    segments: Table<Segment>,
    present: BTreeSet<SegmentId>,
    /// All but those that were found full, and have had nothing freed since.
    pub(super) roomy: BTreeSet<SegmentId>,
    by_host: HashMap<String, Vec<SegmentId>>,
    capacity: u64,
    used: u64,
}

/// The space that an object of `len` bytes takes.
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

/// Those of `set` after `last`, and then the rest.
pub(super) fn in_turn(
    set: &BTreeSet<SegmentId>,
    last: Option<SegmentId>,
) -> impl Iterator<Item = SegmentId> {
    let later = set.range((last.map_or(Unbounded, Excluded), Unbounded));
    later.chain(set.iter().take_while(move |&&id| Some(id) <= last)).copied()
}

impl Segment {
    /// Whether its objects are shown.
    pub(super) fn is_present(&self) -> bool {
        self.is_present
    }

    pub(super) fn takes_objects(&self) -> bool {
        self.is_present && self.drain.is_none() && !self.mount.has_old_writer
    }

    /// The bytes of all its holes.
    pub(super) fn free_len(&self) -> u64 {
        (self.mount.len - self.used) / ALIGNMENT * ALIGNMENT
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

    pub(super) fn present_after(&self, last: Option<SegmentId>) -> impl Iterator<Item = SegmentId> {
        in_turn(&self.present, last)
    }

    pub(super) fn present_count(&self) -> usize {
        self.present.len()
    }

    pub(super) fn is_all_present(&self) -> bool {
        self.present.len() == self.segments.len()
    }

    pub(super) fn set_present(&mut self, id: SegmentId, is_present: bool) {
        self.segments[id].is_present = is_present;
        _ = if is_present { self.present.insert(id) } else { self.present.remove(&id) };
    }

    /// The segments of the host in `name`.
    pub(super) fn neighbours_of(&self, name: &str) -> &[SegmentId] {
        self.by_host.get(host_of(name)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn host_count(&self) -> usize {
        self.by_host.len()
    }

    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = SegmentId> {
        let neighbours = self.neighbours_of(name).iter().copied();
        neighbours.filter(move |&id| self.segments[id].mount.name == name)
    }

    /// It is not yet present.
    pub(super) fn mount(
        &mut self,
        mount: Mount,
        member: Stamp,
        connection: ConnectionId,
    ) -> SegmentId {
        let id = self.segments.next_id();
        self.capacity += mount.len;
        self.roomy.insert(id);
        self.by_host.entry_ref(host_of(&mount.name)).or_default().push(id);
        self.segments.insert(Segment {
            ranges: Ranges::new(mount.len),
            mount,
            connection: Some(connection),
            member,
            replica_log: ReplicaLog::default(),
            liveness: Liveness::default(),
            loading: None,
            progress: Progress::default(),
            drain: None,
            next_turn: None,
            is_present: false,
            used: 0,
            revocation_counts: HashMap::new(),
            queues: Default::default(),
        })
    }

    /// None of its replicas may have an object.
    pub(super) fn unmount(&mut self, id: SegmentId) -> Segment {
        for held in self.replicas_in(id) {
            self.replicas[held].segment = None;
            self.more_ranges.remove(&held);
        }
        self.present.remove(&id);
        self.roomy.remove(&id);
        let segment = self.segments.remove(id);
        let host = host_of(&segment.mount.name);
        self.by_host.get_mut(host).into_iter().for_each(|ids| ids.retain(|&it| it != id));
        if self.neighbours_of(&segment.mount.name).is_empty() {
            self.by_host.remove(host);
        }
        self.capacity -= segment.mount.len;
        self.used -= segment.used;
        segment
    }

    /// Where a replica starts in its segment.
    pub(super) fn offset(&self, segment: SegmentId, id: ReplicaId) -> u64 {
        self.segments[segment].ranges.span(self.replicas[id].range).start
    }

    /// The offset and the length of each piece of a replica.
    pub(super) fn space(
        &self,
        segment: SegmentId,
        id: ReplicaId,
    ) -> impl Iterator<Item = (u64, u64)> {
        let more = self.more_ranges.get(&id).into_iter().flatten();
        let ranges = iter::once(&self.replicas[id].range).chain(more);
        ranges.map(move |&it| self.segments[segment].ranges.span(it)).map(|it| (it.start, it.len))
    }

    pub(super) fn space_len(&self, segment: SegmentId, id: ReplicaId) -> u64 {
        self.space(segment, id).map(|piece| piece.1).sum()
    }

    pub(super) fn place(&self, segment: SegmentId, id: ReplicaId) -> Place {
        let start = self.segments[segment].mount.start;
        match self.more_ranges.contains_key(&id) {
            false => Place::Contiguous(start + self.offset(segment, id)),
            true => {
                Place::Extents(self.space(segment, id).map(|it| (start + it.0, it.1)).collect())
            }
        }
    }

    pub(super) fn is_present(&self, id: ReplicaId) -> bool {
        self.replicas[id].segment.is_some_and(|segment| self.segments[segment].is_present)
    }

    /// Each once.
    pub(super) fn replicas_in(&self, id: SegmentId) -> Vec<ReplicaId> {
        let mut replicas: Vec<_> = self.segments[id].ranges.owners().map(Id::from_number).collect();
        replicas.sort_unstable();
        replicas.dedup();
        replicas
    }

    /// A replica with no object, which the caller holds. It has pieces if no hole is long enough.
    pub(super) fn allocate(&mut self, segment: SegmentId, len: u64) -> Option<ReplicaId> {
        let (id, len) = (self.replicas.next_id(), padded(len));
        let range = self.take(segment, len, id).or_else(|| self.take_pieces(segment, len, id))?;
        Some(self.replicas.insert(Replica {
            segment: Some(segment),
            range,
            object: None,
            next_of_object: None,
            hold_count: 1,
            is_logged: false,
            rank: None,
            class: 0,
            used_at: 0,
            links: [None; 2],
        }))
    }

    /// Gives the replica one more piece, which must come to lie above its others.
    pub(super) fn extend(&mut self, segment: SegmentId, id: ReplicaId, len: u64) {
        let range = self.take(segment, len, id);
        self.more_ranges.entry(id).or_default().extend(range);
    }

    fn take(&mut self, segment: SegmentId, len: u64, owner: ReplicaId) -> Option<RangeId> {
        let range = self.segments[segment].ranges.allocate(len, owner.number()).ok()?;
        self.segments[segment].used += len;
        self.used += len;
        Some(range)
    }

    /// Takes the longest holes, and gives the lowest of them.
    fn take_pieces(&mut self, segment: SegmentId, mut len: u64, id: ReplicaId) -> Option<RangeId> {
        let mut pieces = Vec::new();
        while len > 0 {
            let hole = self.segments[segment].ranges.largest_free() / ALIGNMENT * ALIGNMENT;
            let may_go_on = hole > 0 && pieces.len() < PIECE_COUNT_MAX;
            let Some(piece) = may_go_on.then(|| self.take(segment, len.min(hole), id)).flatten()
            else {
                pieces.into_iter().for_each(|piece| self.free(segment, piece));
                return None;
            };
            pieces.push(piece);
            len -= len.min(hole);
        }
        pieces.sort_unstable_by_key(|&piece| self.segments[segment].ranges.span(piece).start);
        let (&first, more) = pieces.split_first()?;
        self.more_ranges.insert(id, more.into());
        Some(first)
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
            let more = (!self.more_ranges.is_empty()).then(|| self.more_ranges.remove(&id));
            iter::once(range).chain(more.flatten().into_iter().flatten()).for_each(|range| {
                self.free(segment, range);
            });
        }
    }

    fn free(&mut self, segment: SegmentId, range: RangeId) {
        let len = self.segments[segment].ranges.free(range).map_or(0, |span| span.len);
        self.segments[segment].used -= len;
        self.used -= len;
        self.roomy.insert(segment);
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
