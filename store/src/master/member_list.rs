//! The *members*: the holders whose replica indexes a master takes, since its log has every removal that
//! they have missed.
//!
//! A member that is not mounted is *away*, for any length of time. If it would take too much log or
//! memory to wait longer, it is *written off*.

use super::{State, Time, later, members::Departure, removals::Removal, saved};
use crate::protocol::{SILENCE_MAX, Stamp};
use hashbrown::{HashMap, hash_map::Entry};
use std::{collections::BTreeMap, time::Duration};

/// Beyond either, the members that have been away the longest are written off.
const AWAY_COUNT_MAX: usize = 4096;
const AWAY_KEY_COUNT_MAX: usize = 1 << 23;
/// The pause between probes doubles from the first to the second.
const PROBE_PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));

#[derive(Default)]
pub(super) struct MemberList {
    /// As in [`saved::MemberList`].
    is_open: bool,
    members: BTreeMap<Stamp, Member>,
    away: BTreeMap<Stamp, Away>,
    /// For each hash of a key, how often the members that are away have it.
    away_keys: HashMap<u64, u32>,
    /// How many away members are from an earlier master, so that their keys are unknown.
    unknown_count: usize,
    /// How many of an earlier master's members have not come, and are not given up.
    awaited_count: usize,
    /// From then on, none that is away has been heard for [`SILENCE_MAX`].
    quiet_at: Time,
    /// The revision of the latest write-off or new epoch. Nothing that a successor must honour is
    /// acknowledged until it is saved.
    pub(super) safe_revision: u64,
    /// For members whose connections are closed: when each is next probed, and the pause after that.
    probes: BTreeMap<Stamp, (Time, Duration)>,
}

struct Member {
    address: String,
    /// The number of the first entry of the log that it may need.
    needs_from: u64,
    /// The first revision whose member list lists it, or zero if it was inherited.
    revision: u64,
    is_awaited: bool,
}

#[derive(Default)]
pub(super) struct Away {
    /// Those of the keys that its replica index may list, if that is known.
    pub(super) key_hashes: Option<Vec<u64>>,
    /// The log records that it has not confirmed.
    pub(super) backlog: Vec<u8>,
    pub(super) heard_at: Time,
}

/// Asks whether a holder's process is gone, which a refused connection shows.
pub struct Probe {
    member: Stamp,
    /// The host and port to connect to.
    pub address: String,
}

impl MemberList {
    /// The member list may have been saved after the log that ends at `log_end`.
    pub(super) fn inherit(
        saved::MemberList { is_open, members }: saved::MemberList,
        log_end: u64,
    ) -> Self {
        let mut member_list = Self { is_open, ..Self::default() };
        for saved::Member { stamp, address, needs_from, is_awaited } in members {
            let needs_from = needs_from.min(log_end);
            member_list.remove(stamp);
            member_list
                .members
                .insert(stamp, Member { address, needs_from, revision: 0, is_awaited });
            member_list.add_away(stamp, Away::default());
            if is_awaited {
                member_list.awaited_count += 1;
                member_list.start_probing(stamp, 0);
            }
        }
        member_list
    }

    pub(super) fn to_save(&self) -> saved::MemberList {
        let members = self.members.iter().map(|(&stamp, it)| saved::Member {
            stamp,
            address: it.address.clone(),
            needs_from: it.needs_from,
            is_awaited: it.is_awaited || !self.away.contains_key(&stamp),
        });
        saved::MemberList { is_open: self.is_open, members: members.collect() }
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn contains(&self, member: Stamp) -> bool {
        self.members.contains_key(&member)
    }

    pub(super) fn revision_of(&self, member: Stamp) -> u64 {
        self.members.get(&member).map_or(0, |it| it.revision)
    }

    pub(super) fn backlog_of(&self, member: Stamp) -> Vec<u8> {
        self.away.get(&member).map(|it| it.backlog.clone()).unwrap_or_default()
    }

    /// How many holders of an earlier master have yet to come, or to be given up.
    pub(super) fn awaited_count(&self) -> usize {
        self.awaited_count
    }

    pub(super) fn has_away(&self) -> bool {
        !self.away.is_empty()
    }

    /// Whether the replica index of a member that is away may list a key with this hash.
    pub(super) fn may_list(&self, key_hash: u64) -> bool {
        self.unknown_count > 0 || self.away_keys.contains_key(&key_hash)
    }

    /// Whether no member that is away can still believe that it has missed nothing.
    pub(super) fn is_quiet(&self, now: Time) -> bool {
        !self.has_away() || self.quiet_at <= now
    }

    /// It needs no entry of the log below `number`.
    pub(super) fn record_caught_up(&mut self, member: Stamp, number: u64) {
        if let Some(member) = self.members.get_mut(&member) {
            member.needs_from = member.needs_from.max(number);
        }
    }

    pub(super) fn start_probing(&mut self, member: Stamp, now: Time) {
        if self.members.get(&member).is_some_and(|it| !it.address.is_empty()) {
            self.probes.insert(member, (now, PROBE_PAUSES.0));
        }
    }

    /// Gives whether it was awaited.
    fn stop_awaiting(&mut self, member: Stamp) -> bool {
        self.probes.remove(&member);
        let was_awaited =
            self.members.get_mut(&member).is_some_and(|it| std::mem::take(&mut it.is_awaited));
        self.awaited_count -= usize::from(was_awaited);
        was_awaited
    }

    fn add_away(&mut self, member: Stamp, away: Away) {
        self.quiet_at = self.quiet_at.max(later(away.heard_at, SILENCE_MAX));
        self.unknown_count += usize::from(away.key_hashes.is_none());
        for &hash in away.key_hashes.iter().flatten() {
            *self.away_keys.entry(hash).or_default() += 1;
        }
        self.away.insert(member, away);
    }

    /// It is no longer away.
    pub(super) fn record_back(&mut self, member: Stamp) {
        self.stop_awaiting(member);
        let Some(away) = self.away.remove(&member) else { return };
        self.unknown_count -= usize::from(away.key_hashes.is_none());
        for hash in away.key_hashes.into_iter().flatten() {
            match self.away_keys.entry(hash) {
                Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
                Entry::Occupied(count) => _ = count.remove(),
                Entry::Vacant(_) => {}
            }
        }
        self.away_keys.shrink_to(2 * self.away_keys.len());
    }

    fn remove(&mut self, member: Stamp) {
        self.record_back(member);
        self.members.remove(&member);
    }
}

impl State {
    /// One that `has_index` counts as away until it has sent all of that.
    pub(super) fn enrol(&mut self, member: Stamp, address: &str, has_index: bool) {
        let revision = self.saving.record_member_list_change();
        self.member_list.probes.remove(&member);
        // Whoever had its port before is gone, although a probe would now find that port open.
        let probed = self
            .member_list
            .probes
            .keys()
            .filter(|it| self.member_list.members[it].address == address);
        probed.copied().collect::<Vec<_>>().into_iter().for_each(|it| self.give_up_dead(it));
        if !self.member_list.contains(member) {
            let needs_from = if has_index { self.log.numbers.start } else { self.log.numbers.end };
            let new = Member { address: address.into(), needs_from, revision, is_awaited: false };
            self.member_list.members.insert(member, new);
            if has_index {
                self.member_list.add_away(member, Away { heard_at: self.now, ..Away::default() });
            }
        }
    }

    pub(super) fn record_away(&mut self, member: Stamp, away: Away) {
        self.member_list.probes.remove(&member);
        if away.key_hashes.as_ref().is_some_and(Vec::is_empty) {
            return self.take_off_member_list(member);
        }
        self.member_list.add_away(member, away);
        self.saving.record_member_list_change();
    }

    /// For one whose replica index lists nothing.
    pub(super) fn take_off_member_list(&mut self, member: Stamp) {
        self.member_list.remove(member);
        self.saving.record_member_list_change();
    }

    fn write_off(&mut self, member: Stamp, cause: &str) {
        let address = self.member_list.members.get(&member).map_or("", |it| &it.address);
        log::warn!("the objects of the holder at {address:?} can no longer come back: {cause}");
        self.take_off_member_list(member);
        // Until that is saved, a successor would still take its replica index.
        self.member_list.safe_revision = self.saving.record_change();
    }

    /// The inherited log lacks the removals of a later master, so it vouches for nobody.
    pub(super) fn write_off_inherited(&mut self) {
        let away =
            self.member_list.away.iter().filter(|it| it.1.key_hashes.is_none()).map(|it| *it.0);
        let away = away.filter(|&it| self.member_list.revision_of(it) == 0);
        for member in away.filter(|&it| self.members.segment_of(it).is_none()).collect::<Vec<_>>() {
            self.write_off(member, "the master's state is older than the pool");
        }
        self.member_list.is_open = self.now < later(0, SILENCE_MAX);
    }

    /// Gives the revision that must be saved before these and all earlier removals are safe.
    pub(super) fn log_removals(&mut self, removals: Vec<Removal>) -> u64 {
        if removals.is_empty() {
            return self.member_list.safe_revision;
        }
        self.log.append(removals);
        self.saving.record_change()
    }

    /// Drops the entries that no member needs, and writes off the members that need too many.
    pub(super) fn trim_log(&mut self) {
        while !self.log.numbers.is_empty() {
            let (end, members) = (self.log.end_of_oldest(), self.member_list.members.iter());
            let needy: Vec<_> =
                members.filter(|it| it.1.needs_from < end).map(|it| *it.0).collect();
            if !needy.is_empty() && !self.log.is_overfull() {
                return;
            }
            for member in needy {
                if let Some(id) = self.members.segment_of(member) {
                    let segment = self.pool.segment(id);
                    // These soon catch up, or fall silent.
                    if segment.is_present() || segment.loading.is_some() {
                        return;
                    }
                    self.unmount(id, Departure::Silent);
                }
                if !self.member_list.is_quiet(self.now) {
                    return;
                }
                self.write_off(member, "it has missed more removals than the log holds");
            }
            self.log.drop_oldest();
            self.saving.record_change();
        }
    }

    pub(super) fn review_member_list(&mut self) {
        if self.member_list.is_open && later(0, SILENCE_MAX) <= self.now {
            self.member_list.is_open = false;
            self.saving.record_member_list_change();
        }
        if self.member_list.awaited_count > 0 && self.is_overdue(0) {
            let members: Vec<_> = self.member_list.members.keys().copied().collect();
            members.into_iter().for_each(|it| self.give_up_awaited(it, "it is silent"));
        }
        while self.member_list.is_quiet(self.now)
            && (self.member_list.away.len() > AWAY_COUNT_MAX
                || self.member_list.away_keys.len() > AWAY_KEY_COUNT_MAX)
        {
            let away =
                self.member_list.away.iter().filter(|it| self.members.segment_of(*it.0).is_none());
            let Some((&member, _)) = away.min_by_key(|it| it.1.heard_at) else { break };
            self.write_off(member, "too many holders or keys are away");
        }
    }

    fn give_up_awaited(&mut self, member: Stamp, cause: &str) {
        if self.members.segment_of(member).is_none() && self.member_list.stop_awaiting(member) {
            let address = &self.member_list.members[&member].address;
            log::warn!("the holder at {address:?} has not come to this master: {cause}");
            self.saving.record_member_list_change();
        }
    }

    /// Those that are due.
    pub(crate) fn take_probes(&mut self) -> Vec<Probe> {
        let MemberList { probes, members, .. } = &mut self.member_list;
        let due = probes.iter_mut().filter(|it| it.1.0 <= self.now);
        let take = |(&member, (at, pause)): (&Stamp, &mut (Time, Duration))| {
            (*at, *pause) = (later(self.now, *pause), PROBE_PAUSES.1.min(2 * *pause));
            Probe { member, address: members[&member].address.clone() }
        };
        due.map(take).collect()
    }

    /// The probe's connection was refused.
    pub(crate) fn handle_refusal(&mut self, &Probe { member, .. }: &Probe) {
        if self.member_list.probes.contains_key(&member) {
            self.give_up_dead(member);
        }
    }

    fn give_up_dead(&mut self, member: Stamp) {
        match self.members.segment_of(member) {
            Some(id) => self.unmount(id, Departure::Died),
            None => self.give_up_awaited(member, "its process is gone"),
        }
    }
}
