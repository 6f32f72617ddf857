//! The batch against a queue of single bytes.

use core::time::Duration;
use kvferry_core::{
    address::Block,
    batch::{Batch, Failure, IN_FLIGHT_MAX, OpId},
    slice::SliceLimits,
};
use std::collections::VecDeque;

/// In seconds.
pub const DEADLINE: u64 = 10;

/// What can happen to a batch.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A driver asks for a slice.
    Claim(SliceLimits),
    /// Completes the op id at this position among all ever given out, so it may be
    /// late or repeated.
    Complete(usize, Result<(), u8>),
    /// Its owner gives it up.
    Cancel,
    /// It is told the time, in seconds.
    Time(u64),
}

/// A batch and its model.
#[derive(Clone, Debug)]
pub struct Pair {
    batch: Batch<u8>,
    blocks: Vec<Block>,
    unclaimed: VecDeque<(u64, u64)>,
    /// Every op id, and whether it is still out.
    op_ids: Vec<(OpId, bool)>,
    failure: Option<Failure<u8>>,
}

fn bytes_of(block: Block) -> impl Iterator<Item = (u64, u64)> {
    (0..block.len).map(move |at| (block.local.0 + at, block.remote.0 + at))
}

impl Pair {
    /// The blocks are short.
    pub fn new(blocks: Vec<Block>) -> Self {
        Self {
            batch: Batch::new(&blocks, Duration::from_secs(DEADLINE)),
            unclaimed: blocks.iter().copied().flat_map(bytes_of).collect(),
            blocks,
            op_ids: Vec::new(),
            failure: None,
        }
    }

    /// An outcome, once there is one, must stay.
    pub fn apply(&mut self, event: Event) {
        let earlier = self.batch.outcome().map(|outcome| outcome.map_err(Clone::clone));
        match event {
            Event::Claim(limits) => self.claim(limits),
            Event::Complete(..) if self.op_ids.is_empty() => {}
            Event::Complete(position, result) => {
                let position = position % self.op_ids.len();
                let (op_id, is_out) = self.op_ids[position];
                self.batch.complete(op_id, result.map_err(Failure::Error));
                if let (true, Err(error)) = (is_out, result) {
                    self.fail(Failure::Error(error));
                }
                self.op_ids[position].1 = false;
            }
            Event::Cancel => {
                self.batch.stop(Failure::Cancelled);
                self.fail(Failure::Cancelled);
            }
            Event::Time(now) => {
                self.batch.handle_time(Duration::from_secs(now));
                if now >= DEADLINE {
                    self.fail(Failure::TimedOut);
                }
            }
        }
        assert_eq!(self.batch.outcome(), self.outcome());
        assert!(earlier.is_none_or(|it| self.outcome() == Some(it.as_ref().copied())));
        assert_eq!(self.batch.is_running(), self.failure.is_none() && self.outcome().is_none());
    }

    /// The outcome that the model expects.
    pub fn outcome(&self) -> Option<Result<(), &Failure<u8>>> {
        match &self.failure {
            _ if self.out_count() > 0 => None,
            Some(failure) => Some(Err(failure)),
            None => self.unclaimed.is_empty().then_some(Ok(())),
        }
    }

    fn out_count(&self) -> usize {
        self.op_ids.iter().filter(|(_, is_out)| *is_out).count()
    }

    fn fail(&mut self, failure: Failure<u8>) {
        if self.outcome().is_none() {
            self.failure.get_or_insert(failure);
        }
    }

    fn claim(&mut self, limits: SliceLimits) {
        let claim = self.batch.claim(&self.blocks, limits);
        let has_more = self.failure.is_none() && !self.unclaimed.is_empty();
        assert_eq!(claim.is_some(), has_more && self.out_count() < IN_FLIGHT_MAX);
        let Some((op_id, slice)) = claim else { return };
        let pieces: Vec<_> = slice.pieces(&self.blocks).collect();
        assert!((1..=limits.piece_count_max).contains(&pieces.len()));
        assert!(pieces.iter().all(|piece| piece.len > 0));
        assert_eq!(slice.byte_count(), pieces.iter().map(|piece| piece.len).sum::<u64>());
        assert!(slice.byte_count() <= limits.len_max);
        let is_full =
            pieces.len() == limits.piece_count_max || slice.byte_count() == limits.len_max;
        for byte in pieces.into_iter().flat_map(bytes_of) {
            assert_eq!(Some(byte), self.unclaimed.pop_front());
        }
        assert!(is_full || self.unclaimed.is_empty());
        self.op_ids.push((op_id, true));
    }
}
