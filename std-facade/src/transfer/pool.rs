//! Keeping lanes open between transfers, and bounding their number.

use super::Link;
use crate::{
    progress::Progress,
    runtime,
    sync::{Mutex, Unpoisoned},
};
use std::{
    collections::BTreeMap,
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// Further transfers to the peer wait their turn.
pub(super) const PEER_LANE_COUNT_MAX: usize = 16;
/// Over all peers. The one that has been idle longest makes room.
const IDLE_LANE_COUNT_MAX: usize = 512;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub(super) type BoxedLane = Box<dyn Link>;

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Only those with a lane, a lease or a waiter.
    peers: BTreeMap<Arc<str>, Peer>,
    idle_count: usize,
    next_turn: u64,
    sweeper: Option<Waker>,
    is_closed: bool,
}

#[derive(Default)]
struct Peer {
    /// Each with the time since when, the earliest first.
    idle: Vec<(Instant, BoxedLane)>,
    lease_count: usize,
    /// Whether a lane was opened, and none has failed since.
    is_reached: bool,
    /// Whether the last lane that was opened leads to an engine of this process.
    is_own: bool,
    /// That of any transfer to it.
    progress: Arc<Progress>,
    waiters: BTreeMap<u64, Waker>,
}

/// The right to one lane to a peer. A lane that is left in it goes back to the pool.
pub(super) struct Lease {
    pool: Pool,
    peer: Arc<str>,
    pub(super) lane: Option<BoxedLane>,
    /// Whether the peer is an engine of this process.
    pub(super) is_own: bool,
    /// That of any transfer to the peer.
    pub(super) progress: Arc<Progress>,
}

impl Pool {
    /// Waits, in order of arrival, until the peer has a lane to spare.
    pub(super) async fn lease(&self, peer: &Arc<str>) -> Lease {
        if let Some(lease) = self.try_lease(peer, PEER_LANE_COUNT_MAX) {
            return lease;
        }
        let waiter = Waiter::new(self, peer);
        poll_fn(|context| {
            let lease = self.lease_if(peer, |peer| {
                peer.waiters.insert(waiter.turn, context.waker().clone());
                peer.lease_count < PEER_LANE_COUNT_MAX
                    && peer.waiters.keys().next() == Some(&waiter.turn)
            });
            lease.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// A lease, if the peer has fewer than `lease_count_max` and nobody waits for one.
    pub(super) fn try_lease(&self, peer: &Arc<str>, lease_count_max: usize) -> Option<Lease> {
        self.lease_if(peer, |peer| peer.lease_count < lease_count_max && peer.waiters.is_empty())
    }

    pub(super) fn is_reached(&self, peer: &str) -> bool {
        self.0.lock().unpoisoned().peers.get(peer).is_some_and(|peer| peer.is_reached)
    }

    pub(super) fn latest_progress(&self, peer: &str) -> Option<Instant> {
        self.0.lock().unpoisoned().peers.get(peer).map(|peer| peer.progress.latest())
    }

    fn lease_if(&self, name: &Arc<str>, may: impl FnOnce(&mut Peer) -> bool) -> Option<Lease> {
        let (lane, is_own, progress) = self.change(name, |peer| {
            may(peer).then(|| {
                peer.lease_count += 1;
                (peer.idle.pop().map(|(_, lane)| lane), peer.is_own, peer.progress.clone())
            })
        })?;
        let mut lease = Lease { pool: self.clone(), peer: name.clone(), lane, is_own, progress };
        if lease.lane.take_if(|lane| !lane.is_reusable()).is_some() {
            lease.close_idle_lanes();
        }
        Some(lease)
    }

    /// Every change to one peer goes through here, which keeps the totals and wakes who is next.
    fn change<T>(&self, name: &Arc<str>, change: impl FnOnce(&mut Peer) -> T) -> T {
        let mut guard = self.0.lock().unpoisoned();
        let state = &mut *guard;
        let peer = state.peers.entry(name.clone()).or_default();
        state.idle_count -= peer.idle.len();
        let result = change(peer);
        if state.is_closed {
            peer.idle.clear();
        }
        state.idle_count += peer.idle.len();
        let next = peer.waiters.values().next().filter(|_| peer.lease_count < PEER_LANE_COUNT_MAX);
        let wakers = [next.cloned(), state.sweeper.take_if(|_| state.idle_count > 0)];
        if peer.is_unused() {
            state.peers.remove(name);
        }
        let surplus = (state.idle_count > IDLE_LANE_COUNT_MAX).then(|| {
            let earliest = state.peers.values().filter_map(|peer| Some(peer.idle.first()?.0)).min();
            state.take_idle(|since, _| Some(since) == earliest)
        });
        drop(guard);
        drop(surplus);
        wakers.into_iter().flatten().for_each(Waker::wake);
        result
    }

    /// Closes lanes that are not worth keeping. While none is idle it needs no timer.
    pub(crate) async fn sweep_forever(self) {
        loop {
            poll_fn(|context| {
                let mut state = self.0.lock().unpoisoned();
                state.sweeper = (state.idle_count == 0).then(|| context.waker().clone());
                if state.sweeper.is_some() { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            runtime::sleep(SWEEP_PERIOD).await;
            let stale = self.0.lock().unpoisoned().take_idle(|since, lane| lane.is_stale(since));
            drop(stale);
        }
    }

    pub(crate) fn close(&self) {
        let mut state = self.0.lock().unpoisoned();
        state.is_closed = true;
        drop(state.take_idle(|_, _| true));
    }
}

impl State {
    /// For the caller to drop without the lock, since a lane may take a dead peer's memory with it.
    fn take_idle(&mut self, is_due: impl Fn(Instant, &BoxedLane) -> bool) -> Vec<BoxedLane> {
        let mut taken = Vec::new();
        self.peers.retain(|_, peer| {
            let due = peer.idle.extract_if(.., |(since, lane)| is_due(*since, lane));
            taken.extend(due.map(|(_, lane)| lane));
            !peer.is_unused()
        });
        self.idle_count -= taken.len();
        taken
    }
}

impl Peer {
    fn is_unused(&self) -> bool {
        self.idle.is_empty() && self.lease_count == 0 && self.waiters.is_empty()
    }
}

impl Lease {
    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    pub(super) fn adopt(&mut self, lane: BoxedLane, is_own: bool) {
        (self.lane, self.is_own) = (Some(lane), is_own);
        self.pool.change(&self.peer, |peer| (peer.is_reached, peer.is_own) = (true, is_own));
    }

    pub(super) fn close_idle_lanes(&self) {
        self.pool.change(&self.peer, |peer| {
            peer.is_reached = false;
            mem::take(&mut peer.idle)
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.change(&self.peer, |peer| {
            peer.lease_count -= 1;
            peer.idle.extend(self.lane.take().map(|lane| (Instant::now(), lane)));
        });
    }
}

/// A place in a peer's queue, given up on drop.
struct Waiter<'a> {
    pool: &'a Pool,
    peer: &'a Arc<str>,
    turn: u64,
}

impl<'a> Waiter<'a> {
    fn new(pool: &'a Pool, peer: &'a Arc<str>) -> Self {
        let mut state = pool.0.lock().unpoisoned();
        state.next_turn += 1;
        Self { pool, peer, turn: state.next_turn }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.pool.change(self.peer, |peer| peer.waiters.remove(&self.turn));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Path;
    use kvferry_hal::{Fault, Lane, LaneLimits, Op, Step};
    use std::{pin::pin, task::Context};

    /// A lane that is only ever kept.
    struct Unused;

    impl Lane for Unused {
        fn limits(&self) -> LaneLimits {
            unreachable!()
        }

        unsafe fn submit(&mut self, _: Op<'_>) {}

        fn poll(&mut self) -> Result<Step, Fault> {
            Ok(Step::Idle)
        }

        fn is_reusable(&self) -> bool {
            true
        }
    }

    impl Link for Unused {
        fn path(&self) -> Path {
            Path::Tcp
        }

        fn share_count(&self, _: u64, _: u64) -> u64 {
            1
        }

        fn is_stale(&self, _: Instant) -> bool {
            false
        }
    }

    #[test]
    fn waiters_are_served_in_order() {
        let (pool, peer) = (Pool::default(), Arc::from("peer"));
        let mut leases: Vec<_> =
            std::iter::from_fn(|| pool.try_lease(&peer, PEER_LANE_COUNT_MAX)).collect();
        let (mut first, mut second) = (pin!(pool.lease(&peer)), pin!(pool.lease(&peer)));
        let context = &mut Context::from_waker(Waker::noop());
        assert!(first.as_mut().poll(context).is_pending());
        leases.pop();
        assert!(second.as_mut().poll(context).is_pending());
        assert!(first.poll(context).is_ready());
        assert!(second.poll(context).is_ready());
        leases.clear();
        assert!(pool.0.lock().unwrap().peers.is_empty());
    }

    #[test]
    fn longest_idle_lane_makes_room() {
        let pool = Pool::default();
        for peer in 0..=IDLE_LANE_COUNT_MAX {
            let mut lease = pool.try_lease(&peer.to_string().into(), 1).unwrap();
            lease.lane = Some(Box::new(Unused));
        }
        let state = pool.0.lock().unwrap();
        assert_eq!(
            (state.idle_count, state.peers.len()),
            (IDLE_LANE_COUNT_MAX, IDLE_LANE_COUNT_MAX)
        );
        assert!(!state.peers.contains_key("0"));
    }
}
