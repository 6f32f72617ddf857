//! What a holder knows of a segment, and whether it has stayed in contact with its masters.
//!
//! A master acknowledges a removal that a holder has not applied only once it has led for
//! [`SILENCE_MAX`] without hearing that holder. So the index has missed none while the holder can
//! account for every stretch of that length: its master heard it, or there was no master.

use crate::{
    Result,
    protocol::{IndexEntry, MountGrant, PreviousMount, SILENCE_MAX, Stamp, encoder},
};
use std::{collections::BTreeMap, time::Duration};

/// The bytes of entries in one part of an inventory. A part has at least one entry.
pub(crate) const PART_LEN: usize = 256 << 10;

pub(super) struct ReplicaIndex {
    /// `None` until a master has given the segment an id.
    pub(super) member: Option<Stamp>,
    /// The stamp of the latest log batch.
    pub(super) stamp: Stamp,
    pub(super) entries: Box<dyn Entries>,
    /// The latest time that the holder can account for, unless there is an earlier one that it
    /// cannot.
    in_contact_at: Option<Duration>,
}

/// The entries of a replica index, by the offsets of their replicas. They last as long as their
/// segment's bytes do: in memory, or in a file.
pub(crate) trait Entries: Send {
    fn len(&self) -> usize;

    fn insert(&mut self, entry: IndexEntry<'_>, now: Duration);

    fn remove(&mut self, offset: u64);

    /// Drops all entries, since the segment is now the new member of `grant`.
    fn restart(&mut self, grant: &MountGrant) -> Result<()>;

    /// Gives `send` the entries as they stand `now`, by rising offset, in parts that each fit in a
    /// message.
    fn inventory(
        &mut self,
        now: Duration,
        send: &mut dyn FnMut(Vec<IndexEntry<'_>>) -> Result<()>,
    ) -> Result<()>;

    /// Makes the changes up to `stamp` outlast a power cut, where the segment would. After a
    /// failure the new entries are gone, and the removals are tried again with the next call.
    fn persist(&mut self, _stamp: Stamp) -> Result<()> {
        Ok(())
    }

    /// How many entries were found damaged since the last call.
    fn take_damaged_count(&mut self) -> u64 {
        0
    }

    /// Whether an object with a hard pin would be lost if the holder ended now.
    fn has_hard_pinned_at_risk(&self) -> bool {
        false
    }
}

#[derive(Default)]
pub(super) struct MemoryEntries {
    by_offset: BTreeMap<u64, StoredEntry>,
    hard_pinned_count: usize,
}

struct StoredEntry {
    encoded: Box<[u8]>,
    applied_at: Duration,
    is_hard_pinned: bool,
}

impl ReplicaIndex {
    pub(super) fn new(entries: Box<dyn Entries>, member: Option<Stamp>, stamp: Stamp) -> Self {
        Self { member, stamp, entries, in_contact_at: None }
    }

    /// The master has not accepted the index, or there was none.
    pub(super) fn restart(&mut self, grant: &MountGrant) -> Result<()> {
        (self.member, self.in_contact_at) = (None, None);
        self.entries.restart(grant)?;
        (self.member, self.stamp) = (Some(grant.member), grant.member);
        Ok(())
    }

    /// Our master heard us at `time` or later, and we have applied all its log records up to then.
    pub(super) fn mark_heard(&mut self, time: Duration) {
        self.in_contact_at = Some(time);
    }

    /// At some moment since `asked_at` there was no master.
    pub(super) fn mark_no_master(&mut self, asked_at: Duration, now: Duration) {
        self.in_contact_at = self.has_stayed_in_contact(now).then_some(asked_at);
    }

    /// Describes the previous mount, if there was one, to a master that we have reached by `now`.
    pub(super) fn previous(&self, now: Duration) -> Option<PreviousMount> {
        Some(PreviousMount {
            member: self.member?,
            stamp: self.stamp,
            entry_count: self.entries.len() as u64,
            has_stayed_in_contact: self.has_stayed_in_contact(now),
        })
    }

    /// Contact lapses a little early, in case the master's clock is faster than ours.
    fn has_stayed_in_contact(&self, now: Duration) -> bool {
        self.in_contact_at.is_some_and(|it| now.saturating_sub(it) < SILENCE_MAX - SILENCE_MAX / 32)
    }
}

impl MemoryEntries {
    fn uncount(&mut self, old: Option<StoredEntry>) {
        self.hard_pinned_count -= usize::from(old.is_some_and(|it| it.is_hard_pinned));
    }
}

impl Entries for MemoryEntries {
    fn len(&self) -> usize {
        self.by_offset.len()
    }

    fn insert(&mut self, entry: IndexEntry<'_>, now: Duration) {
        let (encoded, is_hard_pinned) = (encoder(&entry)(Vec::new()).into(), entry.is_hard_pinned);
        self.hard_pinned_count += usize::from(is_hard_pinned);
        let stored = StoredEntry { encoded, applied_at: now, is_hard_pinned };
        let old = self.by_offset.insert(entry.extent.0, stored);
        self.uncount(old);
    }

    fn remove(&mut self, offset: u64) {
        let old = self.by_offset.remove(&offset);
        self.uncount(old);
    }

    fn restart(&mut self, _: &MountGrant) -> Result<()> {
        *self = Self::default();
        Ok(())
    }

    fn inventory(
        &mut self,
        now: Duration,
        send: &mut dyn FnMut(Vec<IndexEntry<'_>>) -> Result<()>,
    ) -> Result<()> {
        let mut rest = self.by_offset.values().peekable();
        while rest.peek().is_some() {
            let (mut part, mut len) = (Vec::new(), 0);
            while len < PART_LEN
                && let Some(stored) = rest.next()
            {
                let entry: IndexEntry<'_> =
                    minicbor::decode(&stored.encoded).expect("we encoded it");
                let soft_pin = entry.soft_pin.saturating_sub(now - stored.applied_at);
                part.push(IndexEntry { soft_pin, ..entry });
                len += stored.encoded.len();
            }
            send(part)?;
        }
        Ok(())
    }

    fn has_hard_pinned_at_risk(&self) -> bool {
        self.hard_pinned_count > 0
    }
}
