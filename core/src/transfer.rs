//! The decisions of a transfer: when it has run out of time, what goes on a lane next, and what
//! follows a lane's error.
//!
//! All times count from the start of the transfer.

use crate::{
    batch::{IN_FLIGHT_MAX, OpId},
    blocks::BlockList,
    slice::{Slice, SliceLimits},
};
use core::time::Duration;

/// The most lanes that move one transfer at once.
pub const LANE_COUNT_MAX: usize = 4;
/// With this share of a batch's slices each, no lane is refused one while some are left.
const OP_COUNT_MAX: usize = IN_FLIGHT_MAX / LANE_COUNT_MAX;
/// Fewer bytes than this are no progress, so that no peer holds a connection for ever by sending
/// one now and then.
pub const PROGRESS_LEN_MIN: u64 = 64 << 10;
/// How often in a row a lane may ask for a retry, with no operation completed between.
pub const RETRY_COUNT_MAX: u32 = 8;
/// How long a transfer stays on a fallback before it tries a transport that was unavailable again.
pub const FALLBACK_TIME: Duration = Duration::from_secs(1);
/// How often a lane is asked how much it has moved, since that takes a system call.
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

/// How much a lane takes at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneLimits {
    /// The size of one operation.
    pub slice: SliceLimits,
    /// The number of operations that have not completed. At least one.
    pub op_count_max: usize,
}

/// What is to become of the operations that a lane has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// The lane has learnt something, and is to be given the operations again.
    Retry,
    /// The operations go to the next transport that reaches the peer.
    NextTransport {
        /// Whether later operations stay there too.
        is_lasting: bool,
    },
    /// The transfer fails.
    Fail,
}

/// How long a transfer may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// The limit on the whole transfer.
    pub total: Duration,
    /// The longest time without progress of this transfer.
    pub own_stall: Duration,
    /// The longest time without progress of any transfer to its peer.
    pub peer_stall: Duration,
}

impl Timeouts {
    /// The time at which the transfer fails, given its own latest progress and that of any
    /// transfer to its peer.
    pub fn deadline(&self, own_progress: Duration, peer_progress: Duration) -> Duration {
        let own_end = own_progress.saturating_add(self.own_stall);
        let peer_end = own_progress.max(peer_progress).saturating_add(self.peer_stall);
        self.total.min(own_end).min(peer_end)
    }
}

/// What the driver of a [`Dispatcher`] is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Give the lane this operation.
    Submit(OpId, Slice),
    /// Poll the lane.
    Poll,
    /// Go back to the best lane. The present one is idle.
    LeaveFallback,
    /// Stop, since the batch has no slice left for this lane.
    Finish,
}

/// A lane's completion, as it counts for the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moved {
    /// The bytes of the operation.
    pub len: u64,
    /// Whether that was the last of its slice, whose id now goes back to the batch.
    pub ends_slice: bool,
}

/// Keeps one lane at a time supplied with the slices of a batch.
///
/// A slice stays here from its claim until all its bytes have arrived, through retries and changes
/// of lane. A later lane with lower limits gets it in parts, one after the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatcher {
    claims: heapless::Vec<Claim, OP_COUNT_MAX>,
    /// How many of `claims` have a part on the lane.
    submitted_count: usize,
    retry_count: u32,
    /// On a fallback that is not lasting, when to leave it.
    fallback_end: Option<Duration>,
    next_sample: Duration,
    /// The lane's count of bytes at its last progress, or at its first sample.
    sampled_len: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Claim {
    id: OpId,
    /// What has not arrived yet.
    rest: Slice,
    /// While a part is on the lane: that part's length, and what follows it.
    submitted: Option<(u64, Option<Slice>)>,
}

impl Default for Dispatcher {
    fn default() -> Self {
        Self {
            claims: heapless::Vec::new(),
            submitted_count: 0,
            retry_count: 0,
            fallback_end: None,
            next_sample: SAMPLE_PERIOD,
            sampled_len: None,
        }
    }
}

impl Dispatcher {
    /// What to do with a lane that has `limits`. `claim` takes the batch's next slice of `blocks`.
    /// `now` is called only on a fallback.
    #[inline]
    pub fn next_action<'a>(
        &mut self,
        blocks: impl Into<BlockList<'a>>,
        limits: LaneLimits,
        now: impl FnOnce() -> Duration,
        claim: impl FnOnce(SliceLimits) -> Option<(OpId, Slice)>,
    ) -> Action {
        if self.submitted_count >= limits.op_count_max.min(OP_COUNT_MAX) {
            return Action::Poll;
        }
        if let Some(unsent) = self.claims.iter_mut().find(|claim| claim.submitted.is_none()) {
            let (part, rest) = unsent.rest.split(blocks, limits.slice);
            unsent.submitted = Some((part.byte_count(), (rest.byte_count() > 0).then_some(rest)));
            self.submitted_count += 1;
            return Action::Submit(unsent.id, part);
        }
        let is_leaving = self.fallback_end.is_some_and(|end| end <= now());
        if !is_leaving && let Some((id, slice)) = claim(limits.slice) {
            let claim = Claim { id, rest: slice, submitted: Some((slice.byte_count(), None)) };
            self.claims
                .push(claim)
                .expect("all claims are submitted, and those are below the limit");
            self.submitted_count += 1;
            return Action::Submit(id, slice);
        }
        if !self.claims.is_empty() {
            Action::Poll
        } else if self.fallback_end.take().is_some() {
            self.sampled_len = None;
            Action::LeaveFallback
        } else {
            Action::Finish
        }
    }

    /// The lane has completed `id`. `None` if it had no such operation.
    #[inline]
    pub fn handle_completion(&mut self, id: OpId) -> Option<Moved> {
        let at = self.claims.iter().position(|claim| claim.id == id)?;
        let (len, rest) = self.claims[at].submitted.take()?;
        self.submitted_count -= 1;
        self.retry_count = 0;
        match rest {
            Some(rest) => self.claims[at].rest = rest,
            None => _ = self.claims.swap_remove(at),
        }
        Some(Moved { len, ends_slice: rest.is_none() })
    }

    /// The lane has failed its operations, and asks for `recovery`. Gives what is to be done, which
    /// is to fail if the lane cannot take a retry or has had too many.
    pub fn handle_error(
        &mut self,
        now: Duration,
        recovery: Recovery,
        is_reusable: bool,
    ) -> Recovery {
        self.claims.iter_mut().for_each(|claim| claim.submitted = None);
        self.submitted_count = 0;
        match recovery {
            Recovery::Retry if !is_reusable || self.retry_count == RETRY_COUNT_MAX => {
                return Recovery::Fail;
            }
            Recovery::Retry => self.retry_count += 1,
            Recovery::NextTransport { is_lasting } => {
                self.retry_count = 0;
                self.sampled_len = None;
                if !is_lasting && is_reusable {
                    self.fallback_end = Some(now.saturating_add(FALLBACK_TIME));
                }
            }
            Recovery::Fail => {}
        }
        recovery
    }

    /// The lane is blocked. Gives whether it has made progress all the same, by its `moved_len`,
    /// which is called once a second at most.
    pub fn handle_blocked(&mut self, now: Duration, moved_len: impl FnOnce() -> u64) -> bool {
        if now < self.next_sample {
            return false;
        }
        self.next_sample = now.saturating_add(SAMPLE_PERIOD);
        let moved_len = moved_len();
        let earlier_len = *self.sampled_len.get_or_insert(moved_len);
        let has_progressed = moved_len.saturating_sub(earlier_len) >= PROGRESS_LEN_MIN;
        if has_progressed {
            self.sampled_len = Some(moved_len);
        }
        has_progressed
    }

    /// When a blocked lane is to be looked at again, even if its event has not come.
    pub fn next_sample(&self) -> Duration {
        self.next_sample
    }

    /// How many operations the lane has. It may touch their memory until it is dropped.
    pub fn submitted_count(&self) -> usize {
        self.submitted_count
    }

    /// The slices that have not wholly arrived.
    pub fn unfinished(&self) -> impl ExactSizeIterator<Item = OpId> {
        self.claims.iter().map(|claim| claim.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        address::{Block, LocalAddr, RemoteAddr},
        batch::Batch,
    };
    use alloc::vec::Vec;

    const BLOCKS: &[Block] = &[Block { local: LocalAddr(0), remote: RemoteAddr(0), len: 12 }];
    const SECOND: Duration = Duration::from_secs(1);
    const FOR_NOW: Recovery = Recovery::NextTransport { is_lasting: false };

    type Submitted = (OpId, (u64, u64));

    struct Run {
        batch: Batch<()>,
        dispatcher: Dispatcher,
        now: Duration,
    }

    impl Run {
        fn new() -> Self {
            let batch = Batch::new(BLOCKS, Duration::MAX);
            Self { batch, dispatcher: Dispatcher::default(), now: Duration::ZERO }
        }

        /// The start and length of each operation that a lane is given, and the
        /// action that follows.
        fn fill(&mut self, len_max: u64, op_count_max: usize) -> (Vec<Submitted>, Action) {
            let slice = SliceLimits { piece_count_max: 1, len_max };
            let mut ops = Vec::new();
            loop {
                let claim = |limits| self.batch.claim(BLOCKS, limits);
                let limits = LaneLimits { slice, op_count_max };
                match self.dispatcher.next_action(BLOCKS, limits, || self.now, claim) {
                    Action::Submit(id, slice) => {
                        ops.extend(slice.pieces(BLOCKS).map(|it| (id, (it.local.0, it.len))));
                    }
                    action => return (ops, action),
                }
            }
        }
    }

    #[test]
    fn lane_with_lower_limits_gets_each_failed_byte_once() {
        let mut run = Run::new();
        assert_eq!(run.fill(5, 2).0.len(), 2);
        let for_good = Recovery::NextTransport { is_lasting: true };
        assert_eq!(run.dispatcher.handle_error(run.now, for_good, true), for_good);
        let mut moved = Vec::new();
        while let (ops, Action::Poll) = run.fill(3, 1) {
            let [(id, range)] = ops[..] else { panic!("{ops:?} exceed the limits") };
            moved.push((range, run.dispatcher.handle_completion(id).unwrap().ends_slice));
        }
        let ranges = [(0, 3), (3, 2), (5, 3), (8, 2), (10, 2)];
        assert!(moved.into_iter().eq(ranges.into_iter().zip([false, true, false, true, true])));
        assert_eq!(run.fill(3, 1).1, Action::Finish);
    }

    #[test]
    fn fallback_is_left_when_its_time_is_up_and_its_lane_is_idle() {
        let mut run = Run::new();
        run.fill(4, 1);
        run.dispatcher.handle_error(run.now, FOR_NOW, true);
        let (ops, _) = run.fill(4, 2);
        run.now = FALLBACK_TIME;
        run.dispatcher.handle_completion(ops[0].0);
        assert_eq!(run.fill(4, 2), (Vec::new(), Action::Poll));
        run.dispatcher.handle_completion(ops[1].0);
        assert_eq!(run.fill(4, 2), (Vec::new(), Action::LeaveFallback));
        assert_eq!(run.fill(4, 2).0[0].1, (8, 4));
    }

    #[test]
    fn retries_need_a_reusable_lane_and_end_without_progress() {
        let mut run = Run::new();
        let (ops, _) = run.fill(4, 1);
        assert_eq!(run.dispatcher.handle_error(run.now, Recovery::Retry, false), Recovery::Fail);
        assert_eq!(run.dispatcher.handle_completion(ops[0].0), None);
        for _ in 0..RETRY_COUNT_MAX {
            assert_eq!(
                run.dispatcher.handle_error(run.now, Recovery::Retry, true),
                Recovery::Retry
            );
        }
        assert_eq!(run.dispatcher.handle_error(run.now, Recovery::Retry, true), Recovery::Fail);
        assert!(run.dispatcher.unfinished().eq([ops[0].0]));
    }

    #[test]
    fn trickle_is_progress_only_once_it_adds_up() {
        let mut dispatcher = Dispatcher::default();
        let half = PROGRESS_LEN_MIN / 2;
        let samples = [0, 1, 2, 3, 4]
            .map(|at| dispatcher.handle_blocked(at * SECOND, || u64::from(at) * half));
        assert_eq!(samples, [false, false, false, true, false]);
    }

    #[test]
    fn peer_progress_extends_the_deadline_only_up_to_the_own_stall() {
        let timeouts =
            Timeouts { total: 60 * SECOND, own_stall: 30 * SECOND, peer_stall: 3 * SECOND };
        let deadlines = [(0, 0), (0, 10), (0, 40), (59, 0)]
            .map(|(own, peer)| timeouts.deadline(own * SECOND, peer * SECOND).as_secs());
        assert_eq!(deadlines, [3, 13, 30, 60]);
    }
}
