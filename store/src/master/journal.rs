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
use std::{collections::VecDeque, mem, time::Duration};

const PAGE_LEN: usize = 256 << 10;
const PAGE_PERIOD_MAX: Duration = Duration::from_millis(250);

/// Pages that have notes are numbered from one.
#[derive(Default)]
pub(super) struct Journal {
    unsent: Vec<u8>,
    sent_at: Time,
    /// The pages that are sent and not yet recorded, each with where the log of removals then ended.
    unconfirmed: VecDeque<(Vec<u8>, u64)>,
    pub(super) recorded_count: u64,
    /// The holder's time in its latest beat.
    pub(super) echo: Duration,
    /// Whether a page is due even if it has no notes.
    pub(super) owes_echo: bool,
    /// The hashes of the keys whose drops are not yet recorded, each with the page of its last.
    drops: HashMap<u64, u64>,
    /// Each with the page that it needs recorded.
    pub(super) waiters: VecDeque<(u64, WaitId)>,
}

impl Journal {
    /// The page of the latest note.
    pub(super) fn last_page(&self) -> u64 {
        self.sent_count() + u64::from(!self.unsent.is_empty())
    }

    fn sent_count(&self) -> u64 {
        self.recorded_count + self.unconfirmed.len() as u64
    }

    pub(super) fn is_recorded(&self) -> bool {
        self.recorded_count == self.last_page()
    }

    /// The notes that the holder has not confirmed.
    pub(super) fn backlog(&self) -> Vec<u8> {
        self.unconfirmed.iter().flat_map(|page| &page.0).chain(&self.unsent).copied().collect()
    }

    pub(super) fn dropped_hashes(&self) -> impl Iterator<Item = u64> {
        self.drops.keys().copied()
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

    /// The replica is whole. It is noted once, and only if its object is sealed.
    pub(super) fn note_stored(&mut self, id: ReplicaId) {
        let replica = &mut self.pool.replicas[id];
        let (Some(segment), Some(object)) = (replica.segment, replica.object) else { return };
        let object = &self.objects.all[object];
        if !object.is_sealed || mem::replace(&mut replica.is_noted, true) {
            return;
        }
        let mut room = self.pool.room(segment, id);
        let record = Record {
            room: room.next().unwrap_or_default(),
            more_room: room.collect(),
            len: object.len,
            key: object.key[..].into(),
            group: object.group.map_or(&[][..], |group| self.objects.group_name(group)).into(),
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
        let mut log_end = None;
        while journal.recorded_count < count
            && let Some(page) = journal.unconfirmed.pop_front()
        {
            (journal.recorded_count, log_end) = (journal.recorded_count + 1, Some(page.1));
        }
        let count = journal.recorded_count;
        let log_end = if journal.lags() { log_end } else { Some(self.log.numbers.end) };
        journal.drops.retain(|_, &mut page| count < page);
        journal.drops.shrink_to(2 * journal.drops.len());
        let end = journal.waiters.partition_point(|it| it.0 <= count);
        let waiters: Vec<_> = journal.waiters.drain(..end).collect();
        let holder = self.pool.segment(segment);
        if let Some(log_end) = log_end.filter(|_| holder.loading.is_none()) {
            self.roster.note_caught_up(holder.member, log_end);
        }
        waiters.into_iter().for_each(|(_, wait)| self.count_down(wait));
    }

    pub(super) fn send_due_pages(&mut self) {
        let period = PAGE_PERIOD_MAX.min(self.policy.holder_timeout / 4);
        let due = self.pool.segments().filter(|it| later(it.1.journal.sent_at, period) <= self.now);
        due.map(|it| it.0).collect::<Vec<_>>().into_iter().for_each(|id| self.send_page(id));
    }

    pub(super) fn send_page(&mut self, id: SegmentId) {
        let is_enrolled =
            self.saving.has_saved(self.roster.revision_of(self.pool.segment(id).member));
        let segment = self.pool.segment_mut(id);
        let journal = &mut segment.journal;
        // A holder reads nothing while it sends its inventory.
        let Some(line) = segment.line.filter(|_| segment.loading.is_none()) else { return };
        if !mem::take(&mut journal.owes_echo) && journal.unsent.is_empty() {
            return;
        }
        journal.sent_at = self.now;
        let notes = mem::take(&mut journal.unsent);
        if !notes.is_empty() {
            journal.unconfirmed.push_back((notes.clone(), self.log.numbers.end));
        }
        let echo = is_enrolled.then_some(journal.echo);
        let page = Page { stamp: self.stamp, echo, notes: notes.into() };
        self.orders.push((line, Order::Send(Reply::Page(page))));
    }

    /// Sends every note now. Gives whether all the holders that answer have recorded theirs.
    pub(crate) fn flush(&mut self) -> bool {
        let present: Vec<_> = self.pool.present_after(None).collect();
        present.iter().for_each(|&id| self.send_page(id));
        present.iter().all(|&id| self.pool.segment(id).journal.is_recorded())
            && self.saving.has_saved_all()
    }

    fn send_page_if_full(&mut self, segment: SegmentId) {
        if self.pool.segment(segment).journal.unsent.len() >= PAGE_LEN {
            self.send_page(segment);
        }
    }
}
