//! Opening a lane to a peer. Each starts from the peer's descriptor, which is how one that has
//! restarted is found again.

use super::{pool::BoxedLane, tcp_link::TcpLink};
use crate::{
    Config, Error, Result, access,
    control::{Descriptor, client},
    device,
    discovery::{self, Contact, Currency},
    error::from_fault,
    fabric,
    node::Node,
    runtime::{self, net},
};
use kvferry_core::access::Purpose;
use kvferry_hal::{Lane, Step};
use kvferry_hal_tcp::{Dialect, Route, TcpLane, socket::Stream};
use std::{net::SocketAddr, sync::Arc};

/// Also tells whether the peer is an engine of this very process.
pub(super) async fn open_lane(node: &Arc<Node>, peer: &str) -> Result<(BoxedLane, bool)> {
    discovery::reach(node, peer, Currency::Recent, |contact| open_to(node, peer, contact)).await
}

async fn open_to(node: &Arc<Node>, peer: &str, contact: Arc<Contact>) -> Result<(BoxedLane, bool)> {
    let (descriptor, addresses) = client::describe(&node.config, contact.clone()).await?;
    let (has_desk, is_own) = (descriptor.has_desk(), descriptor.is_of_this_process());
    let (lane, route) = open_best(node, peer, contact, descriptor, addresses).await?;
    let desk = route.filter(|it| has_desk && matches!(it.dialect, Dialect::Native { .. }));
    Ok((device::wrap(node, peer, lane, desk), is_own))
}

/// Also gives the route by TCP, if there is one.
async fn open_best(
    node: &Arc<Node>,
    peer: &str,
    contact: Arc<Contact>,
    descriptor: Descriptor,
    addresses: Vec<SocketAddr>,
) -> Result<(BoxedLane, Option<Route>)> {
    let config = &node.config;
    let shares_fabric = node.fabric.reaches(&descriptor);
    if shares_fabric && !descriptor.is_of_kvferry() {
        return Ok((fabric::open(node, peer, contact, descriptor, None).await?, None));
    }
    let dialect = descriptor.dialect(config.force_mooncake_v1 && !shares_fabric)?;
    let open = |address| async move {
        log::debug!("connecting to {peer:?} at {address} in {dialect:?}");
        let route = Route { address, dialect };
        open_route(node, route).await.map(|lane| (lane, route))
    };
    // TCP comes first in any case, since its handshake shows that the engine admits us.
    let (tcp, route) = net::first_to_answer(addresses, config.connect_timeout, open).await?;
    if shares_fabric {
        return Ok((fabric::open(node, peer, contact, descriptor, Some(tcp)).await?, Some(route)));
    }
    let offer = descriptor.same_host().filter(|_| matches!(dialect, Dialect::Native { .. }));
    let near = offer.and_then(|offer| node.same_host.open(peer, offer, route));
    if near.is_none() {
        node.fabric.report_outsider(peer);
    }
    Ok((near.unwrap_or(tcp), Some(route)))
}

/// A lane to the very engine that `route` once led to.
pub(super) async fn open_detour(node: &Arc<Node>, peer: &str, route: Route) -> Result<BoxedLane> {
    let open = |_| open_route(node, route);
    let lane = net::first_to_answer(vec![route.address], node.config.connect_timeout, open).await?;
    Ok(device::wrap(node, peer, lane, None))
}

async fn open_route(node: &Arc<Node>, route: Route) -> Result<BoxedLane> {
    let open = async {
        let mut lane = TcpLane::over(connect(&node.config, route).await?, &route);
        until_idle(&mut lane).await.map(|()| lane)
    };
    let explain =
        |error: Error| error.during(format!("connect to its data port {}", route.address));
    Ok(Box::new(TcpLink::new(node, open.await.map_err(explain)?, route)))
}

/// A connection on which the two ends have admitted each other.
pub(super) async fn connect(config: &Config, route: Route) -> Result<Stream> {
    let (stream, access) = (net::connect(route.address).await?, config.access());
    match route.dialect {
        Dialect::Native { instance } => {
            access::enter(&stream, &access, Purpose::Data { instance }).await?;
        }
        _ => access.check_target(route.address.ip())?,
    }
    Ok(stream)
}

/// Drives a lane that has just been opened until it is ready.
pub(crate) async fn until_idle(lane: &mut impl Lane) -> Result<()> {
    loop {
        match lane.poll().map_err(from_fault)? {
            Step::Idle => return Ok(()),
            Step::Blocked(event) => runtime::until(event).await,
            Step::Progress | Step::Completed(_) => {}
        }
    }
}
