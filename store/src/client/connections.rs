//! The connections of a client's calls. Each call has one to itself, and runs on its caller's thread.
//!
//! Once it has cost a call something to find the master down, the others fail at once, until a
//! thread of ours has reached it again.

use super::connection::{Dialer, MasterConnection};
use crate::{
    Error, ErrorKind, Result,
    host::Task,
    protocol::{Refusal, Reply, Request},
};
use kvferry::ErrorKind::{UnknownHost, Unreachable};
use kvferry_os::panic::Unpoisoned;
use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

/// Servers that start together need not start in order.
const START_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A call that fails faster may as well be tried again by the next.
const FAILURE_TIME_MAX: Duration = Duration::from_millis(50);
const IDLE_CONNECTION_COUNT_MAX: usize = 64;

pub(super) struct Connections {
    pub(super) dialer: Dialer,
    /// For threads of our own.
    pub(super) background: Dialer,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    idle: Vec<MasterConnection>,
    outage: Option<Error>,
    /// Waits for the thread of the latest outage.
    redial_thread: Option<Task>,
}

impl Connections {
    /// Waits for the master to start.
    pub(super) fn open(dialer: Dialer, background: Dialer) -> Result<Self> {
        let connections = Self { dialer, background, state: Arc::default() };
        let host = connections.dialer.host.clone();
        let deadline = host.now() + connections.dialer.timeout.min(START_TIMEOUT);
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

    /// The connection and what `read` makes of the reply. To drop the connection abandons its operation.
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
                state.outage.clone().map_or(Ok(()), Err)?;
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
        let exchange = |mut connection| {
            let reply =
                self.dialer.exchange(&mut connection, request, self.dialer.reply_timeout())?;
            Ok((connection, reply))
        };
        match idle.map(exchange) {
            // The master may have changed since, and then the other connections are dead too.
            Some(Err::<_, Error>(error)) if error.kind() == ErrorKind::Master(Unreachable) => {
                lock(&self.state).idle.clear();
            }
            Some(result) => return result,
            None => {}
        }
        exchange(self.dialer.dial().map_err(|it| it.error)?)
    }

    /// Goes on with the operation of `connection`.
    pub(super) fn follow_up(
        &self,
        connection: &mut MasterConnection,
        request: &Request<'_>,
    ) -> Result<Reply> {
        self.watch(|| self.dialer.exchange(connection, request, self.dialer.reply_timeout()))
    }

    /// For a connection that has no operation.
    pub(super) fn put_back(&self, connection: MasterConnection) {
        // First, since a forked child may have inherited a lock that is held.
        if self.dialer.host.check_open().is_ok() {
            let idle = &mut lock(&self.state).idle;
            idle.extend(Some(connection).filter(|_| idle.len() < IDLE_CONNECTION_COUNT_MAX));
        }
    }

    /// Ends the calls under way and our threads, and waits only for the lookout.
    pub(super) fn close(&self) {
        self.dialer.host.close();
        self.background.host.close();
        let state = mem::take(&mut *lock(&self.state));
        state.redial_thread.into_iter().for_each(|join| join());
    }

    fn watch<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let (host, start) = (&self.dialer.host, self.dialer.host.now());
        call().inspect_err(|error| {
            // Otherwise every call of every client would go to etcd.
            let is_costly = host.has_elections() || host.now() - start > FAILURE_TIME_MAX;
            if error.is_outage() && is_costly {
                self.begin_outage(error);
            }
        })
    }

    fn begin_outage(&self, error: &Error) {
        let mut state = lock(&self.state);
        state.idle.clear();
        if state.outage.is_some() || self.background.host.check_open().is_err() {
            return;
        }
        state.redial_thread.take().into_iter().for_each(|join| join());
        let (dialer, shared) = (self.background.clone(), self.state.clone());
        let redial = move || {
            let is_down = || dialer.reach().is_err_and(|error| error.is_outage());
            while is_down() && dialer.host.sleep(RETRY_PAUSE).is_ok() {}
            lock(&shared).outage = None;
        };
        state.redial_thread = self.background.host.spawn("kvferry-redial", Box::new(redial)).ok();
        state.outage = state.redial_thread.as_ref().map(|_| error.clone());
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unpoisoned()
}
