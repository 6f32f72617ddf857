//! The segment descriptor, by which an engine says how to reach its memory. The format is
//! Mooncake's, and all that kvferry adds lies under one key.

use alloc::{string::String, vec::Vec};
use kvferry_core::address::{RemoteAddr, Span};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// An engine's descriptor. The fields have the names of Mooncake's keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Descriptor {
    /// The engine's name.
    pub name: String,
    /// The one transport that Mooncake peers are to use.
    pub protocol: String,
    /// As many of the engine's regions as fit.
    pub buffers: Vec<ListedBuffer>,
    /// The host of its data port. Empty for the host that was dialled.
    pub tcp_data_host: String,
    /// Its data port.
    pub tcp_data_port: u16,
    /// The latest version of Mooncake's data protocol that it serves.
    pub tcp_proto_version: u32,
    /// Its NICs. Left unparsed, since each of Mooncake's transports has its own form.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub devices: Value,
    /// Which of its NICs suit which memory. Left unparsed, as `devices` is.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub priority_matrix: Value,
    /// If not empty, this replaces `name` in RDMA handshakes.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rdma_server_name: String,
    /// The keys of the engine and of each transport. `None` for Mooncake, which ignores it.
    pub kvferry: Option<Map<String, Value>>,
}

/// A region in a [`Descriptor`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListedBuffer {
    /// Its location if it has keys, and otherwise the engine's name.
    pub name: String,
    /// Where it starts.
    pub addr: u64,
    /// Its length in bytes.
    pub length: u64,
    /// For each NIC, the key that peers need.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rkey: Vec<u64>,
    /// For each NIC, the key of local use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lkey: Vec<u64>,
}

/// What a transport is asked to put into this engine's [`Descriptor`].
#[derive(Clone, Copy, Debug)]
pub struct DescriptorRequest<'a> {
    /// Whether it goes where peers that lack the engine's token can read it.
    pub must_hide_secrets: bool,
    /// The regions to list, the oldest first. Empty with `buffers_from`.
    pub regions: &'a [Span],
    /// Lists the buffers by address instead, from this one on.
    pub buffers_from: Option<u64>,
    /// How many bytes of JSON the buffers and the NICs may take.
    pub room: u64,
}

impl ListedBuffer {
    /// The length of its JSON, less its name and its keys.
    pub const BARE_LEN_MAX: u64 = 72;
}

impl Descriptor {
    /// What a transport has put under `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.kvferry.as_ref()?.get(key)
    }

    /// Puts `value` under a key of the transport's own.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.kvferry.get_or_insert_default().insert(key.into(), value.into());
    }

    /// Whether there is a list under `key`, with `version` in it.
    pub fn has_version(&self, key: &str, version: u64) -> bool {
        self.get(key).and_then(Value::as_array).is_some_and(|all| all.contains(&version.into()))
    }

    /// The random number that tells a kvferry engine from any that has its ports later. `None` for
    /// Mooncake.
    pub fn instance(&self) -> Option<u64> {
        self.kvferry.is_some().then(|| self.get("instance").and_then(Value::as_u64).unwrap_or(0))
    }

    /// Whether the engine admits peers by a token.
    pub fn has_token(&self) -> bool {
        self.get("token") == Some(&Value::Bool(true))
    }

    /// Where the earliest of the engine's regions starts.
    pub fn first_buffer(&self) -> Option<RemoteAddr> {
        self.buffers.first().map(|buffer| RemoteAddr(buffer.addr))
    }

    /// Drops the buffers that an initiator has no use for, since the list can take a megabyte.
    pub fn abridge(&mut self) {
        // A kvferry peer can be asked for its keys, but Mooncake's are only here.
        if self.kvferry.is_some() || self.buffers.iter().all(|buffer| buffer.rkey.is_empty()) {
            self.buffers.truncate(1);
            self.buffers.shrink_to_fit();
        }
    }
}

/// The length of `value` as JSON.
pub fn json_len(value: &impl Serialize) -> u64 {
    serde_json::to_vec(value).map_or(0, |json| json.len() as u64)
}
