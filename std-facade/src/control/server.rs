//! Answering on the control port.

use super::{
    Addressed, Descriptor, Notification, NotifyBody, Paged, broken, encode, parse, receive,
};
use crate::{
    Error, ErrorKind, Result,
    access::{self, Pass},
    fabric,
    listen::{self, Arrival},
    node::Node,
    runtime,
};
use kvferry_core::{access::Purpose, frame::control::Kind};
use kvferry_hal_tcp::socket::Stream;
use serde::de::IgnoredAny;
use serde_json::json;
use std::{
    net::TcpStream,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

pub(crate) const CONNECTION_COUNT_MAX: usize = 1024;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) async fn serve(node: Arc<Node>, stream: Stream, arrival: Arrival) {
    let (peer, access) = (arrival.peer, node.config.access());
    let open = async |origin| access::admit(&stream, &access, origin, Purpose::Control).await;
    let Some(pass) = arrival.admit((&stream, &access), EXCHANGE_TIMEOUT, open).await else {
        return;
    };
    match runtime::within(EXCHANGE_TIMEOUT, exchange(&node, &stream, &pass)).await {
        Some(Ok(())) => {}
        Some(Err(error)) => log::info!("dropped the control connection of {peer}: {error}"),
        None => log::info!("dropped the control connection of {peer}, which is silent"),
    }
}

async fn exchange(node: &Node, stream: &TcpStream, pass: &Pass) -> Result<()> {
    let (kind, request) = receive(stream, pass, node.config.frame_len_max).await?;
    // Mooncake sends its own descriptor as it asks for ours.
    if kind == Kind::Metadata
        && parse(&request).is_ok_and(|theirs: Descriptor| theirs.is_of_old_mooncake())
        && stream.peer_addr().is_ok_and(|peer| listen::is_our_ip(peer.ip()))
    {
        node.has_old_local_mooncake.store(true, Ordering::Relaxed);
    }
    pass.send(stream, reply(node, kind, &request).await?).await.map_err(broken)
}

async fn reply(node: &Node, kind: Kind, request: &[u8]) -> Result<Vec<u8>> {
    let len_max = node.config.frame_len_max;
    parse::<IgnoredAny>(request)?;
    if node.is_displaced.load(Ordering::Relaxed) {
        return Err(Error::new(ErrorKind::Refused, "another engine has our name"));
    }
    if let Ok(Addressed { kvferry_to: name }) = parse(request)
        && name != node.identity.name
    {
        return Err(Error::new(ErrorKind::Refused, format!("its request is for {name:?}")));
    }
    match kind {
        Kind::Metadata => {
            let from = parse(request).ok().map(|Paged { kvferry_from }| kvferry_from);
            encode(kind, &Descriptor::new(&node.identity, &node.registry, from, len_max), len_max)
        }
        Kind::Notify => {
            let NotifyBody { name, notify_msg: message } = parse(request)?;
            let receipt =
                if node.inbox.push(Notification { name, message }) { "success" } else { "" };
            encode(kind, &NotifyBody { name: String::new(), notify_msg: receipt.into() }, len_max)
        }
        Kind::Probe => encode(kind, &json!({"status": "success"}), len_max),
        Kind::Connection => encode(kind, &fabric::answer(node, request).await?, len_max),
    }
}
