//! The addresses of the store's servers.

use crate::{Error, ErrorKind, Result};
use kvferry::Config;
use kvferry_core::host::{HostName, Port};
use kvferry_metadata::Election;
use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    sync::Arc,
};

pub(crate) const MASTER_PORT_DEFAULT: u16 = 50051;

/// Where a client finds its master. It is displayed without a login.
#[derive(Clone)]
pub(crate) enum MasterAddress {
    Fixed(String),
    Elected(Arc<Election>),
}

impl MasterAddress {
    /// `master` is as in [`StoreConfig`](crate::StoreConfig).
    pub(crate) fn parse(master: &str, config: &Config) -> Result<Self> {
        if let Some((scheme @ ("redis" | "k8s"), _)) = master.trim().split_once("://") {
            let cause = format!("masters that {scheme} elects are not provided; use etcd://");
            return Err(Error::invalid(cause));
        }
        if master.contains("://") {
            let election = config.election(master, None);
            return Ok(Self::Elected(
                election.map_err(|it| Error::invalid(it.to_string()))?.into(),
            ));
        }
        split(master, MASTER_PORT_DEFAULT)?;
        Ok(Self::Fixed(master.into()))
    }

    /// Whether `address` names only this host, although the master, or its etcd, is on another.
    pub(crate) fn is_cut_off_from(&self, address: &str) -> bool {
        let is_remote =
            |server: &_| route_to(server).is_ok_and(|(from, to)| from != to && !to.is_loopback());
        address.to_socket_addrs().is_ok_and(|mut all| all.all(|it| it.ip().is_loopback()))
            && self.servers().iter().all(is_remote)
    }

    pub(crate) fn close(&self) {
        if let Self::Elected(election) = self {
            election.close();
        }
    }

    /// The host and port of the master, or of each server of its etcd.
    fn servers(&self) -> Vec<(String, u16)> {
        match self {
            Self::Fixed(address) => split(address, MASTER_PORT_DEFAULT).into_iter().collect(),
            Self::Elected(election) => election.servers().into(),
        }
    }
}

impl fmt::Display for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(address) => address.fmt(f),
            Self::Elected(election) => election.fmt(f),
        }
    }
}

pub(crate) fn split(address: &str, port_default: u16) -> Result<(String, u16)> {
    if address.contains("://") || address.contains('@') {
        return Err(Error::invalid("the address must be host:port, with no scheme or login"));
    }
    let malformed = |cause: &dyn fmt::Display| {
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
    let master = MasterAddress::parse(master, &Config::new("")?)?;
    master.close();
    route_to_any(&master.servers())
}

/// Our address towards one of `servers`, and if possible one that other hosts can use. A server
/// that is down may have no name either.
pub(crate) fn route_to_any(servers: &[(String, u16)]) -> Result<IpAddr> {
    let routes = servers.iter().map(|server| route_to(server).map(|route| route.0));
    let best = routes.min_by_key(|route| route.as_ref().map_or(2, |it| u8::from(it.is_loopback())));
    best.unwrap_or_else(|| Err(Error::invalid("the address of etcd names no server")))
}

/// Our address, and the server's.
fn route_to((host, port): &(String, u16)) -> Result<(IpAddr, IpAddr)> {
    let route = || {
        let to = (host.as_str(), *port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
        let to = to.ok_or(io::ErrorKind::NotFound)?;
        let any =
            if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        socket.connect(to).and_then(|()| Ok((socket.local_addr()?.ip(), to.ip())))
    };
    let kind = ErrorKind::Master(kvferry::ErrorKind::UnknownHost);
    let no_route =
        |error| Error::new(kind, format!("no route to port {port} of {host:?}: {error}"));
    route().map_err(no_route)
}

pub(crate) fn without_login(url: &str) -> String {
    match (url.split_once("://"), url.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, servers))) => format!("{scheme}://{servers}"),
        (None, Some((_, servers))) => servers.into(),
        (_, None) => url.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn route_skips_a_server_that_has_no_name() {
        let servers = [("no name".into(), 1), ("127.0.0.1".into(), 1)];
        assert_eq!(route_to_any(&servers), Ok(Ipv4Addr::LOCALHOST.into()));
    }

    #[test]
    fn password_is_never_shown() {
        let error = split("user:secret@host:1", 1).unwrap_err();
        let config = crate::StoreConfig::new("etcd://user:secret@host:1");
        assert!(!format!("{error} {config:?}").contains("secret"));
    }
}
