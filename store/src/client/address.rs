//! The addresses of the store's servers.

use crate::{Error, ErrorKind, Result};
use kvferry::{Config, internal::Election};
use kvferry_core::host::{HostName, Port};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
};

pub(crate) const MASTER_PORT_DEFAULT: u16 = 50051;

/// The election that `master` names, if it is a URL.
pub(crate) fn election(master: &str, config: &Config) -> Result<Option<Election>> {
    let open = || Election::open(master, None, config).map_err(|it| Error::invalid(it.to_string()));
    master.contains("://").then(open).transpose()
}

pub(crate) fn split(address: &str, port_default: u16) -> Result<(String, u16)> {
    if address.contains("://") {
        return Err(Error::invalid("the address must be host:port, and no URL"));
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

/// The address from which this machine reaches `master`, or its etcd, and so a good name for an
/// engine whose peers are that master's other clients. Nothing is sent.
pub fn address_towards(master: &str) -> Result<IpAddr> {
    match election(master, &Config::new("")?)? {
        Some(election) => {
            election.close();
            route_to(election.server())
        }
        None => route_to(split(master, MASTER_PORT_DEFAULT)?),
    }
}

pub(crate) fn route_to((host, port): (String, u16)) -> Result<IpAddr> {
    let route = || {
        let to = (&*host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
        let to = to.ok_or(io::ErrorKind::NotFound)?;
        let any =
            if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        socket.connect(to).and_then(|()| socket.local_addr())
    };
    let kind = ErrorKind::Master(kvferry::ErrorKind::UnknownHost);
    let no_route =
        |error| Error::new(kind, format!("no route to port {port} of {host:?}: {error}"));
    route().map(|local| local.ip()).map_err(no_route)
}
