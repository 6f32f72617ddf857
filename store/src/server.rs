//! The thin server around the master's core: connections, threads and a clock.

mod connection;
mod saver;
mod shared_core;

use crate::{
    Error, Object, Policy, Result, Status,
    address::{self, route_to_any},
    election::{CoreAccess, campaign},
    host::{Clock, Task},
    machine::Etcd,
    master::{ConnectionId, MasterCore, Probe},
    protocol::{MASTER, Refusal, Reply, Request, Summary},
};
use connection::ServedConnection;
use kvferry::{
    Config, Networks, Token,
    internal::{self, Access, Election, Owner, Server, Spawner},
};
use saver::Saver;
use shared_core::SharedCore;
use std::{
    fmt, mem,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_millis(50);
/// They read, parse and write side by side, and take turns at the state.
const THREAD_COUNT_MAX: usize = 8;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a master that is dropped waits for its holders to record the latest puts.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// How to start a [`Master`].
#[derive(Clone)]
#[non_exhaustive]
pub struct MasterConfig {
    /// Where it listens. Port 0 takes a free one.
    pub address: SocketAddr,
    /// Whom it admits, as in [`Config::token`].
    pub token: Option<Token>,
    /// As in [`Config::trusted_networks`].
    pub trusted_networks: Networks,
    /// Its leases and its eviction.
    pub policy: Policy,
    /// The servers of an etcd, as in [`Config::metadata`]. With them it serves only while it is the
    /// elected one of its cluster.
    pub etcd: Option<String>,
    /// Which pool of that etcd it is for. By default `MC_STORE_CLUSTER_ID`, or `mooncake_cluster`.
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
        let open =
            |etcd: String| Etcd::new(Election::open(&etcd, cluster.as_deref(), &Config::new("")?)?);
        let etcd = etcd.map(open).transpose()?.map(Arc::new);
        let (shared_core, saver) =
            (Arc::new(SharedCore::new(MasterCore::new(policy))), Arc::<Saver>::default());
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let for_connections = (shared_core.clone(), saver.clone());
        let serve = move |channel| ServedConnection::open(for_connections.clone()).serve(channel);
        // First, so that a master that cannot have the port leaves the state alone.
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
        let (folder, initial) = saver::inherit(state_dir, port, self.shared_core.fresh_epoch())?;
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

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// The address of the master that leads, if it knows of one.
    pub fn leader(&self) -> Option<String> {
        self.shared_core.leader()
    }

    /// The pool as it is now.
    pub fn status(&self) -> Status {
        self.shared_core.with_core(MasterCore::status)
    }

    /// Shows `visit` every key that can be read. Requests wait meanwhile, so it must not call the
    /// master.
    #[doc(hidden)]
    pub fn for_each_key(&self, visit: impl FnMut(&[u8])) {
        self.shared_core.with_core(|core, now| {
            core.state(now).into_iter().flat_map(|it| it.keys()).for_each(visit)
        });
    }

    /// What it tells `kvferry status`.
    #[doc(hidden)]
    pub fn summary(&self) -> Result<Summary> {
        Ok(self
            .shared_core
            .with_core(|core, now| Some(core.state(now)?.summarize()))
            .ok_or(Refusal::Standby)?)
    }

    /// As [`Store::request_drain`](crate::Store::order_drain).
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

    /// Where the object of `key` is. This grants no lease.
    pub fn locate(&self, key: &[u8]) -> Result<Object> {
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
            std::thread::sleep(Duration::from_millis(1));
        }
        self.etcd.iter().for_each(|etcd| etcd.close());
        self.saver.close();
        join.into_iter().for_each(|join| join());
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
            saver.review(core);
            result
        });
        probes.into_iter().for_each(|probe| spawner.spawn(send_probe(shared_core.clone(), probe)));
        internal::sleep(if has_more { Duration::from_millis(1) } else { TICK }).await;
    }
}

async fn send_probe(shared_core: Arc<SharedCore>, probe: Probe) {
    if let Ok((host, port)) = address::split(&probe.address, 0)
        && internal::is_port_closed(&host, port, PROBE_TIMEOUT).await
    {
        shared_core.with_core(|core, now| core.handle_refusal(now, &probe));
    }
}
