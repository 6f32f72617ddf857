//! What Linux knows of a process's sockets.

use kvferry_core::access::{Denial, local};
use nix::{
    errno::Errno,
    libc::{AF_NETLINK, NETLINK_SOCK_DIAG},
    sys::resource::{Resource, getrlimit},
    unistd::geteuid,
};
use socket2::{Socket, Type};
use std::{
    io::{self, Read},
    net::SocketAddr,
};

/// Does [`local::check`] for this process's user. Fails if the kernel is short of something, so that
/// a shortage admits nobody.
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

/// How many descriptors this process may have.
pub fn descriptor_count_max() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft).try_into().unwrap_or(usize::MAX)
}
