//! `kvferry metadata-server`.

mod routes;

use anyhow::{Context, Result};
use log::LevelFilter;
use nix::sys::signal::{SigSet, Signal};
use std::io::Write;
use tokio::{net::TcpListener, runtime};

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
    // Before any thread starts, since they inherit the mask.
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;

    let (host, port) = (arguments.host.trim().trim_matches(['[', ']']), arguments.port);
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::bind((host, port)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on port {port} of {host:?}"))?;
        writeln!(std::io::stdout(), "Serving http://{}/metadata", listener.local_addr()?)?;
        tokio::spawn(axum::serve(listener, routes::router()).into_future());
        tokio::task::spawn_blocking(move || signals.wait()).await??;
        Ok(())
    })
}
