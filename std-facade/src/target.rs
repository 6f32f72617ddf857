//! Serving a peer's reads and writes.

use crate::{
    access, device, error::from_fault, listen::Arrival, memory::Exposed, node::Node,
    progress::PROGRESS_LEN_MIN, runtime,
};
use kvferry_core::access::{Denial, Purpose};
use kvferry_hal::Wait;
use kvferry_hal_tcp::{Activity, Session, socket::Stream};
use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

pub(crate) const CONNECTION_COUNT_MAX: usize = 4096;
/// Longer than an initiator keeps an idle connection, so that it is the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub(crate) async fn serve(node: Arc<Node>, stream: Stream, arrival: Arrival) {
    let (peer, instance, access) = (arrival.peer, node.identity.instance, node.config.access());
    let open = async |origin| {
        // In version 1 of its protocol, Mooncake closes as soon as it has sent a write, and would
        // never learn that we had refused it.
        let is_excused =
            origin == Err(Denial::Closed) && node.has_old_local_mooncake.load(Ordering::Relaxed);
        let origin = if is_excused { Ok(()) } else { origin };
        access::admit(&stream, &access, origin, Purpose::Data { instance }).await
    };
    if arrival.admit((&stream, &access), IDLE_TIMEOUT, open).await.is_none() {
        return;
    }
    let mut relay = device::Relay::default();
    let regions = Exposed(node.registry.clone());
    let mut session = Session::new(stream, regions, instance, node.expiries.enrol());
    let mut watchdog = Watchdog::default();
    while !node.is_displaced.load(Ordering::Relaxed) {
        let (event, pause) = match session.poll() {
            Ok(Activity::Blocked(event)) => (event, None),
            Ok(Activity::Paused(pause)) => (Wait::NOTHING, Some(pause)),
            Ok(Activity::Idle(event)) if session.is_native() => {
                let Some(deadline) = watchdog.idle_deadline() else {
                    return log::debug!("dropped {peer}, which was idle");
                };
                runtime::until_either(event, deadline).await;
                continue;
            }
            // Mooncake would fail its next transfer on a connection that we had closed.
            Ok(Activity::Idle(event)) => {
                runtime::until(event).await;
                continue;
            }
            Ok(Activity::Desk) => {
                return Box::pin(device::serve_desk(&node, session.into_socket(), peer)).await;
            }
            Ok(Activity::Relay) => {
                Box::pin(relay.step(&node, &mut session)).await;
                watchdog = Watchdog::default();
                runtime::yield_now().await;
                continue;
            }
            Ok(Activity::Closed) => return,
            Ok(activity) => {
                watchdog.note(activity);
                report(&node, peer, activity);
                runtime::yield_now().await;
                continue;
            }
            Err(fault) => return log::info!("dropped {peer}: {}", from_fault(fault)),
        };
        let Some(deadline) = watchdog.deadline(session.moved_len(), node.config.timeout) else {
            return log::info!("dropped {peer}, whose request has stalled");
        };
        let wake_at = pause.map_or(deadline, |pause| deadline.min(Instant::now() + pause));
        runtime::until_either(event, wake_at).await;
    }
}

fn report(node: &Node, peer: SocketAddr, activity: Activity) {
    match activity {
        Activity::Served(direction, len) => {
            log::debug!("served {peer}: {direction:?} of {len} bytes");
            node.counters.served.add(direction, len);
        }
        Activity::Refused(span) => node.refusals.warn(format_args!(
            "refused {peer} access to {span}: not inside one registered region"
        )),
        _ => {}
    }
}

/// Bounds how long a peer keeps its connection without using it.
#[derive(Default)]
struct Watchdog {
    idle_since: Option<Instant>,
    /// When the current request last made progress, and the session's count of bytes then.
    progress: Option<(Instant, u64)>,
}

impl Watchdog {
    fn note(&mut self, activity: Activity) {
        self.idle_since = None;
        if matches!(activity, Activity::Served(..)) {
            self.progress = None;
        }
    }

    /// When the next request must have begun. `None` if that has passed.
    fn idle_deadline(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.progress = None;
        Some(*self.idle_since.get_or_insert(now) + IDLE_TIMEOUT).filter(|&deadline| now < deadline)
    }

    /// When the current request must have made progress. `None` if that has passed.
    fn deadline(&mut self, moved_len: u64, patience: Duration) -> Option<Instant> {
        let now = Instant::now();
        self.progress.take_if(|(_, earlier_len)| moved_len - *earlier_len >= PROGRESS_LEN_MIN);
        let (since, _) = *self.progress.get_or_insert((now, moved_len));
        Some(since + patience).filter(|&deadline| now < deadline)
    }
}
