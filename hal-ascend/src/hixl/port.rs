//! Guarding the port of a HIXL server, which would give its memory to anyone who connects.
//!
//! HIXL has no call that stops a server from listening. So we find its sockets among this process's
//! fds, and close the port as soon as one connection has come.

use super::npu::unsupported;
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_os::{access::random, listener::Listener, panic::Unpoisoned};
use nix::libc;
use socket2::{Socket, Type};
use std::{
    fs::{self, File},
    io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    os::fd::{AsRawFd, FromRawFd, RawFd},
    sync::Mutex,
};

/// Held while a port is taken or handed over, so that no session takes another's in between.
static TAKING_PORT: Mutex<()> = Mutex::new(());

/// Holds a port until HIXL listens there, which is when HIXL binds it.
pub(super) struct Reservation(Listener);

impl Reservation {
    /// Skips any port on which an earlier server still has its connection, since
    /// [`close_if_connected`] would take that for the new server's client.
    pub(super) fn new(address: SocketAddr, ports: RangeInclusive<u16>) -> Result<Self> {
        let (_taking, mut passed_over) = (TAKING_PORT.lock().unpoisoned(), Vec::new());
        loop {
            let listener = Listener::bind(address, ports.clone(), random()?)?;
            if Sockets::at(SocketAddr::new(address.ip(), listener.port))?.peers.is_empty() {
                return Ok(Self(listener));
            }
            passed_over.push(listener);
        }
    }

    pub(super) fn port(&self) -> u16 {
        self.0.port
    }

    pub(super) fn hand_over<T>(self, listen: impl FnOnce() -> T) -> T {
        let _taking = TAKING_PORT.lock().unpoisoned();
        drop(self);
        listen()
    }
}

/// Closes the port at `address` if anyone has connected to it, and gives whether it did. Fails
/// unless that was one connection, from `peer`: the server must then be destroyed.
pub(super) fn close_if_connected(address: SocketAddr, peer: IpAddr) -> Result<bool> {
    let Sockets { listener, peers } = Sockets::at(address)?;
    let listener = listener.ok_or_else(|| unsupported("HIXL does not listen where it should"))?;
    if peers.is_empty() {
        return Ok(false);
    }
    let placeholder = File::open("/dev/null").map_err(failed)?;
    // SAFETY: the fd is the server's until the caller destroys that, and it stays open, so HIXL
    // never closes an fd that has since become another's.
    if unsafe { libc::dup3(placeholder.as_raw_fd(), listener, libc::O_CLOEXEC) } < 0 {
        return Err(failed(io::Error::last_os_error()));
    }
    if Sockets::at(address)?.peers != [peer.to_canonical()] {
        return Err(Error::new(ErrorKind::Denied, "another process has connected to HIXL's port"));
    }
    Ok(true)
}

/// This process's TCP sockets at one address.
#[derive(Default)]
struct Sockets {
    listener: Option<RawFd>,
    /// The other end of each connection.
    peers: Vec<IpAddr>,
}

impl Sockets {
    fn at(address: SocketAddr) -> Result<Self> {
        let (mut found, canonical) = (Self::default(), |it: SocketAddr| it.ip().to_canonical());
        let is_there =
            |it: SocketAddr| (canonical(it), it.port()) == (canonical(address), address.port());
        for entry in fs::read_dir("/proc/self/fd").map_err(failed)? {
            let Ok(fd) = entry.map_err(failed)?.file_name().to_string_lossy().parse() else {
                continue;
            };
            // SAFETY: the calls below only ask about the fd, and fail if it has been closed
            // meanwhile. The socket is never dropped, so it closes nothing.
            let socket = std::mem::ManuallyDrop::new(unsafe { Socket::from_raw_fd(fd) });
            let local = socket.local_addr().ok().and_then(|it| it.as_socket());
            if !local.is_some_and(is_there) || socket.r#type().ok() != Some(Type::STREAM) {
                continue;
            }
            if socket.is_listener().unwrap_or(false) {
                found.listener = Some(fd);
            } else {
                found
                    .peers
                    .extend(socket.peer_addr().ok().and_then(|it| it.as_socket()).map(canonical));
            }
        }
        Ok(found)
    }
}

fn failed(error: io::Error) -> Error {
    Error::os(ErrorKind::Exhausted, "HIXL's port cannot be guarded", error)
}
