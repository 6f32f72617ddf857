//! `kvferry doctor`.

mod config_file;
mod disk;
mod machine;
mod peers;
mod python;
mod report;

use crate::unused;
use anyhow::{Result, ensure};
use kvferry::{Config, Protocol};
use report::{Level, Report};
use std::{ffi::OsString, io::Write, path::PathBuf};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Also test this engine, by reading one byte from it
    #[arg(long, value_name = "NAME")]
    peer: Option<String>,

    /// Also test this master, and some of its holders
    #[arg(long, value_name = "ADDRESS")]
    master: Option<String>,

    /// Also test a store's JSON file, or LMCache's YAML; the other flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Also test this folder as a holder's disk
    #[arg(long, value_name = "FOLDER")]
    disk: Option<PathBuf>,

    /// Where engines find each other [default: P2PHANDSHAKE]
    #[arg(long, value_name = "URL")]
    metadata: Option<String>,

    /// The transport that your servers ask for [default: rdma if there is a NIC, and else tcp]
    #[arg(long)]
    protocol: Option<Protocol>,

    /// The NICs for RDMA, such as mlx5_0,mlx5_1 [default: all]
    #[arg(long, value_name = "NAMES")]
    devices: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Only print what keeps this process from that one's same-host path
    #[arg(long, hide = true)]
    try_parent: Option<String>,
}

pub(crate) fn run(launcher: &[OsString], mut arguments: Arguments) -> Result<()> {
    // The report has all that the log would say.
    log::set_max_level(log::LevelFilter::Off);
    if let Some(parent) = &arguments.try_parent {
        return peers::try_parent(parent);
    }
    let mut report = Report::default();
    let lends = config_file::apply(&mut report, &mut arguments);
    if let Err(error) = examine(&mut report, launcher, &arguments, lends) {
        report.add("settings", Level::Failure, format!("{error:#}"));
    }
    if let Some(folder) = &arguments.disk {
        disk::check(&mut report, folder);
    }
    python::check(&mut report, launcher);
    let text = if arguments.json { report.json().to_string() } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    ensure!(report.is_healthy(), "a check has failed");
    Ok(())
}

/// `lends` is whether the servers themselves add a segment to the pool.
fn examine(
    report: &mut Report,
    launcher: &[OsString],
    given: &Arguments,
    lends: bool,
) -> Result<()> {
    kvferry::internal::metrics_address()?;
    // In a metadata service, our engine must take no server's name.
    let mut config = Config::new(format!("127.0.0.1:doctor-{}", std::process::id()))?;
    config.ignore_named_port = true;
    config.timeout = config.timeout.min(peers::TIMEOUT);
    config.devices = given.devices.clone().unwrap_or_default();
    check_access(report, &config);
    if let names @ [_, ..] = &unused::variables()[..] {
        report.add("settings", Level::Warning, unused::describe(names));
    }
    let has_nic = machine::check(report, &config, given.protocol)?;
    peers::check_same_host(report, launcher, config.clone())?;

    config.protocol =
        given.protocol.unwrap_or(if has_nic { Protocol::RDMA } else { Protocol::TCP });
    config.metadata = given.metadata.clone().unwrap_or(config.metadata);
    let engine = kvferry::Engine::start(config)?;
    if let Some(peer) = &given.peer {
        peers::check_peer(report, &engine, peer, given.master.as_deref());
    }
    if let Some(master) = &given.master {
        peers::check_master(report, &engine, master, lends);
    }
    Ok(())
}

fn check_access(report: &mut Report, config: &Config) {
    let admitted = format!("servers with these settings admit {}", config.access());
    if config.token.is_none() && config.trusted_networks.is_empty() {
        let remedy = "for other hosts, set KVFERRY_TOKEN or KVFERRY_TRUSTED_NETWORKS";
        report.add("access", Level::Note, format!("{admitted}; {remedy}"));
    } else {
        report.add("access", Level::Ok, admitted);
    }
}
