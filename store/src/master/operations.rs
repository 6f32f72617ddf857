//! Reads and puts under way, and the space that they hold.
//!
//! A client that does not end its operation may only be frozen, and go on at any time. So the
//! operation's replicas stay held until their holders have cut off its fencing token.

use super::{
    Call, ConnectionId, State, Time,
    commit::Put,
    later,
    pool::{ReplicaId, SegmentId},
    table::{Id, Table},
};
use crate::protocol::{
    FENCE_COUNT, HolderInfo, LogRecord, Outcome, Placed, Placement, Refusal, Replica,
};
use hashbrown::{HashMap, HashSet};
use std::{mem, time::Duration};

/// Its id is its fence index.
#[derive(Default)]
pub(super) struct Operation {
    deadline: Time,
    /// How far a renewal moves the deadline.
    timeout: Duration,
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
    Fencing,
}

#[derive(Default)]
pub(super) struct Operations {
    all: Table<Operation>,
    by_connection: HashMap<ConnectionId, Id<Operation>>,
}

/// A placement and its operation, as they are put together.
#[derive(Default)]
pub(super) struct Draft {
    pub(super) placement: Placement,
    pub(super) operation: Operation,
    position_of: HashMap<SegmentId, u32>,
}

impl Operations {
    pub(super) fn overdue(&self, now: Time) -> Vec<ConnectionId> {
        let overdue = self.by_connection.iter().filter(|&(_, &id)| self.all[id].deadline < now);
        let mut connections: Vec<_> = overdue.map(|(&connection, _)| connection).collect();
        // The order of a hash map must not decide anything.
        connections.sort_unstable();
        connections
    }

    /// The fence indexes that `segment` has yet to cut off.
    pub(super) fn awaiting(&self, segment: SegmentId) -> Vec<u32> {
        let awaits = |it: &Operation| {
            matches!(it.purpose, Purpose::Fencing) && it.holders.contains(&Some(segment))
        };
        self.all.iter().filter(|(_, it)| awaits(it)).map(|(id, _)| id.number()).collect()
    }

    /// The segment is unmounted, and another may get its id.
    pub(super) fn forget(&mut self, segment: SegmentId) {
        for &id in self.by_connection.values() {
            self.all[id].holders.iter_mut().for_each(|it| _ = it.take_if(|it| *it == segment));
        }
    }

    pub(super) fn of(&self, connection: ConnectionId) -> Option<&Operation> {
        self.by_connection.get(&connection).map(|&id| &self.all[id])
    }

    pub(super) fn renew(&mut self, connection: ConnectionId, now: Time) {
        if let Some(operation) = self.by_connection.get(&connection).map(|&id| &mut self.all[id]) {
            operation.deadline = later(now, operation.timeout);
        }
    }

    pub(super) fn holders_of(&self, connection: ConnectionId) -> impl Iterator<Item = SegmentId> {
        self.of(connection).into_iter().flat_map(|it| &it.holders).flatten().copied()
    }

    /// The hashes of the keys whose values the connection's put replaces.
    pub(super) fn replaced_by(&self, connection: ConnectionId) -> &[u64] {
        match self.of(connection).map(|it| &it.purpose) {
            Some(Purpose::Put(put)) => &put.replaced,
            _ => &[],
        }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// The operation is no longer the connection's, but keeps its fence index until it is settled.
    pub(super) fn take(&mut self, connection: ConnectionId) -> Option<(Id<Operation>, Operation)> {
        self.by_connection.remove(&connection).map(|id| (id, mem::take(&mut self.all[id])))
    }
}

impl State {
    /// Ends whatever the connection had under way.
    pub(super) fn start_draft(&mut self, connection: ConnectionId) -> Outcome<Draft> {
        self.abandon(connection);
        self.turns.begin_round();
        if self.operations.len() < FENCE_COUNT as usize {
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

    /// The draft's placement, with the fencing tokens of `fence_index` or with none.
    pub(super) fn name_holders(&self, draft: &mut Draft, fence_index: Option<u32>) -> Placement {
        let name = |&id: &SegmentId| {
            let segment = self.pool.segment(id);
            let fencing_token = fence_index.map_or((0, 0), |fence_index| {
                let count = segment.revocation_counts.get(&fence_index).copied().unwrap_or(0);
                let word = segment.mount.fence_table_start.wrapping_add(8 * u64::from(fence_index));
                (word, segment.mount.fence_value.wrapping_add(count))
            });
            let (segment, engine) = (segment.mount.name.clone(), segment.mount.engine.clone());
            HolderInfo { segment, engine, fencing_token }
        };
        let holders: Vec<_> = draft.operation.holders.iter().flatten().map(name).collect();
        let has_others = holders.len() < self.pool.present_count();
        Placement { holders, has_others, ..mem::take(&mut draft.placement) }
    }

    /// Makes the draft the connection's operation, if it has bytes to move.
    pub(super) fn start(
        &mut self,
        connection: ConnectionId,
        mut draft: Draft,
        timeout: Duration,
    ) -> Placement {
        let placement = self.name_holders(&mut draft, Some(self.operations.all.next_id().number()));
        if placement.has_bytes_to_move() {
            let operation =
                Operation { deadline: later(self.now, timeout), timeout, ..draft.operation };
            self.operations.by_connection.insert(connection, self.operations.all.insert(operation));
        }
        Placement { timeout, ..placement }
    }

    /// Ends a read whose client is done with it.
    pub(super) fn release(&mut self, connection: ConnectionId, failed: &[u32]) {
        self.check_on_failed(connection, failed);
        if let Some((id, operation)) = self.operations.take(connection) {
            let is_write = !matches!(operation.purpose, Purpose::Read);
            self.settle(id, operation, |_| is_write);
        }
    }

    /// Gives the segments at the positions `failed`.
    pub(super) fn check_on_failed(
        &mut self,
        connection: ConnectionId,
        failed: &[u32],
    ) -> HashSet<SegmentId> {
        let holder = |&at: &u32| *self.operations.of(connection)?.holders.get(at as usize)?;
        let holders: Vec<_> = failed.iter().filter_map(holder).collect();
        holders.into_iter().inspect(|&segment| self.check_on(segment)).collect()
    }

    pub(super) fn abandon(&mut self, connection: ConnectionId) {
        if let Some((id, operation)) = self.operations.take(connection) {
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
        let mut rest = Operation { purpose: Purpose::Fencing, ..Operation::default() };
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
            self.record_at_once(segment, &LogRecord::Revoke(id.number()));
        }
        if is_put && !rest.holders.is_empty() {
            self.counters.record_one(Call::PutRevoke);
        }
        self.keep_if_awaited(id, rest);
    }

    pub(super) fn confirm_fenced(&mut self, segment: SegmentId, fence_index: u32) {
        let id = Id::from_number(fence_index);
        if self.operations.all.get(id).is_some_and(|it| matches!(it.purpose, Purpose::Fencing)) {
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
