//! What a master tells `kvferry status`.

use minicbor::{Decode, Encode};
use serde::Serialize;

/// A pool as it is now. The counts are since its master began to lead.
#[rustfmt::skip]
#[derive(Debug, PartialEq, Serialize, Encode, Decode)]
pub struct Summary {
    /// The segments whose holders answer.
    #[n(0)] pub segments: Vec<SegmentSummary>,
    /// Holders that are silent, and not yet given up.
    #[n(1)] pub absent_holders: u64,
    /// Stored objects.
    #[n(2)] pub objects: u64,
    /// Objects that lack a replica.
    #[n(3)] pub under_replicated_objects: u64,
    /// Keys whose existence was asked.
    #[n(4)] pub lookups: u64,
    /// Keys of those lookups that existed.
    #[n(5)] pub lookup_hits: u64,
    /// Keys that were to be read or described.
    #[n(6)] pub reads: u64,
    /// Keys of those reads that were found.
    #[n(7)] pub read_hits: u64,
    /// Objects that made space for others.
    #[n(8)] pub evicted_objects: u64,
    /// The bytes of the evicted objects.
    #[n(9)] pub evicted_bytes: u64,
    /// Objects that went with their holders.
    #[n(10)] pub lost_objects: Losses,
    /// Replicas that holders brought back.
    #[n(11)] pub recovered_replicas: u64,
    /// What the holders' disks have done.
    #[n(12)] pub disks: DiskCounts,
    /// The tenants that have objects, by name.
    #[n(13)] pub tenants: Vec<TenantSummary>,
    /// Names the master's term. The counts start again with each.
    #[n(14)] pub epoch: u64,
    /// The names of the absent holders.
    #[n(15)] pub absent_names: Vec<String>,
    /// The bytes of all objects that were put.
    #[n(16)] pub put_bytes: u64,
    /// The bytes of all objects that reads found.
    #[n(17)] pub read_bytes: u64,
    /// What more room would have saved.
    #[n(18)] pub misses: Misses,
}

/// The keys that were wanted and not stored, and an estimate of how many a larger pool would have
/// had.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
pub struct Misses {
    /// All of them. Several misses of one key within one request count once.
    #[n(0)] pub keys: u64,
    /// Those that a pool of twice the size would have had.
    #[n(1)] pub hits_with_2x_room: u64,
    /// Those that a pool of four times the size would have had.
    #[n(2)] pub hits_with_4x_room: u64,
}

/// What one tenant has stored.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Serialize, Encode, Decode)]
pub struct TenantSummary {
    /// The tenant's name.
    #[n(0)] pub name: String,
    /// Its stored objects.
    #[n(1)] pub objects: u64,
    /// The bytes of those objects, each counted once however many replicas it has.
    #[n(2)] pub bytes: u64,
}

/// What all of a pool's disks have done since its master began to lead.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct DiskCounts {
    /// Objects that were written from memory to a disk.
    #[n(0)] pub written_objects: u64,
    /// The bytes of the written objects.
    #[n(1)] pub written_bytes: u64,
    /// The bytes that were written again, to keep objects whose space was to be reused.
    #[n(2)] pub relocated_bytes: u64,
    /// Objects that were read from a disk into memory.
    #[n(3)] pub loaded_objects: u64,
    /// The bytes of the loaded objects.
    #[n(4)] pub loaded_bytes: u64,
    /// Objects that a holder with a disk evicted from memory although no disk had them.
    #[n(5)] pub dropped_objects: u64,
    /// Replicas that were discarded since their bytes or their index entries were damaged.
    #[n(6)] pub damaged_replicas: u64,
}

/// One holder's disk.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct DiskStatus {
    /// The bytes that the disk may hold.
    #[n(0)] pub capacity_bytes: u64,
    /// The bytes of its replicas.
    #[n(1)] pub used_bytes: u64,
    /// The bytes in the holder's memory that wait to be written.
    #[n(2)] pub unwritten_bytes: u64,
    /// False while the disk fails or is silent, and once it has had the day's writes.
    #[n(3)] pub takes_writes: bool,
}

/// How many objects were lost, by what became of their last holder.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Losses {
    /// The holder closed, and these objects were not moved.
    #[n(0)] pub left: u64,
    /// The holder's process is gone.
    #[n(1)] pub died: u64,
    /// The holder was given up for its silence. If it returns, so do these objects.
    #[n(2)] pub silent: u64,
    /// The holder returned, but the master could not tell what had been removed meanwhile.
    #[n(3)] pub unverified: u64,
    /// The objects are on the disk of a holder that is gone. If one starts on its folder, they
    /// return.
    #[n(4)] pub offline: u64,
}

/// One holder's memory.
#[rustfmt::skip]
#[derive(Debug, PartialEq, Serialize, Encode, Decode)]
pub struct SegmentSummary {
    /// What puts call the segment.
    #[n(0)] pub name: String,
    /// The name of the holder's engine.
    #[n(1)] pub engine: String,
    /// The segment's length.
    #[n(2)] pub capacity_bytes: u64,
    /// The bytes that replicas take.
    #[n(3)] pub used_bytes: u64,
    /// The segment's drain, if it was told to move its objects away.
    #[n(4)] pub drain: Option<DrainSummary>,
    /// The holder's disk, if it has one.
    #[n(5)] pub disk: Option<DiskStatus>,
}

/// How far a segment's drain has come.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
pub struct DrainSummary {
    /// Whether there is no more to do.
    #[n(0)] pub is_over: bool,
    /// Objects that other holders now have.
    #[n(1)] pub moved_objects: u64,
    /// The bytes of the moved objects.
    #[n(2)] pub moved_bytes: u64,
    /// Objects for which no other holder had space.
    #[n(3)] pub left_objects: u64,
}

impl Losses {
    /// Each cause's name, and its count.
    pub fn by_cause(self) -> [(&'static str, u64); 5] {
        let Self { left, died, silent, unverified, offline } = self;
        [
            ("left", left),
            ("died", died),
            ("silent", silent),
            ("unverified", unverified),
            ("offline", offline),
        ]
    }
}
