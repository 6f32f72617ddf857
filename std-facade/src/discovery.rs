//! Finding peers by name, and being found. Without a metadata service a name is an address. With
//! one, the [`Directory`] looks peers up, and the [`Publisher`] keeps our own records there.

mod contacts;
mod directory;
mod election;
mod listing;
mod publisher;
mod records;
mod service;

pub(crate) use directory::Directory;
pub use election::Election;
pub(crate) use publisher::Publisher;
pub(crate) use records::label;

use crate::{
    Config, Error, Result,
    control::{Descriptor, Identity},
    node::Node,
};
use kvferry_core::host::{HostName, Port};
use std::{
    net::Ipv4Addr,
    sync::{Arc, atomic::Ordering},
};

/// Where a peer is.
pub(crate) struct Contact {
    pub(crate) host: String,
    /// Its control port.
    pub(crate) port: u16,
    /// What it is listed as, if it came from a metadata service.
    pub(crate) name: Option<String>,
    /// What it published there.
    pub(crate) descriptor: Option<Descriptor>,
    /// Whether it is this very engine, whose data port is at `host` whatever its descriptor says.
    pub(crate) is_self: bool,
}

impl Contact {
    fn is_same_engine(&self, other: &Self) -> bool {
        let mut descriptors = self.descriptor.iter().zip(&other.descriptor);
        (&self.host, self.port) == (&other.host, other.port)
            && descriptors.all(|(ours, theirs)| ours.is_of_same_engine(theirs))
    }

    fn at(address: &str, config: &Config) -> Result<Self> {
        let name = HostName::parse(address).map_err(Error::invalid)?;
        let port = match name.port {
            Port::Number(port) => port,
            Port::Absent => config.peer_port_default,
            Port::Malformed => return Err(Error::invalid("the port must be a number below 65536")),
        };
        Ok(Self { host: name.host.into(), port, name: None, descriptor: None, is_self: false })
    }
}

/// How current a contact from a metadata service must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Currency {
    /// Any that works will do, so a slow service is not waited for.
    Recent,
    /// What the service says now, unless it fails.
    Latest,
}

/// What `attempt` gives for the contact of `peer`. It is repeated if the peer has moved.
pub(crate) async fn reach<T, F: Future<Output = Result<T>>>(
    node: &Node,
    peer: &str,
    currency: Currency,
    attempt: impl Fn(Arc<Contact>) -> F,
) -> Result<T> {
    let Identity { name, control_port: port, is_behind_nat, .. } = &node.identity;
    if *is_behind_nat && peer == name && !node.is_displaced.load(Ordering::Relaxed) {
        let host = Ipv4Addr::LOCALHOST.to_string();
        return attempt(
            Contact { host, port: *port, name: None, descriptor: None, is_self: true }.into(),
        )
        .await;
    }
    match &node.directory {
        Some(directory) => directory.reach(&node.workers, label(peer)?, currency, attempt).await,
        None => attempt(Contact::at(peer, &node.config)?.into()).await,
    }
}
