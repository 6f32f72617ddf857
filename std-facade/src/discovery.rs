//! Finding peers by name, and being found. Without a metadata service a name is an address. With
//! one, the `directory` looks peers up, and the `publisher` keeps our own records there.

mod contacts;
mod directory;
mod listing;
mod publisher;
mod records;

pub(crate) use directory::Directory;
pub(crate) use records::label;

use crate::{control::Contact, node::Node};
use kvferry_core::host::{HostName, Port};
use kvferry_hal::{Error, Lookup, Result};
use kvferry_os::executor::{Callers, Workers};
use listing::Listing;
use publisher::Publisher;
use std::{net::Ipv4Addr, sync::Arc};

pub(crate) struct Discovery {
    pub(crate) node: Arc<Node>,
    workers: Arc<Workers>,
    /// `None` without a metadata service.
    service: Option<(Arc<Directory>, Arc<Publisher>)>,
}

impl Discovery {
    pub(crate) fn new(
        node: Arc<Node>,
        workers: Arc<Workers>,
        directory: Option<Directory>,
    ) -> Self {
        Self { node, workers, service: directory.map(|it| (it.into(), Arc::default())) }
    }

    /// Takes the engine's name in the metadata service, and from then on keeps its records there.
    pub(crate) fn publish(&self, callers: &Callers) -> Result<()> {
        let Some((directory, publisher)) = &self.service else { return Ok(()) };
        let mut listing = Listing::new(self.node.clone(), directory.clone());
        callers.block_on(listing.claim())?;
        publisher.start(listing, &self.workers);
        Ok(())
    }

    /// Waits until peers can see the regions as they are now, unless the service is down.
    pub(crate) fn flush(&self, callers: &Callers) {
        if let Some((_, publisher)) = &self.service {
            publisher.flush(&self.node, callers);
        }
    }

    /// Removes the engine's records, if the service answers soon.
    pub(crate) fn withdraw(&self) {
        if let Some((_, publisher)) = &self.service {
            publisher.withdraw();
        }
    }

    pub(crate) fn close(&self) {
        if let Some((directory, _)) = &self.service {
            directory.close();
        }
    }

    /// What `attempt` gives for the contact of `peer`. It is repeated if the peer has moved.
    pub(crate) async fn reach<T, F: Future<Output = Result<T>>>(
        &self,
        peer: &str,
        freshness: Lookup,
        attempt: impl Fn(Arc<Contact>) -> F,
    ) -> Result<T> {
        let us = &self.node.identity;
        let contact = match &self.service {
            _ if us.is_behind_nat && peer == us.name && !self.node.is_displaced() => {
                let host = Ipv4Addr::LOCALHOST.to_string();
                Contact { host, port: us.control_port, is_self: true, ..Contact::default() }
            }
            Some((directory, _)) => {
                return directory.reach(&self.workers, label(peer)?, freshness, attempt).await;
            }
            None => self.contact_at(peer)?,
        };
        attempt(contact.into()).await
    }

    fn contact_at(&self, address: &str) -> Result<Contact> {
        let name = HostName::parse(address).map_err(Error::invalid)?;
        let port = match name.port {
            Port::Number(port) => port,
            Port::Absent => self.node.config.peer_port_default,
            Port::Malformed => return Err(Error::invalid("the port must be a number below 65536")),
        };
        Ok(Contact { host: name.host.into(), port, ..Contact::default() })
    }
}
