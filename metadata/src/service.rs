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

use crate::Login;
use kvferry_core::metadata::{self, ServiceKind};
use kvferry_hal::{Error, ErrorKind, Result};
use std::{fmt, pin::Pin, time::Duration};

/// How long etcd and Redis keep a record that is not renewed.
pub const RECORD_LIFETIME: Duration = Duration::from_secs(10);
/// On an HTTP `PUT`, asks that the record expire. On its reply, says that the server can do that.
pub const EXPIRES_HEADER: &str = "kvferry-expires";
/// The most that is read from etcd or HTTP in one reply.
const REPLY_LEN_MAX: usize = 64 << 20;

/// Each request may be repeated without harm.
pub enum Request {
    /// Reads a key.
    Get(String),
    /// A `Get` of one of this engine's records. Each renewal starts with one, so it does not wait
    /// behind lookups of peers.
    GetOwn(String),
    /// Writes a key, which etcd and Redis keep for [`RECORD_LIFETIME`].
    Put(String, Vec<u8>),
    /// Starts the lifetime of this engine's keys anew.
    Renew([String; 2]),
    /// Deletes a key.
    Remove(String),
    /// A step in an election, under the lease of this number. It gives a value if it succeeds.
    Elect(u64, ElectionOp),
}

/// What an [`Election`](crate::Election) asks of etcd.
#[allow(missing_docs)]
pub enum ElectionOp {
    /// Writes `leader` and `counter`, if the key of `leader` is absent and that of `counter` still
    /// has the value `counter_was`.
    Claim {
        /// A key and a value, which last as long as the lease.
        leader: (String, String),
        counter: (String, String),
        counter_was: Option<String>,
        /// The key of the `serial` of `Write`, which is set to zero.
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
    /// Revokes the lease, which deletes the key of the leader.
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

/// The client of one service. It has a thread of its own until it is closed.
pub struct Service {
    client: Box<dyn Client>,
    kind: ServiceKind,
    /// Without the rest of the URL, which may hold a password.
    pub(crate) servers: String,
}

impl Service {
    /// Does not connect yet. `instance` tells this engine's records from those of others.
    pub fn open(url: metadata::Service<'_>, login: &Login, instance: u64) -> Result<Self> {
        let servers: Vec<_> = url.servers().map(|server| server.to_string()).collect();
        let client = start_client(url, login, instance)?;
        Ok(Self { client, kind: url.kind, servers: servers.join(",") })
    }

    /// Sends `request` at once, so that several can be under way before one is awaited.
    pub fn call(&self, request: Request) -> impl Future<Output = Result<Option<Vec<u8>>>> {
        let reply = self.client.send(request);
        async move {
            let failed = |cause| Error::new(ErrorKind::Service, format!("{self} fails: {cause}"));
            reply.await.map_err(failed)
        }
    }

    /// The value of `key`, if it has one.
    pub fn get(&self, key: &str) -> impl Future<Output = Result<Option<Vec<u8>>>> {
        self.call(Request::Get(key.into()))
    }

    /// Whether Mooncake refuses a second engine of one name here.
    pub fn protects_names(&self) -> bool {
        self.kind == ServiceKind::Http
    }

    /// Ends its thread and its connections.
    pub fn close(&self) {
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
    url: metadata::Service<'_>,
    login: &Login,
    instance: u64,
) -> Result<Box<dyn Client>> {
    match url.kind {
        #[cfg(feature = "etcd")]
        ServiceKind::Etcd => thread::start::<etcd::Etcd>(url, login, instance),
        #[cfg(feature = "redis")]
        ServiceKind::Redis => thread::start::<redis::Redis>(url, login, instance),
        #[cfg(feature = "http")]
        ServiceKind::Http => thread::start::<http::Http>(url, login, instance),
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
