//! Checking an operation against the peer's region table, and copying it.

use crate::{
    control_block::{ENTRY_COUNT_MAX, HazardLock},
    cross_memory::CrossMemory,
    fault::GONE,
    hazard::is_current,
    peer::Peer,
    region_cache::KnownRegion,
};
use kvferry_core::{
    address::{Block, Direction, FencingToken, LocalAddr, RemoteSpan, Span},
    slice::SliceLimits,
};
use kvferry_hal::{
    Fault, FaultKind, Lane, LaneError, LaneLimits, Op, OwnedOp, Path, Step, VolatileSlice,
};
use std::{
    cell::Cell,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

/// Long enough to hide a system call, and short enough that threads share a batch evenly.
const SLICE: SliceLimits = SliceLimits { piece_count_max: ENTRY_COUNT_MAX, len_max: 512 << 10 };
/// With fewer bytes than this for each lane, another lane costs more than it gains.
const SHARE_LEN_MIN: u64 = 512 << 10;
/// To reach a block takes about as long as to copy this much.
const BLOCK_COST: u64 = 2 << 10;
/// A page fault on reading maps this much of a memory file, and one on writing only one page.
const FAULT_AROUND_LEN: u64 = 64 << 10;
/// No kernel checks a plain copy. This catches null, and -1 from a failed call.
const PLAUSIBLE_ADDRESSES: Span = Span::new(4096, 1 << 56);
pub(crate) const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);
const SILENCE_MAX: Duration = Duration::from_secs(5);

/// A lane to a process of this host, with a hazard slot in its control block. Each
/// [`poll`](Lane::poll) copies one whole operation, so the lane touches nothing after an error, and
/// stays fit for more.
pub(crate) struct ShmLane {
    peer: Arc<Peer>,
    hazard: HazardLock,
    /// Goes first in each system call that writes. Should the pid lead to another program by then,
    /// the kernel stops there, since that has nothing at the address of the peer's control block.
    canary: Block,
    op: Option<OwnedOp>,
    /// The list of the last operation, to be used again.
    spare_blocks: Vec<Block>,
    plan: Plan,
    /// The peer's count of heartbeats, and since when we have known it.
    last_heartbeat: Cell<(u64, Instant)>,
}

/// How an operation's pieces are to be copied.
#[derive(Default)]
struct Plan {
    /// The regions of the pieces.
    regions: Vec<Arc<KnownRegion>>,
    /// The pieces that lie in our mappings, each with the position of its region.
    mapped: Vec<(Block, usize)>,
    unmapped: CrossMemory,
}

impl ShmLane {
    pub(crate) fn open(peer: Arc<Peer>) -> Result<Self, Fault> {
        let hazard = peer.take_hazard_slot()?;
        let canary = Block {
            local: LocalAddr::of(c"".as_ptr()),
            remote: peer.challenge_address(&hazard),
            len: 1,
        };
        let heartbeat_count = peer.control_block().heartbeat_count.load(Ordering::Relaxed);
        Ok(Self {
            peer,
            hazard,
            canary,
            op: None,
            spare_blocks: Vec::new(),
            plan: Plan::default(),
            last_heartbeat: Cell::new((heartbeat_count, Instant::now())),
        })
    }

    fn run(&mut self, op: &OwnedOp) -> Result<(), Fault> {
        let Self { peer, plan, .. } = self;
        let control = peer.control_block();
        let hazard = control.hazard(self.hazard.index);
        control.admits()?;
        let is_write = op.direction == Direction::Write;
        plan.make(peer, op, self.canary)?;
        let table = op.fencing_token.map(|token| find_table(peer, token)).transpose()?;
        let fence = table.as_deref().zip(op.fencing_token);
        let fence = fence.map(|(table, token)| fencing_word(peer, table, token)).transpose()?;
        let check_token = || match fence {
            Some((word, value)) if !is_current(word, value) => Err(Fault::REVOKED),
            _ => Ok(()),
        };
        let listings = || plan.regions.iter().map(|known| &known.listing);
        let may_copy = || match listings().find(|it| !control.region_table.is_listed(it)) {
            Some(unlisted) => Err(refused(RemoteSpan::from_peer(unlisted.span))),
            None => control.admits().and(check_token()),
        };
        // SAFETY: `submit`'s caller keeps the local ranges valid until the operation completes.
        let copy =
            || unsafe { plan.copy(peer.offer.pid, op.direction) }.and_then(|()| check_token());
        let shown = op.fencing_token.filter(|_| is_write).map_or(0, |token| token.word.0);
        let result = hazard.while_showing(listings().map(|it| it.entry), shown, may_copy, copy);
        // A dead peer's shared memory takes a copy all the same.
        if !control.liveness.is_alive() {
            return Err(GONE);
        }
        result.map(|()| hazard.count(op.direction, op.blocks.iter().map(|it| it.len).sum()))
    }

    /// Whether the peer has sent heartbeats and has stopped, so that its name may be another's now.
    fn is_peer_frozen(&self) -> bool {
        let count = self.peer.control_block().heartbeat_count.load(Ordering::Relaxed);
        let (known, since) = self.last_heartbeat.get();
        if count != known {
            self.last_heartbeat.set((count, Instant::now()));
        }
        count > 0 && count == known && since.elapsed() > SILENCE_MAX
    }
}

fn find_table(peer: &Peer, token: FencingToken) -> Result<Arc<KnownRegion>, Fault> {
    let region = peer.find(RemoteSpan::new(token.word, 1));
    region.filter(|known| known.listing.is_read_only).ok_or(Fault::REVOKED)
}

/// The token's word in `table`, and the value that it must have.
fn fencing_word<'a>(
    peer: &Peer,
    table: &'a KnownRegion,
    token: FencingToken,
) -> Result<(&'a AtomicU64, u64), Fault> {
    let offset = token.word.0 - table.listing.span.start;
    let word = peer.map(table)?.and_then(|memory| memory.word(offset));
    Ok((word.ok_or(Fault::REVOKED)?, token.value))
}

impl Plan {
    fn make(&mut self, peer: &Peer, op: &OwnedOp, canary: Block) -> Result<(), Fault> {
        self.regions.clear();
        self.mapped.clear();
        self.unmapped.clear();
        let is_write = op.direction == Direction::Write;
        let mut is_mapped = false;
        for &piece in &op.blocks {
            let span = piece.remote_span();
            if self.regions.last().is_none_or(|known| known.span().offset_of(span).is_none()) {
                let known = peer.find(span).filter(|it| !(is_write && it.listing.is_read_only));
                let known = known.ok_or(refused(span))?;
                is_mapped = peer.map(&known)?.is_some();
                self.regions.push(known);
            }
            if !is_mapped {
                if is_write && self.unmapped.is_empty() {
                    self.unmapped.push(canary);
                }
                self.unmapped.push(piece);
            } else if PLAUSIBLE_ADDRESSES.contains(piece.local_span()) {
                self.mapped.push((piece, self.regions.len() - 1));
            } else {
                return Err(Fault::new(FaultKind::BadLocalMemory, "a local buffer is invalid"));
            }
        }
        Ok(())
    }

    /// # Safety
    /// The local ranges must be as [`Lane::submit`] requires.
    unsafe fn copy(&self, pid: u32, direction: Direction) -> Result<(), Fault> {
        if !self.unmapped.is_empty() {
            // SAFETY: the caller keeps the local ranges valid, as `CrossMemory::copy` requires.
            unsafe { self.unmapped.copy(pid, direction) }?;
        }
        for &(piece, at) in &self.mapped {
            let region = &self.regions[at];
            let offset = region.span().offset_of(piece.remote_span());
            let remote = offset.and_then(|offset| region.memory()?.subslice(offset, piece.len));
            let remote = remote.expect("`make` has mapped the region, which holds the piece");
            // SAFETY: the caller keeps the local range valid for a copy in this direction.
            let local = unsafe { VolatileSlice::new(piece.local_span()) };
            match direction {
                Direction::Read => local.copy_from_volatile(remote),
                Direction::Write => {
                    map_pages(remote);
                    remote.copy_from_volatile(local);
                }
            }
        }
        Ok(())
    }
}

/// Reads a byte in each stretch that one page fault maps.
fn map_pages(memory: VolatileSlice<'_>) {
    let mut offset = 0;
    while memory.read_byte(offset).is_some() {
        offset += FAULT_AROUND_LEN - (memory.span().start + offset) % FAULT_AROUND_LEN;
    }
}

fn refused(span: RemoteSpan) -> Fault {
    let cause = "the peer's range is not inside one of its registered regions";
    Fault::new(FaultKind::Refused, cause).with_span(Some(span.for_peer()))
}

impl Lane for ShmLane {
    fn limits(&self) -> LaneLimits {
        LaneLimits { slice: SLICE, op_count_max: 1 }
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        self.op = Some(op.into_owned(mem::take(&mut self.spare_blocks)));
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        let Some(op) = self.op.take() else { return Ok(Step::Idle) };
        let result = self.run(&op);
        self.spare_blocks = op.blocks;
        match result {
            Ok(()) if self.plan.unmapped.is_empty() => {
                Ok(Step::Completed(op.id, Path::SharedMemory))
            }
            Ok(()) => Ok(Step::Completed(op.id, Path::CrossMemory)),
            Err(fault) if fault.kind == FaultKind::Unsupported => {
                Err(LaneError::unsupported(fault))
            }
            Err(fault) => Err(fault.into()),
        }
    }

    /// The lane's page tables are costly to fill again, so it is kept for as long as
    /// it is reusable.
    fn is_reusable(&self) -> bool {
        self.peer.control_block().admits().is_ok() && !self.is_peer_frozen()
    }

    fn parallelism(&self, len: u64, block_count: u64) -> u64 {
        len.saturating_add(block_count * BLOCK_COST) / SHARE_LEN_MIN
    }
}
