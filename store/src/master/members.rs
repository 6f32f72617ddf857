//! The holders that are mounted: how they join, fall silent, and go.
//!
//! One that does not answer, or whose connection has closed, is *absent*: its objects are unavailable and
//! it gets no new ones. After the policy's timeout it is *given up*: its segment is unmounted, and
//! its objects count as lost. It stays on the member list, so they come back if it does.

use super::{
    Action, Call, ConnectionId, State, Time, invalid, later,
    member_list::Away,
    pool::{Segment, SegmentId},
};
use crate::protocol::{Heartbeat, LogRecord, Mount, MountGrant, Outcome, SILENCE_MAX, Stamp};
use std::{collections::BTreeMap, time::Duration};

/// How long a holder has to answer after a client has seen it fail.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Members {
    by_connection: BTreeMap<ConnectionId, SegmentId>,
    by_stamp: BTreeMap<Stamp, SegmentId>,
    /// The latest time at which no holder was present. It may then be the master that is cut off,
    /// so their silence counts only from there.
    alone_at: Time,
}

/// What is known of a holder's health.
#[derive(Default)]
pub(super) struct Liveness {
    pub(super) heard_at: Time,
    pub(super) closed_at: Option<Time>,
    /// A page that it has to record, and by when.
    test: Option<(u64, Time)>,
}

/// Why a segment is unmounted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Departure {
    Left,
    Died,
    Silent,
    /// Its holder is back on a new connection.
    Remounted,
}

impl Members {
    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.by_connection.keys().copied()
    }

    pub(super) fn segment_of(&self, member: Stamp) -> Option<SegmentId> {
        self.by_stamp.get(&member).copied()
    }
}

impl Liveness {
    fn is_weak(&self, now: Time) -> bool {
        self.closed_at.is_some()
            || later(self.heard_at, SILENCE_MAX) < now
            || self.test.is_some_and(|(_, due)| due < now)
    }
}

impl State {
    pub(super) fn mount(
        &mut self,
        connection: ConnectionId,
        mut mount: Mount,
    ) -> Outcome<MountGrant> {
        let fits = mount.start.checked_add(mount.len).is_some()
            && (1..1 << 56).contains(&mount.len)
            && self.pool.capacity().checked_add(mount.len).is_some();
        if !fits || self.members.by_connection.contains_key(&connection) {
            return Err(invalid(
                "the segment is empty or impossible, or its connection has another",
            ));
        }
        let previous = mount.previous.take();
        if let Some(earlier) = previous.as_ref().and_then(|it| self.members.segment_of(it.member)) {
            self.unmount(earlier, Departure::Remounted);
        }
        let old_name = previous.as_ref().map(|previous| previous.member);
        let returning = previous.filter(|previous| self.accepts_index(previous, &mount.name));
        // To be given its old name tells a holder that its replica index is taken.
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

        let id = self.pool.mount(mount, member, connection);
        self.members.by_connection.insert(connection, id);
        self.members.by_stamp.insert(member, id);
        self.hear(connection);
        match returning {
            Some(previous) => self.start_loading(id, previous.stamp),
            None => {
                self.welcome(id);
                self.pool.set_present(id, true);
            }
        }
        let (timeout, evicts) = (self.policy.holder_timeout, self.policy.evicts);
        Ok(MountGrant {
            member,
            backlog: self.member_list.backlog_of(member).into(),
            timeout,
            evicts,
        })
    }

    /// The segment of a connection from which something has come.
    pub(super) fn hear(&mut self, connection: ConnectionId) -> Option<SegmentId> {
        let id = *self.members.by_connection.get(&connection)?;
        self.pool.segment_mut(id).liveness.heard_at = self.now;
        Some(id)
    }

    pub(super) fn heartbeat(&mut self, connection: ConnectionId, heartbeat: &Heartbeat) {
        let Some(id) = self.hear(connection) else { return };
        self.counters.record_one(Call::Ping);
        self.confirm_batches(id, heartbeat.batch_count);
        heartbeat.fenced.iter().for_each(|&fence_index| self.confirm_fenced(id, fence_index));
        let Segment { liveness, replica_log, mount, .. } = self.pool.segment_mut(id);
        (replica_log.echo, replica_log.owes_echo) = (heartbeat.sent_at, true);
        mount.has_old_writer = heartbeat.has_old_writer;
        liveness.test.take_if(|&mut (batch, _)| batch <= replica_log.applied_count);
        self.judge(id);
    }

    /// A client has seen the holder fail. It is to record a note now, or else count as absent.
    pub(super) fn check_on(&mut self, id: SegmentId) {
        if self.pool.segment(id).liveness.test.is_none() {
            self.record_at_once(id, &LogRecord::Check);
            let Segment { liveness, replica_log, .. } = self.pool.segment_mut(id);
            liveness.test = Some((replica_log.last_batch(), later(self.now, ANSWER_TIMEOUT)));
        }
    }

    /// How many holders do not answer, and are not given up.
    pub(super) fn absent_count(&self) -> usize {
        self.members.by_stamp.len() - self.pool.present_count() + self.member_list.awaited_count()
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
            let Segment { liveness, loading, .. } = self.pool.segment(id);
            // Removals wait for an inventory, so one that stalls must end.
            if self.is_overdue(liveness.heard_at) || loading.is_some() && liveness.is_weak(self.now)
            {
                self.unmount(id, Departure::Silent);
            } else {
                self.judge(id);
            }
        }
    }

    /// Makes it present or absent.
    pub(super) fn judge(&mut self, id: SegmentId) {
        let segment = self.pool.segment(id);
        let (is_present, name) = (!segment.liveness.is_weak(self.now), &segment.mount.name);
        if segment.loading.is_some() || is_present == segment.is_present() {
            return;
        }
        log::info!("the segment {name:?} is {}", if is_present { "present" } else { "absent" });
        self.pool.set_present(id, is_present);
        if !is_present {
            self.stop_waiting_for(id);
        }
    }

    /// The connection has closed. That may be a reset, and its holder alive.
    pub(super) fn disconnect(&mut self, connection: ConnectionId) {
        let Some(id) = self.members.by_connection.remove(&connection) else { return };
        let segment = self.pool.segment_mut(id);
        (segment.connection, segment.liveness.closed_at) = (None, Some(self.now));
        if segment.loading.is_some() {
            return self.unmount(id, Departure::Silent);
        }
        self.member_list.start_probing(segment.member, self.now);
        self.judge(id);
    }

    pub(super) fn leave(&mut self, connection: ConnectionId) {
        if let Some(&id) = self.members.by_connection.get(&connection) {
            self.unmount(id, Departure::Left);
        }
    }

    pub(super) fn unmount(&mut self, id: SegmentId, departure: Departure) {
        let Segment { member, connection, .. } = *self.pool.segment(id);
        self.counters.record_one(Call::Unmount);
        self.members.by_stamp.remove(&member);
        if let Some(connection) = connection {
            self.members.by_connection.remove(&connection);
            self.actions.push((connection, Action::Close));
        }
        self.pool.set_present(id, false);
        self.stop_waiting_for(id);
        // One that has not sent all its inventory is still away, as it was.
        let was_loading = self.pool.segment(id).loading.is_some();
        let away = (!was_loading && departure != Departure::Left).then(|| self.away_record(id));

        let count_before = self.retention.totals.count;
        for replica in self.pool.replicas_in(id) {
            self.pool.replicas[replica].is_logged = false;
            self.drop_replica(replica);
        }
        let lost_count = if was_loading { 0 } else { count_before - self.retention.totals.count };
        self.report_departure(id, departure, lost_count);
        self.end_loading(id);
        // Nothing is placed there again before the holder has revoked every fencing token.
        for fence_index in self.operations.awaiting(id) {
            self.confirm_fenced(id, fence_index);
        }
        self.operations.forget(id);
        self.pool.unmount(id);
        match away {
            Some(away) => self.record_away(member, away),
            None if departure == Departure::Left => self.take_off_member_list(member),
            None => {}
        }
    }

    /// What its replica index may list, and what that lacks.
    fn away_record(&self, id: SegmentId) -> Away {
        let Segment { replica_log, liveness, .. } = self.pool.segment(id);
        let replicas = self.pool.replicas_in(id).into_iter().map(|it| &self.pool.replicas[it]);
        let objects = replicas.filter(|it| it.is_logged).filter_map(|it| it.object);
        let hashes = objects.map(|object| self.objects.hash(&self.objects.all[object].key));
        Away {
            key_hashes: Some(hashes.chain(replica_log.dropped_hashes()).collect()),
            backlog: replica_log.backlog(),
            heard_at: liveness.heard_at,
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
