//! The object index: objects by key and by group, with their leases and pins.
//!
//! Other modules can read an [`Object`], but only [`Objects`] changes one. It keeps the totals, the
//! timers and the pool's eviction queues in step with each change.

use super::{
    Policy, Time,
    events::{EventQueue, Events},
    history::Use,
    pool::{Pool, ReplicaId, SegmentId},
    queues::Protection,
    table::{Id, Table},
};
use crate::{
    protocol::{IndexEntry, Item, Outcome, Refusal, Stamp, TenantSummary},
    tenant::{self, Tenant},
};
use hashbrown::{DefaultHashBuilder, HashMap, HashSet, HashTable};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    hash::BuildHasher,
    ops::Index,
};

/// Each shard of the index grows by itself and is listed by itself, so that no request waits for
/// work on all keys.
pub(crate) const SHARD_COUNT: usize = 256;
/// A lookup of one object visits its whole group, so later objects stay out of a full group.
const GROUP_LEN_MAX: u16 = 4096;

pub(super) type ObjectId = Id<Object>;
pub(super) type GroupId = Id<Group>;

/// A value under a key. Among its times, zero stands for none.
#[derive(Default)]
pub(super) struct Object {
    pub(super) key: Box<[u8]>,
    pub(super) len: u64,
    pub(super) first_replica: Option<ReplicaId>,
    pub(super) group: Option<GroupId>,
    /// Replicas of one version have the same bytes. Until the object is sealed, this names its put.
    pub(super) version: Stamp,
    /// How many holders should have the object.
    pub(super) replica_count: u8,
    pub(super) lease_end: Time,
    pub(super) soft_pin_end: Time,
    /// When the lease is next checked.
    lease_timer: Time,
    position_in_group: u16,
    pub(super) is_hard_pinned: bool,
    /// Whether the version and the pins are final, so that holders can be told of the object.
    pub(super) is_sealed: bool,
    /// Whether the key was removed after the seal. The removal log may then cover this version.
    pub(super) is_removed_since_seal: bool,
    /// Whether the object's put has finished.
    pub(super) is_stored: bool,
}

pub(super) struct Group {
    name: Box<[u8]>,
    objects: Vec<ObjectId>,
}

/// Counts of stored objects.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Totals {
    pub(super) count: u64,
    pub(super) soft_pinned_count: u64,
}

#[derive(Default)]
pub(super) struct Objects {
    policy: Policy,
    all: Table<Object>,
    /// Entries have a part of the key's hash, so that a shard grows without visiting the objects.
    shards: Vec<HashTable<(u32, ObjectId)>>,
    hasher: DefaultHashBuilder,
    groups: Table<Group>,
    group_by_name: HashMap<Box<[u8]>, GroupId>,
    /// An entry is stale unless its time is the object's `lease_timer`.
    lease_timers: BinaryHeap<Reverse<(Time, ObjectId)>>,
    soft_pin_ends: BTreeSet<(Time, ObjectId)>,
    totals: Totals,
    /// By the id of a tenant, how many stored objects it has, and their bytes.
    by_tenant: BTreeMap<Box<[u8]>, (u64, u64)>,
    events: EventQueue,
    /// The objects that lack a replica, each under the segment that it would be copied from.
    under_replicated: BTreeSet<(SegmentId, ObjectId)>,
}

impl Object {
    pub(super) fn is_evictable(&self) -> bool {
        self.is_stored && !self.is_hard_pinned && self.lease_end == 0
    }

    /// Whether the object is never evicted, in a pool that `evicts` or does not.
    pub(super) fn is_durable(&self, evicts: bool) -> bool {
        self.is_hard_pinned || !evicts
    }
}

impl Index<ObjectId> for Objects {
    type Output = Object;

    fn index(&self, id: ObjectId) -> &Object {
        &self.all[id]
    }
}

impl Objects {
    pub(super) fn new(policy: Policy, epoch: u64) -> Self {
        let events = EventQueue::new(epoch, policy.event_count_max);
        Self { policy, events, shards: vec![HashTable::new(); SHARD_COUNT], ..Self::default() }
    }

    /// Every object, unfinished ones too.
    pub(super) fn all(&self) -> &Table<Object> {
        &self.all
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals
    }

    pub(super) fn tenants(&self) -> Vec<TenantSummary> {
        let all = self.by_tenant.iter();
        all.map(|(id, &(objects, bytes))| TenantSummary {
            name: Tenant::name_of(id),
            objects,
            bytes,
        })
        .collect()
    }

    pub(super) fn take_events(&mut self) -> Events {
        self.events.take()
    }

    pub(super) fn under_replicated(&self) -> &BTreeSet<(SegmentId, ObjectId)> {
        &self.under_replicated
    }

    pub(super) fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    /// The object that is listed under `key`, which may be unfinished.
    pub(super) fn find(&self, key: &[u8]) -> Option<ObjectId> {
        let (shard, tag) = self.shard_and_tag(key);
        let has_key = |&(other, id): &_| other == tag && *self.all[id].key == *key;
        self.shards[shard].find(spread(tag), has_key).map(|&(_, id)| id)
    }

    /// The listed objects of one shard. A key is always in the same shard.
    pub(super) fn in_shard(&self, shard: usize) -> impl Iterator<Item = ObjectId> {
        self.shards[shard].iter().map(|&(_, id)| id)
    }

    pub(super) fn find_stored(&self, key: &[u8]) -> Outcome<ObjectId> {
        let id = self.find(key).ok_or(Refusal::Missing)?;
        if self.all[id].is_stored { Ok(id) } else { Err(Refusal::Unfinished) }
    }

    /// Lists the object under its key, which must have no other.
    pub(super) fn list(&mut self, id: ObjectId) {
        let (shard, tag) = self.shard_and_tag(&self.all[id].key);
        self.shards[shard].insert_unique(spread(tag), (tag, id), |&(tag, _)| spread(tag));
    }

    pub(super) fn unlist(&mut self, id: ObjectId) {
        let (shard, tag) = self.shard_and_tag(&self.all[id].key);
        if let Ok(entry) = self.shards[shard].find_entry(spread(tag), |entry| entry.1 == id) {
            entry.remove();
        }
    }

    pub(super) fn group(&self, name: &[u8]) -> Option<GroupId> {
        self.group_by_name.get(name).copied()
    }

    /// The name of the object's group, or an empty one.
    pub(super) fn group_name(&self, id: ObjectId) -> &[u8] {
        self.all[id].group.map_or(&[], |group| &self.groups[group].name)
    }

    /// The stored objects in the groups of `ids`, each once.
    pub(super) fn in_groups_of(&self, ids: impl Iterator<Item = ObjectId>) -> Vec<ObjectId> {
        let mut seen = HashSet::<GroupId>::new();
        let groups = ids.filter_map(|id| self.all[id].group).filter(|&group| seen.insert(group));
        let objects = groups.flat_map(|group| &self.groups[group].objects).copied();
        objects.filter(|&id| self.all[id].is_stored).collect()
    }

    /// Adds an unfinished object for the put that `version` names. It is not yet listed.
    pub(super) fn create(
        &mut self,
        &Item { key, len, group }: &Item<'_>,
        version: Stamp,
        replica_count: u8,
        is_hard_pinned: bool,
    ) -> ObjectId {
        let key = key[..].into();
        let object =
            Object { key, len, version, replica_count, is_hard_pinned, ..Object::default() };
        let id = self.all.insert(object);
        if !group.is_empty() {
            let name: &[u8] = group;
            let new_group = || self.groups.insert(Group { name: name.into(), objects: Vec::new() });
            let group = *self.group_by_name.entry(name.into()).or_insert_with(new_group);
            self.join(id, group);
        }
        id
    }

    /// Adds and lists a stored object that a returning holder has. It has no replica yet.
    pub(super) fn restore(
        &mut self,
        pool: &mut Pool,
        entry: &IndexEntry<'_>,
        soft_pin_end: Time,
    ) -> ObjectId {
        let item = Item { key: entry.key, len: entry.len, group: entry.group };
        let id = self.create(&item, entry.version, entry.replica_count, entry.is_hard_pinned);
        self.list(id);
        self.update(pool, id, |object| {
            object.soft_pin_end = soft_pin_end;
            object.is_sealed = true;
            object.is_stored = true;
        });
        self.announce(id, true);
        id
    }

    /// Fixes the version and the pins. The object inherits the hard pin and the group of `old`.
    pub(super) fn seal(
        &mut self,
        pool: &mut Pool,
        id: ObjectId,
        old: Option<ObjectId>,
        version: Stamp,
        soft_pin_end: Time,
    ) {
        if let Some(old) = old {
            self.all[id].is_hard_pinned |= self.all[old].is_hard_pinned;
            if let (None, Some(group)) = (self.all[id].group, self.all[old].group) {
                self.join(id, group);
            }
        }
        self.all[id].is_sealed = true;
        self.all[id].version = version;
        if soft_pin_end > 0 {
            self.update(pool, id, |object| object.soft_pin_end = soft_pin_end);
        }
    }

    pub(super) fn mark_removed_since_seal(&mut self, id: ObjectId) {
        self.all[id].is_removed_since_seal = true;
    }

    /// Finishes the object's put. `lease_end` is inherited from the value that it replaces.
    pub(super) fn mark_stored(&mut self, pool: &mut Pool, id: ObjectId, lease_end: Time) {
        self.update(pool, id, |object| {
            object.lease_end = lease_end;
            object.is_stored = true;
        });
        self.announce(id, true);
    }

    /// The caller must detach the replicas of the result.
    pub(super) fn remove(&mut self, pool: &Pool, id: ObjectId) -> Object {
        self.uncount(pool, id);
        self.unlist(id);
        if self.all[id].is_stored {
            self.announce(id, false);
        }
        let object = self.all.remove(id);
        self.soft_pin_ends.remove(&(object.soft_pin_end, id));
        if let Some(group) = object.group {
            let (others, position) = (&mut self.groups[group].objects, object.position_in_group);
            others.swap_remove(position.into());
            if let Some(&moved) = others.get(usize::from(position)) {
                self.all[moved].position_in_group = position;
            } else if others.is_empty() {
                self.group_by_name.remove(&self.groups.remove(group).name);
            }
        }
        object
    }

    /// Protects the object from eviction until `end`.
    pub(super) fn lease(&mut self, pool: &mut Pool, id: ObjectId, end: Time) {
        match &mut self.all[id].lease_end {
            0 => self.update(pool, id, |object| object.lease_end = end),
            // The timer finds the new end when the old one comes.
            lease_end => *lease_end = end.max(*lease_end),
        }
    }

    pub(super) fn expire_leases_and_pins(&mut self, pool: &mut Pool, now: Time) {
        while let Some(&Reverse((time, id))) = self.lease_timers.peek()
            && time <= now
        {
            self.lease_timers.pop();
            if self.all.get(id).is_some_and(|object| object.lease_timer == time) {
                self.update(pool, id, |object| {
                    object.lease_timer = 0;
                    object.lease_end = if object.lease_end <= now { 0 } else { object.lease_end };
                });
            }
        }
        while let Some(&(end, id)) = self.soft_pin_ends.first()
            && end <= now
        {
            self.update(pool, id, |object| object.soft_pin_end = 0);
        }
    }

    pub(super) fn last_use(&self, pool: &Pool, id: ObjectId) -> Use {
        self.all[id].first_replica.map(|first| pool[first].last_use()).unwrap_or_default()
    }

    pub(super) fn set_last_use(&self, pool: &mut Pool, id: ObjectId, last: Use) {
        let mut next = self.all[id].first_replica;
        while let Some(replica) = next {
            pool.set_last_use(replica, last);
            self.requeue(pool, replica);
            next = pool[replica].next_of_object;
        }
    }

    /// Undoes [`Pool::acquire`]. The replica can be evicted again, or is freed if it has no object.
    pub(super) fn release(&self, pool: &mut Pool, replica: ReplicaId) {
        if pool.release(replica) {
            self.requeue(pool, replica);
        }
    }

    /// `replica` must be referenced, and so in no eviction queue.
    pub(super) fn add_replica(&mut self, pool: &mut Pool, id: ObjectId, replica: ReplicaId) {
        self.uncount(pool, id);
        pool.set_last_use(replica, self.last_use(pool, id));
        pool.attach(&mut self.all[id].first_replica, replica, id);
        self.count(pool, id);
        self.requeue_for_disks(pool, id);
    }

    pub(super) fn remove_replica(&mut self, pool: &mut Pool, id: ObjectId, replica: ReplicaId) {
        self.uncount(pool, id);
        pool.detach_from(&mut self.all[id].first_replica, replica);
        self.count(pool, id);
        self.requeue_for_disks(pool, id);
    }

    /// Eviction has taken the object from a holder, so no replica is to be rebuilt in its place.
    pub(super) fn settle_for_its_holders(&mut self, pool: &Pool, id: ObjectId) {
        self.uncount(pool, id);
        let count = self.holder_count(pool, id).try_into().unwrap_or(u8::MAX);
        self.all[id].replica_count = self.all[id].replica_count.min(count);
        self.count(pool, id);
    }

    pub(super) fn set_unwritten(&self, pool: &mut Pool, replica: ReplicaId, is_unwritten: bool) {
        pool.set_unwritten(replica, is_unwritten);
        self.requeue(pool, replica);
    }

    /// The bytes of the object's key and of its group's name.
    pub(super) fn name_len(&self, id: ObjectId) -> u64 {
        (self.all[id].key.len() + self.group_name(id).len()) as u64
    }

    pub(super) fn holder_count(&self, pool: &Pool, id: ObjectId) -> usize {
        holder_count(pool, pool.chain(self.all[id].first_replica))
    }

    pub(super) fn is_on_a_disk(&self, pool: &Pool, id: ObjectId) -> bool {
        let is_on_disk = |replica| pool.disk_of(replica).is_some();
        pool.has_disks() && pool.chain(self.all[id].first_replica).any(is_on_disk)
    }

    /// The other replicas that the holder of `replica` has of its object.
    pub(super) fn twins(&self, pool: &Pool, replica: ReplicaId) -> impl Iterator<Item = ReplicaId> {
        let first = pool[replica].object.and_then(|id| self.all[id].first_replica);
        pool.chain(first).filter(move |&it| it != replica && pool.have_same_holder(it, replica))
    }

    /// The replica that a rebuild copies: the first in memory, or else the first.
    pub(super) fn source(&self, pool: &Pool, id: ObjectId) -> Option<ReplicaId> {
        let first = self.all[id].first_replica;
        pool.chain(first).find(|&replica| pool.disk_of(replica).is_none()).or(first)
    }

    pub(super) fn segments_of(&self, pool: &Pool, id: ObjectId) -> Vec<SegmentId> {
        pool.chain(self.all[id].first_replica).filter_map(|replica| pool[replica].segment).collect()
    }

    /// Whether all the object's holders are absent.
    pub(super) fn is_unavailable(&self, pool: &Pool, id: ObjectId) -> bool {
        !pool.is_all_present() && pool.present_in_chain(self.all[id].first_replica).next().is_none()
    }

    /// Changes the lease, the soft pin or `is_stored`, and then all that depends on them.
    fn update(&mut self, pool: &mut Pool, id: ObjectId, change: impl FnOnce(&mut Object)) {
        let old_soft_pin_end = self.all[id].soft_pin_end;
        self.uncount(pool, id);
        change(&mut self.all[id]);
        self.count(pool, id);

        let object = &mut self.all[id];
        if object.lease_timer == 0 && object.lease_end > 0 {
            object.lease_timer = object.lease_end;
            self.lease_timers.push(Reverse((object.lease_end, id)));
        }
        if object.soft_pin_end != old_soft_pin_end {
            self.soft_pin_ends.remove(&(old_soft_pin_end, id));
            if object.soft_pin_end > 0 {
                self.soft_pin_ends.insert((object.soft_pin_end, id));
            }
        }
        self.set_last_use(pool, id, self.last_use(pool, id));
    }

    /// Whether a replica in memory can be evicted depends on what the disks have.
    pub(super) fn requeue_for_disks(&self, pool: &mut Pool, id: ObjectId) {
        if pool.has_disks() {
            self.set_last_use(pool, id, self.last_use(pool, id));
        }
    }

    pub(super) fn requeue(&self, pool: &mut Pool, id: ReplicaId) {
        pool.requeue(id, self.protection(pool, id));
        if pool.has_disks() {
            pool.set_pinned(id, self.is_pinned_until_written(pool, id));
        }
    }

    fn is_pinned_until_written(&self, pool: &Pool, id: ReplicaId) -> bool {
        let has_disk = |it: SegmentId| !pool[it].is_disk() && pool[it].sibling.is_some();
        let is_pinned =
            |object: &Object| object.is_durable(self.policy.evicts) && !is_backed(pool, object, id);
        pool[id].segment.is_some_and(has_disk)
            && pool[id].object.is_some_and(|it| is_pinned(&self.all[it]))
    }

    /// `None` for a replica that is not in memory, or cannot be evicted now.
    pub(super) fn protection(&self, pool: &Pool, id: ReplicaId) -> Option<Protection> {
        let object = &self.all[pool[id].object.filter(|_| pool[id].ref_count == 0)?];
        if pool.has_disks() && pool.disk_of(id).is_some() {
            None
        } else if pool.has_disks() && is_backed(pool, object, id) {
            Some(Protection::None)
        } else if !self.policy.evicts || !object.is_evictable() {
            None
        } else if object.soft_pin_end > 0 {
            self.policy.evicts_soft_pinned.then_some(Protection::SoftPinned)
        } else if pool.is_unwritten(id) {
            Some(Protection::Unwritten)
        } else {
            Some(Protection::None)
        }
    }

    /// The object has been stored, or is about to be removed.
    fn announce(&mut self, id: ObjectId, is_stored: bool) {
        let Object { key, len, group, .. } = &self.all[id];
        self.events.push(is_stored, key, group.map_or(&[], |group| &self.groups[group].name));
        let (tenant, _) = tenant::split(key);
        match (self.by_tenant.get_mut(tenant), is_stored) {
            (None, _) => _ = self.by_tenant.insert(tenant.into(), (1, *len)),
            (Some(sums), true) => *sums = (sums.0 + 1, sums.1.wrapping_add(*len)),
            (Some((1, _)), false) => _ = self.by_tenant.remove(tenant),
            (Some(sums), false) => *sums = (sums.0 - 1, sums.1.wrapping_sub(*len)),
        }
    }

    fn count(&mut self, pool: &Pool, id: ObjectId) {
        if self.all[id].is_stored {
            self.totals.count += 1;
            self.totals.soft_pinned_count += u64::from(self.all[id].soft_pin_end > 0);
            if let Some(segment) = self.rebuild_source(pool, id) {
                self.under_replicated.insert((segment, id));
            }
        }
    }

    fn uncount(&mut self, pool: &Pool, id: ObjectId) {
        if self.all[id].is_stored {
            self.totals.count -= 1;
            self.totals.soft_pinned_count -= u64::from(self.all[id].soft_pin_end > 0);
            if let Some(segment) = self.rebuild_source(pool, id) {
                self.under_replicated.remove(&(segment, id));
            }
        }
    }

    /// The segment to copy the object from, if it lacks a replica.
    fn rebuild_source(&self, pool: &Pool, id: ObjectId) -> Option<SegmentId> {
        let wanted = usize::from(self.all[id].replica_count);
        let lacks_one = wanted > 1 && self.holder_count(pool, id) < wanted;
        if lacks_one { pool[self.source(pool, id)?].segment } else { None }
    }

    fn join(&mut self, id: ObjectId, group: GroupId) {
        let objects = &mut self.groups[group].objects;
        if let Ok(position @ ..GROUP_LEN_MAX) = u16::try_from(objects.len()) {
            objects.push(id);
            self.all[id].group = Some(group);
            self.all[id].position_in_group = position;
        }
    }

    fn shard_and_tag(&self, key: &[u8]) -> (usize, u32) {
        let [shard, .., a, b, c, d] = self.hash(key).to_le_bytes();
        (usize::from(shard) % SHARD_COUNT, u32::from_le_bytes([a, b, c, d]))
    }
}

/// How many holders have one of `replicas`.
fn holder_count(pool: &Pool, replicas: impl Iterator<Item = ReplicaId> + Clone) -> usize {
    let first_of_holder = |id| replicas.clone().find(|&other| pool.have_same_holder(id, other));
    replicas.clone().filter(|&id| first_of_holder(id) == Some(id)).count()
}

/// Whether a disk has the object, and it would have enough holders without its replica `id`. That
/// replica can then be evicted in spite of any pin or lease.
fn is_backed(pool: &Pool, object: &Object, id: ReplicaId) -> bool {
    let others =
        pool.chain(object.first_replica).filter(|&other| other != id && pool.is_reliable(other));
    others.clone().any(|other| pool.disk_of(other).is_some())
        && (others.clone().any(|other| pool.have_same_holder(id, other))
            || holder_count(pool, others) >= object.replica_count.into())
}

/// Makes a hash of a tag. The hash table uses both ends of a hash.
fn spread(tag: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(tag)
}
