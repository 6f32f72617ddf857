//! Reads and puts under way, and the room that they hold.
//!
//! A client that does not end its operation may only be frozen, and go on at any time. So the
//! operation's replicas stay held until their holders have cut off its permit.

use super::{
    Call, LineId, State, Time,
    commit::Put,
    later,
    pool::{ReplicaId, SegmentId},
    table::{Id, Table},
};
use crate::protocol::{Holder, Note, Outcome, Placed, Placement, Refusal, Replica, SLOT_COUNT};
use hashbrown::{HashMap, HashSet};
use std::{mem, time::Duration};

/// Its id is its slot.
#[derive(Default)]
pub(super) struct Operation {
    deadline: Time,
    /// How far a renewal moves the deadline.
    lease: Duration,
    pub(super) held: Vec<ReplicaId>,
    /// In the order of its placement, with none for one that was unmounted since.
    holders: Vec<Option<SegmentId>>,
    pub(super) purpose: Purpose,
}

#[derive(Default)]
pub(super) enum Purpose {
    #[default]
    Read,
    Put(Put),
    /// It holds pairs: a source, and its copy.
    Copy,
    /// It is abandoned, and its holders are those that have yet to cut it off. What it holds is in
    /// the order of the segments.
    CutOff,
}

#[derive(Default)]
pub(super) struct Operations {
    all: Table<Operation>,
    by_line: HashMap<LineId, Id<Operation>>,
}

/// A placement and its operation, as they are put together.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) placement: Placement,
    pub(super) operation: Operation,
    position_of: HashMap<SegmentId, u32>,
}

impl Operations {
    pub(super) fn overdue(&self, now: Time) -> Vec<LineId> {
        let overdue = self.by_line.iter().filter(|&(_, &id)| self.all[id].deadline < now);
        let mut lines: Vec<_> = overdue.map(|(&line, _)| line).collect();
        // The order of a hash map must not decide anything.
        lines.sort_unstable();
        lines
    }

    /// The slots that `segment` has yet to cut off.
    pub(super) fn awaiting(&self, segment: SegmentId) -> Vec<u32> {
        let awaits = |it: &Operation| {
            matches!(it.purpose, Purpose::CutOff) && it.holders.contains(&Some(segment))
        };
        self.all.iter().filter(|(_, it)| awaits(it)).map(|(id, _)| id.number()).collect()
    }

    /// The segment is unmounted, and another may get its id.
    pub(super) fn forget(&mut self, segment: SegmentId) {
        for &id in self.by_line.values() {
            self.all[id].holders.iter_mut().for_each(|it| _ = it.take_if(|it| *it == segment));
        }
    }

    pub(super) fn of(&self, line: LineId) -> Option<&Operation> {
        self.by_line.get(&line).map(|&id| &self.all[id])
    }

    pub(super) fn renew(&mut self, line: LineId, now: Time) {
        if let Some(operation) = self.by_line.get(&line).map(|&id| &mut self.all[id]) {
            operation.deadline = later(now, operation.lease);
        }
    }

    pub(super) fn holders_of(&self, line: LineId) -> impl Iterator<Item = SegmentId> {
        self.of(line).into_iter().flat_map(|it| &it.holders).flatten().copied()
    }

    /// The hashes of the keys whose values the line's put replaces.
    pub(super) fn replaced_by(&self, line: LineId) -> &[u64] {
        match self.of(line).map(|it| &it.purpose) {
            Some(Purpose::Put(put)) => &put.replaced,
            _ => &[],
        }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// The operation is no longer the line's, but keeps its slot until it is settled.
    pub(super) fn take(&mut self, line: LineId) -> Option<(Id<Operation>, Operation)> {
        self.by_line.remove(&line).map(|id| (id, mem::take(&mut self.all[id])))
    }
}

impl State {
    /// Ends whatever the line had under way.
    pub(super) fn start_draft(&mut self, line: LineId) -> Outcome<Draft> {
        self.abandon(line);
        self.turns.begin_round();
        if self.operations.len() < SLOT_COUNT as usize {
            Ok(Draft::default())
        } else {
            Err(Refusal::Busy)
        }
    }

    /// Tells where an object of `len` bytes has `replicas`.
    pub(super) fn place_in(
        &self,
        draft: &mut Draft,
        len: u64,
        replicas: impl Iterator<Item = ReplicaId>,
    ) -> Placed {
        let locate = |replica| {
            let (id, holders) =
                (self.pool.replicas[replica].segment?, &mut draft.operation.holders);
            let position = *draft.position_of.entry(id).or_insert_with(|| {
                holders.push(Some(id));
                u32::try_from(holders.len() - 1).unwrap_or(u32::MAX)
            });
            Some(Replica { holder: position, place: Some(self.pool.place(id, replica)) })
        };
        Placed { len, replicas: replicas.filter_map(locate).collect() }
    }

    /// The draft's placement, with the permits of `slot` or with none.
    pub(super) fn name_holders(&self, draft: &mut Draft, slot: Option<u32>) -> Placement {
        let name = |&id: &SegmentId| {
            let segment = self.pool.segment(id);
            let permit = slot.map_or((0, 0), |slot| {
                let count = segment.revocation_counts.get(&slot).copied().unwrap_or(0);
                let word = segment.mount.table_start.wrapping_add(8 * u64::from(slot));
                (word, segment.mount.permit_value.wrapping_add(count))
            });
            let (segment, engine) = (segment.mount.name.clone(), segment.mount.engine.clone());
            Holder { segment, engine, permit }
        };
        let holders: Vec<_> = draft.operation.holders.iter().flatten().map(name).collect();
        let has_others = holders.len() < self.pool.present_count();
        Placement { holders, has_others, ..mem::take(&mut draft.placement) }
    }

    /// Makes the draft the line's operation, if it has bytes to move.
    pub(super) fn start(&mut self, line: LineId, mut draft: Draft, lease: Duration) -> Placement {
        let placement = self.name_holders(&mut draft, Some(self.operations.all.next_id().number()));
        if placement.has_bytes_to_move() {
            let operation =
                Operation { deadline: later(self.now, lease), lease, ..draft.operation };
            self.operations.by_line.insert(line, self.operations.all.insert(operation));
        }
        Placement { lease, ..placement }
    }

    /// Ends a read whose client is done with it.
    pub(super) fn release(&mut self, line: LineId, failed: &[u32]) {
        self.check_on_failed(line, failed);
        if let Some((id, operation)) = self.operations.take(line) {
            let is_write = !matches!(operation.purpose, Purpose::Read);
            self.settle(id, operation, |_| is_write);
        }
    }

    /// Gives the segments at the positions `failed`.
    pub(super) fn check_on_failed(&mut self, line: LineId, failed: &[u32]) -> HashSet<SegmentId> {
        let holder = |&at: &u32| *self.operations.of(line)?.holders.get(at as usize)?;
        let holders: Vec<_> = failed.iter().filter_map(holder).collect();
        holders.into_iter().inspect(|&segment| self.check_on(segment)).collect()
    }

    pub(super) fn abandon(&mut self, line: LineId) {
        if let Some((id, operation)) = self.operations.take(line) {
            self.settle(id, operation, |_| true);
        }
    }

    /// Lets go of an operation's replicas, but for those in segments where it `may_go_on`. There,
    /// a put's are given up, and the holder is told to cut it off.
    pub(super) fn settle(
        &mut self,
        id: Id<Operation>,
        operation: Operation,
        may_go_on: impl Fn(SegmentId) -> bool,
    ) {
        let mut rest = Operation { purpose: Purpose::CutOff, ..Operation::default() };
        let is_put = matches!(operation.purpose, Purpose::Put(_));
        // A prefix's later blocks are of no use without the earlier, so they are evicted first.
        for replica in operation.held.into_iter().rev() {
            match self.pool.replicas[replica].segment.filter(|&segment| may_go_on(segment)) {
                Some(segment) => {
                    is_put.then(|| self.drop_replica(replica));
                    rest.held.push(replica);
                    rest.holders.push(Some(segment));
                }
                None => self.let_go(replica),
            }
        }
        rest.held.sort_by_key(|&replica| self.pool.replicas[replica].segment);
        rest.holders.sort_unstable();
        rest.holders.dedup();
        for &segment in rest.holders.iter().flatten() {
            *self.pool.segment_mut(segment).revocation_counts.entry(id.number()).or_default() += 1;
            self.note_at_once(segment, &Note::Revoke(id.number()));
        }
        if is_put && !rest.holders.is_empty() {
            self.counters.note_one(Call::PutRevoke);
        }
        self.keep_if_awaited(id, rest);
    }

    pub(super) fn confirm_cut(&mut self, segment: SegmentId, slot: u32) {
        let id = Id::from_number(slot);
        if self.operations.all.get(id).is_some_and(|it| matches!(it.purpose, Purpose::CutOff)) {
            let mut rest = mem::take(&mut self.operations.all[id]);
            rest.holders.retain(|&holder| holder != Some(segment));
            let place = |&replica: &ReplicaId| self.pool.replicas[replica].segment;
            let start = rest.held.partition_point(|it| place(it) < Some(segment));
            let end = rest.held.partition_point(|it| place(it) <= Some(segment));
            rest.held.drain(start..end).for_each(|replica| self.let_go(replica));
            self.keep_if_awaited(id, rest);
        }
    }

    fn keep_if_awaited(&mut self, id: Id<Operation>, rest: Operation) {
        if rest.holders.is_empty() {
            self.operations.all.remove(id);
        } else {
            self.operations.all[id] = rest;
        }
    }
}
