//! The server around the master's core: connections, threads and a clock.

mod shared_core;

use crate::{
    Error, ErrorKind, Object, Policy, Result, Status, Tenant,
    address::{self, route_to_any},
    election::{CoreAccess, campaign, save_once},
    host::{Clock, Task},
    machine::{self, Etcd, Folder},
    master::{Action, ConnectionId, Events, InitialState, MasterCore, Probe, SHARD_COUNT},
    protocol::{MASTER, Refusal, Reply, Request, Summary, encoder},
    tenant,
};
use kvferry::{Config, Networks, Token, internal};
use kvferry_os::{
    access::Access,
    channel::{Channel, Server, Spawner},
    executor::{as_long_as, sleep, within},
    net::is_port_closed,
    process::Owner,
};
use shared_core::SharedCore;
use std::{
    fmt, mem,
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_millis(50);
/// The server's threads read, parse and write side by side, and take turns at the core.
const THREAD_COUNT_MAX: usize = 8;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a master that is dropped waits for its holders to apply the latest puts.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// A client whose idle connection is closed opens another.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const LISTING_PAUSE: Duration = Duration::from_micros(100);
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// How to start a [`Master`].
#[derive(Clone)]
#[non_exhaustive]
pub struct MasterConfig {
    /// Where the master listens. Port 0 takes a free one.
    pub address: SocketAddr,
    /// Whom the master admits, as in [`Config::token`].
    pub token: Option<Token>,
    /// The networks that need no token, as in [`Config::trusted_networks`].
    pub trusted_networks: Networks,
    /// The master's leases and eviction.
    pub policy: Policy,
    /// The servers of an etcd, as in [`Config::metadata`]. With them the master serves only while
    /// it is the elected one of its cluster.
    pub etcd: Option<String>,
    /// Which pool of that etcd to serve. By default `MC_STORE_CLUSTER_ID`, or `mooncake_cluster`.
    pub cluster: Option<String>,
    /// Where a master without `etcd` keeps what its successor needs. By default
    /// `kvferry/master-PORT` in `XDG_STATE_HOME` or `~/.local/state`, and with port 0 nowhere.
    pub state_dir: Option<PathBuf>,
}

/// Keeps a pool's map of keys, on threads of its own, until it is dropped.
pub struct Master {
    server: Server,
    shared_core: Arc<SharedCore>,
    etcd: Option<Arc<Etcd>>,
    saver: Arc<Saver>,
    /// Waits for the saver's thread, which also stands for election.
    join: Mutex<Option<Task>>,
    owner: Owner,
}

impl MasterConfig {
    /// A lone master with the default policy, `KVFERRY_TOKEN` and `KVFERRY_TRUSTED_NETWORKS`.
    pub fn new(address: SocketAddr) -> Result<Self> {
        let Access { token, trusted_networks } = internal::access()?;
        Ok(Self {
            address,
            token,
            trusted_networks,
            policy: Policy::default(),
            etcd: None,
            cluster: None,
            state_dir: None,
        })
    }

    fn check(&self) -> Result<()> {
        let Policy { put_timeout, holder_timeout, watermark, .. } = self.policy;
        if put_timeout.is_zero() || holder_timeout.is_zero() {
            Err(Error::invalid("the timeouts must be above zero"))
        } else if watermark.is_some_and(|it| !(0.0 < it.low && it.low <= it.high)) {
            Err(Error::invalid("eviction must stop above zero, and below the high watermark"))
        } else {
            Ok(())
        }
    }
}

/// Leaves out `etcd`, which may hold a password.
impl fmt::Debug for MasterConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MasterConfig")
            .field("address", &self.address)
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}

impl Master {
    /// Opens its port and starts its threads. It takes over the objects of the holders that an
    /// earlier master had at that address, or in that cluster.
    pub fn start(config: MasterConfig) -> Result<Self> {
        config.check()?;
        let MasterConfig { address, token, trusted_networks, policy, etcd, cluster, state_dir } =
            config;
        let access = Access { token, trusted_networks };
        let open = |etcd: String| Etcd::new(Config::new("")?.election(&etcd, cluster.as_deref())?);
        let etcd = etcd.map(open).transpose()?.map(Arc::new);
        let (shared_core, saver) =
            (Arc::new(SharedCore::new(MasterCore::new(policy))), Arc::<Saver>::default());
        let core_count = thread::available_parallelism().map_or(1, usize::from);
        let shared = (shared_core.clone(), saver.clone());
        let serve = move |channel| ServedConnection::open(shared.clone()).serve(channel);
        // The port comes first, so that a master that cannot have it leaves the state alone.
        let server =
            Server::start(MASTER, address, access, core_count.clamp(2, THREAD_COUNT_MAX), serve)?;
        server.spawner().spawn(tick_forever(shared_core.clone(), saver.clone(), server.spawner()));
        let (join, owner) = (None.into(), Owner::this_process());
        let mut master = Self { server, shared_core, etcd, saver, join, owner };
        master.join = match master.etcd.clone() {
            Some(etcd) => Some(master.start_campaign(etcd)?),
            None => master.lead_alone(state_dir, address.port())?,
        }
        .into();
        Ok(master)
    }

    fn lead_alone(&self, state_dir: Option<PathBuf>, port: u16) -> Result<Option<Task>> {
        let (folder, initial) = restore_state(state_dir, port, self.shared_core.fresh_epoch())?;
        self.shared_core.with_core(|core, now| core.begin_term(now, initial, Duration::MAX));
        self.shared_core.set_leader(Some(self.address().to_string()));
        folder.map(|folder| self.saver.save_to(folder, self.shared_core.clone())).transpose()
    }

    fn start_campaign(&self, etcd: Arc<Etcd>) -> Result<Task> {
        let mut address = self.address();
        if address.ip().is_unspecified() {
            address.set_ip(route_to_any(etcd.election.servers())?);
            if address.ip().is_loopback() {
                log::warn!("other hosts cannot reach {address}; for them, set --rpc_address");
            }
        }
        let shared_core = self.shared_core.clone();
        self.saver.spawn("kvferry-election", move || {
            campaign(&*etcd, &*shared_core, &address.to_string())
        })
    }

    /// Where the master listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// The address of the master that leads, if this one knows of any.
    pub fn leader(&self) -> Option<String> {
        self.shared_core.leader()
    }

    /// The pool as it is now.
    pub fn status(&self) -> Status {
        self.shared_core.with_core(MasterCore::status)
    }

    /// Shows `visit` every key of `tenant` that can be read. Requests go on meanwhile, so a key
    /// that comes or goes during the call may be left out. Fails unless the master leads
    /// throughout.
    #[doc(hidden)]
    pub fn for_each_key(&self, tenant: &Tenant, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let (mut bytes, mut ranges, mut first_epoch) = (Vec::new(), Vec::new(), None);
        for shard in 0..SHARD_COUNT {
            let copy_keys = |core: &mut MasterCore, now| {
                // Another term has other shards.
                let state = core
                    .state(now)
                    .filter(|it| *first_epoch.get_or_insert(it.epoch()) == it.epoch())?;
                let keys = state.keys_in(shard).map(tenant::split);
                for (_, key) in keys.filter(|it| it.0 == tenant.id().as_bytes()) {
                    ranges.push(bytes.len()..bytes.len() + key.len());
                    bytes.extend_from_slice(key);
                }
                Some(())
            };
            self.shared_core.with_core(copy_keys).ok_or(Refusal::Standby)?;
            ranges.drain(..).for_each(|range| visit(&bytes[range]));
            bytes.clear();
            // The lock is not fair, so without a pause the requests that wait might never get it.
            thread::sleep(LISTING_PAUSE);
        }
        Ok(())
    }

    /// The events since the last call, if this master leads and its policy asks for events.
    #[doc(hidden)]
    pub fn take_events(&self) -> Option<Events> {
        self.shared_core.with_core(MasterCore::take_events)
    }

    /// What the master tells `kvferry status`.
    #[doc(hidden)]
    pub fn summary(&self) -> Result<Summary> {
        let summary = self.shared_core.with_core(|core, now| Some(core.state(now)?.summarize()));
        Ok(summary.ok_or(Refusal::Standby)?)
    }

    /// Starts or cancels drains, as [`Store::request_drain`](crate::Store::request_drain) does.
    #[doc(hidden)]
    pub fn request_drain(
        &self,
        segments: &[String],
        targets: &[String],
        is_cancelled: bool,
    ) -> Result<()> {
        let request = Request::drain(segments, targets, is_cancelled);
        match self.shared_core.with_core(|core, now| core.handle(now, ConnectionId::MAX, request)) {
            Some(Reply::Refused(refusal)) => Err(refusal.into()),
            _ => Ok(()),
        }
    }

    /// Where the default tenant's object of `key` is. This grants no lease.
    pub fn locate(&self, key: &[u8]) -> Result<Object> {
        self.locate_for(&Tenant::default(), key)
    }

    /// Works as [`locate`](Self::locate), for any tenant.
    pub fn locate_for(&self, tenant: &Tenant, key: &[u8]) -> Result<Object> {
        let key = &*tenant.scope(key);
        let found =
            self.shared_core.with_core(|core, now| Some(core.state(now)?.locate(&[key.into()])));
        Object::all_of(found.ok_or(Refusal::Standby)?).pop().ok_or(Refusal::Missing)?
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        let join = self.join.get_mut().ok().and_then(Option::take);
        // A forked child has none of the threads, and may have inherited a lock that is held.
        if self.owner.check().is_err() {
            return mem::forget((join, self.etcd.take()));
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !self.shared_core.with_core(MasterCore::prepare_to_stop) && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(1));
        }
        if let Some(etcd) = &self.etcd {
            etcd.close();
        }
        self.saver.close();
        if let Some(join) = join {
            join();
        }
        self.shared_core.with_core(|core, _| core.end_term());
    }
}

impl fmt::Debug for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Master({})", self.address())
    }
}

async fn tick_forever(shared_core: Arc<SharedCore>, saver: Arc<Saver>, spawner: Spawner) {
    loop {
        let (has_more, probes) = shared_core.with_core(|core, now| {
            let result = (core.handle_time(now), core.take_probes(now));
            saver.wake_if_needed(core);
            result
        });
        probes.into_iter().for_each(|probe| spawner.spawn(send_probe(shared_core.clone(), probe)));
        sleep(if has_more { Duration::from_millis(1) } else { TICK }).await;
    }
}

async fn send_probe(shared_core: Arc<SharedCore>, probe: Probe) {
    if let Ok((host, port)) = address::split(&probe.address, 0)
        && is_port_closed(&host, port, PROBE_TIMEOUT).await
    {
        shared_core.with_core(|core, now| core.handle_refusal(now, &probe));
    }
}

/// Serves one connection, and tells the core when it is dropped.
struct ServedConnection {
    shared_core: Arc<SharedCore>,
    saver: Arc<Saver>,
    id: ConnectionId,
    is_holder: bool,
    /// Whether the reply to the latest request is to come as an action.
    is_waiting: bool,
}

impl ServedConnection {
    fn open((shared_core, saver): (Arc<SharedCore>, Arc<Saver>)) -> Self {
        Self {
            id: shared_core.open_connection(),
            shared_core,
            saver,
            is_holder: false,
            is_waiting: false,
        }
    }

    async fn serve(mut self, mut channel: Channel) {
        while self.step(&mut channel).await.is_some() {}
        // The core hears of the end before the channel closes, since a holder takes that as the
        // sign that it has left.
        drop(self);
    }

    /// Answers one request or performs some actions. `None` ends the connection.
    async fn step(&mut self, channel: &mut Channel) -> Option<()> {
        let request = match self.is_holder || self.is_waiting {
            false => Some(within(IDLE_TIMEOUT, channel.receive()).await?),
            true => self.while_actions(<[Action]>::is_empty, channel.receive()).await,
        };
        let Some(request) = request else { return self.perform_actions(channel).await };
        let request: Request<'_> = minicbor::decode(request.ok()?).ok()?;
        let has_reply = request.has_reply();
        let reply = self.shared_core.with_core(|core, now| {
            let reply = core.handle(now, self.id, request);
            self.saver.wake_if_needed(core);
            reply
        });
        self.is_waiting = has_reply && reply.is_none();
        let Some(reply) = reply else { return Some(()) };
        if let Reply::Mounted(grant) = &reply {
            self.is_holder = true;
            // The master decides when to give a holder up, and the kernel must not do so first.
            channel.expect_delivery_within(grant.timeout.saturating_mul(2)).ok()?;
        }
        send(channel, &reply).await
    }

    async fn perform_actions(&mut self, channel: &mut Channel) -> Option<()> {
        for action in self.shared_core.take_actions(self.id) {
            let Action::Send(reply) = action else { return None };
            self.is_waiting &= reply == Reply::Waiting;
            // A frozen holder takes nothing, and its connection must still close.
            let stays_open = |actions: &[Action]| !actions.contains(&Action::Close);
            self.while_actions(stays_open, send(channel, &reply)).await??;
        }
        Some(())
    }

    async fn while_actions<T>(
        &self,
        look: fn(&[Action]) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        as_long_as(
            Instant::now() + CENTURY,
            |waker| self.shared_core.watch(self.id, waker, look),
            work,
        )
        .await
    }
}

async fn send(channel: &mut Channel, reply: &Reply) -> Option<()> {
    match channel.send(encoder(reply)).await {
        Err(error) if error.kind() == kvferry::ErrorKind::InvalidInput => {
            let refusal = Reply::Refused(Refusal::Invalid(error.to_string()));
            channel.send(encoder(&refusal)).await.ok().and(None)
        }
        result => result.ok(),
    }
}

impl Drop for ServedConnection {
    fn drop(&mut self) {
        self.shared_core.close_connection(self.id);
    }
}

/// The thread that writes the master's state, so that no request waits for a disk under the lock.
#[derive(Default)]
struct Saver {
    thread: OnceLock<Thread>,
    is_closed: AtomicBool,
}

/// The folder of a lone master on `port`, and what it has. Only the default one may be unusable.
fn restore_state(
    named: Option<PathBuf>,
    port: u16,
    epoch: u64,
) -> Result<(Option<Folder>, InitialState)> {
    let restore = |path: PathBuf| {
        let folder = Folder::open(&path)?;
        if folder.is_in_container_layer() {
            log::warn!(
                "the master's state in {path:?} goes with this container, and the pool's objects \
                 with it; put --state_dir on a volume"
            );
        }
        InitialState::restore(&folder, epoch).map(|initial| (Some(folder), initial))
    };
    match named {
        Some(path) => restore(path),
        // No holder can have known a master on port 0, or can find its successor.
        None if port == 0 => Ok((None, InitialState::none(epoch))),
        None => Folder::default_path(port).and_then(restore).or_else(|error: Error| {
            if error.kind() == ErrorKind::InvalidInput {
                return Err(error);
            }
            // A successor must not trust a state that lacks this master's removals.
            let _ = Folder::default_path(port)
                .and_then(|path| InitialState::invalidate(&Folder::open(&path)?));
            log::warn!("{error}; a restart may lose objects, so name a folder with --state_dir");
            Ok((None, InitialState::unknown(epoch)))
        }),
    }
}

impl Saver {
    /// Runs `work`, which parks whenever it has nothing to save.
    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce() + Send + 'static) -> Result<Task> {
        let saver = self.clone();
        let run = move || {
            _ = saver.thread.set(thread::current());
            work();
        };
        machine::spawn(name, Box::new(run))
    }

    fn save_to(self: &Arc<Self>, folder: Folder, shared_core: Arc<SharedCore>) -> Result<Task> {
        let saver = self.clone();
        self.spawn("kvferry-saver", move || {
            while !saver.is_closed.load(Ordering::SeqCst) {
                if !save_once(&*shared_core, &folder) {
                    // The timeout covers a wake-up that came before the thread was known.
                    thread::park_timeout(TICK * 10);
                }
            }
        })
    }

    /// Call this after anything that may have changed the state.
    fn wake_if_needed(&self, core: &MasterCore) {
        if core.wants_save() {
            self.wake();
        }
    }

    fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.wake();
    }

    fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}
