//! The store's masters, holders and clients, on a simulated network, clock and etcd.
//!
//! A seed decides everything. `SEEDS=17` runs one and shows its log, and `SEEDS=0..100000` many.

mod checker;
mod disk;
mod durability;
mod etcd;
mod faults;
mod host;
mod master;
mod memory;
mod network;
mod scenario;
mod state;
mod tasks;
mod workload;
mod world;

use checker::Tally;
use std::{ops::Range, panic, thread};

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        println!("{:.3?}: {}", world::now(), record.args());
    }

    fn flush(&self) {}
}

fn seeds() -> Range<u64> {
    kvferry_verification::seeds(0..1000)
}

fn run(seed: u64) -> Option<Tally> {
    let tally = panic::catch_unwind(|| scenario::run(seed)).ok();
    if tally.is_none() {
        let faults = world::world(|it| it.checker.faults.join("\n  "));
        println!("seed {seed} fails, and SEEDS={seed} runs it alone. Its faults:\n  {faults}");
    }
    tally
}

#[test]
fn promises_hold_under_every_seed() {
    if seeds().count() == 1 && log::set_logger(&Printer).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    let share =
        |first| move || seeds().skip(first).step_by(thread_count).map(|it| (it, run(it))).collect();
    let threads: Vec<_> = (0..thread_count).map(|first| thread::spawn(share(first))).collect();
    let runs: Vec<_> = threads.into_iter().flat_map::<Vec<_>, _>(|it| it.join().unwrap()).collect();
    let failed: Vec<_> = runs.iter().filter(|it| it.1.is_none()).map(|it| it.0).collect();
    assert!(failed.is_empty(), "{} seeds fail: {failed:?}", failed.len());

    let mut total = Tally::new();
    for (event, count) in runs.into_iter().filter_map(|it| it.1).flatten() {
        *total.entry(event).or_default() += count;
    }
    println!("{total:#?}");
    // A simulation in which these never happen proves nothing.
    let common = ["evicted", "kept", "loaded", "read", "rebuilt", "recovered", "removed", "upsert"];
    let rare = ["drained", "dropped replica index", "log saved", "read, failed"];
    let of_disks = ["damaged", "kept on disk", "relocated", "torn"];
    let shares = [(&common[..], 1), (&rare, 20), (&of_disks, 100)];
    for (event, share) in
        shares.into_iter().flat_map(|(events, share)| events.iter().map(move |it| (it, share)))
    {
        let count = total.get(event).copied().unwrap_or(0);
        assert!(
            seeds().count() < 1000 || count * share > seeds().count() as u64,
            "{event}: {count}"
        );
    }
}

#[test]
fn a_seed_repeats_itself() {
    assert_eq!([0, 1, 2, 3].map(run), [0, 1, 2, 3].map(run));
    assert_ne!(run(0), run(2));
}
