//! The real machine behind the traits of [`host`](crate::host): the engine, TCP, etcd and the
//! clock.

mod disk_files;
mod disk_folder;
mod folder;

use crate::{
    Error, ErrorKind, Result,
    address::{self, MASTER_PORT_DEFAULT, MasterAddress},
    host::{Clock, Connection, DialError, ElectionService, HolderTransfer, Host, Memory, Task},
    protocol::{FENCING_TOKEN_COUNT, MASTER},
};
pub(crate) use disk_folder::open_disk;
pub use disk_folder::{FolderReport, inspect_folder};
pub(crate) use folder::Folder;
use kvferry::{
    Direction, Engine,
    ErrorKind::{Cancelled, Closed, Exhausted, TimedOut},
    RemoteAddr, Span,
    internal::{Segment, TransferOptions},
};
use kvferry_core::address::FencingToken;
use kvferry_metadata::Election;
use kvferry_os::{
    channel::Channel,
    executor::{Callers, sleep, within},
    process::Owner,
    sync::Unpoisoned,
};
use std::{
    ops::Range,
    sync::{Arc, Condvar, LazyLock, Mutex, OnceLock},
    time::{Duration, Instant},
};

/// The shortest segment. Anything less is a size whose unit was forgotten.
pub const SEGMENT_LEN_MIN: u64 = 1 << 20;
const FINISH_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than the engine's own timeout for etcd, whose error says more.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a closed host waits for its threads. One that hangs on a disk is then left to end
/// alone.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);
const RESIGN_TIMEOUT: Duration = Duration::from_secs(1);

/// The real [`Host`] of a client.
pub struct Machine {
    engine: Arc<Engine>,
    master: MasterAddress,
    blocker: Blocker,
    /// False if another `Machine` shares the election, and is closed later.
    closes_election: bool,
    closed_at: Arc<OnceLock<Instant>>,
}

/// Runs futures to their end on the calling thread, until it is closed.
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
        let master = MasterAddress::parse(master, engine.config())?;
        Ok(Self {
            blocker: Blocker::new(engine.config().interrupt)?,
            engine,
            master,
            closes_election: true,
            closed_at: Arc::default(),
        })
    }

    /// A second host for the store's own threads, which Ctrl-C does not concern. Close it last.
    pub(crate) fn for_background(&mut self) -> Result<Self> {
        Ok(Self {
            engine: self.engine.clone(),
            master: self.master.clone(),
            blocker: Blocker::new(None)?,
            closes_election: std::mem::take(&mut self.closes_election),
            closed_at: Arc::default(),
        })
    }

    pub(crate) fn master(&self) -> &MasterAddress {
        &self.master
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
        self.closed_at.get_or_init(Instant::now);
        self.blocker.callers.close();
        if self.closes_election {
            self.master.close();
        }
    }

    fn check_open(&self) -> Result<()> {
        self.blocker.check_open()
    }
}

impl Host for Machine {
    fn spawn(&self, name: &str, task: Task) -> Result<Task> {
        // A channel would make std allocate a handle for the caller's thread, which C never frees.
        let has_ended = Arc::new((Mutex::new(false), Condvar::new()));
        let theirs = has_ended.clone();
        let join = spawn(
            name,
            Box::new(move || {
                task();
                *theirs.0.lock().unpoisoned() = true;
                theirs.1.notify_one();
            }),
        )?;
        let closed_at = self.closed_at.clone();
        Ok(Box::new(move || {
            let (flag, changed) = &*has_ended;
            let ends_within = |time| {
                *changed
                    .wait_timeout_while(flag.lock().unpoisoned(), time, |it| !*it)
                    .unpoisoned()
                    .0
            };
            let patience = closed_at.get().map(|it| JOIN_TIMEOUT.saturating_sub(it.elapsed()));
            if patience.is_none_or(ends_within) {
                join();
            }
        }))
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
        let options = |(word, value)| {
            let fencing_token = Some(FencingToken { word: RemoteAddr(word), value });
            TransferOptions { fencing_token, timeout: None, stall_timeout, may_stage: true }
        };
        let last = transfers.pop();
        let submit = |HolderTransfer { engine, fencing_token, blocks }| {
            // SAFETY: our caller keeps the local ranges valid, and the transfer is dropped before
            // we return.
            unsafe { self.engine.submit_with(options(fencing_token), engine, direction, blocks) }
        };
        let others: Vec<_> = transfers.into_iter().map(submit).collect();
        // The last transfer runs on this thread, which for most calls saves every thread switch.
        let ours = last.map(|HolderTransfer { engine, fencing_token, blocks }| {
            // SAFETY: our caller keeps the local ranges valid, and this call blocks until the end.
            unsafe {
                self.engine.transfer_with(
                    options(fencing_token),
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

    /// Runs `task`. Fails if the thread is interrupted, or the blocker is closed.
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

/// Reports `error` as a failure of the master, or of the way to it.
fn remote(error: &kvferry::Error) -> Error {
    let kind = match error.kind() {
        kvferry::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
        kvferry::ErrorKind::Service => ErrorKind::Master(kvferry::ErrorKind::Unreachable),
        kind => ErrorKind::Master(kind),
    };
    Error::new(kind, error.to_string())
}

/// A connection to the master over TCP.
struct Socket {
    channel: Channel,
    blocker: Blocker,
}

impl Connection for Socket {
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, timeout: Duration) -> Result<()> {
        self.blocker.in_time(timeout, "it", self.channel.send(encode))
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>> {
        let message = self.blocker.run(within(timeout, self.channel.receive()))?;
        message.transpose().map_err(|error| remote(&error))
    }

    fn expect_delivery_within(&self, timeout: Duration) -> Result<()> {
        Ok(self.channel.expect_delivery_within(timeout)?)
    }

    fn reset(&self) {
        kvferry_os::socket::reset(self.channel.stream());
    }

    fn finish(mut self: Box<Self>, encode: &dyn Fn(Vec<u8>) -> Vec<u8>) {
        let finish = async {
            if self.channel.send(encode).await.is_ok() {
                self.channel.finish().await;
            }
        };
        // Our own blocker is closed by now.
        let _ = Blocker::new(None).map(|it| it.run(within(FINISH_TIMEOUT, finish)));
    }
}

/// A segment of new memory.
pub fn lend(engine: &Engine, len: u64) -> Result<Arc<dyn Memory>> {
    check_segment_len(len)?;
    Ok(Arc::new(Segment::allocate(engine, len, FENCING_TOKEN_COUNT)?))
}

/// A segment of memory that the caller has registered with `engine`.
///
/// # Safety
/// The memory must stay valid until the segment is unmounted, or its store closed.
pub unsafe fn lend_region(engine: &Engine, region: Span) -> Result<Arc<dyn Memory>> {
    check_segment_len(region.len)?;
    Ok(Arc::new(Segment::over(engine, region, FENCING_TOKEN_COUNT)?))
}

fn check_segment_len(len: u64) -> Result<()> {
    if len < SEGMENT_LEN_MIN {
        return Err(Error::invalid(format!("a segment of {len} bytes is below 1 MiB")));
    }
    Ok(())
}

impl Memory for Segment {
    fn payload(&self) -> Span {
        Self::payload(self)
    }

    fn fencing_table_start(&self) -> u64 {
        Self::table_start(self)
    }

    fn reset(&self) -> Result<u64> {
        Ok(Self::reset(self)?)
    }

    fn revoke(&self, token_index: u32) {
        Self::revoke(self, token_index);
    }

    fn is_fenced(&self, token_indices: Range<u32>) -> bool {
        Self::is_fenced(self, token_indices)
    }

    fn is_served(&self) -> bool {
        Self::is_served(self)
    }

    fn is_displaced(&self) -> bool {
        Self::is_displaced(self)
    }
}

/// The real etcd of a master.
pub(crate) struct Etcd {
    pub(crate) election: Election,
    blocker: Blocker,
}

impl Etcd {
    pub(crate) fn new(election: Election) -> Result<Self> {
        Ok(Self { election, blocker: Blocker::new(None)? })
    }
}

impl Clock for Etcd {
    fn now(&self) -> Duration {
        now()
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.blocker.run(sleep(time))
    }

    fn close(&self) {
        self.blocker.callers.close();
    }

    fn check_open(&self) -> Result<()> {
        self.blocker.check_open()
    }
}

impl ElectionService for Etcd {
    fn leader(&self) -> Result<Option<String>> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.leader())
    }

    fn epoch(&self) -> Result<Option<u64>> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.epoch())
    }

    fn claim(&self, address: &str, epochs: (Option<u64>, u64), lifetime: Duration) -> Result<bool> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.claim(address, epochs, lifetime))
    }

    fn renew(&self, epoch: u64) -> Result<bool> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.renew(epoch))
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.read(name))
    }

    fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()> {
        self.blocker.in_time(TIMEOUT, "etcd", self.election.write(epoch, name, blob))
    }

    /// The server unparks the thread that saves.
    fn pause(&self, time: Duration) -> Result<()> {
        std::thread::park_timeout(time);
        self.check_open()
    }

    fn resign(&self, epoch: u64) {
        let resign =
            |blocker: Blocker| blocker.in_time(RESIGN_TIMEOUT, "etcd", self.election.resign(epoch));
        if let Err(error) = Blocker::new(None).and_then(resign) {
            log::debug!("{error}");
        }
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.election.close();
    }
}
