//! What a holder knows of its segment, and whether it has stayed in contact with its masters.
//!
//! A master acknowledges a removal that a holder has not applied only once it has led for
//! [`SILENCE_MAX`] without hearing that holder. So the index has missed none while the holder can
//! account for every stretch of that length: its master heard it, or there was no master.

use crate::protocol::{IndexEntry, LogRecord, PreviousMount, SILENCE_MAX, Stamp, encoder};
use std::{collections::BTreeMap, time::Duration};

/// The bytes of entries in one part of an inventory. A part has at least one entry.
const PART_LEN: usize = 256 << 10;

#[derive(Default)]
pub(super) struct ReplicaIndex {
    pub(super) member: Stamp,
    /// The stamp of the latest log batch.
    pub(super) stamp: Stamp,
    /// The segment's replicas, by offset.
    entries: BTreeMap<u64, StoredEntry>,
    hard_pinned_count: usize,
    /// The latest time that the holder can account for, unless there is an earlier one that it
    /// cannot.
    in_contact_at: Option<Duration>,
}

struct StoredEntry {
    encoded: Box<[u8]>,
    applied_at: Duration,
    is_hard_pinned: bool,
}

impl ReplicaIndex {
    pub(super) fn new(member: Stamp) -> Self {
        Self { member, stamp: member, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn has_hard_pinned(&self) -> bool {
        self.hard_pinned_count > 0
    }

    pub(super) fn apply(&mut self, record: &LogRecord<'_>, now: Duration) {
        let old = match record {
            LogRecord::Stored(entry @ IndexEntry { is_hard_pinned, .. }) => {
                self.hard_pinned_count += usize::from(*is_hard_pinned);
                let encoded = encoder(entry)(Vec::new()).into();
                let stored =
                    StoredEntry { encoded, applied_at: now, is_hard_pinned: *is_hard_pinned };
                self.entries.insert(entry.extent.0, stored)
            }
            LogRecord::Dropped(offset) => self.entries.remove(offset),
            LogRecord::Revoke(_) | LogRecord::Check | LogRecord::Copy => None,
        };
        self.hard_pinned_count -= usize::from(old.is_some_and(|it| it.is_hard_pinned));
    }

    /// Our master heard us at `time` or later, and we have applied all its log records up to then.
    pub(super) fn mark_heard(&mut self, time: Duration) {
        self.in_contact_at = Some(time);
    }

    /// At some moment since `asked_at` there was no master.
    pub(super) fn mark_no_master(&mut self, asked_at: Duration, now: Duration) {
        self.in_contact_at = self.has_stayed_in_contact(now).then_some(asked_at);
    }

    /// Describes the previous mount to a master that we have reached by `now`.
    pub(super) fn previous(&self, now: Duration) -> PreviousMount {
        PreviousMount {
            member: self.member,
            stamp: self.stamp,
            entry_count: self.entries.len() as u64,
            has_stayed_in_contact: self.has_stayed_in_contact(now),
        }
    }

    /// The entries as they stand `now`, in parts that each fit in a message.
    pub(super) fn inventory(&self, now: Duration) -> impl Iterator<Item = Vec<IndexEntry<'_>>> {
        let mut rest = self.entries.values();
        std::iter::from_fn(move || {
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
            Some(part).filter(|part| !part.is_empty())
        })
    }

    /// Contact lapses a little early, in case the master's clock is faster than ours.
    fn has_stayed_in_contact(&self, now: Duration) -> bool {
        self.in_contact_at.is_some_and(|it| now.saturating_sub(it) < SILENCE_MAX - SILENCE_MAX / 32)
    }
}
