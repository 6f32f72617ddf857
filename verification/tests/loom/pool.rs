//! The pool of connections: no waiter is forgotten, and no connection outlives its closing.

#[path = "../../../std-facade/src/transfer/pool.rs"]
mod shipped;

/// Takes no note of progress.
mod state {
    #[derive(Default)]
    pub(super) struct Progress;

    impl Progress {
        pub(super) fn latest(&self) -> crate::sync::Instant {
            crate::sync::Instant::now()
        }
    }
}

use crate::bounded_model;
use loom::{future::block_on, thread};
use shipped::{Checkout, PEER_CONNECTION_COUNT_MAX, Pooled};
use std::{
    iter,
    pin::pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

type Pool = shipped::Pool<Arc<()>>;

impl Pooled for Arc<()> {
    fn is_reusable(&self) -> bool {
        true
    }

    fn is_stale(&self, _: Duration) -> bool {
        true
    }
}

fn exhausted() -> (Pool, Arc<str>, Vec<Checkout<Arc<()>>>) {
    let (pool, peer) = (Pool::default(), Arc::from("peer"));
    let checkouts =
        iter::from_fn(|| pool.try_check_out(&peer, PEER_CONNECTION_COUNT_MAX)).collect();
    (pool, peer, checkouts)
}

#[test]
fn one_free_connection_serves_all_waiters_in_turn() {
    bounded_model(3, || {
        let (pool, peer, mut checkouts) = exhausted();
        let connection = Rc::new(crate::Memory::default());
        let waiters = [(); 2].map(|()| {
            let (pool, peer, connection) = (pool.clone(), peer.clone(), connection.clone());
            thread::spawn(move || {
                let _checkout = block_on(pool.check_out(&peer));
                connection.set(connection.get() + 1);
            })
        });
        checkouts.pop();
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        assert_eq!(connection.get(), 2);
    });
}

#[test]
fn waiter_that_gives_up_passes_its_turn_on() {
    bounded_model(3, || {
        let (pool, peer, mut checkouts) = exhausted();
        let waiter = {
            let mut first = pin!(pool.check_out(&peer));
            assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let (pool, peer) = (pool.clone(), peer.clone());
            let waiter = thread::spawn(move || block_on(pool.check_out(&peer)));
            checkouts.pop();
            waiter
        };
        assert_eq!(waiter.join().unwrap().peer(), "peer");
    });
}

#[test]
fn connection_that_comes_back_during_close_is_dropped() {
    loom::model(|| {
        let (pool, connection) = (Pool::default(), Arc::new(()));
        let mut checkout = pool.try_check_out(&"peer".into(), 1).unwrap();
        checkout.adopt(Box::new(connection.clone()));
        let driver = thread::spawn(move || drop(checkout));
        pool.close();
        driver.join().unwrap();
        assert_eq!(Arc::strong_count(&connection), 1);
    });
}
