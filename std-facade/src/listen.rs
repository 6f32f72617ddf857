//! Opening ports, and taking connections on them.

mod arrival;

pub(crate) use arrival::Arrival;

use crate::{
    Error, ErrorKind, Result,
    runtime::{self, Workers, net},
    throttle::Throttle,
};
use arrival::Unproved;
use kvferry_hal::Wait;
use kvferry_hal_tcp::socket::{self, Stream};
use kvferry_os::{fork::Private, socket::descriptor_count_max};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
    ops::RangeInclusive,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The address to listen on for an engine that peers know as `host`.
pub(crate) async fn local_address(host: &str, timeout: Duration) -> SocketAddr {
    let resolved = runtime::within(timeout, net::resolve(host, 0)).await.and_then(Result::ok);
    // Many systems map their own name to a loopback address, where no other host could reach us.
    let means_loopback = host.parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
    let mut candidates = resolved.into_iter().flatten().filter(is_ours);
    candidates.find(|address| means_loopback || !address.ip().is_loopback()).unwrap_or_else(|| {
        log::info!("{host:?} is not an address of this machine; listening on every interface");
        every_interface()
    })
}

pub(crate) fn every_interface() -> SocketAddr {
    let dual_stack = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
    Some(dual_stack).filter(is_ours).unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}

fn is_ours(address: &SocketAddr) -> bool {
    UdpSocket::bind(address).is_ok()
}

pub(crate) fn is_our_ip(ip: IpAddr) -> bool {
    is_ours(&(ip, 0).into())
}

pub(crate) struct Listener {
    socket: Private<TcpListener>,
    pub(crate) port: u16,
}

impl Listener {
    /// Listens on a free port of `ports`. The search starts at a place that `salt` picks, so that
    /// engines that start together seldom collide.
    pub(crate) fn bind(
        mut address: SocketAddr,
        ports: RangeInclusive<u16>,
        salt: u64,
    ) -> Result<Self> {
        let mut last_error = io::Error::from(io::ErrorKind::AddrInUse);
        let skipped = usize::try_from(salt).unwrap_or(0) % ports.len();
        for port in ports.clone().cycle().skip(skipped).take(ports.len()) {
            address.set_port(port);
            match Self::at(address) {
                Ok(listener) => return Ok(listener),
                Err(error) => last_error = error,
            }
        }
        let what = match ports.into_inner() {
            (min, max) if min == max => format!("{address} is not free"),
            (min, max) => format!(
                "no port from {min} to {max} (MC_MIN_RPC_PORT, MC_MAX_RPC_PORT) is free on {}",
                address.ip()
            ),
        };
        Err(Error::os(ErrorKind::Exhausted, what, last_error))
    }

    /// Listens on `address`. Port 0 takes a free one.
    pub(crate) fn at(address: SocketAddr) -> io::Result<Self> {
        let socket = socket::listen(address)?;
        Ok(Self { port: socket.local_addr()?.port(), socket })
    }

    /// Runs `serve` for each connection. Those beyond `count_max` at once are closed, as are those
    /// beyond half of the process's descriptors.
    pub(crate) async fn accept_forever<
        N: AsRef<Workers>,
        F: Future<Output = ()> + Send + 'static,
    >(
        self,
        node: Arc<N>,
        count_max: usize,
        serve: fn(Arc<N>, Stream, Arrival) -> F,
    ) {
        // Each connection holds a clone.
        let tally = Arc::new(());
        let (port, troubles, unproved) =
            (self.port, Throttle::default(), Arc::<Unproved>::default());
        loop {
            unproved.make_room().await;
            let count_max = count_max.min(descriptor_count_max() / 2);
            match socket::accept(&self.socket) {
                Ok((stream, peer)) if Arc::strong_count(&tally) > count_max => {
                    socket::reset(&stream);
                    troubles.warn(format_args!(
                        "turned {peer} away: port {port} has {count_max} connections, which is its \
                         limit or half of `ulimit -n`"
                    ));
                }
                Ok((stream, peer)) => {
                    let connection = serve(node.clone(), stream, unproved.add(peer));
                    let share = tally.clone();
                    (*node).as_ref().spawn(async move {
                        connection.await;
                        drop(share);
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    runtime::until(Wait::readable(self.socket.as_raw_fd())).await;
                    continue;
                }
                Err(error) => {
                    let error = Error::os(ErrorKind::Exhausted, "accept failed", error);
                    troubles.warn(format_args!("cannot take connections on port {port}: {error}"));
                    runtime::sleep(ACCEPT_RETRY_PAUSE).await;
                }
            }
            runtime::yield_now().await;
        }
    }
}
