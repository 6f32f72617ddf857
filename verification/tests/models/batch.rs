//! The batch under random events, and small ones under all.

use kvferry_core::{
    address::{Block, LocalAddr, RemoteAddr},
    batch::{Failure, IN_FLIGHT_MAX},
    slice::SliceLimits,
};
use kvferry_verification::batch::{DEADLINE, Event, Pair};
use proptest::{collection::vec, prelude::*};

fn claim((piece_count_max, len_max): (usize, u64)) -> Event {
    Event::Claim(SliceLimits { piece_count_max, len_max })
}

fn block((here, there, len): (u64, u64, u64)) -> Block {
    Block { local: LocalAddr(here), remote: RemoteAddr(there), len }
}

fn event() -> impl Strategy<Value = Event> {
    let result = prop_oneof![30 => Just(Ok(())), 1 => any::<u8>().prop_map(Err)];
    prop_oneof![
        20 => (1..4usize, 1..12u64).prop_map(claim),
        40 => (any::<usize>(), result).prop_map(|(at, result)| Event::Complete(at, result)),
        1 => Just(Event::Cancel),
        4 => (0..=DEADLINE).prop_map(Event::Time),
    ]
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn batch_agrees_with_a_queue(
        blocks in vec((0..1000u64, 0..1000u64, 0..9u64).prop_map(block), 0..6),
        events in vec(event(), 0..60),
    ) {
        let mut pair = Pair::new(blocks);
        events.into_iter().for_each(|event| pair.apply(event));
    }
}

#[test]
fn batch_of_five_bytes_agrees_in_every_state() {
    let completions =
        (0..5).flat_map(|at| [Ok(()), Err(1), Err(2)].map(|it| Event::Complete(at, it)));
    let events: Vec<_> = (completions.chain([(1, 1), (1, 9), (2, 3), (9, 9)].map(claim)))
        .chain([Event::Cancel, Event::Time(DEADLINE - 1), Event::Time(DEADLINE)])
        .collect();
    let blocks = [(0, 0, 0), (10, 20, 2), (0, 0, 0), (30, 40, 1), (50, 60, 2)].map(block);
    let states = crate::walk(Pair::new(blocks.into()), &events, Pair::apply);
    for outcome in
        [Ok(()), Err(&Failure::Cancelled), Err(&Failure::TimedOut), Err(&Failure::Error(2))]
    {
        assert!(states.iter().any(|state| state.outcome() == Some(outcome)));
    }
    // No state is stuck: the deadline and the return of the op ids end it.
    for mut state in states {
        state.apply(Event::Time(DEADLINE));
        (0..5).for_each(|at| state.apply(Event::Complete(at, Ok(()))));
        assert!(state.outcome().is_some());
    }
}

#[test]
fn full_batch_gives_a_slice_for_each_that_comes_back() {
    let mut pair = Pair::new(vec![block((0, 0, 100))]);
    (0..=IN_FLIGHT_MAX).for_each(|_| pair.apply(claim((1, 1))));
    for event in [Event::Complete(9, Ok(())), claim((1, 1)), claim((1, 1))] {
        pair.apply(event);
    }
    assert_eq!(pair.outcome(), None);
}
