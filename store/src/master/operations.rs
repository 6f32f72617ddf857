//! Reads, puts and copies under way, and their fencing tokens.
//!
//! A client that does not end its operation may only be frozen, and go on at any time. So the
//! operation keeps its references to replicas until their holders have fenced it.

use super::{
    ConnectionId, Time, later,
    pool::{Pool, ReplicaId, SegmentId},
    table::{Id, Table},
};
use crate::protocol::{
    FENCING_TOKEN_COUNT, HolderInfo, Indirect, Outcome, Placed, Placement, Replica, Role, SoftPin,
    Stamp,
};
use hashbrown::{HashMap, HashSet};
use std::{collections::BTreeMap, mem, time::Duration};

/// The number of an operation's id is its token index.
pub(super) type OperationId = Id<Operation>;
/// The segments that failed an operation.
pub(super) type Failed = HashSet<SegmentId>;

#[derive(Default)]
pub(super) struct Operation {
    deadline: Time,
    /// How far a renewal moves the deadline.
    timeout: Duration,
    /// The operation has a reference to each.
    pub(super) replicas: Vec<ReplicaId>,
    /// The segment of each of the placement's holders, or `None` if it is unmounted since.
    segments: Vec<Option<SegmentId>>,
    pub(super) kind: Kind,
    /// Names a put session, or a read that may have indirect replicas.
    stamp: Option<Stamp>,
}

#[derive(Default)]
pub(super) enum Kind {
    #[default]
    Read,
    /// A read all of whose replicas are indirect, so that one can be exchanged for another.
    IndirectRead,
    Put(Put),
    Session(Box<Session>),
    /// The replicas are pairs of a source and its copy.
    Copy,
    /// The replicas are pairs, as in a copy.
    DiskJob(Role),
    /// An abandoned operation, which its segments have yet to fence. The replicas are sorted by
    /// segment.
    Fencing,
}

/// What the first phase of a put leaves for the second.
#[derive(Clone)]
pub(super) struct Put {
    /// For each object, how many of the operation's replicas are its own.
    pub(super) replica_counts: Vec<usize>,
    pub(super) soft_pin: SoftPin,
    /// The hashes of the put's keys, if it replaces their values.
    pub(super) replaced: Vec<u64>,
    /// Whether the put succeeds only once its objects would outlast the master.
    pub(super) is_durable: bool,
}

/// A put whose objects are committed or revoked separately.
pub(super) struct Session {
    put: Put,
    /// For each object, where its replicas start among the operation's. Then their end.
    starts: Vec<usize>,
    /// The replicas that have become another put's.
    split: HashSet<ReplicaId>,
}

/// Puts together a placement, and the operation that will move its bytes.
#[derive(Default)]
pub(super) struct PlacementBuilder {
    objects: Vec<Outcome<Placed>>,
    replicas: Vec<ReplicaId>,
    segments: Vec<Option<SegmentId>>,
    positions: HashMap<SegmentId, u32>,
    /// Names a put session, or a read that may have indirect replicas.
    pub(super) stamp: Option<Stamp>,
}

#[derive(Default)]
pub(super) struct Operations {
    all: Table<Operation>,
    by_connection: HashMap<ConnectionId, OperationId>,
    by_stamp: BTreeMap<Stamp, OperationId>,
    /// How often each segment's fencing token at each token index was revoked.
    revocation_counts: HashMap<(SegmentId, OperationId), u64>,
}

impl Put {
    pub(super) fn replaces(&self) -> bool {
        !self.replaced.is_empty()
    }
}

impl Session {
    pub(super) fn new(put: Put) -> Self {
        let mut starts = vec![0];
        put.replica_counts.iter().for_each(|count| starts.push(starts[starts.len() - 1] + count));
        Self { put, starts, split: HashSet::new() }
    }

    pub(super) fn has_split(&self, replica: ReplicaId) -> bool {
        self.split.contains(&replica)
    }

    pub(super) fn is_all_split(&self) -> bool {
        self.starts.last() == Some(&self.split.len())
    }
}

impl PlacementBuilder {
    /// Hands the caller's references to the operation.
    pub(super) fn keep(&mut self, replicas: impl IntoIterator<Item = ReplicaId>) {
        self.replicas.extend(replicas);
    }

    pub(super) fn kept(&self) -> &[ReplicaId] {
        &self.replicas
    }

    /// Describes an object of `len` bytes, and adds the holders of its `replicas` to the placement.
    pub(super) fn place(
        &mut self,
        pool: &Pool,
        len: u64,
        replicas: impl Iterator<Item = ReplicaId>,
    ) -> Placed {
        let locate = |replica: ReplicaId| {
            let segment = pool[replica].segment?;
            let indirect =
                pool[segment].is_disk().then_some(Indirect { position: 0, is_on_disk: true });
            let place = indirect.is_none().then(|| pool.place(segment, replica));
            Some(Replica { holder: self.position_of(segment), place, indirect })
        };
        Placed { len, replicas: replicas.filter_map(locate).collect() }
    }

    /// Adds a replica to a read, which the caller must give a reference to it. One on disk is
    /// always indirect.
    pub(super) fn read(
        &mut self,
        pool: &Pool,
        id: ReplicaId,
        is_indirect: bool,
    ) -> Option<Replica> {
        let (segment, position) = (pool[id].segment?, self.replicas.len().try_into().ok()?);
        let is_on_disk = pool[segment].is_disk();
        let indirect = (is_indirect || is_on_disk).then_some(Indirect { position, is_on_disk });
        let place = indirect.is_none().then(|| pool.place(segment, id));
        self.replicas.push(id);
        Some(Replica { holder: self.position_of(segment), place, indirect })
    }

    /// Adds a source and its copy to a disk's job, and takes over the caller's references to them.
    pub(super) fn push_pair(&mut self, pool: &Pool, len: u64, pair: [ReplicaId; 2]) {
        let locate = |replica: ReplicaId| {
            let segment = pool[replica].segment?;
            let place = Some(pool.place(segment, replica));
            Some(Replica { holder: self.position_of(segment), place, indirect: None })
        };
        let replicas = pair.into_iter().filter_map(locate).collect();
        self.push(Ok(Placed { len, replicas }));
        self.keep(pair);
    }

    /// The segment's position among the placement's holders, to which it is added if need be.
    pub(super) fn position_of(&mut self, segment: SegmentId) -> u32 {
        *self.positions.entry(segment).or_insert_with(|| {
            self.segments.push(Some(segment));
            u32::try_from(self.segments.len() - 1).unwrap_or(u32::MAX)
        })
    }

    /// Adds the answer for the next key.
    pub(super) fn push(&mut self, object: Outcome<Placed>) {
        self.objects.push(object);
    }

    pub(super) fn finish(
        &mut self,
        pool: &Pool,
        fencing_token_of: impl Fn(SegmentId) -> (u64, u64),
    ) -> Placement {
        let describe = |&id: &SegmentId| HolderInfo {
            segment: pool[id].mount.name.clone(),
            engine: pool[id].mount.engine.clone(),
            fencing_token: fencing_token_of(id),
        };
        let holders: Vec<_> = self.segments.iter().flatten().map(describe).collect();
        let (objects, has_others) =
            (mem::take(&mut self.objects), holders.len() < pool.present_count());
        Placement { holders, objects, timeout: Duration::ZERO, has_others, id: self.stamp }
    }
}

impl Operations {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.len() >= FENCING_TOKEN_COUNT as usize
    }

    pub(super) fn of(&self, connection: ConnectionId) -> Option<&Operation> {
        self.by_connection.get(&connection).map(|&id| &self.all[id])
    }

    pub(super) fn segments_of(&self, connection: ConnectionId) -> impl Iterator<Item = SegmentId> {
        self.of(connection).into_iter().flat_map(|it| &it.segments).flatten().copied()
    }

    /// The segment of the holder at `position` in the placement of the connection's operation.
    pub(super) fn segment_at(&self, connection: ConnectionId, position: u32) -> Option<SegmentId> {
        *self.of(connection)?.segments.get(position as usize)?
    }

    /// The hashes of the keys whose values the connection's put replaces.
    pub(super) fn replaced_by(&self, connection: ConnectionId) -> &[u64] {
        match self.of(connection).map(|operation| &operation.kind) {
            Some(Kind::Put(put)) => &put.replaced,
            _ => &[],
        }
    }

    /// Finishes the placement, and starts an operation for it if it has bytes to move.
    pub(super) fn start(
        &mut self,
        pool: &Pool,
        connection: ConnectionId,
        mut builder: PlacementBuilder,
        kind: Kind,
        now: Time,
        timeout: Duration,
    ) -> Placement {
        let id = self.all.next_id();
        let placement = builder.finish(pool, |segment| {
            let count = self.revocation_counts.get(&(segment, id)).copied().unwrap_or(0);
            let mount = &pool[segment].mount;
            let address = mount.fencing_table_start.wrapping_add(8 * u64::from(id.number()));
            (address, mount.token_value.wrapping_add(count))
        });
        if placement.has_bytes_to_move() {
            let PlacementBuilder { replicas, segments, stamp, .. } = builder;
            self.all.insert(Operation {
                deadline: later(now, timeout),
                timeout,
                replicas,
                segments,
                kind,
                stamp,
            });
            self.by_stamp.extend(stamp.map(|stamp| (stamp, id)));
            self.by_connection.insert(connection, id);
        }
        Placement { timeout, ..placement }
    }

    pub(super) fn renew(&mut self, connection: ConnectionId, now: Time) {
        if let Some(&id) = self.by_connection.get(&connection) {
            self.all[id].deadline = later(now, self.all[id].timeout);
        }
    }

    pub(super) fn overdue(&self, now: Time) -> Vec<ConnectionId> {
        let overdue = self.by_connection.iter().filter(|&(_, &id)| self.all[id].deadline < now);
        let mut connections: Vec<_> = overdue.map(|(&connection, _)| connection).collect();
        // The order of a hash map must not decide anything.
        connections.sort_unstable();
        connections
    }

    /// Takes the operation from its connection. Its token index stays in use until `retire`.
    pub(super) fn take(&mut self, connection: ConnectionId) -> Option<(OperationId, Operation)> {
        let id = self.by_connection.remove(&connection)?;
        if let Some(stamp) = self.all[id].stamp {
            self.by_stamp.remove(&stamp);
        }
        Some((id, mem::take(&mut self.all[id])))
    }

    /// The replica at `position` among those that a read keeps, unless the read is over.
    pub(super) fn kept_by(&self, read: Stamp, position: u32) -> Option<ReplicaId> {
        let Operation { kind, replicas, .. } = &self.all[*self.by_stamp.get(&read)?];
        replicas
            .get(position as usize)
            .copied()
            .filter(|_| matches!(kind, Kind::Read | Kind::IndirectRead))
    }

    /// Starts a put on `connection` of the session's objects at `positions`, which must rise. The
    /// caller must give it its references. `None` if the session is over, or lacks one of them.
    pub(super) fn split(
        &mut self,
        session: Stamp,
        positions: &[u32],
        connection: ConnectionId,
        now: Time,
    ) -> Option<&Operation> {
        let whole = &mut self.all[*self.by_stamp.get(&session)?];
        let Kind::Session(session) = &mut whole.kind else { return None };
        let (mut replicas, mut replica_counts) = (Vec::new(), Vec::new());
        for position in positions.iter().map(|&it| it as usize) {
            let own = &whole.replicas
                [*session.starts.get(position)?..*session.starts.get(position + 1)?];
            replicas.extend(own);
            replica_counts.push(own.len());
        }
        if !positions.is_sorted_by(|one, next| one < next)
            || replicas.iter().any(|&it| session.has_split(it))
        {
            return None;
        }
        session.split.extend(&replicas);
        let Put { soft_pin, is_durable, .. } = session.put;
        let kind = Kind::Put(Put { replica_counts, soft_pin, replaced: Vec::new(), is_durable });
        let (timeout, segments) = (whole.timeout, whole.segments.clone());
        whole.deadline = later(now, timeout);
        let id = self.all.insert(Operation {
            deadline: later(now, timeout),
            timeout,
            replicas,
            segments,
            kind,
            stamp: None,
        });
        self.by_connection.insert(connection, id);
        Some(&self.all[id])
    }

    /// Lets `exchange` replace the replicas of the indirect reads. It must move the references.
    pub(super) fn exchange_indirect(&mut self, mut exchange: impl FnMut(&mut ReplicaId)) {
        for &id in self.by_stamp.values() {
            if let Operation { kind: Kind::IndirectRead, replicas, .. } = &mut self.all[id] {
                replicas.iter_mut().for_each(&mut exchange);
            }
        }
    }

    /// Frees the token index of a taken operation, unless its client may still reach `replicas`.
    /// Returns the segments of those, which must be told to revoke the fencing token.
    pub(super) fn retire(
        &mut self,
        pool: &Pool,
        id: OperationId,
        mut replicas: Vec<ReplicaId>,
    ) -> Vec<SegmentId> {
        if replicas.is_empty() {
            self.all.remove(id);
            return Vec::new();
        }
        replicas.sort_by_key(|&replica| pool[replica].segment);
        let mut segments: Vec<_> = replicas.iter().map(|&replica| pool[replica].segment).collect();
        segments.dedup();
        let to_fence: Vec<_> = segments.iter().flatten().copied().collect();
        for &segment in &to_fence {
            *self.revocation_counts.entry((segment, id)).or_default() += 1;
        }
        self.all[id] =
            Operation { replicas, segments, kind: Kind::Fencing, ..Operation::default() };
        to_fence
    }

    /// The segment has fenced the operation. Returns the replicas there, for the caller to release.
    pub(super) fn confirm_fenced(
        &mut self,
        pool: &Pool,
        segment: SegmentId,
        id: OperationId,
    ) -> Vec<ReplicaId> {
        if !self.all.get(id).is_some_and(|operation| matches!(operation.kind, Kind::Fencing)) {
            return Vec::new();
        }
        let Operation { replicas, segments, .. } = &mut self.all[id];
        let start = replicas.partition_point(|&replica| pool[replica].segment < Some(segment));
        let end = replicas.partition_point(|&replica| pool[replica].segment <= Some(segment));
        let fenced = replicas.drain(start..end).collect();
        segments.retain(|&other| other != Some(segment));
        if segments.is_empty() {
            self.all.remove(id);
        }
        fenced
    }

    /// The operations that `segment` has yet to fence.
    pub(super) fn unfenced_in(&self, segment: SegmentId) -> Vec<OperationId> {
        let waits = |it: &Operation| {
            matches!(it.kind, Kind::Fencing) && it.segments.contains(&Some(segment))
        };
        self.all.iter().filter(|(_, operation)| waits(operation)).map(|(id, _)| id).collect()
    }

    /// Forgets an unmounted segment, since another may get its id.
    pub(super) fn remove_segment(&mut self, segment: SegmentId) {
        self.revocation_counts.retain(|&(other, _), _| other != segment);
        for &id in self.by_connection.values() {
            for each in &mut self.all[id].segments {
                each.take_if(|other| *other == segment);
            }
        }
    }
}
