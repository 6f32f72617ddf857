//! Mooncake's control protocol: descriptors, notifications and probes, one on each connection.

pub(crate) mod client;
mod descriptor;
mod inbox;
pub(crate) mod server;

pub(crate) use descriptor::{Descriptor, Identity};
pub(crate) use inbox::Inbox;
pub use inbox::Notification;

use crate::{Error, ErrorKind, Result, runtime::net};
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

fn encode(kind: Kind, body: &impl Serialize, frame_len_max: u64) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(body).map_err(Error::invalid)?;
    let prefix = Prefix { kind, body_len: body.len() as u64 }.encode(frame_len_max);
    let prefix = prefix.map_err(|e| Error::invalid(format!("{e} (MC_HANDSHAKE_MAX_LENGTH)")))?;
    Ok([&prefix[..], &body].concat())
}

async fn receive(stream: &TcpStream, frame_len_max: u64) -> Result<(Kind, Vec<u8>)> {
    let mut prefix = [0; PREFIX_LEN];
    prefix.copy_from_slice(&net::read(stream, PREFIX_LEN as u64).await.map_err(broken)?);
    let prefix = Prefix::decode(&prefix, frame_len_max).map_err(malformed)?;
    Ok((prefix.kind, net::read(stream, prefix.body_len).await.map_err(broken)?))
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(malformed)
}

fn broken(error: io::Error) -> Error {
    Error::os(ErrorKind::Unreachable, "the control connection broke", error)
}

fn malformed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer's control message is unusable: {error}"))
}
