//! Mooncake's control protocol: descriptors, RDMA handshakes, notifications and probes, one on each
//! connection.

pub(crate) mod client;
pub(crate) mod descriptor;
mod inbox;
pub(crate) mod server;

pub(crate) use descriptor::{Descriptor, Identity};
pub(crate) use inbox::Inbox;
pub use inbox::Notification;

use crate::{
    Error, ErrorKind, Result,
    access::{Pass, check_reply},
    runtime::net,
};
use kvferry_core::frame::control::{Kind, PREFIX_LEN, Prefix};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{io, net::TcpStream};

/// The body of a notification, and of its receipt.
#[derive(Serialize, Deserialize)]
struct NotifyBody {
    name: String,
    /// In a receipt, empty if the notification was refused.
    notify_msg: String,
}

/// The part of a request that names the engine it is meant for. A record in a metadata service can
/// outlive its engine, and another may have the port by then.
#[derive(Deserialize)]
struct Addressed {
    kvferry_to: String,
}

/// The part of a request for a descriptor that asks for the buffers from an address on.
#[derive(Deserialize)]
struct Paged {
    kvferry_from: u64,
}

fn encode(kind: Kind, body: &impl Serialize, frame_len_max: u64) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(body).map_err(Error::invalid)?;
    let prefix = Prefix { kind, body_len: body.len() as u64 }.encode(frame_len_max);
    let prefix = prefix.map_err(|e| Error::invalid(format!("{e} (MC_HANDSHAKE_MAX_LENGTH)")))?;
    Ok([&prefix[..], &body].concat())
}

/// The kind and the body of the next frame.
async fn receive(stream: &TcpStream, pass: &Pass, frame_len_max: u64) -> Result<(Kind, Vec<u8>)> {
    let len = net::read_array(stream).await.map_err(broken)?;
    check_reply(&len)?;
    let [kind] = net::read_array(stream).await.map_err(broken)?;
    let mut head = [kind; PREFIX_LEN];
    head[..len.len()].copy_from_slice(&len);
    let prefix = Prefix::decode(&head, frame_len_max).map_err(malformed)?;
    let mut frame = head.to_vec();
    net::read(stream, prefix.body_len, &mut frame).await.map_err(broken)?;
    if !pass.confirm(stream, &frame).await.map_err(broken)? {
        return Err(Error::new(ErrorKind::Denied, "a control message was changed on its way"));
    }
    frame.drain(..PREFIX_LEN);
    Ok((prefix.kind, frame))
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(malformed)
}

fn broken(error: io::Error) -> Error {
    Error::os(ErrorKind::Unreachable, "the control connection broke", error)
}

pub(crate) fn malformed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer's control message is unusable: {error}"))
}
