//! Opening a lane to a peer. Each starts from the peer's descriptor, which is how one that has
//! restarted is found again.

use super::pool::BoxedLane;
use crate::{
    Config, Result, access,
    control::client,
    discovery::{self, Contact, Currency},
    error::from_fault,
    fabric,
    node::Node,
    runtime::{self, net},
};
use kvferry_core::access::Purpose;
use kvferry_hal::{Lane, Step};
use kvferry_hal_tcp::{Dialect, Route, TcpLane};
use std::sync::Arc;

pub(super) async fn open_lane(node: &Arc<Node>, peer: &str) -> Result<BoxedLane> {
    discovery::reach(node, peer, Currency::Recent, |contact| open_to(node, peer, contact)).await
}

async fn open_to(node: &Arc<Node>, peer: &str, contact: Arc<Contact>) -> Result<BoxedLane> {
    let config = &node.config;
    let (descriptor, addresses) = client::describe(config, contact.clone()).await?;
    let shares_fabric = node.fabric.reaches(&descriptor);
    if shares_fabric && !descriptor.is_of_kvferry() {
        return fabric::open(node, peer, contact, descriptor, None).await;
    }
    let dialect =
        descriptor.dialect(config.token.is_some(), config.force_mooncake_v1 && !shares_fabric)?;
    let open = |address| async move {
        log::debug!("connecting to {peer:?} at {address} in {dialect:?}");
        let route = Route { address, dialect };
        open_route(config, route).await.map(|lane| (lane, route))
    };
    // TCP comes first in any case, since its handshake shows that the engine admits us.
    let (tcp, route) = net::first_to_answer(addresses, config.connect_timeout, open).await?;
    if shares_fabric {
        return fabric::open(node, peer, contact, descriptor, Some(tcp)).await;
    }
    let offer = descriptor.same_host().filter(|_| matches!(dialect, Dialect::Native { .. }));
    let near = offer.and_then(|offer| node.same_host.open(peer, offer, route));
    Ok(near.unwrap_or_else(|| {
        node.fabric.report_outsider(peer);
        tcp
    }))
}

/// A lane to the very engine that `route` once led to.
pub(super) async fn open_detour(config: &Config, route: Route) -> Result<BoxedLane> {
    let open = |_| open_route(config, route);
    net::first_to_answer(vec![route.address], config.connect_timeout, open).await
}

async fn open_route(config: &Config, route: Route) -> Result<BoxedLane> {
    let lane = open_tcp(config, route).await;
    lane.map_err(|error| error.during(format!("connect to its data port {}", route.address)))
}

async fn open_tcp(config: &Config, route: Route) -> Result<BoxedLane> {
    let stream = net::connect(route.address).await?;
    if let Dialect::Native { instance } = route.dialect {
        access::enter(&stream, config.token.as_ref(), Purpose::Data { instance }).await?;
    }
    let mut lane = TcpLane::over(stream, &route);
    loop {
        match lane.poll().map_err(from_fault)? {
            Step::Idle => return Ok(Box::new(lane)),
            Step::Blocked(event) => runtime::until(event).await,
            Step::Progress | Step::Completed(_) => {}
        }
    }
}
