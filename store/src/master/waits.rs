//! The replies that wait until holders have applied their log records, or the state is saved.

use super::{ConnectionId, Time, later, operations::Failed, pool::SegmentId, removals::Removal};
use crate::protocol::Reply;

use std::{collections::BTreeMap, mem, time::Duration};

/// How often a waiting client hears that the master lives.
const KEEPALIVE_PERIOD: Duration = Duration::from_millis(500);

/// No id is used twice.
pub(super) type WaitId = u64;

pub(super) struct Wait {
    pub(super) connection: ConnectionId,
    /// How many holders have yet to apply their log records.
    pub(super) holder_count: usize,
    /// The revision of the master's state that must be saved.
    pub(super) revision: u64,
    pub(super) then: Continuation,
}

/// What follows a wait.
pub(super) enum Continuation {
    /// Send a put's placement. If one of its holders falls silent first, the put starts afresh.
    Placement(Reply),
    Reply(Reply),
    /// Finish a put, less the segments that failed it or fell silent before they applied it.
    Commit(Failed),
    /// Send a removal's reply. If a holder has not answered by `due`, log the `unconfirmed` first.
    Removal {
        reply: Reply,
        unconfirmed: Vec<Removal>,
        due: Time,
    },
}

#[derive(Default)]
pub(super) struct Waits {
    all: BTreeMap<WaitId, Wait>,
    next_id: WaitId,
    keepalive_at: Time,
}

impl Waits {
    pub(super) fn get(&self, id: WaitId) -> Option<&Wait> {
        self.all.get(&id)
    }

    pub(super) fn ids(&self) -> Vec<WaitId> {
        self.all.keys().copied().collect()
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.all.values().map(|wait| wait.connection)
    }

    /// The connections whose puts are sealed, and not yet stored.
    pub(super) fn committing(&self) -> impl Iterator<Item = ConnectionId> {
        let commits = self.all.values().filter(|it| matches!(it.then, Continuation::Commit(_)));
        commits.map(|wait| wait.connection)
    }

    pub(super) fn is_removal(&self, id: WaitId) -> bool {
        self.get(id).is_some_and(|wait| matches!(wait.then, Continuation::Removal { .. }))
    }

    pub(super) fn add(&mut self, wait: Wait) -> WaitId {
        self.all.insert(self.next_id, wait);
        self.next_id += 1;
        self.next_id - 1
    }

    pub(super) fn remove(&mut self, id: WaitId) -> Option<Wait> {
        self.all.remove(&id)
    }

    pub(super) fn remove_connection(&mut self, connection: ConnectionId) {
        self.all.retain(|_, wait| wait.connection != connection);
    }

    /// One of the wait's holders has applied its log records, or has fallen silent and `failed`.
    pub(super) fn count_down(&mut self, id: WaitId, failed: Option<SegmentId>) {
        let Some(wait) = self.all.get_mut(&id) else { return };
        wait.holder_count = wait.holder_count.saturating_sub(1);
        if let Continuation::Commit(all_failed) = &mut wait.then {
            all_failed.extend(failed);
        }
    }

    /// Has a removal that is due wait for the removal log instead of its holders. `log` returns the
    /// revision to wait for.
    pub(super) fn log_if_due(
        &mut self,
        id: WaitId,
        now: Time,
        log: impl FnOnce(Vec<Removal>) -> u64,
    ) {
        if let Some(wait) = self.all.get_mut(&id)
            && let Continuation::Removal { unconfirmed, due, .. } = &mut wait.then
            && (wait.holder_count > 0 && *due <= now)
        {
            wait.holder_count = 0;
            wait.revision = wait.revision.max(log(mem::take(unconfirmed)));
        }
    }

    /// The connections that are due to hear that their replies will follow.
    pub(super) fn take_keepalives(&mut self, now: Time) -> Vec<ConnectionId> {
        if now < later(self.keepalive_at, KEEPALIVE_PERIOD) {
            return Vec::new();
        }
        self.keepalive_at = now;
        self.connections().collect()
    }
}
