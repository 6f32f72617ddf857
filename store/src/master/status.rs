//! What the master counts, and what it tells of itself.

use crate::protocol::{
    DiskCounts, DiskStatus, Losses, Misses, Presence, Reply, Request, TenantSummary,
};

/// The bounds of the buckets of [`Counters::value_counts`].
const VALUE_LEN_BOUNDS: [u64; 8] =
    [4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20, u64::MAX];

/// The pool at one moment. A master that does not lead has an empty status.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// Names the master's term, if it leads.
    pub epoch: Option<u64>,
    /// The segments whose holders answer.
    pub segments: Vec<SegmentStatus>,
    /// How many other holders may yet come back with their objects.
    pub absent_count: usize,
    /// How many objects are stored, those of absent holders included.
    pub object_count: u64,
    /// How many objects have lost a replica that is not yet rebuilt.
    pub wanting_count: u64,
    /// How many objects have a soft pin.
    pub soft_pinned_count: u64,
    /// The tenants that have objects.
    #[doc(hidden)]
    pub tenants: Vec<TenantSummary>,
    /// How many replicas are in memory, and how many on disks.
    pub replica_counts: (usize, usize),
    /// How many reads and puts are under way, or are abandoned and not yet fenced.
    pub operation_count: usize,
    /// What more room would have saved since the master began to lead.
    #[doc(hidden)]
    pub misses: Misses,
    /// What has happened since the master began to lead.
    pub counters: Counters,
}

/// One segment of a [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SegmentStatus {
    /// What the holder calls the segment.
    pub name: String,
    /// The segment's length in bytes.
    pub len: u64,
    /// The bytes that objects and operations take.
    pub used: u64,
    /// The holder's disk, if it has one.
    pub disk: Option<DiskStatus>,
}

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// The first phase of a put.
    PutStart,
    /// The second phase of a put.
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
    /// The requests in which nothing succeeded.
    pub failures: u64,
    /// The keys of all requests.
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
    /// The bytes of the evicted objects.
    pub evicted_len: u64,
    /// The bytes of all objects that were stored.
    pub stored_len: u64,
    /// Objects that went with their holders.
    pub losses: Losses,
    /// Replicas that holders brought back, to a new master or after an outage.
    pub recovered_count: u64,
    /// Replicas that were made in place of lost ones.
    pub rebuilt_count: u64,
    /// What the holders' disks have done.
    pub disks: DiskCounts,
    /// Of the objects that reads have found, how many were in memory, and their bytes.
    pub memory_hits: (u64, u64),
    /// The same of those that were only on disks.
    pub disk_hits: (u64, u64),
    /// Objects of puts that found no space.
    pub refused_count: u64,
    value_counts: [u64; VALUE_LEN_BOUNDS.len()],
    /// The counts by kind of request, and by whether it had several keys.
    calls: [[CallCounts; 2]; Call::Ping as usize + 1],
}

impl Call {
    pub(super) fn of(request: &Request<'_>) -> Option<Self> {
        Some(match request {
            Request::Ping => Self::Ping,
            Request::Exists(_) | Request::Probe(_) => Self::Exists,
            Request::Describe(_) | Request::Open(_) => Self::Locate,
            Request::Reserve { .. } => Self::PutStart,
            Request::Commit { .. } => Self::PutEnd,
            Request::Remove { .. } | Request::RemoveReplicas { .. } => Self::Remove,
            Request::RemoveMatching { .. } => Self::RemoveMatching,
            Request::Mount(_) => Self::Mount,
            Request::Release { .. }
            | Request::Inventory { .. }
            | Request::Heartbeat(_)
            | Request::Summarize
            | Request::Copy { .. }
            | Request::Renew
            | Request::Leave
            | Request::Split { .. }
            | Request::Load { .. }
            | Request::DiskPoll(_)
            | Request::AreMembers(_)
            | Request::Drain { .. } => return None,
        })
    }
}

impl Counters {
    /// The counts of the requests with several keys, or of the others.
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

    /// How many keys one kind of request had, and how many of them succeeded.
    pub(super) fn items_and_hits(&self, call: Call) -> (u64, u64) {
        let [single, batched] = self.calls[call as usize];
        let count = single.items + batched.items;
        (count, count - single.failed_items - batched.failed_items)
    }

    pub(super) fn count_reply(&mut self, call: Call, reply: &Reply) {
        let (items, good) = match reply {
            Reply::Refused(_) => (1, 0),
            Reply::Found(answers) => {
                (answers.len(), answers.iter().filter(|&&it| it == Presence::Found).count())
            }
            Reply::Placed(it) => (it.objects.len(), it.objects.iter().flatten().count()),
            Reply::Outcomes(outcomes) => (outcomes.len(), outcomes.iter().flatten().count()),
            _ => (1, 1),
        };
        self.count(call, items, good);
    }

    pub(super) fn count_one(&mut self, call: Call) {
        self.count(call, 1, 1);
    }

    fn count(&mut self, call: Call, items: usize, good: usize) {
        let counts = &mut self.calls[call as usize][usize::from(items > 1)];
        counts.requests += 1;
        counts.failures += u64::from(good == 0 && items > 0);
        counts.items += items as u64;
        counts.failed_items += (items - good) as u64;
    }

    pub(super) fn count_hit(&mut self, len: u64, is_on_disk: bool) {
        let hits = if is_on_disk { &mut self.disk_hits } else { &mut self.memory_hits };
        *hits = (hits.0 + 1, hits.1.wrapping_add(len));
    }

    pub(super) fn count_value(&mut self, len: u64) {
        self.stored_len = self.stored_len.wrapping_add(len);
        for (bound, count) in VALUE_LEN_BOUNDS.into_iter().zip(&mut self.value_counts) {
            *count += u64::from(len <= bound);
        }
    }
}
