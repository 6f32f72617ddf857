//! The keys in etcd by which a store's masters elect a leader, and its clients find that one.

use crate::{ETCD_PORT_DEFAULT, ElectionOp, Login, Request, Service};
use kvferry_core::{
    host::Port,
    metadata::{Metadata, ServiceKind},
};
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_os::access;
use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

const CLUSTER_DEFAULT: &str = "mooncake_cluster";

/// One key names the leader while its lease runs. Another keeps the latest leader's epoch, and
/// the rest are its state.
pub struct Election {
    service: Service,
    leader_key: String,
    epoch_key: String,
    state_prefix: String,
    write_count: AtomicU64,
    instance: u64,
    servers: Vec<(String, u16)>,
}

impl Election {
    /// Does not connect yet. `cluster` tells the pools of one etcd apart.
    pub fn open(etcd: &str, cluster: Option<&str>, login: &Login) -> Result<Self> {
        let unusable = |cause| Error::invalid(format!("the address of etcd is unusable: {cause}"));
        let url = match Metadata::parse(etcd).map_err(|error| unusable(error.to_string()))? {
            Metadata::Service(url) if url.kind == ServiceKind::Etcd => url,
            _ => return Err(unusable("only etcd elects masters".into())),
        };
        let servers = url.servers().map(|server| {
            let port = if let Port::Number(port) = server.port { port } else { ETCD_PORT_DEFAULT };
            (server.host.into(), port)
        });
        let servers = servers.collect();
        let cluster = cluster.unwrap_or(CLUSTER_DEFAULT).trim().trim_end_matches('/');
        let instance = access::random()?;
        Ok(Self {
            service: Service::open(url, login, instance)?,
            leader_key: format!("mooncake-store/{cluster}/master_view"),
            epoch_key: format!("mooncake-store/{cluster}/kvferry_epoch"),
            state_prefix: format!("mooncake-store/{cluster}/kvferry_state/"),
            write_count: AtomicU64::new(0),
            instance,
            servers,
        })
    }

    /// The host and port of each of etcd's servers.
    pub fn servers(&self) -> &[(String, u16)] {
        &self.servers
    }

    /// The leader's address.
    pub async fn leader(&self) -> Result<Option<String>> {
        let address = self.service.get(&self.leader_key).await?;
        Ok(address.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// The epoch of the latest leader.
    pub async fn epoch(&self) -> Result<Option<u64>> {
        let malformed = |_| {
            let cause = format!("{:?} in etcd is no number; delete it", self.epoch_key);
            Error::new(ErrorKind::Service, cause)
        };
        let parse = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).parse().map_err(malformed);
        self.service.get(&self.epoch_key).await?.map(parse).transpose()
    }

    /// Succeeds if there is no leader, and the latest had the epoch `last`.
    pub async fn claim(
        &self,
        address: &str,
        (last, epoch): (Option<u64>, u64),
        lifetime: Duration,
    ) -> Result<bool> {
        let claim = ElectionOp::Claim {
            leader: (self.leader_key.clone(), address.into()),
            counter: (self.epoch_key.clone(), epoch.to_string()),
            counter_was: last.map(|last| last.to_string()),
            serial_key: self.serial_key(),
            lifetime,
        };
        self.request(epoch, claim).await
    }

    /// Whether our claim of `epoch` stands, for a whole lifetime from this call on.
    pub async fn renew(&self, epoch: u64) -> Result<bool> {
        self.request(epoch, ElectionOp::Keep(self.leader_key.clone())).await
    }

    /// A blob of the masters' state.
    pub async fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.service.get(&format!("{}{name}", self.state_prefix)).await
    }

    /// Replaces or deletes a blob. Fails unless our claim of `epoch` stands.
    pub async fn write(&self, epoch: u64, name: &str, blob: Option<&[u8]>) -> Result<()> {
        let write = ElectionOp::Write {
            leader_key: self.leader_key.clone(),
            serial: (self.serial_key(), self.write_count.fetch_add(1, Ordering::Relaxed)),
            entry: (format!("{}{name}", self.state_prefix), blob.map(Vec::from)),
        };
        let deposed = || Error::new(ErrorKind::Service, "this master's claim in etcd is gone");
        self.request(epoch, write).await?.then_some(()).ok_or_else(deposed)
    }

    fn serial_key(&self) -> String {
        format!("{}serial", self.state_prefix)
    }

    /// Ends our claim of `epoch`.
    pub async fn resign(&self, epoch: u64) -> Result<()> {
        self.request(epoch, ElectionOp::Resign).await.map(drop)
    }

    /// Ends its thread and its connections.
    pub fn close(&self) {
        self.service.close();
    }

    /// Each claim has a lease of its own, so that a late request cannot touch a later claim.
    async fn request(&self, epoch: u64, op: ElectionOp) -> Result<bool> {
        let request = Request::Elect(self.instance.wrapping_add(epoch), op);
        Ok(self.service.call(request).await?.is_some())
    }
}

/// Prints the servers and the leader's key, without the login.
impl fmt::Display for Election {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "etcd://{}/{}", self.service.servers, self.leader_key)
    }
}
