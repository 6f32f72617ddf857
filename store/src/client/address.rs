//! The addresses of the store's servers.

use crate::{Error, ErrorKind, Result};
use kvferry_core::host::{HostName, Port};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
};

pub(super) const MASTER_PORT_DEFAULT: u16 = 50051;

pub(crate) fn split(address: &str, port_default: u16) -> Result<(String, u16)> {
    if address.contains("://") {
        let cause = "high availability through etcd or Redis is not provided";
        return Err(Error::invalid(format!("the address must be host:port, and no URL: {cause}")));
    }
    let malformed = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("the address {address:?} is malformed: {cause}"))
    };
    let name = HostName::parse(address).map_err(|error| malformed(&error))?;
    match name.port {
        Port::Number(port) => Ok((name.host.into(), port)),
        Port::Absent => Ok((name.host.into(), port_default)),
        Port::Malformed => Err(malformed(&"the port must be a number below 65536")),
    }
}

/// The address from which this machine reaches `master`, and so a good name for an engine whose
/// peers are that master's other clients. Nothing is sent.
pub fn address_towards(master: &str) -> Result<IpAddr> {
    let route = |place: (String, u16)| {
        let to = place.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
        let to = to.ok_or(io::ErrorKind::NotFound)?;
        let any =
            if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        socket.connect(to).and_then(|()| socket.local_addr())
    };
    let kind = ErrorKind::Master(kvferry::ErrorKind::UnknownHost);
    let no_route =
        |error| Error::new(kind, format!("no route to the master at {master:?}: {error}"));
    route(split(master, MASTER_PORT_DEFAULT)?).map(|local| local.ip()).map_err(no_route)
}
