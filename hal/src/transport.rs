//! Moving bytes between two processes.

use crate::{Fault, Region};
use kvferry_core::{
    address::{Direction, FencingToken},
    batch::OpId,
    slice::{Pieces, SliceLimits},
};

/// One way of reaching peers.
pub trait Transport {
    /// How to reach one peer, as learnt from its descriptor.
    type Route;
    /// A connection to one peer.
    type Lane: Lane;

    /// Prepares a new region for peers.
    fn expose(&self, region: &Region) -> Result<(), Fault>;

    /// Undoes [`expose`](Transport::expose), for a region whose in-flight guard is closed. From the first call
    /// on it admits no new access, and fails with [`Busy`](crate::FaultKind::Busy) while an earlier
    /// one goes on. After success only holders of the in-flight guard can still be using the region.
    fn withdraw(&self, region: &Region) -> Result<(), Fault>;

    /// Starts to connect. The lane is ready for work when it first answers [`Step::Idle`].
    fn open(&self, route: &Self::Route) -> Result<Self::Lane, Fault>;
}

/// A queue of operations to one peer, driven by one thread at a time.
///
/// - Each operation completes once, in any order, and only when all its bytes are in the
///   destination's memory.
/// - A fault fails every operation that has not completed, and the lane must then be dropped,
///   unless its backend says otherwise.
/// - Once the lane is dropped, nothing touches the local memory of its operations. That is how an
///   operation is cancelled.
pub trait Lane {
    /// How much it takes at once. Final when the lane is ready.
    fn limits(&self) -> LaneLimits;

    /// Queues an operation that is within [`limits`](Lane::limits).
    ///
    /// # Safety
    /// Until the operation completes or the lane is dropped, its local ranges must stay readable
    /// for a write, and writable and free of references for a read.
    unsafe fn submit(&mut self, op: Op<'_>);

    /// Does a bounded amount of work, without blocking.
    fn poll(&mut self) -> Result<Step, Fault>;

    /// A count that grows by each byte that reaches its other host. It tells a slow peer from a dead
    /// one while no operation completes, so a lane whose operations are quick needs none.
    fn moved_len(&self) -> u64 {
        0
    }

    /// Whether an idle lane is fit for more work, as far as can be told without waiting.
    fn is_reusable(&self) -> bool;
}

/// How much a [`Lane`] takes at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneLimits {
    /// The size of one operation.
    pub slice: SliceLimits,
    /// The number of operations that have not completed.
    pub op_count_max: usize,
}

/// One slice of a batch, to be moved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Op<'a> {
    /// Comes back in [`Step::Completed`].
    pub op_id: OpId,
    /// Which way the bytes go.
    pub direction: Direction,
    /// At least one block, and no empty one.
    pub pieces: Pieces<'a>,
    /// If this does not hold until the last byte has moved, the operation fails. So it does on a
    /// lane that cannot check it.
    pub fencing_token: Option<FencingToken>,
}

impl<'a> Op<'a> {
    /// The arguments are its fields.
    pub fn new(
        op_id: OpId,
        direction: Direction,
        pieces: Pieces<'a>,
        fencing_token: Option<FencingToken>,
    ) -> Self {
        Self { op_id, direction, pieces, fencing_token }
    }
}

/// What a [`Lane`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It finished this operation.
    Completed(OpId),
    /// It moved on; poll again.
    Progress,
    /// It can do nothing until this happens.
    Blocked(Wait),
    /// It has nothing to do.
    Idle,
}

/// An event to sleep on. It stays meaningful until its source is polled or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// A file descriptor.
    pub handle: i32,
    /// Wake when it can be read.
    pub readable: bool,
    /// Wake when it can be written.
    pub writable: bool,
}

impl Wait {
    /// No descriptor: the lane has another way to wake its owner.
    pub const NOTHING: Self = Self { handle: -1, readable: false, writable: false };

    /// Until `handle` can be read.
    pub const fn readable(handle: i32) -> Self {
        Self { handle, readable: true, writable: false }
    }

    /// Until `handle` can be written.
    pub const fn writable(handle: i32) -> Self {
        Self { handle, readable: false, writable: true }
    }
}
