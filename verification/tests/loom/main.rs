//! The shipped synchronisation, in every order that loom can find.
//!
//! Each `#[path]` module is a shipped file, compiled here against a `sync` that is loom's. Its
//! neighbours that only call the kernel or a driver have stand-ins, under the same names. Payload
//! memory is a loom cell, which fails the model if two threads reach it with nothing between them.

#![allow(
    dead_code,
    unreachable_pub,
    unused_imports,
    reason = "the shipped files do more than is modelled"
)]
#![allow(clippy::duplicate_mod, reason = "some files are modelled alone, and within the driver")]
#![allow(unexpected_cfgs, reason = "they name the features of their own crates")]

// The shipped files find the modules of `kvferry_os` here.
extern crate self as kvferry_os;

#[path = "../../../hal-shm/src/hazard.rs"]
mod hazard;
#[path = "../../../core/src/in_flight.rs"]
mod in_flight;
#[path = "../../../os/src/panic.rs"]
mod panic;
#[path = "../../../hal-shm/src/region_table.rs"]
mod region_table;
#[path = "../../../hal-shm/src/ring_header.rs"]
mod ring_header;
#[path = "../../../std-facade/src/traffic.rs"]
mod traffic;
#[path = "../../../std-facade/src/transports.rs"]
mod transports;
#[path = "../../../os/src/warning.rs"]
mod warning;
#[path = "../../../std-facade/src"]
mod facade {
    pub(crate) mod transfer;
}

#[path = "../shared/mock_connector.rs"]
mod mock_connector;
#[path = "../shared/process.rs"]
mod process;
mod sync;

mod batch;
mod driver;
mod event_queue;
mod executor;
mod memory;
mod pool;
mod ring;
mod same_host;
mod shared_core;
mod staging;
mod unregister;

use facade::transfer;
use shared_core::{election, machine, master};

/// A byte of payload.
type Memory = loom::cell::Cell<u8>;

/// For a model that is too long to run in every order: all orders in which threads are stopped in
/// mid-run at most `preemption_count_max` times.
fn bounded_model(preemption_count_max: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemption_count_max);
    builder.max_branches = 10_000;
    builder.check(model);
}
