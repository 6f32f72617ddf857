//! Checking an operation against the peer's catalog, and copying it.

use crate::{
    board::{HOLD_COUNT_MAX, SeatLock},
    copy::copy,
    cross_memory::CrossMemory,
    fault::GONE,
    peer::Peer,
    seat::is_current,
    view::Known,
};
use kvferry_core::{
    address::{Block, Direction, FencingToken, LocalAddr, Span, pointer, word},
    batch::OpId,
    slice::SliceLimits,
};
use kvferry_hal::{Fault, FaultKind, Lane, LaneLimits, Op, Step};
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// Long enough to hide a system call, and short enough that threads share a batch evenly.
const SLICE: SliceLimits = SliceLimits { piece_count_max: HOLD_COUNT_MAX, len_max: 512 << 10 };
/// A fault on reading maps this much of a memory file, and a fault on writing only one page.
const FAULT_AROUND_LEN: usize = 64 << 10;
/// No kernel checks a plain copy. This catches null, and -1 from a failed call.
const PLAUSIBLE_ADDRESSES: Span = Span::new(4096, 1 << 56);

/// A seat at a peer's board. Each [`poll`](Lane::poll) copies one whole operation, so after a fault
/// it touches nothing, and need not be dropped.
pub struct ShmLane {
    peer: Arc<Peer>,
    seat: SeatLock,
    /// Goes first in each system call that writes. Should the pid lead to another program by then,
    /// the kernel stops there, since that has nothing at the address of the peer's board.
    guard: Block,
    op: Option<(OpId, Direction, Option<FencingToken>)>,
    pieces: Vec<Block>,
    plan: Plan,
}

/// How the pieces are to be copied.
#[derive(Default)]
struct Plan {
    /// Their regions, which keep the mappings alive.
    regions: Vec<Arc<Known>>,
    /// With remote addresses that lie in our own mappings.
    mapped: Vec<Block>,
    unmapped: CrossMemory,
}

impl ShmLane {
    pub(crate) fn open(peer: Arc<Peer>) -> Result<Self, Fault> {
        let seat = peer.sit_down()?;
        let guard = Block {
            local: LocalAddr::of(c"".as_ptr()),
            remote: peer.challenge_address(&seat),
            len: 1,
        };
        Ok(Self { peer, seat, guard, op: None, pieces: Vec::new(), plan: Plan::default() })
    }

    /// Whether the last operation moved by plain copies alone.
    pub fn was_mapped(&self) -> bool {
        self.plan.unmapped.is_empty()
    }

    /// How often the peer has called [`Shm::beat`](crate::Shm::beat).
    pub fn beat_count(&self) -> u64 {
        self.peer.board().beat_count.load(Ordering::Relaxed)
    }

    fn run(
        &mut self,
        direction: Direction,
        fencing_token: Option<FencingToken>,
    ) -> Result<(), Fault> {
        let Self { peer, plan, pieces, .. } = self;
        let (board, seat) = (peer.board(), peer.board().seat(self.seat.index));
        board.admits()?;
        let is_write = direction == Direction::Write;
        plan.make(peer, pieces, is_write.then_some(self.guard))?;
        let word = fencing_token.map(|fencing_token| plan.word(peer, fencing_token)).transpose()?;
        let check_token = || match word.zip(fencing_token) {
            Some((word, fencing_token)) if !is_current(word, fencing_token.value) => {
                Err(Fault::REVOKED)
            }
            _ => Ok(()),
        };
        let listings = || plan.regions.iter().map(|known| &known.listing);
        let may_copy = || match listings().find(|listing| !board.catalog.is_listed(listing)) {
            Some(withdrawn) => Err(refused(withdrawn.span)),
            None => board.admits().and(check_token()),
        };
        // SAFETY: `submit`'s caller answers for the local ranges.
        let copy = || unsafe { plan.copy(peer.offer.pid, direction) }.and_then(|()| check_token());
        let shown =
            fencing_token.filter(|_| is_write).map_or(0, |fencing_token| fencing_token.word.0);
        let result = seat.while_holding(listings().map(|each| each.slot), shown, may_copy, copy);
        // A dead peer's shared memory takes a copy all the same.
        if !board.pulse.is_alive() {
            return Err(GONE);
        }
        result.map(|()| seat.count(direction, pieces.iter().map(|piece| piece.len).sum()))
    }
}

impl Plan {
    fn make(
        &mut self,
        peer: &Peer,
        pieces: &[Block],
        mut guard: Option<Block>,
    ) -> Result<(), Fault> {
        self.regions.clear();
        self.mapped.clear();
        self.unmapped.clear();
        for &(mut piece) in pieces {
            let span = piece.remote_span();
            let known = match self.regions.last() {
                Some(known) if known.listing.span.contains(span) => known,
                _ => self.regions.push_mut(peer.find(span).ok_or(refused(span))?),
            };
            match peer.map(known)? {
                Some(_) if !PLAUSIBLE_ADDRESSES.contains(piece.local_span()) => {
                    return Err(Fault::new(FaultKind::BadLocalMemory, "a local buffer is invalid"));
                }
                Some(start) => {
                    piece.remote.0 = start.0 + (span.start - known.listing.span.start);
                    self.mapped.push(piece);
                }
                None => {
                    if let Some(guard) = guard.take() {
                        self.unmapped.push(guard);
                    }
                    self.unmapped.push(piece);
                }
            }
        }
        Ok(())
    }

    fn word(&self, peer: &Peer, fencing_token: FencingToken) -> Result<&AtomicU64, Fault> {
        let [known] = &self.regions[..] else { return Err(Fault::REVOKED) };
        let (region, start) = (known.listing.span, peer.map(known)?.ok_or(Fault::REVOKED)?);
        let address = start.0.wrapping_add(fencing_token.word.0.wrapping_sub(region.start));
        if !region.contains(Span::new(fencing_token.word.0, 8)) || !address.is_multiple_of(8) {
            return Err(Fault::REVOKED);
        }
        // SAFETY: the word is aligned, and inside a mapping that `regions` keeps.
        Ok(unsafe { AtomicU64::from_ptr(pointer(address)) })
    }

    /// # Safety
    /// The local ranges must be as [`Lane::submit`] requires.
    unsafe fn copy(&self, pid: u32, direction: Direction) -> Result<(), Fault> {
        if !self.unmapped.is_empty() {
            // SAFETY: the caller's duty is the same.
            unsafe { self.unmapped.copy(pid, direction) }?;
        }
        for piece in &self.mapped {
            let [local, remote] = [piece.local.0, piece.remote.0].map(pointer);
            // SAFETY: `make` put the remote range inside a mapping that `regions` keeps, which the
            // caller cannot know of. Nothing refers to either range.
            unsafe {
                match direction {
                    Direction::Read => copy(remote, local, word(piece.len)),
                    Direction::Write => write_mapped(local, remote, word(piece.len)),
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`copy`], and `to` must be readable.
unsafe fn write_mapped(from: *const u8, to: *mut u8, len: usize) {
    let mut offset = 0;
    while offset < len {
        // SAFETY: the offset is inside the range.
        unsafe { to.add(offset).read_volatile() };
        offset += FAULT_AROUND_LEN - (to.addr() + offset) % FAULT_AROUND_LEN;
    }
    // SAFETY: the caller's duty is the same.
    unsafe { copy(from, to, len) };
}

fn refused(span: Span) -> Fault {
    let cause = "the peer's range is not inside one of its registered regions";
    Fault::new(FaultKind::Refused, cause).with_span(Some(span))
}

impl Lane for ShmLane {
    fn limits(&self) -> LaneLimits {
        LaneLimits { slice: SLICE, op_count_max: 1 }
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        self.op = Some((op.op_id, op.direction, op.fencing_token));
        self.pieces.clear();
        self.pieces.extend(op.pieces);
    }

    fn poll(&mut self) -> Result<Step, Fault> {
        let Some((op_id, direction, fencing_token)) = self.op.take() else { return Ok(Step::Idle) };
        self.run(direction, fencing_token).map(|()| Step::Completed(op_id))
    }

    fn is_reusable(&self) -> bool {
        self.peer.board().admits().is_ok()
    }
}
