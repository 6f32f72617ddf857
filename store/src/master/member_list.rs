//! The *members*: the holders whose replica indexes a master accepts, since its removal log has
//! every removal that they have missed.
//!
//! A member that is not mounted is *away*, for any length of time. If to wait longer would take too
//! much log or memory, it is *expelled*.
//!
//! Memory ends with its process, so the away memory of a process that was *replaced* is expelled
//! too. A refused connection alone does not show that, since a firewall may refuse for a holder
//! that lives. So another holder of its host must have mounted since, which shows that the host can
//! connect to us, and the member must then have had a [`SWEEP_PERIOD`] to do the same.

use super::{
    Time, later,
    persistence::{Persistence, SavedMember, SavedMembers},
};
use crate::protocol::{DISK_NUMBER, SILENCE_MAX, Stamp};
use hashbrown::{HashMap, hash_map::Entry};
use std::{collections::BTreeMap, mem, time::Duration};

/// Beyond this, the members that have been away the longest are expelled.
const AWAY_COUNT_MAX: usize = 4096;
/// A member whose keys would pass this bound counts as having any key.
const AWAY_KEY_COUNT_MAX: usize = 1 << 23;
// The pause between probes doubles.
const PROBE_PAUSE_MIN: Duration = Duration::from_millis(50);
const PROBE_PAUSE_MAX: Duration = Duration::from_secs(1);
/// How often to look for members that were replaced. A holder that lives redials much sooner.
const SWEEP_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct MemberList {
    /// Whether holders that the list lacks may still come, from a master whose state is lost.
    is_open: bool,
    members: BTreeMap<Stamp, Member>,
    away: BTreeMap<Stamp, Away>,
    /// For each hash of a key, how often the members that are away have it.
    away_keys: HashMap<u64, u32>,
    /// How many away members have unknown keys, as those of an earlier master do.
    unknown_count: usize,
    awaited_count: usize,
    /// From this time on, every away member has been silent for [`SILENCE_MAX`].
    quiet_at: Time,
    /// For members whose connections are closed: when each is next probed, and the pause after
    /// that.
    probes: BTreeMap<Stamp, (Time, Duration)>,
    swept_at: Time,
}

/// Where a member's holder is. One with several segments is several members at one address.
pub(super) struct Endpoint {
    /// What logs and commands call the holder.
    pub(super) name: String,
    /// Empty for a holder that cannot be probed.
    pub(super) address: String,
    /// Tells apart the segments of one holder.
    pub(super) number: u32,
}

struct Member {
    endpoint: Endpoint,
    /// The number of the first removal in the log that the member may need.
    needs_from: u64,
    /// The first revision of the state that lists the member, or zero if an earlier master added
    /// it.
    revision: u64,
    /// Whether the member is an earlier master's, and has neither come nor been given up.
    is_awaited: bool,
}

#[derive(Default)]
pub(super) struct Away {
    /// The hashes of the keys that the member's index may list, if they are known.
    pub(super) key_hashes: Option<Vec<u64>>,
    /// The log records that the member has not confirmed.
    pub(super) backlog: Vec<u8>,
    pub(super) heard_at: Time,
    /// Whether the last sweep found a holder of the member's host that has mounted since.
    pub(super) may_be_replaced: bool,
}

/// Asks whether a holder's process is gone, which a refused connection shows.
pub struct Probe {
    member: Stamp,
    /// The host and port to connect to.
    pub address: String,
    /// Whether a refusal means that the member was replaced.
    is_of_sweep: bool,
}

impl Endpoint {
    fn is(&self, other: &Self) -> bool {
        self.address == other.address && self.number == other.number
    }
}

impl MemberList {
    /// The list may have been saved later than the removal log, which ends at `removals_end`.
    pub(super) fn restore(saved: SavedMembers, removals_end: u64) -> Self {
        let mut list = Self { is_open: saved.is_open, ..Self::default() };
        for SavedMember { stamp, address, needs_from, is_awaited, number, name } in saved.members {
            let name = name.unwrap_or_else(|| address.clone());
            let endpoint = Endpoint { name, address, number: number.unwrap_or(0) };
            let needs_from = needs_from.min(removals_end);
            list.end_away(stamp);
            list.members.insert(stamp, Member { endpoint, needs_from, revision: 0, is_awaited });
            list.begin_away(stamp, Away::default());
            if is_awaited {
                list.awaited_count += 1;
                list.start_probing(stamp, 0);
            }
        }
        list
    }

    pub(super) fn to_saved(&self) -> SavedMembers {
        let members = self.members.iter().map(|(&stamp, member)| SavedMember {
            stamp,
            address: member.endpoint.address.clone(),
            number: Some(member.endpoint.number).filter(|&number| number > 0),
            name: Some(member.endpoint.name.clone()),
            needs_from: member.needs_from,
            is_awaited: member.is_awaited || !self.away.contains_key(&stamp),
        });
        SavedMembers { is_open: self.is_open, members: members.collect() }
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
        self.away.get(&member).map(|away| away.backlog.clone()).unwrap_or_default()
    }

    /// How many holders of an earlier master have yet to come, or to be given up.
    pub(super) fn awaited_count(&self) -> usize {
        self.awaited_count
    }

    pub(super) fn awaited_names(&self) -> impl Iterator<Item = &str> {
        self.members.values().filter(|it| it.is_awaited).map(|it| &*it.endpoint.name)
    }

    pub(super) fn has_away(&self) -> bool {
        !self.away.is_empty()
    }

    /// Whether the index of an away member may list a key with this hash.
    pub(super) fn away_may_have(&self, key_hash: u64) -> bool {
        self.unknown_count > 0 || self.away_keys.contains_key(&key_hash)
    }

    /// Whether no away member can still believe that it has missed nothing.
    pub(super) fn is_quiet(&self, now: Time) -> bool {
        !self.has_away() || self.quiet_at <= now
    }

    /// The members that may need a removal whose number is below `end`.
    pub(super) fn needing_below(&self, end: u64) -> Vec<Stamp> {
        self.members.iter().filter(|it| it.1.needs_from < end).map(|it| *it.0).collect()
    }

    /// The members of an earlier master that have not reported to this one.
    pub(super) fn unreported(&self) -> Vec<Stamp> {
        let unknown = self.away.iter().filter(|it| it.1.key_hashes.is_none()).map(|it| *it.0);
        unknown.filter(|&member| self.revision_of(member) == 0).collect()
    }

    /// If too many members are away, the `eligible` member that has been away the longest.
    pub(super) fn excess_away(&self, eligible: impl Fn(Stamp) -> bool) -> Option<Stamp> {
        if self.away.len() <= AWAY_COUNT_MAX {
            return None;
        }
        self.away.iter().filter(|it| eligible(*it.0)).min_by_key(|it| it.1.heard_at).map(|it| *it.0)
    }

    /// Adds a member, unless it is one. With `away` it counts as away until `mark_back`.
    pub(super) fn add(
        &mut self,
        member: Stamp,
        endpoint: Endpoint,
        needs_from: u64,
        revision: u64,
        away: Option<Away>,
    ) {
        if let Some(known) = self.members.get_mut(&member) {
            // A disk may come back in another process.
            known.endpoint = endpoint;
            // A probe that is under way must not expel it while it sends its inventory.
            self.away.entry(member).and_modify(|away| away.may_be_replaced = false);
        } else {
            self.members
                .insert(member, Member { endpoint, needs_from, revision, is_awaited: false });
            if let Some(away) = away {
                self.begin_away(member, away);
            }
        }
    }

    /// Removes a member whose index lists nothing.
    pub(super) fn remove(&mut self, member: Stamp, persistence: &mut Persistence) {
        self.mark_back(member, persistence);
        self.members.remove(&member);
    }

    /// Removes a member whose index can no longer be trusted.
    pub(super) fn expel(&mut self, member: Stamp, cause: &str, persistence: &mut Persistence) {
        let name = self.members.get(&member).map_or("", |it| &it.endpoint.name);
        log::warn!("the objects of the holder {name:?} can no longer come back: {cause}");
        self.remove(member, persistence);
        // Until this is saved, a successor would still accept the member's index.
        persistence.mark_critical_change();
    }

    pub(super) fn mark_away(&mut self, member: Stamp, away: Away, persistence: &mut Persistence) {
        self.probes.remove(&member);
        if away.key_hashes.as_ref().is_some_and(Vec::is_empty) {
            return self.remove(member, persistence);
        }
        self.begin_away(member, away);
        persistence.mark_members_changed();
    }

    pub(super) fn mark_back(&mut self, member: Stamp, persistence: &mut Persistence) {
        self.end_away(member);
        persistence.mark_members_changed();
    }

    /// The member needs no removal whose number is below `needs_from`.
    pub(super) fn mark_caught_up(&mut self, member: Stamp, needs_from: u64) {
        if let Some(member) = self.members.get_mut(&member) {
            member.needs_from = member.needs_from.max(needs_from);
        }
    }

    /// Lets unlisted holders come, if the term is young enough.
    pub(super) fn reopen(&mut self, now: Time) {
        self.is_open = now < later(0, SILENCE_MAX);
    }

    pub(super) fn close_if_due(&mut self, now: Time, persistence: &mut Persistence) {
        if self.is_open && later(0, SILENCE_MAX) <= now {
            self.is_open = false;
            persistence.mark_members_changed();
        }
    }

    pub(super) fn ids(&self) -> Vec<Stamp> {
        self.members.keys().copied().collect()
    }

    /// Stops waiting for an earlier master's member, which stays away.
    pub(super) fn give_up(&mut self, member: Stamp, cause: &str, persistence: &mut Persistence) {
        if self.stop_awaiting(member) {
            let name = &self.members[&member].endpoint.name;
            log::warn!("the holder {name:?} has not come to this master: {cause}");
            persistence.mark_members_changed();
        }
    }

    pub(super) fn start_probing(&mut self, member: Stamp, now: Time) {
        if self.members.get(&member).is_some_and(|it| !it.endpoint.address.is_empty()) {
            self.probes.insert(member, (now, PROBE_PAUSE_MIN));
        }
    }

    /// `member` has come, from `endpoint`. Returns the probed members that had that endpoint
    /// before. They are gone, although a probe would now find their port open.
    pub(super) fn claim_endpoint(&mut self, member: Stamp, endpoint: &Endpoint) -> Vec<Stamp> {
        self.probes.remove(&member);
        let had_it = |other: &Stamp| self.members[other].endpoint.is(endpoint);
        self.probes.keys().copied().filter(had_it).collect()
    }

    pub(super) fn take_due_probes(&mut self, now: Time) -> Vec<Probe> {
        let mut due = Vec::new();
        for (&member, (time, pause)) in self.probes.iter_mut().filter(|it| it.1.0 <= now) {
            *time = later(now, *pause);
            *pause = PROBE_PAUSE_MAX.min(2 * *pause);
            let address = self.members[&member].endpoint.address.clone();
            due.push(Probe { member, address, is_of_sweep: false });
        }
        due
    }

    /// Expels the memory whose port another member has taken, and gives probes for the rest that
    /// may have been replaced. `has_mounted_since` takes a holder's name, and asks of its host.
    pub(super) fn sweep(
        &mut self,
        now: Time,
        is_mounted: impl Fn(Stamp) -> bool,
        has_mounted_since: impl Fn(&str, Time) -> bool,
        persistence: &mut Persistence,
    ) -> Vec<Probe> {
        let mut probes = Vec::new();
        if now < later(self.swept_at, SWEEP_PERIOD) {
            return probes;
        }
        self.swept_at = now;
        for (&member, away) in &mut self.away {
            let Some(Member { endpoint, .. }) = self.members.get(&member) else { continue };
            let Endpoint { name, address, number } = endpoint;
            let may_be_replaced = *number != DISK_NUMBER
                && !address.is_empty()
                && !is_mounted(member)
                && has_mounted_since(name, away.heard_at);
            if mem::replace(&mut away.may_be_replaced, may_be_replaced) && may_be_replaced {
                probes.push(Probe { member, address: address.clone(), is_of_sweep: true });
            }
        }
        let taken: Vec<_> = probes.extract_if(.., |it| self.is_endpoint_taken(it.member)).collect();
        taken.iter().for_each(|probe| self.expel_if_replaced(probe, persistence));
        probes
    }

    /// The member's engine no longer listens at the address of `probe`.
    pub(super) fn expel_if_replaced(&mut self, probe: &Probe, persistence: &mut Persistence) {
        if probe.is_of_sweep && self.away.get(&probe.member).is_some_and(|it| it.may_be_replaced) {
            log::info!("the memory of the process at {:?} can no longer come back", probe.address);
            self.remove(probe.member, persistence);
            // Until this is saved, a successor would still accept the member's index.
            persistence.mark_critical_change();
        }
    }

    fn is_endpoint_taken(&self, member: Stamp) -> bool {
        let endpoint = &self.members[&member].endpoint;
        self.members.iter().any(|(id, it)| it.endpoint.is(endpoint) && !self.away.contains_key(id))
    }

    /// The member that `probe` is for, if it is still being probed.
    pub(super) fn probed_by(&self, probe: &Probe) -> Option<Stamp> {
        self.probes.contains_key(&probe.member).then_some(probe.member)
    }

    /// Returns whether the member was awaited.
    fn stop_awaiting(&mut self, member: Stamp) -> bool {
        self.probes.remove(&member);
        let was_awaited =
            self.members.get_mut(&member).is_some_and(|it| mem::take(&mut it.is_awaited));
        self.awaited_count -= usize::from(was_awaited);
        was_awaited
    }

    fn begin_away(&mut self, member: Stamp, mut away: Away) {
        away.key_hashes.take_if(|it| self.away_keys.len() + it.len() > AWAY_KEY_COUNT_MAX);
        self.quiet_at = self.quiet_at.max(later(away.heard_at, SILENCE_MAX));
        self.unknown_count += usize::from(away.key_hashes.is_none());
        for &hash in away.key_hashes.iter().flatten() {
            *self.away_keys.entry(hash).or_default() += 1;
        }
        self.away.insert(member, away);
    }

    fn end_away(&mut self, member: Stamp) {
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
}
