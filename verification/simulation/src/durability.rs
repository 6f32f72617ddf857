//! The promise: once faults stop, an object that was acknowledged, and neither evicted nor removed,
//! can be read if its holders live. The one exception is a replica index that was dropped, and
//! counted, because the masters' state was lost.
//!
//! An object that has reached a holder's disk outlasts that holder too, unless the disk has failed.
//!
//! Each client keeps some pinned objects under keys that no other client uses.

use crate::{
    disk,
    workload::{put_values, read, remove},
    world::{Pid, World, ms, now, random, world},
};
use kvferry_store::{PutOptions, SoftPin, Store};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

const KEY_COUNT_MAX: usize = 16;
pub(crate) const VALUE_LEN: usize = 24;

#[derive(Default)]
pub(crate) struct Durability {
    pub(crate) keys: Vec<String>,
    by_key: BTreeMap<String, DurableObject>,
    /// When each holder last had its replica index dropped.
    pub(crate) dropped_at: BTreeMap<Pid, Duration>,
    pub(crate) was_state_lost: bool,
    pub(crate) has_disk_failed: bool,
    pub(crate) term_began_at: Duration,
}

/// An object that the pool must keep.
struct DurableObject {
    /// The value that was acknowledged, and those of later upserts that failed.
    values: Vec<Vec<u8>>,
    /// The holders whose memory has had one of the values.
    holders: BTreeSet<Pid>,
    since: Duration,
    /// A plain put need not outlast its master.
    is_durable: bool,
    /// Whether a holder has died that had the object on its disk.
    was_on_disk: bool,
}

/// One call of a client, whose own `keys` are few.
pub(crate) fn call(store: &Store, keys: &mut Vec<String>) {
    let (mut options, since) = (PutOptions::default(), now());
    options.replaces = !keys.is_empty() && random(|it| it.bool());
    if !options.replaces {
        let Some(key) = world(World::new_key) else { return };
        keys.push(key);
    }
    let at = if options.replaces { random(|it| it.usize(..keys.len())) } else { keys.len() - 1 };
    // If the client dies in the call, nobody knows what became of the object.
    let (key, earlier) = (keys[at].clone(), world(|it| it.durability.by_key.remove(&keys[at])));
    if options.replaces && random(|it| it.u8(..4) == 0) {
        return remove(store, &[keys.swap_remove(at)]);
    }
    options.is_hard_pinned = random(|it| it.bool());
    options.replica_count = random(|it| it.usize(1..3));
    options.soft_pin = SoftPin::On(Some(ms(3_600_000)));
    let values = vec![world(|it| it.new_value(&key, VALUE_LEN))];
    let is_stored = put_values(store, std::slice::from_ref(&key), &values, &options) == 1;
    let is_durable = options.is_hard_pinned || options.replaces;
    let object = match earlier {
        _ if is_stored => DurableObject {
            values,
            holders: BTreeSet::new(),
            since,
            is_durable,
            was_on_disk: false,
        },
        Some(earlier) => DurableObject {
            values: [earlier.values, values].concat(),
            was_on_disk: false,
            ..earlier
        },
        None => return,
    };
    world(|it| it.track_object(key, object));
}

/// The process is about to die.
pub(crate) fn record_disk_of(pid: Pid) {
    let (node, mut objects) =
        world(|it| (it.node_of(pid), std::mem::take(&mut it.durability.by_key)));
    if world(|it| it.disks.contains_key(&node)) {
        for (key, object) in &mut objects {
            object.was_on_disk |=
                matches!(&object.values[..], [value] if disk::has_for_good(node, key, value));
        }
    }
    world(|it| it.durability.by_key = objects);
}

pub(crate) fn check_that_nothing_is_lost(store: &Store) {
    for (key, object) in world(|it| std::mem::take(&mut it.durability.by_key)) {
        if !world(|it| it.may_be_lost(&object)) {
            assert_eq!(
                read(store, std::slice::from_ref(&key)),
                1,
                "{key} of {:?} is lost",
                object.since
            );
            world(|it| it.count(if object.was_on_disk { "kept on disk" } else { "kept" }, 1));
        }
    }
}

impl World {
    fn new_key(&mut self) -> Option<String> {
        if self.durability.keys.len() == KEY_COUNT_MAX {
            return None;
        }
        let key = format!("p{}", self.durability.keys.len());
        self.durability.keys.push(key.clone());
        Some(key)
    }

    fn track_object(&mut self, key: String, mut object: DurableObject) {
        let holders =
            self.segments.iter().filter(|it| object.values.iter().any(|value| it.1.has_had(value)));
        object.holders.extend(holders.map(|it| *it.0));
        self.durability.by_key.insert(key, object);
    }

    /// The holder says that others have all its objects, so none may be lost with it.
    pub(crate) fn record_drained(&mut self, holder: Pid) {
        self.count("drained", 1);
        if let Some(segment) = self.segments.get(&holder) {
            segment.wipe();
        }
        for (key, mut object) in std::mem::take(&mut self.durability.by_key) {
            if self.durability.dropped_at.is_empty() {
                object.holders.remove(&holder);
            }
            self.track_object(key, object);
        }
    }

    fn may_be_lost(&self, object: &DurableObject) -> bool {
        let Durability { dropped_at, was_state_lost, term_began_at, has_disk_failed, .. } =
            &self.durability;
        let is_since = |time: &Duration| *was_state_lost && object.since < *time;
        if self.has_disks && (*has_disk_failed || dropped_at.values().any(is_since)) {
            return true;
        }
        let was_dropped = |pid: &Pid| dropped_at.get(pid).is_some_and(is_since);
        let is_gone = |pid: &Pid| self.processes[*pid].is_dead || was_dropped(pid);
        !object.was_on_disk && object.holders.iter().any(is_gone)
            || !object.is_durable && object.since < *term_began_at
    }
}
