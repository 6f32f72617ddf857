//! `kvferry node`.

use crate::{
    daemon::{self, Daemon},
    export_metrics,
    gflags::SWITCH,
    store_settings::{self, TENANTS},
};
use anyhow::{Context, Result, ensure};
use clap::{ArgAction::Set, builder::BoolishValueParser};
use kvferry::{ByteSize, Config, Engine, Protocol};
use kvferry_core::host::{HostName, Port};
use kvferry_store::{
    DiskConfig, Store, StoreConfig,
    internal::{Redirect, RedirectServer, address_towards},
};
use std::{net::SocketAddr, path::PathBuf};

#[derive(clap::Args)]
#[command(rename_all = "snake_case", args_override_self = true)]
pub(crate) struct Arguments {
    /// The address by which peers reach the node; 0.0.0.0 takes the one from which it reaches the
    /// master
    #[arg(long, default_value = "0.0.0.0")]
    host: String,

    /// The port on which the node tells `setup_dummy` where the pool is; 0 takes a free one
    #[arg(long, default_value_t = 50052)]
    port: u16,

    /// The master's host and port, or etcd:// and the servers that elect it
    #[arg(long, alias = "master", default_value = "127.0.0.1:50051")]
    master_server_address: String,

    /// Where engines find each other, as for the pool's other clients
    #[arg(long, default_value = "P2PHANDSHAKE")]
    metadata_server: String,

    /// The transport to prefer
    #[arg(long, default_value = "tcp")]
    protocol: Protocol,

    /// The NICs for RDMA, such as mlx5_0,mlx5_1; by default all
    #[arg(long, default_value = "")]
    device_names: String,

    /// How much memory to lend
    #[arg(long, value_name = "SIZE", default_value = "4 GB")]
    global_segment_size: ByteSize,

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
    #[arg(default_value_t = false)]
    enable_offload: bool,

    /// Tenants are not provided, so any other is refused
    #[arg(long, hide = true, value_parser = TENANTS)]
    tenant_id: Option<String>,
}

/// Serves until SIGINT or SIGTERM, and then writes out and drains its segment.
pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let (daemon, master) = (Daemon::start()?, &arguments.master_server_address);
    let name = HostName::parse(&arguments.host).context("--host is malformed")?;
    let address = daemon::address(name.host, arguments.port)?;
    let ip = if address.ip().is_unspecified() { address_towards(master)? } else { address.ip() };

    let mut config = Config::new("")?;
    config.metadata = arguments.metadata_server.clone();
    config.protocol = arguments.protocol;
    config.devices.clone_from(&arguments.device_names);
    config.prefer_store_nics();
    let redirect_server =
        RedirectServer::start(address, config.access(), Redirect::new(&config, master))?;
    // No other process has the redirect server's port, so no other has a name that is made of it.
    config.name = match name.port {
        Port::Number(_) if !address.ip().is_unspecified() => arguments.host.clone(),
        _ => SocketAddr::new(ip, redirect_server.address().port()).to_string(),
    };
    config.ignore_named_port = true;

    let mut lending = StoreConfig::new(master);
    lending.segment_len = arguments.global_segment_size.0;
    lending.segment_name = Some(config.name.clone());
    lending.disk = arguments.disk()?;
    let store = Store::connect(export_metrics(Engine::start(config)?)?, lending)?;
    daemon::announce(format_args!(
        "Lending {} as {}",
        arguments.global_segment_size,
        store.name()
    ))?;
    daemon.wait()?;
    match store.drain() {
        Ok(0) => {}
        Ok(count) => log::warn!("no other holder has room for {count} objects, which are lost"),
        Err(error) => log::warn!("cannot drain the segment: {error}"),
    }
    Ok(())
}

impl Arguments {
    fn disk(&self) -> Result<Option<DiskConfig>> {
        if self.disk.is_none() && !self.enable_offload {
            ensure!(
                self.disk_size.or(self.disk_daily_writes).is_none(),
                "a disk's limits need --disk"
            );
            return Ok(None);
        }
        let mut disk = store_settings::disk(self.disk.clone())?;
        disk.len = self.disk_size.map(|size| size.0).or(disk.len);
        disk.daily_write_len = self.disk_daily_writes.map(|size| size.0).or(disk.daily_write_len);
        Ok(Some(disk))
    }
}
