//! What the program's servers share: their sockets, and how they end.

use anyhow::{Context, Result};
use axum::Router;
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
};
use socket2::{SockRef, TcpKeepalive};
use std::{
    fmt,
    io::{self, Write},
    net::{SocketAddr, ToSocketAddrs},
    panic,
    time::Duration,
};
use tokio::{
    net::TcpListener,
    runtime::{self, Runtime},
};

pub(crate) const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

pub(crate) struct Daemon {
    signals: SigSet,
    runtime: Runtime,
}

impl Daemon {
    /// Must come before any thread starts, since they inherit the mask of signals.
    pub(crate) fn start() -> Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        signals.thread_block()?;
        // tokio would catch the panic of an HTTP handler, and go on serving.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            report(info);
            kvferry_os::panic::abort()
        }));
        // Each client keeps a connection or two.
        let (_, ceiling) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, ceiling, ceiling)?;
        Ok(Self { signals, runtime: runtime::Builder::new_current_thread().enable_all().build()? })
    }

    /// Listens now, and answers during `wait`.
    pub(crate) fn serve_http(&self, host: &str, port: u16, routes: Router) -> Result<SocketAddr> {
        let listener = self.runtime.block_on(TcpListener::bind(address(host, port)?));
        let listener = listener.with_context(|| cannot_listen(host, port))?;
        // Connections inherit it. Without it, those of a vanished host would stay for good.
        SockRef::from(&listener).set_tcp_keepalive(&KEEPALIVE)?;
        let address = listener.local_addr()?;
        self.runtime.spawn(axum::serve(listener, routes).into_future());
        Ok(address)
    }

    /// Returns on SIGINT or SIGTERM.
    pub(crate) fn wait(self) -> Result<()> {
        self.runtime.block_on(self.runtime.spawn_blocking(move || self.signals.wait()))??;
        Ok(())
    }
}

/// IPv4 first, as clients try it.
pub(crate) fn address(host: &str, port: u16) -> Result<SocketAddr> {
    let found = (host.trim().trim_matches(['[', ']']), port).to_socket_addrs();
    let found = found.with_context(|| cannot_listen(host, port))?;
    found.min_by_key(SocketAddr::is_ipv6).with_context(|| cannot_listen(host, port))
}

/// Tells whoever started us that we are ready, and where.
pub(crate) fn announce(line: fmt::Arguments<'_>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn cannot_listen(host: &str, port: u16) -> String {
    format!("cannot listen on port {port} of {host:?}")
}
