//! A metadata service as a table of values that expire, whichever protocol it speaks.

// With only some of the features, parts of the settings and requests have no reader.
#![cfg_attr(not(all(feature = "etcd", feature = "redis", feature = "http")), allow(dead_code))]

#[cfg(feature = "etcd")]
mod etcd;
#[cfg(feature = "http")]
mod http;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "_service")]
mod setup;
#[cfg(feature = "_service")]
mod thread;

use crate::config::Config;
use kvferry_core::metadata::{self, ServiceKind};
use kvferry_hal::{Error, ErrorKind, Result};
use std::{fmt, pin::Pin, time::Duration};

/// How long etcd and Redis keep a record that is not renewed.
pub(super) const RECORD_LIFETIME: Duration = Duration::from_secs(10);
/// The most that is read from etcd or HTTP in one reply.
const REPLY_LEN_MAX: usize = 64 << 20;

/// Each request may be repeated without harm.
pub(super) enum Request {
    Get(String),
    /// A `Get` of one of this engine's records. Each renewal starts with one, so it does not wait
    /// behind lookups of peers.
    GetOwn(String),
    Put(String, Vec<u8>),
    /// Starts the lifetime of this engine's keys anew.
    Renew([String; 2]),
    Remove(String),
    /// A step in an election, under the lease of this number. It gives a value if it succeeds.
    Elect(u64, ElectionOp),
}

pub(super) enum ElectionOp {
    /// Writes both keys, if the first is absent and the second is as it was.
    Claim {
        /// A key and a value, which last as long as the lease.
        leader: (String, String),
        counter: (String, String),
        counter_was: Option<String>,
        /// The serial of `Write`, which starts anew.
        serial_key: String,
        lifetime: Duration,
    },
    /// Writes or deletes `entry`, if the key of the leader is attached to the lease.
    Write {
        leader_key: String,
        /// A key, and a number that rises. A write that comes after a later one does nothing.
        serial: (String, u64),
        entry: (String, Option<Vec<u8>>),
    },
    /// Starts the lease anew, and succeeds if this key is still attached to it.
    Keep(String),
    Resign,
}

/// The value for a `Get` whose key exists. The failure is described in one line.
type Reply = std::result::Result<Option<Vec<u8>>, String>;

trait Client: Send + Sync {
    /// Sends `request` at once. The reply has a deadline, and can be awaited on any executor.
    fn send(&self, request: Request) -> Pin<Box<dyn Future<Output = Reply> + Send>>;

    /// Ends its thread and its connections.
    fn close(&self);
}

pub(super) struct Service {
    client: Box<dyn Client>,
    kind: ServiceKind,
    /// Without the rest of the URL, which may hold a password.
    pub(super) servers: String,
}

impl Service {
    /// Does not connect yet. `instance` tells this engine's records from those of others.
    pub(super) fn open(
        place: metadata::Service<'_>,
        config: &Config,
        instance: u64,
    ) -> Result<Self> {
        let servers: Vec<_> = place.servers().map(|server| server.to_string()).collect();
        let client = start_client(place, config, instance)?;
        Ok(Self { client, kind: place.kind, servers: servers.join(",") })
    }

    /// Sends `request` at once, so that several can be under way before one is awaited.
    pub(super) fn call(&self, request: Request) -> impl Future<Output = Result<Option<Vec<u8>>>> {
        let reply = self.client.send(request);
        async move {
            let failed = |cause| Error::new(ErrorKind::Service, format!("{self} fails: {cause}"));
            reply.await.map_err(failed)
        }
    }

    pub(super) fn get(&self, key: &str) -> impl Future<Output = Result<Option<Vec<u8>>>> {
        self.call(Request::Get(key.into()))
    }

    /// Whether Mooncake refuses a second engine of one name here.
    pub(super) fn protects_names(&self) -> bool {
        self.kind == ServiceKind::Http
    }

    pub(super) fn close(&self) {
        self.client.close();
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} metadata service at {}", feature(self.kind), self.servers)
    }
}

#[cfg_attr(not(feature = "_service"), allow(unused_variables))]
fn start_client(
    place: metadata::Service<'_>,
    config: &Config,
    instance: u64,
) -> Result<Box<dyn Client>> {
    match place.kind {
        #[cfg(feature = "etcd")]
        ServiceKind::Etcd => thread::start::<etcd::Etcd>(place, config, instance),
        #[cfg(feature = "redis")]
        ServiceKind::Redis => thread::start::<redis::Redis>(place, config, instance),
        #[cfg(feature = "http")]
        ServiceKind::Http => thread::start::<http::Http>(place, config, instance),
        kind => {
            let message = format!("this build lacks the cargo feature {:?}", feature(kind));
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}

fn feature(kind: ServiceKind) -> &'static str {
    match kind {
        ServiceKind::Etcd => "etcd",
        ServiceKind::Redis => "redis",
        _ => "http",
    }
}
