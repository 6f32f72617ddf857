//! Lookups and reads, and how any operation begins and ends.

use super::State;
use crate::{
    master::{
        ConnectionId,
        history::Profile,
        later,
        objects::ObjectId,
        operations::{Failed, Kind, Operation, OperationId, PlacementBuilder},
        pool::{ReplicaId, SegmentId},
        status::Call,
    },
    protocol::{Key, LogRecord, Outcome, Placed, Placement, Presence, Refusal},
};

impl State {
    pub(super) fn exists(&mut self, keys: &[Key<'_>]) -> Vec<Presence> {
        let (found, end) = (self.look_up(keys), later(self.now, self.policy.lease));
        // A prefix's later blocks are of no use without the earlier, so their leases end first.
        for (id, extra) in found.iter().zip((1..=found.len() as u64).rev()) {
            if let Ok(id) = id {
                self.objects.lease(&mut self.pool, *id, end.saturating_add(extra));
            }
        }
        for id in self.objects.in_groups_of(found.iter().flatten().copied()) {
            self.objects.lease(&mut self.pool, id, end.saturating_add(1));
        }
        self.answer_lookup(found)
    }

    pub(super) fn probe(&mut self, keys: &[Key<'_>]) -> Vec<Presence> {
        let found = self.look_up(keys);
        self.answer_lookup(found)
    }

    fn answer_lookup(&mut self, found: Vec<Outcome<ObjectId>>) -> Vec<Presence> {
        self.prefetch(found.iter().flatten().copied());
        let presence = |found| match found {
            Ok(_) => Presence::Found,
            Err(Refusal::Unavailable) => Presence::Unavailable,
            Err(_) => Presence::Missing,
        };
        found.into_iter().map(presence).collect()
    }

    pub(super) fn describe(&mut self, keys: &[Key<'_>]) -> Placement {
        self.exists(keys);
        self.locate(keys)
    }

    /// Where the objects are. This grants no lease, and counts as no use.
    pub(crate) fn locate(&self, keys: &[Key<'_>]) -> Placement {
        let mut builder = PlacementBuilder::default();
        for key in keys {
            let placed = self.find_readable(key).map(|id| self.place_object(&mut builder, id));
            builder.push(placed);
        }
        builder.finish(&self.pool, |_| (0, 0))
    }

    /// The scoped keys that can be read, in one of the `SHARD_COUNT` shards.
    pub(crate) fn keys_in(&self, shard: usize) -> impl Iterator<Item = &[u8]> {
        let stored = self.objects.in_shard(shard).filter(|&id| self.objects[id].is_stored);
        let readable = stored.filter(|&id| !self.objects.is_unavailable(&self.pool, id));
        readable.map(|id| &*self.objects[id].key)
    }

    pub(super) fn open(
        &mut self,
        connection: ConnectionId,
        keys: &[Key<'_>],
    ) -> Outcome<Placement> {
        let mut builder = self.begin_placement(connection)?;
        let found = self.look_up(keys);
        let must_load =
            self.pool.has_disks() && found.iter().flatten().any(|&id| self.is_only_on_disks(id));
        for id in &found {
            let placed = id.clone().map(|id| {
                let replicas = self.replicas_to_read(id, must_load);
                let replicas = replicas.filter_map(|it| builder.read(&self.pool, it, must_load));
                Placed { len: self.objects[id].len, replicas: replicas.collect() }
            });
            builder.push(placed);
        }
        builder.kept().iter().for_each(|&replica| self.pool.acquire(replica));
        for &id in found.iter().flatten() {
            self.counters.count_hit(self.objects[id].len, must_load && self.is_only_on_disks(id));
        }
        if self.pool.has_disks() {
            builder.stamp = Some(self.next_stamp());
            self.prefetch(found.into_iter().flatten());
            let twins = builder.kept().iter().flat_map(|&it| self.objects.twins(&self.pool, it));
            twins.collect::<Vec<_>>().into_iter().for_each(|twin| self.end_load_if_done(twin));
        }
        let kind = if must_load { Kind::IndirectRead } else { Kind::Read };
        Ok(self.start_operation(connection, builder, kind))
    }

    /// The replicas that a read takes references to: one for each holder. That is the one in
    /// memory, unless the read `must_load` other objects and so has to leave memory free for them.
    fn replicas_to_read(&self, id: ObjectId, must_load: bool) -> impl Iterator<Item = ReplicaId> {
        let present = self.pool.present_in_chain(self.objects[id].first_replica);
        let is_favoured = move |replica| self.pool.disk_of(replica).is_some() == must_load;
        present.clone().filter(move |&replica| {
            let mut favoured = present.clone().filter(|&other| is_favoured(other));
            is_favoured(replica)
                || !favoured.any(|other| self.pool.have_same_holder(replica, other))
        })
    }

    /// Ends a read or a put session whose client is done with it, and gives up any other operation.
    pub(super) fn release(&mut self, connection: ConnectionId, failed: &[u32]) {
        let failed = self.check_failed_holders(connection, failed);
        let Some((id, operation)) = self.operations.take(connection) else { return };
        match &operation.kind {
            Kind::Read | Kind::IndirectRead => self.end_operation(id, operation, |_| false),
            Kind::Session(session) if session.is_all_split() => {
                self.end_operation(id, operation, |segment| failed.contains(&segment));
            }
            _ => self.end_operation(id, operation, |_| true),
        }
    }

    /// Counts a use of the object.
    pub(super) fn touch(&mut self, id: ObjectId) {
        if self.objects[id].is_stored {
            let last = self.objects.last_use(&self.pool, id);
            let profile = self.eviction.history().reuse(last);
            self.mark_used(id, profile);
        }
    }

    pub(super) fn mark_used(&mut self, id: ObjectId, profile: Profile) {
        let now = self.eviction.history().now(profile);
        self.objects.set_last_use(&mut self.pool, id, now);
    }

    /// Finds the objects, and counts a use of their keys and their groups.
    fn look_up(&mut self, keys: &[Key<'_>]) -> Vec<Outcome<ObjectId>> {
        // Finding has a pass of its own, so that the cache misses of several keys overlap.
        let found: Vec<_> = keys.iter().map(|key| self.find_readable(key)).collect();
        for id in self.objects.in_groups_of(found.iter().flatten().copied()) {
            self.touch(id);
        }
        // A prefix's later blocks are of no use without the earlier, so they count as older.
        found.iter().flatten().rev().for_each(|&id| self.touch(id));
        let (mut before, stored_count) = (None, self.objects.totals().count);
        for (key, id) in keys.iter().zip(&found) {
            before = Some(match *id {
                Ok(id) => self.objects.last_use(&self.pool, id).profile,
                Err(_) => {
                    self.eviction.history().miss(self.objects.hash(key), before, stored_count)
                }
            });
        }
        found
    }

    fn find_readable(&self, key: &[u8]) -> Outcome<ObjectId> {
        match self.objects.find_stored(key) {
            Ok(id) if self.objects.is_unavailable(&self.pool, id) => Err(Refusal::Unavailable),
            Err(_) if self.members.awaited_count() > 0 => Err(Refusal::Unavailable),
            found => found,
        }
    }

    fn place_object(&self, builder: &mut PlacementBuilder, id: ObjectId) -> Placed {
        let object = &self.objects[id];
        builder.place(&self.pool, object.len, self.pool.present_in_chain(object.first_replica))
    }

    /// Abandons whatever the connection had under way.
    pub(super) fn begin_placement(
        &mut self,
        connection: ConnectionId,
    ) -> Outcome<PlacementBuilder> {
        self.abandon(connection);
        self.round_robin.begin_round();
        if self.operations.is_full() { Err(Refusal::Busy) } else { Ok(PlacementBuilder::default()) }
    }

    pub(super) fn start_operation(
        &mut self,
        connection: ConnectionId,
        builder: PlacementBuilder,
        kind: Kind,
    ) -> Placement {
        let timeout = match kind {
            Kind::Read | Kind::IndirectRead if !self.policy.lease.is_zero() => self.policy.lease,
            _ => self.policy.put_timeout,
        };
        self.operations.start(&self.pool, connection, builder, kind, self.now, timeout)
    }

    /// Tests the holders at the positions `failed` of the operation, and returns their segments.
    pub(super) fn check_failed_holders(
        &mut self,
        connection: ConnectionId,
        failed: &[u32],
    ) -> Failed {
        let mut segments = Failed::new();
        for &position in failed {
            if let Some(segment) = self.operations.segment_at(connection, position) {
                self.check_holder(segment);
                segments.insert(segment);
            }
        }
        segments
    }

    pub(super) fn abandon(&mut self, connection: ConnectionId) {
        if let Some((id, operation)) = self.operations.take(connection) {
            self.end_operation(id, operation, |_| true);
        }
    }

    /// Releases an operation's replicas, except in the segments where its transfer `may_go_on`.
    /// Those segments are told to fence it, and a put's replicas there are given up.
    pub(super) fn end_operation(
        &mut self,
        id: OperationId,
        operation: Operation,
        may_go_on: impl Fn(SegmentId) -> bool,
    ) {
        let is_put = matches!(operation.kind, Kind::Put(_) | Kind::Session(_));
        if let Kind::DiskJob(role) = operation.kind {
            self.end_job(role, &operation.replicas);
        }
        let mut unfenced = Vec::new();
        // A prefix's later blocks are of no use without the earlier, so they are evicted first.
        for replica in operation.replicas.into_iter().rev() {
            if self.pool[replica].segment.is_some_and(&may_go_on) {
                if is_put && !matches!(&operation.kind, Kind::Session(it) if it.has_split(replica))
                {
                    self.drop_replica(replica);
                }
                unfenced.push(replica);
            } else {
                self.objects.release(&mut self.pool, replica);
            }
        }
        if is_put && !unfenced.is_empty() {
            self.counters.count_one(Call::PutRevoke);
        }
        for segment in self.operations.retire(&self.pool, id, unfenced) {
            self.log_now(segment, &LogRecord::Revoke(id.number()));
        }
    }

    pub(super) fn confirm_fenced(&mut self, segment: SegmentId, id: OperationId) {
        for replica in self.operations.confirm_fenced(&self.pool, segment, id) {
            self.objects.release(&mut self.pool, replica);
        }
    }
}
