//! The engine's shipped driver and pool, on a simulated clock and executor, over mock transports
//! that fail.
//!
//! A seed decides everything. `SEEDS=17` runs one, and `SEEDS=0..100000` many.

#![allow(
    dead_code,
    unreachable_pub,
    unused_imports,
    reason = "the shipped files do more than is simulated"
)]

// The shipped files find the modules of `kvferry_os` here.
extern crate self as kvferry_os;

#[path = "../../../os/src/panic.rs"]
mod panic;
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

mod executor;
#[path = "../shared/mock_connector.rs"]
mod mock_connector;
#[path = "../shared/process.rs"]
mod process;
mod sync;

mod network;
mod scenario;

use facade::transfer;
use kvferry_verification::seeds;
use std::collections::BTreeMap;

#[test]
fn transfers_keep_their_promises_under_every_seed() {
    let (seeds, mut tally) = (seeds(0..5000), BTreeMap::<_, usize>::new());
    for seed in seeds.clone() {
        let events = std::panic::catch_unwind(|| scenario::run(seed));
        let events =
            events.unwrap_or_else(|_| panic!("seed {seed} fails; SEEDS={seed} runs it alone"));
        events.into_iter().for_each(|event| *tally.entry(event).or_default() += 1);
    }
    println!("{tally:#?}");
    // A simulation in which these never happen proves nothing.
    for event in ["cancelled", "failed", "fell back", "late write", "succeeded", "timed out"] {
        let (count, seed_count) = (tally.get(event).copied().unwrap_or(0), seeds.clone().count());
        assert!(seed_count < 1000 || count * 20 > seed_count, "{event}: {count}");
    }
}

#[test]
fn a_seed_repeats_itself() {
    assert_eq!([0, 1, 2, 3].map(scenario::run), [0, 1, 2, 3].map(scenario::run));
    assert_ne!(scenario::run(0), scenario::run(2));
}
