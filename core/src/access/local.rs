//! Telling whether a TCP peer is a process of this host, and whose.
//!
//! Linux finds a socket of the caller's network namespace by its two addresses, and names its user.
//! These are the messages of `sock_diag(7)`; the caller passes them over `NETLINK_SOCK_DIAG`.

use super::Denial;
use core::net::{IpAddr, SocketAddr};

/// A `nlmsghdr` and an `inet_diag_req_v2`.
pub type Request = [u8; 72];
/// A `nlmsghdr` and an `inet_diag_msg`. The kernel drops the attributes that do not fit.
pub type Reply = [u8; 88];

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
const ROOT: u32 = 0;

/// Admits the peer of the connection from `theirs` to `ours`, if it is a process of this host and
/// of `user` or root. `ask` gives `None` where netlink is forbidden. If the kernel cannot tell
/// users, the addresses alone decide.
pub fn check(
    (ours, theirs): (SocketAddr, SocketAddr),
    user: u32,
    mut ask: impl FnMut(&Request) -> Option<Reply>,
) -> Result<(), Denial> {
    let mut find = |own, other| ask(&request(own, other)).and_then(Socket::decode);
    let peer_ip = theirs.ip().to_canonical();
    let has_local_address = peer_ip.is_loopback() || peer_ip == ours.ip().to_canonical();
    // If there is no such connection, the kernel gives any listener at `theirs` in its place.
    match find(theirs, ours).filter(|socket| socket.state != TCP_LISTEN) {
        // A socket that its process has closed may show as root's.
        Some(Socket { user: ROOT, inode: 0, .. }) => Err(Denial::Closed),
        Some(socket) if [user, ROOT].contains(&socket.user) => Ok(()),
        Some(_) => Err(Denial::OtherUser),
        None if !has_local_address => Err(Denial::OtherHost),
        // Our own listener shows whether the kernel can tell at all.
        None if find(ours, SocketAddr::new(ours.ip(), 0)).is_some() => Err(Denial::Closed),
        None => Ok(()),
    }
}

/// The request for the socket that has the address `own`, and is connected to `other`.
fn request(own: SocketAddr, other: SocketAddr) -> Request {
    let mut bytes = [0; _];
    let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
    put(0, &72u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &NLM_F_REQUEST.to_ne_bytes());
    put(16, &[if own.ip().to_canonical().is_ipv4() { AF_INET } else { AF_INET6 }, IPPROTO_TCP]);
    // Matches a socket in any state.
    put(20, &[0xff; 4]);
    for (end, port_at, ip_at) in [(own, 24, 28), (other, 26, 44)] {
        put(port_at, &end.port().to_be_bytes());
        match end.ip().to_canonical() {
            IpAddr::V4(ip) => put(ip_at, &ip.octets()),
            IpAddr::V6(ip) => put(ip_at, &ip.octets()),
        }
    }
    if let SocketAddr::V6(own) = own {
        put(60, &own.scope_id().to_ne_bytes());
    }
    // Matches a socket with any cookie.
    put(64, &[0xff; 8]);
    bytes
}

struct Socket {
    state: u8,
    user: u32,
    inode: u32,
}

impl Socket {
    /// `None` for an error, such as that there is no such socket.
    fn decode(reply: Reply) -> Option<Self> {
        let number = |at: usize| u32::from_ne_bytes(core::array::from_fn(|byte| reply[at + byte]));
        let is_found = reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
        is_found.then(|| Self { state: reply[17], user: number(80), inode: number(84) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ESTABLISHED: u8 = 1;

    fn reply(state: u8, user: u32, inode: u32) -> Reply {
        let mut reply = [0; 88];
        reply[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        reply[17] = state;
        reply[80..84].copy_from_slice(&user.to_ne_bytes());
        reply[84..].copy_from_slice(&inode.to_ne_bytes());
        reply
    }

    fn check_from(ip: [u8; 4], answer: Option<Reply>) -> Result<(), Denial> {
        check((([10, 0, 0, 1], 1).into(), (ip, 2).into()), 1000, |_| answer)
    }

    #[test]
    fn only_an_open_socket_of_our_user_or_root_is_admitted() {
        for (answer, expected) in [
            (reply(ESTABLISHED, 1000, 7), Ok(())),
            (reply(ESTABLISHED, ROOT, 7), Ok(())),
            (reply(ESTABLISHED, 1001, 7), Err(Denial::OtherUser)),
            (reply(ESTABLISHED, ROOT, 0), Err(Denial::Closed)),
            (reply(TCP_LISTEN, 1000, 7), Err(Denial::Closed)),
        ] {
            assert_eq!(check_from([127, 0, 0, 1], Some(answer)), expected);
        }
    }

    #[test]
    fn listener_on_a_strangers_port_does_not_admit_it() {
        let listener = Some(reply(TCP_LISTEN, 1000, 7));
        assert_eq!(check_from([10, 0, 0, 2], listener), Err(Denial::OtherHost));
    }

    #[test]
    fn addresses_decide_where_the_kernel_cannot_tell() {
        let results = [[127, 0, 0, 9], [10, 0, 0, 1], [10, 0, 0, 2]].map(|ip| check_from(ip, None));
        assert_eq!(results, [Ok(()), Ok(()), Err(Denial::OtherHost)]);
    }
}
