//! Opening a lane to a peer. Each starts from the peer's descriptor, which is how one that has
//! restarted is found again.

use super::pool::BoxedLane;
use crate::{
    Config, Result, access,
    control::client,
    discovery::{self, Currency},
    error::from_fault,
    node::Node,
    runtime::{self, net},
};
use kvferry_core::access::Purpose;
use kvferry_hal::{Lane, Step};
use kvferry_hal_tcp::{Dialect, Route, TcpLane};

pub(super) async fn open_lane(node: &Node, peer: &str) -> Result<BoxedLane> {
    let config = &node.config;
    let attempt = |contact| async move {
        let (descriptor, addresses) = client::describe(config, contact).await?;
        let dialect = descriptor.dialect(config.token.is_some(), config.force_mooncake_v1)?;
        let offer = descriptor.same_host().filter(|_| matches!(dialect, Dialect::Native { .. }));
        let open = |address| async move {
            log::debug!("connecting to {peer:?} at {address} in {dialect:?}");
            let route = Route { address, dialect };
            // TCP comes first in any case, since its handshake shows that the engine admits us.
            let lane = open_route(config, route).await?;
            Ok(offer.and_then(|offer| node.same_host.open(peer, offer, route)).unwrap_or(lane))
        };
        net::first_to_answer(addresses, config.connect_timeout, open).await
    };
    discovery::reach(node, peer, Currency::Recent, attempt).await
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
