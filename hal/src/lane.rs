//! A connection to one peer, and the operations that it carries.

use crate::{BoxFuture, Error, Fault, LaneLimits, Path, Recovery, Result, Wait};
use alloc::{
    boxed::Box,
    sync::{Arc, Weak},
    vec::Vec,
};
use core::{task::Waker, time::Duration};
use kvferry_core::{
    address::{Block, Direction, FencingToken},
    batch::OpId,
    blocks::BlockList,
    slice::Pieces,
};

/// A queue of operations to one peer, driven by one thread at a time.
///
/// - Each operation completes once, in any order, and only when all its bytes are in the
///   destination's memory.
/// - An error fails every operation that has not completed. If the lane is
///   [reusable](Lane::is_reusable) afterwards, it must have let go of them all. If not, the engine
///   drops it.
/// - Once the lane is dropped, nothing touches the local memory of its operations. That is how the
///   engine cancels them. If a dropped write could still reach the peer's memory, the lane takes a
///   [`Hold`] until it cannot. A lane that cannot cancel may go on with any operation under a hold.
pub trait Lane: Send {
    /// Gets ready to move all of `_transfer`, or gives false if that is not for this lane. After
    /// an error, which is logged once, the transfer takes another lane too. Only a lane with
    /// [`DeviceReach::Exclusive`](crate::DeviceReach::Exclusive) is asked.
    fn prepare<'a>(
        &'a mut self,
        _transfer: &'a dyn TransferContext,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Ok(true) })
    }

    /// Says that the operations to come belong to `transfer`. `waker` has the lane polled again.
    fn begin(&mut self, _transfer: &Arc<dyn TransferContext>, _waker: &Waker) {}

    /// How much the lane takes at once. Only [`begin`](Lane::begin) and an error may change this.
    fn limits(&self) -> LaneLimits;

    /// Queues an operation that is within the lane's [`limits`](Lane::limits).
    ///
    /// # Safety
    /// Until the lane has let go of the operation, its local ranges must stay readable for a write,
    /// and writable and free of references for a read.
    unsafe fn submit(&mut self, op: Op<'_>);

    /// Does a bounded amount of work, without blocking.
    fn poll(&mut self) -> Result<Step, LaneError>;

    /// Whether the lane is fit for more operations, as far as can be told without waiting. Asked
    /// before each transfer, and after an error.
    fn is_reusable(&self) -> bool;

    /// Whether to close the lane, which has had no transfer for `_idle_time`.
    fn is_stale(&self, _idle_time: Duration) -> bool {
        !self.is_reusable()
    }

    /// How many lanes of this kind a transfer of this size could keep busy, each on its own core.
    fn parallelism(&self, _len: u64, _block_count: u64) -> u64 {
        1
    }

    /// A count that grows by each byte that reaches the other host. It tells a slow peer from a
    /// dead one while no operation completes, so a lane whose operations are quick needs none.
    fn moved_len(&self) -> u64 {
        0
    }

    /// Called at each transfer for which this lane only stands by, as the fallback of another.
    fn keep_alive(&mut self) {}
}

/// What a [`Lane`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It finished this operation, whose bytes took this path.
    Completed(OpId, Path),
    /// It moved on; poll again.
    Progress,
    /// It can do nothing until this happens.
    Blocked(Wait),
    /// It has nothing to do.
    Idle,
}

/// Why a lane has failed its operations, and what the engine is to do with them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaneError {
    /// The caller gets this error if the transfer fails. After a fallback it is logged.
    pub error: Error,
    /// What to try next.
    pub recovery: Recovery,
}

impl LaneError {
    /// Sends this transfer, and all later ones, to the next transport.
    pub fn unsupported(error: impl Into<Error>) -> Self {
        Self { error: error.into(), recovery: Recovery::NextTransport { is_lasting: true } }
    }

    /// Sends the operations to the next transport, and has this one tried again soon.
    pub fn unavailable(error: impl Into<Error>) -> Self {
        Self { error: error.into(), recovery: Recovery::NextTransport { is_lasting: false } }
    }
}

impl From<Error> for LaneError {
    fn from(error: Error) -> Self {
        Self { error, recovery: Recovery::Fail }
    }
}

impl From<Fault> for LaneError {
    fn from(fault: Fault) -> Self {
        Error::from(fault).into()
    }
}

/// An operation: one slice of a transfer, for a lane to move.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Op<'a> {
    /// Comes back in [`Step::Completed`].
    pub id: OpId,
    /// Which way the bytes go.
    pub direction: Direction,
    /// At least one block, and no empty one.
    pub pieces: Pieces<'a>,
    /// The operation must fail unless this token is current until the last byte has moved. A lane
    /// that cannot check tokens answers with [`LaneError::unsupported`].
    pub fencing_token: Option<FencingToken>,
}

/// An [`Op`] that a lane can keep.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OwnedOp {
    /// As in [`Op`].
    pub id: OpId,
    /// As in [`Op`].
    pub direction: Direction,
    /// The operation's pieces.
    pub blocks: Vec<Block>,
    /// As in [`Op`].
    pub fencing_token: Option<FencingToken>,
}

impl<'a> Op<'a> {
    /// The arguments are its fields.
    pub fn new(
        id: OpId,
        direction: Direction,
        pieces: Pieces<'a>,
        fencing_token: Option<FencingToken>,
    ) -> Self {
        Self { id, direction, pieces, fencing_token }
    }

    /// Copies the pieces into `blocks`, which may be an earlier operation's list.
    pub fn into_owned(self, mut blocks: Vec<Block>) -> OwnedOp {
        let Self { id, direction, pieces, fencing_token } = self;
        blocks.clear();
        blocks.extend(pieces);
        OwnedOp { id, direction, blocks, fencing_token }
    }
}

impl OwnedOp {
    /// The operation, to be submitted to another lane.
    pub fn as_op(&self) -> Op<'_> {
        Op::new(self.id, self.direction, Pieces::of(&self.blocks), self.fencing_token)
    }
}

/// The whole transfer whose slices a lane moves. A lane keeps only a [`Weak`] of it.
pub trait TransferContext: Send + Sync {
    /// All its blocks, of which other lanes may be moving some.
    fn blocks(&self) -> BlockList<'_>;

    /// The sum of their lengths.
    fn byte_count(&self) -> u64;

    /// The token that each of its operations has.
    fn fencing_token(&self) -> Option<FencingToken>;

    /// Whether local memory that a transport cannot use is to be copied, and not refused.
    fn may_stage(&self) -> bool;

    /// Whether any of its local memory is a device's.
    fn has_device_memory(&self) -> bool;

    /// The time until it fails, unless it makes progress first.
    fn time_left(&self) -> Duration;

    /// Counts operations that a lane has sent again by itself.
    fn note_retries(&self, op_count: usize);

    /// Keeps the outcome from the caller until [`release`](Self::release). False if the caller
    /// already has it. Lanes use [`Hold`].
    fn hold(&self) -> bool;

    /// Undoes one [`hold`](Self::hold).
    fn release(&self);
}

/// Keeps a transfer's outcome from its caller until this is dropped. Whoever learns that a write
/// has failed may use the remote range again at once, so the write must not land after that.
pub struct Hold(Arc<dyn TransferContext>);

impl Hold {
    /// `None` if the transfer is over. To be taken before the lane lets go of the write.
    pub fn take(transfer: &Weak<dyn TransferContext>) -> Option<Self> {
        transfer.upgrade().filter(|transfer| transfer.hold()).map(Self)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.release();
    }
}
