//! `kvferry status`.

mod report;
mod watch;

use anyhow::Result;
use kvferry::{Config, Engine};
use kvferry_store::{Store, StoreConfig, Tenant, internal::Summary};
use std::{
    io::{self, Write},
    time::Duration,
};

/// Whoever asks is waiting, and the master is not about to start.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The master's host and port, or etcd:// and the servers that elect it
    #[arg(long, default_value = "127.0.0.1:50051")]
    master: String,

    /// Show the pool anew each second, with its throughput, until Ctrl-C
    #[arg(long)]
    watch: bool,

    /// Print JSON; with --watch, one line each second
    #[arg(long)]
    json: bool,
}

pub(crate) fn ask(master: &str) -> Result<Summary> {
    Ok(connect(master)?.summary()?)
}

pub(crate) fn connect(master: &str) -> Result<Store> {
    connect_as(master, Tenant::default())
}

pub(crate) fn connect_as(master: &str, tenant: Tenant) -> Result<Store> {
    let mut config = Config::new("127.0.0.1")?;
    config.timeout = TIMEOUT;
    config.same_host = false;
    let mut pool = StoreConfig::new(master);
    pool.tenant = tenant;
    Ok(Store::connect(Engine::start(config)?, pool)?)
}

/// The bytes in use, and all.
pub(crate) fn totals(pool: &Summary) -> (u64, u64) {
    pool.segments.iter().fold((0, 0), |(used, capacity), it| {
        (it.used_bytes.saturating_add(used), it.capacity_bytes.saturating_add(capacity))
    })
}

/// As [`totals`], of the disks.
pub(crate) fn disk_totals(pool: &Summary) -> (u64, u64) {
    pool.segments.iter().filter_map(|it| it.disk).fold((0, 0), |(used, capacity), it| {
        (it.used_bytes.saturating_add(used), it.capacity_bytes.saturating_add(capacity))
    })
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if arguments.watch {
        return watch::run(&arguments.master, arguments.json);
    }
    let pool = ask(&arguments.master)?;
    let text = match arguments.json {
        true => report::json(&pool, None).to_string(),
        false => report::lines(&pool, None).join("\n"),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}
