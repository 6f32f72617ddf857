//! Connections that are not yet admitted. They have a limit of their own, so that strangers can use
//! up neither a port's connections nor the process's descriptors.

use crate::{
    Error, ErrorKind, Result,
    access::{Access, denied},
    runtime::{self, net},
    sync::{Mutex, Unpoisoned},
    throttle::Throttle,
};
use kvferry_core::access::Denial;
use kvferry_os::socket::descriptor_count_max;
use std::{
    collections::BTreeMap,
    net::{SocketAddr, TcpStream},
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

const PROOF_TIMEOUT: Duration = Duration::from_secs(5);
const COUNT_MAX: usize = 256;
/// No connection is closed for a newer one before it has had this long, so a burst of real peers
/// only waits.
const GRACE: Duration = Duration::from_millis(250);
const FULL_PAUSE: Duration = Duration::from_millis(1);

/// Those of one port.
#[derive(Default)]
pub(super) struct Unproved {
    state: Mutex<State>,
    denials: Throttle,
}

#[derive(Default)]
struct State {
    added_count: u64,
    /// By number, each with the time when it came and the waker of its task.
    waiting: BTreeMap<u64, (Instant, Waker)>,
}

/// A new connection's place among them, which it leaves on drop.
pub(crate) struct Arrival {
    pub(crate) peer: SocketAddr,
    unproved: Arc<Unproved>,
    number: u64,
}

impl Unproved {
    /// Returns when one more may be added. The oldest is closed if need be.
    pub(super) async fn make_room(&self) {
        while !self.try_to_make_room() {
            runtime::sleep(FULL_PAUSE).await;
        }
    }

    fn try_to_make_room(&self) -> bool {
        let count_max = (descriptor_count_max() / 16).clamp(1, COUNT_MAX);
        let waiting = &mut self.state.lock().unpoisoned().waiting;
        if waiting.len() >= count_max
            && let Some(oldest) = waiting.first_entry().filter(|it| it.get().0.elapsed() > GRACE)
        {
            oldest.remove().1.wake();
        }
        waiting.len() < count_max
    }

    pub(super) fn add(self: &Arc<Self>, peer: SocketAddr) -> Arrival {
        let state = &mut *self.state.lock().unpoisoned();
        state.added_count += 1;
        state.waiting.insert(state.added_count, (Instant::now(), Waker::noop().clone()));
        Arrival { peer, unproved: self.clone(), number: state.added_count }
    }
}

impl Arrival {
    /// What `open` gives, unless it turns the peer away, which is logged. `open` is told whether the
    /// peer's origin admits it. If so it has `patience`, and otherwise a short time for its proof.
    pub(crate) async fn admit<T>(
        self,
        (stream, access): (&TcpStream, &Access),
        patience: Duration,
        open: impl AsyncFnOnce(std::result::Result<(), Denial>) -> Result<T>,
    ) -> Option<T> {
        let (peer, unproved) = (self.peer, self.unproved.clone());
        let report = |error: Error| {
            // A health check connects and leaves, and deserves no warning.
            if error.kind() != ErrorKind::Unreachable {
                unproved.denials.warn(format_args!("turned {peer} away: {error}"));
            }
        };
        let origin = access.check_origin(stream.local_addr().ok()?, peer).map_err(report).ok()?;
        if origin.is_ok() {
            drop(self);
            return runtime::within(patience, open(origin)).await?.map_err(report).ok();
        }
        let deadline = Instant::now() + PROOF_TIMEOUT;
        let may_wait = |waker: &Waker| Instant::now() < deadline && self.has_place(waker);
        let opened = runtime::as_long_as(deadline, may_wait, open(origin)).await;
        let late = || Err(denied("it did not prove KVFERRY_TOKEN in time"));
        let admitted = opened.unwrap_or_else(late).map_err(report).ok();
        if admitted.is_none() {
            runtime::as_long_as(deadline, may_wait, net::drain(stream)).await;
        }
        admitted
    }

    /// Whether it is yet to be closed for a newer one. `waker` is called when that happens.
    fn has_place(&self, waker: &Waker) -> bool {
        let waiting = &mut self.unproved.state.lock().unpoisoned().waiting;
        waiting.get_mut(&self.number).map(|(_, known)| known.clone_from(waker)).is_some()
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.unproved.state.lock().unpoisoned().waiting.remove(&self.number);
    }
}
