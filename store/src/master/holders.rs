//! The holders whose segments are mounted: their connections and their liveness.
//!
//! A holder that does not answer, or whose connection has closed, is *absent*: its objects are
//! unavailable and it gets no new ones. After the policy's timeout it is *given up*: its segment is
//! unmounted, and its objects count as lost. It stays a member, so they come back if it does.

use super::{
    ConnectionId, Time, later,
    pool::{Segment, SegmentId},
    table::SideTable,
};
use crate::protocol::{SILENCE_MAX, Stamp};
use std::{collections::BTreeMap, ops::Index, time::Duration};

/// How long a holder has to answer after a client has seen it fail.
const CHECK_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a holder whose connection has closed is expected back at any moment.
const REDIAL_TIME: Duration = Duration::from_secs(1);

pub(super) struct MountedHolder {
    pub(super) member: Stamp,
    pub(super) mounted_at: Time,
    pub(super) heard_at: Time,
    contact: Contact,
    /// False for a new member that has sent nothing since its mount. If the reply to that is lost,
    /// the holder comes back as another member, and could not claim what was put in its segment.
    knows_its_id: bool,
    /// A log batch that the holder must apply to prove that it lives, and by when.
    check: Option<(u64, Time)>,
}

enum Contact {
    Open(ConnectionId),
    ClosedAt(Time),
}

#[derive(Default)]
pub(super) struct Holders {
    all: SideTable<Segment, MountedHolder>,
    by_connection: BTreeMap<ConnectionId, SegmentId>,
    by_member: BTreeMap<Stamp, SegmentId>,
    /// The latest time at which no holder was present. It may then be the master that is cut off,
    /// so a holder's silence counts only from there.
    alone_at: Time,
}

impl MountedHolder {
    pub(super) fn connection(&self) -> Option<ConnectionId> {
        if let Contact::Open(connection) = self.contact { Some(connection) } else { None }
    }

    pub(super) fn answers(&self, now: Time) -> bool {
        self.connection().is_some()
            && self.knows_its_id
            && now <= later(self.heard_at, SILENCE_MAX)
            && self.check.is_none_or(|(_, due)| now <= due)
    }

    pub(super) fn is_redialing(&self, now: Time) -> bool {
        matches!(self.contact, Contact::ClosedAt(time) if now < later(time, REDIAL_TIME))
    }

    pub(super) fn is_being_checked(&self) -> bool {
        self.check.is_some()
    }
}

impl Index<SegmentId> for Holders {
    type Output = MountedHolder;

    fn index(&self, id: SegmentId) -> &MountedHolder {
        &self.all[id]
    }
}

impl Holders {
    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.by_connection.keys().copied()
    }

    /// Every mounted segment, in the order of the members' ids.
    pub(super) fn segments(&self) -> Vec<SegmentId> {
        self.by_member.values().copied().collect()
    }

    pub(super) fn segment_of(&self, member: Stamp) -> Option<SegmentId> {
        self.by_member.get(&member).copied()
    }

    pub(super) fn segment_on(&self, connection: ConnectionId) -> Option<SegmentId> {
        self.by_connection.get(&connection).copied()
    }

    pub(super) fn add(
        &mut self,
        id: SegmentId,
        (member, knows_its_id): (Stamp, bool),
        connection: ConnectionId,
        now: Time,
    ) {
        let contact = Contact::Open(connection);
        let holder = MountedHolder {
            member,
            mounted_at: now,
            heard_at: now,
            contact,
            knows_its_id,
            check: None,
        };
        self.all.insert(id, holder);
        self.by_connection.insert(connection, id);
        self.by_member.insert(member, id);
    }

    pub(super) fn remove(&mut self, id: SegmentId) {
        self.by_member.remove(&self.all[id].member);
        if let Some(connection) = self.all[id].connection() {
            self.by_connection.remove(&connection);
        }
        self.all.remove(id);
    }

    /// A message has come on `connection`. Returns the segment that is mounted there, if any.
    pub(super) fn hear(&mut self, connection: ConnectionId, now: Time) -> Option<SegmentId> {
        let id = self.segment_on(connection)?;
        self.all[id].heard_at = now;
        self.all[id].knows_its_id = true;
        Some(id)
    }

    /// `connection` has closed. Returns the segment that is mounted there, if any.
    pub(super) fn disconnect(&mut self, connection: ConnectionId, now: Time) -> Option<SegmentId> {
        let id = self.by_connection.remove(&connection)?;
        self.all[id].contact = Contact::ClosedAt(now);
        Some(id)
    }

    /// The holder counts as absent unless it soon applies the log batch `number`.
    pub(super) fn start_check(&mut self, id: SegmentId, number: u64, now: Time) {
        self.all[id].check = Some((number, later(now, CHECK_TIMEOUT)));
    }

    pub(super) fn end_check_if_passed(&mut self, id: SegmentId, applied_count: u64) {
        self.all[id].check.take_if(|&mut (number, _)| number <= applied_count);
    }

    pub(super) fn mark_none_present(&mut self, now: Time) {
        self.alone_at = now;
    }

    /// When to give up a holder that was last heard at `heard_at`.
    pub(super) fn deadline(&self, heard_at: Time, timeout: Duration) -> Time {
        later(heard_at.max(self.alone_at), timeout)
    }
}
