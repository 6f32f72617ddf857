//! The thin server around the master's office: lines, threads and a clock.

mod hall;
mod line;
mod saver;

use crate::{
    Error, Object, Policy, Result, Status,
    address::{self, route_to_any},
    candidate::{Seat, campaign},
    host::{Clock, Task},
    machine::Etcd,
    master::{LineId, Office, Probe},
    protocol::{MASTER, Refusal, Reply, Request, Summary},
};
use hall::Hall;
use kvferry::{
    Config, Networks, Token,
    internal::{self, Access, Election, Owner, Server, Spawner},
};
use line::Line;
use saver::Saver;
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
const WIND_DOWN_TIMEOUT: Duration = Duration::from_secs(3);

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
    hall: Arc<Hall>,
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
        let (hall, saver) = (Arc::new(Hall::new(Office::new(policy))), Arc::<Saver>::default());
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let for_lines = (hall.clone(), saver.clone());
        let serve = move |channel| Line::open(for_lines.clone()).serve(channel);
        // First, so that a master that cannot have the port leaves the state alone.
        let server =
            Server::start(MASTER, address, access, core_count.clamp(2, THREAD_COUNT_MAX), serve)?;
        server.spawner().spawn(tick_forever(hall.clone(), saver.clone(), server.spawner()));
        let (join, owner) = (None.into(), Owner::this_process());
        let mut master = Self { server, hall, etcd, saver, join, owner };
        master.join = match master.etcd.clone() {
            Some(etcd) => Some(master.stand(etcd)?),
            None => master.lead_alone(state_dir, address.port())?,
        }
        .into();
        Ok(master)
    }

    fn lead_alone(&self, state_dir: Option<PathBuf>, port: u16) -> Result<Option<Task>> {
        let (folder, inheritance) = saver::inherit(state_dir, port, self.hall.fresh_epoch())?;
        self.hall.tell(|office, now| office.begin_term(now, inheritance, Duration::MAX));
        self.hall.note_leader(Some(self.address().to_string()));
        folder.map(|folder| self.saver.save_to(folder, self.hall.clone())).transpose()
    }

    fn stand(&self, etcd: Arc<Etcd>) -> Result<Task> {
        let mut address = self.address();
        if address.ip().is_unspecified() {
            address.set_ip(route_to_any(etcd.election.servers())?);
            if address.ip().is_loopback() {
                log::warn!("other hosts cannot reach {address}; for them, set --rpc_address");
            }
        }
        let hall = self.hall.clone();
        self.saver.spawn("kvferry-election", move || campaign(&*etcd, &*hall, &address.to_string()))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// The address of the master that leads, if it knows of one.
    pub fn leader(&self) -> Option<String> {
        self.hall.leader()
    }

    /// The pool as it is now.
    pub fn status(&self) -> Status {
        self.hall.tell(Office::status)
    }

    /// Shows `visit` every key that can be read. Requests wait meanwhile, so it must not call the
    /// master.
    #[doc(hidden)]
    pub fn for_each_key(&self, visit: impl FnMut(&[u8])) {
        self.hall.tell(|office, now| {
            office.state(now).into_iter().flat_map(|it| it.keys()).for_each(visit)
        });
    }

    /// What it tells `kvferry status`.
    #[doc(hidden)]
    pub fn summary(&self) -> Result<Summary> {
        Ok(self
            .hall
            .tell(|office, now| Some(office.state(now)?.summarize()))
            .ok_or(Refusal::Standby)?)
    }

    /// As [`Store::order_drain`](crate::Store::order_drain).
    #[doc(hidden)]
    pub fn order_drain(
        &self,
        segments: &[String],
        targets: &[String],
        is_cancelled: bool,
    ) -> Result<()> {
        let request = Request::drain(segments, targets, is_cancelled);
        match self.hall.tell(|office, now| office.handle(now, LineId::MAX, request)) {
            Some(Reply::Refused(refusal)) => Err(refusal.into()),
            _ => Ok(()),
        }
    }

    /// Where the object of `key` is. This grants no lease.
    pub fn locate(&self, key: &[u8]) -> Result<Object> {
        let found = self.hall.tell(|office, now| Some(office.state(now)?.locate(&[key.into()])));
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
        let deadline = Instant::now() + WIND_DOWN_TIMEOUT;
        while !self.hall.tell(Office::wind_down) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.etcd.iter().for_each(|etcd| etcd.close());
        self.saver.close();
        join.into_iter().for_each(|join| join());
        self.hall.tell(|office, _| office.end_term());
    }
}

impl fmt::Debug for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Master({})", self.address())
    }
}

async fn tick_forever(hall: Arc<Hall>, saver: Arc<Saver>, spawner: Spawner) {
    loop {
        let (has_more, probes) = hall.tell(|office, now| {
            let result = (office.handle_time(now), office.take_probes(now));
            saver.review(office);
            result
        });
        probes.into_iter().for_each(|probe| spawner.spawn(send_probe(hall.clone(), probe)));
        internal::sleep(if has_more { Duration::from_millis(1) } else { TICK }).await;
    }
}

async fn send_probe(hall: Arc<Hall>, probe: Probe) {
    if let Ok((host, port)) = address::split(&probe.address, 0)
        && internal::is_port_closed(&host, port, PROBE_TIMEOUT).await
    {
        hall.tell(|office, now| office.handle_refusal(now, &probe));
    }
}
