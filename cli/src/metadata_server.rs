//! `kvferry metadata-server`.

mod routes;

use anyhow::{Context, Result};
use log::LevelFilter;
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
};
use socket2::{SockRef, TcpKeepalive};
use std::{io::Write, time::Duration};
use tokio::{net::TcpListener, runtime};

const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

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

    // Each engine keeps a connection or two.
    let (_, ceiling) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, ceiling, ceiling)?;

    let (host, port) = (arguments.host.trim().trim_matches(['[', ']']), arguments.port);
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::bind((host, port)).await;
        let listener =
            listener.with_context(|| format!("cannot listen on port {port} of {host:?}"))?;
        // Connections inherit it. Without it, those of a vanished host would stay for good.
        SockRef::from(&listener).set_tcp_keepalive(&KEEPALIVE)?;
        writeln!(std::io::stdout(), "Serving http://{}/metadata", listener.local_addr()?)?;
        tokio::spawn(axum::serve(listener, routes::router()).into_future());
        tokio::task::spawn_blocking(move || signals.wait()).await??;
        Ok(())
    })
}
