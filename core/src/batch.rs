//! The life of one transfer, from its first slice to its outcome.

use crate::{
    blocks::BlockList,
    slice::{Cursor, Slice, SliceLimits},
    slots::{Id, Slot, Slots},
};
use core::time::Duration;

/// The most slices of one batch that may be in flight at once.
pub const IN_FLIGHT_MAX: usize = 64;

/// Stands for a slice in flight. While a transport holds one, it may touch that slice's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(Id);

impl OpId {
    /// An id that belongs to no batch, for a lane that hands parts of its slices to another lane.
    pub const fn numbered(number: u64) -> Self {
        Self(Id::from_bits(number))
    }
}

/// Why a batch failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure<E> {
    /// Its deadline passed.
    TimedOut,
    /// Its owner gave it up.
    Cancelled,
    /// The peer or the transport failed.
    Error(E),
}

/// Hands out the slices of a list of blocks, and collects their completions in any order.
///
/// The first failure stops the batch and decides its outcome. But the batch has an outcome
/// only when every op id is back, so a caller who sees one knows that no transport still
/// touches its memory.
///
/// ```
/// # use kvferry_core::{address::*, batch::*, slice::SliceLimits};
/// # use core::time::Duration;
/// let blocks = [Block { local: LocalAddr(8), remote: RemoteAddr(8), len: 100 }];
/// let mut batch = Batch::<()>::new(&blocks, Duration::from_secs(30));
/// let (id, _) = batch.claim(&blocks, SliceLimits { piece_count_max: 1, len_max: 64 }).unwrap();
/// batch.stop(Failure::Cancelled);
/// assert_eq!(batch.outcome(), None);
/// batch.complete(id, Ok(()));
/// assert_eq!(batch.outcome(), Some(Err(&Failure::Cancelled)));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch<E> {
    /// The first byte that is not yet claimed, if any.
    unclaimed: Option<Cursor>,
    in_flight: Slots<(), heapless::Vec<Slot<()>, IN_FLIGHT_MAX>>,
    deadline: Duration,
    failure: Option<Failure<E>>,
    awaits_notification: bool,
}

impl<E> Batch<E> {
    /// A batch of `blocks`, which passed [`total_len`](crate::address::total_len).
    /// `deadline` is a time on the caller's clock.
    pub fn new<'a>(blocks: impl Into<BlockList<'a>>, deadline: Duration) -> Self {
        let mut start = Cursor::default();
        let unclaimed = start.seek_byte(blocks).then_some(start);
        Self {
            unclaimed,
            in_flight: Slots::default(),
            deadline,
            failure: None,
            awaits_notification: false,
        }
    }

    /// The same batch, which succeeds only once [`notified`](Self::notified) is called.
    pub fn with_notification(self) -> Self {
        Self { awaits_notification: true, ..self }
    }

    /// Whether every byte has arrived, and only the notification is left.
    pub fn is_notification_due(&self) -> bool {
        self.awaits_notification && self.unclaimed.is_none() && self.in_flight.is_empty()
    }

    /// The peer has the notification.
    pub fn notified(&mut self) {
        self.awaits_notification = false;
    }

    /// The next slice of `blocks`, the list given to [`Batch::new`]. There is none when the batch
    /// has stopped, when all are claimed, and while [`IN_FLIGHT_MAX`] are in flight.
    pub fn claim<'a>(
        &mut self,
        blocks: impl Into<BlockList<'a>>,
        limits: SliceLimits,
    ) -> Option<(OpId, Slice)> {
        let (mut cursor, blocks) = (self.unclaimed?, blocks.into());
        let op_id = OpId(self.in_flight.insert(()).ok()?);
        let slice = cursor.cut(blocks, limits);
        self.unclaimed = cursor.seek_byte(blocks).then_some(cursor);
        Some((op_id, slice))
    }

    /// Whether nothing is left to claim.
    pub fn is_claimed(&self) -> bool {
        self.unclaimed.is_none()
    }

    /// Takes an op id back. One that is already back changes nothing, whatever its result.
    pub fn complete(&mut self, op_id: OpId, result: Result<(), Failure<E>>) {
        if self.in_flight.get_mut(op_id.0).is_some() {
            if let Err(failure) = result {
                self.stop(failure);
            }
            self.in_flight.remove(op_id.0);
        }
    }

    /// Fails the batch, unless it has already failed or succeeded.
    pub fn stop(&mut self, failure: Failure<E>) {
        if self.is_running() {
            self.failure = Some(failure);
            self.unclaimed = None;
            self.awaits_notification = false;
        }
    }

    /// Fails the batch if `now` is at or past its deadline.
    pub fn handle_time(&mut self, now: Duration) {
        if now >= self.deadline {
            self.stop(Failure::TimedOut);
        }
    }

    /// Whether there is work to do. If not, transports should let go of what they hold.
    pub fn is_running(&self) -> bool {
        self.failure.is_none() && self.outcome().is_none()
    }

    /// The result, once it is final. It never changes afterwards.
    pub fn outcome(&self) -> Option<Result<(), &Failure<E>>> {
        let is_final =
            self.unclaimed.is_none() && self.in_flight.is_empty() && !self.awaits_notification;
        is_final.then(|| self.failure.as_ref().map_or(Ok(()), Err))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::{Block, LocalAddr, RemoteAddr};

    const BLOCKS: &[Block] = &[Block { local: LocalAddr(8), remote: RemoteAddr(8), len: 2 }];
    const ONE_BYTE: SliceLimits = SliceLimits { piece_count_max: 1, len_max: 1 };
    const DEADLINE: Duration = Duration::from_secs(1);

    fn claim(batch: &mut Batch<char>) -> OpId {
        batch.claim(BLOCKS, ONE_BYTE).unwrap().0
    }

    #[test]
    fn batch_without_bytes_is_done_at_once() {
        let empty = [Block { len: 0, ..BLOCKS[0] }];
        assert_eq!(Batch::<char>::new(&empty, DEADLINE).outcome(), Some(Ok(())));
    }

    #[test]
    fn repeated_completion_is_not_taken_for_the_next_slice() {
        let mut batch = Batch::new(BLOCKS, DEADLINE);
        let first = claim(&mut batch);
        batch.complete(first, Ok(()));
        let second = claim(&mut batch);
        batch.complete(first, Err(Failure::Error('x')));
        assert!(batch.is_running());
        batch.complete(second, Ok(()));
        assert_eq!(batch.outcome(), Some(Ok(())));
    }

    #[test]
    fn expired_batch_waits_for_its_op_ids_and_ignores_their_results() {
        let mut batch = Batch::new(BLOCKS, DEADLINE);
        let op_id = claim(&mut batch);
        batch.handle_time(DEADLINE);
        assert_eq!(batch.claim(BLOCKS, ONE_BYTE), None);
        assert_eq!(batch.outcome(), None);
        batch.complete(op_id, Err(Failure::Error('x')));
        assert_eq!(batch.outcome(), Some(Err(&Failure::TimedOut)));
    }

    #[test]
    fn notification_is_due_after_the_last_byte_and_never_after_a_failure() {
        let mut batch = Batch::new(BLOCKS, DEADLINE).with_notification();
        for op_id in [claim(&mut batch), claim(&mut batch)] {
            assert!(!batch.is_notification_due());
            batch.complete(op_id, Ok(()));
        }
        assert!(batch.is_notification_due() && batch.is_running());
        let mut failed = batch.clone();
        failed.stop(Failure::Cancelled);
        assert!(!failed.is_notification_due());
        assert_eq!(failed.outcome(), Some(Err(&Failure::Cancelled)));
        batch.notified();
        assert_eq!(batch.outcome(), Some(Ok(())));
    }

    #[test]
    fn claims_pause_at_the_limit() {
        let blocks = [Block { len: 100, ..BLOCKS[0] }];
        let mut batch = Batch::<char>::new(&blocks, DEADLINE);
        assert_eq!(core::iter::from_fn(|| batch.claim(&blocks, ONE_BYTE)).count(), IN_FLIGHT_MAX);
        assert!(batch.is_running());
    }
}
