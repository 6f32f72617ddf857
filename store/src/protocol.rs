//! The messages between a client and the master, in postcard's encoding.
//!
//! A connection is a *line*. It has at most one *operation*, a read or a put whose bytes are
//! moving, or else it has mounted a segment. When it closes, the master abandons the one or
//! unmounts the other.

mod journal;
mod summary;

pub(crate) use journal::{Admission, Beat, Note, Page, Past, Record, Stamp};
pub use summary::{SegmentSummary, Summary};

use kvferry::internal::Service;
use kvferry_core::host::HostName;
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;
use std::time::Duration;

pub(crate) const MASTER: Service =
    Service { name: "master", mark: *b"kvstor", version: 3, message_len_max: 64 << 20 };
/// An operation has a *slot*, and each segment has a permit for each slot.
pub(crate) const SLOT_COUNT: u32 = 1 << 16;
pub(crate) const KEY_LEN_MAX: usize = 1 << 20;
pub(crate) const KEY_COUNT_MAX: usize = 1 << 18;
pub(crate) const PREFERENCE_COUNT_MAX: usize = 256;
pub(crate) const REPLICA_COUNT_MAX: usize = 16;

pub(crate) type Key<'a> = &'a Bytes;
pub(crate) type Outcome<T> = Result<T, Refusal>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request<'a> {
    /// Gives the epoch. Puts and removals repeat the first that their client was given.
    Ping,
    /// Leases the objects that it finds.
    Exists(#[serde(borrow)] Vec<Key<'a>>),
    /// The same, as far as leases are to be had, and tells where they are.
    Describe(#[serde(borrow)] Vec<Key<'a>>),
    /// Starts a read.
    Open(#[serde(borrow)] Vec<Key<'a>>),
    /// Ends a read, in which the holders at the positions `failed` failed. It has no reply.
    Release {
        failed: Vec<u32>,
    },
    /// Starts a put. `writer` is the name of the client's segment, even if it lends none.
    Reserve {
        items: Vec<Item<'a>>,
        options: PutOptions,
        writer: &'a str,
        /// The engines of holders that are not to be used.
        shunned: Vec<&'a str>,
        first_epoch: u64,
    },
    /// Ends a put. The holders at the positions `failed` did not get all their bytes.
    Commit {
        failed: Vec<u32>,
    },
    Remove {
        keys: Vec<Key<'a>>,
        force: bool,
        first_epoch: u64,
    },
    /// Removes the keys in which a regular expression finds a match, or all.
    Sweep {
        pattern: Option<&'a str>,
        force: bool,
        /// Where the last step ended. With another master's epoch, the sweep starts afresh.
        from: Stamp,
        first_epoch: u64,
    },
    Mount(Mount),
    /// A part of the ledger that the master has agreed to take, by rising offset. It has no reply.
    Inventory {
        records: Vec<Record<'a>>,
        is_last: bool,
    },
    /// It has no reply.
    Beat(Beat),
    /// Starts a put that copies objects out of this member's segment.
    Rebuild(Stamp),
    Summarize,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Epoch(u64),
    Refused(Refusal),
    Found(Vec<bool>),
    Placed(Placement),
    Outcomes(Vec<Outcome<()>>),
    Swept {
        count: u64,
        next: Option<Stamp>,
    },
    Mounted(Admission),
    /// Sent to a holder at any time.
    Page(Page),
    /// The reply waits for a holder, and follows.
    Waiting,
    /// Where the copies go, and for each the address of its source.
    Copies(Placement, Vec<u64>),
    Summary(Summary),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Item<'a> {
    #[serde(borrow)]
    pub(crate) key: Key<'a>,
    pub(crate) len: u64,
    /// Empty for none.
    pub(crate) group: Key<'a>,
}

/// How a put places and keeps its objects. Its serde form, like that of [`SoftPin`], belongs to the
/// master's protocol and is no part of the API.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PutOptions {
    /// How many segments are to have a copy. With fewer that have room, or beyond 16, there are
    /// fewer copies. One by default.
    pub replica_count: usize,
    /// The names of up to 256 segments to try first. An unknown name counts for nothing.
    pub preferred_segments: Vec<String>,
    /// Whether to try the writer's own segment next, and then the others of its host.
    pub prefers_same_host: bool,
    /// Whether the objects are evicted only when no others can be.
    pub soft_pin: SoftPin,
    /// Whether they are never evicted.
    pub is_hard_pinned: bool,
    /// Whether they take the place of objects with their keys, and take over their pins and leases.
    /// The old value serves until the new is whole, unless there is no room for both.
    /// Otherwise the first value of a key stays, and a later put of it succeeds and does nothing.
    pub replaces: bool,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SoftPin {
    /// Only as long as the object that it replaces would have been. This is the default.
    Inherited,
    /// No.
    Off,
    /// For this long, or for the master's default.
    On(Option<Duration>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub(crate) name: String,
    /// What transfers call the holder.
    pub(crate) engine: String,
    pub(crate) start: u64,
    pub(crate) len: u64,
    /// Where the permit of slot 0 is.
    pub(crate) table_start: u64,
    /// What every permit is now.
    pub(crate) permit_value: u64,
    /// Unless this is its first mount.
    pub(crate) past: Option<Past>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) holders: Vec<Holder>,
    /// One for each key. In a put, one with no replicas is there already.
    pub(crate) objects: Vec<Outcome<Placed>>,
    /// How long the operation may take.
    pub(crate) lease: Duration,
    /// Whether the pool has holders besides these.
    pub(crate) has_others: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) segment: String,
    pub(crate) engine: String,
    /// The address and the value of the operation's permit there.
    pub(crate) permit: (u64, u64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub(crate) len: u64,
    /// Each a position among the holders, and an address there.
    pub(crate) replicas: Vec<(u32, u64)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    Invalid(String),
    Missing,
    Unfinished,
    Leased,
    NoSegment,
    NoSpace,
    Lost,
    Busy,
    /// Nothing was done, and the request is to be repeated after a pause.
    NotYet,
    /// This master does not lead, or did not when the line was opened.
    Standby,
}

impl Request<'_> {
    pub(crate) fn has_reply(&self) -> bool {
        !matches!(self, Self::Release { .. } | Self::Inventory { .. } | Self::Beat(_))
    }

    pub(crate) fn key_count(&self) -> usize {
        match self {
            Self::Exists(keys) | Self::Describe(keys) | Self::Open(keys) => keys.len(),
            Self::Remove { keys, .. } => keys.len(),
            Self::Reserve { items, .. } => items.len(),
            _ => 0,
        }
    }
}

impl Placement {
    /// Whether the line now has an operation.
    pub(crate) fn has_bytes_to_move(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Whether it has `key_count` objects, each inside the addresses of a holder that it lists.
    pub(crate) fn is_sound(&self, key_count: usize) -> bool {
        let is_sound = |object: &Placed| {
            object.replicas.iter().all(|&(holder, start)| {
                (holder as usize) < self.holders.len() && start.checked_add(object.len).is_some()
            })
        };
        self.objects.len() == key_count && self.objects.iter().flatten().all(is_sound)
    }
}

/// The host in a segment's name.
pub(crate) fn host_of(name: &str) -> &str {
    HostName::parse(name).map_or(name, |name| name.host)
}

/// Appends `message` to the bytes that it is given.
pub(crate) fn encoder(message: &impl Serialize) -> impl Fn(Vec<u8>) -> Vec<u8> {
    |bytes| postcard::to_extend(message, bytes).expect("a vector takes any message")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_keeps_its_bytes() {
        let items = vec![Item { key: Bytes::new(b"k"), len: 300, group: Bytes::new(b"") }];
        let options = PutOptions::default();
        let request =
            Request::Reserve { items, options, writer: "w", shunned: vec!["e"], first_epoch: 9 };
        assert_eq!(
            encoder(&request)(Vec::new()),
            b"\x05\x01\x01k\xac\x02\0\x01\0\0\0\0\0\x01w\x01\x01e\x09"
        );
        let placement = Placement {
            holders: vec![Holder { segment: "s".into(), engine: "e".into(), permit: (8, 9) }],
            objects: vec![Ok(Placed { len: 5, replicas: vec![(0, 6)] }), Err(Refusal::Busy)],
            lease: Duration::from_secs(7),
            has_others: true,
        };
        assert_eq!(
            encoder(&Reply::Placed(placement))(Vec::new()),
            b"\x03\x01\x01s\x01e\x08\x09\x02\0\x05\x01\0\x06\x01\x07\x07\0\x01"
        );
        let record = Record {
            offset: 8,
            len: 5,
            key: Bytes::new(b"k"),
            group: Bytes::new(b"g"),
            version: Stamp { epoch: 2, sequence: 3 },
            replica_count: 4,
            is_hard_pinned: true,
            soft_pin: Duration::from_secs(6),
        };
        assert_eq!(
            encoder(&Note::Stored(record))(Vec::new()),
            b"\0\x08\x05\x01k\x01g\x02\x03\x04\x01\x06\0"
        );
    }
}
