//! Telling each holder what its segment holds.
//!
//! Notes gather for a moment, unless something waits for the holder to record them.

use super::{
    Order, State, Time, later,
    pool::{ReplicaId, SegmentId},
    waits::WaitId,
};
use crate::protocol::{Note, Page, Record, Reply, encoder};
use hashbrown::{HashMap, HashSet};
use serde_bytes::{ByteBuf, Bytes};
use std::{collections::VecDeque, mem, time::Duration};

const PAGE_LEN: usize = 256 << 10;
const PAGE_PERIOD_MAX: Duration = Duration::from_millis(250);

/// Pages that have notes are numbered from one.
#[derive(Default)]
pub(super) struct Journal {
    unsent: Vec<u8>,
    sent_at: Time,
    sent_count: u64,
    pub(super) recorded_count: u64,
    pub(super) echo: Option<Duration>,
    /// The hashes of the keys whose drops are not yet recorded, each with the page of its last.
    drops: HashMap<u64, u64>,
    /// Each with the page that it needs recorded.
    pub(super) waiters: VecDeque<(u64, WaitId)>,
}

impl Journal {
    /// The page of the latest note.
    pub(super) fn last_page(&self) -> u64 {
        self.sent_count + u64::from(!self.unsent.is_empty())
    }

    /// Whether the ledger may still list a replica that is gone.
    pub(super) fn lags(&self) -> bool {
        !self.drops.is_empty()
    }

    pub(super) fn lags_on(&self, key_hashes: &HashSet<u64>) -> bool {
        if self.drops.len() < key_hashes.len() {
            self.drops.keys().any(|hash| key_hashes.contains(hash))
        } else {
            key_hashes.iter().any(|hash| self.drops.contains_key(hash))
        }
    }

    fn write(&mut self, note: &Note<'_>) {
        self.unsent = encoder(note)(mem::take(&mut self.unsent));
    }
}

impl State {
    pub(super) fn note(&mut self, segment: SegmentId, note: &Note<'_>) {
        self.pool.segment_mut(segment).journal.write(note);
        self.send_page_if_full(segment);
    }

    pub(super) fn note_at_once(&mut self, segment: SegmentId, note: &Note<'_>) {
        self.note(segment, note);
        self.send_page(segment);
    }

    /// The replica is whole, and its object stored.
    pub(super) fn note_stored(&mut self, id: ReplicaId) {
        let replica = &mut self.pool.replicas[id];
        let (Some(segment), Some(object)) = (replica.segment, replica.object) else { return };
        replica.is_noted = true;
        let object = &self.objects.all[object];
        let record = Record {
            offset: self.pool.offset(segment, id),
            len: object.len,
            key: Bytes::new(&object.key),
            group: Bytes::new(object.group.map_or(&[], |group| self.objects.group_name(group))),
            version: object.version,
            replica_count: object.replica_count,
            is_hard_pinned: object.is_hard_pinned,
            soft_pin: Duration::from_nanos(object.soft_pin_end.saturating_sub(self.now)),
        };
        self.pool.segment_mut(segment).journal.write(&Note::Stored(record));
        self.send_page_if_full(segment);
    }

    /// The replica is about to leave its object.
    pub(super) fn note_dropped(&mut self, id: ReplicaId, key_hash: u64) {
        let replica = &mut self.pool.replicas[id];
        if let Some(segment) = replica.segment.filter(|_| mem::take(&mut replica.is_noted)) {
            self.strike(segment, self.pool.offset(segment, id), key_hash);
        }
    }

    /// Has the holder forget its record at `offset`.
    pub(super) fn strike(&mut self, segment: SegmentId, offset: u64, key_hash: u64) {
        let journal = &mut self.pool.segment_mut(segment).journal;
        journal.write(&Note::Dropped(offset));
        journal.drops.insert(key_hash, journal.last_page());
        self.send_page_if_full(segment);
    }

    pub(super) fn confirm_pages(&mut self, segment: SegmentId, count: u64) {
        let journal = &mut self.pool.segment_mut(segment).journal;
        let count = count.clamp(journal.recorded_count, journal.sent_count);
        journal.recorded_count = count;
        journal.drops.retain(|_, &mut page| count < page);
        journal.drops.shrink_to(2 * journal.drops.len());
        let end = journal.waiters.partition_point(|it| it.0 <= count);
        for (_, wait) in journal.waiters.drain(..end).collect::<Vec<_>>() {
            self.count_down(wait);
        }
    }

    pub(super) fn send_due_pages(&mut self) {
        let period = PAGE_PERIOD_MAX.min(self.policy.holder_timeout / 4);
        let due = self.pool.segments().filter(|it| later(it.1.journal.sent_at, period) <= self.now);
        due.map(|it| it.0).collect::<Vec<_>>().into_iter().for_each(|id| self.send_page(id));
    }

    pub(super) fn send_page(&mut self, id: SegmentId) {
        let segment = self.pool.segment_mut(id);
        let journal = &mut segment.journal;
        // A holder reads nothing while it sends its inventory.
        if segment.loading.is_some() || journal.unsent.is_empty() && journal.echo.is_none() {
            return;
        }
        (journal.sent_count, journal.sent_at) = (journal.last_page(), self.now);
        let (echo, notes) = (journal.echo.take(), ByteBuf::from(mem::take(&mut journal.unsent)));
        let page = Page { stamp: self.stamp, echo, notes };
        self.orders.push((segment.line, Order::Send(Reply::Page(page))));
    }

    fn send_page_if_full(&mut self, segment: SegmentId) {
        if self.pool.segment(segment).journal.unsent.len() >= PAGE_LEN {
            self.send_page(segment);
        }
    }
}
