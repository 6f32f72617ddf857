//! A lane whose operations are batches in the queue of its peer.

use super::{
    Shared,
    client::{Batch, Ends, Outcome},
    npu::{Link, unsupported},
    objects::BLOCK_COUNT_MAX,
    protocol::BATCH_TIMEOUT_MAX,
    queue::{IDLE_TIMEOUT, Queue},
};
use kvferry_hal::{
    BoxFuture, DeviceMemory, Error, ErrorKind, Fault, Hold, Lane, LaneError, LaneLimits, Memory,
    Op, OpId, Result, SliceLimits, Step, TransferContext, Wait,
};
use kvferry_os::{executor, panic::spawn, pending::Pending};
use std::{
    sync::{Arc, Weak},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// Each batch costs two round trips between the hosts, so batches are long.
const LIMITS: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: BLOCK_COUNT_MAX, len_max: 256 << 20 },
    op_count_max: 1,
};
/// A batch that times out closes the session, which all transfers to the peer share. So
/// one transfer's short deadline must not reduce a batch's timeout below this.
const BATCH_TIMEOUT_MIN: Duration = Duration::from_millis(250);

pub(super) struct HixlLane {
    shared: Arc<Shared>,
    queue: Arc<Queue>,
    transfer: Option<Weak<dyn TransferContext>>,
    waker: Waker,
    batch: Option<Submitted>,
}

struct Submitted {
    id: OpId,
    outcome: Pending<Outcome>,
    /// When it goes to another path, if it is still in the queue.
    start_deadline: Instant,
}

/// A batch that HIXL has, and whose transfer has ended. Its drop waits for the batch.
struct Abandoned {
    batch: Option<Pending<Outcome>>,
    _hold: Option<Hold>,
}

impl HixlLane {
    pub(super) fn new(shared: Arc<Shared>, queue: Arc<Queue>) -> Self {
        Self { shared, queue, transfer: None, waker: Waker::noop().clone(), batch: None }
    }

    /// The first memory of `transfer` that the peer's session lacks.
    fn first_missing(&self, transfer: &dyn TransferContext) -> Option<Ends> {
        let coverage = self.queue.coverage();
        let mut all_ends = transfer.blocks().extents().filter(|ends| ends.0.len > 0);
        all_ends.find(|&ends| !coverage.as_ref().is_some_and(|it| it.covers(ends)))
    }

    async fn cover(&self, transfer: &dyn TransferContext) -> Result<bool> {
        let token = transfer.fencing_token();
        // A transfer with a token goes to a store's segment, which is nearly always host memory.
        if token.is_some() && self.queue.target.link == Link::Hccs {
            return Ok(false);
        }
        // A new session has all the memory that the link takes, so a second round only learns which
        // memory the link declines.
        for _ in 0..2 {
            let Some(ends @ (local, _)) = self.first_missing(transfer) else { return Ok(true) };
            match self.shared.regions()?.find(local).map(|region| region.memory()) {
                Some(Memory::Device(_)) => {}
                None if self.shared.ascend.locate(local.start).is_some() => {
                    return Err(unsupported("the NPU's memory is not registered"));
                }
                _ => return Ok(false),
            }
            let Some(is_covered) = self.queue.cover(ends, token) else { return Ok(false) };
            if !is_covered.get().await? {
                return Ok(false);
            }
        }
        Ok(self.first_missing(transfer).is_none())
    }
}

impl Lane for HixlLane {
    /// Waits for half the transfer's time at most, so that another path can have the rest.
    fn prepare<'a>(&'a mut self, transfer: &'a dyn TransferContext) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let late = || Err(Error::new(ErrorKind::TimedOut, "HIXL has yet to connect"));
            executor::within(transfer.time_left() / 2, self.cover(transfer))
                .await
                .unwrap_or_else(late)
        })
    }

    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, waker: &Waker) {
        self.transfer = Some(Arc::downgrade(transfer));
        self.waker.clone_from(waker);
    }

    fn limits(&self) -> LaneLimits {
        LIMITS
    }

    unsafe fn submit(&mut self, Op { id, direction, pieces, fencing_token, .. }: Op<'_>) {
        let transfer = self.transfer.as_ref().and_then(Weak::upgrade);
        // If the link is down, another path has the other half of the time.
        let timeout = transfer.map_or(Duration::ZERO, |it| it.time_left() / 2);
        let timeout = timeout.clamp(BATCH_TIMEOUT_MIN, BATCH_TIMEOUT_MAX);
        let batch = Batch { direction, blocks: pieces.collect(), fencing_token, timeout };
        // SAFETY: the memory is ours until the batch has a result, or until we are dropped. Our
        // drop cancels the batch, or keeps the memory's owner waiting for it.
        let outcome = unsafe { self.queue.run(batch) };
        self.batch = Some(Submitted { id, outcome, start_deadline: Instant::now() + timeout });
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        let Some(batch) = &mut self.batch else { return Ok(Step::Idle) };
        let is_given_up = batch.start_deadline <= Instant::now() && batch.outcome.cancel();
        let outcome = match batch.outcome.poll(&self.waker) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending if is_given_up => Err(Error::new(ErrorKind::TimedOut, "HIXL is busy")),
            Poll::Pending => return Ok(Step::Blocked(Wait::NOTHING)),
        };
        let id = batch.id;
        self.batch = None;
        match outcome.map_err(LaneError::unavailable)? {
            Outcome::Moved => Ok(Step::Completed(id, self.queue.target.link.path())),
            Outcome::Revoked => Err(Fault::REVOKED.into()),
            Outcome::Cancelled => unreachable!("a cancelled batch gives no result"),
        }
    }

    fn is_reusable(&self) -> bool {
        true
    }

    fn is_stale(&self, idle_time: Duration) -> bool {
        idle_time >= IDLE_TIMEOUT || self.queue.has_ended()
    }
}

impl Drop for HixlLane {
    fn drop(&mut self) {
        let Some(Submitted { outcome: batch, .. }) = self.batch.take() else { return };
        // A forked child lacks the thread that has the batch.
        if self.shared.owner.check().is_err() {
            return std::mem::forget(batch);
        }
        if batch.cancel() {
            return;
        }
        // HIXL cannot cancel. With a hold the transfer's owner waits, and this thread need not.
        let hold = self.transfer.as_ref().and_then(Hold::take);
        let (is_held, abandoned) = (hold.is_some(), Abandoned { batch: Some(batch), _hold: hold });
        if is_held {
            // If the spawn fails, `abandoned` drops here.
            let _ = spawn("kvferry-hold", move || drop(abandoned));
        }
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        self.batch.take().map(Pending::wait);
    }
}
