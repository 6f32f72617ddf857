//! Sockets and name lookup for tasks.

use crate::{
    executor::{sleep, spawn_blocking, until, within, yield_now},
    socket::{self, Stream},
};
use kvferry_hal::{Error, ErrorKind, Result, Wait};
use std::{
    io::{self, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpStream, ToSocketAddrs},
    os::fd::AsRawFd,
    time::Duration,
};

/// The addresses of `host`: at least one, and IPv4 first, which is all that Mooncake listens on by
/// default.
pub async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let host = host.to_owned();
    spawn_blocking("kvferry-dns", move || ask_resolver(&host, port)).await
}

fn ask_resolver(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let unknown = |error| Error::os(ErrorKind::UnknownHost, format!("{host:?} is unknown"), error);
    let mut addresses: Vec<_> = (host, port).to_socket_addrs().map_err(unknown)?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    if addresses.is_empty() { Err(unknown(io::ErrorKind::NotFound.into())) } else { Ok(addresses) }
}

/// What `connect` gives for the first of `addresses` that answers within `timeout`.
pub async fn first_to_answer<T, F: Future<Output = Result<T>>>(
    addresses: Vec<SocketAddr>,
    timeout: Duration,
    connect: impl Fn(SocketAddr) -> F,
) -> Result<T> {
    let mut first_error = None;
    let mut may_listen = false;
    for address in addresses {
        let error = match within(timeout, connect(address)).await {
            Some(Ok(connection)) => return Ok(connection),
            Some(Err(error)) => error,
            None => Error::new(ErrorKind::TimedOut, format!("{address} is silent for {timeout:?}")),
        };
        // "localhost" names ::1 even where there is no IPv6.
        let is_absent = address.ip().is_loopback() && error.kind() == ErrorKind::Unreachable;
        may_listen |= !error.is_port_closed() && !is_absent;
        first_error.get_or_insert(error);
    }
    let no_address = || Error::new(ErrorKind::UnknownHost, "the host has no address");
    let error = first_error.unwrap_or_else(no_address);
    let is_port_closed = error.is_port_closed() && !may_listen;
    Err(error.with_port_closed(is_port_closed))
}

/// Whether the host answers within `timeout` that nothing listens on the port.
pub async fn is_port_closed(host: &str, port: u16, timeout: Duration) -> bool {
    let attempt = async { first_to_answer(resolve(host, port).await?, timeout, connect).await };
    matches!(within(timeout, attempt).await, Some(Err(error)) if error.is_port_closed())
}

/// Connects to an engine's port.
pub async fn connect(address: SocketAddr) -> Result<Stream> {
    connect_to("engine", address).await
}

/// Connects to any server, which the error calls `whom`.
pub async fn connect_to(whom: &str, address: SocketAddr) -> Result<Stream> {
    let failed =
        |error| Error::os(ErrorKind::Unreachable, format!("no {whom} at {address}"), error);
    let stream = socket::start_connect(address).map_err(failed)?;
    while !socket::is_connected(&stream).map_err(failed)? {
        until(Wait::writable(stream.as_raw_fd())).await;
    }
    Ok(stream)
}

/// The next `N` bytes.
pub async fn read_array<const N: usize>(stream: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = Vec::with_capacity(N);
    read(stream, N as u64, &mut bytes).await?;
    Ok(std::array::from_fn(|at| bytes[at]))
}

/// The next `N` bytes, which stay to be read.
pub async fn peek_array<const N: usize>(stream: &TcpStream) -> io::Result<[u8; N]> {
    /// A socket that holds only some of the bytes is always readable, so there is no
    /// event for the rest.
    const PAUSE: Duration = Duration::from_millis(5);
    let mut bytes = [0; N];
    loop {
        // Asked first, since the rest may come just before the end.
        let has_ended = socket::has_ended(stream);
        match stream.peek(&mut bytes) {
            Ok(len) if len == N => return Ok(bytes),
            Ok(_) if has_ended => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => sleep(PAUSE).await,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Err(_) => until(Wait::readable(stream.as_raw_fd())).await,
        }
    }
}

/// Stops sending, and discards what comes until the peer closes. To close with unread bytes would
/// reset the connection, and could lose what we have sent.
pub async fn drain(mut stream: &TcpStream) {
    let _ = stream.shutdown(Shutdown::Write);
    loop {
        match stream.read(&mut [0; 4096]) {
            Ok(1..) => yield_now().await,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                until(Wait::readable(stream.as_raw_fd())).await;
            }
            Ok(0) | Err(_) => return,
        }
    }
}

/// Appends the next `len` bytes. Memory is taken as they arrive, and not by the peer's claim.
pub async fn read(stream: &TcpStream, len: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
    let mut rest = stream.take(len);
    loop {
        match rest.read_to_end(bytes) {
            Ok(_) if rest.limit() == 0 => return Ok(()),
            Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Err(_) => until(Wait::readable(stream.as_raw_fd())).await,
        }
    }
}

/// Sends all of `bytes`.
pub async fn write(mut stream: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Err(_) => until(Wait::writable(stream.as_raw_fd())).await,
        }
    }
    Ok(())
}
