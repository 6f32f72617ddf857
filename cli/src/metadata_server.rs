//! `kvferry metadata-server`.

mod routes;

pub(crate) use routes::router;

use crate::{
    daemon::{self, Daemon},
    http::Guard,
};
use anyhow::Result;
use log::LevelFilter;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The address to listen on
    #[arg(long, default_value = "0.0.0.0")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// In place of KVFERRY_LOG; debug logs each request
    #[arg(long, ignore_case = true)]
    log_level: Option<Level>,
}

/// The names of Python's levels, which Mooncake's server takes.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Level {
    Debug,
    Info,
    #[value(alias = "warn")]
    Warning,
    #[value(alias = "critical")]
    Error,
}

/// Serves until SIGINT or SIGTERM.
pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if let Some(level) = arguments.log_level {
        log::set_max_level(match level {
            Level::Debug => LevelFilter::Debug,
            Level::Info => LevelFilter::Info,
            Level::Warning => LevelFilter::Warn,
            Level::Error => LevelFilter::Error,
        });
    }
    let daemon = Daemon::start()?;
    let address = daemon.serve_http(&arguments.host, arguments.port, router(&Guard::new()?))?;
    daemon::announce(format_args!("Serving http://{address}/metadata"))?;
    daemon.wait();
    Ok(())
}
