//! Asking a peer's control port.

use super::{Descriptor, NotifyBody, broken, encode, malformed, parse, receive};
use crate::{
    Config, Error, ErrorKind, Result,
    access::{self, Pass},
    discovery::Contact,
    runtime::net,
};
use kvferry_core::{access::Purpose, frame::control::Kind};
use kvferry_hal_tcp::socket::Stream;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use std::{net::SocketAddr, sync::Arc};

/// The peer's descriptor, and the addresses of its data port.
pub(crate) async fn describe(
    config: &Config,
    peer: Arc<Contact>,
) -> Result<(Descriptor, Vec<SocketAddr>)> {
    let (descriptor, dialled) = match published_descriptor(config, &peer).await? {
        Some(descriptor) => (descriptor, None),
        None => {
            let (descriptor, dialled) = ask(config, &peer, Kind::Metadata, json!({})).await?;
            let cause = "the peer keeps its descriptor in a metadata service; use that service too";
            let missing = || Error::new(ErrorKind::Unsupported, cause);
            (Option::<Descriptor>::ok_or_else(descriptor, missing)?, Some(dialled))
        }
    };
    let host = match descriptor.tcp_data_host.trim_matches(['[', ']']) {
        host if host.is_empty() || peer.is_self => &peer.host,
        host => host,
    };
    let addresses = match dialled.filter(|_| host == peer.host) {
        Some(mut address) => {
            address.set_port(descriptor.tcp_data_port);
            vec![address]
        }
        None => net::resolve(host, descriptor.tcp_data_port).await?,
    };
    Ok((descriptor, addresses))
}

/// Others may be able to write the metadata service. So under a token a peer's own word counts,
/// unless it has no token and we trust its address.
async fn published_descriptor(config: &Config, peer: &Contact) -> Result<Option<Descriptor>> {
    let is_believed = match &peer.descriptor {
        Some(descriptor) if config.token.is_some() => {
            let is_trusted = |address: &SocketAddr| config.trusted_networks.contains(address.ip());
            !descriptor.has_token() && net::resolve(&peer.host, 0).await?.iter().any(is_trusted)
        }
        _ => true,
    };
    Ok(peer.descriptor.clone().filter(|_| is_believed))
}

pub(crate) async fn probe(config: &Config, peer: Arc<Contact>) -> Result<()> {
    ask::<IgnoredAny>(config, &peer, Kind::Probe, json!({})).await.map(drop)
}

pub(crate) async fn notify(
    config: &Config,
    peer: Arc<Contact>,
    name: &str,
    text: &str,
) -> Result<()> {
    let body = json!(NotifyBody { name: name.into(), notify_msg: text.into() });
    let (receipt, _) = ask::<NotifyBody>(config, &peer, Kind::Notify, body).await?;
    if receipt.notify_msg.is_empty() {
        return Err(Error::new(ErrorKind::Refused, "the peer has too many unread notifications"));
    }
    Ok(())
}

pub(crate) async fn connect(config: &Config, peer: &Contact) -> Result<Stream> {
    let addresses = net::resolve(&peer.host, peer.port).await?;
    net::first_to_answer(addresses, config.connect_timeout, net::connect).await
}

/// The reply, and the address that gave it. The connection closes at once, because a Mooncake peer
/// serves no other until then.
pub(crate) async fn ask<T: DeserializeOwned>(
    config: &Config,
    peer: &Contact,
    kind: Kind,
    mut body: Value,
) -> Result<(T, SocketAddr)> {
    if let Some(name) = &peer.name {
        body["kvferry_to"] = json!(name);
    }
    let request = encode(kind, &body, config.frame_len_max)?;
    let (stream, access) = (connect(config, peer).await?, config.access());
    let address = stream.peer_addr().map_err(broken)?;
    let exchange = async |stream: Stream, pass: Pass| {
        pass.send(&stream, request.clone()).await.map_err(broken)?;
        receive(&stream, &pass, config.frame_len_max).await
    };
    let with_token = async |stream: Stream| {
        let pass = access::enter(&stream, &access, Purpose::Control).await?;
        exchange(stream, pass).await
    };
    let outcome = if access.trusts(address.ip()) {
        // The peer may be Mooncake, which would take the token's handshake for a broken request.
        match exchange(stream, Pass::PLAIN).await {
            Err(error) if error.kind() == ErrorKind::Denied && access.token.is_some() => {
                with_token(connect(config, peer).await?).await
            }
            outcome => outcome,
        }
    } else {
        with_token(stream).await
    };
    match outcome.map_err(|error| explain(error, peer))? {
        (reply_kind, reply) if reply_kind == kind => Ok((parse(&reply)?, address)),
        _ => Err(malformed("it answers another request")),
    }
}

/// An engine hangs up without a word on a request that is meant for another.
fn explain(error: Error, peer: &Contact) -> Error {
    match error.kind() {
        ErrorKind::Unreachable if peer.name.is_some() => {
            error.with_hint("another engine may have its port or its name now")
        }
        _ => error,
    }
}
