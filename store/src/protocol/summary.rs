//! What a master tells `kvferry status`.

use minicbor::{Decode, Encode};
use serde::Serialize;

/// A pool as it is now. The counts are since its master began to lead.
#[rustfmt::skip]
#[derive(Debug, PartialEq, Serialize, Encode, Decode)]
pub struct Summary {
    /// Those whose holders answer.
    #[n(0)] pub segments: Vec<SegmentSummary>,
    /// Holders that are silent, and not yet given up.
    #[n(1)] pub absent_holders: u64,
    /// Stored objects.
    #[n(2)] pub objects: u64,
    /// Those that lack a replica.
    #[n(3)] pub under_replicated_objects: u64,
    /// Keys whose existence was asked.
    #[n(4)] pub lookups: u64,
    /// Those that existed.
    #[n(5)] pub lookup_hits: u64,
    /// Keys that were to be read or described.
    #[n(6)] pub reads: u64,
    /// Those that were found.
    #[n(7)] pub read_hits: u64,
    /// Objects that made space for others.
    #[n(8)] pub evicted_objects: u64,
    /// Their bytes.
    #[n(9)] pub evicted_bytes: u64,
    /// Objects that went with their holders.
    #[n(10)] pub lost_objects: Losses,
    /// Replicas that holders brought back.
    #[n(11)] pub recovered_replicas: u64,
}

/// How many objects were lost, by what became of their last holder.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
#[non_exhaustive]
pub struct Losses {
    /// It closed, and these were not moved.
    #[n(0)] pub left: u64,
    /// Its process is gone.
    #[n(1)] pub died: u64,
    /// It was given up for its silence. If it returns, so do these.
    #[n(2)] pub silent: u64,
    /// It returned, but the master could not tell what had been removed meanwhile.
    #[n(3)] pub unverified: u64,
}

/// One holder's memory.
#[rustfmt::skip]
#[derive(Debug, PartialEq, Serialize, Encode, Decode)]
pub struct SegmentSummary {
    /// What puts call it.
    #[n(0)] pub name: String,
    /// What transfers call its holder.
    #[n(1)] pub engine: String,
    /// All that it has.
    #[n(2)] pub capacity_bytes: u64,
    /// What replicas take.
    #[n(3)] pub used_bytes: u64,
    /// If it was told to move its objects away.
    #[n(4)] pub drain: Option<DrainSummary>,
}

/// How far a segment's drain has come.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Encode, Decode)]
pub struct DrainSummary {
    /// Whether there is no more to do.
    #[n(0)] pub is_over: bool,
    /// Objects that other holders now have.
    #[n(1)] pub moved_objects: u64,
    /// Their bytes.
    #[n(2)] pub moved_bytes: u64,
    /// Objects for which no other holder had space.
    #[n(3)] pub left_objects: u64,
}

impl Losses {
    /// Each cause's name, and its count.
    pub fn by_cause(self) -> [(&'static str, u64); 4] {
        let Self { left, died, silent, unverified } = self;
        [("left", left), ("died", died), ("silent", silent), ("unverified", unverified)]
    }
}
