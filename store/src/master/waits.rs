//! What has to wait until holders have recorded their log records, or the master has saved its state.
//!
//! A later master believes the replica indexes, less what the log of removals covers. So nobody may write
//! over a replica that a replica index still lists, and a removal succeeds only once no replica index lists the
//! value, or the log has it.

use super::{Action, ConnectionId, State, Time, later, pool::SegmentId, removals::Removal};
use crate::protocol::{Refusal, Reply, SILENCE_MAX};
use hashbrown::HashSet;
use std::{collections::BTreeMap, mem, time::Duration};

/// How often a waiting client hears that the master lives.
const REASSURANCE_PERIOD: Duration = Duration::from_millis(500);

/// None is used twice.
pub(super) type WaitId = u64;

/// What a request's reply waits for.
pub(super) enum Barrier {
    Open,
    /// The drops in the segments that the connection's operation is to write, and all the log records of the
    /// segments that are listed.
    Space(Vec<SegmentId>),
    /// The log records of these segments.
    Records(Vec<SegmentId>),
    /// The removals of keys, each with the key's hash.
    Keys(Vec<(u64, Removal)>),
    RemoveMatching(Removal),
}

struct Wait {
    connection: ConnectionId,
    holder_count: usize,
    /// Of the master's state, which must be saved.
    revision: u64,
    continuation: Continuation,
}

enum Continuation {
    /// If one of its holders falls silent, the put starts afresh.
    Placement(Reply),
    Reply(Reply),
    /// With the holders that have failed the put, or fell silent before they recorded it.
    Commit(HashSet<SegmentId>),
    /// If its holders have not all answered by `due`, the `unconfirmed` go into the log.
    Removal {
        reply: Reply,
        unconfirmed: Vec<Removal>,
        due: Time,
    },
}

#[derive(Default)]
pub(super) struct Waits {
    all: BTreeMap<WaitId, Wait>,
    count: u64,
    reassured_at: Time,
}

impl Waits {
    pub(super) fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.all.values().map(|wait| wait.connection)
    }

    /// Those whose puts are sealed, and not yet stored.
    pub(super) fn committing(&self) -> impl Iterator<Item = ConnectionId> {
        self.all
            .values()
            .filter(|it| matches!(it.continuation, Continuation::Commit(_)))
            .map(|it| it.connection)
    }

    pub(super) fn forget(&mut self, connection: ConnectionId) {
        self.all.retain(|_, wait| wait.connection != connection);
    }
}

impl State {
    /// Gives the reply back, unless it has to wait.
    pub(super) fn pass(
        &mut self,
        barrier: Barrier,
        connection: ConnectionId,
        reply: Reply,
    ) -> Option<Reply> {
        let lagging = || self.pool.segments().filter(|it| it.1.replica_log.lags());
        let (awaited, revision, continuation) = match barrier {
            Barrier::Open => return Some(reply),
            Barrier::Space(mut awaited) => {
                let (revision, holders) =
                    (self.enrolment_of(&awaited), self.operations.holders_of(connection));
                awaited.extend(holders.filter(|&id| self.pool.segment(id).replica_log.lags()));
                (self.unapplied(awaited), revision, Continuation::Placement(reply))
            }
            Barrier::Records(segments) => {
                let revision = self.enrolment_of(&segments);
                (self.unapplied(segments), revision, Continuation::Reply(reply))
            }
            Barrier::Keys(removals) => {
                let hashes: HashSet<_> = removals.iter().map(|it| it.0).collect();
                let awaited = lagging().filter(|it| it.1.replica_log.lags_on(&hashes));
                let awaited = awaited.map(|it| it.0).collect();
                let (logged, rest): (Vec<_>, Vec<_>) =
                    removals.into_iter().partition(|it| self.member_list.may_list(it.0));
                let [logged, rest] =
                    [logged, rest].map(|it| it.into_iter().map(|it| it.1).collect());
                self.plan_removal(awaited, logged, rest, reply)
            }
            Barrier::RemoveMatching(removal) => {
                let awaited = lagging().map(|it| it.0).collect();
                match self.member_list.has_away() {
                    true => self.plan_removal(awaited, vec![removal], Vec::new(), reply),
                    false => self.plan_removal(awaited, Vec::new(), vec![removal], reply),
                }
            }
        };
        match continuation {
            Continuation::Placement(reply)
            | Continuation::Reply(reply)
            | Continuation::Removal { reply, .. }
                if awaited.is_empty() && self.saving.has_saved(revision) =>
            {
                return Some(reply);
            }
            continuation => self
                .wait_for(&awaited, Wait { connection, holder_count: 0, revision, continuation }),
        }
        None
    }

    /// A holder that is away may list the `logged`, and only the `awaited` may list the others.
    fn plan_removal(
        &mut self,
        awaited: Vec<SegmentId>,
        logged: Vec<Removal>,
        unconfirmed: Vec<Removal>,
        reply: Reply,
    ) -> (Vec<SegmentId>, u64, Continuation) {
        self.recovery.has_removed = true;
        let heard_at = awaited.iter().map(|&id| self.pool.segment(id).liveness.heard_at).max();
        let due = later(heard_at.unwrap_or(0), SILENCE_MAX);
        (awaited, self.log_removals(logged), Continuation::Removal { reply, unconfirmed, due })
    }

    /// Goes on with the connection's put once its holders have recorded it.
    pub(super) fn commit_once_applied(
        &mut self,
        connection: ConnectionId,
        mut failed: HashSet<SegmentId>,
    ) {
        let holders = self.operations.holders_of(connection).filter(|id| !failed.contains(id));
        let (awaited, absent): (Vec<_>, Vec<_>) =
            holders.partition(|&id| self.pool.segment(id).is_present());
        failed.extend(absent);
        let (revision, continuation) = (self.enrolment_of(&awaited), Continuation::Commit(failed));
        self.wait_for(
            &self.unapplied(awaited),
            Wait { connection, holder_count: 0, revision, continuation },
        );
    }

    /// The revision from which a later master takes the replica indexes of `segments`.
    fn enrolment_of(&self, segments: &[SegmentId]) -> u64 {
        let revision = |&id| self.member_list.revision_of(self.pool.segment(id).member);
        segments.iter().map(revision).max().map_or(0, |it| it.max(self.member_list.safe_revision))
    }

    /// Those that are present and have log records to record, each once.
    fn unapplied(&self, mut segments: Vec<SegmentId>) -> Vec<SegmentId> {
        segments.sort_unstable();
        segments.dedup();
        segments.retain(|&id| {
            self.pool.segment(id).is_present() && !self.pool.segment(id).replica_log.is_applied()
        });
        segments
    }

    fn wait_for(&mut self, segments: &[SegmentId], wait: Wait) {
        let id = self.waits.count;
        self.waits.count += 1;
        self.waits.all.insert(id, Wait { holder_count: segments.len(), ..wait });
        for &segment in segments {
            let replica_log = &mut self.pool.segment_mut(segment).replica_log;
            replica_log.waiters.push_back((replica_log.last_batch(), id));
            self.send_batch(segment);
        }
        self.review_wait(id);
    }

    /// One of its holders has recorded what it waits for.
    pub(super) fn count_down(&mut self, id: WaitId) {
        if let Some(wait) = self.waits.all.get_mut(&id) {
            wait.holder_count = wait.holder_count.saturating_sub(1);
            self.review_wait(id);
        }
    }

    pub(super) fn review_waits(&mut self) {
        let ids: Vec<_> = self.waits.all.keys().copied().collect();
        ids.into_iter().for_each(|id| self.review_wait(id));
    }

    fn review_wait(&mut self, id: WaitId) {
        let Some(mut wait) = self.waits.all.remove(&id) else { return };
        if let Continuation::Removal { unconfirmed, due, .. } = &mut wait.continuation
            && (wait.holder_count > 0 && *due <= self.now)
        {
            (wait.holder_count, wait.revision) =
                (0, wait.revision.max(self.log_removals(mem::take(unconfirmed))));
        }
        let Wait { connection, holder_count, revision, .. } = wait;
        let may_go_on = !matches!(wait.continuation, Continuation::Commit(_))
            || self.may_remove(self.operations.replaced_by(connection).iter().copied());
        if holder_count > 0 || !self.saving.has_saved(revision) || !may_go_on {
            // Its client waits for us, and so cannot renew it.
            self.operations.renew(connection, self.now);
            self.waits.all.insert(id, wait);
            return;
        }
        let reply = match wait.continuation {
            Continuation::Placement(reply)
            | Continuation::Reply(reply)
            | Continuation::Removal { reply, .. } => Some(reply),
            Continuation::Commit(failed) => self.resume_commit(connection, &failed),
        };
        self.actions.extend(reply.map(|reply| (connection, Action::Send(reply))));
    }

    /// Its holder is absent or gone. Only removals still wait for it, until they are due.
    pub(super) fn stop_waiting_for(&mut self, segment: SegmentId) {
        // The removals stay in place, since what follows may add later waiters behind them.
        let waiters = &mut self.pool.segment_mut(segment).replica_log.waiters;
        let is_removal = |(_, id): &(u64, WaitId)| {
            self.waits
                .all
                .get(id)
                .is_some_and(|it| matches!(it.continuation, Continuation::Removal { .. }))
        };
        let others;
        (*waiters, others) = mem::take(waiters).into_iter().partition(is_removal);
        for (_, id) in others {
            let Some(wait) = self.waits.all.get_mut(&id) else { continue };
            match &mut wait.continuation {
                Continuation::Removal { .. } => {}
                Continuation::Placement(_) => {
                    let connection = wait.connection;
                    self.waits.all.remove(&id);
                    self.abandon(connection);
                    self.actions.push((connection, Action::Send(Refusal::NotYet.into())));
                }
                Continuation::Commit(failed) => {
                    failed.insert(segment);
                    self.count_down(id);
                }
                Continuation::Reply(_) => self.count_down(id),
            }
        }
    }

    pub(super) fn reassure_waiting(&mut self) {
        if later(self.waits.reassured_at, REASSURANCE_PERIOD) <= self.now {
            self.waits.reassured_at = self.now;
            self.actions.extend(
                self.waits
                    .connections()
                    .map(|connection| (connection, Action::Send(Reply::Waiting))),
            );
        }
    }
}
