//! What a holder knows of its segment, and whether it has kept in touch.
//!
//! A master acknowledges a removal that a holder has not recorded only once it has led for
//! [`SILENCE_MAX`] without hearing that holder. So the ledger has missed none while the holder can
//! account for every stretch of that length: its master heard it, or there was no master.

use crate::protocol::{Note, Past, Record, SILENCE_MAX, Stamp, encoder};
use std::{collections::BTreeMap, time::Duration};

/// In bytes of records, of which a part has at least one.
const PART_LEN: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) member: Stamp,
    /// That of the latest page.
    pub(super) stamp: Stamp,
    /// By offset.
    records: BTreeMap<u64, Entry>,
    hard_pinned_count: usize,
    /// The latest time that it can account for, unless there is an earlier one that it cannot.
    assured_at: Option<Duration>,
}

struct Entry {
    encoded: Box<[u8]>,
    noted_at: Duration,
    is_hard_pinned: bool,
}

impl Ledger {
    pub(super) fn new(member: Stamp) -> Self {
        Self { member, stamp: member, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    pub(super) fn has_hard_pinned(&self) -> bool {
        self.hard_pinned_count > 0
    }

    pub(super) fn record(&mut self, note: &Note<'_>, now: Duration) {
        let old = match note {
            Note::Stored(record @ Record { is_hard_pinned, .. }) => {
                self.hard_pinned_count += usize::from(*is_hard_pinned);
                let encoded = encoder(record)(Vec::new()).into();
                let entry = Entry { encoded, noted_at: now, is_hard_pinned: *is_hard_pinned };
                self.records.insert(record.room.0, entry)
            }
            Note::Dropped(offset) => self.records.remove(offset),
            Note::Revoke(_) | Note::Check | Note::Copy => None,
        };
        self.hard_pinned_count -= usize::from(old.is_some_and(|it| it.is_hard_pinned));
    }

    /// Our master heard us at `time` or later, and we have recorded all its notes up to then.
    pub(super) fn note_echo(&mut self, time: Duration) {
        self.assured_at = Some(time);
    }

    /// At some moment since `asked_at` there was no master.
    pub(super) fn note_vacancy(&mut self, asked_at: Duration, now: Duration) {
        self.assured_at = self.has_kept_in_touch(now).then_some(asked_at);
    }

    /// For a master that we have reached by `now`.
    pub(super) fn past(&self, now: Duration) -> Past {
        Past {
            member: self.member,
            stamp: self.stamp,
            record_count: self.records.len() as u64,
            has_kept_in_touch: self.has_kept_in_touch(now),
        }
    }

    /// The records as they stand `now`, in parts that each fit in a message.
    pub(super) fn inventory(&self, now: Duration) -> impl Iterator<Item = Vec<Record<'_>>> {
        let mut rest = self.records.values();
        std::iter::from_fn(move || {
            let (mut part, mut len) = (Vec::new(), 0);
            while let Some(entry) = (len < PART_LEN).then(|| rest.next()).flatten() {
                let record: Record<'_> = minicbor::decode(&entry.encoded).expect("we encoded it");
                let soft_pin = record.soft_pin.saturating_sub(now - entry.noted_at);
                part.push(Record { soft_pin, ..record });
                len += entry.encoded.len();
            }
            Some(part).filter(|part| !part.is_empty())
        })
    }

    /// It ends a little early, in case the master's clock is faster than ours.
    fn has_kept_in_touch(&self, now: Duration) -> bool {
        self.assured_at.is_some_and(|it| now.saturating_sub(it) < SILENCE_MAX - SILENCE_MAX / 32)
    }
}
