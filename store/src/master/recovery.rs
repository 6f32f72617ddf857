//! Rebuilding the map from the ledgers of an earlier master's holders.
//!
//! A ledger that comes late could bring back a value that was removed meanwhile. So nothing is
//! removed until every holder on the latest roster has come, or has been away so long that it
//! distrusts its own ledger. From then on no ledger is taken.

use super::{
    LineId, Lineage, State, Time,
    history::Use,
    later,
    objects::{Object, ObjectId},
    pool::{ReplicaId, SegmentId, padded},
};
use crate::protocol::{KEY_LEN_MAX, Past, REPLICA_COUNT_MAX, Record, Stamp};
use std::{collections::BTreeSet, mem, time::Duration};

/// A master to which no ledger has come by then takes its pool to be new. Holders dial five times
/// as often.
const FOUNDING_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Recovery {
    is_open: bool,
    /// When it is to take the pool for a new one, unless it learns better.
    founding_at: Option<Time>,
    /// By then, every holder that has not come distrusts its ledger.
    end: Time,
    /// The latest that a ledger has shown, with its stamp.
    roster: Option<(Stamp, BTreeSet<Stamp>)>,
    arrived: BTreeSet<Stamp>,
    awaited: BTreeSet<Stamp>,
    /// The members whose ledgers were taken.
    trusted: Vec<Stamp>,
    loading_count: usize,
}

/// An inventory that is on its way.
#[derive(Default)]
pub(super) struct Loading {
    /// All that is below `end`, gaps too. So the segment has one hole, where the next range goes.
    held: Vec<ReplicaId>,
    end: u64,
    is_distrusted: bool,
}

impl Recovery {
    /// How many holders have yet to come, or to finish their inventories.
    pub(super) fn pending_count(&self) -> usize {
        self.awaited.len() + self.loading_count
    }
}

impl State {
    pub(super) fn begin_recovery(&mut self, lineage: Lineage) {
        if lineage != Lineage::First {
            self.recovery.is_open = true;
            self.recovery.end = later(0, self.policy.holder_timeout);
            self.recovery.founding_at =
                (lineage == Lineage::Unknown).then(|| later(0, FOUNDING_DELAY));
            self.await_members([Stamp::STRANGERS].into());
        }
    }

    /// A client that has known another master shows that the pool is not new.
    pub(super) fn note_client(&mut self, first_epoch: u64) {
        if self.recovery.is_open
            && self.recovery.roster.is_none()
            && first_epoch != self.stamp.epoch
        {
            self.recovery.founding_at = None;
            self.await_members([Stamp::STRANGERS].into());
        }
    }

    /// Whether objects may be removed. If so, no more ledgers are taken.
    pub(super) fn conclude_recovery(&mut self) -> bool {
        let is_complete = self.recovery.pending_count() == 0;
        self.recovery.is_open &= !is_complete;
        is_complete
    }

    pub(super) fn review_recovery(&mut self) {
        let is_founded = self.recovery.founding_at.take_if(|time| *time <= self.now).is_some();
        self.recovery.is_open &= self.now <= self.recovery.end;
        if is_founded || !self.recovery.is_open {
            self.await_members(BTreeSet::new());
        }
    }

    /// Gives the holder's old name, if its ledger is to be taken.
    pub(super) fn weigh(&mut self, past: Past) -> Option<Stamp> {
        let (member, epoch) = (past.member, self.stamp.epoch);
        if !self.recovery.is_open {
            return None;
        }
        // Only elected masters have epochs that follow each other.
        let has_missed_none = past.has_kept_watch || past.stamp.epoch.wrapping_add(1) == epoch;
        let is_sound = past.has_ledger && has_missed_none && past.stamp.epoch != epoch;
        self.recovery.arrived.insert(member);
        let was_awaited = self.recovery.awaited.remove(&member);
        if is_sound && self.recovery.roster.as_ref().is_none_or(|it| it.0 < past.stamp) {
            self.recovery.end = self.recovery.end.max(later(0, past.timeout));
            self.adopt_roster(past.stamp, past.roster.into_iter().collect());
        }
        if is_sound && self.recovery.roster.as_ref().is_some_and(|it| admits(&it.1, member)) {
            self.recovery.trusted.push(member);
            return Some(member);
        }
        if was_awaited {
            self.take_off_roster(member);
        }
        None
    }

    fn adopt_roster(&mut self, stamp: Stamp, roster: BTreeSet<Stamp>) {
        self.await_members(&roster - &self.recovery.arrived);
        // A holder that was given up can be misled, if a firewall refuses its connections.
        let outcasts = self.recovery.trusted.extract_if(.., |&mut member| !admits(&roster, member));
        for segment in outcasts.filter_map(|it| self.members.segment_of(it)).collect::<Vec<_>>() {
            self.pool.replicas_in(segment).into_iter().for_each(|it| self.drop_replica(it));
            let loading = &mut self.pool.segment_mut(segment).loading;
            loading.iter_mut().for_each(|loading| loading.is_distrusted = true);
        }
        (self.recovery.roster, self.recovery.founding_at) = (Some((stamp, roster)), None);
    }

    fn await_members(&mut self, awaited: BTreeSet<Stamp>) {
        let earlier = mem::take(&mut self.recovery.awaited);
        earlier.difference(&awaited).for_each(|&member| self.take_off_roster(member));
        awaited.difference(&earlier).for_each(|&member| self.add_to_roster(member));
        self.recovery.awaited = awaited;
    }

    pub(super) fn start_loading(&mut self, segment: SegmentId) {
        self.pool.segment_mut(segment).loading = Some(Loading::default());
        self.recovery.loading_count += 1;
    }

    pub(super) fn take_inventory(&mut self, line: LineId, records: &[Record<'_>], is_last: bool) {
        let Some(segment) = self.hear(line) else { return };
        for record in records {
            if self.load(segment, record).is_none() {
                self.strike(segment, record.offset, self.objects.hash(record.key));
            }
        }
        if is_last {
            self.end_loading(segment);
            self.judge(segment);
        }
    }

    /// Fails if the record is impossible, or its key has a later value.
    fn load(&mut self, segment: SegmentId, record: &Record<'_>) -> Option<()> {
        let replica = self.claim_room(segment, record)?;
        let id = match self.objects.find(record.key) {
            None => None,
            Some(id) if self.is_copy_of(id, record, segment) => Some(id),
            Some(id) => {
                let Object { version, is_stored, .. } = self.objects.all[id];
                // What was put under this master is later, whatever its clock says of the epochs.
                (is_stored && version.epoch != self.stamp.epoch && version < record.version)
                    .then(|| self.delete(id))?;
                None
            }
        };
        let id = id.unwrap_or_else(|| self.revive(record));
        self.pool.replicas[replica].is_noted = true;
        self.add_replica(id, replica);
        self.counters.recovered_count += 1;
        Some(())
    }

    fn claim_room(&mut self, id: SegmentId, record: &Record<'_>) -> Option<ReplicaId> {
        let segment = self.pool.segment(id);
        let loading = segment.loading.as_ref().filter(|it| !it.is_distrusted)?;
        let gap = record.offset.checked_sub(loading.end)?;
        let end = record.offset.checked_add(padded(record.len))?;
        let is_possible = (gap == padded(gap) && record.len > 0 && end <= segment.mount.len)
            && (1..=KEY_LEN_MAX).contains(&record.key.len())
            && record.group.len() <= KEY_LEN_MAX;
        is_possible.then_some(())?;
        let gap = (gap > 0).then(|| self.pool.allocate(id, gap)).flatten();
        let replica = self.pool.allocate(id, record.len);
        let loading = self.pool.segment_mut(id).loading.as_mut()?;
        loading.held.extend(gap.into_iter().chain(replica));
        loading.end = end;
        replica
    }

    fn is_copy_of(&self, id: ObjectId, record: &Record<'_>, segment: SegmentId) -> bool {
        let Object { version, len, is_stored, .. } = self.objects.all[id];
        (is_stored && version == record.version && len == record.len) && {
            let places = self.places_of(id);
            places.len() < REPLICA_COUNT_MAX && !places.contains(&segment)
        }
    }

    fn revive(&mut self, record: &Record<'_>) -> ObjectId {
        let id = self.objects.all.insert(Object::new(record.key, record.len));
        self.objects.list(id);
        if !record.group.is_empty() {
            self.objects.join_named(id, record.group);
        }
        let soft_pin_end =
            if record.soft_pin.is_zero() { 0 } else { later(self.now, record.soft_pin) };
        self.change(id, |object| {
            (object.version, object.replica_count) = (record.version, record.replica_count);
            (object.is_hard_pinned, object.soft_pin_end) = (record.is_hard_pinned, soft_pin_end);
            object.is_stored = true;
        });
        id
    }

    /// Ledgers know nothing of uses, so the objects are as old as their puts.
    pub(super) fn end_loading(&mut self, segment: SegmentId) {
        let Some(Loading { mut held, .. }) = self.pool.segment_mut(segment).loading.take() else {
            return;
        };
        self.recovery.loading_count -= 1;
        let object_of = |state: &Self, replica: ReplicaId| state.pool.replicas[replica].object;
        held.sort_by_cached_key(|&it| object_of(self, it).map(|id| self.objects.all[id].version));
        let mut at = self.history.now(0).at.wrapping_sub(self.pool.segment(segment).used);
        for replica in held {
            if let Some(id) = object_of(self, replica) {
                at = at.wrapping_add(self.objects.all[id].len);
                self.set_last_use(id, Use { class: 0, at });
            }
            self.let_go(replica);
        }
    }
}

fn admits(roster: &BTreeSet<Stamp>, member: Stamp) -> bool {
    roster.contains(&member) || roster.contains(&Stamp::STRANGERS)
}
