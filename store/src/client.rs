//! The store's client.

mod background;
mod backoff;
mod connection;
mod copier;
mod disk_worker;
mod holder;
mod lending;
mod put;
mod reading;
mod replica_index;
mod transfer;
mod writing;

pub use lending::Lending;
pub use put::Entry;
pub use reading::{Fragment, Reading};
pub(crate) use replica_index::{Entries, PART_LEN};
pub(crate) use transfer::TransferPlan;
pub use writing::{Reservation, Writing};

use crate::{
    DiskConfig, Error, ErrorKind, PutOptions, Result, Tenant, address,
    host::{Host, Memory},
    machine::{self, Machine},
    protocol::{
        HolderInfo, Key, Mount, Placed, Placement, Presence, Reply, Request, Scope, Stamp, Summary,
    },
};
use backoff::Backoff;
use connection::{Connections, Dialer};
use kvferry::{Engine, LocalAddr, RemoteAddr, Span};
use kvferry_core::address::word;
use kvferry_os::process::Owner;
use kvferry_os::sync::Unpoisoned;
use lending::Lender;
use std::{
    borrow::Cow,
    fmt, mem,
    sync::{Arc, Mutex},
    time::Duration,
};

/// How to join a pool.
#[derive(Clone)]
#[non_exhaustive]
pub struct StoreConfig {
    /// The master's host, and its port unless that is 50051. Or, for masters that etcd elects,
    /// `etcd://` and its servers, as in [`kvferry::Config::metadata`].
    pub master: String,
    /// The bytes of memory to lend to the pool, which are taken at once. None by default.
    pub segment_len: u64,
    /// What puts call the segment. The name starts with the host's, and by default is the engine's.
    pub segment_name: Option<String>,
    /// A disk on which the objects of the segment are kept too. They outlast the process there, and
    /// may be many more than the segment holds. None by default.
    pub disk: Option<DiskConfig>,
    /// Whose keys the store's calls mean. All tenants share the pool's space.
    pub tenant: Tenant,
    /// How long to wait for the master to start, within the engine's timeout. 10 s by default.
    pub start_timeout: Duration,
}

impl StoreConfig {
    /// The settings of a client that lends no memory.
    pub fn new(master: impl Into<String>) -> Self {
        Self {
            master: master.into(),
            segment_len: 0,
            segment_name: None,
            disk: None,
            tenant: Tenant::default(),
            start_timeout: Duration::from_secs(10),
        }
    }
}

impl fmt::Debug for StoreConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreConfig")
            .field("master", &address::without_login(&self.master))
            .field("segment_len", &self.segment_len)
            .field("segment_name", &self.segment_name)
            .field("disk", &self.disk)
            .field("tenant", &self.tenant)
            .field("start_timeout", &self.start_timeout)
            .finish()
    }
}

/// A client of a pool. Any number of threads can share one. In a forked child every call fails.
///
/// A batch call fails as a whole if the master does, and otherwise has a result for each key. It
/// takes one or two round trips to the master, and one transfer to each holder, all at once.
pub struct Store {
    shared: Arc<Shared>,
    lender: Mutex<Lender>,
    owner: Owner,
}

struct Shared {
    connections: Connections,
    backoff: Backoff,
    name: String,
    tenant: Tenant,
}

/// Keys with their tenant's name, as the master has them.
struct ScopedKeys<'a>(Vec<Cow<'a, [u8]>>);

impl Shared {
    fn scope<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a (impl AsRef<[u8]> + ?Sized + 'a)>,
    ) -> ScopedKeys<'a> {
        ScopedKeys(keys.into_iter().map(|key| self.tenant.scope(key.as_ref())).collect())
    }
}

impl ScopedKeys<'_> {
    fn list(&self) -> Vec<Key<'_>> {
        self.0.iter().map(|key| key.as_ref().into()).collect()
    }
}

/// An object's length and places.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Object {
    /// The object's length in bytes.
    pub len: u64,
    /// The object's copies, those in memory first. A holder may have one in memory and one on disk.
    pub replicas: Vec<Location>,
}

/// Where one copy of an object is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The name of the segment.
    pub segment: String,
    /// The name of the holder's engine.
    pub engine: String,
    /// Where the copy starts, or zero for one on disk. In a full pool it may go on elsewhere.
    pub address: RemoteAddr,
    /// Whether the copy is on the holder's disk.
    pub is_on_disk: bool,
}

impl Object {
    pub(crate) fn all_of(Placement { holders, objects, .. }: Placement) -> Vec<Result<Self>> {
        let locate = |holder: usize, address, is_on_disk| {
            let HolderInfo { segment, engine, .. } = &holders[holder];
            let (segment, engine, address) = (segment.clone(), engine.clone(), RemoteAddr(address));
            Location { segment, engine, address, is_on_disk }
        };
        let describe = |it: Placed| {
            let in_memory = it.places().map(|(holder, place)| locate(holder, place.start(), false));
            let on_disks = it.indirect().map(|(holder, _)| locate(holder, 0, true));
            Self { len: it.len, replicas: in_memory.chain(on_disks).collect() }
        };
        objects.into_iter().map(|object| Ok(describe(object?))).collect()
    }
}

/// What a [`Store`] is made of.
pub struct StoreParts {
    /// The host that the store's calls run on.
    pub host: Arc<dyn Host>,
    /// The host that the store's own threads run on.
    pub background: Arc<dyn Host>,
    /// What errors call the master.
    pub master: String,
    /// The name of the store's segment.
    pub name: String,
    /// The name of the store's engine.
    pub engine: String,
    /// The host and control port of the engine, or an empty text.
    pub address: String,
    /// Whether only this host can use `address`, although the master is on another.
    pub is_loopback_only: bool,
    /// How long a call may take.
    pub timeout: Duration,
    /// How long to wait for the master to start.
    pub start_timeout: Duration,
    /// Whose keys the store's calls mean.
    pub tenant: Tenant,
}

impl Store {
    /// Joins the pool, with the engine's token and timeout.
    pub fn connect(engine: impl Into<Arc<Engine>>, config: StoreConfig) -> Result<Self> {
        let engine = engine.into();
        if config.disk.is_some() && config.segment_len == 0 {
            return Err(Error::invalid("a disk needs a segment, through which its objects pass"));
        }
        let mut host = Machine::new(engine.clone(), &config.master)?;
        let address = engine.control_address();
        let parts = StoreParts {
            is_loopback_only: config.segment_len > 0 && host.master().is_cut_off_from(&address),
            address,
            background: Arc::new(host.for_background()?),
            master: host.master().to_string(),
            host: Arc::new(host),
            name: config.segment_name.unwrap_or_else(|| engine.name().into()),
            engine: engine.name().into(),
            timeout: engine.config().timeout,
            start_timeout: config.start_timeout,
            tenant: config.tenant,
        };
        let master = parts.master.clone();
        let lend = |store: &Self| {
            let memory = machine::lend(&engine, config.segment_len)?;
            let open = |disk| machine::open_disk(disk, &master, |ids| store.are_members(ids));
            Ok(Lending { memory, disk: config.disk.as_ref().map(open).transpose()?.flatten() })
        };
        Self::assemble(parts, |store| (config.segment_len > 0).then(|| lend(store)).transpose())
    }

    /// Joins the pool from `parts`, and asks for what to lend once the master has answered.
    #[doc(hidden)]
    pub fn assemble(
        parts: StoreParts,
        lending: impl FnOnce(&Self) -> Result<Option<Lending>>,
    ) -> Result<Self> {
        let StoreParts {
            host,
            background,
            master,
            name,
            engine,
            address,
            is_loopback_only,
            timeout,
            start_timeout,
            tenant,
        } = parts;
        let dialer = Dialer { host, master: master.into(), timeout };
        let background = Dialer { host: background, ..dialer.clone() };
        let connections = Connections::open(dialer, background.clone(), start_timeout)?;
        let backoff = Backoff::new(background.host.clone());
        let shared = Shared { connections, backoff, name: name.clone(), tenant }.into();
        let mut store = Self { shared, lender: Mutex::default(), owner: Owner::this_process() };
        let mount = Mount { name, engine, address, is_loopback_only, ..Mount::default() };
        let mut lender = Lender::new(mount);
        let is_member = |id| Ok(store.are_members(vec![id])? == [true]);
        let started =
            lending(&store)?.map_or(Ok(()), |it| lender.start(&background, it, is_member));
        // After a failure too, the store ends the threads that have started.
        store.lender = lender.into();
        started.map(|()| store)
    }

    /// Lends one more segment, and returns a number for `unmount`.
    #[doc(hidden)]
    pub fn mount(&self, memory: Arc<dyn Memory>) -> Result<u32> {
        self.shared.connections.dialer.host.check_open()?;
        self.lender.lock().unpoisoned().mount(&self.shared.connections.background, memory)
    }

    /// Takes back a segment of `mount`. As in `close`, its objects that may not be evicted move to
    /// other holders first, or with `moves_all` all of them.
    #[doc(hidden)]
    pub fn unmount(&self, number: u32, moves_all: bool) -> Result<()> {
        self.shared.connections.dialer.host.check_open()?;
        self.lender.lock().unpoisoned().unmount(number, moves_all)
    }

    /// The name of the store's segment, even if it lends none.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// Checks that the master answers.
    pub fn ping(&self) -> Result<()> {
        self.ask(&Request::Ping, |reply| (reply == Reply::Done).then_some(()))
    }

    /// False while the segment that the store lends is not mounted. Waits while the store drains.
    #[doc(hidden)]
    pub fn is_in_pool(&self) -> bool {
        self.lender.lock().unpoisoned().is_in_pool()
    }

    /// What the master says of its pool.
    #[doc(hidden)]
    pub fn summary(&self) -> Result<Summary> {
        self.ask(&Request::Summarize, |reply| match reply {
            Reply::Summary(summary) => Some(summary),
            _ => None,
        })
    }

    /// Has the holders of `segments` move their objects away, to `targets` first. With
    /// `is_cancelled` they stop, and take objects again. The summary tells how far they are.
    #[doc(hidden)]
    pub fn request_drain(
        &self,
        segments: &[String],
        targets: &[String],
        is_cancelled: bool,
    ) -> Result<()> {
        let request = Request::drain(segments, targets, is_cancelled);
        self.ask(&request, |reply| (reply == Reply::Done).then_some(()))
    }

    /// Stores `value`, unless `key` has one or is being put. Gives whether it stored it.
    pub fn put(&self, key: impl AsRef<[u8]>, value: &[u8]) -> Result<bool> {
        let parts = [Span::new(LocalAddr::of(value.as_ptr()).0, value.len() as u64)];
        let entries = [Entry::new(key.as_ref(), &parts)];
        // SAFETY: `value` is borrowed for the whole call.
        unsafe { self.put_many(&entries, &PutOptions::default()) }?.remove(0)
    }

    /// The value of `key`, or `None` if it has none yet.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let reading = self.open(&[key])?;
        let len = match reading.len_of(0) {
            Err(error) if matches!(error.kind(), ErrorKind::Missing | ErrorKind::Unfinished) => {
                return Ok(None);
            }
            len => len?,
        };
        let (mut value, capacity) = (Vec::<u8>::new(), word(len));
        value.try_reserve_exact(capacity).map_err(|_| {
            let cause = format!("no memory is left for an object of {len} bytes");
            Error::new(ErrorKind::Engine(kvferry::ErrorKind::Exhausted), cause)
        })?;
        let whole = Fragment::new(0, 0, Span::new(LocalAddr::of(value.as_mut_ptr()).0, len));
        // SAFETY: `value` is ours and has that capacity, all of which a read that succeeds fills.
        unsafe {
            reading.read(&[whole])?.into_iter().collect::<Result<()>>()?;
            value.set_len(capacity);
        }
        Ok(Some(value))
    }

    /// Stores each entry's parts, end to end. Evicts other objects if it must. Each result is as
    /// for [`put`](Self::put).
    ///
    /// # Safety
    /// During the call, the parts must be valid to read.
    pub unsafe fn put_many(
        &self,
        entries: &[Entry<'_>],
        options: &PutOptions,
    ) -> Result<Vec<Result<bool>>> {
        // SAFETY: our caller keeps the parts valid to read.
        unsafe { put::put(&self.shared, entries, options) }
    }

    /// Reserves space for objects that are then written piece by piece.
    #[doc(hidden)]
    pub fn reserve(&self, objects: &[Reservation<'_>], options: &PutOptions) -> Result<Writing> {
        Writing::start(&self.shared, objects, options)
    }

    /// Fills each entry's parts in order with its object, and gives that object's length. They may
    /// have space to spare, which stays as it is.
    ///
    /// # Safety
    /// During the call, the parts must be valid to write, with no reference to them in use.
    pub unsafe fn get_many(&self, entries: &[Entry<'_>]) -> Result<Vec<Result<u64>>> {
        let keys = self.shared.scope(entries.iter().map(|entry| entry.key));
        // SAFETY: our caller keeps the parts valid to write, and leaves them alone.
        unsafe { Reading::open(&self.shared, keys.list())?.read_whole(entries) }
    }

    /// Finds the objects of `keys`, and keeps their bytes in place for the result to read.
    ///
    /// ```
    /// # use kvferry::{Config, Engine, LocalAddr, Span};
    /// # use kvferry_store::{Fragment, Master, MasterConfig, Store, StoreConfig};
    /// # let master = Master::start(MasterConfig::new("127.0.0.1:0".parse()?)?)?;
    /// # let mut config = StoreConfig::new(master.address().to_string());
    /// # config.segment_len = 1 << 20;
    /// # let store = Store::connect(Engine::start(Config::new("127.0.0.1")?)?, config)?;
    /// store.put("block", b"keys and values")?;
    /// let (reading, mut values) = (store.open(&["block"])?, [0u8; 6]);
    /// let last = Fragment::new(0, 9, Span::new(LocalAddr::of(values.as_mut_ptr()).0, 6));
    /// // SAFETY: `values` has that length, and is left alone during the call.
    /// unsafe { reading.read(&[last]) }?.remove(0)?;
    /// assert_eq!(&values, b"values");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open(&self, keys: &[impl AsRef<[u8]>]) -> Result<Reading> {
        Reading::open(&self.shared, self.shared.scope(keys).list())
    }

    /// Which keys have an object. Each that has is leased: it stays until the lease ends, unless it
    /// is removed by force or its holders leave. Fails if a holder that may have one is silent.
    pub fn exists(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<bool>> {
        self.look_up(keys)?.into_iter().collect()
    }

    /// Works as [`exists`](Self::exists), but a silent holder fails only the keys that it may have.
    pub fn look_up(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Result<bool>>> {
        self.presences(&Request::Exists(self.shared.scope(keys).list()), keys.len())
    }

    /// Works as [`look_up`](Self::look_up), but grants no lease.
    pub fn probe(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Result<bool>>> {
        self.presences(&Request::Probe(self.shared.scope(keys).list()), keys.len())
    }

    fn presences(&self, request: &Request<'_>, count: usize) -> Result<Vec<Result<bool>>> {
        self.ask(request, |reply| match reply {
            Reply::Found(all) if all.len() == count => {
                Some(all.into_iter().map(Presence::answer).collect())
            }
            _ => None,
        })
    }

    /// How long the objects are, and where. The objects are leased as by `exists`.
    pub fn describe(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Result<Object>>> {
        self.ask(&Request::Describe(self.shared.scope(keys).list()), |reply| match reply {
            Reply::Placed(placement) if placement.is_valid(keys.len()) => {
                Some(Object::all_of(placement))
            }
            _ => None,
        })
    }

    /// Removes objects; leased ones only by `force`. Reads that have begun still finish. The call
    /// waits until the holders have applied the removal, and for a silent one at most 2 s.
    pub fn remove(&self, keys: &[impl AsRef<[u8]>], force: bool) -> Result<Vec<Result<()>>> {
        self.ask_each(&Request::Remove { keys: self.shared.scope(keys).list(), force }, keys.len())
    }

    /// Works as [`remove`](Self::remove) without force, but removes only the replicas that the
    /// holder of `segment` has.
    #[doc(hidden)]
    pub fn remove_replicas(
        &self,
        keys: &[impl AsRef<[u8]>],
        segment: &str,
    ) -> Result<Vec<Result<()>>> {
        self.ask_each(
            &Request::RemoveReplicas { keys: self.shared.scope(keys).list(), segment },
            keys.len(),
        )
    }

    /// Removes the objects in whose keys a regular expression finds a match, or with none all of
    /// them; leased ones only by `force`. Returns their number.
    pub fn remove_matching(&self, pattern: Option<&str>, force: bool) -> Result<u64> {
        let (mut total, mut step) = (0u64, Some(Stamp::default()));
        while let Some(from) = step {
            let request =
                Request::RemoveMatching { pattern, force, from, tenant: self.shared.tenant.id() };
            let goes_on = |next: Stamp| next.epoch != from.epoch || next > from;
            let (count, next) = self.ask(&request, |reply| match reply {
                Reply::RemovedMatching { count, next } if next.is_none_or(goes_on) => {
                    Some((count, next))
                }
                _ => None,
            })?;
            total = total.saturating_add(count);
            step = next;
        }
        Ok(total)
    }

    /// Writes to its disk what is only in memory, and then moves the objects that only its segment
    /// has to other holders, the pinned ones first. That takes up to 25 s, and from then on the
    /// segment takes no objects. Returns how many are neither on its disk nor found space.
    pub fn drain(&self) -> Result<u64> {
        self.shared.connections.dialer.host.check_open()?;
        // The lock keeps each segment mounted while its memory is read.
        let lender = self.lender.lock().unpoisoned();
        lender.sources().iter().map(|source| source.drain(Scope::All)).sum()
    }

    /// Leaves the pool. First its segment's objects are written to its disk, and those that may not
    /// be evicted move to other holders, as in [`drain`](Self::drain). The rest go with it.
    /// Dropping it does the same. The engine stays open for its other owners.
    pub fn close(&self) {
        if self.owner.check().is_err() {
            return;
        }
        // The lock is held throughout, so that a second caller also returns only once the segment
        // has left.
        let mut lender = self.lender.lock().unpoisoned();
        self.shared.connections.dialer.host.close();
        lender.sources().iter().for_each(|source| source.drain_before_leaving(self.name()));
        self.shared.connections.close();
        self.shared.backoff.close();
        mem::take(&mut *lender).wait();
    }

    fn are_members(&self, ids: Vec<Stamp>) -> Result<Vec<bool>> {
        let count = ids.len();
        Ok(self.ask_each(&Request::AreMembers(ids), count)?.iter().map(Result::is_ok).collect())
    }

    /// Asks for `count` outcomes.
    fn ask_each(&self, request: &Request<'_>, count: usize) -> Result<Vec<Result<()>>> {
        self.ask(request, |reply| match reply {
            Reply::Outcomes(outcomes) if outcomes.len() == count => {
                Some(outcomes.into_iter().map(|it| it.map_err(Error::from)).collect())
            }
            _ => None,
        })
    }

    fn ask<T>(&self, request: &Request<'_>, read: impl FnOnce(Reply) -> Option<T>) -> Result<T> {
        let (connection, answer) = self.shared.connections.ask(request, read)?;
        self.shared.connections.put_back(connection);
        Ok(answer)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.close();
        // A forked child has none of the threads, and may have inherited a lock that is held.
        if self.owner.check().is_err() {
            mem::forget((self.shared.clone(), mem::take(&mut self.lender)));
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({:?})", self.name())
    }
}
