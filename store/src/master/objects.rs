//! The objects, by key and by group.

use super::{
    Time,
    pool::ReplicaId,
    table::{Id, Table},
};
use crate::protocol::Stamp;
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use std::hash::BuildHasher;

/// A shard grows by itself, so no request waits for all keys to move.
const SHARD_COUNT: usize = 256;
/// A lookup of one member visits all, so later ones stay out of the group.
const MEMBER_COUNT_MAX: u16 = 4096;

pub(super) type ObjectId = Id<Object>;
pub(super) type GroupId = Id<Group>;

#[derive(Default)]
pub(super) struct Object {
    pub(super) key: Box<[u8]>,
    pub(super) len: u64,
    pub(super) first_replica: Option<ReplicaId>,
    pub(super) group: Option<GroupId>,
    /// Replicas of one version have the same bytes. Until it is sealed, this names its put.
    pub(super) version: Stamp,
    /// How many it is to have.
    pub(super) replica_count: u8,
    /// This and the next two are zero for none.
    pub(super) lease_end: Time,
    pub(super) soft_pin_end: Time,
    /// When its lease is looked at again.
    pub(super) lease_timer: Time,
    /// Its position among the members of its group.
    member_number: u16,
    pub(super) is_hard_pinned: bool,
    /// Whether it has its version and its pins, and so can be recorded.
    pub(super) is_sealed: bool,
    /// Whether its key was removed after it was sealed. The log may then cover its version.
    pub(super) is_overtaken: bool,
    /// Whether its put has finished.
    pub(super) is_stored: bool,
}

pub(super) struct Group {
    name: Box<[u8]>,
    members: Vec<ObjectId>,
}

pub(super) struct Objects {
    pub(super) all: Table<Object>,
    /// With a part of each key's hash, so that a shard grows without visiting the objects.
    shards: Vec<HashTable<(u32, ObjectId)>>,
    hasher: DefaultHashBuilder,
    groups: Table<Group>,
    group_by_name: HashMap<Box<[u8]>, GroupId>,
}

impl Object {
    pub(super) fn new(key: &[u8], len: u64) -> Self {
        Self { key: key.into(), len, ..Self::default() }
    }

    /// Whether it is safe from eviction.
    pub(super) fn is_kept(&self) -> bool {
        !self.is_stored || self.is_hard_pinned || self.lease_end > 0
    }
}

impl Objects {
    pub(super) fn find(&self, key: &[u8]) -> Option<ObjectId> {
        let (shard, tag) = self.place(key);
        let is_it = |&(other, id): &_| other == tag && *self.all[id].key == *key;
        self.shards[shard].find(spread(tag), is_it).map(|&(_, id)| id)
    }

    /// Makes it the object of its key, which has none.
    pub(super) fn list(&mut self, id: ObjectId) {
        let (shard, tag) = self.place(&self.all[id].key);
        self.shards[shard].insert_unique(spread(tag), (tag, id), |&(tag, _)| spread(tag));
    }

    /// Leaves its key with no object, if it is that key's.
    pub(super) fn unlist(&mut self, id: ObjectId) {
        let (shard, tag) = self.place(&self.all[id].key);
        if let Ok(entry) = self.shards[shard].find_entry(spread(tag), |entry| entry.1 == id) {
            entry.remove();
        }
    }

    pub(super) fn group(&self, name: &[u8]) -> Option<GroupId> {
        self.group_by_name.get(name).copied()
    }

    pub(super) fn group_name(&self, group: GroupId) -> &[u8] {
        &self.groups[group].name
    }

    pub(super) fn join_named(&mut self, id: ObjectId, name: &[u8]) {
        let new_group = || self.groups.insert(Group { name: name.into(), members: Vec::new() });
        let group = *self.group_by_name.entry(name.into()).or_insert_with(new_group);
        self.join(id, group);
    }

    pub(super) fn join(&mut self, id: ObjectId, group: GroupId) {
        let members = &mut self.groups[group].members;
        if let Ok(number @ ..MEMBER_COUNT_MAX) = u16::try_from(members.len()) {
            members.push(id);
            (self.all[id].group, self.all[id].member_number) = (Some(group), number);
        }
    }

    pub(super) fn members(&self, group: GroupId) -> &[ObjectId] {
        &self.groups[group].members
    }

    pub(super) fn remove(&mut self, id: ObjectId) -> Object {
        self.unlist(id);
        let object = self.all.remove(id);
        if let Some(group) = object.group {
            let (members, number) = (&mut self.groups[group].members, object.member_number);
            members.swap_remove(number.into());
            if let Some(&moved) = members.get(usize::from(number)) {
                self.all[moved].member_number = number;
            } else if members.is_empty() {
                self.group_by_name.remove(&self.groups.remove(group).name);
            }
        }
        object
    }

    pub(super) fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    fn place(&self, key: &[u8]) -> (usize, u32) {
        let [shard, .., a, b, c, d] = self.hash(key).to_le_bytes();
        (usize::from(shard) % SHARD_COUNT, u32::from_le_bytes([a, b, c, d]))
    }
}

/// The table uses both ends of a hash.
fn spread(tag: u32) -> u64 {
    u64::from(tag) << 32 | u64::from(tag)
}

impl Default for Objects {
    fn default() -> Self {
        Self {
            all: Table::default(),
            shards: vec![HashTable::new(); SHARD_COUNT],
            hasher: DefaultHashBuilder::default(),
            groups: Table::default(),
            group_by_name: HashMap::new(),
        }
    }
}
