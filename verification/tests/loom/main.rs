//! The shipped synchronisation, in every order that loom can find.
//!
//! Each `#[path]` module is a shipped file, compiled here against a `sync` that is loom's. Its
//! neighbours that only call the kernel or a driver have stand-ins, under the same names. Payload
//! memory is a loom cell, which fails the model if two threads reach it with nothing between them.

#![allow(dead_code, unreachable_pub, reason = "the shipped files do more than is modelled")]
#![allow(unexpected_cfgs, reason = "they name the features of their own crates")]

#[path = "../../../hal-shm/src/catalog.rs"]
mod catalog;
#[path = "../../../std-facade/src/transfer/completion.rs"]
mod completion;
#[path = "../../../std-facade/src/error.rs"]
mod error;
#[path = "../../../core/src/gate.rs"]
mod gate;
#[path = "../../../std-facade/src/progress.rs"]
mod progress;
#[path = "../../../hal-shm/src/seat.rs"]
mod seat;

mod batch;
mod device;
mod fabric;
mod memory;
mod pool;
mod runtime;
mod same_host;
mod shared_core;
mod sync;
mod unregister;

use error::{Error, ErrorKind, Result};
use kvferry_core::address::{LocalAddr, Span};
use shared_core::{election, machine, master};

/// A byte of payload.
type Memory = loom::cell::Cell<u8>;

/// For a model that is too long to run in every order: all orders in which threads are stopped in
/// mid-run at most `preemption_count_max` times.
fn bounded_model(preemption_count_max: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemption_count_max);
    builder.check(model);
}

/// A process that never forks.
mod owner {
    pub(crate) struct Owner;

    impl Owner {
        pub(crate) fn this_process() -> Self {
            Self
        }

        pub(crate) fn check(&self) -> crate::Result<()> {
            Ok(())
        }
    }
}
