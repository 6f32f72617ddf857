//! `kvferry node`.

mod health;

use crate::{
    Waiting,
    daemon::{self, Daemon},
    export_metrics,
    gflags::SWITCH,
    settings_file,
    store_settings::{self, SETTINGS, Setting, Value},
};
use anyhow::{Context, Result, bail, ensure};
use clap::{ArgAction::Set, builder::BoolishValueParser};
use health::Health;
use kvferry::{ByteSize, Config, Engine};
use kvferry_core::host::{HostName, Port};
use kvferry_store::{
    DiskConfig, Store, StoreConfig, Tenant,
    internal::{Redirect, RedirectServer, address_towards},
};
use std::{
    collections::HashMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub(crate) const METADATA_DEFAULT: &str = "P2PHANDSHAKE";
pub(crate) const MOONCAKES_METADATA_DEFAULT: &str = "http://127.0.0.1:8080/metadata";
const SEGMENT_LEN_DEFAULT: u64 = 4 << 30;
const HTTP_PORT_DEFAULT: u64 = 9300;

#[derive(clap::Args, Default)]
#[command(rename_all = "snake_case", args_override_self = true)]
pub(crate) struct Arguments {
    /// A JSON or YAML file with the settings of Mooncake's clients. Without one, what the flags
    /// leave open comes from MOONCAKE_MASTER and the like
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The address by which peers reach the node [default: 0.0.0.0, which takes the one from which
    /// it reaches the master]
    #[arg(long)]
    host: Option<String>,

    /// The port on which the node tells `setup_dummy` where the pool is; 0 takes a free one
    #[arg(long, default_value_t = 50052)]
    port: u16,

    /// The master's host and port, or etcd:// and the servers that elect it [default:
    /// 127.0.0.1:50051]
    #[arg(long, alias = "master", value_name = "ADDRESS")]
    master_server_address: Option<String>,

    /// Where engines find each other, as for the pool's other clients [default: P2PHANDSHAKE]
    #[arg(long, value_name = "URL")]
    metadata_server: Option<String>,

    /// The transport to prefer [default: tcp]
    #[arg(long)]
    protocol: Option<String>,

    /// The NICs for RDMA, such as mlx5_0,mlx5_1 [default: all]
    #[arg(long, alias = "device_name", value_name = "NAMES")]
    device_names: Option<String>,

    /// How much memory to lend [default: 4GB]
    #[arg(long, value_name = "SIZE")]
    global_segment_size: Option<String>,

    /// Also keep the objects in this folder, where they outlast the node
    #[arg(long, value_name = "FOLDER")]
    disk: Option<PathBuf>,

    /// The most bytes of objects on the disk [default: 2TB, or what leaves a tenth of it free]
    #[arg(long, value_name = "SIZE")]
    disk_size: Option<ByteSize>,

    /// The most bytes to write to the disk in a day [default: any]
    #[arg(long, value_name = "SIZE")]
    disk_daily_writes: Option<ByteSize>,

    /// As --disk, with the folder of MOONCAKE_OFFLOAD_FILE_STORAGE_PATH
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    enable_offload: Option<bool>,

    /// Serve /livez, /readyz, /health and /metrics
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    enable_http_server: Option<bool>,

    /// The port for that [default: 9300]
    #[arg(long, value_name = "PORT")]
    http_port: Option<u16>,

    /// The tenant of the processes that join by `setup_dummy`; the node's memory serves all tenants
    #[arg(long, value_name = "NAME")]
    tenant_id: Option<String>,
}

#[derive(clap::Args)]
#[command(mut_arg("metadata_server", |flag| flag.help(format!(
    "Where engines find each other, as for the pool's other clients [default: {MOONCAKES_METADATA_DEFAULT}]"
))))]
pub(crate) struct MooncakeArguments {
    #[command(flatten)]
    pub(crate) node: Arguments,
}

/// The settings that were given, by their names in Mooncake's files.
#[derive(Default)]
pub(crate) struct Settings(HashMap<&'static str, Value>);

/// A node that has joined its pool.
pub(crate) struct Node {
    pub(crate) store: Arc<Store>,
    pub(crate) health: Arc<Health>,
    _redirect_server: RedirectServer,
}

/// Serves until SIGINT or SIGTERM.
pub(crate) fn run(arguments: &Arguments, metadata_default: &str) -> Result<()> {
    let (daemon, mut settings) = (Daemon::start()?, Settings::read(arguments.config.as_deref())?);
    // A server's own size, in a file or an environment that it shares with the node, may be zero.
    settings.0.retain(|&name, value| (name, &*value) != ("global_segment_size", &Value::Number(0)));
    arguments.apply_to(&mut settings)?;
    settings.0.entry("metadata_server").or_insert(Value::Text(metadata_default.into()));
    if let Some(node) = Node::start(&daemon, &settings, arguments)? {
        node.serve(&daemon);
    }
    Ok(())
}

impl Settings {
    /// Those of `file`, or else those of the environment.
    pub(crate) fn read(file: Option<&Path>) -> Result<Self> {
        let read = |path| {
            settings_file::read(path).with_context(|| format!("cannot use the file {path:?}"))
        };
        let (table, mut settings) = (file.map(read).transpose()?, Self::default());
        for setting in &SETTINGS {
            let text = match &table {
                Some(table) => [setting.name, setting.keyword]
                    .iter()
                    .find_map(|&it| settings_file::text_of(table.get(it)?)),
                None => store_settings::variable(setting.variable),
            };
            if let Some(text) = text.filter(|text| !text.is_empty()) {
                settings.set(setting.name, &text)?;
            }
        }
        Ok(settings)
    }

    pub(crate) fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let Some(setting) = Setting::named(name) else {
            let names: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
            bail!("no setting is called {name:?}; there are {}", names.join(", "));
        };
        self.0.insert(setting.name, setting.parse(text)?);
        Ok(())
    }

    fn text(&self, name: &str) -> Option<&str> {
        if let Value::Text(text) = self.0.get(name)? { Some(text) } else { None }
    }

    fn number(&self, name: &str) -> Option<u64> {
        if let Value::Number(number) = self.0.get(name)? { Some(*number) } else { None }
    }

    fn is_on(&self, name: &str) -> bool {
        self.0.get(name) == Some(&Value::Switch(true))
    }
}

impl Arguments {
    fn apply_to(&self, settings: &mut Settings) -> Result<()> {
        let flags = [
            ("local_hostname", self.host.clone()),
            ("master_server_address", self.master_server_address.clone()),
            ("metadata_server", self.metadata_server.clone()),
            ("protocol", self.protocol.clone()),
            ("device_name", self.device_names.clone()),
            ("global_segment_size", self.global_segment_size.clone()),
            ("tenant_id", self.tenant_id.clone()),
            ("enable_ssd_offload", self.enable_offload.map(|it| it.to_string())),
            ("enable_client_http_server", self.enable_http_server.map(|it| it.to_string())),
            ("client_http_port", self.http_port.map(|it| it.to_string())),
        ];
        flags
            .into_iter()
            .try_for_each(|(name, text)| text.map_or(Ok(()), |it| settings.set(name, &it)))
    }

    fn disk(&self, settings: &Settings) -> Result<Option<DiskConfig>> {
        if self.disk.is_none() && !settings.is_on("enable_ssd_offload") {
            ensure!(
                self.disk_size.or(self.disk_daily_writes).is_none(),
                "a disk's limits need --disk"
            );
            return Ok(None);
        }
        let folder = self.disk.clone().or(settings.text("ssd_offload_path").map(PathBuf::from));
        let mut disk = store_settings::disk(folder)?;
        disk.len = self.disk_size.map(|size| size.0).or(disk.len);
        disk.daily_write_len = self.disk_daily_writes.map(|size| size.0).or(disk.daily_write_len);
        Ok(Some(disk))
    }
}

impl Node {
    /// Waits for the master and the metadata service for as long as it takes. `None` if a signal
    /// has ended that wait. Of `arguments`, only the port and the disk count.
    pub(crate) fn start(
        daemon: &Daemon,
        settings: &Settings,
        arguments: &Arguments,
    ) -> Result<Option<Self>> {
        let joined = Self::join(daemon, settings, arguments);
        if joined.is_err() && !daemon.sleep(Duration::ZERO) { Ok(None) } else { joined.map(Some) }
    }

    /// Serves until SIGINT or SIGTERM, and then writes out and drains its segment.
    pub(crate) fn serve(self, daemon: &Daemon) {
        daemon.wait();
        self.health.mark_stopping();
        match self.store.drain() {
            Ok(0) => {}
            Ok(count) => log::warn!("no other holder has room for {count} objects, which are lost"),
            Err(error) => log::warn!("cannot drain the segment: {error}"),
        }
        self.store.close();
    }

    fn join(daemon: &Daemon, settings: &Settings, arguments: &Arguments) -> Result<Self> {
        let master = settings.text("master_server_address").unwrap_or("127.0.0.1:50051");
        let mut lending = StoreConfig::new(master);
        lending.segment_len = settings.number("global_segment_size").unwrap_or(SEGMENT_LEN_DEFAULT);
        lending.disk = arguments.disk(settings)?;
        lending.tenant = Tenant::new(settings.text("tenant_id").unwrap_or(""))?;
        lending.start_timeout = Duration::ZERO;
        let mut config = Config::new("")?;
        config.metadata = settings.text("metadata_server").unwrap_or(METADATA_DEFAULT).into();
        config.protocol = settings.text("protocol").unwrap_or("tcp").parse()?;
        config.devices = settings.text("device_name").unwrap_or("").into();
        config.prefer_store_nics();

        let (mut waiting, sleep) = (Waiting::new(None), |time| daemon.sleep(time));
        let host = settings.text("local_hostname").unwrap_or("0.0.0.0");
        let name = HostName::parse(host).context("--host is malformed")?;
        let address = daemon::address(name.host, arguments.port)?;
        let health = Arc::<Health>::default();
        if settings.is_on("enable_client_http_server") {
            let port = settings.number("client_http_port").unwrap_or(HTTP_PORT_DEFAULT);
            let port = port.try_into().context("--http_port is no port")?;
            daemon.serve_http(name.host, port, health.routes())?;
        }
        let redirect = Redirect::new(&config, master, &lending.tenant);
        let redirect_server = RedirectServer::start(address, config.access(), redirect)?;
        // No other process has the redirect server's port, so no other has a name that is made of
        // it.
        let port = redirect_server.address().port();
        config.name = match name.port {
            _ if address.ip().is_unspecified() => {
                SocketAddr::new(waiting.repeat(|| address_towards(master), sleep)?, port)
                    .to_string()
            }
            Port::Number(_) => host.into(),
            _ => SocketAddr::new(address.ip(), port).to_string(),
        };
        config.ignore_named_port = true;
        lending.segment_name = Some(config.name.clone());

        let engine = export_metrics(waiting.repeat(|| Ok(Engine::start(config.clone())?), sleep)?)?;
        let store =
            Arc::new(waiting.repeat(|| Store::connect(engine.clone(), lending.clone()), sleep)?);
        health.mark_joined(&store);
        daemon::announce(format_args!(
            "Lending {} as {}",
            ByteSize(lending.segment_len),
            store.name()
        ))?;
        Ok(Self { store, health, _redirect_server: redirect_server })
    }
}
