//! What the program's servers share: their sockets, and how they end.

use crate::http;
use anyhow::{Context, Result};
use axum::Router;
use nix::ifaddrs::getifaddrs;
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
};
use std::{
    fmt,
    io::{self, Write},
    net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs},
    panic,
    time::Duration,
};
use tokio::{
    runtime::{self, Runtime},
    sync::watch,
    time::timeout,
};

const HTTP_CONNECTION_COUNT_MAX: usize = 4096;

pub(crate) struct Daemon {
    /// Closes on SIGINT or SIGTERM.
    signalled: watch::Receiver<()>,
    runtime: Runtime,
}

impl Daemon {
    /// Call this before any thread starts, since threads inherit the mask of signals.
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
        let (sender, signalled) = watch::channel(());
        kvferry_os::panic::spawn("kvferry-signals", move || drop((signals.wait(), sender)))?;
        // With a thread of its own, the runtime answers probes while a node starts or drains.
        let mut runtime = runtime::Builder::new_multi_thread();
        runtime.worker_threads(1).thread_name("kvferry-http").enable_all();
        Ok(Self { signalled, runtime: runtime.build()? })
    }

    /// Answers until the daemon is dropped.
    pub(crate) fn serve_http(&self, host: &str, port: u16, routes: Router) -> Result<SocketAddr> {
        let listener = TcpListener::bind(address(host, port)?);
        let listener = listener.with_context(|| cannot_listen(host, port))?;
        let address = listener.local_addr()?;
        http::serve(&self.runtime, listener, routes, HTTP_CONNECTION_COUNT_MAX)?;
        Ok(address)
    }

    /// Runs `task` until the daemon is dropped.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Returns false, at once, after SIGINT or SIGTERM.
    pub(crate) fn sleep(&self, time: Duration) -> bool {
        let mut signalled = self.signalled.clone();
        self.runtime.block_on(async { timeout(time, signalled.changed()).await.is_err() })
    }

    /// Returns on SIGINT or SIGTERM.
    pub(crate) fn wait(&self) {
        let _ = self.runtime.block_on(self.signalled.clone().changed());
    }
}

/// Resolves `host`, and prefers IPv4 as clients do.
pub(crate) fn address(host: &str, port: u16) -> Result<SocketAddr> {
    let found = (host.trim().trim_matches(['[', ']']), port).to_socket_addrs();
    let found = found.with_context(|| cannot_listen(host, port))?;
    found.min_by_key(SocketAddr::is_ipv6).with_context(|| cannot_listen(host, port))
}

/// The first IPv4 address of a network interface.
pub(crate) fn address_of_interface(name: &str) -> Result<IpAddr> {
    let mut own = getifaddrs()?.filter(|it| it.interface_name == name);
    let address = own.find_map(|it| Some(it.address?.as_sockaddr_in()?.ip().into()));
    address.with_context(|| format!("no interface called {name:?} has an IPv4 address"))
}

/// Tells whoever started us that we are ready, and where.
pub(crate) fn announce(line: fmt::Arguments<'_>) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub(crate) fn cannot_listen(host: &str, port: u16) -> String {
    format!("cannot listen on port {port} of {host:?}")
}
