//! The real machine, behind the traits of [`host`](crate::host).

mod etcd;
mod folder;
mod memory;
mod socket;

use crate::{
    Error, ErrorKind, Result,
    address::{self, MASTER_PORT_DEFAULT},
    host::{Clock, Connection, DialError, HolderTransfer, Host, Task},
    protocol::MASTER,
};
pub(crate) use etcd::Etcd;
pub(crate) use folder::Folder;
use kvferry::{
    Direction, Engine,
    ErrorKind::{Cancelled, Closed, Exhausted, TimedOut},
    RemoteAddr,
    internal::{Callers, Channel, Election, Owner, Terms, sleep, within},
};
use kvferry_core::address::Permit;
pub(crate) use memory::lend;
use socket::Socket;
use std::{
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

/// A client's.
pub struct Machine {
    engine: Arc<Engine>,
    master: MasterAddress,
    blocker: Blocker,
    /// False if another shares the election, and is closed later.
    closes_election: bool,
}

#[derive(Clone)]
enum MasterAddress {
    Fixed(String),
    Elected(Arc<Election>),
}

/// Runs the executor's tasks on the calling thread.
#[derive(Clone)]
struct Blocker {
    callers: Arc<Callers>,
    owner: Owner,
}

pub(crate) fn now() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

pub(crate) fn spawn(name: &str, task: Task) -> Result<Task> {
    let failed = |error| Error::new(ErrorKind::Engine(Exhausted), format!("no thread: {error}"));
    let thread = kvferry_os::panic::spawn(name, task).map_err(failed)?;
    Ok(Box::new(|| drop(thread.join())))
}

impl Machine {
    /// `master` is as in [`StoreConfig`](crate::StoreConfig).
    pub fn new(engine: Arc<Engine>, master: &str) -> Result<Self> {
        let master = match address::election(master, engine.config())? {
            Some(election) => MasterAddress::Elected(election.into()),
            None => address::split(master, MASTER_PORT_DEFAULT)
                .map(|_| MasterAddress::Fixed(master.into()))?,
        };
        Ok(Self {
            blocker: Blocker::new(engine.config().interrupt)?,
            engine,
            master,
            closes_election: true,
        })
    }

    /// The same for threads of our own, which Ctrl-C does not concern. It is to be closed last.
    pub(crate) fn for_background(&mut self) -> Result<Self> {
        Ok(Self {
            engine: self.engine.clone(),
            master: self.master.clone(),
            blocker: Blocker::new(None)?,
            closes_election: std::mem::take(&mut self.closes_election),
        })
    }

    /// Without a login.
    pub(crate) fn master_name(&self) -> String {
        match &self.master {
            MasterAddress::Fixed(address) => address.clone(),
            MasterAddress::Elected(election) => election.to_string(),
        }
    }
}

impl Clock for Machine {
    fn now(&self) -> Duration {
        now()
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.blocker.run(sleep(time))
    }

    fn close(&self) {
        self.blocker.callers.close();
        if let (MasterAddress::Elected(election), true) = (&self.master, self.closes_election) {
            election.close();
        }
    }

    fn check_open(&self) -> Result<()> {
        self.blocker.check_open()
    }
}

impl Host for Machine {
    fn spawn(&self, name: &str, task: Task) -> Result<Task> {
        spawn(name, task)
    }

    fn has_elections(&self) -> bool {
        matches!(self.master, MasterAddress::Elected(_))
    }

    fn leader(&self, timeout: Duration) -> Result<Option<String>> {
        match &self.master {
            MasterAddress::Fixed(address) => Ok(Some(address.clone())),
            MasterAddress::Elected(election) => {
                self.blocker.in_time(timeout, "etcd", election.leader())
            }
        }
    }

    fn dial(
        &self,
        address: &str,
        timeout: Duration,
    ) -> std::result::Result<Box<dyn Connection>, DialError> {
        let unsure = |error| DialError { error, has_no_master: false };
        let (host, port) = address::split(address, MASTER_PORT_DEFAULT).map_err(unsure)?;
        let access = self.engine.config().access();
        let connect = async { Ok(Channel::connect(MASTER, (&host, port), &access, timeout).await) };
        match self.blocker.in_time(2 * timeout, "it", connect).map_err(unsure)? {
            Ok(channel) => Ok(Box::new(Socket { channel, blocker: self.blocker.clone() })),
            Err(error) => {
                Err(DialError { has_no_master: error.is_port_closed(), error: remote(&error) })
            }
        }
    }

    fn reaches(&self, engine: &str, timeout: Duration) -> bool {
        self.blocker.in_time(timeout, "it", self.engine.connecting(engine)).is_ok()
    }

    unsafe fn transfer(
        &self,
        direction: Direction,
        mut transfers: Vec<HolderTransfer<'_>>,
        stall_timeout: Duration,
        tick: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Option<Error>>> {
        let terms = |(word, value)| {
            let permit = Some(Permit { word: RemoteAddr(word), value });
            Terms { permit, patience: stall_timeout, may_stage: true }
        };
        let last = transfers.pop();
        let submit = |HolderTransfer { engine, fencing_token, blocks }| {
            // SAFETY: the caller's duty is the same, and the transfer is dropped before we return.
            unsafe { self.engine.submit_under(terms(fencing_token), engine, direction, blocks) }
        };
        let others: Vec<_> = transfers.into_iter().map(submit).collect();
        // The last runs on this thread, which for most calls saves every thread switch.
        let ours = last.map(|HolderTransfer { engine, fencing_token, blocks }| {
            // SAFETY: the caller's duty is the same.
            unsafe {
                self.engine.transfer_under(
                    terms(fencing_token),
                    engine,
                    direction,
                    blocks,
                    Some(tick),
                )
            }
            .map(drop)
        });
        let ours = ours.map(failure_of).transpose()?;
        let others = others.into_iter().map(|it| failure_of(it.and_then(|it| it.wait_with(tick))));
        others.chain(ours.map(Ok)).collect()
    }
}

fn failure_of(result: kvferry::Result<()>) -> Result<Option<Error>> {
    match result {
        Err(error) if matches!(error.kind(), Cancelled | Closed) => Err(error.into()),
        result => Ok(result.err().map(Error::from)),
    }
}

impl Blocker {
    fn new(interrupt: Option<fn() -> bool>) -> Result<Self> {
        Ok(Self { callers: Callers::new(interrupt)?.into(), owner: Owner::this_process() })
    }

    /// Fails if the thread is interrupted, or we close.
    fn run<T>(&self, task: impl Future<Output = T>) -> Result<T> {
        self.check_open()?;
        let result = self.callers.block_on(async { Ok(task.await) });
        result.or_else(|error| self.check_open().and(Err(error.into())))
    }

    fn in_time<T>(
        &self,
        timeout: Duration,
        who: &str,
        work: impl Future<Output = kvferry::Result<T>>,
    ) -> Result<T> {
        let silent =
            || Error::new(ErrorKind::Master(TimedOut), format!("{who} is silent for {timeout:?}"));
        self.run(within(timeout, work))?.ok_or_else(silent)?.map_err(|error| remote(&error))
    }

    fn check_open(&self) -> Result<()> {
        self.owner.check()?;
        if self.callers.is_closed() { Err(Error::closed()) } else { Ok(()) }
    }
}

/// A failure of the master, or of the way to it.
fn remote(error: &kvferry::Error) -> Error {
    let kind = match error.kind() {
        kvferry::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
        kvferry::ErrorKind::Service => ErrorKind::Master(kvferry::ErrorKind::Unreachable),
        kind => ErrorKind::Master(kind),
    };
    Error::new(kind, error.to_string())
}
