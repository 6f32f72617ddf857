//! Reads and puts under way, and the room that they hold.
//!
//! A client that does not end its operation may only be frozen, and go on at any time. So the
//! operation's replicas stay held until their holders have cut off its permit.

use super::{
    Call, LineId, Order, State, Time,
    commit::Put,
    later,
    pool::{ReplicaId, SegmentId},
    table::{Id, Table},
};
use crate::protocol::{Holder, Outcome, Placed, Placement, Refusal, Reply, SLOT_COUNT};
use hashbrown::HashMap;
use std::{mem, time::Duration};

/// Its id is its slot.
#[derive(Default)]
pub(super) struct Operation {
    deadline: Time,
    pub(super) held: Vec<ReplicaId>,
    /// In the order of its placement. Once it is abandoned, those that have yet to cut it off.
    pub(super) holders: Vec<SegmentId>,
    pub(super) put: Option<Put>,
    is_abandoned: bool,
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
        let awaits = |it: &Operation| it.is_abandoned && it.holders.contains(&segment);
        self.all.iter().filter(|(_, it)| awaits(it)).map(|(id, _)| id.number()).collect()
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
        let locate = |id| {
            let replica = &self.pool.replicas[id];
            let (id, holders) = (replica.segment?, &mut draft.operation.holders);
            let position = *draft.position_of.entry(id).or_insert_with(|| {
                holders.push(id);
                u32::try_from(holders.len() - 1).unwrap_or(u32::MAX)
            });
            let segment = self.pool.segment(id);
            Some((position, segment.mount.start + segment.ranges.span(replica.range).start))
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
        let holders = draft.operation.holders.iter().map(name).collect();
        Placement { holders, ..mem::take(&mut draft.placement) }
    }

    /// Makes the draft the line's operation, if it has bytes to move.
    pub(super) fn start(&mut self, line: LineId, mut draft: Draft, timeout: Duration) -> Placement {
        let lens = draft.placement.objects.iter().flatten();
        let lens = lens.map(|object| object.len.saturating_mul(object.replicas.len() as u64));
        let lease = timeout.saturating_add(Duration::from_nanos(lens.fold(0, u64::saturating_add)));
        let placement = self.name_holders(&mut draft, Some(self.operations.all.next_id().number()));
        if placement.has_bytes_to_move() {
            let operation = Operation { deadline: later(self.now, lease), ..draft.operation };
            self.operations.by_line.insert(line, self.operations.all.insert(operation));
        }
        Placement { lease, ..placement }
    }

    /// Ends a read whose client is done with it.
    pub(super) fn release(&mut self, line: LineId) {
        if let Some((id, operation)) = self.operations.take(line) {
            let is_put = operation.put.is_some();
            self.settle(id, operation, |_| is_put);
        }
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
        let mut rest = Operation { is_abandoned: true, ..Operation::default() };
        // A prefix's later blocks are of no use without the earlier, so they are evicted first.
        for replica in operation.held.into_iter().rev() {
            match self.pool.replicas[replica].segment.filter(|&segment| may_go_on(segment)) {
                Some(segment) => {
                    operation.put.iter().for_each(|_| self.drop_replica(replica));
                    rest.held.push(replica);
                    rest.holders.push(segment);
                }
                None => self.let_go(replica),
            }
        }
        rest.holders.sort_unstable();
        rest.holders.dedup();
        for &segment in &rest.holders {
            let segment = self.pool.segment_mut(segment);
            *segment.revocation_counts.entry(id.number()).or_default() += 1;
            self.orders.push((segment.line, Order::Send(Reply::Revoke(vec![id.number()]))));
        }
        if operation.put.is_some() && !rest.holders.is_empty() {
            self.counters.note(Call::PutRevoke, &Reply::Done);
        }
        self.keep_if_awaited(id, rest);
    }

    pub(super) fn confirm_cut(&mut self, segment: SegmentId, slot: u32) {
        let id = Id::from_number(slot);
        if self.operations.all.get(id).is_some_and(|operation| operation.is_abandoned) {
            let mut rest = mem::take(&mut self.operations.all[id]);
            rest.holders.retain(|&holder| holder != segment);
            rest.held.retain(|&replica| {
                let is_there = self.pool.replicas[replica].segment == Some(segment);
                is_there.then(|| self.let_go(replica)).is_none()
            });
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
