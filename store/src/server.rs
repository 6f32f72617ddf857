//! The thin server around the master's office: lines, threads and a clock.

mod hall;
mod line;

use crate::{
    Error, Object, Policy, Result, Status,
    address::route_to_any,
    candidate::{CLAIM_LIFETIME, Seat, campaign},
    host::{Clock, Task},
    machine::{self, Etcd},
    master::{Lineage, Office},
    protocol::{MASTER, Refusal},
};
use hall::Hall;
use kvferry::{
    Config, Networks, Token,
    internal::{self, Access, Election, Owner, Server},
};
use line::Line;
use serde_bytes::Bytes;
use std::{
    fmt, mem,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

const TICK: Duration = Duration::from_millis(50);
/// They read, parse and write side by side, and take turns at the state.
const THREAD_COUNT_MAX: usize = 8;
/// What a failover takes beyond the lifetime of a claim, as a holder counts it.
const FAILOVER_MARGIN: Duration = Duration::from_secs(3);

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
}

/// Keeps a pool's map of keys, on threads of its own, until it is dropped.
pub struct Master {
    server: Server,
    hall: Arc<Hall>,
    /// With what waits for its thread.
    candidate: Mutex<Option<(Arc<Etcd>, Task)>>,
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
        })
    }

    fn check(&self) -> Result<()> {
        let Policy { put_timeout, holder_timeout, watermark, .. } = self.policy;
        let least = CLAIM_LIFETIME + FAILOVER_MARGIN;
        if put_timeout.is_zero() || holder_timeout.is_zero() {
            Err(Error::invalid("the timeouts must be above zero"))
        } else if watermark.is_some_and(|it| !(0.0 < it.low && it.low <= it.high)) {
            Err(Error::invalid("eviction must stop above zero, and below the high watermark"))
        } else {
            if self.etcd.is_some() && holder_timeout < least {
                log::warn!(
                    "with a holders' timeout below {least:?}, a failover can lose the cache"
                );
            }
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
        let MasterConfig { address, token, trusted_networks, policy, etcd, cluster } = config;
        let access = Access { token, trusted_networks };
        let open =
            |etcd: String| Etcd::new(Election::open(&etcd, cluster.as_deref(), &Config::new("")?)?);
        let etcd = etcd.map(open).transpose()?;
        let hall = Arc::new(Hall::new(Office::new(policy)));
        if etcd.is_none() {
            let lineage = if address.port() == 0 { Lineage::First } else { Lineage::Unknown };
            hall.tell(|office, now| {
                office.begin_term(now, hall.fresh_epoch(), lineage, Duration::MAX)
            });
        }
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let for_lines = hall.clone();
        let serve = move |channel| Line::open(for_lines.clone()).serve(channel);
        let server =
            Server::start(MASTER, address, access, core_count.clamp(2, THREAD_COUNT_MAX), serve)?;
        server.spawn(tick_forever(hall.clone()));
        let mut master =
            Self { server, hall, candidate: None.into(), owner: Owner::this_process() };
        match etcd {
            Some(etcd) => master.candidate = Some(master.stand(etcd.into())?).into(),
            None => master.hall.note_leader(Some(master.address().to_string())),
        }
        Ok(master)
    }

    fn stand(&self, etcd: Arc<Etcd>) -> Result<(Arc<Etcd>, Task)> {
        let mut address = self.address();
        if address.ip().is_unspecified() {
            address.set_ip(route_to_any(etcd.election.servers())?);
            if address.ip().is_loopback() {
                log::warn!("other hosts cannot reach {address}; for them, set --rpc_address");
            }
        }
        let (hall, registry) = (self.hall.clone(), etcd.clone());
        let run = move || campaign(&*registry, &*hall, &address.to_string());
        Ok((etcd, machine::spawn("kvferry-election", Box::new(run))?))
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

    /// Where the object of `key` is. This grants no lease.
    pub fn locate(&self, key: &[u8]) -> Result<Object> {
        let found =
            self.hall.tell(|office, now| Some(office.state(now)?.locate(&[Bytes::new(key)])));
        Object::all_of(found.ok_or(Refusal::Standby)?).pop().ok_or(Refusal::Missing)?
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        let candidate = self.candidate.get_mut().ok().and_then(Option::take);
        // A forked child has none of the threads, and may have inherited a lock that is held.
        if self.owner.check().is_err() {
            return mem::forget(candidate);
        }
        if let Some((etcd, join)) = candidate {
            etcd.close();
            join();
        }
        // Otherwise the closing of the holders' lines would count as their deaths.
        self.hall.tell(|office, _| office.end_term());
    }
}

impl fmt::Debug for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Master({})", self.address())
    }
}

async fn tick_forever(hall: Arc<Hall>) {
    loop {
        let has_more = hall.tell(Office::handle_time);
        internal::sleep(if has_more { Duration::from_millis(1) } else { TICK }).await;
    }
}
