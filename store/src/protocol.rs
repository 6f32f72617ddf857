//! The messages between a client and the master, in CBOR.
//!
//! A connection has at most one *operation*, a read or a put whose bytes are moving, or else it has
//! mounted a segment. When it closes, the master abandons the operation.
//!
//! Fields and variants go by their numbers. A reader skips fields that it does not know, and takes
//! a missing `Option` as `None`. So a later release may add optional fields, log records and kinds
//! of [`Place`] without a new version.

mod disk;
mod replica_log;
mod summary;

pub(crate) use disk::{
    BLOCK_LEN, Copied, DISK_NUMBER, DiskJob, DiskMount, DiskPoll, Indirect, Role,
};
pub(crate) use replica_log::{
    Heartbeat, IndexEntry, LogBatch, LogRecord, MountGrant, PreviousMount, Stamp, records_in,
};
pub use summary::{
    DiskCounts, DiskStatus, DrainSummary, Losses, Misses, SegmentSummary, Summary, TenantSummary,
};

use kvferry_core::host::HostName;
use kvferry_os::channel::Service;
use minicbor::{Decode, Encode, bytes::ByteSlice};
use std::time::Duration;

pub(crate) const MASTER: Service =
    Service { name: "master", mark: *b"kvstor", version: 5, message_len_max: 64 << 20 };
/// Each operation has a *token index*, and each segment has a fencing token at each token index.
pub(crate) const FENCING_TOKEN_COUNT: u32 = 1 << 16;
pub(crate) const KEY_LEN_MAX: usize = 1 << 20;
pub(crate) const KEY_COUNT_MAX: usize = 1 << 18;
/// The most replicas that one request may have loaded from disks.
pub(crate) const LOAD_COUNT_MAX: usize = 1024;
pub(crate) const PREFERENCE_COUNT_MAX: usize = 256;
pub(crate) const REPLICA_COUNT_MAX: usize = 16;
/// A master acknowledges no removal without a holder's knowledge until it has not heard that holder
/// for this long. A holder that was never out of contact for as long has therefore missed none.
pub(crate) const SILENCE_MAX: Duration = Duration::from_secs(2);

pub(crate) type Key<'a> = &'a ByteSlice;
pub(crate) type Outcome<T> = Result<T, Refusal>;

#[rustfmt::skip]
#[derive(Debug, Encode, Decode)]
pub(crate) enum Request<'a> {
    #[n(0)] Ping,
    /// Leases the objects that it finds.
    #[n(1)] Exists(#[b(0)] Vec<Key<'a>>),
    /// Leases the objects that it finds, and tells where they are.
    #[n(2)] Describe(#[b(0)] Vec<Key<'a>>),
    /// Starts a read.
    #[n(3)] Open(#[b(0)] Vec<Key<'a>>),
    /// Ends a read, in which the holders at the positions `failed` failed. There is no reply.
    #[n(4)] Release { #[n(0)] failed: Vec<u32> },
    /// Starts a put.
    #[n(5)] Reserve {
        #[b(0)] items: Vec<Item<'a>>,
        #[n(1)] options: PutOptions,
        /// The name of the client's segment, even if it lends none.
        #[b(2)] writer: &'a str,
        /// The engines of holders that are not to be used.
        #[b(3)] avoided: Vec<&'a str>,
        /// Whether to answer [`Refusal::Later`] rather than evict what a disk has yet to write.
        #[n(4)] #[cbor(default)] waits_for_disks: bool,
        /// Whether the put's objects are committed or revoked separately, by `Split`. The put
        /// itself ends by `Release`.
        #[n(5)] #[cbor(default)] is_session: bool,
    },
    /// Ends a put. The holders at the positions `failed` did not get all their bytes.
    #[n(6)] Commit { #[n(0)] failed: Vec<u32> },
    #[n(7)] Remove { #[b(0)] keys: Vec<Key<'a>>, #[n(1)] force: bool },
    /// Removes the keys in which a regular expression finds a match, or all.
    #[n(8)] RemoveMatching {
        #[b(0)] pattern: Option<&'a str>,
        #[n(1)] force: bool,
        /// Where the last step ended. With another master's epoch, the removal starts afresh.
        #[n(2)] from: Stamp,
        /// The id of the tenant whose keys are meant.
        #[b(3)] #[cbor(default)] tenant: &'a str,
    },
    #[n(9)] Mount(#[n(0)] Mount),
    /// A part of the holder's replica index, by rising offset. There is no reply.
    #[n(10)] Inventory { #[b(0)] entries: Vec<IndexEntry<'a>>, #[n(1)] is_last: bool },
    /// Shows that the holder lives, and confirms what it has done. There is no reply.
    #[n(11)] Heartbeat(#[n(0)] Heartbeat),
    /// Starts a put that copies objects out of a member's segment.
    #[n(12)] Copy {
        #[n(0)] member: Stamp,
        /// Starts a drain, unless one is under way.
        #[n(1)] drain: Option<Scope>,
        /// The engines of holders that are not to be used.
        #[b(2)] avoided: Vec<&'a str>,
    },
    #[n(13)] Summarize,
    /// The bytes of the connection's operation are still moving. There is no reply.
    #[n(14)] Renew,
    /// The holder has forgotten its replica index, and goes for good. There is no reply.
    #[n(15)] Leave,
    /// Has the holders of some segments move their objects away, or stop that.
    #[n(16)] Drain {
        #[b(0)] segments: Vec<&'a str>,
        /// The segments to try first.
        #[b(1)] targets: Vec<&'a str>,
        #[n(2)] is_cancelled: bool,
    },
    /// Starts a read of those of another read's indirect replicas that are in memory, once any is.
    #[n(17)] Load { #[n(0)] read: Stamp, #[n(1)] positions: Vec<u32> },
    /// Ends the connection's disk job, if it has one, and waits a moment for the next.
    #[n(18)] DiskPoll(#[n(0)] DiskPoll),
    /// Asks which of these ids are the pool's members.
    #[n(19)] AreMembers(#[n(0)] Vec<Stamp>),
    /// Works as `Exists`, but grants no lease.
    #[n(20)] Probe(#[b(0)] Vec<Key<'a>>),
    /// Makes some objects of a put session a put of this connection, which `Commit` or `Release`
    /// then ends. They go by their positions among the session's objects that have replicas.
    #[n(21)] Split { #[n(0)] session: Stamp, #[n(1)] positions: Vec<u32> },
    /// Removes the replicas that the holder of a segment has, unless their objects are leased.
    #[n(22)] RemoveReplicas { #[b(0)] keys: Vec<Key<'a>>, #[b(1)] segment: &'a str },
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Reply {
    #[n(0)] Done,
    #[n(1)] Refused(#[n(0)] Refusal),
    #[n(2)] Found(#[n(0)] #[cbor(with = "presences")] Vec<Presence>),
    #[n(3)] Placed(#[n(0)] Placement),
    #[n(4)] Outcomes(#[n(0)] Vec<Outcome<()>>),
    #[n(5)] RemovedMatching { #[n(0)] count: u64, #[n(1)] next: Option<Stamp> },
    #[n(6)] Mounted(#[n(0)] MountGrant),
    /// The master sends this to a holder at any time.
    #[n(7)] LogBatch(#[n(0)] LogBatch),
    /// The reply waits for a holder, and follows.
    #[n(8)] Waiting,
    #[n(9)] Copies {
        #[n(0)] placement: Placement,
        /// Where to copy each of the placement's objects from.
        #[n(1)] sources: Vec<Place>,
        /// Whether to ask for more at once.
        #[n(2)] is_draining: bool,
    },
    #[n(10)] Summary(#[n(0)] Summary),
    /// A drain is over, and has left this many objects that no other holder has.
    #[n(11)] Drained { #[n(0)] left_count: u64 },
    #[n(12)] DiskJob(#[n(0)] DiskJob),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Missing,
    Found,
    Unavailable,
}

impl Presence {
    pub(crate) fn answer(self) -> crate::Result<bool> {
        match self {
            Self::Unavailable => Err(Refusal::Unavailable.into()),
            presence => Ok(presence == Self::Found),
        }
    }
}

/// Encodes presences as one string of bytes, so that no key costs a CBOR item of its own.
mod presences {
    use super::Presence;
    use minicbor::{
        Decoder, Encoder,
        decode::Error as DecodeError,
        encode::{Error, Write},
    };

    pub(super) fn encode<C, W: Write>(
        all: &[Presence],
        encoder: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), Error<W::Error>> {
        encoder.bytes(&all.iter().map(|&it| it as u8).collect::<Vec<_>>())?.ok()
    }

    pub(super) fn decode<C>(
        decoder: &mut Decoder<'_>,
        _: &mut C,
    ) -> Result<Vec<Presence>, DecodeError> {
        let presence = |byte: &u8| match byte {
            0 => Presence::Missing,
            1 => Presence::Found,
            _ => Presence::Unavailable,
        };
        Ok(decoder.bytes()?.iter().map(presence).collect())
    }
}

/// Which objects a drain moves.
#[rustfmt::skip]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub(crate) enum Scope {
    /// The objects that may not be evicted.
    #[n(0)] Durable,
    #[n(1)] All,
}

#[rustfmt::skip]
#[derive(Debug, Encode, Decode)]
pub(crate) struct Item<'a> {
    #[b(0)] pub(crate) key: Key<'a>,
    #[n(1)] pub(crate) len: u64,
    /// The name of the object's group, or an empty one.
    #[b(2)] pub(crate) group: Key<'a>,
}

#[rustfmt::skip]
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Mount {
    #[n(0)] pub(crate) name: String,
    /// The name of the holder's engine.
    #[n(1)] pub(crate) engine: String,
    /// The host and control port of that engine.
    #[n(2)] pub(crate) address: String,
    #[n(3)] pub(crate) start: u64,
    #[n(4)] pub(crate) len: u64,
    /// The address of the fencing token at token index 0.
    #[n(5)] pub(crate) fencing_table_start: u64,
    /// The value that every fencing token has now.
    #[n(6)] pub(crate) token_value: u64,
    /// Whether a write that an earlier mount allowed may still be going on.
    #[n(7)] pub(crate) has_old_writer: bool,
    /// Whether the engine listens on loopback, although the master is on another host.
    #[n(8)] pub(crate) is_loopback_only: bool,
    /// `None` in the holder's first mount.
    #[n(9)] pub(crate) previous: Option<PreviousMount>,
    /// A holder that has a disk mounts it beside its memory, and gives both this random number.
    #[n(10)] pub(crate) pair: Option<u64>,
    /// `None` for memory.
    #[n(11)] pub(crate) disk: Option<DiskMount>,
    /// Tells apart the segments of one holder. Its first memory has zero.
    #[n(12)] #[cbor(default)] pub(crate) number: u32,
}

#[rustfmt::skip]
#[derive(Debug, Default, PartialEq, Encode, Decode)]
pub(crate) struct Placement {
    #[n(0)] pub(crate) holders: Vec<HolderInfo>,
    /// An answer for each key. In a put, an object with no replicas is there already.
    #[n(1)] pub(crate) objects: Vec<Outcome<Placed>>,
    /// How long the operation lasts, from now and from each renewal.
    #[n(2)] pub(crate) timeout: Duration,
    /// Whether the pool has holders besides these.
    #[n(3)] pub(crate) has_others: bool,
    /// Names a put session, or a read that may have indirect replicas.
    #[n(4)] pub(crate) id: Option<Stamp>,
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct HolderInfo {
    #[n(0)] pub(crate) segment: String,
    #[n(1)] pub(crate) engine: String,
    /// The address and the value of the operation's fencing token there.
    #[n(2)] pub(crate) fencing_token: (u64, u64),
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Placed {
    #[n(0)] pub(crate) len: u64,
    #[n(1)] pub(crate) replicas: Vec<Replica>,
}

#[rustfmt::skip]
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Replica {
    /// A position among the placement's holders.
    #[n(0)] pub(crate) holder: u32,
    /// `None` for an indirect replica, and for a kind that this release does not know.
    #[n(1)] pub(crate) place: Option<Place>,
    #[n(2)] pub(crate) indirect: Option<Indirect>,
}

/// Where a holder has the bytes of a replica.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(crate) enum Place {
    /// The bytes lie in memory, from this address on.
    #[n(0)] Contiguous(#[n(0)] u64),
    /// The bytes lie in these extents one after another, each an address and a length.
    #[n(1)] Extents(#[n(0)] Vec<(u64, u64)>),
}

#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) enum Refusal {
    #[n(0)] Invalid(#[n(0)] String),
    #[n(1)] Missing,
    #[n(2)] Unfinished,
    #[n(3)] Leased,
    #[n(4)] NoSegment,
    #[n(5)] NoSpace,
    #[n(6)] Lost,
    #[n(7)] Busy,
    /// Nothing was done, and the request is to be repeated after a pause.
    #[n(8)] NotYet,
    /// This master does not lead, or did not when the connection was opened.
    #[n(9)] Standby,
    /// A holder that has the key, or may have it, does not answer.
    #[n(10)] Unavailable,
    /// A disk has work to do first. The key is to be asked for again.
    #[n(11)] Later,
    /// The replica's bytes on disk do not match its checksum.
    #[n(12)] Damaged,
}

impl<'a> Request<'a> {
    pub(crate) fn drain(segments: &'a [String], targets: &'a [String], is_cancelled: bool) -> Self {
        let [segments, targets] =
            [segments, targets].map(|it| it.iter().map(String::as_str).collect());
        Self::Drain { segments, targets, is_cancelled }
    }

    pub(crate) fn has_reply(&self) -> bool {
        use Request::{Heartbeat, Inventory, Leave, Release, Renew};
        !matches!(self, Release { .. } | Inventory { .. } | Heartbeat(_) | Renew | Leave)
    }

    /// The request's bare keys and its items, of which it has one kind at most.
    fn batch(&self) -> (&[Key<'a>], &[Item<'a>]) {
        match self {
            Self::Exists(keys) | Self::Describe(keys) | Self::Open(keys) | Self::Probe(keys) => {
                (keys, &[])
            }
            Self::Remove { keys, .. } | Self::RemoveReplicas { keys, .. } => (keys, &[]),
            Self::Reserve { items, .. } => (&[], items),
            _ => (&[], &[]),
        }
    }

    /// The keys that the request names.
    pub(crate) fn keys(&self) -> impl Iterator<Item = Key<'a>> {
        let (keys, items) = self.batch();
        keys.iter().copied().chain(items.iter().map(|item| item.key))
    }

    /// Fails if the request is beyond the limits of a batch. Unlike encoding, this takes no memory.
    pub(crate) fn check_size(&self) -> Outcome<()> {
        let (keys, items) = self.batch();
        let count = keys.len() + items.len();
        let item_lens = items.iter().map(|it| it.key.len() + it.group.len());
        let len: usize = keys.iter().map(|key| key.len()).chain(item_lens).sum();
        if count > KEY_COUNT_MAX || len > MASTER.message_len_max as usize {
            let cause = format!(
                "a batch may have {KEY_COUNT_MAX} keys at most, and 64 MiB of them; split the batch"
            );
            return Err(Refusal::Invalid(cause));
        }
        Ok(())
    }
}

impl Mount {
    /// What logs call the segment.
    pub(crate) fn label(&self) -> String {
        let kind = if self.disk.is_some() { "disk of" } else { "segment" };
        format!("the {kind} {:?}", self.name)
    }
}

impl Placement {
    /// Whether the connection now has an operation.
    pub(crate) fn has_bytes_to_move(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Whether there are `key_count` objects, each at possible addresses of a listed holder.
    pub(crate) fn is_valid(&self, key_count: usize) -> bool {
        let is_valid = |object: &Placed| {
            object.replicas.iter().all(|Replica { holder, place, .. }| {
                (*holder as usize) < self.holders.len()
                    && place.as_ref().is_none_or(|place| place.holds(object.len))
            })
        };
        self.objects.len() == key_count && self.objects.iter().flatten().all(is_valid)
    }
}

impl Placed {
    /// Whether this release knows the kind of each of the object's places, as a writer must.
    pub(crate) fn is_known(&self) -> bool {
        self.replicas.iter().all(|it| it.place.is_some())
    }

    /// The replicas of the kinds that this release knows, each with the position of its holder.
    pub(crate) fn places(&self) -> impl Iterator<Item = (usize, &Place)> + Clone {
        self.replicas.iter().filter_map(|it| Some((it.holder as usize, it.place.as_ref()?)))
    }

    /// The indirect replicas, each with the position of its holder.
    pub(crate) fn indirect(&self) -> impl Iterator<Item = (usize, Indirect)> {
        self.replicas.iter().filter_map(|it| Some((it.holder as usize, it.indirect?)))
    }
}

impl Place {
    /// Whether the place has space for `len` bytes, at addresses that exist.
    pub(crate) fn holds(&self, len: u64) -> bool {
        match self {
            Self::Contiguous(start) => start.checked_add(len).is_some(),
            Self::Extents(extents) => {
                let add = |sum: u64, &(start, len): &(u64, u64)| {
                    start.checked_add(len).and(sum.checked_add(len))
                };
                extents.iter().try_fold(0, add).is_some_and(|sum| len <= sum)
            }
        }
    }

    /// Gives `visit` the address and length of each range that has some of the `len` bytes at
    /// `offset`, in order. The place must [hold](Self::holds) them.
    pub(crate) fn visit(&self, mut offset: u64, mut len: u64, mut visit: impl FnMut(u64, u64)) {
        match self {
            Self::Contiguous(start) => visit(start + offset, len),
            Self::Extents(extents) => {
                for &(start, extent_len) in extents {
                    let skipped = offset.min(extent_len);
                    let taken = len.min(extent_len - skipped);
                    offset -= skipped;
                    len -= taken;
                    if taken > 0 {
                        visit(start + skipped, taken);
                    }
                    if len == 0 {
                        break;
                    }
                }
            }
        }
    }

    /// The address of the first byte.
    pub(crate) fn start(&self) -> u64 {
        match self {
            Self::Contiguous(start) => *start,
            Self::Extents(extents) => extents.first().map_or(0, |extent| extent.0),
        }
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// How a put places and keeps its objects. Its CBOR form, like that of [`SoftPin`], belongs to the
/// master's protocol and is no part of the API.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct PutOptions {
    /// How many segments are to have a copy, on as many hosts as can be. With fewer that have
    /// space, or beyond 16, there are fewer copies. One by default.
    #[n(0)] pub replica_count: usize,
    /// The names of up to 256 segments to try first. An unknown name counts for nothing.
    #[n(1)] pub preferred_segments: Vec<String>,
    /// Whether to try the writer's own segment next, and then the others of its host.
    #[n(2)] pub prefers_same_host: bool,
    /// Whether the objects are evicted only when no others can be.
    #[n(3)] pub soft_pin: SoftPin,
    /// Whether the objects are never evicted.
    #[n(4)] pub is_hard_pinned: bool,
    /// Whether the objects take the place of those with their keys, and take over their pins and
    /// leases. The old value serves until the new is whole, so the pool needs space for both.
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
    /// Pinned only as long as the object that it replaces would have been. This is the default.
    #[n(0)] Inherited,
    /// Not pinned.
    #[n(1)] Off,
    /// Pinned for this long, or for the master's default.
    #[n(2)] On(#[n(0)] Option<Duration>),
}

/// The host in a segment's name.
pub(crate) fn host_of(name: &str) -> &str {
    HostName::parse(name).map_or(name, |name| name.host)
}

/// Appends `message` to the bytes that it is given.
pub(crate) fn encoder(message: &impl Encode<()>) -> impl Fn(Vec<u8>) -> Vec<u8> {
    move |mut bytes| {
        minicbor::encode(message, &mut bytes).expect("a vector takes any message");
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_5_keeps_its_bytes() {
        let items = vec![Item { key: b"k"[..].into(), len: 300, group: b""[..].into() }];
        let options = PutOptions::default();
        let (writer, avoided) = ("w", vec!["e"]);
        let request = Request::Reserve {
            items,
            options,
            writer,
            avoided,
            waits_for_disks: true,
            is_session: false,
        };
        assert_eq!(
            encoder(&request)(Vec::new()),
            b"\x82\x05\x86\x81\x83\x41k\x19\x01\x2c\x40\x86\x01\x80\xf4\x82\0\x80\xf4\xf4\x61w\x81\x61e\xf5\xf4"
        );
        let replicas =
            vec![Replica { holder: 0, place: Some(Place::Contiguous(6)), indirect: None }];
        let placement = Placement {
            holders: vec![HolderInfo {
                segment: "s".into(),
                engine: "e".into(),
                fencing_token: (8, 9),
            }],
            objects: vec![Ok(Placed { len: 5, replicas }), Err(Refusal::Busy)],
            timeout: Duration::from_secs(7),
            has_others: true,
            id: None,
        };
        assert_eq!(
            encoder(&Reply::Placed(placement))(Vec::new()),
            b"\x82\x03\x81\x84\x81\x83\x61s\x61e\x82\x08\x09\
              \x82\x82\0\x82\x05\x81\x82\0\x82\0\x81\x06\x82\x01\x82\x07\x80\x82\x07\0\xf5"
        );
    }

    #[test]
    fn later_fields_records_and_kinds_of_place_are_skipped() {
        // Two replicas, one in a place of kind 9 and one with a fourth field, and then a third
        // field.
        let later = b"\x83\x05\x82\x82\0\x82\x09\x81\x61d\x84\x01\x82\0\x81\x06\xf6\xf5\x63new";
        let placed: Placed = minicbor::decode(later).unwrap();
        assert_eq!(placed.places().collect::<Vec<_>>(), [(1, &Place::Contiguous(6))]);

        let records = encoder(&LogRecord::Check)(b"\x82\x17\x81\x61x".into());
        assert_eq!(
            records_in(&records).map(Result::unwrap).collect::<Vec<_>>(),
            [LogRecord::Check]
        );
    }

    #[test]
    fn range_is_found_among_extents() {
        let (place, mut ranges) = (Place::Extents(vec![(100, 8), (200, 8), (300, 8)]), Vec::new());
        place.visit(10, 7, |start, len| ranges.push((start, len)));
        assert_eq!(ranges, [(202, 6), (300, 1)]);
        assert!(place.holds(24) && !place.holds(25));
    }
}
