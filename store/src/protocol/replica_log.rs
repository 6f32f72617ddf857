//! What passes between the master and a holder, so that the holder can later tell any master what
//! its segment holds.
//!
//! The master writes *log records*, and sends them in *log batches*. The holder applies them to its
//! *replica index*.

use super::Key;
use minicbor::{Decode, Decoder, Encode, bytes::ByteVec, decode};
use std::{iter, time::Duration};

/// A logical time in the life of a pool. It serves as an object's version, and as a member's id.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub(crate) struct Stamp {
    /// Each master has a higher epoch than those before it.
    #[n(0)] pub(crate) epoch: u64,
    #[n(1)] pub(crate) sequence: u64,
}

/// What a replica index has for one whole replica.
#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct IndexEntry<'a> {
    /// The offset and the length of the replica's first extent.
    #[n(0)] pub(crate) extent: (u64, u64),
    /// The offset and the length of each other extent, in the order of the object's bytes. In
    /// memory that is by rising offset.
    #[n(1)] pub(crate) more_extents: Vec<(u64, u64)>,
    #[n(2)] pub(crate) len: u64,
    #[b(3)] pub(crate) key: Key<'a>,
    #[b(4)] pub(crate) group: Key<'a>,
    #[n(5)] pub(crate) version: Stamp,
    /// How many replicas the object should have.
    #[n(6)] pub(crate) replica_count: u8,
    #[n(7)] pub(crate) is_hard_pinned: bool,
    /// What is left of the soft pin.
    #[n(8)] pub(crate) soft_pin: Duration,
    /// The XXH3-64 of the object's bytes, for a replica on disk.
    #[n(9)] pub(crate) checksum: Option<u64>,
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum LogRecord<'a> {
    #[n(0)] Stored(#[b(0)] IndexEntry<'a>),
    /// The replica at this offset is no more.
    #[n(1)] Dropped(#[n(0)] u64),
    /// Revoke the fencing token at this token index.
    #[n(2)] Revoke(#[n(0)] u32),
    /// Asks only for an answer.
    #[n(3)] Check,
    /// The segment has objects that are to be copied to others.
    #[n(4)] Copy,
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct LogBatch {
    /// The holder has been sent every log record up to this stamp. `None` if more follow at once.
    #[n(0)] pub(crate) stamp: Option<Stamp>,
    /// The `sent_at` of the latest heartbeat that the master has heard, or zero. `None` until the
    /// master's saved member list lists the holder.
    #[n(1)] pub(crate) echo: Option<Duration>,
    /// Log records, encoded one after another. A batch that has any is answered with a heartbeat.
    #[n(2)] pub(crate) records: ByteVec,
}

#[rustfmt::skip]
#[derive(Debug, Default, Encode, Decode)]
pub(crate) struct Heartbeat {
    /// The time on the holder's clock.
    #[n(0)] pub(crate) sent_at: Duration,
    /// How many log batches with records the holder has applied from this connection.
    #[n(1)] pub(crate) batch_count: u64,
    /// The token indexes under whose revoked fencing tokens nothing goes on any more.
    #[n(2)] pub(crate) fenced: Vec<u32>,
    /// Whether a write that an earlier mount allowed may still be going on.
    #[n(3)] pub(crate) has_old_writer: bool,
    /// How many entries of a disk's replica index were found damaged since the last heartbeat.
    #[n(4)] #[cbor(default)] pub(crate) damaged_count: u64,
}

/// What a holder was under an earlier mount.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct PreviousMount {
    #[n(0)] pub(crate) member: Stamp,
    /// The stamp of the last log batch that the holder applied.
    #[n(1)] pub(crate) stamp: Stamp,
    #[n(2)] pub(crate) entry_count: u64,
    /// Whether no master can have led for [`SILENCE_MAX`](super::SILENCE_MAX) without hearing the
    /// holder. Only a master that has lost its state asks for this.
    #[n(3)] pub(crate) has_stayed_in_contact: bool,
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct MountGrant {
    /// The holder's member id. If it is the previous one, the master accepts the replica index.
    /// Otherwise the holder must drop its index.
    #[n(0)] pub(crate) member: Stamp,
    /// The log records of the previous mount that the holder may have missed. It applies them
    /// before it sends its inventory.
    #[n(1)] pub(crate) backlog: ByteVec,
    /// The master gives the holder up no sooner than this after it last heard from it.
    #[n(2)] pub(crate) timeout: Duration,
    /// Whether the pool evicts at all.
    #[n(3)] pub(crate) evicts: bool,
    /// Whether the master saves its state, so that a later one can accept the holder's index.
    #[n(4)] #[cbor(default)] pub(crate) saves_state: bool,
}

/// The log records in `bytes`, less those of kinds that this release does not know.
pub(crate) fn records_in(
    bytes: &[u8],
) -> impl Iterator<Item = Result<LogRecord<'_>, decode::Error>> {
    let mut decoder = Decoder::new(bytes);
    let next = move || {
        let start = Some(decoder.position()).filter(|&start| start < bytes.len())?;
        Some(decoder.decode().map(Some).or_else(|error: decode::Error| {
            decoder.set_position(start);
            if error.is_unknown_variant() { decoder.skip().map(|()| None) } else { Err(error) }
        }))
    };
    iter::from_fn(next).filter_map(Result::transpose)
}
