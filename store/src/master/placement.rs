//! Choosing the segment for a new replica. Segments take turns.

use super::{
    objects::GroupId,
    pool::{Pool, Segment, SegmentId},
    queues::Protection,
};
use std::collections::BTreeMap;

/// How many segments are compared for an eviction, so that a large pool is no slower.
pub(super) const SAMPLE_COUNT: usize = 8;
/// In a larger pool, this many replicas in a row of one put go to the same few segments. Each
/// further segment would cost a transfer, and in a full pool a round trip from the master.
const ROUND_LEN: usize = 8 * SAMPLE_COUNT;
/// A segment that joins a full pool takes this many times its share of the writes, up to a half.
const NEWCOMER_SHARES: u64 = 4;

/// A holder's memory divided by this is kept for loads from its disk.
pub(super) const LOAD_PARTS: u64 = 4;

/// What one new replica needs of its segment.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    pub(super) len: u64,
    pub(super) preferred: &'a [SegmentId],
    /// The segments that have a replica of the object already, or that the writer avoids.
    pub(super) excluded: &'a [SegmentId],
    /// The object's own group, which is not evicted as a whole.
    pub(super) group: Option<GroupId>,
    pub(super) may_evict: bool,
    pub(super) patience: Patience,
    /// Whether the replica can never be evicted until a disk has it.
    pub(super) is_durable: bool,
}

/// How far a new replica gives way to a disk that is behind with its writes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// It does not wait.
    None,
    /// A load's patience: it evicts nothing that the disk has yet to write.
    OfLoad,
    /// A put's patience: as a load's, and it also keeps unwritten replicas from filling the part of
    /// memory that is kept for loads.
    OfPut,
}

#[derive(Default)]
pub(super) struct RoundRobin {
    /// Each replica takes one turn.
    turn: u64,
    cursor: Cursor,
    round_start: Cursor,
    /// How many replicas the present round has placed.
    round_len: usize,
    /// The segments that joined a full pool and are not yet full, each with its next turn.
    newcomers: BTreeMap<SegmentId, u64>,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    last_with_hole: Option<SegmentId>,
    last_sampled: Option<SegmentId>,
}

impl Need<'_> {
    /// Whether the segment could take the replica, given enough free space.
    pub(super) fn allows(&self, id: SegmentId, segment: &Segment) -> bool {
        let fits = segment.mount.len >= self.len
            && (segment.sibling.is_none() || self.leaves_room_for_loads(segment));
        segment.takes_objects() && fits && !self.excluded.contains(&id)
    }

    /// Objects on a disk can be read only through memory, so pins must never take all of that.
    fn leaves_room_for_loads(&self, segment: &Segment) -> bool {
        let Segment { ref mount, unwritten_len, pinned_len, load_len_max, .. } = *segment;
        let len_max = mount.len - mount.len / LOAD_PARTS;
        let fits = |len, len_max| len == 0 || len + self.len <= len_max;
        (self.patience != Patience::OfPut || fits(unwritten_len, len_max))
            && (!self.is_durable
                || fits(pinned_len, len_max.min(mount.len.saturating_sub(load_len_max))))
    }

    /// Whether the need may evict the segment's replicas that have this protection.
    pub(super) fn may_take(&self, segment: &Segment, protection: Protection) -> bool {
        self.patience == Patience::None
            || segment.unwritten_len == 0
            || protection == Protection::None
    }

    pub(super) fn fits_hole(&self, id: SegmentId, segment: &Segment) -> bool {
        self.allows(id, segment) && segment.ranges.largest_free() >= self.len
    }
}

impl RoundRobin {
    /// Paces a new segment if the pool is full, since it would draw every write and then every
    /// read.
    pub(super) fn add_segment(&mut self, pool: &Pool, id: SegmentId) {
        if pool.used() > (pool.capacity() - pool[id].mount.len) / 4 * 3 {
            self.newcomers.insert(id, self.turn);
        }
    }

    pub(super) fn remove_segment(&mut self, id: SegmentId) {
        self.newcomers.remove(&id);
    }

    pub(super) fn begin_round(&mut self) {
        self.round_start = self.cursor;
        self.round_len = 0;
    }

    /// In a large pool, winds the cursor back so that the round stays on the same segments.
    pub(super) fn begin_turn(&mut self, pool: &Pool) {
        self.turn += 1;
        if pool.present_count() <= SAMPLE_COUNT {
            return;
        }
        if self.round_len == ROUND_LEN {
            self.begin_round();
        }
        self.cursor.last_sampled = self.round_start.last_sampled;
        if self.round_len.is_multiple_of(SAMPLE_COUNT) {
            self.cursor.last_with_hole = self.round_start.last_with_hole;
        }
        self.round_len += 1;
    }

    /// The segment `id` is about to get a replica of `len` bytes.
    pub(super) fn end_turn(&mut self, pool: &Pool, id: SegmentId, len: u64) {
        let Some(next_turn) = self.newcomers.get_mut(&id) else { return };
        *next_turn = self.turn + (pool.present_count() as u64 / NEWCOMER_SHARES).max(2);
        if pool[id].ranges.largest_free() / 2 < len {
            self.newcomers.remove(&id);
        }
    }

    pub(super) fn next_hole(&mut self, pool: &mut Pool, need: Need<'_>) -> Option<SegmentId> {
        let suitable = |id, segment: &Segment| need.fits_hole(id, segment) && self.has_turn(id);
        let found = pool.next_not_full(self.cursor.last_with_hole, need.len, suitable)?;
        self.cursor.last_with_hole = Some(found);
        Some(found)
    }

    /// The next few segments that could take the replica, and the preferred ones that could.
    pub(super) fn candidates(&mut self, pool: &Pool, need: Need<'_>) -> Vec<SegmentId> {
        let allows = |id| need.allows(id, &pool[id]);
        let mut sample = self.sample(pool, |this, id| allows(id) && this.has_turn(id));
        let preferred = need.preferred.iter().filter(|&&id| allows(id) && !sample.contains(&id));
        sample.extend(preferred.collect::<Vec<_>>());
        sample
    }

    /// The next few present segments that are `usable`.
    pub(super) fn sample(
        &mut self,
        pool: &Pool,
        usable: impl Fn(&Self, SegmentId) -> bool,
    ) -> Vec<SegmentId> {
        let next = pool.present_after(self.cursor.last_sampled).filter(|&id| usable(self, id));
        let mut sample = Vec::with_capacity(SAMPLE_COUNT);
        sample.extend(next.take(SAMPLE_COUNT));
        self.cursor.last_sampled = sample.last().copied();
        sample
    }

    fn has_turn(&self, id: SegmentId) -> bool {
        self.newcomers.get(&id).is_none_or(|&next_turn| next_turn <= self.turn)
    }
}
