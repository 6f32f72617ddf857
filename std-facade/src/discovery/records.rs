//! Mooncake's keys and values in a metadata service.

use crate::control::Contact;
use kvferry_core::host::{HostError, NAME_LEN_MAX};
use kvferry_hal::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The name under which an engine is listed: any text, less space around it and slashes before it.
pub(crate) fn label(name: &str) -> Result<&str> {
    match name.trim().trim_start_matches('/') {
        "" => Err(Error::invalid("the name is empty")),
        _ if name.len() > NAME_LEN_MAX => Err(Error::invalid(HostError::TooLong)),
        label => Ok(label),
    }
}

/// The two keys of an engine.
#[derive(Clone)]
pub(super) struct Keys {
    pub(super) address: String,
    pub(super) descriptor: String,
}

impl Keys {
    pub(super) fn new(cluster: Option<&str>, name: &str) -> Self {
        let prefix = match cluster {
            Some(id) => format!("mooncake/{}", id.strip_suffix('/').unwrap_or(id)),
            None => "mooncake".into(),
        };
        let folder = if name.contains('/') { "" } else { "ram/" };
        Self {
            address: format!("{prefix}/rpc_meta/{name}"),
            descriptor: format!("{prefix}/{folder}{name}"),
        }
    }
}

/// Where an engine's control port is.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Address {
    #[serde(rename = "ip_or_host_name")]
    pub(super) host: String,
    #[serde(rename = "rpc_port")]
    pub(super) port: u16,
}

impl Address {
    pub(super) fn contact(&self, name: &str) -> Contact {
        let host = self.host.trim_matches(['[', ']']).into();
        Contact { host, port: self.port, name: Some(name.into()), ..Contact::default() }
    }
}

pub(super) fn parse<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T> {
    serde_json::from_slice(value).map_err(|error| {
        Error::new(ErrorKind::Protocol, format!("the record {key:?} is unusable: {error}"))
    })
}
