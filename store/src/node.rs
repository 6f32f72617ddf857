//! How a standalone holder tells processes that know only its address where its pool is.

use crate::{
    Error, ErrorKind, Result, Tenant,
    address::{self, without_login},
    protocol::encoder,
};
use kvferry::Config;
use kvferry_os::{
    access::Access,
    channel::{Channel, Server, Service},
    executor::{Callers, within},
};
use minicbor::{Decode, Encode};
use std::{net::SocketAddr, time::Duration};

const NODE: Service =
    Service { name: "node", mark: *b"kvnode", version: 2, message_len_max: 64 << 10 };
const PORT_DEFAULT: u16 = 50052;
const TIMEOUT: Duration = Duration::from_secs(5);

/// What a process needs to join the pool of a holder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub struct Redirect {
    /// The master's address or its etcd, without a login.
    #[n(0)]
    pub master: String,
    /// The metadata service, as in [`Config::metadata`] but without a login.
    #[n(1)]
    pub metadata: String,
    /// The name of the holder's transport.
    #[n(2)]
    pub protocol: String,
    /// The tenant as which to join, or an empty name for the default one.
    #[n(3)]
    #[cbor(default)]
    pub tenant: String,
}

/// Sends a [`Redirect`] to each process that it admits, until it is dropped.
pub struct RedirectServer(Server);

impl Redirect {
    /// The redirect of a holder with these settings.
    pub fn new(engine: &Config, master: &str, tenant: &Tenant) -> Self {
        let (metadata, protocol) = (without_login(&engine.metadata), engine.protocol.to_string());
        Self { master: without_login(master), metadata, protocol, tenant: tenant.id().into() }
    }

    /// Asks the [`RedirectServer`] at `node`, with the token and the interrupt hook of `config`.
    pub fn ask(node: &str, config: &Config) -> Result<Self> {
        let (host, port) = address::split(node, PORT_DEFAULT)?;
        let exchange = async {
            let access = config.access();
            let mut channel = Channel::connect(NODE, (&host, port), &access, TIMEOUT).await?;
            Ok(minicbor::decode(channel.receive().await?).ok())
        };
        let timed = async { within(2 * TIMEOUT, exchange).await.unwrap_or(Ok(None)) };
        let failed = |kind, cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Master(kind), format!("cannot ask the node at {node:?}: {cause}"))
        };
        (Callers::new(config.interrupt)?.block_on(timed))
            .map_err(|error| failed(error.kind(), &error))?
            .ok_or_else(|| failed(kvferry::ErrorKind::Protocol, &"it gives no redirect"))
    }
}

impl RedirectServer {
    /// Listens at `address`. Port 0 takes a free one.
    pub fn start(address: SocketAddr, access: Access, redirect: Redirect) -> Result<Self> {
        let tell = move |mut channel: Channel| {
            let redirect = redirect.clone();
            async move { _ = channel.send(encoder(&redirect)).await }
        };
        Ok(Self(Server::start(NODE, address, access, 1, tell)?))
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }
}
