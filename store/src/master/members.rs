//! The holders that are mounted: how they join, fall silent, and go.
//!
//! One that does not answer, or whose line has closed, is *absent*: its objects are unavailable and
//! it gets no new ones. After the policy's timeout it is *given up*: its segment is unmounted, and
//! its objects count as lost. It stays on the roster, so they come back if it does.

use super::{
    Call, LineId, Order, State, Time, invalid, later,
    pool::{Segment, SegmentId},
    roster::Away,
};
use crate::protocol::{Admission, Beat, Mount, Note, Outcome, SILENCE_MAX, Stamp};
use std::{collections::BTreeMap, time::Duration};

/// How long a holder has to answer after a client has seen it fail.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Members {
    by_line: BTreeMap<LineId, SegmentId>,
    by_stamp: BTreeMap<Stamp, SegmentId>,
    /// The latest time at which no holder was present. It may then be the master that is cut off,
    /// so their silence counts only from there.
    alone_at: Time,
}

/// What is known of a holder's health.
#[derive(Default)]
pub(super) struct Pulse {
    pub(super) heard_at: Time,
    pub(super) closed_at: Option<Time>,
    /// Whether it is a new member that has sent nothing since its mount. If the reply to that
    /// is lost, it comes back under another, and could not claim what was put in it.
    is_unconfirmed: bool,
    /// A page that it has to record, and by when.
    test: Option<(u64, Time)>,
}

/// Why a segment is unmounted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Departure {
    Left,
    Died,
    Silent,
    /// Its holder is back on a new line.
    Remounted,
}

impl Members {
    pub(super) fn lines(&self) -> impl Iterator<Item = LineId> {
        self.by_line.keys().copied()
    }

    pub(super) fn segment_of(&self, member: Stamp) -> Option<SegmentId> {
        self.by_stamp.get(&member).copied()
    }
}

impl Pulse {
    fn is_weak(&self, now: Time) -> bool {
        self.closed_at.is_some()
            || self.is_unconfirmed
            || later(self.heard_at, SILENCE_MAX) < now
            || self.test.is_some_and(|(_, due)| due < now)
    }
}

impl State {
    pub(super) fn mount(&mut self, line: LineId, mut mount: Mount) -> Outcome<Admission> {
        let fits = mount.start.checked_add(mount.len).is_some()
            && (1..1 << 56).contains(&mount.len)
            && self.pool.capacity().checked_add(mount.len).is_some();
        if !fits || self.members.by_line.contains_key(&line) {
            return Err(invalid("the segment is empty or impossible, or its line has another"));
        }
        let past = mount.past.take();
        if let Some(earlier) = past.as_ref().and_then(|it| self.members.segment_of(it.member)) {
            self.unmount(earlier, Departure::Remounted);
        }
        let old_name = past.as_ref().map(|past| past.member);
        let returning = past.filter(|past| self.weigh(past, &mount.name));
        // To be given its old name tells a holder that its ledger is taken.
        let member = old_name.filter(|_| returning.is_some()).unwrap_or_else(|| {
            Some(self.next_stamp())
                .filter(|&it| Some(it) != old_name)
                .unwrap_or_else(|| self.next_stamp())
        });
        // The holder's loopback address would lead to the master's own host, so it is not probed.
        let address = if mount.is_loopback_only { "" } else { &mount.address };
        self.enrol(member, address, returning.is_some());
        let (name, len) = (&mount.name, mount.len);
        log::info!("the segment {name:?} has joined, with {len} bytes");
        if mount.is_loopback_only {
            log::warn!(
                "other hosts cannot reach the segment {name:?}; name it after its host's address"
            );
        }

        let id = self.pool.mount(mount, member, line);
        self.members.by_line.insert(line, id);
        self.members.by_stamp.insert(member, id);
        self.hear(line);
        match returning {
            Some(past) => self.start_loading(id, past.stamp),
            None => self.pool.segment_mut(id).pulse.is_unconfirmed = true,
        }
        let (timeout, evicts) = (self.policy.holder_timeout, self.policy.evicts);
        Ok(Admission { member, backlog: self.roster.backlog_of(member).into(), timeout, evicts })
    }

    /// The segment of a line from which something has come.
    pub(super) fn hear(&mut self, line: LineId) -> Option<SegmentId> {
        let id = *self.members.by_line.get(&line)?;
        let pulse = &mut self.pool.segment_mut(id).pulse;
        pulse.heard_at = self.now;
        if std::mem::take(&mut pulse.is_unconfirmed) {
            self.welcome(id);
            self.pool.set_present(id, true);
        }
        Some(id)
    }

    pub(super) fn beat(&mut self, line: LineId, beat: &Beat) {
        let Some(id) = self.hear(line) else { return };
        self.counters.note_one(Call::Ping);
        self.confirm_pages(id, beat.page_count);
        beat.cut_off.iter().for_each(|&slot| self.confirm_cut(id, slot));
        let Segment { pulse, journal, mount, .. } = self.pool.segment_mut(id);
        (journal.echo, journal.owes_echo) = (beat.sent_at, true);
        mount.has_old_writer = beat.has_old_writer;
        pulse.test.take_if(|&mut (page, _)| page <= journal.recorded_count);
        self.judge(id);
    }

    /// A client has seen the holder fail. It is to record a note now, or else count as absent.
    pub(super) fn check_on(&mut self, id: SegmentId) {
        if self.pool.segment(id).pulse.test.is_none() {
            self.note_at_once(id, &Note::Check);
            let Segment { pulse, journal, .. } = self.pool.segment_mut(id);
            pulse.test = Some((journal.last_page(), later(self.now, ANSWER_TIMEOUT)));
        }
    }

    /// How many holders do not answer, and are not given up.
    pub(super) fn absent_count(&self) -> usize {
        self.members.by_stamp.len() - self.pool.present_count() + self.roster.awaited_count()
    }

    /// Whether a holder that was last heard at `heard_at` is to be given up.
    pub(super) fn is_overdue(&self, heard_at: Time) -> bool {
        later(heard_at.max(self.members.alone_at), self.policy.holder_timeout) < self.now
    }

    pub(super) fn review_members(&mut self) {
        if self.pool.present_count() == 0 {
            self.members.alone_at = self.now;
        }
        for id in self.members.by_stamp.values().copied().collect::<Vec<_>>() {
            let Segment { pulse, loading, .. } = self.pool.segment(id);
            // Removals wait for an inventory, so one that stalls must end.
            if self.is_overdue(pulse.heard_at) || loading.is_some() && pulse.is_weak(self.now) {
                self.unmount(id, Departure::Silent);
            } else {
                self.judge(id);
            }
        }
    }

    /// Makes it present or absent.
    pub(super) fn judge(&mut self, id: SegmentId) {
        let segment = self.pool.segment(id);
        let (is_present, name) = (!segment.pulse.is_weak(self.now), &segment.mount.name);
        if segment.loading.is_some() || is_present == segment.is_present() {
            return;
        }
        log::info!("the segment {name:?} is {}", if is_present { "present" } else { "absent" });
        self.pool.set_present(id, is_present);
        if !is_present {
            self.stop_waiting_for(id);
        }
    }

    /// The line has closed. That may be a reset, and its holder alive.
    pub(super) fn disconnect(&mut self, line: LineId) {
        let Some(id) = self.members.by_line.remove(&line) else { return };
        let segment = self.pool.segment_mut(id);
        (segment.line, segment.pulse.closed_at) = (None, Some(self.now));
        if segment.loading.is_some() {
            return self.unmount(id, Departure::Silent);
        }
        self.roster.start_probing(segment.member, self.now);
        self.judge(id);
    }

    pub(super) fn leave(&mut self, line: LineId) {
        if let Some(&id) = self.members.by_line.get(&line) {
            self.unmount(id, Departure::Left);
        }
    }

    pub(super) fn unmount(&mut self, id: SegmentId, departure: Departure) {
        let Segment { member, line, .. } = *self.pool.segment(id);
        self.counters.note_one(Call::Unmount);
        self.members.by_stamp.remove(&member);
        if let Some(line) = line {
            self.members.by_line.remove(&line);
            self.orders.push((line, Order::Close));
        }
        self.pool.set_present(id, false);
        self.stop_waiting_for(id);
        // One that has not sent all its inventory is still away, as it was.
        let was_loading = self.pool.segment(id).loading.is_some();
        let away = (!was_loading && departure != Departure::Left).then(|| self.away_record(id));

        let count_before = self.keeping.totals.count;
        for replica in self.pool.replicas_in(id) {
            self.pool.replicas[replica].is_noted = false;
            self.drop_replica(replica);
        }
        let lost_count = if was_loading { 0 } else { count_before - self.keeping.totals.count };
        self.report_departure(id, departure, lost_count);
        self.end_loading(id);
        // Nothing is placed there again before the holder has revoked every permit.
        for slot in self.operations.awaiting(id) {
            self.confirm_cut(id, slot);
        }
        self.operations.forget(id);
        self.pool.unmount(id);
        match away {
            Some(away) => self.note_away(member, away),
            None if departure == Departure::Left => self.take_off_roster(member),
            None => {}
        }
    }

    /// What its ledger may list, and what that lacks.
    fn away_record(&self, id: SegmentId) -> Away {
        let Segment { journal, pulse, .. } = self.pool.segment(id);
        let replicas = self.pool.replicas_in(id).into_iter().map(|it| &self.pool.replicas[it]);
        let objects = replicas.filter(|it| it.is_noted).filter_map(|it| it.object);
        let hashes = objects.map(|object| self.objects.hash(&self.objects.all[object].key));
        Away {
            key_hashes: Some(hashes.chain(journal.dropped_hashes()).collect()),
            backlog: journal.backlog(),
            heard_at: pulse.heard_at,
        }
    }

    fn report_departure(&mut self, id: SegmentId, departure: Departure, lost_count: u64) {
        let losses = &mut self.counters.losses;
        let (total, cause) = match departure {
            Departure::Left => (&mut losses.left, "its holder has left"),
            Departure::Died => (&mut losses.died, "its holder's process is gone"),
            Departure::Silent => (&mut losses.silent, "its holder is silent"),
            Departure::Remounted => return,
        };
        *total += lost_count;
        let level = if departure == Departure::Left { log::Level::Info } else { log::Level::Warn };
        let name = &self.pool.segment(id).mount.name;
        log::log!(level, "the segment {name:?} is gone, and {lost_count} objects with it: {cause}");
    }
}
