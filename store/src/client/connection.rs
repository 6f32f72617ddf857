//! Finding the master, and one exchange with it.

use crate::{
    Error, ErrorKind, Result,
    host::{Connection, DialError, Host},
    protocol::{Refusal, Reply, Request, encoder},
};
use kvferry::ErrorKind::{Protocol, TimedOut, Unreachable};
use std::{sync::Arc, time::Duration};

/// Lookups are on the path of a scheduler, so a silent master is not waited for long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Another may have been elected meanwhile.
const LEADER_DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
/// It may be we who were frozen, with the reply here long since.
const FINAL_POLL_TIMEOUT: Duration = Duration::from_millis(10);
/// How often etcd is asked while the leader is silent.
pub(super) const LEADER_CHECK_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) host: Arc<dyn Host>,
    /// For errors.
    pub(super) master: Arc<str>,
    /// How long a call may take.
    pub(super) timeout: Duration,
}

pub(super) struct MasterConnection {
    pub(super) socket: Box<dyn Connection>,
    address: String,
}

impl Dialer {
    pub(super) fn reply_timeout(&self) -> Duration {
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
            Ok(socket) => Ok(MasterConnection { socket, address }),
            Err(DialError { error, has_no_master }) => {
                Err(dial_error(error, has_no_master && !is_elected))
            }
        }
    }

    /// A connection on which a leader has answered.
    pub(super) fn reach(&self) -> Result<MasterConnection> {
        let mut connection = self.dial().map_err(|it| it.error)?;
        let reply = self.exchange(&mut connection, &Request::Ping, self.reply_timeout())?;
        self.interpret(reply, |reply| (reply == Reply::Done).then_some(connection))
    }

    /// The master may be silent for `silence_max`. Gives [`Reply::Waiting`] if it has said nothing else
    /// for the whole timeout, after which the connection must be dropped.
    pub(super) fn exchange(
        &self,
        connection: &mut MasterConnection,
        request: &Request<'_>,
        silence_max: Duration,
    ) -> Result<Reply> {
        let start = self.host.now();
        self.send(connection, request, silence_max)?;
        let (mut heard_at, mut is_late) = (start, false);
        loop {
            let wait =
                if is_late { FINAL_POLL_TIMEOUT } else { silence_max.min(LEADER_CHECK_PERIOD) };
            let (reply, now) = (self.receive(connection, wait)?, self.host.now());
            match reply {
                Some(Reply::Waiting) if now - start < self.timeout => {
                    (heard_at, is_late) = (now, false);
                }
                Some(reply) => return Ok(reply),
                None if now - heard_at < silence_max => self.check_leader(connection)?,
                None if !is_late => is_late = true,
                None => {
                    let cause = format!("no reply in {silence_max:?}");
                    return Err(self.name_master(Error::new(ErrorKind::Master(TimedOut), cause)));
                }
            }
        }
    }

    pub(super) fn send(
        &self,
        connection: &mut MasterConnection,
        request: &Request<'_>,
        timeout: Duration,
    ) -> Result<()> {
        connection.socket.send(&encoder(request), timeout).map_err(|error| self.name_master(error))
    }

    pub(super) fn receive(
        &self,
        connection: &mut MasterConnection,
        timeout: Duration,
    ) -> Result<Option<Reply>> {
        let message =
            connection.socket.receive(timeout).map_err(|error| self.name_master(error))?;
        match message.map(minicbor::decode).transpose().map_err(|_| self.protocol_error())? {
            Some(Reply::Refused(Refusal::Standby)) => {
                Err(self.name_master(Refusal::Standby.into()))
            }
            reply => Ok(reply),
        }
    }

    /// Fails if etcd says that the connection's master no longer leads.
    pub(super) fn check_leader(&self, connection: &MasterConnection) -> Result<()> {
        match self.host.leader(LEADER_CHECK_PERIOD) {
            Ok(leader) if leader.as_ref() != Some(&connection.address) => {
                Err(self
                    .name_master(unreachable(format!("{} no longer leads", connection.address))))
            }
            Err(error) if !matches!(error.kind(), ErrorKind::Master(_)) => Err(error),
            _ => Ok(()),
        }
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

fn unreachable(cause: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::Master(Unreachable), cause)
}
