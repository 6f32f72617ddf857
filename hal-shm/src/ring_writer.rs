//! The initiator's end of a ring. Each operation takes one slot, and several are under way at once,
//! so that the two ends copy at the same time.

use crate::{
    fault::refused,
    ring::{Flow, Ring, SLOT_COUNT, slot_index},
    ring_reader::RingReader,
    socket::{GARBLED, Socket},
    writable::WritableMemory,
};
use kvferry_core::{
    address::{Direction, Span},
    frame::native::{Request, Status},
};
use kvferry_hal::{Fault, FaultKind, Op, OpId, Path, RemoteSpan, Step};
use kvferry_os::executor;
use std::sync::{Arc, atomic::Ordering::Relaxed};

const MEMORY_GONE: Fault = Fault::new(
    FaultKind::Refused,
    "the peer's memory is unmapped or read-only, or was unregistered meanwhile",
);

pub(crate) struct RingWriter {
    pub(crate) ring: Arc<Ring>,
    writable: Arc<WritableMemory>,
    /// By slot.
    ops: [SlotOp; SLOT_COUNT],
    submitted_count: u32,
    completed_count: u32,
    /// Why the operations are to fail, once the target has served those that it has.
    failure: Option<Fault>,
    request: Vec<u8>,
}

/// An operation that has a slot.
struct SlotOp {
    id: OpId,
    direction: Direction,
    local: Vec<Span>,
}

impl RingWriter {
    pub(crate) fn new(ring: Ring, writable: Arc<WritableMemory>) -> Self {
        let unused =
            |_| SlotOp { id: OpId::numbered(0), direction: Direction::Read, local: Vec::new() };
        Self {
            ring: ring.into(),
            writable,
            ops: std::array::from_fn(unused),
            submitted_count: 0,
            completed_count: 0,
            failure: None,
            request: Vec::new(),
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.completed_count == self.submitted_count && self.failure.is_none()
    }

    /// Whether the target may yet copy a write.
    pub(crate) fn has_write(&self) -> bool {
        let count = self.submitted_count.wrapping_sub(self.completed_count);
        (0..count).any(|at| {
            self.ops[slot_index(self.completed_count.wrapping_add(at))].direction
                == Direction::Write
        })
    }

    /// `op` must fit a slot, and one must be free.
    ///
    /// # Safety
    /// As for [`Lane::submit`](kvferry_hal::Lane::submit).
    pub(crate) unsafe fn submit(&mut self, op: Op<'_>, socket: &Socket) {
        if self.failure.is_some() {
            return;
        }
        let Op { id, direction, pieces, fencing_token, .. } = op;
        let (number, ring) = (self.submitted_count, &*self.ring);
        let slot = &mut self.ops[slot_index(number)];
        (slot.id, slot.direction) = (id, direction);
        slot.local.clear();
        slot.local.extend(pieces.clone().map(|piece| piece.local_span()));
        Request::encode_whole(&mut self.request, direction, pieces, (fencing_token, None), true);
        let place = ring.request(number, self.request.len());
        place.expect("the operation fits a slot").copy_from(&self.request);
        if direction == Direction::Write {
            // SAFETY: the caller keeps the local ranges readable.
            let copied =
                unsafe { ring.copy((number, Flow::IntoSlot), &slot.local, &self.writable) };
            if let Err(fault) = copied {
                return self.failure = Some(fault);
            }
        }
        self.submitted_count = number.wrapping_add(1);
        let header = ring.header();
        if header.initiator.publish(self.submitted_count, &header.target) {
            socket.wake();
        }
    }

    /// After a refusal or a bad local address it is [idle](Self::is_idle), and fit for more.
    pub(crate) fn poll(&mut self, socket: &Socket) -> Result<Step, Fault> {
        let (number, header) = (self.completed_count, self.ring.header());
        if number == self.submitted_count {
            return self.failure.take().map_or(Ok(Step::Idle), Err);
        }
        let is_served = || header.target.count() != number;
        if !executor::spin_until(is_served) {
            // Old wakes are read first, so that none is taken that comes after `may_sleep`.
            match socket.try_receive() {
                Ok(None) if header.initiator.may_sleep(&header.target, number) => {
                    return Ok(Step::Blocked(socket.readable()));
                }
                // The target may have served the request just before it closed.
                Err(fault) if !is_served() => return Err(fault),
                _ => return Ok(Step::Progress),
            }
        }
        let status = header.statuses[slot_index(number)].load(Relaxed).to_le_bytes();
        let op = &self.ops[slot_index(number)];
        let result = match Status::decode(&status) {
            _ if self.failure.is_some() => Ok(()),
            Ok(Status::Ok) if op.direction == Direction::Write => Ok(()),
            // SAFETY: the operation has not completed, so `submit`'s caller keeps its memory valid.
            Ok(Status::Ok) => unsafe {
                self.ring.copy((number, Flow::OutOfSlot), &op.local, &self.writable)
            },
            Ok(Status::OutOfRange(at)) => Err(refused(self.remote_span(number, at))),
            Ok(Status::MemoryGone) => Err(MEMORY_GONE),
            Ok(Status::Revoked) => Err(Fault::REVOKED),
            _ => return Err(GARBLED),
        };
        self.completed_count = number.wrapping_add(1);
        self.failure = self.failure.or(result.err());
        Ok(if self.failure.is_some() {
            Step::Progress
        } else {
            Step::Completed(op.id, Path::SharedRing)
        })
    }

    /// For an error's text: a span of the request that is still in its slot.
    fn remote_span(&self, number: u32, at: u16) -> Option<RemoteSpan> {
        let mut reader = RingReader::new();
        reader.read(&self.ring, number).ok()?;
        reader.spans.get(usize::from(at)).copied().map(RemoteSpan::from_peer)
    }
}
