//! The pool of lanes: no waiter is forgotten, and no lane outlives its closing.

#[path = "../../../std-facade/src/transfer/pool.rs"]
mod shipped;

use crate::bounded_model;
use loom::{future::block_on, thread};
use shipped::{Lease, Pool};
use std::{
    iter,
    pin::pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::Instant,
};

const LANE_COUNT_MAX: usize = 16;

trait Link: Send {
    fn is_reusable(&self) -> bool {
        true
    }

    fn is_stale(&self, _: Instant) -> bool {
        true
    }
}

impl Link for Arc<()> {}

fn exhausted() -> (Pool, Arc<str>, Vec<Lease>) {
    let (pool, peer) = (Pool::default(), Arc::from("peer"));
    let leases = iter::from_fn(|| pool.try_lease(&peer, LANE_COUNT_MAX)).collect();
    (pool, peer, leases)
}

#[test]
fn one_free_lane_serves_all_waiters_in_turn() {
    bounded_model(3, || {
        let (pool, peer, mut leases) = exhausted();
        let lane = Rc::new(crate::Memory::default());
        let waiters = [(); 2].map(|()| {
            let (pool, peer, lane) = (pool.clone(), peer.clone(), lane.clone());
            thread::spawn(move || {
                let _lease = block_on(pool.lease(&peer));
                lane.set(lane.get() + 1);
            })
        });
        leases.pop();
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        assert_eq!(lane.get(), 2);
    });
}

#[test]
fn waiter_that_gives_up_passes_its_turn_on() {
    bounded_model(3, || {
        let (pool, peer, mut leases) = exhausted();
        let waiter = {
            let mut first = pin!(pool.lease(&peer));
            assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let (pool, peer) = (pool.clone(), peer.clone());
            let waiter = thread::spawn(move || block_on(pool.lease(&peer)));
            leases.pop();
            waiter
        };
        assert_eq!(waiter.join().unwrap().peer(), "peer");
    });
}

#[test]
fn lane_that_comes_back_during_close_is_dropped() {
    loom::model(|| {
        let (pool, lane) = (Pool::default(), Arc::new(()));
        let mut lease = pool.try_lease(&"peer".into(), 1).unwrap();
        lease.adopt(Box::new(lane.clone()), false);
        let carrier = thread::spawn(move || drop(lease));
        pool.close();
        carrier.join().unwrap();
        assert_eq!(Arc::strong_count(&lane), 1);
    });
}
