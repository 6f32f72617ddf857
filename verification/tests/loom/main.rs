//! The shipped synchronisation, in every order that loom can find.
//!
//! The two files below are compiled here against a `sync` that is loom's. Payload memory is a
//! loom cell, which fails the model if two threads reach it with nothing between them.

#[path = "../../../std-facade/src/transfer/completion.rs"]
mod completion;
#[path = "../../../core/src/gate.rs"]
#[expect(unreachable_pub, reason = "it is public in its own crate")]
mod gate;

mod batch;
mod unregister;

mod sync {
    pub(crate) use loom::sync::{
        Condvar, Mutex,
        atomic::{AtomicU32, Ordering},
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
