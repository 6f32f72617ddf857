//! The holders: how they join, fall silent, and leave.
//!
//! One that does not answer is *absent*: its objects are hidden and it gets no new ones, but
//! nothing is lost if it answers again. Only after the policy's timeout is it unmounted, since by
//! then it has stopped trusting its own ledger.

use super::{
    Call, LineId, Order, State, Time, invalid, later,
    pool::{Segment, SegmentId},
    waits::Sequel,
};
use crate::protocol::{Admission, Beat, Mount, Note, Outcome, Stamp};
use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

/// How long a holder has to answer when it is asked.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
/// Four beats.
const SILENCE_MAX: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Members {
    by_line: BTreeMap<LineId, SegmentId>,
    by_stamp: BTreeMap<Stamp, SegmentId>,
    /// Those that are mounted, and those of an earlier master that may still come.
    roster: BTreeSet<Stamp>,
    /// Those that joined empty, and wait for the recovery to end.
    newcomers: Vec<Stamp>,
}

/// What is known of a holder's health.
#[derive(Default)]
pub(super) struct Pulse {
    heard_at: Time,
    /// A page that it has to record, and by when.
    test: Option<(u64, Time)>,
}

impl Members {
    pub(super) fn lines(&self) -> impl Iterator<Item = LineId> {
        self.by_line.keys().copied()
    }

    pub(super) fn count(&self) -> usize {
        self.roster.len() - usize::from(self.roster.contains(&Stamp::STRANGERS))
    }

    fn segments(&self) -> Vec<SegmentId> {
        self.by_line.values().copied().collect()
    }

    pub(super) fn segment_of(&self, member: Stamp) -> Option<SegmentId> {
        self.by_stamp.get(&member).copied()
    }
}

impl Pulse {
    fn is_weak(&self, now: Time) -> bool {
        later(self.heard_at, SILENCE_MAX) < now || self.test.is_some_and(|(_, due)| due < now)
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
            self.expel(self.pool.segment(earlier).line, "its holder has connected anew");
        }
        let returning = past.and_then(|past| self.weigh(past));
        let member = returning.unwrap_or_else(|| self.next_stamp());
        self.add_to_roster(member);
        log::info!("mounted the segment {:?} of {} bytes", mount.name, mount.len);

        let id = self.pool.mount(mount, member, line);
        self.members.by_line.insert(line, id);
        self.members.by_stamp.insert(member, id);
        self.hear(line);
        if returning.is_some() {
            self.start_loading(id);
        } else {
            self.welcome(id);
            self.pool.set_present(id, true);
            self.members.newcomers.push(member);
            self.enrol_newcomers();
        }
        let roster = self.members.roster.iter().copied().collect();
        Ok(Admission { member, stamp: self.stamp, roster, timeout: self.policy.holder_timeout })
    }

    /// A later master may trust their ledgers only if every other holder would name them, and that
    /// includes those that have yet to return.
    fn enrol_newcomers(&mut self) {
        if self.recovery.pending_count() == 0 {
            for member in mem::take(&mut self.members.newcomers) {
                self.wait_for(&self.members.segments(), Sequel::Enrol(member));
            }
        }
    }

    /// The segment of a line from which something has come.
    pub(super) fn hear(&mut self, line: LineId) -> Option<SegmentId> {
        let id = *self.members.by_line.get(&line)?;
        self.pool.segment_mut(id).pulse.heard_at = self.now;
        Some(id)
    }

    pub(super) fn beat(&mut self, line: LineId, beat: &Beat) {
        let Some(id) = self.hear(line) else { return };
        self.counters.note_one(Call::Ping);
        self.confirm_pages(id, beat.page_count);
        beat.cut_off.iter().for_each(|&slot| self.confirm_cut(id, slot));
        let Segment { pulse, journal, .. } = self.pool.segment_mut(id);
        journal.echo = Some(beat.sent_at);
        pulse.test.take_if(|&mut (page, _)| page <= journal.recorded_count);
        self.judge(id);
    }

    /// A client has seen the holder fail.
    pub(super) fn check_on(&mut self, id: SegmentId) {
        if self.pool.segment(id).pulse.test.is_none() {
            self.note(id, &Note::Check);
            self.press(id);
        }
    }

    /// Has the holder record its notes now, or else count as absent.
    pub(super) fn press(&mut self, id: SegmentId) {
        self.send_page(id);
        let Segment { pulse, journal, .. } = self.pool.segment_mut(id);
        pulse.test.get_or_insert((journal.last_page(), later(self.now, ANSWER_TIMEOUT)));
    }

    pub(super) fn review_members(&mut self) {
        self.enrol_newcomers();
        for id in self.members.segments() {
            let Segment { ref pulse, line, .. } = *self.pool.segment(id);
            if later(pulse.heard_at, self.policy.holder_timeout) < self.now {
                self.expel(line, "its holder is silent");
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
            self.redirect_puts(id);
        }
    }

    pub(super) fn add_to_roster(&mut self, member: Stamp) {
        if self.members.roster.insert(member) {
            self.tell_everyone(&Note::Joined(member));
        }
    }

    pub(super) fn take_off_roster(&mut self, member: Stamp) {
        if self.members.roster.remove(&member) {
            self.tell_everyone(&Note::Left(member));
        }
    }

    fn tell_everyone(&mut self, note: &Note<'_>) {
        self.next_stamp();
        self.members.segments().into_iter().for_each(|segment| self.note(segment, note));
    }

    fn expel(&mut self, line: LineId, cause: &str) {
        self.unmount(line, cause);
        self.orders.push((line, Order::Close));
    }

    /// The holder must be unable to bring its ledger to another master.
    pub(super) fn unmount(&mut self, line: LineId, cause: &str) {
        let Some(id) = self.members.by_line.remove(&line) else { return };
        let Segment { ref mount, member, .. } = *self.pool.segment(id);
        log::info!("unmounted the segment {:?}: {cause}", mount.name);
        self.counters.note_one(Call::Unmount);
        self.members.by_stamp.remove(&member);
        self.take_off_roster(member);
        self.redirect_puts(id);
        for replica in self.pool.replicas_in(id) {
            self.pool.replicas[replica].is_noted = false;
            self.drop_replica(replica);
        }
        self.end_loading(id);
        // Nothing is placed there again before the holder has revoked every permit.
        for slot in self.operations.awaiting(id) {
            self.confirm_cut(id, slot);
        }
        self.operations.forget(id);
        for (_, wait) in self.pool.unmount(id).journal.waiters {
            self.count_down(wait);
        }
    }
}
