//! What the master counts, and what it tells of itself.

use super::State;
use crate::protocol::{Losses, Presence, Reply, Request, SegmentSummary, Summary};

/// The bounds of the buckets of [`Counters::value_counts`].
const VALUE_LEN_BOUNDS: [u64; 8] =
    [4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, u64::MAX];

/// The pool at one moment. That of a master that does not lead is empty.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// Names the master's term, if it leads.
    pub epoch: Option<u64>,
    /// Those whose holders answer.
    pub segments: Vec<SegmentStatus>,
    /// How many other holders may yet come back with their objects.
    pub absent_count: usize,
    /// How many objects are stored, those of absent holders included.
    pub object_count: u64,
    /// How many of them have lost a replica that is not yet rebuilt.
    pub wanting_count: u64,
    /// How many of them have a soft pin.
    pub soft_pinned_count: u64,
    /// How many reads and puts are under way, or are abandoned and not yet cut off.
    pub operation_count: usize,
    /// What has happened since it began to lead.
    pub counters: Counters,
}

/// One segment of a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SegmentStatus {
    /// What its holder calls it.
    pub name: String,
    /// Its bytes.
    pub len: u64,
    /// The bytes that objects and operations take.
    pub used: u64,
}

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// The first phase of a put.
    PutStart,
    /// Its second phase.
    PutEnd,
    /// A put that was given up, on some holder or on all.
    PutRevoke,
    /// A read, or a question for an object's place.
    Locate,
    /// A lookup.
    Exists,
    /// A removal by key.
    Remove,
    /// A removal of all keys, or by pattern.
    RemoveMatching,
    /// A segment joins.
    Mount,
    /// A segment leaves.
    Unmount,
    /// A heartbeat or a health check.
    Ping,
}

/// How often one kind of request came. A miss is a failed item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallCounts {
    /// All requests.
    pub requests: u64,
    /// Those in which nothing succeeded.
    pub failures: u64,
    /// Their keys.
    pub items: u64,
    /// The keys that failed.
    pub failed_items: u64,
}

/// Totals since the master last began to lead.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// How often a replica found no hole.
    pub eviction_attempt_count: u64,
    /// How often eviction then made one.
    pub eviction_success_count: u64,
    /// Objects that were evicted.
    pub evicted_count: u64,
    /// Their bytes.
    pub evicted_len: u64,
    /// The bytes of all objects that were stored.
    pub stored_len: u64,
    /// Objects that went with their holders.
    pub losses: Losses,
    /// Replicas that holders brought back, to a new master or after an outage.
    pub recovered_count: u64,
    /// Replicas that were made in place of lost ones.
    pub rebuilt_count: u64,
    value_counts: [u64; VALUE_LEN_BOUNDS.len()],
    /// By kind, and by whether they had several keys.
    calls: [[CallCounts; 2]; Call::Ping as usize + 1],
}

impl Call {
    pub(super) fn of(request: &Request<'_>) -> Option<Self> {
        Some(match request {
            Request::Ping => Self::Ping,
            Request::Exists(_) => Self::Exists,
            Request::Describe(_) | Request::Open(_) => Self::Locate,
            Request::Reserve { .. } => Self::PutStart,
            Request::Commit { .. } => Self::PutEnd,
            Request::Remove { .. } => Self::Remove,
            Request::RemoveMatching { .. } => Self::RemoveMatching,
            Request::Mount(_) => Self::Mount,
            Request::Release { .. }
            | Request::Inventory { .. }
            | Request::Heartbeat(_)
            | Request::Summarize
            | Request::Copy { .. }
            | Request::Renew
            | Request::Leave
            | Request::Drain { .. } => return None,
        })
    }
}

impl Counters {
    /// Those of the requests with several keys, or of the others.
    #[doc(hidden)]
    pub fn calls(&self, call: Call, is_batch: bool) -> CallCounts {
        self.calls[call as usize][usize::from(is_batch)]
    }

    /// Rising lengths, each with the number of stored objects that were no longer. The last length
    /// is `u64::MAX`.
    #[doc(hidden)]
    pub fn value_counts(&self) -> impl Iterator<Item = (u64, u64)> {
        VALUE_LEN_BOUNDS.into_iter().zip(self.value_counts)
    }

    pub(super) fn record(&mut self, call: Call, reply: &Reply) {
        let (items, good) = match reply {
            Reply::Refused(_) => (1, 0),
            Reply::Found(answers) => {
                (answers.len(), answers.iter().filter(|&&it| it == Presence::Leased).count())
            }
            Reply::Placed(it) => (it.objects.len(), it.objects.iter().flatten().count()),
            Reply::Outcomes(outcomes) => (outcomes.len(), outcomes.iter().flatten().count()),
            _ => (1, 1),
        };
        self.count(call, items, good);
    }

    pub(super) fn record_one(&mut self, call: Call) {
        self.count(call, 1, 1);
    }

    fn count(&mut self, call: Call, items: usize, good: usize) {
        let counts = &mut self.calls[call as usize][usize::from(items > 1)];
        counts.requests += 1;
        counts.failures += u64::from(good == 0 && items > 0);
        counts.items += items as u64;
        counts.failed_items += (items - good) as u64;
    }

    pub(super) fn record_value(&mut self, len: u64) {
        self.stored_len = self.stored_len.wrapping_add(len);
        for (bound, count) in VALUE_LEN_BOUNDS.into_iter().zip(&mut self.value_counts) {
            *count += u64::from(len <= bound);
        }
    }
}

impl State {
    pub(crate) fn summarize(&self) -> Summary {
        let segments = self.pool.present_after(None).map(|id| self.pool.segment(id));
        let segments = segments.map(|it| SegmentSummary {
            name: it.mount.name.clone(),
            engine: it.mount.engine.clone(),
            capacity_bytes: it.mount.len,
            used_bytes: it.used,
            drain: it.drain.as_ref().map(|drain| drain.summary),
        });
        let [(lookups, lookup_hits), (reads, read_hits)] =
            [Call::Exists, Call::Locate].map(|call| {
                let [one, many] = self.counters.calls[call as usize];
                let count = one.items + many.items;
                (count, count - one.failed_items - many.failed_items)
            });
        Summary {
            segments: segments.collect(),
            absent_holders: self.absent_count() as u64,
            objects: self.retention.totals.count,
            under_replicated_objects: self.rebuilding.wanting.len() as u64,
            lookups,
            lookup_hits,
            reads,
            read_hits,
            evicted_objects: self.counters.evicted_count,
            evicted_bytes: self.counters.evicted_len,
            lost_objects: self.counters.losses,
            recovered_replicas: self.counters.recovered_count,
        }
    }

    pub(crate) fn status(&self) -> Status {
        let present = self.pool.present_after(None).map(|id| self.pool.segment(id));
        let segments = present.map(|it| SegmentStatus {
            name: it.mount.name.clone(),
            len: it.mount.len,
            used: it.used,
        });
        Status {
            epoch: Some(self.stamp.epoch),
            segments: segments.collect(),
            absent_count: self.absent_count(),
            wanting_count: self.rebuilding.wanting.len() as u64,
            object_count: self.retention.totals.count,
            soft_pinned_count: self.retention.totals.soft_pinned_count,
            operation_count: self.operations.len(),
            counters: self.counters.clone(),
        }
    }
}
