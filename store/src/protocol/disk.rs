//! What passes between the master, a holder's disk and the readers of that disk.
//!
//! The master decides where each object lies on a disk, as it does for memory. The holder's
//! *workers* ask it for *jobs*, each a list of objects to copy to the disk or from it.

use super::{Placement, Stamp};
use minicbor::{Decode, Encode};

/// Direct I/O takes whole blocks of this length. No two jobs write to the same block.
pub(crate) const BLOCK_LEN: u64 = 4096;
/// The number of a disk's mount. A holder's first memory has zero, and any later one a higher
/// number.
pub(crate) const DISK_NUMBER: u32 = 1;

#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct DiskMount {
    #[n(0)] pub(crate) object_count_max: u64,
}

/// A replica whose place a reader learns only from [`Request::Load`](super::Request::Load).
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Indirect {
    /// The replica's position among those that its read keeps.
    #[n(0)] pub(crate) position: u32,
    #[n(1)] pub(crate) is_on_disk: bool,
}

/// Which jobs a worker takes. Loads have workers of their own, so that they wait for no write.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub(crate) enum Role {
    /// Copies to the disk: from memory, or from elsewhere on the disk.
    #[n(0)] Write,
    /// Copies from the disk to memory.
    #[n(1)] Load,
}

#[rustfmt::skip]
#[derive(Debug, Encode, Decode)]
pub(crate) struct DiskPoll {
    /// The disk's member id.
    #[n(0)] pub(crate) member: Stamp,
    #[n(1)] pub(crate) role: Role,
    /// How much of the disk, from its start, takes writes now.
    #[n(2)] pub(crate) writable_len: u64,
    /// What became of each object of the connection's job.
    #[n(3)] pub(crate) results: Vec<Copied>,
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct DiskJob {
    /// Each object has two replicas: the source, and then its copy.
    #[n(0)] pub(crate) placement: Placement,
    /// The disk's position among the placement's holders. Its places are offsets on the disk.
    #[n(1)] pub(crate) disk: u32,
}

#[rustfmt::skip]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Copied {
    /// All the bytes were copied, and they had this checksum.
    #[n(0)] Whole(#[n(0)] u64),
    /// The disk did not give the source's bytes.
    #[n(1)] Unreadable,
    /// The copy failed for a cause that says nothing of the source.
    #[n(2)] Failed,
}
