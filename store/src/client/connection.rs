//! A client's connections to the master. Each call has one to itself, on its caller's thread.
//!
//! Once it has cost a call some time to find the master down, the other calls fail at once, until a
//! background thread has reached the master again.

use super::background::OnDemandThread;
use crate::{
    Error, ErrorKind, Result,
    host::{Connection, DialError, Host},
    protocol::{Refusal, Reply, Request, encoder},
};
use kvferry::ErrorKind::{Protocol, TimedOut, UnknownHost, Unreachable};
use kvferry_os::sync::Unpoisoned;
use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

/// Lookups are on the path of a scheduler, so a silent master is not waited for long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Dialling a leader gives up early, since another may have been elected meanwhile.
const LEADER_DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
/// A late reply gets one more look, since it may be we who were frozen.
const FINAL_POLL_TIMEOUT: Duration = Duration::from_millis(10);
/// How often etcd is asked while the leader is silent.
pub(super) const LEADER_CHECK_PERIOD: Duration = Duration::from_millis(500);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A call that fails faster than this starts no outage, since the next may as well try again.
const FAILURE_TIME_MAX: Duration = Duration::from_millis(50);
const IDLE_CONNECTION_COUNT_MAX: usize = 64;

/// Finds the master, and connects to it.
#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) host: Arc<dyn Host>,
    /// What errors call the master.
    pub(super) master: Arc<str>,
    /// How long a call may take.
    pub(super) timeout: Duration,
}

pub(super) struct MasterConnection {
    pub(super) socket: Box<dyn Connection>,
    address: String,
    dialer: Dialer,
}

impl Dialer {
    fn reply_timeout(&self) -> Duration {
        self.timeout.min(REPLY_TIMEOUT)
    }

    pub(super) fn dial(&self) -> std::result::Result<MasterConnection, DialError> {
        let (is_elected, timeout) = (self.host.has_elections(), self.reply_timeout());
        let dial_error =
            |error, has_no_master| DialError { error: self.name_master(error), has_no_master };
        let address = self.host.leader(timeout).map_err(|error| dial_error(error, false))?;
        let cause = "none leads; masters need --enable_ha, and this etcd and --cluster_id";
        let address = address.ok_or_else(|| dial_error(unreachable(cause), true))?;
        let timeout = if is_elected { timeout.min(LEADER_DIAL_TIMEOUT) } else { timeout };
        match self.host.dial(&address, timeout) {
            Ok(socket) => Ok(MasterConnection { socket, address, dialer: self.clone() }),
            Err(DialError { error, has_no_master }) => {
                Err(dial_error(error, has_no_master && !is_elected))
            }
        }
    }

    /// A connection on which a leader has answered.
    pub(super) fn reach(&self) -> Result<MasterConnection> {
        let mut connection = self.dial().map_err(|it| it.error)?;
        let reply = connection.exchange(&Request::Ping)?;
        self.interpret(reply, |reply| (reply == Reply::Done).then_some(connection))
    }

    pub(super) fn interpret<T>(
        &self,
        reply: Reply,
        read: impl FnOnce(Reply) -> Option<T>,
    ) -> Result<T> {
        match reply {
            Reply::Refused(refusal) => Err(refusal.into()),
            Reply::Waiting => Err(Refusal::NotYet.into()),
            reply => read(reply).ok_or_else(|| self.protocol_error()),
        }
    }

    pub(super) fn protocol_error(&self) -> Error {
        self.name_master(Error::new(ErrorKind::Master(Protocol), "its reply makes no sense"))
    }

    fn name_master(&self, error: Error) -> Error {
        error.at_master(&self.master)
    }
}

impl MasterConnection {
    /// Sends `request` and waits for its reply. Returns [`Reply::Waiting`] if the master has said
    /// nothing else for the call's whole timeout, after which the connection must be dropped.
    pub(super) fn exchange(&mut self, request: &Request<'_>) -> Result<Reply> {
        // The kernel would go on sending a request that has failed, even after the socket is
        // closed. A removal could then arrive once the link heals, and take a value that was put
        // later.
        self.send_and_wait(request).inspect_err(|_| self.socket.reset())
    }

    fn send_and_wait(&mut self, request: &Request<'_>) -> Result<Reply> {
        let (start, silence_max) = (self.now(), self.dialer.reply_timeout());
        self.send(request, silence_max)?;
        let (mut heard_at, mut is_late) = (start, false);
        loop {
            let wait =
                if is_late { FINAL_POLL_TIMEOUT } else { silence_max.min(LEADER_CHECK_PERIOD) };
            let (reply, now) = (self.receive(wait)?, self.now());
            match reply {
                Some(Reply::Waiting) if now - start < self.dialer.timeout => {
                    heard_at = now;
                    is_late = false;
                }
                Some(reply) => return Ok(reply),
                None if now - heard_at < silence_max => self.check_leader()?,
                None if !is_late => is_late = true,
                None => {
                    let cause = format!("no reply in {silence_max:?}");
                    return Err(self
                        .dialer
                        .name_master(Error::new(ErrorKind::Master(TimedOut), cause)));
                }
            }
        }
    }

    pub(super) fn send(&mut self, request: &Request<'_>, timeout: Duration) -> Result<()> {
        self.socket.send(&encoder(request), timeout).map_err(|error| self.dialer.name_master(error))
    }

    pub(super) fn receive(&mut self, timeout: Duration) -> Result<Option<Reply>> {
        let dialer = &self.dialer;
        let message = self.socket.receive(timeout).map_err(|error| dialer.name_master(error))?;
        match message.map(minicbor::decode).transpose().map_err(|_| dialer.protocol_error())? {
            Some(Reply::Refused(standby @ Refusal::Standby)) => {
                Err(dialer.name_master(standby.into()))
            }
            reply => Ok(reply),
        }
    }

    /// Fails if etcd says that this connection's master no longer leads.
    pub(super) fn check_leader(&self) -> Result<()> {
        match self.dialer.host.leader(LEADER_CHECK_PERIOD) {
            Ok(leader) if leader.as_ref() != Some(&self.address) => Err(self
                .dialer
                .name_master(unreachable(format!("{} no longer leads", self.address)))),
            Err(error) if !matches!(error.kind(), ErrorKind::Master(_)) => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.dialer.host.now()
    }
}

fn unreachable(cause: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::Master(Unreachable), cause)
}

pub(super) struct Connections {
    pub(super) dialer: Dialer,
    /// The dialer for the store's own threads.
    pub(super) background: Dialer,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    idle: Vec<MasterConnection>,
    outage: Option<Error>,
    redial_thread: OnDemandThread,
}

impl Connections {
    /// Waits up to `start_timeout` for the master to start.
    pub(super) fn open(
        dialer: Dialer,
        background: Dialer,
        start_timeout: Duration,
    ) -> Result<Self> {
        let connections = Self { dialer, background, state: Arc::default() };
        let host = connections.dialer.host.clone();
        let deadline = host.now() + connections.dialer.timeout.min(start_timeout);
        let is_transient = |error: &Error| match error.kind() {
            ErrorKind::Master(Unreachable | UnknownHost) => true,
            _ => error.is_outage() && host.has_elections(),
        };
        loop {
            match connections.dialer.reach() {
                Ok(connection) => {
                    connections.put_back(connection);
                    return Ok(connections);
                }
                Err(error) if is_transient(&error) && host.now() < deadline => {
                    host.sleep(RETRY_PAUSE)?
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the connection, and what `read` makes of the reply. To drop the connection abandons
    /// its operation.
    pub(super) fn ask<T>(
        &self,
        request: &Request<'_>,
        read: impl FnOnce(Reply) -> Option<T>,
    ) -> Result<(MasterConnection, T)> {
        request.check_size()?;
        let host = &self.dialer.host;
        host.check_open()?;
        let deadline = host.now() + self.dialer.timeout;
        loop {
            let idle = {
                let mut state = lock(&self.state);
                if let Some(outage) = &state.outage {
                    return Err(outage.clone());
                }
                state.idle.pop()
            };
            match self.watch(|| self.ask_once(idle, request))? {
                (connection, Reply::Refused(Refusal::NotYet)) if host.now() < deadline => {
                    self.put_back(connection);
                    host.sleep(RETRY_PAUSE / 2)?;
                }
                (connection, reply) => {
                    return Ok((connection, self.dialer.interpret(reply, read)?));
                }
            }
        }
    }

    fn ask_once(
        &self,
        idle: Option<MasterConnection>,
        request: &Request<'_>,
    ) -> Result<(MasterConnection, Reply)> {
        let exchange = |mut it: MasterConnection| it.exchange(request).map(|reply| (it, reply));
        match idle.map(exchange) {
            // The master may have changed since, and then the other connections are dead too.
            Some(Err(error)) if error.kind() == ErrorKind::Master(Unreachable) => {
                lock(&self.state).idle.clear();
            }
            Some(result) => return result,
            None => {}
        }
        exchange(self.dialer.dial().map_err(|it| it.error)?)
    }

    /// Keeps a connection that has no operation for a later call.
    pub(super) fn put_back(&self, connection: MasterConnection) {
        // This check comes first, since a forked child may have inherited a lock that is held.
        if self.dialer.host.check_open().is_ok() {
            let idle = &mut lock(&self.state).idle;
            if idle.len() < IDLE_CONNECTION_COUNT_MAX {
                idle.push(connection);
            }
        }
    }

    /// Ends the calls under way and the store's threads, and waits only for the one that redials.
    pub(super) fn close(&self) {
        self.dialer.host.close();
        self.background.host.close();
        // The thread is waited for outside the lock, which it takes as it ends.
        let state = mem::take(&mut *lock(&self.state));
        drop(state);
    }

    /// Runs an exchange with the master, and begins an outage if that finds it down.
    pub(super) fn watch<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let (host, start) = (&self.dialer.host, self.dialer.host.now());
        call().inspect_err(|error| {
            // With elections, every call of every client would otherwise go to etcd.
            let is_costly = host.has_elections() || host.now() - start > FAILURE_TIME_MAX;
            if error.is_outage() && is_costly {
                self.begin_outage(error);
            }
        })
    }

    fn begin_outage(&self, error: &Error) {
        let mut state = lock(&self.state);
        state.idle.clear();
        let (dialer, shared) = (self.background.clone(), self.state.clone());
        let redial = move |running| {
            let is_down = || dialer.reach().is_err_and(|error| error.is_outage());
            while is_down() && dialer.host.sleep(RETRY_PAUSE).is_ok() {}
            let mut state = lock(&shared);
            state.outage = None;
            drop(running);
        };
        if state.redial_thread.start(&*self.background.host, "kvferry-redial", redial) {
            state.outage = Some(error.clone());
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unpoisoned()
}
