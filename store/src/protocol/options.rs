//! What a caller asks of a put.

use minicbor::{Decode, Encode};
use std::time::Duration;

/// How a put places and keeps its objects. Its CBOR form, like that of [`SoftPin`], belongs to the
/// master's protocol and is no part of the API.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct PutOptions {
    /// How many segments are to have a copy, on as many hosts as can be. With fewer that have space,
    /// or beyond 16, there are fewer copies. One by default.
    #[n(0)] pub replica_count: usize,
    /// The names of up to 256 segments to try first. An unknown name counts for nothing.
    #[n(1)] pub preferred_segments: Vec<String>,
    /// Whether to try the writer's own segment next, and then the others of its host.
    #[n(2)] pub prefers_same_host: bool,
    /// Whether the objects are evicted only when no others can be.
    #[n(3)] pub soft_pin: SoftPin,
    /// Whether they are never evicted.
    #[n(4)] pub is_hard_pinned: bool,
    /// Whether they take the place of objects with their keys, and take over their pins and leases.
    /// The old value serves until the new is whole, so the pool needs space for both.
    /// Otherwise the first value of a key stays, and a later put of it succeeds and does nothing.
    #[n(5)] pub replaces: bool,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            replica_count: 1,
            preferred_segments: Vec::new(),
            prefers_same_host: false,
            soft_pin: SoftPin::Inherited,
            is_hard_pinned: false,
            replaces: false,
        }
    }
}

/// Whether an object is evicted last.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub enum SoftPin {
    /// Only as long as the object that it replaces would have been. This is the default.
    #[n(0)] Inherited,
    /// No.
    #[n(1)] Off,
    /// For this long, or for the master's default.
    #[n(2)] On(#[n(0)] Option<Duration>),
}
