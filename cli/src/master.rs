//! `kvferry master`.

mod drain_jobs;
mod events;
mod metrics;
mod routes;
mod zmtp;

use crate::{
    daemon::{self, Daemon},
    gflags::SWITCH,
    http::Guard,
    metadata_server,
};
use anyhow::{Context, Result, ensure};
use clap::{ArgAction::Set, builder::BoolishValueParser};
use kvferry::ByteSize;
use kvferry_store::{Master, MasterConfig, Policy, Watermark};
use std::{path::PathBuf, sync::Arc, time::Duration};

const HIGH_WATERMARK_DEFAULT: f64 = 0.9;
const EVICTION_RATIO_DEFAULT: f64 = 0.05;

#[derive(clap::Args)]
#[command(rename_all = "snake_case", args_override_self = true)]
pub(crate) struct Arguments {
    /// A YAML or JSON file with more flags; those given here win
    #[arg(long, value_name = "FILE")]
    config_path: Option<String>,

    /// The address on which clients are served
    #[arg(long, default_value = "0.0.0.0")]
    rpc_address: String,

    /// Serve them on the IPv4 address of this network interface, in place of --rpc_address
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    rpc_interface: String,

    /// The port on which clients are served; 0 takes a free one
    #[arg(long, default_value_t = 50051)]
    port: u16,

    /// In place of --port, unless it is 0
    #[arg(long, default_value_t = 0)]
    rpc_port: u16,

    /// Serve only while elected through etcd, and stand by otherwise
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = false)]
    enable_ha: bool,

    /// The servers of the etcd for --enable_ha, such as a:2379,b:2379
    #[arg(long, value_name = "SERVERS", default_value = "", hide_default_value = true)]
    etcd_endpoints: String,

    /// In place of --etcd_endpoints
    #[arg(long, value_name = "SERVERS", default_value = "", hide_default_value = true)]
    ha_backend_connstring: String,

    /// What elects the masters; only etcd is provided
    #[arg(long, value_name = "KIND", default_value = "etcd")]
    ha_backend_type: String,

    /// The pool's name in etcd [default: MC_STORE_CLUSTER_ID, or mooncake_cluster]
    #[arg(long, value_name = "NAME")]
    cluster_id: Option<String>,

    /// Where a master without etcd keeps its state [default: ~/.local/state/kvferry/master-PORT]
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,

    /// The address of the HTTP endpoints and metrics
    #[arg(long, default_value = "0.0.0.0")]
    metrics_host: String,

    /// The port of the HTTP endpoints and metrics
    #[arg(long, default_value_t = 9003)]
    metrics_port: u16,

    /// Also serve the engines' HTTP metadata service
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = false)]
    enable_http_metadata_server: bool,

    /// The address of the HTTP metadata service
    #[arg(long, default_value = "0.0.0.0")]
    http_metadata_server_host: String,

    /// The port of the HTTP metadata service
    #[arg(long, default_value_t = 8080)]
    http_metadata_server_port: u16,

    /// How long a lookup's promise holds, in ms or with a unit [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    default_kv_lease_ttl: Option<Duration>,

    /// How long a soft pin lasts, in ms or with a unit [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    default_kv_soft_pin_ttl: Option<Duration>,

    /// The longest soft pin that a put may ask for [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    max_kv_soft_pin_ttl: Option<Duration>,

    /// Evict soft-pinned objects when nothing else can go
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = true)]
    allow_evict_soft_pinned_objects: bool,

    /// Evict whenever more than this share of the pool is used, and not only for a put
    #[arg(long, value_name = "SHARE", value_parser = share)]
    eviction_high_watermark_ratio: Option<f64>,

    /// How far below that watermark to go; with only one of the two, they are 0.9 and 0.05, and 1.0
    /// and 0.0 turn eviction off
    #[arg(long, value_name = "SHARE", value_parser = share)]
    eviction_ratio: Option<f64>,

    /// When a silent holder's objects count as lost, in s or with a unit [default: 10s]
    #[arg(long, alias = "client_live_ttl_sec", value_name = "TIME", value_parser = seconds)]
    client_ttl: Option<Duration>,

    /// When the put of a silent client is fenced, in s or with a unit [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    put_start_discard_timeout_sec: Option<Duration>,

    /// The most that is copied in a second to replace lost replicas; 0 for none [default: 256MB]
    #[arg(long, value_name = "SIZE")]
    rebuild_rate: Option<ByteSize>,

    /// Not needed: the master always uses the disks that its holders have
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(hide = true)]
    enable_offload: Option<bool>,

    /// Not needed: each tenant always has keys of its own
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(hide = true)]
    enable_multi_tenants: Option<bool>,

    #[command(flatten)]
    events: events::Flags,
}

/// Serves until SIGINT or SIGTERM.
pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // Joins, departures and failovers are what its operator reads the log for.
    log::set_max_level(kvferry::internal::log_level(log::LevelFilter::Info)?);
    let daemon = Daemon::start()?;
    let port = if arguments.rpc_port > 0 { arguments.rpc_port } else { arguments.port };
    let address = match &*arguments.rpc_interface {
        "" => daemon::address(&arguments.rpc_address, port)?,
        name => (daemon::address_of_interface(name).context("--rpc_interface is unusable")?, port)
            .into(),
    };
    let mut config = MasterConfig::new(address)?;
    arguments.apply_to(&mut config.policy);
    config.state_dir.clone_from(&arguments.state_dir);
    config.etcd = arguments.etcd()?;
    config.cluster = arguments.cluster_id.clone().filter(|name| !name.trim().is_empty());
    let guard = Guard::new()?;
    // The metadata service starts first, since whoever sees the master's port open expects it too.
    let metadata = arguments.enable_http_metadata_server.then(|| {
        let (host, port) =
            (&arguments.http_metadata_server_host, arguments.http_metadata_server_port);
        daemon.serve_http(host, port, metadata_server::router(&guard))
    });
    let metadata = metadata.transpose()?;
    let master = Arc::new(Master::start(config)?);
    let address = master.address();
    let (counts, events) =
        arguments.events.publish(&daemon, master.clone(), kvferry::internal::access()?)?;
    let routes = routes::router(master.clone(), &guard, counts);
    let metrics = daemon.serve_http(&arguments.metrics_host, arguments.metrics_port, routes)?;

    daemon::announce(format_args!("Serving the store at {address}"))?;
    daemon::announce(format_args!("Serving http://{metrics}/metrics"))?;
    if let Some(at) = metadata {
        daemon::announce(format_args!("Serving http://{at}/metadata"))?;
    }
    if let Some(at) = events {
        daemon::announce(format_args!("Publishing events at tcp://{at}"))?;
    }
    // Mooncake's guides, and so launchers, wait for these words.
    log::info!("Master service started on port {}", address.port());
    daemon.wait();
    // The routes share the master, whose end blocks and so must not come on their thread.
    drop(daemon);
    drop(master);
    Ok(())
}

impl Arguments {
    /// The etcd that elects the masters, if there is to be an election.
    fn etcd(&self) -> Result<Option<String>> {
        let servers = [&self.ha_backend_connstring, &self.etcd_endpoints]
            .into_iter()
            .find(|it| !it.is_empty());
        if !self.enable_ha {
            if servers.is_some() {
                log::warn!(
                    "without --enable_ha this master stands for no election, and serves alone"
                );
            }
            return Ok(None);
        }
        let kind = &self.ha_backend_type;
        ensure!(
            kind.is_empty() || kind.eq_ignore_ascii_case("etcd"),
            "elections through {kind:?} are not provided; use --ha_backend_type=etcd"
        );
        let servers =
            servers.context("--enable_ha needs --etcd_endpoints or --ha_backend_connstring")?;
        let has_scheme = servers.starts_with("etcd://") || servers.starts_with("etcds://");
        Ok(Some(if has_scheme { servers.into() } else { format!("etcd://{servers}") }))
    }

    fn apply_to(&self, policy: &mut Policy) {
        for (setting, flag) in [
            (&mut policy.lease, self.default_kv_lease_ttl),
            (&mut policy.soft_pin, self.default_kv_soft_pin_ttl),
            (&mut policy.soft_pin_max, self.max_kv_soft_pin_ttl),
            (&mut policy.holder_timeout, self.client_ttl),
            (&mut policy.put_timeout, self.put_start_discard_timeout_sec),
        ] {
            *setting = flag.unwrap_or(*setting);
        }
        policy.rebuild_rate = self.rebuild_rate.map_or(policy.rebuild_rate, |rate| rate.0);
        policy.event_count_max = self.events.event_count_max();
        policy.evicts_soft_pinned = self.allow_evict_soft_pinned_objects;
        let (high, ratio) = (self.eviction_high_watermark_ratio, self.eviction_ratio);
        policy.evicts = (high, ratio) != (Some(1.0), Some(0.0));
        policy.watermark = high.or(ratio).map(|_| {
            let high = high.unwrap_or(HIGH_WATERMARK_DEFAULT);
            Watermark { high, low: high - ratio.unwrap_or(EVICTION_RATIO_DEFAULT) }
        });
    }
}

fn milliseconds(text: &str) -> Result<Duration> {
    duration(text, 1e-3)
}

fn seconds(text: &str) -> Result<Duration> {
    duration(text, 1.0)
}

fn duration(text: &str, seconds_per_unit: f64) -> Result<Duration> {
    Ok(match text.parse::<f64>() {
        Ok(units) => Duration::try_from_secs_f64(units * seconds_per_unit)?,
        Err(_) => humantime::parse_duration(&text.to_lowercase())?,
    })
}

fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!((0.0..=1.0).contains(&share), "it must be from 0 to 1");
    Ok(share)
}
