//! What passes between the master and a holder, so that the holder can tell a later master what
//! its segment holds.
//!
//! The master writes *notes*, and sends them in *pages*. The holder records them in its *ledger*.

use super::Key;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::time::Duration;

/// A moment in the life of a pool. It names an object's version, and a holder as a *member*.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stamp {
    /// Each master has its own.
    pub(crate) epoch: u64,
    pub(crate) sequence: u64,
}

impl Stamp {
    /// On a roster, it stands for holders of an earlier master whose names are not known.
    pub(crate) const STRANGERS: Self = Self { epoch: 0, sequence: 0 };
}

/// One whole replica.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record<'a> {
    pub(crate) offset: u64,
    pub(crate) len: u64,
    #[serde(borrow)]
    pub(crate) key: Key<'a>,
    pub(crate) group: Key<'a>,
    pub(crate) version: Stamp,
    /// How many its object is to have.
    pub(crate) replica_count: u8,
    pub(crate) is_hard_pinned: bool,
    /// What is left of it.
    pub(crate) soft_pin: Duration,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note<'a> {
    Stored(#[serde(borrow)] Record<'a>),
    /// The replica at this offset is no more.
    Dropped(u64),
    /// The *roster*, the members of the pool, has gained one.
    Joined(Stamp),
    Left(Stamp),
    /// Every other member has this holder on its roster.
    Enrolled,
    /// The permit of this slot is to be revoked.
    Revoke(u32),
    /// Asks only for an answer.
    Check,
    /// The segment has objects that lack a replica.
    Rebuild,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) stamp: Stamp,
    /// The `sent_at` of the latest beat that the master has heard, if that is news.
    pub(crate) echo: Option<Duration>,
    /// Encoded one after another. A page that has any is answered with a beat.
    pub(crate) notes: ByteBuf,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Beat {
    /// On the holder's clock.
    pub(crate) sent_at: Duration,
    /// How many pages with notes it has recorded from this line.
    pub(crate) page_count: u64,
    /// Nothing goes on under the revoked permits of these slots.
    pub(crate) cut_off: Vec<u32>,
}

/// What a holder was under an earlier mount.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Past {
    pub(crate) member: Stamp,
    /// That of the last page that it recorded.
    pub(crate) stamp: Stamp,
    pub(crate) roster: Vec<Stamp>,
    /// As in its [`Admission`].
    pub(crate) timeout: Duration,
    /// Whether it is enrolled, and its master cannot have given it up.
    pub(crate) has_ledger: bool,
    /// Whether no master can have ruled for a whole `timeout` since then, unseen by it.
    pub(crate) has_kept_watch: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Admission {
    /// If it is that of the holder's past, the master takes its ledger. Otherwise that is void.
    pub(crate) member: Stamp,
    pub(crate) stamp: Stamp,
    pub(crate) roster: Vec<Stamp>,
    /// The master gives the holder up no sooner than this after it last heard from it.
    pub(crate) timeout: Duration,
}
