//! Mooncake's control protocol, and its client: descriptors, handshakes, notifications and probes,
//! one on each connection.

use crate::config::Config;
use kvferry_core::{
    access::Purpose,
    frame::control::{Kind, PREFIX_LEN, Prefix},
};
use kvferry_hal::{Descriptor, Error, ErrorKind, Result};
use kvferry_os::{
    access::{self, Admitted, check_reply},
    net,
    socket::Stream,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    sync::Arc,
};

/// The key of a request that names the engine it is meant for. A record in a metadata service can
/// outlive its engine, and another may have the port by then.
const ADDRESSEE_KEY: &str = "kvferry_to";
/// The key of a request for a descriptor that asks for the buffers from an address on.
pub(crate) const BUFFERS_FROM_KEY: &str = "kvferry_from";

/// Where a peer is.
#[derive(Default)]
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

/// The body of a notification, and of its receipt.
#[derive(Serialize, Deserialize)]
pub(crate) struct NotifyBody {
    pub(crate) name: String,
    /// In a receipt, empty if the notification was refused.
    pub(crate) notify_msg: String,
}

impl Contact {
    pub(crate) fn is_same_engine(&self, other: &Self) -> bool {
        // Mooncake changes its buffers and a timestamp while it runs.
        let is_alike = |(ours, theirs): (&Descriptor, &Descriptor)| {
            (&ours.tcp_data_host, ours.tcp_data_port, &ours.kvferry)
                == (&theirs.tcp_data_host, theirs.tcp_data_port, &theirs.kvferry)
        };
        (&self.host, self.port) == (&other.host, other.port)
            && self.descriptor.iter().zip(&other.descriptor).all(is_alike)
    }
}

/// The peer's descriptor, and where it came from unless that was a metadata service.
pub(crate) async fn describe(
    config: &Config,
    peer: Arc<Contact>,
) -> Result<(Descriptor, Option<SocketAddr>)> {
    if let Some(descriptor) = published_descriptor(config, &peer).await? {
        return Ok((descriptor, None));
    }
    let (reply, address) = ask(config, &peer, Kind::Metadata, json!({})).await?;
    let cause = "the peer keeps its descriptor in a metadata service; use that service too";
    let missing = || Error::new(ErrorKind::Unsupported, cause);
    Ok((parse::<Option<Descriptor>>(&reply)?.ok_or_else(missing)?, Some(address)))
}

/// Others may be able to write the metadata service. So under a token the peer itself is asked,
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
    parse::<Value>(&ask(config, &peer, Kind::Probe, json!({})).await?.0).map(drop)
}

pub(crate) async fn notify(
    config: &Config,
    peer: Arc<Contact>,
    name: &str,
    text: &str,
) -> Result<()> {
    let body = json!(NotifyBody { name: name.into(), notify_msg: text.into() });
    let receipt: NotifyBody = parse(&ask(config, &peer, Kind::Notify, body).await?.0)?;
    if receipt.notify_msg.is_empty() {
        return Err(Error::new(ErrorKind::Refused, "the peer has too many unread notifications"));
    }
    Ok(())
}

pub(crate) async fn connect(config: &Config, peer: &Contact) -> Result<Stream> {
    let addresses = net::resolve(&peer.host, peer.port).await?;
    net::first_to_answer(addresses, config.connect_timeout, net::connect).await
}

/// The body of the reply, and the address that gave it. The connection closes at once, because a
/// Mooncake peer serves no other until then.
pub(crate) async fn ask(
    config: &Config,
    peer: &Contact,
    kind: Kind,
    mut body: Value,
) -> Result<(Vec<u8>, SocketAddr)> {
    if let (Some(name), Some(fields)) = (&peer.name, body.as_object_mut()) {
        fields.insert(ADDRESSEE_KEY.into(), json!(name));
    }
    let request = encode(kind, &body, config.frame_len_max)?;
    let (stream, access) = (connect(config, peer).await?, config.access());
    let address = stream.peer_addr().map_err(broken)?;
    let exchange = async |stream: Stream, admitted: Admitted| {
        admitted.send(&stream, request.clone()).await.map_err(broken)?;
        receive(&stream, &admitted, config.frame_len_max).await
    };
    let with_token = async |stream: Stream| {
        let admitted = access::enter(&stream, &access, Purpose::Control).await?;
        exchange(stream, admitted).await
    };
    let outcome = if access.trusts(address.ip()) {
        // The peer may be Mooncake, which would take the token's handshake for a broken request.
        match exchange(stream, Admitted::PLAIN).await {
            Err(error) if error.kind() == ErrorKind::Denied && access.token.is_some() => {
                with_token(connect(config, peer).await?).await
            }
            outcome => outcome,
        }
    } else {
        with_token(stream).await
    };
    match outcome.map_err(|error| explain(error, peer))? {
        (reply_kind, reply) if reply_kind == kind => Ok((reply, address)),
        _ => Err(Error::malformed("it answers another request")),
    }
}

/// Adds a hint for a peer from a metadata service: an engine closes the connection with no reply if
/// the request is meant for another.
fn explain(error: Error, peer: &Contact) -> Error {
    match error.kind() {
        ErrorKind::Unreachable if peer.name.is_some() => {
            error.with_hint("another engine may have its port or its name now")
        }
        _ => error,
    }
}

pub(crate) fn encode(kind: Kind, body: &impl Serialize, frame_len_max: u64) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(body).map_err(Error::invalid)?;
    let prefix = Prefix { kind, body_len: body.len() as u64 }.encode(frame_len_max);
    let prefix = prefix.map_err(|e| Error::invalid(format!("{e} (MC_HANDSHAKE_MAX_LENGTH)")))?;
    Ok([&prefix[..], &body].concat())
}

/// The kind and the body of the next frame.
pub(crate) async fn receive(
    stream: &TcpStream,
    admitted: &Admitted,
    frame_len_max: u64,
) -> Result<(Kind, Vec<u8>)> {
    let len = net::read_array(stream).await.map_err(broken)?;
    check_reply(&len)?;
    let [kind] = net::read_array(stream).await.map_err(broken)?;
    let mut head = [kind; PREFIX_LEN];
    head[..len.len()].copy_from_slice(&len);
    let prefix = Prefix::decode(&head, frame_len_max).map_err(Error::malformed)?;
    let mut frame = head.to_vec();
    net::read(stream, prefix.body_len, &mut frame).await.map_err(broken)?;
    if !admitted.confirm(stream, &frame).await.map_err(broken)? {
        return Err(Error::new(ErrorKind::Denied, "a control message was changed on its way"));
    }
    frame.drain(..PREFIX_LEN);
    Ok((prefix.kind, frame))
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(Error::malformed)
}

pub(crate) fn broken(error: io::Error) -> Error {
    Error::os(ErrorKind::Unreachable, "the control connection broke", error)
}
