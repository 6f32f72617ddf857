//! Settings. No other module reads the environment.

mod environment;
mod protocol;
mod rdma;
mod service;

pub use protocol::Protocol;
pub(crate) use rdma::RdmaSettings;
pub use rdma::nic_names;
pub(crate) use service::ServiceSettings;

use environment::{Environment, parse_seconds};
use kvferry_core::{
    frame::control::FRAME_LEN_MAX_DEFAULT,
    host::{HostName, Port},
    metadata::PEER_TO_PEER,
    size::ByteSize,
    text::unquote,
    transfer::Timeouts,
};
use kvferry_hal::{Error, Result};
use kvferry_metadata::{Election, Login};
use kvferry_os::access::{Access, Networks, Token};
use log::LevelFilter;
use std::{fmt, ops::RangeInclusive, path::PathBuf, time::Duration};

const PORT_MIN: u16 = 15000;
const PORT_MAX: u16 = 17000;
/// The extra nanosecond tells the default from 30 s that a user has set.
const TIMEOUT_DEFAULT: Duration = Duration::new(30, 1);
/// Mooncake raises a lower `MC_TRANSFER_TIMEOUT` to this, and deployments may rely on that.
const MOONCAKE_TIMEOUT_MIN: Duration = Duration::from_secs(5);
pub(crate) const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 3600);
const FRAME_LEN_MAX_RANGE: RangeInclusive<u64> = FRAME_LEN_MAX_DEFAULT..=128 << 20;

/// How to start an [`Engine`](crate::Engine).
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The host by which peers reach this engine, and optionally its port: `10.0.0.1`,
    /// `node-1:15000`, `[::1]:15000`. The engine listens on that address, or on every interface if
    /// it is not one of this machine's. With a metadata service, any text will do.
    pub name: String,
    /// Whether to take a free port even if `name` has one, as Mooncake does. Off by default.
    pub ignore_named_port: bool,
    /// The port to try first if `name` gives none.
    #[doc(hidden)]
    pub preferred_port: Option<u16>,
    /// Where engines find each other: `P2PHANDSHAKE`, which is the default, or the URL of an etcd,
    /// Redis or HTTP service.
    pub metadata: String,
    /// With a token, the engine deals only with peers that have the same. With none, it admits only
    /// processes of its own host that are its own user's or root's.
    pub token: Option<Token>,
    /// The engine also deals with any peer at these addresses, whatever the token.
    pub trusted_networks: Networks,
    /// The transport to prefer.
    pub protocol: Protocol,
    /// The NICs for RDMA, such as `mlx5_0,mlx5_1`. By default those of `MC_TE_FILTERS`, or else for
    /// [`Protocol::RDMA`] and [`Protocol::ASCEND`] all whose links are up. A number in the list is
    /// the index of the NPU whose links the engine uses.
    pub devices: String,
    /// Whether to use and to offer the same-host path, which needs no TCP. On by default.
    pub same_host: bool,
    /// A folder in which engines of one host meet, if their containers have separate networks.
    pub socket_dir: Option<PathBuf>,
    /// How long a call may take. A transfer gets a nanosecond more for each byte. If this is left
    /// at its default of 30 s, a transfer fails only once it has made no progress for that long.
    pub timeout: Duration,
    /// Whether, without RDMA, copies of a GPU's memory first wait for the work on its default
    /// stream, as Mooncake's do. Off by default, since that work can be long.
    pub awaits_default_stream: bool,
    /// Asked every 50 ms on a thread that waits in the engine. If it returns true, the call is
    /// cancelled. This is how a binding honours Ctrl-C.
    #[doc(hidden)]
    pub interrupt: Option<fn() -> bool>,

    pub(crate) service: ServiceSettings,
    pub(crate) rdma: RdmaSettings,
    pub(crate) ports: RangeInclusive<u16>,
    pub(crate) peer_port_default: u16,
    pub(crate) connect_timeout: Duration,
    pub(crate) frame_len_max: u64,
    /// The length of the HugeTLB pages that a store's segment takes, if it takes any.
    pub(crate) huge_page_len: Option<u64>,
    pub(crate) force_tcp: bool,
    #[cfg_attr(not(feature = "ascend"), expect(dead_code))]
    pub(crate) uses_hixl: bool,
    pub(crate) force_mooncake_v1: bool,
}

impl Config {
    /// For an engine that serves only a store: if it names no NICs, it takes `MC_MS_FILTERS`'s.
    pub fn prefer_store_nics(&mut self) {
        if nic_names(&self.devices).is_empty() && !self.rdma.store_devices.is_empty() {
            self.devices = format!("{} {}", self.devices, self.rdma.store_devices);
        }
    }

    #[cfg_attr(not(feature = "ascend"), expect(dead_code))]
    pub(crate) fn npu_index(&self) -> Option<u32> {
        rdma::npu_index(&self.devices)
    }

    /// Whether RDMA is used only if the host happens to have it. The caller has then not asked for
    /// RDMA's rule that local memory be registered, so memory that is not is staged.
    pub(crate) fn is_rdma_optional(&self) -> bool {
        self.protocol == Protocol::ASCEND
            && !self.rdma.is_forced
            && self.rdma.named_nics(&self.devices).is_empty()
    }

    /// The settings for an engine called `name`: the defaults, and over them the environment
    /// variables of `docs/settings.md`.
    pub fn new(name: impl Into<String>) -> Result<Self> {
        Self::with_environment(name.into(), Environment::PROCESS)
    }

    /// With this priority matrix, in JSON, unless that is empty.
    #[doc(hidden)]
    pub fn with_matrix(mut self, matrix: &str) -> Self {
        self.rdma.matrix = matrix.into();
        self
    }

    /// Whom the engine admits.
    #[doc(hidden)]
    pub fn access(&self) -> Access {
        Access { token: self.token.clone(), trusted_networks: self.trusted_networks.clone() }
    }

    /// How it logs in to a metadata service.
    pub(crate) fn login(&self) -> Login {
        Login { token: self.token.clone(), ..self.service.login.clone() }
    }

    /// The election of a store's masters in `etcd`, with this login and by default this cluster.
    #[doc(hidden)]
    pub fn election(&self, etcd: &str, cluster: Option<&str>) -> Result<Election> {
        Election::open(etcd, cluster.or(self.service.store_cluster.as_deref()), &self.login())
    }

    /// The limits for a transfer of `len` bytes, which may have a `timeout` of its own.
    pub(crate) fn timeouts(&self, len: u64, timeout: Option<Duration>) -> Timeouts {
        if let Some(total) = timeout.map(|timeout| timeout.min(TIMEOUT_MAX)) {
            return Timeouts { total, own_stall: total, peer_stall: total };
        }
        let is_set = self.timeout != TIMEOUT_DEFAULT;
        let stall = if is_set { self.timeout + Duration::from_nanos(len) } else { self.timeout };
        Timeouts {
            total: if is_set { stall } else { TIMEOUT_MAX },
            own_stall: stall,
            peer_stall: stall,
        }
    }

    fn with_environment(name: String, env: Environment<'_>) -> Result<Self> {
        let mooncake_timeout =
            || env.get("MC_TRANSFER_TIMEOUT", "a number of seconds", parse_mooncake_timeout);
        let timeout = match env.seconds("KVFERRY_TIMEOUT")? {
            None => mooncake_timeout()?,
            ours => ours,
        };
        let connect_timeout = env.seconds("MC_HANDSHAKE_CONNECT_TIMEOUT")?;
        let frame_len_max =
            env.get("MC_HANDSHAKE_MAX_LENGTH", "from 1 MiB to 128 MiB", |text| {
                text.parse()
                    .ok()
                    .map(|ByteSize(len)| len)
                    .filter(|len| FRAME_LEN_MAX_RANGE.contains(len))
            })?;
        let tcp_version = env.get("MC_TCP_PROTO", "1 or 2", |text| {
            text.parse::<u8>().ok().filter(|it| matches!(it, 1 | 2))
        })?;
        Ok(Self {
            name,
            ignore_named_port: false,
            preferred_port: None,
            metadata: PEER_TO_PEER.into(),
            token: env.token()?,
            trusted_networks: env.trusted_networks()?,
            protocol: Protocol::TCP,
            devices: String::new(),
            same_host: env.switch("KVFERRY_SAME_HOST")?.unwrap_or(true),
            socket_dir: env.text("KVFERRY_SOCKET_DIR").map(PathBuf::from),
            timeout: timeout.unwrap_or(TIMEOUT_DEFAULT),
            awaits_default_stream: false,
            interrupt: None,
            service: ServiceSettings::read(env)?,
            rdma: RdmaSettings::read(env)?,
            ports: env.ports()?,
            peer_port_default: env.port("MC_HANDSHAKE_PORT")?.unwrap_or(12001),
            connect_timeout: connect_timeout.unwrap_or(Duration::from_secs(5)),
            frame_len_max: frame_len_max.unwrap_or(FRAME_LEN_MAX_DEFAULT),
            huge_page_len: env.huge_page_len()?,
            uses_hixl: env.switch("KVFERRY_HIXL")?.unwrap_or(true),
            force_tcp: env.is_set("MC_FORCE_TCP"),
            force_mooncake_v1: tcp_version == Some(1),
        })
    }
}

/// Leaves out `metadata`, which may hold a password.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("name", &self.name)
            .field("token", &self.token)
            .field("trusted_networks", &self.trusted_networks)
            .field("protocol", &self.protocol)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// Whom the environment admits, for a server that has no engine.
pub fn access() -> Result<Access> {
    let env = Environment::PROCESS;
    Ok(Access { token: env.token()?, trusted_networks: env.trusted_networks()? })
}

/// The host and the first port that `KVFERRY_METRICS` gives for serving metrics.
pub fn metrics_address() -> Result<Option<(String, u16)>> {
    Environment::PROCESS.get("KVFERRY_METRICS", "a port, or host:port", |text| {
        let port_alone = text.trim_start_matches(':').parse().map(|port| ("0.0.0.0".into(), port));
        port_alone.ok().or_else(|| match HostName::parse(text).ok()? {
            HostName { host, port: Port::Number(port), .. } => Some((host.into(), port)),
            _ => None,
        })
    })
}

/// The level that `KVFERRY_LOG`, or else `MC_LOG_LEVEL`, asks for, or else `default`.
///
/// The engine logs through the `log` crate, and leaves it to the program to install a logger.
pub fn log_level(default: LevelFilter) -> Result<LevelFilter> {
    let level = |name| {
        let expected = "off, error, warning, info, debug or trace";
        Environment::PROCESS.get(name, expected, parse_level)
    };
    // Mooncake ignores a level that it does not know, so deployments may have one.
    let mooncake_level = level("MC_LOG_LEVEL").ok().flatten();
    Ok(level("KVFERRY_LOG")?.or(mooncake_level).unwrap_or(default))
}

fn parse_level(text: &str) -> Option<LevelFilter> {
    if text.eq_ignore_ascii_case("warning") { Some(LevelFilter::Warn) } else { text.parse().ok() }
}

impl Environment<'_> {
    fn token(self) -> Result<Option<Token>> {
        match (self.0)("KVFERRY_TOKEN") {
            Some(text) if unquote(&text).is_empty() => {
                log::warn!("KVFERRY_TOKEN is blank, and so counts as unset");
                Ok(None)
            }
            text => text.map(|text| text.parse()).transpose().map_err(|error: Error| {
                Error::invalid(format!("KVFERRY_TOKEN is unusable: {error}"))
            }),
        }
    }

    fn trusted_networks(self) -> Result<Networks> {
        let list = self.text("KVFERRY_TRUSTED_NETWORKS").unwrap_or_default();
        list.parse().map_err(|error| Error::invalid(format!("KVFERRY_TRUSTED_NETWORKS: {error}")))
    }

    fn ports(self) -> Result<RangeInclusive<u16>> {
        // Mooncake first spelt these variables with PRC, and still takes both.
        let min = self.port("MC_MIN_RPC_PORT")?.or(self.port("MC_MIN_PRC_PORT")?);
        let max = self.port("MC_MAX_RPC_PORT")?.or(self.port("MC_MAX_PRC_PORT")?);
        let width = PORT_MAX - PORT_MIN;
        match (min, max) {
            (Some(min), Some(max)) if min >= max => Err(Error::invalid(format!(
                "MC_MIN_RPC_PORT ({min}) must be below MC_MAX_RPC_PORT ({max}): an engine has two ports"
            ))),
            (Some(min @ PORT_MAX..), None) => Ok(min..=min.saturating_add(width)),
            (None, Some(max @ ..=PORT_MIN)) => Ok(max.saturating_sub(width).max(1)..=max),
            _ => Ok(min.unwrap_or(PORT_MIN)..=max.unwrap_or(PORT_MAX)),
        }
    }
}

fn parse_mooncake_timeout(text: &str) -> Option<Duration> {
    parse_seconds(text).map(|timeout| timeout.max(MOONCAKE_TIMEOUT_MIN))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(variables: &[(&str, &str)]) -> Result<Config> {
        let get = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        Config::with_environment("host".into(), Environment(&get))
    }

    #[test]
    fn timeout_is_read_as_people_type_it() {
        for text in ["7", " 7\r\n", "7.0", "\"7\"", "7s", "7 s"] {
            let timeout = config(&[("MC_TRANSFER_TIMEOUT", text)]).unwrap().timeout;
            assert_eq!(timeout, Duration::from_secs(7), "{text:?}");
        }
        assert_eq!(config(&[("MC_TRANSFER_TIMEOUT", " ")]).unwrap().timeout, TIMEOUT_DEFAULT);
    }

    #[test]
    fn switch_is_read_as_people_type_it() {
        for (text, is_on) in [("0", false), ("'False'", false), (" OFF\n", false), ("yes", true)] {
            assert_eq!(config(&[("KVFERRY_SAME_HOST", text)]).unwrap().same_host, is_on);
        }
        assert!(config(&[]).unwrap().same_host);
    }

    #[test]
    fn gid_index_is_mooncakes_or_else_nccls() {
        for (ours, nccls, index) in [("3", "5", Some(3)), ("", "5", Some(5)), ("-1", "x", None)] {
            let both = config(&[("MC_GID_INDEX", ours), ("NCCL_IB_GID_INDEX", nccls)]);
            assert_eq!(both.unwrap().rdma.gid_index, index);
        }
    }

    #[test]
    fn only_our_timeout_goes_below_five_seconds() {
        let both = [("MC_TRANSFER_TIMEOUT", "1"), ("KVFERRY_TIMEOUT", "0.25")];
        assert_eq!(config(&both[..1]).unwrap().timeout, Duration::from_secs(5));
        assert_eq!(config(&both).unwrap().timeout, Duration::from_millis(250));
    }

    #[test]
    fn one_end_of_the_port_range_is_enough() {
        for (name, port, ports) in [
            ("MC_MIN_RPC_PORT", "16000", 16000..=17000),
            ("MC_MIN_PRC_PORT", "65000", 65000..=65535),
            ("MC_MAX_RPC_PORT", "9000", 7000..=9000),
        ] {
            assert_eq!(config(&[(name, port)]).unwrap().ports, ports);
        }
    }

    #[test]
    fn bad_setting_is_refused_by_name() {
        for variables in [
            &[("KVFERRY_TIMEOUT", "0")][..],
            &[("KVFERRY_TIMEOUT", "nan")],
            &[("MC_TRANSFER_TIMEOUT", "soon")],
            &[("KVFERRY_SAME_HOST", "maybe")],
            &[("MC_HANDSHAKE_PORT", "70000")],
            &[("MC_GID_INDEX", "256")],
            &[("MC_MTU", "1500")],
            &[("MC_MAX_MR_SIZE", "1")],
            &[("KVFERRY_RDMA_RETRIES", "8")],
            &[("MC_REDIS_DB_INDEX", "first")],
            &[("KVFERRY_METADATA_KEY", "key.pem")],
            &[("KVFERRY_TOKEN", "a\u{fffd}")],
            &[("KVFERRY_TRUSTED_NETWORKS", "10.0.0.0/8,10.1.*")],
            &[("MC_HANDSHAKE_MAX_LENGTH", "1GB")],
            &[("MC_MIN_RPC_PORT", "9000"), ("MC_MAX_RPC_PORT", "9000")],
        ] {
            let message = config(variables).unwrap_err().to_string();
            assert!(message.starts_with(variables[0].0), "{message}");
        }
    }

    #[test]
    fn printed_config_holds_no_secret() {
        let secrets = [("KVFERRY_TOKEN", "hush"), ("KVFERRY_METADATA_PASSWORD", "hush")];
        let config = Config { metadata: "redis://:hush@h".into(), ..config(&secrets).unwrap() };
        let printed = format!("{config:?}");
        assert!(printed.contains("Token(..)") && !printed.contains("hush"), "{printed}");
    }
}
