//! Finding the master, and one exchange with it.

use crate::{
    Error, ErrorKind, Result,
    host::{Host, NoLine, Wire},
    protocol::{Refusal, Reply, Request, encoder},
};
use kvferry::ErrorKind::{Protocol, TimedOut, Unreachable};
use std::{sync::Arc, time::Duration};

/// Lookups are on the path of a scheduler, so a silent master is not waited for long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Another may have been elected meanwhile.
const LEADER_DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
/// It may be we who were frozen, with the reply here long since.
const LAST_LOOK: Duration = Duration::from_millis(10);
/// How often etcd is asked while the leader is silent.
pub(super) const DOUBT_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) host: Arc<dyn Host>,
    /// For errors.
    pub(super) master: Arc<str>,
    /// How long a call may take.
    pub(super) timeout: Duration,
}

pub(super) struct Line {
    pub(super) wire: Box<dyn Wire>,
    address: String,
}

impl Dialer {
    pub(super) fn reply_timeout(&self) -> Duration {
        self.timeout.min(REPLY_TIMEOUT)
    }

    pub(super) fn dial(&self) -> std::result::Result<Line, NoLine> {
        let (is_elected, timeout) = (self.host.has_elections(), self.reply_timeout());
        let no_line = |error, is_vacant| NoLine { error: self.blame(error), is_vacant };
        let address = self.host.leader(timeout).map_err(|error| no_line(error, false))?;
        let cause = "none leads; masters need --enable_ha, and this etcd and --cluster_id";
        let address = address.ok_or_else(|| no_line(unreachable(cause), true))?;
        let timeout = if is_elected { timeout.min(LEADER_DIAL_TIMEOUT) } else { timeout };
        match self.host.dial(&address, timeout) {
            Ok(wire) => Ok(Line { wire, address }),
            Err(NoLine { error, is_vacant }) => Err(no_line(error, is_vacant && !is_elected)),
        }
    }

    /// A line on which a leader has answered.
    pub(super) fn reach(&self) -> Result<Line> {
        let mut line = self.dial().map_err(|it| it.error)?;
        let reply = self.exchange(&mut line, &Request::Ping, self.reply_timeout())?;
        self.interpret(reply, |reply| (reply == Reply::Done).then_some(line))
    }

    /// The master may be silent for `patience`. Gives [`Reply::Waiting`] if it has said nothing else
    /// for the whole timeout, after which the line must be dropped.
    pub(super) fn exchange(
        &self,
        line: &mut Line,
        request: &Request<'_>,
        patience: Duration,
    ) -> Result<Reply> {
        let start = self.host.now();
        self.send(line, request, patience)?;
        let (mut heard_at, mut is_late) = (start, false);
        loop {
            let wait = if is_late { LAST_LOOK } else { patience.min(DOUBT_PERIOD) };
            let (reply, now) = (self.receive(line, wait)?, self.host.now());
            match reply {
                Some(Reply::Waiting) if now - start < self.timeout => {
                    (heard_at, is_late) = (now, false);
                }
                Some(reply) => return Ok(reply),
                None if now - heard_at < patience => self.check_leader(line)?,
                None if !is_late => is_late = true,
                None => {
                    let cause = format!("no reply in {patience:?}");
                    return Err(self.blame(Error::new(ErrorKind::Master(TimedOut), cause)));
                }
            }
        }
    }

    pub(super) fn send(
        &self,
        line: &mut Line,
        request: &Request<'_>,
        timeout: Duration,
    ) -> Result<()> {
        line.wire.send(&encoder(request), timeout).map_err(|error| self.blame(error))
    }

    pub(super) fn receive(&self, line: &mut Line, timeout: Duration) -> Result<Option<Reply>> {
        let message = line.wire.receive(timeout).map_err(|error| self.blame(error))?;
        match message.map(minicbor::decode).transpose().map_err(|_| self.garbled())? {
            Some(Reply::Refused(Refusal::Standby)) => Err(self.blame(Refusal::Standby.into())),
            reply => Ok(reply),
        }
    }

    /// Fails if etcd says that the line's master no longer leads.
    pub(super) fn check_leader(&self, line: &Line) -> Result<()> {
        match self.host.leader(DOUBT_PERIOD) {
            Ok(leader) if leader.as_ref() != Some(&line.address) => {
                Err(self.blame(unreachable(format!("{} no longer leads", line.address))))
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
            reply => read(reply).ok_or_else(|| self.garbled()),
        }
    }

    pub(super) fn garbled(&self) -> Error {
        self.blame(Error::new(ErrorKind::Master(Protocol), "its reply makes no sense"))
    }

    fn blame(&self, error: Error) -> Error {
        error.at_master(&self.master)
    }
}

fn unreachable(cause: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::Master(Unreachable), cause)
}
