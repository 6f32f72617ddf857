//! Asking a peer's control port.

use super::{Descriptor, NotifyBody, broken, encode, malformed, parse, receive};
use crate::{Config, Error, ErrorKind, Result, runtime::net};
use kvferry_core::{
    frame::control::Kind,
    host::{HostName, Port},
};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use std::net::SocketAddr;

/// The peer's descriptor, and the addresses of its data port.
pub(crate) async fn describe(config: &Config, peer: &str) -> Result<(Descriptor, Vec<SocketAddr>)> {
    let (descriptor, mut dialled) =
        ask(config, peer, Kind::Metadata, &serde_json::Map::new()).await?;
    let descriptor: Descriptor = Option::ok_or_else(descriptor, || {
        let cause =
            "the peer keeps its descriptor in a metadata service; start it with P2PHANDSHAKE";
        Error::new(ErrorKind::Unsupported, cause)
    })?;
    dialled.set_port(descriptor.tcp_data_port);
    let addresses = match descriptor.tcp_data_host.trim_matches(['[', ']']) {
        host if host.is_empty() || host == parse_peer(config, peer)?.0 => vec![dialled],
        host => net::resolve(host, descriptor.tcp_data_port).await?,
    };
    Ok((descriptor, addresses))
}

pub(crate) async fn probe(config: &Config, peer: &str) -> Result<()> {
    ask::<IgnoredAny>(config, peer, Kind::Probe, &serde_json::Map::new()).await.map(drop)
}

pub(crate) async fn notify(config: &Config, peer: &str, name: &str, message: &str) -> Result<()> {
    let body = NotifyBody { name: name.into(), notify_msg: message.into() };
    let (receipt, _) = ask::<NotifyBody>(config, peer, Kind::Notify, &body).await?;
    if receipt.notify_msg.is_empty() {
        return Err(Error::new(ErrorKind::Refused, "the peer has too many unread notifications"));
    }
    Ok(())
}

/// The reply, and the address that gave it. The connection closes at once, because a Mooncake peer
/// serves no other until then.
async fn ask<T: DeserializeOwned>(
    config: &Config,
    peer: &str,
    kind: Kind,
    body: &impl Serialize,
) -> Result<(T, SocketAddr)> {
    let request = encode(kind, body, config.frame_len_max)?;
    let (host, port) = parse_peer(config, peer)?;
    let addresses = net::resolve(host, port).await?;
    let stream = net::first_to_answer(addresses, config.connect_timeout, net::connect).await?;
    let address = stream.peer_addr().map_err(broken)?;
    net::write(&stream, &request).await.map_err(broken)?;
    match receive(&stream, config.frame_len_max).await? {
        (reply_kind, reply) if reply_kind == kind => Ok((parse(&reply)?, address)),
        _ => Err(malformed("it answers another request")),
    }
}

fn parse_peer<'a>(config: &Config, peer: &'a str) -> Result<(&'a str, u16)> {
    let name = HostName::parse(peer).map_err(Error::invalid)?;
    match name.port {
        Port::Number(port) => Ok((name.host, port)),
        Port::Absent => Ok((name.host, config.peer_port_default)),
        Port::Malformed => Err(Error::invalid("the port must be a number below 65536")),
    }
}
