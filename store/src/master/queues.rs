//! A segment's eviction queues, in the order in which they are emptied.
//!
//! A queue has the replicas of one class that were last used in one period, the longest unused
//! first. They share a hit density, so the cheapest replica of any age heads the first queue.

use super::{
    history::{Densities, Use},
    pool::ReplicaId,
};
use std::{
    collections::{BTreeMap, btree_map::Entry},
    mem,
    sync::Arc,
};

pub(super) const OLD: usize = 0;
pub(super) const NEW: usize = 1;

/// The ends of a queue, or the neighbours in one, by `OLD` and `NEW`.
pub(super) type Links = [Option<ReplicaId>; 2];

/// A replica goes only when none with less protection can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Protection {
    None,
    /// The replica waits to be written to its holder's disk.
    Unwritten,
    SoftPinned,
}

/// With a replica's last use, this tells which queue it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Queued {
    pub(super) protection: Protection,
    /// The length of a period when the replica was queued, which changes with the pool's size.
    pub(super) period_bits: u8,
}

/// Names a queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Queue {
    pub(super) protection: Protection,
    /// The bits of a float that is not negative, which have the same order as the float.
    pub(super) density: u32,
    pub(super) period_start: u64,
    pub(super) class: u8,
}

#[derive(Default)]
pub(super) struct Queues {
    /// What the queues are sorted by.
    densities: Arc<Densities>,
    /// No queue is empty.
    ends: BTreeMap<Queue, Links>,
}

impl Protection {
    pub(super) const ALL: [Self; 3] = [Self::None, Self::Unwritten, Self::SoftPinned];
}

impl Queues {
    pub(super) fn queue_of(&self, Queued { protection, period_bits }: Queued, last: Use) -> Queue {
        let (class, period_start) = (last.profile.class(), last.at >> period_bits << period_bits);
        self.ranked(Queue { protection, density: 0, period_start, class })
    }

    /// The longest unused replica of each queue with this protection.
    pub(super) fn heads(&self, protection: Protection) -> impl Iterator<Item = ReplicaId> + Clone {
        let first = Queue { protection, density: 0, period_start: 0, class: 0 };
        let queues = self.ends.range(first..).take_while(move |it| it.0.protection == protection);
        queues.filter_map(|(_, ends)| ends[OLD])
    }

    pub(super) fn sort_by(&mut self, densities: &Arc<Densities>) {
        if !Arc::ptr_eq(&self.densities, densities) {
            self.densities = densities.clone();
            let queues = mem::take(&mut self.ends).into_iter();
            self.ends = queues.map(|(queue, ends)| (self.ranked(queue), ends)).collect();
        }
    }

    /// Adds `id` at one `end` of `queue`, and returns the replica that was there.
    pub(super) fn push(&mut self, queue: Queue, id: ReplicaId, end: usize) -> Option<ReplicaId> {
        let ends = self.ends.entry(queue).or_default();
        ends[1 - end].get_or_insert(id);
        ends[end].replace(id)
    }

    /// A replica with these `neighbours` leaves `queue`.
    pub(super) fn unlink(&mut self, queue: Queue, neighbours: Links) {
        match (neighbours, self.ends.entry(queue)) {
            ([None, None], Entry::Occupied(ends)) => _ = ends.remove(),
            ([None, newer], Entry::Occupied(mut ends)) => ends.get_mut()[OLD] = newer,
            ([older, None], Entry::Occupied(mut ends)) => ends.get_mut()[NEW] = older,
            _ => {}
        }
    }

    fn ranked(&self, queue: Queue) -> Queue {
        Queue { density: self.densities.of(queue.class, queue.period_start).to_bits(), ..queue }
    }
}
