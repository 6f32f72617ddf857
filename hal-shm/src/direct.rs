//! Copies that the initiator makes alone: through a mapping of the peer's memory file, or by
//! cross-memory. Each is checked against the peer's region table.

use crate::{
    control_block::ENTRY_COUNT_MAX,
    cross_memory::CrossMemory,
    fault::{BAD_LOCAL_MEMORY, GONE, refused},
    hazard::is_current,
    peer_memory::PeerMemory,
    region_cache::KnownRegion,
};
use kvferry_core::{
    address::{Block, Direction, FencingToken, LocalAddr, RemoteSpan, Span},
    slice::SliceLimits,
};
use kvferry_hal::{Fault, FaultKind, OwnedOp, Path, TransferContext, VolatileSlice};
use kvferry_os::fork::Private;
use std::{
    cell::Cell,
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

/// Long enough to hide a system call, and short enough that threads share a batch evenly.
pub(crate) const SLICE: SliceLimits =
    SliceLimits { piece_count_max: ENTRY_COUNT_MAX, len_max: 512 << 10 };
/// The kernel looks up the pages of each block afresh, so below this length the ring is faster.
const CROSS_MEMORY_BLOCK_LEN_MIN: u64 = 16 << 10;
/// For up to this many blocks, one system call is faster than waking the target.
const CROSS_MEMORY_BLOCK_COUNT_MAX: u64 = 16;
/// A page fault on reading maps this much of a memory file, and one on writing only one page.
const FAULT_AROUND_LEN: u64 = 64 << 10;
/// No kernel checks a plain copy. This catches null, and -1 from a failed call.
const PLAUSIBLE_ADDRESSES: Span = Span::new(4096, 1 << 56);
pub(crate) const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);
const SILENCE_MAX: Duration = Duration::from_secs(5);

/// One lane's way to the memory of a peer, with a hazard slot in that peer's control block. It
/// copies one whole operation at a time, and so touches nothing after an error.
pub(crate) struct Direct {
    peer: Arc<PeerMemory>,
    hazard_index: u32,
    /// Goes first in each system call that writes. Should the pid lead to another program by then,
    /// the kernel stops there, since that has nothing at the address of the peer's control block.
    canary: Block,
    plan: Plan,
    /// The peer's count of heartbeats, and since when we have known it.
    last_heartbeat: Cell<(u64, Instant)>,
}

/// Why an operation was not copied.
#[derive(Clone, Copy)]
pub(crate) enum Obstacle {
    /// It lies in the memory file with this id, which is not mapped yet.
    NeedsFile(u64),
    /// Only the target can copy it.
    NeedsRing,
    Fault(Fault),
}

impl From<Fault> for Obstacle {
    fn from(fault: Fault) -> Self {
        if fault.kind == FaultKind::Unsupported { Self::NeedsRing } else { Self::Fault(fault) }
    }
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

impl Direct {
    /// `hazard_index` is the slot that the peer has given this lane.
    pub(crate) fn new(peer: Arc<PeerMemory>, hazard_index: u32) -> Self {
        let remote = peer.challenge_address(hazard_index);
        let canary = Block { local: LocalAddr::of(c"".as_ptr()), remote, len: 1 };
        let heartbeat_count = peer.control_block().heartbeat_count.load(Ordering::Relaxed);
        let last_heartbeat = Cell::new((heartbeat_count, Instant::now()));
        Self { peer, hazard_index, canary, plan: Plan::default(), last_heartbeat }
    }

    /// Whether `transfer` is faster this way than through the ring. Its first block stands for all.
    pub(crate) fn suits(&self, transfer: &dyn TransferContext) -> bool {
        let (blocks, peer) = (transfer.blocks(), &self.peer);
        let suits_kernel = blocks.count() <= CROSS_MEMORY_BLOCK_COUNT_MAX
            || transfer.byte_count() / blocks.count() >= CROSS_MEMORY_BLOCK_LEN_MIN;
        let has_file = || {
            let first = blocks.samples().find(|block| block.len > 0);
            first
                .and_then(|it| peer.find(it.remote_span()))
                .is_some_and(|it| it.listing.file.is_some())
        };
        peer.control_block().admits().is_ok()
            && (suits_kernel && peer.pid().is_some() || has_file())
    }

    pub(crate) fn is_served(&self) -> bool {
        self.peer.control_block().is_serving() && !self.is_peer_frozen()
    }

    /// Runs `abort` on a ring, which gives whether the target has stopped copying. Until it has, no
    /// initiator writes directly, since the target's copy could land over that write.
    pub(crate) fn abandon(&self, abort: impl FnOnce() -> bool) -> bool {
        let count = &self.peer.control_block().abandoned_copy_count;
        count.fetch_add(1, Ordering::Relaxed);
        let is_stopped = abort();
        if is_stopped {
            count.fetch_sub(1, Ordering::Relaxed);
        }
        is_stopped
    }

    /// `received` is the peer's answer to [`Obstacle::NeedsFile`].
    ///
    /// # Safety
    /// The local ranges must be as [`Lane::submit`](kvferry_hal::Lane::submit) requires.
    pub(crate) unsafe fn copy(
        &mut self,
        op: &OwnedOp,
        received: Option<(u64, Option<Private<File>>)>,
    ) -> Result<Path, Obstacle> {
        let Self { peer, plan, .. } = self;
        // Kept until the plan has tied it to a region.
        let _mapping = received.map(|(id, file)| peer.add_file(id, file)).transpose()?;
        let control = peer.control_block();
        let hazard = control.hazard(self.hazard_index);
        control.admits()?;
        let is_write = op.direction == Direction::Write;
        // Acquire: pairs with `Target::end_abandoned_copy`.
        if is_write && control.abandoned_copy_count.load(Ordering::Acquire) > 0 {
            return Err(Obstacle::NeedsRing);
        }
        plan.make(peer, op, self.canary)?;
        let table = op.fencing_token.map(|token| find_table(peer, token)).transpose()?;
        let fencing = table.as_deref().zip(op.fencing_token);
        let fencing = fencing.map(|(table, token)| fencing_word(peer, table, token)).transpose()?;
        let check_token = || match fencing {
            Some((word, value)) if !is_current(word, value) => Err(Fault::REVOKED),
            _ => Ok(()),
        };
        let listings = || plan.regions.iter().map(|known| &known.listing);
        let may_copy = || match listings().find(|it| !control.region_table.is_listed(it)) {
            Some(unlisted) => Err(refused(Some(RemoteSpan::from_peer(unlisted.span)))),
            None => control.admits().and(check_token()),
        };
        // SAFETY: our caller keeps the local ranges valid.
        let copy = || unsafe { plan.copy(peer, op.direction) }.and_then(|()| check_token());
        let shown = op.fencing_token.filter(|_| is_write).map_or(0, |token| token.word.0);
        let result = hazard.while_showing(listings().map(|it| it.entry), shown, may_copy, copy);
        // A dead peer's shared memory takes a copy all the same.
        if !control.liveness.is_alive() {
            return Err(GONE.into());
        }
        result?;
        hazard.count(op.direction, op.blocks.iter().map(|it| it.len).sum());
        Ok(if plan.unmapped.is_empty() { Path::SharedMemory } else { Path::CrossMemory })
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

/// The region as this process has mapped it, if it is shared memory.
fn map<'a>(
    peer: &PeerMemory,
    known: &'a KnownRegion,
) -> Result<Option<VolatileSlice<'a>>, Obstacle> {
    let Some(file) = known.listing.file else { return Ok(None) };
    if known.mapping.get().is_none() {
        let mapping = peer.mapping(file.id).ok_or(Obstacle::NeedsFile(file.id))?;
        known.mapping.get_or_init(|| mapping);
    }
    known.memory().map(Some).ok_or(Obstacle::NeedsRing)
}

fn find_table(peer: &PeerMemory, token: FencingToken) -> Result<Arc<KnownRegion>, Fault> {
    let region = peer.find(RemoteSpan::new(token.word, 1));
    region.filter(|known| known.listing.is_read_only).ok_or(Fault::REVOKED)
}

/// The token's word in `table`, and the value that it must have.
fn fencing_word<'a>(
    peer: &PeerMemory,
    table: &'a KnownRegion,
    token: FencingToken,
) -> Result<(&'a AtomicU64, u64), Obstacle> {
    let offset = token.word.0 - table.listing.span.start;
    let word = map(peer, table)?.and_then(|memory| memory.word(offset));
    Ok((word.ok_or(Fault::REVOKED)?, token.value))
}

impl Plan {
    fn make(&mut self, peer: &PeerMemory, op: &OwnedOp, canary: Block) -> Result<(), Obstacle> {
        self.regions.clear();
        self.mapped.clear();
        self.unmapped.clear();
        let is_write = op.direction == Direction::Write;
        let mut is_mapped = false;
        for &piece in &op.blocks {
            let span = piece.remote_span();
            if self.regions.last().is_none_or(|known| known.span().offset_of(span).is_none()) {
                let known = peer.find(span).filter(|it| !(is_write && it.listing.is_read_only));
                let known = known.ok_or(refused(Some(span)))?;
                is_mapped = map(peer, &known)?.is_some();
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
                return Err(BAD_LOCAL_MEMORY.into());
            }
        }
        Ok(())
    }

    /// # Safety
    /// The local ranges must be as [`Lane::submit`](kvferry_hal::Lane::submit) requires.
    unsafe fn copy(&self, peer: &PeerMemory, direction: Direction) -> Result<(), Fault> {
        if !self.unmapped.is_empty() {
            // SAFETY: the caller keeps the local ranges valid, as `CrossMemory::copy` requires.
            unsafe { peer.copy_across(&self.unmapped, direction) }?;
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
