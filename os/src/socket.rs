//! Non-blocking sockets, set up the way kvferry uses them, and what Linux knows of them.

use crate::fork::Private;
use kvferry_core::access::{Denial, local};
use nix::{
    errno::Errno,
    libc::{self, AF_NETLINK, NETLINK_SOCK_DIAG},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::resource::{Resource, getrlimit},
    unistd::geteuid,
};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

const BACKLOG: i32 = 4096;
/// A target never closes a Mooncake peer's idle connection, so only the kernel can find that its
/// host has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

/// A connection.
pub type Stream = Private<TcpStream>;

/// Listens on `address`. The unspecified IPv6 address takes IPv4 connections too.
pub fn listen(address: SocketAddr) -> io::Result<Private<TcpListener>> {
    let socket = new_socket(address)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(Private::new(socket.into()))
}

/// Takes the next connection, or fails with [`io::ErrorKind::WouldBlock`].
pub fn accept(listener: &TcpListener) -> io::Result<(Stream, SocketAddr)> {
    let (stream, peer) = listener.accept()?;
    let stream = Private::new(stream);
    stream.set_nonblocking(true)?;
    tune(&stream)?;
    Ok((stream, peer))
}

/// Starts to connect. The stream becomes writable when [`is_connected`] has the answer.
pub fn start_connect(address: SocketAddr) -> io::Result<Stream> {
    let socket = new_socket(address)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = Private::new(socket.into());
    tune(&stream)?;
    Ok(stream)
}

/// Whether the connection that [`start_connect`] began is made, or why it never will be.
pub fn is_connected(stream: &TcpStream) -> io::Result<bool> {
    stream.take_error()?.map_or_else(|| Ok(stream.peer_addr().is_ok()), Err)
}

/// Breaks the connection once the other host has acknowledged nothing for `timeout`.
pub fn expect_delivery_within(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let most = Duration::from_millis(i32::MAX.unsigned_abs().into());
    SockRef::from(stream).set_tcp_user_timeout(Some(timeout.min(most)))
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

/// Whether the peer has closed its end, though what it sent may be unread.
pub fn has_ended(stream: &TcpStream) -> bool {
    has_event(stream, PollFlags::from_bits_retain(libc::POLLRDHUP))
}

/// How many of the bytes that were sent the other host has yet to acknowledge.
pub fn unacknowledged_len(stream: &TcpStream) -> u64 {
    let mut len: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut len) };
    len.unsigned_abs().into()
}

/// Whether the connection was reset, or has failed otherwise.
pub fn is_broken(stream: &TcpStream) -> bool {
    has_event(stream, PollFlags::empty())
}

/// Whether a read would give bytes, the end or an error.
pub fn is_readable(stream: &TcpStream) -> bool {
    has_event(stream, PollFlags::POLLIN)
}

/// Whether the connection is broken, or one of `events` has happened on it.
fn has_event(stream: &TcpStream, events: PollFlags) -> bool {
    loop {
        match poll(&mut [PollFd::new(stream.as_fd(), events)], PollTimeout::ZERO) {
            Err(nix::Error::EINTR) => {}
            result => return result != Ok(0),
        }
    }
}

/// Drops what is not yet sent and resets the connection, which no peer can take for a good end.
pub fn reset(stream: &TcpStream) {
    const LEN: libc::socklen_t = 16;
    const _: () = assert!(size_of::<libc::sockaddr>() == LEN as usize);
    let unspecified = libc::sockaddr { sa_family: 0, sa_data: [0; 14] };
    // SAFETY: the fd is open, and the address has the length given.
    unsafe { libc::connect(stream.as_raw_fd(), &unspecified, LEN) };
}

/// Whether a socket can be bound to `address`.
pub fn is_our_address(address: &SocketAddr) -> bool {
    UdpSocket::bind(address).is_ok()
}

/// Whether `ip` is one of this host's.
pub fn is_our_ip(ip: IpAddr) -> bool {
    is_our_address(&(ip, 0).into())
}

/// Does [`local::check`] for this process's user. Fails if the kernel is short of something, so
/// that a shortage admits nobody.
pub fn check_local_peer(ours: SocketAddr, theirs: SocketAddr) -> io::Result<Result<(), Denial>> {
    let kind = Type::DGRAM.nonblocking();
    let netlink =
        unless_forbidden(Socket::new(AF_NETLINK.into(), kind, Some(NETLINK_SOCK_DIAG.into())))?;
    let mut shortage = Ok(());
    let verdict = local::check((ours, theirs), geteuid().as_raw(), |request| {
        let (mut netlink, mut reply) = (netlink.as_ref()?, [0; _]);
        // The kernel has replied by the time that the request is sent.
        let exchange = netlink.send(request).and_then(|_| netlink.read(&mut reply));
        unless_forbidden(exchange).map_err(|error| shortage = Err(error)).ok()?.map(|_| reply)
    });
    shortage.map(|()| verdict)
}

/// `None` if a sandbox or an old kernel rules the call out.
fn unless_forbidden<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result.as_ref().map_err(|error| error.raw_os_error().map(Errno::from_raw)) {
        Err(Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::ENOBUFS)) => {
            result.map(Some)
        }
        _ => Ok(result.ok()),
    }
}

/// How many fds this process may have.
pub fn fd_count_max() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft).try_into().unwrap_or(usize::MAX)
}
