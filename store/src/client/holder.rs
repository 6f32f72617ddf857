//! Lending a segment, in memory or on disk: mounting it, keeping its replica index, and fencing
//! abandoned operations.

use super::{
    connection::{Dialer, LEADER_CHECK_PERIOD, MasterConnection, RETRY_PAUSE},
    copier::Copier,
    replica_index::ReplicaIndex,
};
use crate::{
    Error, ErrorKind, Result,
    host::{Memory, Task},
    protocol::{
        FENCING_TOKEN_COUNT, Heartbeat, IndexEntry, LogBatch, LogRecord, Mount, Reply, Request,
        encoder, records_in,
    },
};
use kvferry_os::sync::Unpoisoned;
use std::{
    convert::Infallible,
    iter,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

/// How often to check whether a frozen writer has left its copy.
const FENCE_POLL_PERIOD: Duration = Duration::from_millis(10);
const HEARTBEAT_PERIOD_MAX: Duration = Duration::from_millis(500);
/// The master echoes a heartbeat well within this time.
const ECHO_TIMEOUT: Duration = Duration::from_secs(1);
/// Bounds the master's timeout, so that no deadline overflows and a lost master is soon noticed.
const TIMEOUT_MAX: Duration = Duration::from_secs(10);
/// The most log batches that a disk applies with one sync.
const GROUP_LEN_MAX: usize = 64;

pub(super) struct Holder {
    dialer: Dialer,
    memory: Arc<dyn Memory>,
    /// What every mount has in common.
    mount: Mount,
    index: ReplicaIndex,
    /// `None` for a disk.
    copier: Option<Copier>,
}

/// The state of one mount.
struct Session {
    connection: MasterConnection,
    /// When the mount was requested.
    asked_at: Duration,
    timeout: Duration,
    evicts: bool,
    batch_count: u64,
    /// The token indexes that are revoked, and not yet fenced.
    revoked: Vec<u32>,
    has_old_writer: bool,
}

impl Holder {
    /// `mount` has the segment's names and address.
    pub(super) fn new(
        dialer: Dialer,
        memory: Arc<dyn Memory>,
        mount: Mount,
        index: ReplicaIndex,
        copier: Option<Copier>,
    ) -> Self {
        let (payload, fencing_table_start) = (memory.payload(), memory.fencing_table_start());
        let mount = Mount { start: payload.start, len: payload.len, fencing_table_start, ..mount };
        Self { dialer, memory, mount, index, copier }
    }

    /// Mounts the segment, and lends it until the dialer's host is closed. Returns what waits for
    /// the lending to end. A disk that fails is mounted once it works.
    pub(super) fn start(mut self) -> Result<Task> {
        let first = match self.mount() {
            Err(error) if self.mount.disk.is_some() && is_local(&error) => None,
            mounted => Some(mounted?),
        };
        self.dialer.host.clone().spawn("kvferry-holder", Box::new(move || self.lend(first)))
    }

    fn lend(mut self, mut mounted: Option<Session>) {
        while self.is_lent() || mounted.is_some() {
            if let Some(mut session) = mounted {
                let Err(cause) = self.serve(&mut session);
                self.set_in_pool(false);
                if self.dialer.host.check_open().is_err() || !self.is_lent() {
                    // If this fails, the master sends the unconfirmed drops again at the next
                    // mount.
                    let _ = self.index.entries.persist(self.index.stamp);
                    return session.connection.socket.finish(&encoder(&Request::Leave));
                }
                log::warn!("{} is out of the pool for now: {cause}", self.mount.label());
            }
            mounted = self.mount().map_err(|error| log::debug!("{error}")).ok();
            if mounted.is_none() && self.dialer.host.sleep(RETRY_PAUSE).is_err() {
                break;
            }
        }
    }

    fn is_lent(&self) -> bool {
        let is_unmounted = |copier: &Copier| copier.source.is_unmounted.load(Ordering::Relaxed);
        self.memory.is_served() && !self.copier.as_ref().is_some_and(is_unmounted)
    }

    fn set_in_pool(&self, is_in_pool: bool) {
        if let Some(copier) = &self.copier {
            copier.source.is_in_pool.store(is_in_pool, Ordering::Relaxed);
        }
    }

    fn check_name(&self) -> Result<()> {
        if self.memory.is_displaced() {
            let cause = format!("another engine has taken the name {:?}", self.mount.engine);
            return Err(Error::new(ErrorKind::Engine(kvferry::ErrorKind::Refused), cause));
        }
        Ok(())
    }

    fn mount(&mut self) -> Result<Session> {
        self.check_name()?;
        let (host, index) = (&self.dialer.host, &mut self.index);
        // A disk stays out of the pool until it can erase what it must.
        index.entries.persist(index.stamp)?;
        let asked_at = host.now();
        let mut connection = self.dialer.dial().map_err(|failure| {
            if failure.has_no_master {
                index.mark_no_master(asked_at, host.now());
            }
            failure.error
        })?;
        let token_value = self.memory.reset()?;
        // Until an earlier mount's write is over, none of the space may be given out again.
        let (has_old_writer, asked_at) =
            (!self.memory.is_fenced(0..FENCING_TOKEN_COUNT), host.now());
        let previous = index.previous(asked_at);
        let request =
            Request::Mount(Mount { token_value, has_old_writer, previous, ..self.mount.clone() });
        let reply = connection.exchange(&request)?;
        let grant = |reply| if let Reply::Mounted(it) = reply { Some(it) } else { None };
        let grant = self.dialer.interpret(reply, grant)?;

        let (is_first, is_accepted) = (index.member.is_none(), index.member == Some(grant.member));
        match (index.entries.len(), self.mount.label()) {
            (count @ 1.., label) if !is_accepted => log::warn!(
                "{label} has rejoined empty: the master cannot tell which of its {count} objects \
                 were removed meanwhile"
            ),
            (_, label) => log::info!("{label} has joined the pool"),
        }
        if !is_accepted {
            index.restart(&grant)?;
        }
        if is_first {
            // The master uses a new segment only once it hears from us again, and our caller's
            // first put may need it. If this fails, so does the session, and we mount again under
            // our id.
            let _ = connection.exchange(&Request::Ping);
        }
        for record in records_in(&grant.backlog) {
            match record.map_err(|_| self.dialer.protocol_error())? {
                // A disk may have lost the bytes of a replica that it has not confirmed.
                LogRecord::Stored(entry) if self.mount.disk.is_none() => {
                    index.entries.insert(entry, host.now());
                }
                LogRecord::Dropped(offset) => index.entries.remove(offset),
                _ => {}
            }
        }
        index.entries.persist(index.stamp)?;
        if let Some(copier) = &self.copier {
            *copier.source.member.lock().unpoisoned() = grant.member;
        }
        let (timeout, evicts) = (grant.timeout.min(TIMEOUT_MAX), grant.evicts);
        let (batch_count, revoked) = (0, Vec::new());
        Ok(Session { connection, asked_at, timeout, evicts, batch_count, revoked, has_old_writer })
    }

    fn serve(&mut self, session: &mut Session) -> Result<Infallible> {
        let host = self.dialer.host.clone();
        session.connection.socket.expect_delivery_within(ECHO_TIMEOUT.max(session.timeout / 2))?;
        self.send_inventory(session)?;
        self.set_in_pool(true);
        let period = (session.timeout / 4).clamp(FENCE_POLL_PERIOD, HEARTBEAT_PERIOD_MAX);
        let mut next_heartbeat = Duration::ZERO;
        let mut next_leader_check = host.now() + ECHO_TIMEOUT;
        let mut warn_at = Some(host.now() + ECHO_TIMEOUT);
        while self.is_lent() {
            self.check_name()?;
            let is_fenced =
                |&mut token_index: &mut u32| self.memory.is_fenced(token_index..token_index + 1);
            let fenced: Vec<_> = session.revoked.extract_if(.., is_fenced).collect();
            let now = host.now();
            if session.has_old_writer && self.memory.is_fenced(0..FENCING_TOKEN_COUNT) {
                session.has_old_writer = false;
                next_heartbeat = now;
            } else if session.has_old_writer
                && self.mount.disk.is_none()
                && warn_at.take_if(|time| *time <= now).is_some()
            {
                log::warn!(
                    "a process of this host is stopped in a write to {:?}, which takes no new \
                     objects until that process goes on or is killed",
                    self.mount.name
                );
            }
            let Session { batch_count, has_old_writer, .. } = *session;
            if !fenced.is_empty() || next_heartbeat <= now {
                // The heartbeat confirms what has been applied, so that must last.
                self.index.entries.persist(self.index.stamp)?;
                let damaged_count = self.index.entries.take_damaged_count();
                let heartbeat =
                    Heartbeat { sent_at: now, batch_count, fenced, has_old_writer, damaged_count };
                session.connection.send(&Request::Heartbeat(heartbeat), TIMEOUT_MAX)?;
                next_heartbeat = now + period;
            }
            let is_fencing = has_old_writer || !session.revoked.is_empty();
            let pause = if is_fencing { FENCE_POLL_PERIOD } else { next_heartbeat - now };
            let batch_count_max = if self.mount.disk.is_some() { GROUP_LEN_MAX } else { 1 };
            let mut pauses =
                iter::once(pause).chain(iter::repeat(Duration::ZERO)).take(batch_count_max);
            while let Some(pause) = pauses.next()
                && let Some(reply) = session.connection.receive(pause)?
            {
                let Reply::LogBatch(batch) = reply else {
                    return Err(self.dialer.protocol_error());
                };
                if !batch.records.is_empty() {
                    next_heartbeat = Duration::ZERO;
                }
                next_leader_check = host.now() + ECHO_TIMEOUT;
                self.apply(session, &batch)?;
            }
            if next_leader_check <= host.now() {
                next_leader_check = host.now() + LEADER_CHECK_PERIOD / 2;
                session.connection.check_leader()?;
            }
        }
        Err(Error::closed())
    }

    fn send_inventory(&mut self, session: &mut Session) -> Result<()> {
        let mut send = |entries: Vec<IndexEntry<'_>>, is_last| {
            session.connection.send(&Request::Inventory { entries, is_last }, TIMEOUT_MAX)
        };
        self.index.entries.inventory(self.dialer.host.now(), &mut |part| send(part, false))?;
        // The master forgets what was removed once it has the last part, so no entry that the
        // inventory has left out may remain.
        self.index.entries.persist(self.index.stamp)?;
        send(Vec::new(), true)
    }

    fn apply(&mut self, session: &mut Session, batch: &LogBatch) -> Result<()> {
        let LogBatch { stamp, echo, records } = batch;
        let (index, now, mut has_gained) = (&mut self.index, self.dialer.host.now(), false);
        for record in records_in(records) {
            match record.map_err(|_| self.dialer.protocol_error())? {
                LogRecord::Stored(entry) => {
                    has_gained = true;
                    index.entries.insert(entry, now);
                }
                LogRecord::Dropped(offset) => index.entries.remove(offset),
                LogRecord::Revoke(token_index @ ..FENCING_TOKEN_COUNT) => {
                    self.memory.revoke(token_index);
                    session.revoked.push(token_index);
                }
                LogRecord::Revoke(_) => return Err(self.dialer.protocol_error()),
                LogRecord::Check => {}
                LogRecord::Copy => self.copier.iter_mut().for_each(Copier::start),
            }
        }
        session.batch_count += u64::from(!records.is_empty());
        index.stamp = stamp.unwrap_or(index.stamp);
        if let Some(sent_at) = *echo {
            index.mark_heard(session.asked_at.max(now.min(sent_at)));
        }
        if let Some(Copier { source, .. }) = &self.copier {
            let entries = &index.entries;
            let has_durable =
                entries.has_hard_pinned_at_risk() || !session.evicts && entries.len() > 0;
            source.has_durable.store(has_durable, Ordering::Relaxed);
            source.was_drained.fetch_and(!has_gained, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// Whether the cause lies with a disk's files.
fn is_local(error: &Error) -> bool {
    error.kind() == ErrorKind::Engine(kvferry::ErrorKind::Service)
}
