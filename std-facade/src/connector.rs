//! From a peer's name to a connection, and the transports' way to its control port.

use crate::{
    control::{self, BUFFERS_FROM_KEY, Contact, parse},
    discovery::Discovery,
    node::is_of_this_process,
    transfer::{Connection, Connector},
};
use kvferry_core::frame::control::Kind;
use kvferry_hal::{BoxFuture, Control, Descriptor, Lookup, Peer, Reply, Result, Value};
use serde_json::json;
use std::sync::Arc;

pub(crate) struct PeerConnector(pub(crate) Arc<Discovery>);

struct PeerControl {
    discovery: Arc<Discovery>,
    name: Arc<str>,
    contact: Arc<Contact>,
}

impl Connector for PeerConnector {
    fn connect<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Box<Connection>>> {
        let Self(discovery) = self;
        let node = &discovery.node;
        let attempt = move |contact: Arc<Contact>| async move {
            let peer = describe_peer(discovery, name, contact).await?;
            let is_own_process = is_of_this_process(&peer.descriptor);
            Connection::open(node.transports.clone(), peer, is_own_process).await
        };
        Box::pin(discovery.reach(name, Lookup::Recent, attempt))
    }

    fn notify<'a>(
        &'a self,
        peer: &'a str,
        name: &'a str,
        message: &'a str,
    ) -> BoxFuture<'a, Result<()>> {
        let notify = move |to| control::notify(&self.0.node.config, to, name, message);
        Box::pin(self.0.reach(peer, Lookup::Recent, notify))
    }
}

/// The peer called `name` that is at `contact`, as transports are given it.
pub(crate) async fn describe_peer(
    discovery: &Arc<Discovery>,
    name: &str,
    contact: Arc<Contact>,
) -> Result<Peer> {
    let (descriptor, control_address) =
        control::describe(&discovery.node.config, contact.clone()).await?;
    let is_self = contact.is_self;
    let control = PeerControl { discovery: discovery.clone(), name: name.into(), contact };
    let mut peer = Peer::new(name.into(), descriptor, Arc::new(control));
    peer.control_address = control_address;
    peer.is_self = is_self;
    Ok(peer)
}

impl PeerControl {
    async fn request<T, F: Future<Output = Result<T>>>(
        &self,
        lookup: Lookup,
        ask: impl Fn(Arc<Contact>) -> F,
    ) -> Result<Reply<T>> {
        let attempt = |contact: Arc<Contact>| {
            let (discovery, name) = (self.discovery.clone(), self.name.clone());
            let (reply, control) =
                (ask(contact.clone()), Arc::new(Self { discovery, name, contact }));
            async move { Ok(Reply { body: reply.await?, control }) }
        };
        match lookup {
            Lookup::Never => attempt(self.contact.clone()).await,
            _ => self.discovery.reach(&self.name, lookup, attempt).await,
        }
    }
}

impl Control for PeerControl {
    fn address(&self) -> (&str, u16) {
        (&self.contact.host, self.contact.port)
    }

    fn describe(
        &self,
        lookup: Lookup,
        buffers_from: Option<u64>,
    ) -> BoxFuture<'_, Result<Reply<Descriptor>>> {
        let config = &self.discovery.node.config;
        Box::pin(self.request(lookup, move |contact| async move {
            let Some(from) = buffers_from else {
                return Ok(control::describe(config, contact).await?.0);
            };
            parse(
                &control::ask(config, &contact, Kind::Metadata, json!({BUFFERS_FROM_KEY: from}))
                    .await?
                    .0,
            )
        }))
    }

    fn handshake(&self, lookup: Lookup, message: Value) -> BoxFuture<'_, Result<Reply<Value>>> {
        let config = &self.discovery.node.config;
        Box::pin(self.request(lookup, move |contact| {
            let message = message.clone();
            async move { parse(&control::ask(config, &contact, Kind::Connection, message).await?.0) }
        }))
    }
}
