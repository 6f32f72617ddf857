//! What it takes to connect to a service, gathered from its URL and the settings.

use crate::{ETCD_PORT_DEFAULT, Login};
use kvferry_core::{
    host::{HostName, Port},
    metadata::{Service, ServiceKind},
};
use kvferry_hal::{Error, Result};
use kvferry_os::access::Token;
use percent_encoding::percent_decode_str;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::path::Path;

pub(super) struct Setup {
    /// Each a host and a port.
    pub(super) servers: Vec<(String, u16)>,
    pub(super) path: String,
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
    /// For an HTTP server of ours.
    pub(super) token: Option<Token>,
    pub(super) redis_database: u32,
    pub(super) tls: Option<Tls>,
    pub(super) instance: u64,
}

/// All in PEM.
pub(super) struct Tls {
    /// Who may sign the server's certificate, in place of the system's authorities.
    pub(super) authorities: Option<Vec<u8>>,
    /// Our certificate and its key.
    pub(super) identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Setup {
    pub(super) fn new(url: Service<'_>, login: &Login, instance: u64) -> Result<Self> {
        let is_redis = url.kind == ServiceKind::Redis;
        let choose = |in_url: &str, ours: &Option<String>, for_redis: &Option<String>| {
            let in_url = percent_decode_str(in_url).decode_utf8_lossy().into_owned();
            let for_redis = for_redis.clone().filter(|_| is_redis);
            Some(in_url).filter(|text| !text.is_empty()).or(ours.clone()).or(for_redis)
        };
        let redis_database = match url.path.trim_matches('/') {
            number if is_redis && !number.is_empty() => number
                .parse()
                .map_err(|_| Error::invalid("the path of a Redis URL must be a database number"))?,
            _ => login.redis_database,
        };
        // As with etcd's own tools, a certificate is enough to ask for TLS.
        let has_files = login.authorities.is_some() || login.identity.is_some();
        let is_tls = url.is_tls || url.kind == ServiceKind::Etcd && has_files;
        let with_port = |server: HostName<'_>| match (server.port, url.kind) {
            (Port::Number(port), _) => port,
            (_, ServiceKind::Etcd) => ETCD_PORT_DEFAULT,
            (_, ServiceKind::Redis) => 6379,
            _ if is_tls => 443,
            _ => 80,
        };
        // The clients ask for the process's provider. One that is installed already stays.
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but is quick to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(Self {
            servers: url.servers().map(|each| (each.host.into(), with_port(each))).collect(),
            path: url.path.into(),
            username: choose(url.username, &login.username, &login.redis_username),
            password: choose(url.password, &login.password, &login.redis_password),
            token: login.token.clone(),
            redis_database,
            tls: is_tls.then(|| Tls::read(login)).transpose()?,
            instance,
        })
    }

    /// The URL of a server, up to its port.
    pub(super) fn origin(&self, (host, port): &(String, u16)) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        match host.contains(':') {
            true => format!("{scheme}://[{host}]:{port}"),
            false => format!("{scheme}://{host}:{port}"),
        }
    }
}

impl Tls {
    fn read(login: &Login) -> Result<Self> {
        let authorities = |path| read_pem::<CertificateDer>("KVFERRY_METADATA_CA", path);
        let identity = |(certificate, key)| {
            let certificate = read_pem::<CertificateDer>("KVFERRY_METADATA_CERT", certificate)?;
            Ok::<_, Error>((certificate, read_pem::<PrivateKeyDer>("KVFERRY_METADATA_KEY", key)?))
        };
        let identity_paths = login.identity.as_ref().map(|(a, b)| (a.as_path(), b.as_path()));
        Ok(Self {
            authorities: login.authorities.as_deref().map(authorities).transpose()?,
            identity: identity_paths.map(identity).transpose()?,
        })
    }
}

/// The clients would take a wrong file for an empty list, and then blame the server.
fn read_pem<T: PemObject>(variable: &str, path: &Path) -> Result<Vec<u8>> {
    let unusable = |cause: &dyn std::error::Error| {
        Error::invalid(format!("{variable} names {path:?}, which is no usable PEM file: {cause}"))
    };
    let text = std::fs::read_to_string(path).map_err(|error| unusable(&error))?;
    // Files that passed through an editor or a YAML block may have a byte order mark or an indent.
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]);
    let pem = lines.collect::<String>().into_bytes();
    T::from_pem_slice(&pem).map_err(|error| unusable(&error))?;
    Ok(pem)
}
