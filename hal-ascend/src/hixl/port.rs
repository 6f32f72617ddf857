//! Guarding the port of a HIXL server, which would give its memory to anyone who connects.
//!
//! HIXL has no call that stops a server from listening. So we find its sockets among this process's
//! fds, and close the port as soon as one connection has come.

use super::npu::unsupported;
use kvferry_hal::{Error, ErrorKind, Result};
use nix::libc;
use socket2::{Socket, Type};
use std::{
    fs::{self, File},
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, FromRawFd, RawFd},
};

/// Closes the port at `address` if anyone has connected to it, and gives whether it did. Fails
/// unless that was one connection, from `peer`: the server must then be destroyed.
pub(super) fn close_if_connected(address: SocketAddr, peer: IpAddr) -> Result<bool> {
    let failed = |error| Error::os(ErrorKind::Exhausted, "HIXL's port cannot be closed", error);
    let Sockets { listener, peers } = Sockets::at(address).map_err(failed)?;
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
    if Sockets::at(address).map_err(failed)?.peers != [peer.to_canonical()] {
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
    fn at(address: SocketAddr) -> io::Result<Self> {
        let (mut found, canonical) = (Self::default(), |it: SocketAddr| it.ip().to_canonical());
        let is_there =
            |it: SocketAddr| (canonical(it), it.port()) == (canonical(address), address.port());
        for entry in fs::read_dir("/proc/self/fd")? {
            let Ok(fd) = entry?.file_name().to_string_lossy().parse() else { continue };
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
