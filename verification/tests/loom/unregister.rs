//! Unregistering against transfers in flight.

use crate::{Memory, in_flight::InFlightGuard};
use loom::thread;
use std::rc::Rc;

#[derive(Default)]
struct Region {
    in_flight: InFlightGuard,
    bytes: [Memory; 2],
}

/// A session, which copies into its own part of the region in `step_count` steps.
fn serve(region: &Rc<Region>, index: usize, step_count: u8) -> thread::JoinHandle<u8> {
    let region = region.clone();
    thread::spawn(move || {
        let copy = |step| {
            region.bytes[index].set(step);
            region.in_flight.leave();
        };
        (1..=step_count)
            .take_while(|_| region.in_flight.enter())
            .inspect(|&step| copy(step))
            .last()
            .unwrap_or(0)
    })
}

/// Unregisters, and takes the memory back as its owner would.
fn unregister(region: &Region) -> [u8; 2] {
    region.in_flight.close();
    assert!(region.in_flight.is_closed());
    while !region.in_flight.is_drained() {
        thread::yield_now();
    }
    region.bytes.each_ref().map(|byte| byte.replace(u8::MAX))
}

#[test]
fn no_session_touches_memory_after_unregister() {
    for step_counts in [[3, 0], [1, 1]] {
        loom::model(move || {
            let region = Rc::new(Region::default());
            let sessions = [0, 1].map(|index| serve(&region, index, step_counts[index]));
            let seen = unregister(&region);
            assert_eq!(sessions.map(|session| session.join().unwrap()), seen);
            assert_eq!(region.bytes.each_ref().map(Memory::get), [u8::MAX; 2]);
        });
    }
}
