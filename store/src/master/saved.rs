//! What a master keeps for its successors: the *member list* of its holders, and the log of removals.
//!
//! It is a few named *blobs* in a [`Storage`], each of which is replaced as a whole. The head says
//! which chunks the log has, so a save takes effect when the head is written.

use super::{
    State, Time, later,
    removals::{Log, Removal},
};
use crate::{
    Error, Result,
    host::Storage,
    protocol::{Stamp, encoder},
};
use minicbor::{Decode, Encode};
use std::{ops::Range, time::Duration};
use xxhash_rust::xxh3::xxh3_64;

/// A blob is this, the version of the format, a checksum of the rest, and CBOR.
const MARK: &[u8; 7] = b"kvstate";
const FORMAT_VERSION: u8 = 1;
const HEAD: &str = "head";
const MEMBER_LIST: &str = "roster";
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[rustfmt::skip]
#[derive(Default, Encode, Decode)]
struct Head {
    #[n(0)] epoch: u64,
    #[n(1)] chunks: Range<u64>,
    /// The number of the log's first entry.
    #[n(2)] start: u64,
    #[n(3)] tail: Vec<Removal>,
}

/// The holders for which the log is complete.
#[rustfmt::skip]
#[derive(Default, Encode, Decode)]
pub(super) struct MemberList {
    /// Whether holders that it lacks may still come, from a master whose state is lost.
    #[n(0)] pub(super) is_open: bool,
    #[n(1)] pub(super) members: Vec<Member>,
}

#[rustfmt::skip]
#[derive(Encode, Decode)]
pub(super) struct Member {
    #[n(0)] pub(super) stamp: Stamp,
    /// As in its mount.
    #[n(1)] pub(super) address: String,
    /// The number of the first entry of the log that it may need.
    #[n(2)] pub(super) needs_from: u64,
    /// False once it was given up.
    #[n(3)] pub(super) is_awaited: bool,
}

/// What a master starts its term with.
#[derive(Default)]
pub struct InitialState {
    pub(super) epoch: u64,
    /// That of the master that saved it, or zero.
    pub(super) earlier_epoch: u64,
    pub(super) member_list: MemberList,
    pub(super) log: Log,
    pub(super) has_storage: bool,
}

/// Blobs to write in order, or with no bytes to delete.
pub struct Save(Vec<(String, Option<Vec<u8>>)>);

/// How far the storage has followed the master. Each change has a *revision*.
#[derive(Default)]
pub(super) struct Saving {
    has_storage: bool,
    revision: u64,
    member_list_revision: u64,
    /// The revision and the log's chunks, as they are saved and as they are being saved.
    saved: (u64, Range<u64>),
    under_way: Option<(u64, Range<u64>)>,
    /// After a failure.
    retry_at: Option<Time>,
}

impl InitialState {
    /// For a master that has had no predecessor, and will have no successor.
    pub fn none(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }

    /// For one that may have had a predecessor, but has no storage.
    pub fn unknown(epoch: u64) -> Self {
        Self { member_list: MemberList { is_open: true, members: Vec::new() }, ..Self::none(epoch) }
    }

    /// Reads what `storage` has, and records there that a term with at least `epoch` has begun.
    pub fn restore(storage: &dyn Storage, epoch: u64) -> Result<Self> {
        let mut save = Save(Vec::new());
        let found = Self::read(storage, epoch)?.unwrap_or_else(|| {
            let unknown = Self::unknown(epoch);
            save.add(MEMBER_LIST, &unknown.member_list);
            unknown
        });
        save.add(HEAD, &Head::of(found.epoch, &found.log));
        save.perform(storage).map(|()| Self { has_storage: true, ..found })
    }

    /// Has what `storage` holds count as lost.
    pub(crate) fn invalidate(storage: &dyn Storage) -> Result<()> {
        storage.write(HEAD, None)
    }

    /// `None` if any of it is missing or damaged.
    fn read(storage: &dyn Storage, epoch: u64) -> Result<Option<Self>> {
        let (Some(head), Some(member_list)) =
            (read::<Head>(storage, HEAD)?, read(storage, MEMBER_LIST)?)
        else {
            return Ok(None);
        };
        let chunks = head.chunks.clone().map(|number| read(storage, &chunk_name(number)));
        let Some(chunks) = chunks.collect::<Result<Option<_>>>()? else {
            log::warn!("the master's state lacks a part of its log, and so counts as lost");
            return Ok(None);
        };
        Ok(Some(Self {
            epoch: epoch.max(head.epoch.saturating_add(1)),
            earlier_epoch: head.epoch,
            member_list,
            log: Log::new((head.start, head.chunks.start), chunks, head.tail),
            has_storage: true,
        }))
    }
}

impl Head {
    fn of(epoch: u64, log: &Log) -> Self {
        Self {
            epoch,
            chunks: log.chunk_numbers(),
            start: log.numbers.start,
            tail: log.tail.clone(),
        }
    }
}

impl Save {
    /// On success, all of it outlasts a power cut.
    pub fn perform(&self, storage: &dyn Storage) -> Result<()> {
        self.0.iter().try_for_each(|(name, blob)| storage.write(name, blob.as_deref()))
    }

    fn add(&mut self, name: &str, value: &impl Encode<()>) {
        let body = encoder(value)(Vec::new());
        let blob = [&MARK[..], &[FORMAT_VERSION], &xxh3_64(&body).to_le_bytes(), &body].concat();
        self.0.push((name.into(), Some(blob)));
    }
}

impl Saving {
    pub(super) fn new(initial: &InitialState) -> Self {
        let saved = (0, initial.log.chunk_numbers());
        Self { has_storage: initial.has_storage, saved, ..Self::default() }
    }

    /// Gives the change's revision.
    pub(super) fn record_change(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    /// The same for a change to the member list.
    pub(super) fn record_member_list_change(&mut self) -> u64 {
        self.member_list_revision = self.record_change();
        self.member_list_revision
    }

    pub(super) fn has_saved(&self, revision: u64) -> bool {
        !self.has_storage || revision <= self.saved.0
    }

    pub(super) fn has_saved_all(&self) -> bool {
        self.has_saved(self.revision)
    }
}

impl State {
    pub(crate) fn wants_save(&self) -> bool {
        let Saving { under_way, retry_at, .. } = &self.saving;
        !self.saving.has_saved_all()
            && under_way.is_none()
            && retry_at.is_none_or(|it| it <= self.now)
    }

    /// What to write now. Its result must go to `handle_save`.
    pub(crate) fn take_save(&mut self) -> Option<Save> {
        self.wants_save().then_some(())?;
        let (mut save, chunks) = (Save(Vec::new()), self.log.chunk_numbers());
        let (saved_revision, saved_chunks) = self.saving.saved.clone();
        for (number, chunk) in chunks.clone().zip(&self.log.chunks) {
            if !saved_chunks.contains(&number) {
                save.add(&chunk_name(number), chunk);
            }
        }
        // Before the head, which may drop entries that a member of the old member list needs.
        if saved_revision < self.saving.member_list_revision {
            save.add(MEMBER_LIST, &self.member_list.to_save());
        }
        save.add(HEAD, &Head::of(self.stamp.epoch, &self.log));
        let dropped = saved_chunks.filter(|number| !chunks.contains(number));
        save.0.extend(dropped.map(|number| (chunk_name(number), None)));
        self.saving.under_way = Some((self.saving.revision, chunks));
        Some(save)
    }

    pub(crate) fn handle_save(&mut self, result: Result<()>) {
        let Some(under_way) = self.saving.under_way.take() else { return };
        match (result, self.saving.retry_at.take()) {
            (Ok(()), failed_before) => {
                if failed_before.is_some() {
                    log::warn!("the master can save its state again");
                }
                self.saving.saved = under_way;
                self.review_waits();
            }
            (Err(error), failed_before) => {
                if failed_before.is_none() {
                    log::warn!("{error}; removals that a holder has not confirmed must wait");
                }
                self.saving.retry_at = Some(later(self.now, RETRY_PAUSE));
            }
        }
    }
}

fn chunk_name(number: u64) -> String {
    format!("removals-{number}")
}

/// `None` if it is missing or damaged.
fn read<T: for<'a> Decode<'a, ()>>(storage: &dyn Storage, name: &str) -> Result<Option<T>> {
    let Some(blob) = storage.read(name)? else { return Ok(None) };
    let rest = blob.strip_prefix(MARK).and_then(<[u8]>::split_first);
    let rest = rest.and_then(|(&version, rest)| Some((version, rest.split_first_chunk()?)));
    let value = match rest {
        Some((version, _)) if version > FORMAT_VERSION => {
            return Err(Error::invalid(format!(
                "the master's state has format {version}, from a later release; this one reads \
                 format {FORMAT_VERSION}"
            )));
        }
        Some((_, (sum, body))) if *sum == xxh3_64(body).to_le_bytes() => {
            minicbor::decode(body).ok()
        }
        _ => None,
    };
    if value.is_none() {
        log::warn!("the {name:?} of the master's state is damaged, so the state counts as lost");
    }
    Ok(value)
}
