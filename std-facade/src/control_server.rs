//! Answering on the control port.

use crate::{
    control::{NotifyBody, broken, encode, parse, receive},
    inbox::Notification,
    node::{Audience, Node},
};
use kvferry_core::{access::Purpose, frame::control::Kind};
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_os::{
    access::{self, Admitted},
    executor::{self, Workers},
    listener::{Arrival, Listener},
    socket::Stream,
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{net::TcpStream, sync::Arc, time::Duration};

const CONNECTION_COUNT_MAX: usize = 1024;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

/// What kvferry adds to any request. The rest may be a megabyte, and is skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Additions {
    /// The engine that the request is meant for.
    kvferry_to: Option<String>,
    /// Asks for a descriptor's buffers from this address on.
    kvferry_from: Option<u64>,
}

pub(crate) fn start(node: Arc<Node>, listener: Listener, workers: &Arc<Workers>) {
    let serve = move |stream, arrival| serve(node.clone(), stream, arrival);
    workers.spawn(listener.accept_forever(workers.clone(), CONNECTION_COUNT_MAX, serve));
}

async fn serve(node: Arc<Node>, stream: Stream, arrival: Arrival) {
    let (peer, access) = (arrival.peer, node.config.access());
    let open = async |origin| access::admit(&stream, &access, origin, Purpose::Control).await;
    let Some(admitted) = arrival.admit((&stream, &access), EXCHANGE_TIMEOUT, open).await else {
        return;
    };
    match executor::within(EXCHANGE_TIMEOUT, exchange(&node, &stream, &admitted)).await {
        Some(Ok(())) => {}
        Some(Err(error)) => log::info!("dropped the control connection of {peer}: {error}"),
        None => log::info!("dropped the control connection of {peer}, which is silent"),
    }
}

async fn exchange(node: &Node, stream: &TcpStream, admitted: &Admitted) -> Result<()> {
    let (kind, request) = receive(stream, admitted, node.config.frame_len_max).await?;
    if kind == Kind::Metadata
        && let (Ok(theirs), Ok(address)) = (parse(&request), stream.peer_addr())
    {
        node.transports
            .all()
            .for_each(|transport| transport.handle_peer_descriptor(&theirs, address.ip()));
    }
    admitted.send(stream, reply(node, kind, &request).await?).await.map_err(broken)
}

async fn reply(node: &Node, kind: Kind, request: &[u8]) -> Result<Vec<u8>> {
    let len_max = node.config.frame_len_max;
    parse::<serde::de::IgnoredAny>(request)?;
    if node.is_displaced() {
        return Err(Error::new(ErrorKind::Refused, "another engine has our name"));
    }
    let Additions { kvferry_to, kvferry_from } = parse(request).unwrap_or_default();
    if let Some(name) = kvferry_to.filter(|name| *name != node.identity.name) {
        return Err(Error::new(ErrorKind::Refused, format!("its request is for {name:?}")));
    }
    let body = match kind {
        Kind::Metadata => {
            return encode(
                kind,
                &node.descriptor(Audience::Peer { buffers_from: kvferry_from }),
                len_max,
            );
        }
        Kind::Notify => {
            let NotifyBody { name, notify_msg: message } = parse(request)?;
            let receipt =
                if node.inbox.push(Notification { name, message }) { "success" } else { "" };
            json!(NotifyBody { name: String::new(), notify_msg: receipt.into() })
        }
        Kind::Probe => json!({"status": "success"}),
        Kind::Connection => handshake(node, &parse(request)?).await?,
    };
    encode(kind, &body, len_max)
}

async fn handshake(node: &Node, request: &Value) -> Result<Value> {
    let answer = node.transports.all().find_map(|transport| transport.accept(request));
    match answer {
        Some(answer) => answer.await,
        // Mooncake takes any text under this key for a refusal.
        None => Ok(
            json!({"reply_msg": "this engine has no RDMA transport, nor another that takes this"}),
        ),
    }
}
