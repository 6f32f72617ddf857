//! The segment descriptor, by which an engine says how to reach its memory.

use crate::{
    Error, ErrorKind, RemoteAddr, Result, Span, fabric, memory::Registry, per_process::PerProcess,
};
use kvferry_core::frame::native;
use kvferry_hal_tcp::Dialect;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::hash::{BuildHasher, RandomState};

/// Room for all of a descriptor but its buffers. Names have at most 512 bytes.
const FIXED_PART_LEN_MAX: u64 = 4096;
/// The JSON of one buffer, less its name and its keys.
pub(crate) const BUFFER_LEN_MAX: u64 = 72;

static PROCESS: PerProcess<u64> =
    PerProcess::new(|| RandomState::new().hash_one(std::process::id()));

/// What an engine says of itself.
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) control_port: u16,
    /// Empty if peers should use the host that they dialled.
    pub(crate) data_host: String,
    /// Whether that is none of this host's addresses, and so may not lead back here.
    pub(crate) is_behind_nat: bool,
    pub(crate) data_port: u16,
    /// Random, so that it tells this engine from any that has its ports later.
    pub(crate) instance: u64,
    pub(crate) has_token: bool,
    pub(crate) same_host: Option<Value>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Descriptor {
    pub(crate) name: String,
    pub(crate) protocol: String,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) tcp_data_host: String,
    pub(crate) tcp_data_port: u16,
    tcp_proto_version: u32,
    /// Left unparsed, since Mooncake's other transports have their own forms of these two.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub(crate) devices: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub(crate) priority_matrix: Value,
    /// If it is not empty, it stands for `name` in RDMA handshakes.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) rdma_server_name: String,
    /// Mooncake ignores keys that it does not know.
    pub(crate) kvferry: Option<Extension>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Buffer {
    /// For RDMA its location, and otherwise the segment's name.
    pub(crate) name: String,
    pub(crate) addr: u64,
    pub(crate) length: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) rkey: Vec<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) lkey: Vec<u64>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extension {
    /// The versions of our data protocol that the engine serves.
    versions: Vec<u64>,
    pub(crate) instance: u64,
    /// Random, and the same for all engines of one process.
    process: u64,
    /// Whether it has a token.
    token: bool,
    /// Left unparsed, so that a later form of it costs only the same-host path.
    #[serde(skip_serializing_if = "Option::is_none")]
    same_host: Option<Value>,
    /// The versions of our additions to the RDMA handshake that it serves.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) rdma_versions: Vec<u64>,
    /// The versions of its desk, if it can have device memory.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    desk_versions: Vec<u64>,
    /// If buffers were asked for by address and some did not fit, where those start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) next_buffer: Option<u64>,
}

impl Descriptor {
    /// Lists only as many regions as fit a frame. Over TCP the others are reachable all the same,
    /// since the target checks each range and no initiator does. Over RDMA, kvferry asks for them
    /// `from` an address on.
    pub(crate) fn new(
        identity: &Identity,
        registry: &Registry,
        from: Option<u64>,
        frame_len_max: u64,
    ) -> Self {
        let name = &identity.name;
        let mut descriptor = Self {
            name: name.clone(),
            protocol: "tcp".into(),
            tcp_data_host: identity.data_host.clone(),
            tcp_data_port: identity.data_port,
            tcp_proto_version: 2,
            kvferry: Some(Extension {
                versions: vec![native::VERSION],
                instance: identity.instance,
                process: *PROCESS,
                token: identity.has_token,
                same_host: identity.same_host.clone(),
                desk_versions: Vec::from_iter(
                    registry.devices.is_on().then_some(native::DESK_VERSION),
                ),
                ..Extension::default()
            }),
            ..Self::default()
        };
        let room = frame_len_max - FIXED_PART_LEN_MAX;
        if registry.fabric.is_on() {
            fabric::describe(&mut descriptor, registry, from, room);
        } else {
            let count_max = room / (BUFFER_LEN_MAX + json_len(name));
            let spans = registry.oldest(count_max.try_into().unwrap_or(usize::MAX));
            let list = |span: Span| Buffer {
                name: name.clone(),
                addr: span.start,
                length: span.len,
                ..Buffer::default()
            };
            descriptor.buffers = spans.map(list).collect();
        }
        descriptor
    }

    /// For a metadata service, whose readers need not have the token.
    pub(crate) fn public(mut self) -> Self {
        if let Some(ours) = self.kvferry.as_mut().filter(|ours| ours.token) {
            ours.same_host = None;
        }
        self
    }

    pub(crate) fn same_host(&self) -> Option<&Value> {
        self.kvferry.as_ref()?.same_host.as_ref()
    }

    /// Without the buffers that an initiator has no use for.
    pub(crate) fn abridged(mut self) -> Self {
        // Only from Mooncake's records can its keys be had.
        if self.is_of_kvferry() || self.protocol != "rdma" {
            self.buffers.truncate(1);
            self.buffers.shrink_to_fit();
        }
        self
    }

    pub(crate) fn is_of_kvferry(&self) -> bool {
        self.kvferry.is_some()
    }

    /// Whether its engine speaks only version 1 over TCP.
    pub(crate) fn is_of_old_mooncake(&self) -> bool {
        self.protocol == "tcp" && self.tcp_proto_version < 2
    }

    pub(crate) fn is_of_this_process(&self) -> bool {
        self.kvferry.as_ref().is_some_and(|it| it.process == *PROCESS)
    }

    pub(crate) fn has_token(&self) -> bool {
        self.kvferry.as_ref().is_some_and(|it| it.token)
    }

    pub(crate) fn has_desk(&self) -> bool {
        self.kvferry.as_ref().is_some_and(|it| it.desk_versions.contains(&native::DESK_VERSION))
    }

    pub(crate) fn is_of_same_engine(&self, other: &Self) -> bool {
        (&self.tcp_data_host, self.tcp_data_port, &self.kvferry)
            == (&other.tcp_data_host, other.tcp_data_port, &other.kvferry)
    }

    pub(crate) fn first_buffer(&self) -> Option<RemoteAddr> {
        self.buffers.first().map(|buffer| RemoteAddr(buffer.addr))
    }

    /// The best protocol that both ends speak. Only our own can follow a token's handshake.
    pub(crate) fn dialect(&self, force_mooncake_v1: bool) -> Result<Dialect> {
        let unsupported = |message| Err(Error::new(ErrorKind::Unsupported, message));
        match &self.kvferry {
            None if self.protocol == "rdma" => unsupported(
                "the peer offers only RDMA; give this engine a NIC and the protocol \"rdma\", \
                 or start the peer with MC_FORCE_TCP=1"
                    .into(),
            ),
            None if self.protocol == "ascend" => unsupported(
                "the peer is Mooncake on Ascend, whose transport only Mooncake speaks; \
                 both ends must run kvferry"
                    .into(),
            ),
            None if self.protocol != "tcp" => unsupported(format!(
                "the peer offers {:?} and not TCP; start it with MC_FORCE_TCP=1",
                self.protocol
            )),
            _ if self.tcp_data_port == 0 => {
                unsupported("the peer names no data port; it needs Mooncake 0.3.5 or later".into())
            }
            Some(ours)
                if ours.versions.contains(&native::VERSION)
                    && (ours.token || !force_mooncake_v1) =>
            {
                Ok(Dialect::Native { instance: ours.instance })
            }
            _ if self.has_token() => unsupported(
                "the peer has another version of the protocol; run one release at both ends".into(),
            ),
            _ if self.tcp_proto_version >= 2 && !force_mooncake_v1 => Ok(Dialect::MooncakeV2),
            _ => Ok(Dialect::MooncakeV1 { readable: self.first_buffer() }),
        }
    }
}

pub(crate) fn json_len(value: &impl Serialize) -> u64 {
    serde_json::to_vec(value).map_or(0, |json| json.len() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dialect(more_fields: &str) -> Result<Dialect> {
        let json = format!(r#"{{"protocol":"tcp","tcp_data_port":1{more_fields}}}"#);
        serde_json::from_str::<Descriptor>(&json).unwrap().dialect(false)
    }

    #[test]
    fn best_common_dialect_is_chosen() {
        let readable = Some(RemoteAddr(u64::MAX - 1));
        for (fields, expected) in [
            (r#","buffers":[{"addr":18446744073709551614}]"#, Dialect::MooncakeV1 { readable }),
            (r#","tcp_proto_version":3,"unknown":[]"#, Dialect::MooncakeV2),
            (r#","tcp_proto_version":2,"kvferry":{"versions":[9]}"#, Dialect::MooncakeV2),
            (r#","kvferry":{"versions":[2,9],"instance":7}"#, Dialect::Native { instance: 7 }),
        ] {
            assert_eq!(dialect(fields), Ok(expected), "{fields}");
        }
    }
}
