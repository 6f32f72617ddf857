//! Lending a segment: mounting it, keeping its replica index, and fencing abandoned operations.

use super::{
    connection::{Dialer, LEADER_CHECK_PERIOD, MasterConnection, RETRY_PAUSE},
    copier::{Copier, CopySource},
    replica_index::ReplicaIndex,
};
use crate::{
    Error, ErrorKind, Result,
    host::{Memory, Task},
    protocol::{
        FENCING_TOKEN_COUNT, Heartbeat, LogBatch, LogRecord, Mount, MountGrant, Reply, Request,
        encoder, records_in,
    },
};
use kvferry_os::sync::Unpoisoned;
use std::{
    convert::Infallible,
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

pub(super) struct Holder {
    dialer: Dialer,
    memory: Arc<dyn Memory>,
    /// What every mount has in common.
    mount: Mount,
    /// `None` before the first mount.
    index: Option<ReplicaIndex>,
    copier: Copier,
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
    /// Mounts `memory`, and lends it until the dialer's host is closed. `mount` has the segment's
    /// names and address. Returns what drains the segment, and what waits for the lending to end.
    pub(super) fn start(
        dialer: Dialer,
        memory: Arc<dyn Memory>,
        mount: Mount,
    ) -> Result<(Arc<CopySource>, Task)> {
        if mount.is_loopback_only {
            log::warn!(
                "the master is on another host, where nobody can reach the segment {:?} at {:?}; \
                 name the engine after this host's address",
                mount.name,
                mount.address
            );
        }
        let (payload, fencing_table_start) = (memory.payload(), memory.fencing_table_start());
        let mount = Mount { start: payload.start, len: payload.len, fencing_table_start, ..mount };
        let (host, copier) = (dialer.host.clone(), Copier::new(dialer.clone(), memory.clone()));
        let source = copier.source.clone();
        let mut holder = Self { dialer, memory, mount, index: None, copier };
        let session = holder.mount()?;
        Ok((source, host.spawn("kvferry-holder", Box::new(move || holder.lend(session)))?))
    }

    fn lend(mut self, first: Session) {
        let mut mounted = Some(first);
        while self.memory.is_served() || mounted.is_some() {
            if let Some(mut session) = mounted {
                let Err(cause) = self.serve(&mut session);
                if self.dialer.host.check_open().is_err() || !self.memory.is_served() {
                    return session.connection.socket.finish(&encoder(&Request::Leave));
                }
                log::warn!("the segment {:?} is out of the pool for now: {cause}", self.mount.name);
            }
            mounted = self.mount().map_err(|error| log::debug!("{error}")).ok();
            if mounted.is_none() && self.dialer.host.sleep(RETRY_PAUSE).is_err() {
                break;
            }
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
        let host = &self.dialer.host;
        let asked_at = host.now();
        let mut connection = self.dialer.dial().map_err(|failure| {
            if failure.has_no_master
                && let Some(index) = &mut self.index
            {
                index.mark_no_master(asked_at, host.now());
            }
            failure.error
        })?;
        let token_value = self.memory.reset()?;
        // Until an earlier mount's write is over, none of the space may be given out again.
        let (has_old_writer, asked_at) =
            (!self.memory.is_fenced(0..FENCING_TOKEN_COUNT), host.now());
        let previous = self.index.as_ref().map(|index| index.previous(asked_at));
        let request =
            Request::Mount(Mount { token_value, has_old_writer, previous, ..self.mount.clone() });
        let reply = connection.exchange(&request)?;
        let grant = |reply| if let Reply::Mounted(it) = reply { Some(it) } else { None };
        let MountGrant { member, backlog, timeout, evicts } =
            self.dialer.interpret(reply, grant)?;

        if self.index.is_none() {
            // The master uses a new segment only once it hears from us again, and our caller's first
            // put may need it. If this fails, so does the session, and we mount again under our id.
            let _ = connection.exchange(&Request::Ping);
        }
        let name = &self.mount.name;
        match self.index.take_if(|it| it.member != member).map(|it| it.len()) {
            Some(count @ 1..) => log::warn!(
                "the segment {name:?} has rejoined empty: the master cannot tell which of its \
                 {count} objects were removed meanwhile"
            ),
            _ => log::info!("the segment {name:?} has joined the pool"),
        }
        let index = self.index.get_or_insert_with(|| ReplicaIndex::new(member));
        for record in records_in(&backlog) {
            index.apply(&record.map_err(|_| self.dialer.protocol_error())?, host.now());
        }
        *self.copier.source.member.lock().unpoisoned() = member;
        let (timeout, batch_count, revoked) = (timeout.min(TIMEOUT_MAX), 0, Vec::new());
        Ok(Session { connection, asked_at, timeout, evicts, batch_count, revoked, has_old_writer })
    }

    fn serve(&mut self, session: &mut Session) -> Result<Infallible> {
        let host = self.dialer.host.clone();
        session.connection.socket.expect_delivery_within(ECHO_TIMEOUT.max(session.timeout / 2))?;
        self.send_inventory(session)?;
        let period = (session.timeout / 4).clamp(FENCE_POLL_PERIOD, HEARTBEAT_PERIOD_MAX);
        let mut next_heartbeat = Duration::ZERO;
        let mut next_leader_check = host.now() + ECHO_TIMEOUT;
        let mut warn_at = Some(host.now() + ECHO_TIMEOUT);
        while self.memory.is_served() {
            self.check_name()?;
            let is_fenced =
                |&mut token_index: &mut u32| self.memory.is_fenced(token_index..token_index + 1);
            let fenced: Vec<_> = session.revoked.extract_if(.., is_fenced).collect();
            let now = host.now();
            if session.has_old_writer && self.memory.is_fenced(0..FENCING_TOKEN_COUNT) {
                session.has_old_writer = false;
                next_heartbeat = now;
            } else if session.has_old_writer && warn_at.take_if(|time| *time <= now).is_some() {
                log::warn!(
                    "a process of this host is stopped in a write to {:?}, which takes no new \
                     objects until that process goes on or is killed",
                    self.mount.name
                );
            }
            let Session { batch_count, has_old_writer, .. } = *session;
            if !fenced.is_empty() || next_heartbeat <= now {
                let heartbeat = Heartbeat { sent_at: now, batch_count, fenced, has_old_writer };
                session.connection.send(&Request::Heartbeat(heartbeat), TIMEOUT_MAX)?;
                next_heartbeat = now + period;
            }
            let is_fencing = has_old_writer || !session.revoked.is_empty();
            let pause = if is_fencing { FENCE_POLL_PERIOD } else { next_heartbeat - now };
            match session.connection.receive(pause)? {
                Some(Reply::LogBatch(batch)) => {
                    if !batch.records.is_empty() {
                        next_heartbeat = Duration::ZERO;
                    }
                    next_leader_check = host.now() + ECHO_TIMEOUT;
                    self.apply(session, &batch)?;
                }
                Some(_) => return Err(self.dialer.protocol_error()),
                None if next_leader_check <= host.now() => {
                    next_leader_check = host.now() + LEADER_CHECK_PERIOD / 2;
                    session.connection.check_leader()?;
                }
                None => {}
            }
        }
        Err(Error::closed())
    }

    fn send_inventory(&self, session: &mut Session) -> Result<()> {
        let parts = self.index.iter().flat_map(|it| it.inventory(self.dialer.host.now()));
        for (entries, is_last) in parts.map(|part| (part, false)).chain([(Vec::new(), true)]) {
            let inventory = Request::Inventory { entries, is_last };
            session.connection.send(&inventory, TIMEOUT_MAX)?;
        }
        Ok(())
    }

    fn apply(&mut self, session: &mut Session, batch: &LogBatch) -> Result<()> {
        let LogBatch { stamp, echo, records } = batch;
        let (Some(index), now) = (&mut self.index, self.dialer.host.now()) else { return Ok(()) };
        for record in records_in(records) {
            match record.map_err(|_| self.dialer.protocol_error())? {
                LogRecord::Revoke(token_index @ ..FENCING_TOKEN_COUNT) => {
                    self.memory.revoke(token_index);
                    session.revoked.push(token_index);
                }
                LogRecord::Revoke(_) => return Err(self.dialer.protocol_error()),
                LogRecord::Copy => self.copier.start(),
                record => {
                    if matches!(record, LogRecord::Stored(_)) {
                        self.copier.source.was_drained.store(false, Ordering::Relaxed);
                    }
                    index.apply(&record, now);
                }
            }
        }
        session.batch_count += u64::from(!records.is_empty());
        index.stamp = *stamp;
        if let Some(sent_at) = *echo {
            index.mark_heard(session.asked_at.max(now.min(sent_at)));
        }
        let has_durable = index.has_hard_pinned() || !session.evicts && index.len() > 0;
        self.copier.source.has_durable.store(has_durable, Ordering::Relaxed);
        Ok(())
    }
}
