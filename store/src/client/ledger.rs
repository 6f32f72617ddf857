//! What a holder knows of its segment, and whether a later master may believe it.
//!
//! A master removes values without this holder only after it has not heard from it for its timeout,
//! or has ruled that long without it. So the ledger is good while the holder can account for every
//! stretch of that length: its master heard it, or there was no master.

use crate::protocol::{Admission, Note, Past, Record, Stamp, encoder};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// In bytes of records, of which a part has at least one.
const PART_LEN: usize = 256 << 10;

pub(super) struct Ledger {
    member: Stamp,
    stamp: Stamp,
    roster: BTreeSet<Stamp>,
    /// By offset, each encoded and with the time when it came.
    records: BTreeMap<u64, (Box<[u8]>, Duration)>,
    timeout: Duration,
    /// The latest time that it can account for.
    assured_at: Duration,
    is_enrolled: bool,
    has_kept_watch: bool,
}

impl Ledger {
    /// Keeps the records of `earlier` if the master takes them. We asked at `asked_at`.
    pub(super) fn open(admission: Admission, earlier: Option<Self>, asked_at: Duration) -> Self {
        let Admission { member, stamp, roster, timeout } = admission;
        let kept = earlier.filter(|it| it.member == member);
        Self {
            member,
            stamp,
            roster: roster.into_iter().collect(),
            is_enrolled: kept.is_some(),
            records: kept.map(|it| it.records).unwrap_or_default(),
            timeout,
            assured_at: asked_at,
            has_kept_watch: true,
        }
    }

    pub(super) fn member(&self) -> Stamp {
        self.member
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn record(&mut self, stamp: Stamp, note: &Note<'_>, now: Duration) {
        self.stamp = stamp;
        match *note {
            Note::Stored(ref record) => {
                self.records.insert(record.offset, (encoder(record)(Vec::new()).into(), now));
            }
            Note::Dropped(offset) => _ = self.records.remove(&offset),
            Note::Joined(member) => _ = self.roster.insert(member),
            Note::Left(member) => _ = self.roster.remove(&member),
            Note::Enrolled => self.is_enrolled = true,
            Note::Revoke(_) | Note::Check | Note::Rebuild => {}
        }
    }

    /// Our master has heard a beat that we sent at `sent_at`.
    pub(super) fn note_echo(&mut self, sent_at: Duration) {
        self.assured_at = self.assured_at.max(sent_at);
    }

    /// Our master has hung up or was deposed. If that is late, it may have given us up before.
    pub(super) fn note_parting(&mut self, now: Duration) {
        if self.is_overdue(now) {
            self.void();
        }
    }

    /// At some moment since `asked_at` there was no master.
    pub(super) fn note_vacancy(&mut self, asked_at: Duration, now: Duration) {
        self.has_kept_watch &= !self.is_overdue(now);
        self.assured_at = asked_at;
    }

    /// No master is to take it.
    pub(super) fn void(&mut self) {
        self.is_enrolled = false;
        self.records.clear();
    }

    /// For a master that we have reached by `now`.
    pub(super) fn past(&self, now: Duration) -> Past {
        Past {
            member: self.member,
            stamp: self.stamp,
            roster: self.roster.iter().copied().collect(),
            timeout: self.timeout,
            has_ledger: self.is_enrolled,
            has_kept_watch: self.has_kept_watch && !self.is_overdue(now),
        }
    }

    /// The records as they stand `now`, in parts that each fit in a message.
    pub(super) fn inventory(&self, now: Duration) -> impl Iterator<Item = Vec<Record<'_>>> {
        let mut rest = self.records.values();
        std::iter::from_fn(move || {
            let (mut part, mut len) = (Vec::new(), 0);
            while let Some((bytes, noted_at)) = (len < PART_LEN).then(|| rest.next()).flatten() {
                let record: Record<'_> = postcard::from_bytes(bytes).expect("we encoded it");
                let soft_pin = record.soft_pin.saturating_sub(now - *noted_at);
                part.push(Record { soft_pin, ..record });
                len += bytes.len();
            }
            Some(part).filter(|part| !part.is_empty())
        })
    }

    /// A little early, in case the master's clock is faster than ours.
    fn is_overdue(&self, now: Duration) -> bool {
        now.saturating_sub(self.assured_at) >= self.timeout - self.timeout / 32
    }
}
