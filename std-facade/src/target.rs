//! Serving a peer's reads and writes.

use crate::{
    access, device, error::from_fault, listen::Arrival, memory::Exposed, node::Node, runtime,
};
use kvferry_core::access::Purpose;
use kvferry_hal_tcp::{Activity, Session, socket::Stream};
use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

pub(crate) const CONNECTION_COUNT_MAX: usize = 4096;
/// Longer than an initiator keeps an idle connection, so that it is the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub(crate) async fn serve(node: Arc<Node>, stream: Stream, arrival: Arrival) {
    let (peer, instance, access) = (arrival.peer, node.identity.instance, node.config.access());
    let open =
        async |origin| access::admit(&stream, &access, origin, Purpose::Data { instance }).await;
    if arrival.admit((&stream, &access), IDLE_TIMEOUT, open).await.is_none() {
        return;
    }
    let mut relay = device::Relay::default();
    let mut session = Session::new(stream, Exposed(node.registry.clone()), instance);
    let mut stalled_since = None;
    while !node.is_displaced.load(Ordering::Relaxed) {
        match session.poll() {
            Ok(Activity::Progress) => {}
            Ok(Activity::Served(direction, len)) => {
                log::debug!("served {peer}: {direction:?} of {len} bytes");
                node.counters.served.add(direction, len);
            }
            Ok(Activity::Refused(span)) => {
                node.refusals.warn(format_args!(
                    "refused {peer} access to {span}: not inside one registered region"
                ));
            }
            Ok(Activity::Relay) => Box::pin(relay.step(&node, &mut session)).await,
            Ok(Activity::Desk) => {
                return Box::pin(device::serve_desk(&node, session.into_socket(), peer)).await;
            }
            Ok(Activity::Idle(event)) => {
                runtime::until(event).await;
                continue;
            }
            Ok(Activity::Blocked(event)) => {
                let stall = stalled_since.get_or_insert_with(Instant::now).elapsed();
                let Some(patience) = node.config.timeout.checked_sub(stall) else {
                    return log::info!("dropped {peer}, which stalled in a request for {stall:?}");
                };
                runtime::within(patience, runtime::until(event)).await;
                continue;
            }
            Ok(Activity::Closed) => return,
            Err(fault) => return log::info!("dropped {peer}: {}", from_fault(fault)),
        }
        stalled_since = None;
        runtime::yield_now().await;
    }
}
