//! The two phases of a put: reserve, and commit.
//!
//! The objects of a *durable* put are first sealed and sent to their holders, and are stored only
//! once the holders have applied that. So they outlast the master, and an old value goes only once
//! its successor is safe.

use super::{Answer, Barrier, State, space::Preferences};
use crate::{
    master::{
        Call, ConnectionId,
        history::Profile,
        invalid, later,
        objects::{Object, ObjectId},
        operations::{Failed, Kind, PlacementBuilder, Put, Session},
        pool::ReplicaId,
        removals::Removal,
    },
    protocol::{Item, KEY_LEN_MAX, Outcome, Placed, PutOptions, Refusal, Reply, SoftPin, Stamp},
    tenant,
};

impl State {
    pub(super) fn reserve(
        &mut self,
        connection: ConnectionId,
        items: &[Item<'_>],
        options: &PutOptions,
        mut preferences: Preferences,
        is_session: bool,
    ) -> Outcome<Answer> {
        let mut builder = self.begin_placement(connection)?;
        let pin_max = self.policy.soft_pin_max;
        if matches!(options.soft_pin, SoftPin::On(Some(time)) if time > pin_max) {
            return Err(invalid(format!("a soft pin may last {pin_max:?} at most")));
        }
        let replaced = if options.replaces { items } else { &[] };
        let mut put = Put {
            replica_counts: Vec::new(),
            soft_pin: options.soft_pin,
            replaced: replaced.iter().map(|item| self.objects.hash(item.key)).collect(),
            is_durable: options.is_hard_pinned || options.replaces || !self.policy.evicts,
        };
        // The present values of the keys must not be evicted for this very put, which may fail.
        let existing = items.iter().filter_map(|item| self.objects.find(item.key));
        let existing: Vec<_> =
            existing.flat_map(|id| self.pool.chain(self.objects[id].first_replica)).collect();
        existing.iter().for_each(|&replica| self.pool.acquire(replica));
        // A durable put that finds a value succeeds only once that value would outlast the master.
        let relied_on = if put.is_durable && !options.replaces { &existing[..] } else { &[] };
        let relied_on = relied_on.iter().filter_map(|&id| self.pool[id].segment).collect();

        self.eviction.begin_put();
        let stamp = self.next_stamp();
        for item in items {
            let placed = self.reserve_item(&mut builder, item, stamp, options, &mut preferences);
            if let Ok(Placed { replicas, .. }) = &placed
                && !replicas.is_empty()
            {
                put.replica_counts.push(replicas.len());
            }
            self.counters.refused_count +=
                u64::from(matches!(placed, Err(Refusal::NoSpace | Refusal::NoSegment)));
            builder.push(placed);
        }
        for replica in existing.into_iter().rev() {
            self.objects.release(&mut self.pool, replica);
        }
        builder.stamp = is_session.then_some(stamp);
        let kind =
            if is_session { Kind::Session(Session::new(put).into()) } else { Kind::Put(put) };
        let placement = self.start_operation(connection, builder, kind);
        Ok((Reply::Placed(placement), Barrier::Write(relied_on)))
    }

    /// `stamp` names the put.
    fn reserve_item(
        &mut self,
        builder: &mut PlacementBuilder,
        item @ &Item { key, len, group }: &Item<'_>,
        stamp: Stamp,
        options: &PutOptions,
        preferences: &mut Preferences,
    ) -> Outcome<Placed> {
        let [key_len, group_len] = [key, group].map(|name| tenant::split(name).1.len());
        if key_len == 0 || len == 0 || key_len.max(group_len) > KEY_LEN_MAX {
            return Err(invalid("a value must have bytes, and a key from 1 byte to 1 MiB"));
        }
        let listed = self.objects.find(key);
        // Another client's unfinished put may yet fail, so this one writes a value of its own.
        let is_reliable = |it: &Object| !options.replaces && (it.is_stored || it.version == stamp);
        if let Some(id) = listed.filter(|&id| is_reliable(&self.objects[id])) {
            if !self.objects.is_unavailable(&self.pool, id) {
                self.touch(id);
                return Ok(Placed { len, replicas: Vec::new() });
            } else if !self.may_supersede(id) {
                return Err(Refusal::Unavailable);
            }
        } else if !options.replaces && self.members.awaited_count() > 0 {
            // A holder that has yet to come may have a value, which must stay.
            return Err(Refusal::Unavailable);
        }
        // The master and the holder each keep the key, so long keys must count against the pool.
        let space = len.max((key.len() + group.len()) as u64);
        let replicas = self.allocate_replicas(space, self.objects.group(group), preferences)?;
        let replica_count = replicas.len().try_into().unwrap_or(u8::MAX);
        let id = self.objects.create(item, stamp, replica_count, options.is_hard_pinned);
        for &replica in &replicas {
            self.objects.add_replica(&mut self.pool, id, replica);
            // The bytes count against the disk's backlog from now on, although they come later.
            if self.pool[replica].segment.is_some_and(|it| self.pool[it].is_offloading) {
                self.pool.set_unwritten(replica, true);
            }
        }
        if listed.is_none() && !options.replaces {
            self.objects.list(id);
        }
        builder.keep(replicas.iter().copied());
        Ok(builder.place(&self.pool, len, replicas.into_iter()))
    }

    pub(super) fn commit(
        &mut self,
        connection: ConnectionId,
        failed: &[u32],
    ) -> Outcome<Option<Answer>> {
        let failed = self.check_failed_holders(connection, failed);
        let operation = self.operations.of(connection).ok_or(Refusal::Lost)?;
        let Kind::Put(put @ Put { is_durable: true, .. }) = &operation.kind else {
            return self.finish(connection, &failed).map(Some);
        };
        let (put, replicas) = (put.clone(), operation.replicas.clone());
        for id in self.written_objects(&put, &replicas, &failed).into_iter().flatten() {
            let old = self.objects.find_stored(&self.objects[id].key).ok();
            if old.is_none_or(|old| put.replaces() || self.may_supersede(old)) {
                self.seal(id, old, put.soft_pin);
            }
        }
        self.log_written(&replicas, &failed);
        self.commit_once_applied(connection, failed);
        Ok(None)
    }

    /// Goes on with a durable put whose holders have applied it, or have `failed`.
    pub(super) fn resume_commit(
        &mut self,
        connection: ConnectionId,
        failed: &Failed,
    ) -> Option<Reply> {
        let answer = self.finish(connection, failed);
        self.answer(connection, Some(Call::PutEnd), answer)
    }

    /// The reply has an outcome for each object that had replicas to write.
    fn finish(&mut self, connection: ConnectionId, failed: &Failed) -> Outcome<Answer> {
        let (id, operation) = self.operations.take(connection).ok_or(Refusal::Lost)?;
        let (start, mut put_replicas) =
            (self.eviction.history().now(Profile::default()), Vec::new());
        let answer = match &operation.kind {
            Kind::Put(put) => {
                put_replicas.clone_from(&operation.replicas);
                Ok(self.store_written(put, &operation.replicas, failed))
            }
            Kind::Copy => Ok(self.commit_copies(&operation.replicas, failed)),
            _ => Err(Refusal::Lost),
        };
        let is_unfinished = matches!(operation.kind, Kind::Session(_));
        self.end_operation(id, operation, |segment| is_unfinished || failed.contains(&segment));
        self.queue_later_blocks_first(&put_replicas, start.at);
        answer
    }

    /// A prefix's later blocks are of no use without the earlier. So the replicas of a put that has
    /// ended `at` are evicted in reverse, and before the blocks that their request has found.
    fn queue_later_blocks_first(&mut self, replicas: &[ReplicaId], at: u64) {
        let mut not_missed = Vec::new();
        for &id in replicas {
            match self.pool.replicas().get(id).map(|it| (it.object, it.last_use())) {
                Some((Some(_), last)) if last.at < at => self.pool.move_to_front(id),
                Some((Some(object), last)) => not_missed.push((object, last.profile)),
                _ => {}
            }
        }
        not_missed.into_iter().rev().for_each(|(id, profile)| self.mark_used(id, profile));
    }

    fn store_written(&mut self, put: &Put, replicas: &[ReplicaId], failed: &Failed) -> Answer {
        let written = self.written_objects(put, replicas, failed);
        let (mut outcomes, mut removals, mut relied_on) = (Vec::new(), Vec::new(), Vec::new());
        for &id in &written {
            outcomes.push(id.ok_or(Refusal::Lost).and_then(|id| {
                let Object { key, version, .. } = &self.objects[id];
                let removal = put
                    .replaces()
                    .then(|| (self.objects.hash(key), Removal::of_key(key, *version)));
                let winner = self.store(id, put)?;
                removals.extend(removal);
                if put.is_durable && winner != id {
                    relied_on.extend(self.objects.segments_of(&self.pool, winner));
                }
                Ok(())
            }));
        }
        self.log_written(replicas, failed);
        if self.pool.has_disks() {
            replicas.iter().for_each(|&replica| self.queue_write(replica));
        }
        let barrier = if put.replaces() {
            Barrier::KeysRemoved(removals)
        } else {
            Barrier::Applied(relied_on)
        };
        (Reply::Outcomes(outcomes), barrier)
    }

    fn is_written(&self, id: ReplicaId, failed: &Failed) -> bool {
        self.pool[id].segment.is_some_and(|segment| !failed.contains(&segment))
    }

    /// Each object of the put, or `None` where no replica has all its bytes.
    fn written_objects(
        &self,
        put: &Put,
        mut replicas: &[ReplicaId],
        failed: &Failed,
    ) -> Vec<Option<ObjectId>> {
        let next_object = |&count: &usize| {
            let written =
                replicas.split_off(..count)?.iter().find(|&&id| self.is_written(id, failed))?;
            self.pool[*written].object
        };
        put.replica_counts.iter().map(next_object).collect()
    }

    fn log_written(&mut self, replicas: &[ReplicaId], failed: &Failed) {
        for &replica in replicas {
            if self.is_written(replica, failed) {
                self.log_stored(replica);
            }
        }
    }

    /// Whether a plain put may replace the object: nobody can read it, and it could be evicted.
    fn may_supersede(&self, id: ObjectId) -> bool {
        self.objects.is_unavailable(&self.pool, id)
            && self.policy.evicts
            && self.objects[id].is_evictable()
    }

    /// `old` is the value that the object is to replace.
    fn seal(&mut self, id: ObjectId, old: Option<ObjectId>, soft_pin: SoftPin) {
        let soft_pin_end = match soft_pin {
            SoftPin::Inherited => old.map_or(0, |old| self.objects[old].soft_pin_end),
            SoftPin::Off => 0,
            SoftPin::On(time) => later(self.now, time.unwrap_or(self.policy.soft_pin)),
        };
        let version = self.next_stamp();
        self.objects.seal(&mut self.pool, id, old, version, soft_pin_end);
    }

    /// Returns the object that has the key afterwards. If that is another, `id` is deleted.
    fn store(&mut self, id: ObjectId, put: &Put) -> Outcome<ObjectId> {
        let listed = self.objects.find(&self.objects[id].key);
        let old = listed.filter(|&listed| self.objects[listed].is_stored);
        if !self.objects[id].is_sealed {
            self.seal(id, old, put.soft_pin);
        }
        // A later master could not tell such a value from one that is gone. Its writer tries again.
        let Object { is_removed_since_seal, version, .. } = self.objects[id];
        if is_removed_since_seal || version.epoch != self.stamp.epoch {
            self.delete(id);
            return Err(Refusal::Lost);
        }
        let mut lease_end = 0;
        if let Some(old) = old {
            // A later master would keep the higher version, so this one must too.
            let is_later = self.objects[old].version < version;
            if !(is_later && (put.replaces() || self.may_supersede(old))) {
                self.delete(id);
                let is_unavailable = self.objects.is_unavailable(&self.pool, old);
                return if is_unavailable { Err(Refusal::Unavailable) } else { Ok(old) };
            }
            lease_end = self.delete_into_history(old).lease_end;
        } else if let Some(unfinished) = listed.filter(|&listed| listed != id) {
            self.objects.unlist(unfinished);
        }
        if listed != Some(id) {
            self.objects.list(id);
        }
        let Object { key, len, .. } = &self.objects[id];
        self.counters.count_value(*len);
        let first_use = self.eviction.history().admit(self.objects.hash(key));
        self.eviction.history().advance(*len);
        self.objects.set_last_use(&mut self.pool, id, first_use);
        self.objects.mark_stored(&mut self.pool, id, lease_end);
        Ok(id)
    }
}
