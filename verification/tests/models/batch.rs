//! The batch against a queue of single bytes.

use core::time::Duration;
use kvferry_core::{
    address::{Block, LocalAddr, RemoteAddr},
    batch::{Batch, Failure, Ticket},
    slice::SliceLimits,
};
use proptest::{collection::vec, prelude::*, sample::Index};
use std::collections::VecDeque;

const DEADLINE: u64 = 10;

#[derive(Clone, Debug)]
enum Event {
    Claim(SliceLimits),
    /// Of any ticket ever given out, so it may be late or repeated.
    Complete(Index, Result<(), u8>),
    Cancel,
    Time(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let limits = (1..4usize, 1..12u64)
        .prop_map(|(piece_count_max, len_max)| SliceLimits { piece_count_max, len_max });
    let result = prop_oneof![30 => Just(Ok(())), 1 => any::<u8>().prop_map(Err)];
    prop_oneof![
        20 => limits.prop_map(Event::Claim),
        40 => (any::<Index>(), result).prop_map(|(index, result)| Event::Complete(index, result)),
        1 => Just(Event::Cancel),
        4 => (0..=DEADLINE).prop_map(Event::Time),
    ]
}

fn block() -> impl Strategy<Value = Block> {
    (0..1000u64, 0..1000u64, 0..9u64).prop_map(|(here, there, len)| Block {
        local: LocalAddr(here),
        remote: RemoteAddr(there),
        len,
    })
}

fn bytes_of(block: Block) -> impl Iterator<Item = (u64, u64)> {
    (0..block.len).map(move |at| (block.local.0 + at, block.remote.0 + at))
}

struct Model {
    unclaimed: VecDeque<(u64, u64)>,
    /// Every ticket, and whether it is still out.
    tickets: Vec<(Ticket, bool)>,
    failure: Option<Failure<u8>>,
}

impl Model {
    fn outcome(&self) -> Option<Result<(), &Failure<u8>>> {
        match &self.failure {
            _ if self.tickets.iter().any(|&(_, is_out)| is_out) => None,
            Some(failure) => Some(Err(failure)),
            None => self.unclaimed.is_empty().then_some(Ok(())),
        }
    }

    fn fail(&mut self, failure: Failure<u8>) {
        if self.outcome().is_none() {
            self.failure.get_or_insert(failure);
        }
    }
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn batch_agrees_with_a_queue(blocks in vec(block(), 0..6), events in vec(event(), 0..60)) {
        let mut batch = Batch::new(&blocks, Duration::from_secs(DEADLINE));
        let unclaimed = blocks.iter().copied().flat_map(bytes_of).collect();
        let mut model = Model { unclaimed, tickets: Vec::new(), failure: None };
        for event in events {
            match event {
                Event::Claim(limits) => {
                    let claim = batch.claim(&blocks, limits);
                    let has_more = model.failure.is_none() && !model.unclaimed.is_empty();
                    prop_assert_eq!(claim.is_some(), has_more);
                    let Some((ticket, slice)) = claim else { continue };
                    let pieces: Vec<_> = slice.pieces(&blocks).collect();
                    prop_assert!((1..=limits.piece_count_max).contains(&pieces.len()));
                    prop_assert!(pieces.iter().all(|piece| piece.len > 0));
                    prop_assert_eq!(slice.byte_count(), pieces.iter().map(|p| p.len).sum::<u64>());
                    prop_assert!(slice.byte_count() <= limits.len_max);
                    for byte in pieces.into_iter().flat_map(bytes_of) {
                        prop_assert_eq!(Some(byte), model.unclaimed.pop_front());
                    }
                    model.tickets.push((ticket, true));
                }
                Event::Complete(..) if model.tickets.is_empty() => {}
                Event::Complete(index, result) => {
                    let (ticket, is_out) = *index.get(&model.tickets);
                    batch.complete(ticket, result.map_err(Failure::Error));
                    if let (true, Err(error)) = (is_out, result) {
                        model.fail(Failure::Error(error));
                    }
                    index.get_mut(&mut model.tickets).1 = false;
                }
                Event::Cancel => {
                    batch.stop(Failure::Cancelled);
                    model.fail(Failure::Cancelled);
                }
                Event::Time(now) => {
                    batch.handle_time(Duration::from_secs(now));
                    if now >= DEADLINE {
                        model.fail(Failure::TimedOut);
                    }
                }
            }
            prop_assert_eq!(batch.outcome(), model.outcome());
            prop_assert_eq!(batch.is_running(), model.failure.is_none() && model.outcome().is_none());
        }
    }
}
