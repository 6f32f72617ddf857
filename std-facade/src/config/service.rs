//! The settings for a metadata service.

use super::Environment;
use kvferry_hal::{Error, Result};
use kvferry_metadata::Login;
use std::path::PathBuf;

/// Holds passwords, and so does not print.
#[derive(Clone)]
pub(crate) struct ServiceSettings {
    pub(crate) cluster: Option<String>,
    /// The cluster name of the store's masters.
    pub(crate) store_cluster: Option<String>,
    /// The host to list this engine under.
    pub(crate) host: Option<String>,
    /// Whether the engine's name gives its host and port, as in Mooncake's early releases.
    pub(crate) is_name_an_address: bool,
    /// Without the token, which a program may set later.
    pub(super) login: Login,
}

impl ServiceSettings {
    pub(super) fn read(env: Environment<'_>) -> Result<Self> {
        let path = |name| env.text(name).map(PathBuf::from);
        let identity = match (path("KVFERRY_METADATA_CERT"), path("KVFERRY_METADATA_KEY")) {
            (None, Some(_)) => {
                return Err(Error::invalid("KVFERRY_METADATA_KEY needs KVFERRY_METADATA_CERT"));
            }
            // One file may hold both the certificate and its key.
            (certificate, key) => certificate.clone().zip(key.or(certificate)),
        };
        let database = env.get("MC_REDIS_DB_INDEX", "a database number", |text| text.parse().ok());
        Ok(Self {
            cluster: env.text("MC_METADATA_CLUSTER_ID"),
            store_cluster: env.text("MC_STORE_CLUSTER_ID"),
            host: env.text("MC_TCP_BIND_ADDRESS"),
            is_name_an_address: env.is_set("MC_LEGACY_RPC_PORT_BINDING"),
            login: Login {
                username: env.text("KVFERRY_METADATA_USERNAME"),
                password: env.text("KVFERRY_METADATA_PASSWORD"),
                redis_username: env.text("MC_REDIS_USERNAME"),
                redis_password: env.text("MC_REDIS_PASSWORD"),
                redis_database: database?.unwrap_or(0),
                authorities: path("KVFERRY_METADATA_CA"),
                identity,
                token: None,
            },
        })
    }
}
