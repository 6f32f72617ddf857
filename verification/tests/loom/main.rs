//! The shipped synchronisation, in every order that loom can find.
//!
//! The files below are compiled here against a `sync` that is loom's. Payload memory is a
//! loom cell, which fails the model if two threads reach it with nothing between them.

#[path = "../../../hal-shm/src/catalog.rs"]
mod catalog;
#[path = "../../../std-facade/src/transfer/completion.rs"]
mod completion;
#[path = "../../../core/src/gate.rs"]
#[expect(unreachable_pub, reason = "it is public in its own crate")]
mod gate;
#[path = "../../../hal-shm/src/seat.rs"]
#[expect(dead_code, reason = "its counters guard nothing")]
mod seat;

mod batch;
mod same_host;
mod unregister;

mod sync {
    pub(crate) use loom::sync::{
        Condvar, Mutex,
        atomic::{AtomicU32, AtomicU64, Ordering, fence},
    };

    pub(crate) trait Unpoisoned<G> {
        fn unpoisoned(self) -> G;
    }

    impl<G> Unpoisoned<G> for std::sync::LockResult<G> {
        fn unpoisoned(self) -> G {
            self.unwrap()
        }
    }
}

/// A byte of payload.
type Memory = loom::cell::Cell<u8>;
