//! What a master tells `kvferry status`.

use serde::{Deserialize, Serialize};

/// A pool as it is now. The counts are since its master began to lead.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Those whose holders answer.
    pub segments: Vec<SegmentSummary>,
    /// Holders that are silent, and may come back.
    pub absent_holders: u64,
    /// Stored objects.
    pub objects: u64,
    /// Those that lack a replica.
    pub under_replicated_objects: u64,
    /// Keys whose existence was asked.
    pub lookups: u64,
    /// Those that existed.
    pub lookup_hits: u64,
    /// Keys that were to be read or described.
    pub reads: u64,
    /// Those that were found.
    pub read_hits: u64,
    /// Objects that made room for others.
    pub evicted_objects: u64,
    /// Their bytes.
    pub evicted_bytes: u64,
}

/// One holder's memory.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentSummary {
    /// What puts call it.
    pub name: String,
    /// What transfers call its holder.
    pub engine: String,
    /// All that it has.
    pub capacity_bytes: u64,
    /// What replicas take.
    pub used_bytes: u64,
}
