//! Choosing a protocol for a peer, and connecting to its data port.

use crate::{Settings, VERSIONS, VERSIONS_KEY, lane::TcpLane};
use kvferry_core::{access::Purpose, address::RemoteAddr, frame::native::Amendment};
use kvferry_hal::{Descriptor, Error, ErrorKind, Lane, Peer, Result, Step};
use kvferry_os::{
    access,
    executor::{self, Workers},
    net,
    socket::Stream,
    warning::WarnOnce,
};
use std::{net::SocketAddr, sync::Arc};

/// Where a peer takes data connections, and what it speaks there.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) address: SocketAddr,
    pub(crate) dialect: Dialect,
}

/// A data protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// kvferry's own, to the engine that has this random number.
    Native { version: u64, instance: u64 },
    /// Mooncake's, with statuses.
    MooncakeV2,
    /// Mooncake's, without statuses.
    MooncakeV1 {
        /// A byte that the peer has registered, if any. Reading it twice shows whether the peer
        /// serves more than one request on a connection.
        readable: Option<RemoteAddr>,
    },
}

/// What the lanes of one engine share.
pub(crate) struct Dialer {
    settings: Settings,
    pub(crate) workers: Arc<Workers>,
    warnings: WarnOnce,
}

impl Dialer {
    pub(crate) fn new(settings: Settings, workers: Arc<Workers>) -> Self {
        Self { settings, workers, warnings: WarnOnce::default() }
    }

    /// Gives a lane that has finished its greeting, and notes in `peer` which address answered.
    pub(crate) async fn open_lane(self: &Arc<Self>, peer: &mut Peer) -> Result<TcpLane> {
        let dialect = choose_dialect(&peer.descriptor, self.settings.forces_mooncake_v1)?;
        let name = &peer.name;
        let open = |address| async move {
            log::debug!("connecting to {name:?} at {address} in {dialect:?}");
            let opened = self.open(Route { address, dialect }, None).await;
            let lane =
                opened.map_err(|e| e.during(format!("connect to its data port {address}")))?;
            Ok((lane, address))
        };
        let addresses = data_addresses(peer).await?;
        let (lane, address) =
            net::first_to_answer(addresses, self.settings.connect_timeout, open).await?;
        if lane.is_one_shot() {
            let cause = "takes a connection for each block, which is slow";
            self.warnings.warn(cause, format_args!("{name:?} {cause}; upgrade it"));
        }
        peer.data_address = Some(address);
        Ok(lane)
    }

    /// Returns once the kvferry peer at `route` has acted on `amendment`. That takes a connection
    /// of its own, since the amended one is full of payload.
    pub(crate) async fn amend(self: Arc<Self>, route: Route, amendment: Amendment) -> Result<()> {
        let timeout = self.settings.timeout;
        let result =
            executor::try_within(timeout, self.open(route, Some(amendment))).await.map(drop);
        log::debug!("sent {amendment:?} to {}: {result:?}", route.address);
        result
    }

    async fn open(self: &Arc<Self>, route: Route, amendment: Option<Amendment>) -> Result<TcpLane> {
        let mut lane = TcpLane::new(self.clone(), self.connect(route).await?, route, amendment);
        loop {
            match lane.poll().map_err(|failure| failure.error)? {
                Step::Idle => return Ok(lane),
                Step::Blocked(event) => executor::until(event).await,
                Step::Progress | Step::Completed(..) => {}
            }
        }
    }

    /// A connection on which the two ends have admitted each other.
    async fn connect(&self, route: Route) -> Result<Stream> {
        let (stream, access) = (net::connect(route.address).await?, &self.settings.access);
        match route.dialect {
            Dialect::Native { instance, .. } => {
                access::enter(&stream, access, Purpose::Data { instance }).await?;
            }
            _ => access.check_target(route.address.ip())?,
        }
        Ok(stream)
    }
}

async fn data_addresses(peer: &Peer) -> Result<Vec<SocketAddr>> {
    if let Some(known) = peer.data_address {
        return Ok(vec![known]);
    }
    let (control_host, _) = peer.control.address();
    let host = match peer.descriptor.tcp_data_host.trim_matches(['[', ']']) {
        host if host.is_empty() || peer.is_self => control_host,
        host => host,
    };
    match peer.control_address.filter(|_| host == control_host) {
        Some(mut address) => {
            address.set_port(peer.descriptor.tcp_data_port);
            Ok(vec![address])
        }
        None => net::resolve(host, peer.descriptor.tcp_data_port).await,
    }
}

/// The best protocol that both ends speak. Only our own can follow a token's handshake.
fn choose_dialect(peer: &Descriptor, forces_mooncake_v1: bool) -> Result<Dialect> {
    let unsupported = |message: &str| Err(Error::new(ErrorKind::Unsupported, message));
    let latest_common = VERSIONS.into_iter().rfind(|&it| peer.has_version(VERSIONS_KEY, it));
    match (peer.instance(), &*peer.protocol) {
        (None, "rdma") => unsupported(
            "the peer offers only RDMA; give this engine a NIC and the protocol \"rdma\", \
             or start the peer with MC_FORCE_TCP=1",
        ),
        (None, "ascend") => unsupported(
            "the peer is Mooncake on Ascend, whose transport only Mooncake speaks; \
             both ends must run kvferry",
        ),
        (None, protocol) if protocol != "tcp" => unsupported(&format!(
            "the peer offers {protocol:?} and not TCP; start it with MC_FORCE_TCP=1"
        )),
        _ if peer.tcp_data_port == 0 => {
            unsupported("the peer names no data port; it needs Mooncake 0.3.5 or later")
        }
        (Some(_), _) if forces_mooncake_v1 && !peer.has_token() => {
            Ok(Dialect::MooncakeV1 { readable: peer.first_buffer() })
        }
        (Some(instance), _) if let Some(version) = latest_common => {
            Ok(Dialect::Native { version, instance })
        }
        _ if peer.has_token() => unsupported(
            "the peer has another version of the protocol; run one release at both ends",
        ),
        _ if peer.tcp_proto_version >= 2 && !forces_mooncake_v1 => Ok(Dialect::MooncakeV2),
        _ => Ok(Dialect::MooncakeV1 { readable: peer.first_buffer() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kvferry_hal::ListedBuffer;

    fn dialect(change: impl FnOnce(&mut Descriptor)) -> Result<Dialect> {
        let mut descriptor = Descriptor::default();
        descriptor.protocol = "tcp".into();
        descriptor.tcp_data_port = 1;
        change(&mut descriptor);
        choose_dialect(&descriptor, false)
    }

    #[test]
    fn best_common_dialect_is_chosen() {
        let buffer = ListedBuffer { addr: u64::MAX - 1, ..ListedBuffer::default() };
        let readable = Some(RemoteAddr(buffer.addr));
        assert_eq!(dialect(|it| it.buffers.push(buffer)), Ok(Dialect::MooncakeV1 { readable }));
        assert_eq!(dialect(|it| it.tcp_proto_version = 3), Ok(Dialect::MooncakeV2));
        let of_kvferry = |versions: &[u64]| {
            dialect(|it| {
                it.tcp_proto_version = 2;
                it.set(VERSIONS_KEY, versions);
                it.set("instance", 7);
            })
        };
        assert_eq!(of_kvferry(&[9]), Ok(Dialect::MooncakeV2));
        assert_eq!(of_kvferry(&[2, 9]), Ok(Dialect::Native { version: 2, instance: 7 }));
        assert_eq!(of_kvferry(&[2, 3]), Ok(Dialect::Native { version: 3, instance: 7 }));
    }
}
