//! What an engine is called, and where it listens.

use crate::{config::Config, discovery, node::Identity};
use kvferry_core::host::{HostName, Port};
use kvferry_hal::{Error, Result};
use kvferry_os::{
    access,
    listener::{self, Listener},
    socket::is_our_ip,
};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

pub(crate) struct Ports {
    pub(crate) identity: Identity,
    pub(crate) control: Listener,
    pub(crate) data: Listener,
}

impl Ports {
    /// For an engine whose name is its address.
    pub(crate) async fn open_addressed(config: &Config) -> Result<Self> {
        let name = HostName::parse(&config.name).map_err(Error::invalid)?;
        let port = match name.port {
            _ if config.ignore_named_port => None,
            Port::Malformed => return Err(Error::invalid("the port must be a number below 65536")),
            port => number(port),
        };
        let address = listener::local_address(name.host, config.connect_timeout).await;
        let host = if is_wildcard(name.host) { "" } else { name.host };
        Self::open(config, address, port, host, |port| name.with_port(port).to_string())
    }

    /// For an engine that is listed in a metadata service, where any text is a name.
    pub(crate) async fn open_listed(config: &Config) -> Result<Self> {
        let label = discovery::label(&config.name)?;
        let name = HostName::parse(label);
        let named_port = name.ok().and_then(|name| number(name.port));
        let (host, port) = if config.service.is_name_an_address {
            let host =
                name.map_err(|e| Error::invalid(format!("{e} (MC_LEGACY_RPC_PORT_BINDING)")));
            (Some(host?.host), named_port.or(Some(config.peer_port_default)))
        } else {
            let set = config.service.host.as_deref().map(HostName::parse).transpose();
            let set = set.map_err(|e| Error::invalid(format!("MC_TCP_BIND_ADDRESS: {e}")))?;
            let named = name.ok().filter(|name| name.host.parse().is_ok_and(is_our_ip));
            (set.or(named).map(|name| name.host), named_port.filter(|_| !config.ignore_named_port))
        };
        let (address, host) = match host.filter(|host| !is_wildcard(host)) {
            Some(host) => {
                (listener::local_address(host, config.connect_timeout).await, host.into())
            }
            None => (listener::every_interface(), outward_address()?.to_string()),
        };
        let mut ports = Self::open(config, address, port, &host, |_| label.into())?;
        ports.identity.is_listed = true;
        Ok(ports)
    }

    fn open(
        config: &Config,
        address: SocketAddr,
        port: Option<u16>,
        host: &str,
        name: impl FnOnce(u16) -> String,
    ) -> Result<Self> {
        let salt = access::random()?;
        let bind = |ports| Listener::bind(address, ports, salt);
        let control = match (port, config.preferred_port.filter(|&port| port > 0)) {
            (Some(port), _) => bind(port..=port),
            (None, Some(port)) => bind(port..=port).or_else(|_| bind(config.ports.clone())),
            (None, None) => bind(config.ports.clone()),
        }?;
        let data = bind(config.ports.clone())?;
        let identity = Identity {
            name: name(control.port),
            control_port: control.port,
            host: host.into(),
            is_behind_nat: address.ip().is_unspecified()
                && !(host.is_empty() || host.parse().is_ok_and(is_our_ip)),
            is_listed: false,
            instance: access::random()?,
        };
        Ok(Self { identity, control, data })
    }
}

fn number(port: Port) -> Option<u16> {
    if let Port::Number(port @ 1..) = port { Some(port) } else { None }
}

fn is_wildcard(host: &str) -> bool {
    host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified())
}

/// The address of the first running interface, IPv4 if there is one. Loopback if there is none.
#[cfg(feature = "_service")]
fn outward_address() -> Result<IpAddr> {
    use kvferry_hal::ErrorKind;
    use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
    let interfaces = getifaddrs()
        .map_err(|e| Error::os(ErrorKind::Exhausted, "no list of network interfaces", e))?;
    let addresses = interfaces.filter_map(|interface| {
        let is_outward = interface.flags.contains(InterfaceFlags::IFF_RUNNING)
            && !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK);
        let address = interface.address.filter(|_| is_outward)?;
        let v6 =
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or(v6.map(IpAddr::V6))
    });
    Ok(addresses.min_by_key(IpAddr::is_ipv6).unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

/// No peer will see it, since such a build goes on to refuse every metadata service.
#[cfg(not(feature = "_service"))]
fn outward_address() -> Result<IpAddr> {
    Ok(Ipv4Addr::LOCALHOST.into())
}
