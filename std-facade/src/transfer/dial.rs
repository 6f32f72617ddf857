//! Opening a lane to a peer. Each starts from the peer's descriptor, which is how one that has
//! restarted is found again.

use super::pool::BoxedLane;
use crate::{
    Config, Result, access,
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
use kvferry_hal_tcp::{Dialect, Route, TcpLane};
use std::{net::SocketAddr, sync::Arc};

pub(super) async fn open_lane(node: &Arc<Node>, peer: &str) -> Result<BoxedLane> {
    discovery::reach(node, peer, Currency::Recent, |contact| open_to(node, peer, contact)).await
}

async fn open_to(node: &Arc<Node>, peer: &str, contact: Arc<Contact>) -> Result<BoxedLane> {
    let (descriptor, addresses) = client::describe(&node.config, contact.clone()).await?;
    let has_desk = descriptor.has_desk();
    let (lane, route) = open_best(node, peer, contact, descriptor, addresses).await?;
    let desk = route.filter(|it| has_desk && matches!(it.dialect, Dialect::Native { .. }));
    Ok(device::wrap(node, peer, lane, desk))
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
        open_route(config, route).await.map(|lane| (lane, route))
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
    let open = |_| open_route(&node.config, route);
    let lane = net::first_to_answer(vec![route.address], node.config.connect_timeout, open).await?;
    Ok(device::wrap(node, peer, lane, None))
}

async fn open_route(config: &Config, route: Route) -> Result<BoxedLane> {
    let lane = open_tcp(config, route).await;
    lane.map_err(|error| error.during(format!("connect to its data port {}", route.address)))
}

async fn open_tcp(config: &Config, route: Route) -> Result<BoxedLane> {
    let (stream, access) = (net::connect(route.address).await?, config.access());
    match route.dialect {
        Dialect::Native { instance } => {
            access::enter(&stream, &access, Purpose::Data { instance }).await?;
        }
        _ => access.check_target(route.address.ip())?,
    }
    let mut lane = TcpLane::over(stream, &route);
    until_idle(&mut lane).await?;
    Ok(Box::new(lane))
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
