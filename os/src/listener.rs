//! Opening ports, and admitting connections on them.
//!
//! Connections that have yet to prove the token have a limit of their own, so that strangers can
//! use up neither a port's connections nor the process's fds.

use crate::{
    access::{Access, denied},
    executor::{self, Workers},
    fork::Private,
    net,
    socket::{self, Stream, fd_count_max, is_our_address},
    sync::{Mutex, Unpoisoned},
    warning::Throttle,
};
use kvferry_core::access::Denial;
use kvferry_hal::{Error, ErrorKind, Result, Wait};
use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    ops::RangeInclusive,
    os::fd::AsRawFd,
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(50);
const PROOF_TIMEOUT: Duration = Duration::from_secs(5);
const UNPROVED_COUNT_MAX: usize = 256;
/// No connection is closed for a newer one before it has had this long, so a burst of real peers
/// only waits.
const GRACE: Duration = Duration::from_millis(250);
const FULL_PAUSE: Duration = Duration::from_millis(1);

/// The address to listen on for an engine that peers know as `host`.
pub async fn local_address(host: &str, timeout: Duration) -> SocketAddr {
    let resolved = executor::within(timeout, net::resolve(host, 0)).await.and_then(Result::ok);
    // Many systems map their own name to a loopback address, where no other host could reach us.
    let means_loopback = host.parse::<IpAddr>().is_ok() || host.eq_ignore_ascii_case("localhost");
    let mut candidates = resolved.into_iter().flatten().filter(is_our_address);
    candidates.find(|address| means_loopback || !address.ip().is_loopback()).unwrap_or_else(|| {
        log::info!("{host:?} is not an address of this machine; listening on every interface");
        every_interface()
    })
}

/// The address that stands for all of this host's.
pub fn every_interface() -> SocketAddr {
    let dual_stack = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
    Some(dual_stack).filter(is_our_address).unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}

/// An open port.
pub struct Listener {
    socket: Private<TcpListener>,
    /// The address that it listens on.
    pub ip: IpAddr,
    /// Its number.
    pub port: u16,
}

impl Listener {
    /// Listens on a free port of `ports`. The search starts at a place that `salt` picks, so that
    /// engines that start together seldom collide.
    pub fn bind(mut address: SocketAddr, ports: RangeInclusive<u16>, salt: u64) -> Result<Self> {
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
    pub fn at(address: SocketAddr) -> io::Result<Self> {
        let socket = socket::listen(address)?;
        Ok(Self { ip: address.ip(), port: socket.local_addr()?.port(), socket })
    }

    /// Runs `serve` for each connection. Those beyond `count_max` at once are closed, as are those
    /// beyond half of the process's fds.
    pub async fn accept_forever<F: Future<Output = ()> + Send + 'static>(
        self,
        workers: Arc<Workers>,
        count_max: usize,
        serve: impl Fn(Stream, Arrival) -> F,
    ) {
        // Each connection holds a clone.
        let tally = Arc::new(());
        let (port, troubles, unproved) =
            (self.port, Throttle::default(), Arc::<Unproved>::default());
        loop {
            unproved.make_room().await;
            let count_max = count_max.min(fd_count_max() / 2);
            match socket::accept(&self.socket) {
                Ok((stream, peer)) if Arc::strong_count(&tally) > count_max => {
                    socket::reset(&stream);
                    troubles.warn(format_args!(
                        "turned {peer} away: port {port} has {count_max} connections, which is its \
                         limit or half of `ulimit -n`"
                    ));
                }
                Ok((stream, peer)) => {
                    // Boxed, since the task would otherwise have room for it twice.
                    let connection = Box::pin(serve(stream, unproved.add(peer)));
                    let share = tally.clone();
                    workers.spawn(async move {
                        connection.await;
                        drop(share);
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    executor::until(Wait::readable(self.socket.as_raw_fd())).await;
                    continue;
                }
                Err(error) => {
                    let error = Error::os(ErrorKind::Exhausted, "accept failed", error);
                    troubles.warn(format_args!("cannot take connections on port {port}: {error}"));
                    executor::sleep(ACCEPT_RETRY_PAUSE).await;
                }
            }
            executor::yield_now().await;
        }
    }
}

/// The connections of one port that are not yet admitted.
#[derive(Default)]
struct Unproved {
    state: Mutex<State>,
    denials: Throttle,
}

#[derive(Default)]
struct State {
    added_count: u64,
    /// By number, each with the time when it came and the waker of its task.
    waiting: BTreeMap<u64, (Instant, Waker)>,
}

/// A new connection, which counts as unproved until this is dropped.
pub struct Arrival {
    /// Where it comes from.
    pub peer: SocketAddr,
    unproved: Arc<Unproved>,
    number: u64,
}

impl Unproved {
    /// Returns when one more connection may be added. The oldest is closed if need be.
    async fn make_room(&self) {
        while !self.try_to_make_room() {
            executor::sleep(FULL_PAUSE).await;
        }
    }

    fn try_to_make_room(&self) -> bool {
        let count_max = (fd_count_max() / 16).clamp(1, UNPROVED_COUNT_MAX);
        let waiting = &mut self.state.lock().unpoisoned().waiting;
        if waiting.len() >= count_max
            && let Some(oldest) = waiting.first_entry().filter(|it| it.get().0.elapsed() > GRACE)
        {
            oldest.remove().1.wake();
        }
        waiting.len() < count_max
    }

    fn add(self: &Arc<Self>, peer: SocketAddr) -> Arrival {
        let state = &mut *self.state.lock().unpoisoned();
        state.added_count += 1;
        state.waiting.insert(state.added_count, (Instant::now(), Waker::noop().clone()));
        Arrival { peer, unproved: self.clone(), number: state.added_count }
    }
}

impl Arrival {
    /// What `open` gives, unless it turns the peer away, which is logged. `open` is told
    /// whether the peer's origin admits it. If so the peer has `timeout`, and otherwise a short
    /// time for its proof.
    pub async fn admit<T>(
        self,
        (stream, access): (&TcpStream, &Access),
        timeout: Duration,
        open: impl AsyncFnOnce(std::result::Result<(), Denial>) -> Result<T>,
    ) -> Option<T> {
        let (peer, unproved) = (self.peer, self.unproved.clone());
        let report = |error: Error| {
            // A health check connects and leaves, and deserves no warning.
            if error.kind() != ErrorKind::Unreachable {
                unproved.denials.warn(format_args!("turned {peer} away: {error}"));
            }
        };
        let origin = access.check_origin(stream.local_addr().ok()?, peer).map_err(report).ok()?;
        if origin.is_ok() {
            drop(self);
            return executor::within(timeout, open(origin)).await?.map_err(report).ok();
        }
        let deadline = Instant::now() + PROOF_TIMEOUT;
        let may_wait = |waker: &Waker| Instant::now() < deadline && self.has_place(waker);
        let opened = executor::as_long_as(deadline, may_wait, open(origin)).await;
        let late = || Err(denied("it did not prove KVFERRY_TOKEN in time"));
        let admitted = opened.unwrap_or_else(late).map_err(report).ok();
        if admitted.is_none() {
            executor::as_long_as(deadline, may_wait, net::drain(stream)).await;
        }
        admitted
    }

    /// Whether it is yet to be closed for a newer one. `waker` is called when that happens.
    fn has_place(&self, waker: &Waker) -> bool {
        let waiting = &mut self.unproved.state.lock().unpoisoned().waiting;
        waiting.get_mut(&self.number).map(|(_, known)| known.clone_from(waker)).is_some()
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.unproved.state.lock().unpoisoned().waiting.remove(&self.number);
    }
}
