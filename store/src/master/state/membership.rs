//! How holders join, bring their objects back, fall silent, and go.

use super::State;
use crate::{
    master::{
        Action, Call, ConnectionId, Time,
        history::{Profile, Use},
        holders::Holders,
        invalid, later,
        member_list::{Away, Endpoint},
        objects::{Object, ObjectId},
        pool::{ReplicaId, SegmentId},
        replica_log::ReplicaLog,
        table::Id,
    },
    protocol::{
        Heartbeat, IndexEntry, Key, LogRecord, Mount, MountGrant, Outcome, PreviousMount,
        REPLICA_COUNT_MAX, Refusal, Request, Stamp,
    },
};
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq)]
enum UnmountCause {
    Left,
    Died,
    Silent,
    /// The holder is back on a new connection.
    Remounted,
}

impl State {
    pub(super) fn mount(
        &mut self,
        connection: ConnectionId,
        mut mount: Mount,
    ) -> Outcome<MountGrant> {
        let fits = mount.start.checked_add(mount.len).is_some()
            && (1..1 << 56).contains(&mount.len)
            && self.pool.room().total.checked_add(mount.len).is_some();
        if !fits || self.holders.segment_on(connection).is_some() {
            return Err(invalid(
                "the segment is empty or impossible, or its connection has another",
            ));
        }
        let previous = mount.previous.take();
        let old_id = previous.as_ref().map(|previous| previous.member);
        if let Some(earlier) = old_id.and_then(|member| self.holders.segment_of(member)) {
            self.unmount(earlier, UnmountCause::Remounted);
        }
        // The holder may not have learnt the id of an earlier mount, which has its sibling.
        if let Some(earlier) = self.pool.half_of_pair(&mount, mount.disk.is_some()) {
            self.unmount(earlier, UnmountCause::Remounted);
        }
        let accepted = previous.filter(|previous| self.accept_index(previous, &mount));
        // A holder that is given its old id knows that its index is accepted.
        let member = match &accepted {
            Some(previous) => previous.member,
            None => self.new_member_id(old_id),
        };
        // The holder's loopback address would lead to the master's own host, so it is not probed.
        let address = if mount.is_loopback_only { "" } else { &mount.address };
        let is_disk = mount.disk.is_some();
        self.add_member(
            member,
            Endpoint { name: mount.name.clone(), address: address.into(), number: mount.number },
            accepted.is_some(),
        );
        let name = &mount.name;
        log::info!("{} has joined, with {} bytes", mount.label(), mount.len);
        if mount.is_loopback_only && !is_disk {
            log::warn!(
                "other hosts cannot reach the segment {name:?}; name it after its host's address"
            );
        }

        let id = self.pool.mount(mount);
        self.eviction.history().set_room(self.pool.room());
        self.holders.add(id, (member, accepted.is_some()), connection, self.now);
        self.logs.insert(id, ReplicaLog::default());
        if is_disk {
            self.disks.add(id, self.now);
        }
        if let Some(previous) = accepted {
            self.recovery.begin_inventory(id, previous.stamp);
        } else if !is_disk {
            self.round_robin.add_segment(&self.pool, id);
        }
        Ok(MountGrant {
            member,
            backlog: self.members.backlog_of(member).into(),
            timeout: self.policy.holder_timeout,
            evicts: self.policy.evicts,
            saves_state: self.persistence.has_storage(),
        })
    }

    /// A holder pings right after its first mount, which makes its segment present.
    pub(super) fn ping(&mut self, connection: ConnectionId) {
        if let Some(id) = self.holders.hear(connection, self.now) {
            self.update_presence(id);
        }
    }

    /// The result differs from `old_id`, which a master with the same epoch may have given out.
    fn new_member_id(&mut self, old_id: Option<Stamp>) -> Stamp {
        let id = self.next_stamp();
        if Some(id) == old_id { self.next_stamp() } else { id }
    }

    /// A member that `has_index` counts as away until it has sent all its inventory.
    fn add_member(&mut self, member: Stamp, endpoint: Endpoint, has_index: bool) {
        let revision = self.persistence.mark_members_changed();
        for dead in self.members.claim_endpoint(member, &endpoint) {
            self.give_up_dead(dead);
        }
        let logged = self.removals.numbers();
        let needs_from = if has_index { logged.start } else { logged.end };
        let away = has_index.then(|| Away { heard_at: self.now, ..Away::default() });
        self.members.add(member, endpoint, needs_from, revision, away);
    }

    /// Decides whether to accept the replica index of a segment.
    fn accept_index(&mut self, previous: &PreviousMount, mount: &Mount) -> bool {
        // An inventory that broke off leaves a new member whose index is still of another epoch.
        if !self.recovery.knows_epoch(previous.stamp.epoch, self.stamp)
            && self.members.revision_of(previous.member) == 0
        {
            // Our removal log lacks the removals of a later master, so it proves nothing.
            for member in self.members.unreported() {
                if self.holders.segment_of(member).is_none() {
                    let cause = "the master's state is older than the pool";
                    self.members.expel(member, cause, &mut self.persistence);
                }
            }
            self.members.reopen(self.now);
        }
        if self.members.contains(previous.member) {
            return true;
        }
        if !self.recovery.trusts_non_member(previous) {
            let count = previous.entry_count;
            if count > 0 {
                log::warn!(
                    "dropped the {count} objects of {}: the master's state does not tell what was \
                     removed while that was away",
                    mount.label()
                );
            }
            self.counters.losses.unverified = self.counters.losses.unverified.saturating_add(count);
            return false;
        }
        if let Some(epoch) = self.recovery.accept_non_member(previous, self.stamp.epoch, self.now) {
            self.stamp = Stamp { epoch, sequence: 0 };
            self.persistence.mark_critical_change();
        }
        true
    }

    pub(super) fn load_inventory(
        &mut self,
        connection: ConnectionId,
        entries: &[IndexEntry<'_>],
        is_last: bool,
    ) {
        let Some(id) = self.holders.hear(connection, self.now) else { return };
        let Some(inventory) = self.recovery.inventory(id) else { return };
        let are_removed = self.removals.covers(entries, inventory.seen());
        for (entry, is_removed) in entries.iter().zip(are_removed) {
            if is_removed || self.load_entry(id, entry).is_none() {
                self.logs[id].append_drop(entry.extent.0, self.objects.hash(entry.key));
                self.send_batch_if_full(id);
            }
        }
        if is_last && let Some(inventory) = self.recovery.inventory(id) {
            inventory.allocate_later_extents(&mut self.pool, id, u64::MAX);
            self.end_inventory(id);
            self.members.mark_back(self.holders[id].member, &mut self.persistence);
            self.update_presence(id);
            self.review_waits();
        }
    }

    /// Fails if the entry is impossible, or its key has a later value.
    fn load_entry(&mut self, segment: SegmentId, entry: &IndexEntry<'_>) -> Option<()> {
        let replica = self.recovery.inventory(segment)?.allocate(&mut self.pool, segment, entry)?;
        let id = match self.objects.find(entry.key) {
            Some(id) if self.is_another_replica(id, entry, segment) => id,
            listed => {
                match listed {
                    Some(id) if !self.objects[id].is_stored => self.objects.unlist(id),
                    Some(id) if self.objects[id].version < entry.version => drop(self.delete(id)),
                    Some(_) => return None,
                    None => {}
                }
                let soft_pin_end =
                    if entry.soft_pin.is_zero() { 0 } else { later(self.now, entry.soft_pin) };
                self.objects.restore(&mut self.pool, entry, soft_pin_end)
            }
        };
        self.pool.set_logged(replica, true);
        self.objects.add_replica(&mut self.pool, id, replica);
        self.counters.recovered_count += 1;
        Some(())
    }

    fn is_another_replica(&self, id: ObjectId, entry: &IndexEntry<'_>, segment: SegmentId) -> bool {
        let Object { version, len, is_stored, .. } = self.objects[id];
        if !is_stored || version != entry.version || len != entry.len {
            return false;
        }
        let segments = self.objects.segments_of(&self.pool, id);
        // Each holder may have one in memory and one on disk.
        segments.len() < 2 * REPLICA_COUNT_MAX && !segments.contains(&segment)
    }

    /// An index knows nothing of uses, so the objects that it brings count as last used at their
    /// puts.
    fn end_inventory(&mut self, segment: SegmentId) {
        let Some(mut replicas) = self.recovery.end_inventory(segment) else { return };
        replicas.sort_by_cached_key(|&it| self.pool[it].object.map(|id| self.objects[id].version));
        let (profile, used) = (Profile::default(), self.pool[segment].used);
        let mut at = self.eviction.history().now(profile).at - used;
        for replica in replicas {
            if let Some(id) = self.pool[replica].object {
                at += self.objects[id].len;
                if self.objects[id].first_replica == Some(replica) {
                    self.objects.set_last_use(&mut self.pool, id, Use { profile, at });
                }
            }
            self.objects.release(&mut self.pool, replica);
        }
    }

    /// Fails if the answer to `request` is about to change, or would not be safe yet.
    pub(super) fn check_recovered(&self, request: &Request<'_>) -> Outcome<()> {
        let may_answer = match request {
            Request::Remove { keys, .. } | Request::RemoveReplicas { keys, .. } => {
                self.may_remove(keys.iter().map(|it| self.objects.hash(it)))
            }
            Request::RemoveMatching { .. } => {
                self.recovery.has_all_indexes(&self.members) && self.members.is_quiet(self.now)
            }
            _ if self.pool.is_all_present() && !self.expects_arrivals() => true,
            _ => !request.keys().any(|key| self.is_expected(key)),
        };
        if may_answer { Ok(()) } else { Err(Refusal::NotYet) }
    }

    /// Whether these keys can be removed without a holder believing that it has missed nothing.
    pub(super) fn may_remove(&self, mut key_hashes: impl ExactSizeIterator<Item = u64>) -> bool {
        key_hashes.len() == 0
            || self.recovery.has_all_indexes(&self.members)
                && (self.members.is_quiet(self.now)
                    || !key_hashes.any(|hash| self.members.away_may_have(hash)))
    }

    pub(super) fn expects_arrivals(&self) -> bool {
        self.recovery.expects_arrivals(&self.members, self.now)
    }

    /// Whether nobody can read the key now, but a holder that may have it is about to be back.
    fn is_expected(&self, key: Key<'_>) -> bool {
        let may_be_loading =
            || self.recovery.is_loading_any() && self.members.away_may_have(self.objects.hash(key));
        let is_redialing = |&id: &SegmentId| self.holders[id].is_redialing(self.now);
        match self.objects.find_stored(key) {
            Ok(id) if self.objects.is_unavailable(&self.pool, id) => {
                may_be_loading()
                    || self.objects.segments_of(&self.pool, id).iter().any(is_redialing)
            }
            Ok(_) => false,
            Err(_) => self.expects_arrivals() || may_be_loading(),
        }
    }

    pub(super) fn heartbeat(&mut self, connection: ConnectionId, heartbeat: &Heartbeat) {
        let Some(id) = self.holders.hear(connection, self.now) else { return };
        self.counters.count_one(Call::Ping);
        self.confirm_batches(id, heartbeat.batch_count);
        for &token_index in &heartbeat.fenced {
            self.confirm_fenced(id, Id::from_number(token_index));
        }
        self.count_damaged(id, heartbeat.damaged_count);
        self.logs[id].echo(heartbeat.sent_at);
        self.pool.set_has_old_writer(id, heartbeat.has_old_writer);
        self.holders.end_check_if_passed(id, self.logs[id].applied_count());
        self.update_presence(id);
    }

    /// A client has seen the holder fail. It must apply a log record now, or else count as absent.
    pub(super) fn check_holder(&mut self, id: SegmentId) {
        if !self.holders[id].is_being_checked() {
            self.log_now(id, &LogRecord::Check);
            self.holders.start_check(id, self.logs[id].last_batch(), self.now);
        }
    }

    /// How many holders do not answer, and are not given up.
    pub(super) fn absent_count(&self) -> usize {
        self.pool.absent_count() + self.members.awaited_count()
    }

    /// The names of those holders, in order.
    pub(super) fn absent_names(&self) -> Vec<String> {
        let mounted = self.pool.segments().filter(|&id| !self.pool[id].is_present);
        let names =
            mounted.map(|id| &*self.pool[id].mount.name).chain(self.members.awaited_names());
        names.collect::<BTreeSet<_>>().into_iter().map(String::from).collect()
    }

    /// Whether a holder that was last heard at `heard_at` is to be given up.
    fn is_overdue(&self, heard_at: Time) -> bool {
        self.holders.deadline(heard_at, self.policy.holder_timeout) < self.now
    }

    pub(super) fn review_holders(&mut self) {
        if self.pool.present_count() == 0 {
            self.holders.mark_none_present(self.now);
        }
        for id in self.holders.segments() {
            // Removals wait for an inventory, so one that stalls must end.
            let has_stalled = self.recovery.is_loading(id) && !self.holders[id].answers(self.now);
            if has_stalled || self.is_overdue(self.holders[id].heard_at) {
                self.unmount(id, UnmountCause::Silent);
            } else {
                self.update_presence(id);
            }
        }
    }

    pub(super) fn review_members(&mut self) {
        self.members.close_if_due(self.now, &mut self.persistence);
        let is_unmounted = |holders: &Holders, member| holders.segment_of(member).is_none();
        if self.members.awaited_count() > 0 && self.is_overdue(0) {
            for member in
                self.members.ids().into_iter().filter(|&it| is_unmounted(&self.holders, it))
            {
                self.members.give_up(member, "it is silent", &mut self.persistence);
            }
        }
        while self.members.is_quiet(self.now)
            && let Some(member) = self.members.excess_away(|it| is_unmounted(&self.holders, it))
        {
            self.members.expel(member, "too many holders are away", &mut self.persistence);
        }
    }

    /// Drops the logged removals that no member needs, and expels the members that need too many.
    pub(super) fn trim_removals(&mut self) {
        while !self.removals.numbers().is_empty() {
            let behind = self.members.needing_below(self.removals.end_of_oldest());
            if !behind.is_empty() && !self.removals.is_overfull() {
                return;
            }
            for member in behind {
                if let Some(id) = self.holders.segment_of(member) {
                    // Such a holder soon catches up, or falls silent.
                    if self.pool[id].is_present || self.recovery.is_loading(id) {
                        return;
                    }
                    self.unmount(id, UnmountCause::Silent);
                }
                if !self.members.is_quiet(self.now) {
                    return;
                }
                let cause = "it has missed more removals than the log holds";
                self.members.expel(member, cause, &mut self.persistence);
            }
            self.removals.drop_oldest();
            self.persistence.mark_changed();
        }
    }

    fn update_presence(&mut self, id: SegmentId) {
        let is_present = self.holders[id].answers(self.now);
        if self.recovery.is_loading(id) || is_present == self.pool[id].is_present {
            return;
        }
        let label = self.pool[id].mount.label();
        log::info!("{label} is {}", if is_present { "present" } else { "absent" });
        self.set_present(id, is_present);
    }

    fn set_present(&mut self, id: SegmentId, is_present: bool) {
        self.pool.set_present(id, is_present);
        if let Some(disk) = if self.pool[id].is_disk() { Some(id) } else { self.pool[id].sibling } {
            self.update_offloading(disk);
            if disk == id {
                self.disks[disk].end_joining();
                self.requeue_sibling(disk);
            }
            self.disks.mark_due(disk);
        }
        if !is_present {
            self.stop_waiting_for(id);
        }
    }

    /// The connection has closed. That may be a reset, with its holder alive.
    pub(super) fn disconnect(&mut self, connection: ConnectionId) {
        let Some(id) = self.holders.disconnect(connection, self.now) else { return };
        if self.recovery.is_loading(id) {
            return self.unmount(id, UnmountCause::Silent);
        }
        self.members.start_probing(self.holders[id].member, self.now);
        self.update_presence(id);
    }

    pub(super) fn leave(&mut self, connection: ConnectionId) {
        if let Some(id) = self.holders.segment_on(connection) {
            self.unmount(id, UnmountCause::Left);
        }
    }

    pub(super) fn give_up_dead(&mut self, member: Stamp) {
        match self.holders.segment_of(member) {
            Some(id) => self.unmount(id, UnmountCause::Died),
            None => self.members.give_up(member, "its process is gone", &mut self.persistence),
        }
    }

    fn unmount(&mut self, id: SegmentId, cause: UnmountCause) {
        // If the whole holder is gone, its memory goes first, so that the objects that its disk has
        // too count as offline, and not as lost for good.
        if let Some(memory) = self.pool[id].sibling.filter(|_| self.pool[id].is_disk())
            && (cause == UnmountCause::Left
                || cause == UnmountCause::Died && self.holders[memory].connection().is_none())
        {
            self.unmount(memory, cause);
        }
        let member = self.holders[id].member;
        self.counters.count_one(Call::Unmount);
        if let Some(connection) = self.holders[id].connection() {
            self.actions.push((connection, Action::Close));
        }
        self.set_present(id, false);
        let is_disk = self.pool[id].is_disk();
        if is_disk {
            self.remove_disk(id);
        }
        let (was_loading, replicas) = (self.recovery.is_loading(id), self.pool.replicas_in(id));
        if cause == UnmountCause::Left && !is_disk {
            self.members.remove(member, &mut self.persistence);
        // A holder that has not sent all its inventory is still away, as it was.
        } else if !was_loading {
            self.members.mark_away(member, self.away_record(id, &replicas), &mut self.persistence);
        }

        // What a disk has yet to confirm may not be on it, and so is lost as if it were in memory.
        let is_on_disk =
            |&it: &ReplicaId| is_disk && self.pool[it].is_logged && !self.pool.is_unwritten(it);
        let (on_disk, others) = replicas.into_iter().partition(is_on_disk);
        let [lost_count, offline_count] = [others, on_disk].map(|it| self.drop_unlogged(it));
        let counts = if was_loading { (0, 0) } else { (lost_count, offline_count) };
        self.report_unmount(id, cause, counts);
        self.end_inventory(id);
        // Nothing is placed there again before the holder has revoked every fencing token.
        for operation in self.operations.unfenced_in(id) {
            self.confirm_fenced(id, operation);
        }
        // Another segment may get this id.
        self.operations.remove_segment(id);
        self.round_robin.remove_segment(id);
        self.rebuild.remove_segment(id);
        self.drains.remove(&mut self.pool, id);
        self.holders.remove(id);
        self.logs.remove(id);
        self.pool.unmount(id);
        self.eviction.history().set_room(self.pool.room());
    }

    /// Drops replicas without telling their holder. Returns how many objects went with them.
    fn drop_unlogged(&mut self, replicas: Vec<ReplicaId>) -> u64 {
        let count_before = self.objects.totals().count;
        for replica in replicas {
            self.pool.set_logged(replica, false);
            self.drop_replica(replica);
        }
        count_before - self.objects.totals().count
    }

    /// What the index of a segment with these `replicas` may list, and what it lacks.
    fn away_record(&self, id: SegmentId, replicas: &[ReplicaId]) -> Away {
        let logged = replicas.iter().map(|&replica| &self.pool[replica]).filter(|it| it.is_logged);
        let hashes = logged.filter_map(|it| Some(self.objects.hash(&self.objects[it.object?].key)));
        Away {
            key_hashes: Some(hashes.chain(self.logs[id].pending_drops()).collect()),
            backlog: self.logs[id].backlog(),
            heard_at: self.holders[id].heard_at,
            may_be_replaced: false,
        }
    }

    fn report_unmount(&mut self, id: SegmentId, cause: UnmountCause, (lost, offline): (u64, u64)) {
        let level = if cause == UnmountCause::Left { log::Level::Info } else { log::Level::Warn };
        let losses = &mut self.counters.losses;
        let (total, cause) = match cause {
            UnmountCause::Left => (&mut losses.left, "its holder has left"),
            UnmountCause::Died => (&mut losses.died, "its holder's process is gone"),
            UnmountCause::Silent => (&mut losses.silent, "its holder is silent"),
            UnmountCause::Remounted => return,
        };
        *total += lost;
        self.counters.losses.offline += offline;
        let (label, lost_count) = (self.pool[id].mount.label(), lost + offline);
        log::log!(level, "{label} is gone, and {lost_count} objects with it: {cause}");
    }
}
