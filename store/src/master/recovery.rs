//! Whose replica index a master takes, and what waits while replica indexes are still coming.
//!
//! It takes a member's, less what the log covers. A master whose state is lost has no members. It
//! still takes the replica index of a holder that has *kept in touch*, as long as it has itself removed
//! nothing: no removal is acknowledged behind the back of a holder that was heard in the last
//! [`SILENCE_MAX`]. Any other replica index could bring a removed value back, and is dropped.

use super::{State, Time, later, member_list::MemberList, pool::Segment, saved};
use crate::protocol::{Key, Outcome, PreviousMount, Refusal, Request, SILENCE_MAX, Stamp};
use std::time::Duration;

/// A master with no state takes its pool to be whole once no replica index has come for this long. Holders
/// dial five times as often.
const ARRIVAL_GAP: Duration = Duration::from_millis(500);
/// How long a holder whose connection has closed is expected back at once.
const REDIAL_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Recovery {
    /// That of the master whose state this one has.
    earlier_epoch: u64,
    /// Those that this term has had before its present one.
    own_epochs: Vec<u64>,
    /// Until then, holders that the member list lacks are expected.
    arrivals_end: Time,
    /// Whether this term has acknowledged a removal, or may be about to.
    pub(super) has_removed: bool,
    /// How many inventories are on their way, and how many have begun in this term.
    pub(super) loading_count: usize,
    pub(super) load_count: u32,
}

impl State {
    pub(super) fn begin_recovery(&mut self, earlier_epoch: u64, member_list: saved::MemberList) {
        self.recovery.earlier_epoch = earlier_epoch;
        self.recovery.arrivals_end = if member_list.is_open { later(0, ARRIVAL_GAP) } else { 0 };
        self.member_list = MemberList::inherit(member_list, self.log.numbers.end);
    }

    /// Whether to take the replica index of the segment `name`.
    pub(super) fn accepts_index(&mut self, previous: &PreviousMount, name: &str) -> bool {
        let (epoch, Recovery { earlier_epoch, own_epochs, .. }) =
            (previous.stamp.epoch, &self.recovery);
        let is_known =
            epoch <= *earlier_epoch || epoch == self.stamp.epoch || own_epochs.contains(&epoch);
        // An inventory that broke off leaves a member whose replica index is still of another's epoch.
        if !is_known && self.member_list.revision_of(previous.member) == 0 {
            self.write_off_inherited();
        }
        if self.member_list.contains(previous.member) {
            return true;
        }
        if !previous.has_stayed_in_contact || self.recovery.has_removed {
            if previous.entry_count > 0 {
                log::warn!(
                    "dropped the {} objects of the segment {name:?}: the master's state does not \
                     tell what was removed while that was away",
                    previous.entry_count
                );
            }
            let count = &mut self.counters.losses.unverified;
            *count = count.saturating_add(previous.entry_count);
            return false;
        }
        self.recovery.arrivals_end = later(self.now, ARRIVAL_GAP);
        // Our clock may be behind that of its master, and our versions must be above the replica index's.
        let latest = epoch.max(previous.member.epoch);
        if previous.entry_count > 0 && latest >= self.stamp.epoch {
            self.recovery.own_epochs.push(self.stamp.epoch);
            self.stamp = Stamp { epoch: latest.saturating_add(1), sequence: 0 };
            self.member_list.safe_revision = self.saving.record_change();
        }
        true
    }

    /// Fails if the answer is about to change, or would be unsafe yet.
    pub(super) fn check_recovered(&self, request: &Request<'_>) -> Outcome<()> {
        let may_answer = match request {
            Request::Remove { keys, .. } => {
                self.may_remove(keys.iter().map(|key| self.objects.hash(key)))
            }
            Request::RemoveMatching { .. } => {
                self.has_all_indexes() && self.member_list.is_quiet(self.now)
            }
            _ if self.pool.is_all_present() && !self.expects_arrivals() => true,
            _ => !request.keys().any(|key| self.is_expected(key)),
        };
        may_answer.then_some(()).ok_or(Refusal::NotYet)
    }

    pub(super) fn may_remove(&self, mut key_hashes: impl ExactSizeIterator<Item = u64>) -> bool {
        key_hashes.len() == 0
            || self.has_all_indexes()
                && (self.member_list.is_quiet(self.now)
                    || !key_hashes.any(|it| self.member_list.may_list(it)))
    }

    /// Whether objects that lack a replica may yet get it back.
    pub(super) fn is_recovering(&self) -> bool {
        !self.has_all_indexes() || self.member_list.awaited_count() > 0
    }

    fn has_all_indexes(&self) -> bool {
        !self.member_list.is_open() && self.recovery.loading_count == 0
    }

    pub(super) fn expects_arrivals(&self) -> bool {
        self.now < self.recovery.arrivals_end
            || self.member_list.awaited_count() > 0 && self.now < later(0, SILENCE_MAX)
    }

    /// Whether nobody can read the key now, but a holder that may have it is about to be back.
    fn is_expected(&self, key: Key<'_>) -> bool {
        let is_loaded =
            || self.recovery.loading_count > 0 && self.member_list.may_list(self.objects.hash(key));
        let is_redialing = |Segment { liveness, .. }: &Segment| {
            liveness.closed_at.is_some_and(|time| self.now < later(time, REDIAL_TIME))
        };
        match self.find_stored(key) {
            Ok(id) if self.is_hidden(id) => {
                is_loaded()
                    || self.places_of(id).iter().any(|&it| is_redialing(self.pool.segment(it)))
            }
            Ok(_) => false,
            Err(_) => self.expects_arrivals() || is_loaded(),
        }
    }
}
