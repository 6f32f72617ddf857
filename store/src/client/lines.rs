//! Talking to the master. Each call has a line to itself, and runs on its caller's thread.

use super::address::{self, MASTER_PORT_DEFAULT};
use crate::{
    Error, ErrorKind, Result,
    protocol::{KEY_COUNT_MAX, MASTER, Reply, Request, encoder},
};
use kvferry::{
    Config,
    ErrorKind::{Protocol, TimedOut, UnknownHost, Unreachable},
    Token,
    internal::{Callers, Channel, Owner, sleep, within},
};
use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// Lookups are on the path of a scheduler, so a silent master is not waited for long.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Servers that start together need not start in order.
const START_PATIENCE: Duration = Duration::from_secs(10);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
const IDLE_LINE_COUNT_MAX: usize = 64;

pub(super) struct Lines {
    master: String,
    place: (String, u16),
    token: Option<Token>,
    /// The engine's.
    timeout: Duration,
    owner: Owner,
    callers: Callers,
    idle: Mutex<Vec<Channel>>,
}

impl Lines {
    pub(super) fn new(master: &str, config: &Config) -> Result<Self> {
        Ok(Self {
            place: address::split(master, MASTER_PORT_DEFAULT)?,
            master: master.into(),
            token: config.token.clone(),
            timeout: config.timeout,
            owner: Owner::this_process(),
            callers: Callers::new(config.interrupt)?,
            idle: Mutex::default(),
        })
    }

    pub(super) fn await_master(&self) -> Result<()> {
        let deadline = Instant::now() + self.timeout.min(START_PATIENCE);
        self.run(async {
            loop {
                match self.dial().await {
                    Err(error)
                        if matches!(error.kind(), ErrorKind::Master(Unreachable | UnknownHost))
                            && Instant::now() < deadline => {}
                    line => return line.map(|line| self.put_back(line)),
                }
                sleep(RETRY_PAUSE).await;
            }
        })
    }

    /// The line and what `read` makes of the reply. To drop the line abandons its operation.
    pub(super) fn ask<T>(
        &self,
        request: &Request<'_>,
        read: impl FnOnce(Reply) -> Option<T>,
    ) -> Result<(Channel, T)> {
        if request.key_count() > KEY_COUNT_MAX {
            return Err(Error::invalid(format!("a batch may have {KEY_COUNT_MAX} keys at most")));
        }
        let (line, reply) = self.run(async {
            let idle = self.idle().pop();
            if let Some(mut line) = idle {
                match self.exchange(&mut line, request).await {
                    // The master may have restarted since, and then the other lines are dead too.
                    Err(error) if error.kind() == ErrorKind::Master(Unreachable) => {
                        self.idle().clear()
                    }
                    reply => return Ok((line, reply?)),
                }
            }
            let mut line = Box::pin(self.dial()).await?;
            let reply = self.exchange(&mut line, request).await?;
            Ok((line, reply))
        })?;
        Ok((line, self.interpret(reply, read)?))
    }

    /// Runs `task` on this thread, unless that is interrupted or we close.
    pub(super) fn run<T>(&self, task: impl Future<Output = Result<T>>) -> Result<T> {
        self.check_open()?;
        let result = self.callers.block_on(async { Ok(task.await) });
        result.unwrap_or_else(|error| self.check_open().and(Err(error.into())))
    }

    pub(super) async fn dial(&self) -> Result<Channel> {
        let (place, timeout) = ((&*self.place.0, self.place.1), self.timeout.min(REPLY_TIMEOUT));
        self.in_time(2 * timeout, Channel::connect(MASTER, place, self.token.as_ref(), timeout))
            .await
    }

    pub(super) async fn exchange(
        &self,
        line: &mut Channel,
        request: &Request<'_>,
    ) -> Result<Reply> {
        let timeout = self.timeout.min(REPLY_TIMEOUT);
        let exchange = async {
            line.send(encoder(request)).await?;
            Ok(postcard::from_bytes(line.receive().await?))
        };
        self.in_time(timeout, exchange).await?.map_err(|_| self.garbled())
    }

    /// For a request that has no reply.
    pub(super) async fn tell(&self, line: &mut Channel, request: &Request<'_>) -> Result<()> {
        self.in_time(self.timeout, line.send(encoder(request))).await
    }

    pub(super) fn interpret<T>(
        &self,
        reply: Reply,
        read: impl FnOnce(Reply) -> Option<T>,
    ) -> Result<T> {
        match reply {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply => read(reply).ok_or_else(|| self.garbled()),
        }
    }

    /// For a line that has no operation.
    pub(super) fn put_back(&self, line: Channel) {
        let mut idle = self.idle();
        if idle.len() < IDLE_LINE_COUNT_MAX && !self.callers.is_closed() {
            idle.push(line);
        }
    }

    /// Ends the calls under way, without waiting for them.
    pub(super) fn close(&self) {
        self.callers.close();
        self.idle().clear();
    }

    /// False in a forked child.
    pub(super) fn is_ours(&self) -> bool {
        self.owner.check().is_ok()
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.owner.check()?;
        if self.callers.is_closed() { Err(Error::closed()) } else { Ok(()) }
    }

    pub(super) fn failure(&self, error: &kvferry::Error) -> Error {
        Error::of_master(&self.master, error.kind(), error)
    }

    pub(super) fn garbled(&self) -> Error {
        Error::of_master(&self.master, Protocol, "its reply makes no sense")
    }

    async fn in_time<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = kvferry::Result<T>>,
    ) -> Result<T> {
        let silent =
            || Error::of_master(&self.master, TimedOut, format!("no reply in {timeout:?}"));
        within(timeout, work).await.ok_or_else(silent)?.map_err(|error| self.failure(&error))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Channel>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
