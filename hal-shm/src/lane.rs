//! A lane to a process of this host. For each transfer it chooses between copying by itself and
//! the ring.

use crate::{
    direct::{self, Direct, Obstacle},
    ring::{self, SLOT_COUNT},
    ring_writer::RingWriter,
    server::COPY_TIME_MAX,
    socket::{Message, Socket},
};
use kvferry_core::address::Block;
use kvferry_hal::{
    Error, ErrorKind, Fault, Lane, LaneError, LaneLimits, Op, OwnedOp, Recovery, Step,
    TransferContext,
};
use kvferry_os::{
    executor::{self, Workers},
    grant::hold_until,
};
use std::{
    mem,
    sync::{Arc, Weak},
    task::Waker,
    time::{Duration, Instant},
};

const BY_RING: LaneLimits = LaneLimits { slice: ring::SLOT, op_count_max: SLOT_COUNT };
const DIRECTLY: LaneLimits = LaneLimits { slice: direct::SLICE, op_count_max: 1 };
/// With fewer bytes than this for each lane, another lane costs more than it gains.
const SHARE_LEN_MIN: u64 = 512 << 10;
/// To reach a block takes about as long as to copy this much.
const BLOCK_COST: u64 = 2 << 10;
const ABORT_POLL_PERIOD: Duration = Duration::from_millis(1);

pub(crate) struct ShmLane {
    socket: Socket,
    ring: RingWriter,
    /// `None` unless the peer is this user's.
    direct: Option<Direct>,
    /// Whether the operations of this transfer go to `direct`.
    is_direct: bool,
    /// The operation that `direct` is to copy.
    op: Option<OwnedOp>,
    /// The list of the last such operation, to be used again.
    spare_blocks: Vec<Block>,
    /// The id of the memory file that the peer has been asked for.
    awaited_file: Option<u64>,
    is_broken: bool,
    transfer: Option<Weak<dyn TransferContext>>,
    workers: Arc<Workers>,
    /// Each ring keeps a core busy at both ends.
    ring_count_max: u64,
}

impl ShmLane {
    pub(crate) fn new(
        (socket, ring, direct): (Socket, RingWriter, Option<Direct>),
        workers: Arc<Workers>,
        core_count: usize,
    ) -> Self {
        Self {
            socket,
            ring,
            direct,
            is_direct: false,
            op: None,
            spare_blocks: Vec::new(),
            awaited_file: None,
            is_broken: false,
            transfer: None,
            workers,
            ring_count_max: core_count as u64 / 2,
        }
    }

    fn poll_direct(&mut self, op: OwnedOp) -> Result<Step, LaneError> {
        let direct = self.direct.as_mut().expect("only a lane that has it is direct");
        let mut received = None;
        if let Some(id) = self.awaited_file {
            let message = self.socket.try_receive_file().inspect_err(|_| self.is_broken = true)?;
            let Some((Message::File(_), file)) = message else {
                self.op = Some(op);
                return Ok(Step::Blocked(self.socket.readable()));
            };
            received = Some((id, file));
            self.awaited_file = None;
        }
        // SAFETY: the operation has not completed, so `submit`'s caller keeps its memory valid.
        let outcome = unsafe { direct.copy(&op, received) };
        if let Err(Obstacle::NeedsFile(id)) = outcome {
            self.socket.send(Message::File(id), None).inspect_err(|_| self.is_broken = true)?;
            self.awaited_file = Some(id);
            self.op = Some(op);
            return Ok(Step::Progress);
        }
        self.spare_blocks = op.blocks;
        match outcome {
            Ok(path) => Ok(Step::Completed(op.id, path)),
            Err(Obstacle::Fault(fault)) => Err(fault.into()),
            Err(_) => {
                self.is_direct = false;
                let error = Error::new(ErrorKind::Unreachable, "the peer has paused, or is gone");
                Err(LaneError { error, recovery: Recovery::Retry })
            }
        }
    }

    fn poll_ring(&mut self) -> Result<Step, Fault> {
        self.ring.poll(&self.socket).inspect_err(|_| self.is_broken |= !self.ring.is_idle())
    }
}

impl Lane for ShmLane {
    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, _: &Waker) {
        self.transfer = Some(Arc::downgrade(transfer));
        self.is_direct = self.direct.as_ref().is_some_and(|direct| direct.suits(&**transfer));
    }

    fn limits(&self) -> LaneLimits {
        if self.is_direct { DIRECTLY } else { BY_RING }
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        if self.is_direct {
            self.op = Some(op.into_owned(mem::take(&mut self.spare_blocks)));
        } else {
            // SAFETY: the caller keeps the memory valid until we let go of the operation.
            unsafe { self.ring.submit(op, &self.socket) };
        }
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        match self.op.take() {
            Some(op) => self.poll_direct(op),
            None => Ok(self.poll_ring()?),
        }
    }

    /// Idle time does not count, since a new lane would have to fault the peer's mappings in again.
    fn is_reusable(&self) -> bool {
        // A forked child has no mapping of the control block.
        self.workers.are_ours()
            && !self.is_broken
            && self.direct.as_ref().map_or_else(|| !self.socket.has_hung_up(), Direct::is_served)
    }

    fn parallelism(&self, len: u64, block_count: u64) -> u64 {
        let share_count = len.saturating_add(block_count * BLOCK_COST) / SHARE_LEN_MIN;
        if self.is_direct { share_count } else { (share_count / 2).min(self.ring_count_max) }
    }
}

impl Drop for ShmLane {
    fn drop(&mut self) {
        // A forked child has no mapping of the ring.
        if !self.workers.are_ours() || !self.ring.has_write() {
            return;
        }
        let ring = self.ring.ring.clone();
        let is_stopped = match &self.direct {
            Some(direct) => direct.abandon(|| ring.header().abort(true)),
            None => ring.header().abort(false),
        };
        if !is_stopped
            && !self.socket.is_closed()
            && let Some(transfer) = &self.transfer
        {
            hold_until(&self.workers, transfer, Instant::now() + COPY_TIME_MAX, async move {
                while !ring.header().abort(false) {
                    executor::sleep(ABORT_POLL_PERIOD).await;
                }
                true
            });
        }
    }
}
