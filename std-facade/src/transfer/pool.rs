//! Keeping connections open between transfers, and bounding their number.

use super::state::Progress;
use kvferry_os::{
    executor,
    sync::{Instant, Mutex, Unpoisoned},
};
use std::{
    collections::BTreeMap,
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Poll, Waker},
    time::Duration,
};

/// Further transfers to the peer wait their turn.
pub(super) const PEER_CONNECTION_COUNT_MAX: usize = 16;
/// The limit over all peers. The connection that has been idle longest makes room.
const IDLE_COUNT_MAX: usize = 512;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// What the pool asks of an idle connection.
pub(super) trait Pooled {
    fn is_reusable(&self) -> bool;

    fn is_stale(&self, idle_time: Duration) -> bool;
}

pub(super) struct Pool<C>(Arc<Mutex<State<C>>>);

struct State<C> {
    /// Only the peers that have a connection, a checkout or a waiter.
    peers: BTreeMap<Arc<str>, Peer<C>>,
    idle_count: usize,
    next_turn: u64,
    sweeper: Option<Waker>,
    is_closed: bool,
}

struct Peer<C> {
    /// Each with the time since when it has been idle, the earliest first.
    idle: Vec<(Instant, Box<C>)>,
    checkout_count: usize,
    /// Whether a connection was opened, and none has failed since.
    is_reached: bool,
    /// The progress of any transfer to this peer.
    progress: Arc<Progress>,
    waiters: BTreeMap<u64, Waker>,
}

/// The right to one connection to a peer. A connection that is left in it goes back to the pool.
pub(super) struct Checkout<C: Pooled> {
    pool: Pool<C>,
    peer: Arc<str>,
    pub(super) connection: Option<Box<C>>,
    /// The progress of any transfer to the peer.
    pub(super) progress: Arc<Progress>,
}

impl<C> Default for Pool<C> {
    fn default() -> Self {
        let state = State {
            peers: BTreeMap::new(),
            idle_count: 0,
            next_turn: 0,
            sweeper: None,
            is_closed: false,
        };
        Self(Arc::new(Mutex::new(state)))
    }
}

impl<C> Clone for Pool<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C: Pooled> Pool<C> {
    /// Waits, in order of arrival, until the peer has a connection to spare.
    pub(super) async fn check_out(&self, peer: &Arc<str>) -> Checkout<C> {
        let waiter = Waiter::new(self, peer);
        poll_fn(|context| {
            let checkout = self.check_out_if(peer, |peer| {
                peer.waiters.insert(waiter.turn, context.waker().clone());
                peer.checkout_count < PEER_CONNECTION_COUNT_MAX
                    && peer.waiters.keys().next() == Some(&waiter.turn)
            });
            checkout.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// A checkout, if the peer has fewer than `checkout_count_max` and nobody waits for one.
    pub(super) fn try_check_out(
        &self,
        peer: &Arc<str>,
        checkout_count_max: usize,
    ) -> Option<Checkout<C>> {
        self.check_out_if(peer, |peer| {
            peer.checkout_count < checkout_count_max && peer.waiters.is_empty()
        })
    }

    pub(super) fn is_reached(&self, peer: &str) -> bool {
        self.0.lock().unpoisoned().peers.get(peer).is_some_and(|peer| peer.is_reached)
    }

    pub(super) fn latest_progress(&self, peer: &str) -> Option<Instant> {
        self.0.lock().unpoisoned().peers.get(peer).map(|peer| peer.progress.latest())
    }

    fn check_out_if(
        &self,
        name: &Arc<str>,
        may: impl FnOnce(&mut Peer<C>) -> bool,
    ) -> Option<Checkout<C>> {
        let (connection, progress) = self.change(name, |peer| {
            may(peer).then(|| {
                peer.checkout_count += 1;
                (peer.idle.pop().map(|(_, connection)| connection), peer.progress.clone())
            })
        })?;
        let mut checkout =
            Checkout { pool: self.clone(), peer: name.clone(), connection, progress };
        if checkout.connection.take_if(|connection| !connection.is_reusable()).is_some() {
            checkout.close_idle_connections();
        }
        Some(checkout)
    }

    /// Every change to one peer goes through here, which keeps the totals and wakes who is next.
    fn change<T>(&self, name: &Arc<str>, change: impl FnOnce(&mut Peer<C>) -> T) -> T {
        let mut guard = self.0.lock().unpoisoned();
        let state = &mut *guard;
        let peer = state.peers.entry(name.clone()).or_insert_with(Peer::new);
        state.idle_count -= peer.idle.len();
        let result = change(peer);
        if state.is_closed {
            peer.idle.clear();
        }
        state.idle_count += peer.idle.len();
        let next = peer
            .waiters
            .values()
            .next()
            .filter(|_| peer.checkout_count < PEER_CONNECTION_COUNT_MAX);
        let wakers = [next.cloned(), state.sweeper.take_if(|_| state.idle_count > 0)];
        if peer.is_unused() {
            state.peers.remove(name);
        }
        let surplus = (state.idle_count > IDLE_COUNT_MAX).then(|| {
            let earliest = state.peers.values().filter_map(|peer| Some(peer.idle.first()?.0)).min();
            state.take_idle(|since, _| Some(since) == earliest)
        });
        drop(guard);
        drop(surplus);
        wakers.into_iter().flatten().for_each(Waker::wake);
        result
    }

    /// Closes connections that are not worth keeping. While none is idle it needs no timer.
    pub(super) async fn sweep_forever(self) {
        loop {
            poll_fn(|context| {
                let mut state = self.0.lock().unpoisoned();
                state.sweeper = (state.idle_count == 0).then(|| context.waker().clone());
                if state.sweeper.is_some() { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            executor::sleep(SWEEP_PERIOD).await;
            let stale = self
                .0
                .lock()
                .unpoisoned()
                .take_idle(|since, connection| connection.is_stale(since.elapsed()));
            drop(stale);
        }
    }

    pub(super) fn close(&self) {
        let mut state = self.0.lock().unpoisoned();
        state.is_closed = true;
        drop(state.take_idle(|_, _| true));
    }
}

impl<C> State<C> {
    /// Takes out the idle connections that are due. The caller drops them without the lock, since
    /// that is slow for a connection that has the last mapping of a dead peer's memory.
    fn take_idle(&mut self, is_due: impl Fn(Instant, &C) -> bool) -> Vec<Box<C>> {
        let mut taken = Vec::new();
        self.peers.retain(|_, peer| {
            let due = peer.idle.extract_if(.., |(since, connection)| is_due(*since, connection));
            taken.extend(due.map(|(_, connection)| connection));
            !peer.is_unused()
        });
        self.idle_count -= taken.len();
        taken
    }
}

impl<C> Peer<C> {
    fn new() -> Self {
        let (idle, progress, waiters) = Default::default();
        Self { idle, checkout_count: 0, is_reached: false, progress, waiters }
    }

    fn is_unused(&self) -> bool {
        self.idle.is_empty() && self.checkout_count == 0 && self.waiters.is_empty()
    }
}

impl<C: Pooled> Checkout<C> {
    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    pub(super) fn adopt(&mut self, connection: Box<C>) {
        self.connection = Some(connection);
        self.pool.change(&self.peer, |peer| peer.is_reached = true);
    }

    pub(super) fn close_idle_connections(&self) {
        self.pool.change(&self.peer, |peer| {
            peer.is_reached = false;
            mem::take(&mut peer.idle)
        });
    }
}

impl<C: Pooled> Drop for Checkout<C> {
    fn drop(&mut self) {
        self.pool.change(&self.peer, |peer| {
            peer.checkout_count -= 1;
            peer.idle.extend(self.connection.take().map(|connection| (Instant::now(), connection)));
        });
    }
}

/// A place in a peer's queue, given up on drop.
struct Waiter<'a, C: Pooled> {
    pool: &'a Pool<C>,
    peer: &'a Arc<str>,
    turn: u64,
}

impl<'a, C: Pooled> Waiter<'a, C> {
    fn new(pool: &'a Pool<C>, peer: &'a Arc<str>) -> Self {
        let mut state = pool.0.lock().unpoisoned();
        state.next_turn += 1;
        Self { pool, peer, turn: state.next_turn }
    }
}

impl<C: Pooled> Drop for Waiter<'_, C> {
    fn drop(&mut self) {
        self.pool.change(self.peer, |peer| peer.waiters.remove(&self.turn));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::{pin::pin, task::Context};

    impl Pooled for () {
        fn is_reusable(&self) -> bool {
            true
        }

        fn is_stale(&self, _: Duration) -> bool {
            false
        }
    }

    #[test]
    fn waiters_are_served_in_order() {
        let (pool, peer) = (Pool::<()>::default(), Arc::from("peer"));
        let mut checkouts: Vec<_> =
            std::iter::from_fn(|| pool.try_check_out(&peer, PEER_CONNECTION_COUNT_MAX)).collect();
        let (mut first, mut second) = (pin!(pool.check_out(&peer)), pin!(pool.check_out(&peer)));
        let context = &mut Context::from_waker(Waker::noop());
        assert!(first.as_mut().poll(context).is_pending());
        checkouts.pop();
        assert!(second.as_mut().poll(context).is_pending());
        assert!(first.poll(context).is_ready());
        assert!(second.poll(context).is_ready());
        checkouts.clear();
        assert!(pool.0.lock().unwrap().peers.is_empty());
    }

    #[test]
    fn longest_idle_connection_makes_room() {
        let pool = Pool::default();
        for peer in 0..=IDLE_COUNT_MAX {
            let mut checkout = pool.try_check_out(&peer.to_string().into(), 1).unwrap();
            checkout.connection = Some(Box::new(()));
        }
        let state = pool.0.lock().unwrap();
        assert_eq!((state.idle_count, state.peers.len()), (IDLE_COUNT_MAX, IDLE_COUNT_MAX));
        assert!(!state.peers.contains_key("0"));
    }
}
