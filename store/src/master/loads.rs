//! The *loads*, each of which copies a replica from a disk into memory, and the reads that wait for
//! them.

use super::{
    ConnectionId, Time, later,
    pool::{ReplicaId, SegmentId},
};
use crate::protocol::Stamp;
use hashbrown::HashMap;
use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Duration,
};

/// How long a loaded replica is kept from eviction for its reader to come.
const HOLD_TIME: Duration = Duration::from_secs(2);

/// Why a replica is loaded. Loads of an earlier variant run before those of a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// A reader waits for it.
    Read,
    /// It was looked up, or is to be copied in place of a lost replica.
    Prefetch,
    /// It is to move to another holder.
    Drain,
}

/// A load has a reference to its source, and once it is done to its copy.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) disk: SegmentId,
    pub(super) len: u64,
    pub(super) stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Queued(Purpose),
    Running,
    Done { copy: ReplicaId, until: Time },
}

/// A read none of whose replicas is loaded yet.
pub(super) struct WaitingRead {
    pub(super) connection: ConnectionId,
    /// The read that keeps the replicas, and their positions in it.
    pub(super) keeper: Stamp,
    pub(super) positions: Vec<u32>,
    /// When to answer in any case.
    pub(super) due: Time,
}

#[derive(Default)]
pub(super) struct Loads {
    by_source: HashMap<ReplicaId, Load>,
    by_disk: BTreeMap<SegmentId, Queues>,
    reads: Vec<WaitingRead>,
    /// Whether a waiting read may now have an answer.
    are_reads_due: bool,
    /// Whether a reader's load has lately found no memory.
    pub(super) lacks_memory: bool,
}

/// An entry of a queue is stale unless its load has the matching stage.
#[derive(Default)]
struct Queues {
    /// By purpose.
    queued: [VecDeque<ReplicaId>; 3],
    done: VecDeque<(Time, ReplicaId)>,
    /// The bytes of the disk's loads, at any stage.
    len: u64,
}

impl Loads {
    pub(super) fn get(&self, source: ReplicaId) -> Option<Load> {
        self.by_source.get(&source).copied()
    }

    pub(super) fn len_on(&self, disk: SegmentId) -> u64 {
        self.by_disk.get(&disk).map_or(0, |queues| queues.len)
    }

    /// The sources of the disk's loads, in order.
    pub(super) fn sources_on(&self, disk: SegmentId) -> Vec<ReplicaId> {
        let on_disk = self.by_source.iter().filter(|it| it.1.disk == disk);
        let mut sources: Vec<_> = on_disk.map(|it| *it.0).collect();
        sources.sort_unstable();
        sources
    }

    /// Queues a load, or moves a queued one ahead. Returns whether it is new, and so needs a
    /// reference.
    pub(super) fn want(
        &mut self,
        disk: SegmentId,
        source: ReplicaId,
        len: u64,
        purpose: Purpose,
    ) -> bool {
        let is_new = match self.get(source).map(|load| load.stage) {
            None => true,
            Some(Stage::Queued(earlier)) if purpose < earlier => false,
            Some(_) => return false,
        };
        self.by_source.insert(source, Load { disk, len, stage: Stage::Queued(purpose) });
        let queues = self.by_disk.entry(disk).or_default();
        queues.queued[purpose as usize].push_back(source);
        queues.len += if is_new { len } else { 0 };
        is_new
    }

    /// Marks the disk's next load as running, and returns its source, length and purpose.
    pub(super) fn begin_next(&mut self, disk: SegmentId) -> Option<(ReplicaId, u64, Purpose)> {
        let queues = self.by_disk.get_mut(&disk)?;
        for purpose in [Purpose::Read, Purpose::Prefetch, Purpose::Drain] {
            while let Some(source) = queues.queued[purpose as usize].pop_front() {
                let is_next =
                    |it: &&mut Load| it.disk == disk && it.stage == Stage::Queued(purpose);
                if let Some(load) = self.by_source.get_mut(&source).filter(is_next) {
                    load.stage = Stage::Running;
                    return Some((source, load.len, purpose));
                }
            }
        }
        None
    }

    /// Returns whether the load was running, and so needs a reference to `copy`.
    pub(super) fn finish(&mut self, source: ReplicaId, copy: ReplicaId, now: Time) -> bool {
        let running = self.by_source.get_mut(&source).filter(|it| it.stage == Stage::Running);
        let Some(load) = running else { return false };
        let until = later(now, HOLD_TIME);
        load.stage = Stage::Done { copy, until };
        self.by_disk.entry(load.disk).or_default().done.push_back((until, source));
        true
    }

    /// The source of the disk's oldest load that is done, if its copy is held no later than `time`.
    pub(super) fn oldest_done(&mut self, disk: SegmentId, time: Time) -> Option<ReplicaId> {
        let done = &mut self.by_disk.get_mut(&disk)?.done;
        while let Some(&(end, source)) = done.front() {
            let stage = self.by_source.get(&source).map(|load| load.stage);
            if matches!(stage, Some(Stage::Done { until, .. }) if until == end) {
                return (end <= time).then_some(source);
            }
            done.pop_front();
        }
        None
    }

    /// The caller takes over the references of the result.
    pub(super) fn remove(&mut self, source: ReplicaId) -> Option<Load> {
        let load = self.by_source.remove(&source)?;
        let queues = self.by_disk.get_mut(&load.disk)?;
        queues.len -= load.len;
        if queues.len == 0 {
            self.by_disk.remove(&load.disk);
        }
        Some(load)
    }

    pub(super) fn add_read(&mut self, read: WaitingRead) {
        self.reads.push(read);
    }

    pub(super) fn mark_reads_due(&mut self) {
        self.are_reads_due = true;
    }

    pub(super) fn take_due_reads(&mut self) -> Vec<WaitingRead> {
        if mem::take(&mut self.are_reads_due) { mem::take(&mut self.reads) } else { Vec::new() }
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.reads.iter().map(|read| read.connection)
    }

    pub(super) fn remove_connection(&mut self, connection: ConnectionId) {
        self.reads.retain(|read| read.connection != connection);
    }
}
