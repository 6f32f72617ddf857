//! What a master saves for its successors: the member list, and the removal log.
//!
//! The state is a few named *blobs* in a [`Storage`], each of which is replaced as a whole. The
//! head says which chunks the log has, so a save takes effect when the head is written.

use super::{
    Time, later,
    removals::{Removal, RemovalLog},
};
use crate::{
    Error, Result,
    host::Storage,
    protocol::{Stamp, encoder},
};
use minicbor::{Decode, Encode};
use std::{ops::Range, time::Duration};
use xxhash_rust::xxh3::xxh3_64;

/// A blob is this mark, the version of the format, a checksum of the rest, and CBOR.
const MARK: &[u8; 7] = b"kvstate";
const FORMAT_VERSION: u8 = 1;
const HEAD: &str = "head";
/// Format 1 fixes this name.
const MEMBER_LIST: &str = "roster";
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[rustfmt::skip]
#[derive(Default, Encode, Decode)]
struct Head {
    #[n(0)] epoch: u64,
    #[n(1)] chunks: Range<u64>,
    /// The number of the log's first removal.
    #[n(2)] start: u64,
    #[n(3)] tail: Vec<Removal>,
}

/// The holders for which the removal log is complete.
#[rustfmt::skip]
#[derive(Default, Encode, Decode)]
pub(super) struct SavedMembers {
    /// Whether holders that the list lacks may still come, from a master whose state is lost.
    #[n(0)] pub(super) is_open: bool,
    #[n(1)] pub(super) members: Vec<SavedMember>,
}

#[rustfmt::skip]
#[derive(Encode, Decode)]
pub(super) struct SavedMember {
    #[n(0)] pub(super) stamp: Stamp,
    /// The host and control port of the member's engine.
    #[n(1)] pub(super) address: String,
    /// The number of the first removal in the log that the member may need.
    #[n(2)] pub(super) needs_from: u64,
    /// False once the member was given up.
    #[n(3)] pub(super) is_awaited: bool,
    /// Tells apart the segments of one holder. `None` stands for zero.
    #[n(4)] pub(super) number: Option<u32>,
    /// The holder's name. `None` stands for its address.
    #[n(5)] pub(super) name: Option<String>,
}

/// What a master starts its term with.
#[derive(Default)]
pub struct InitialState {
    pub(super) epoch: u64,
    /// The epoch of the master that saved the state, or zero.
    pub(super) earlier_epoch: u64,
    pub(super) members: SavedMembers,
    pub(super) removals: RemovalLog,
    has_storage: bool,
}

/// Blobs to write in order, or with no bytes to delete.
pub struct Save(Vec<(String, Option<Vec<u8>>)>);

/// How far the storage has followed the master. Each change has a *revision*.
#[derive(Default)]
pub(super) struct Persistence {
    has_storage: bool,
    revision: u64,
    members_revision: u64,
    /// The revision of the latest expulsion or new epoch. Nothing that a successor must honour is
    /// acknowledged until it is saved.
    critical_revision: u64,
    saved: Checkpoint,
    being_saved: Option<Checkpoint>,
    /// When to try again after a failure.
    retry_at: Option<Time>,
}

#[derive(Default)]
struct Checkpoint {
    revision: u64,
    chunks: Range<u64>,
}

impl InitialState {
    /// The state of a master that has had no predecessor, and will have no successor.
    pub fn none(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }

    /// The state of a master that may have had a predecessor, but has no storage.
    pub fn unknown(epoch: u64) -> Self {
        Self { members: SavedMembers { is_open: true, members: Vec::new() }, ..Self::none(epoch) }
    }

    /// Reads what `storage` has, and writes there that a term with at least `epoch` has begun.
    pub fn restore(storage: &dyn Storage, epoch: u64) -> Result<Self> {
        let mut save = Save(Vec::new());
        let found = Self::read(storage, epoch)?.unwrap_or_else(|| {
            let unknown = Self::unknown(epoch);
            save.add(MEMBER_LIST, &unknown.members);
            unknown
        });
        save.add(HEAD, &Head::of(found.epoch, &found.removals));
        save.perform(storage).map(|()| Self { has_storage: true, ..found })
    }

    /// Makes the state in `storage` count as lost.
    pub(crate) fn invalidate(storage: &dyn Storage) -> Result<()> {
        storage.write(HEAD, None)
    }

    /// `None` if any blob is missing or damaged.
    fn read(storage: &dyn Storage, epoch: u64) -> Result<Option<Self>> {
        let head = read::<Head>(storage, HEAD)?;
        let (Some(head), Some(members)) = (head, read(storage, MEMBER_LIST)?) else {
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
            members,
            removals: RemovalLog::restore(head.start, head.chunks.start, chunks, head.tail),
            has_storage: true,
        }))
    }
}

impl Head {
    fn of(epoch: u64, log: &RemovalLog) -> Self {
        let (chunks, start) = (log.chunk_numbers(), log.numbers().start);
        Self { epoch, chunks, start, tail: log.tail().into() }
    }
}

impl Save {
    /// Writes the blobs. On success they all outlast a power cut.
    pub fn perform(&self, storage: &dyn Storage) -> Result<()> {
        self.0.iter().try_for_each(|(name, blob)| storage.write(name, blob.as_deref()))
    }

    fn add(&mut self, name: &str, value: &impl Encode<()>) {
        let body = encoder(value)(Vec::new());
        let blob = [&MARK[..], &[FORMAT_VERSION], &xxh3_64(&body).to_le_bytes(), &body].concat();
        self.0.push((name.into(), Some(blob)));
    }
}

impl Persistence {
    pub(super) fn new(initial: &InitialState) -> Self {
        let saved = Checkpoint { revision: 0, chunks: initial.removals.chunk_numbers() };
        Self { has_storage: initial.has_storage, saved, ..Self::default() }
    }

    /// Returns the change's revision.
    pub(super) fn mark_changed(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    /// Returns the change's revision.
    pub(super) fn mark_members_changed(&mut self) -> u64 {
        self.members_revision = self.mark_changed();
        self.members_revision
    }

    pub(super) fn mark_critical_change(&mut self) {
        self.critical_revision = self.mark_changed();
    }

    pub(super) fn critical_revision(&self) -> u64 {
        self.critical_revision
    }

    /// Returns the revision that must be saved before these and all earlier removals are safe.
    pub(super) fn log_removals(&mut self, log: &mut RemovalLog, removals: Vec<Removal>) -> u64 {
        if removals.is_empty() {
            return self.critical_revision;
        }
        log.append(removals);
        self.mark_changed()
    }

    pub(super) fn has_storage(&self) -> bool {
        self.has_storage
    }

    pub(super) fn has_saved(&self, revision: u64) -> bool {
        !self.has_storage || revision <= self.saved.revision
    }

    pub(super) fn has_saved_all(&self) -> bool {
        self.has_saved(self.revision)
    }

    pub(super) fn wants_save(&self, now: Time) -> bool {
        !self.has_saved_all()
            && self.being_saved.is_none()
            && self.retry_at.is_none_or(|it| it <= now)
    }

    /// What to write now. The result of writing it must go to `finish_save`.
    pub(super) fn take_save(
        &mut self,
        now: Time,
        epoch: u64,
        log: &RemovalLog,
        members: impl FnOnce() -> SavedMembers,
    ) -> Option<Save> {
        if !self.wants_save(now) {
            return None;
        }
        let (mut save, chunks) = (Save(Vec::new()), log.chunk_numbers());
        for (number, chunk) in log.chunks().filter(|it| !self.saved.chunks.contains(&it.0)) {
            save.add(&chunk_name(number), chunk);
        }
        // The list goes before the head, which may drop removals that a member of the old list
        // needs.
        if self.saved.revision < self.members_revision {
            save.add(MEMBER_LIST, &members());
        }
        save.add(HEAD, &Head::of(epoch, log));
        let dropped = self.saved.chunks.clone().filter(|number| !chunks.contains(number));
        save.0.extend(dropped.map(|number| (chunk_name(number), None)));
        self.being_saved = Some(Checkpoint { revision: self.revision, chunks });
        Some(save)
    }

    /// Returns whether more is saved than before.
    pub(super) fn finish_save(&mut self, now: Time, result: Result<()>) -> bool {
        let Some(checkpoint) = self.being_saved.take() else { return false };
        let has_failed_before = self.retry_at.take().is_some();
        if let Err(error) = result {
            if !has_failed_before {
                log::warn!("{error}; removals that a holder has not confirmed must wait");
            }
            self.retry_at = Some(later(now, RETRY_PAUSE));
            return false;
        }
        if has_failed_before {
            log::warn!("the master can save its state again");
        }
        self.saved = checkpoint;
        true
    }
}

fn chunk_name(number: u64) -> String {
    format!("removals-{number}")
}

/// `None` if the blob is missing or damaged.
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
