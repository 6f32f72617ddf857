//! The holders' segments, and transfers that reach them piece by piece under a fencing token.

use crate::{
    durability::VALUE_LEN,
    network::cross,
    tasks::{sleep, spawn},
    world::{Node, Pid, World, ms, now, random, world},
};
use kvferry::{
    Block, Direction,
    ErrorKind::{Cancelled, Refused, TimedOut, Unreachable},
    Span,
};
use kvferry_store::{
    Error, ErrorKind,
    internal::{HolderTransfer, Memory},
};
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    ptr,
    time::Duration,
};

pub(crate) const SEGMENT_LEN: usize = 4096;
const TICK: Duration = Duration::from_millis(50);

/// A holder's memory. It outlives its process, so that no address is used twice.
pub(crate) struct Segment {
    bytes: Box<[Cell<u8>]>,
    token_value: u64,
    revocation_counts: BTreeMap<u64, u64>,
    /// The processes that are in the middle of a copy into the segment, each with the address of
    /// its fencing token.
    writers: Vec<(Pid, u64)>,
    /// The words that short writes have left in it, even if they were overwritten since.
    past_words: RefCell<BTreeSet<Vec<u8>>>,
}

pub(crate) struct SegmentMemory(Pid);

/// What is left of a transfer.
struct PendingTransfer {
    node: Node,
    fencing_token: (u64, u64),
    pieces: Vec<Block>,
    failure: Option<kvferry::ErrorKind>,
    /// When the latest piece has crossed the link, which counts as progress until then.
    ready_at: Duration,
}

impl Segment {
    fn span(&self) -> Span {
        Span::new(self.bytes.as_ptr().expose_provenance() as u64, SEGMENT_LEN as u64)
    }

    fn allows(&self, (word, value): (u64, u64)) -> bool {
        let count = self.revocation_counts.get(&word).copied().unwrap_or(0);
        self.token_value.wrapping_add(count) == value
    }

    /// Whether it has had a value of the check for lost objects. Goes by the value's second word,
    /// which is random, and whole even if the value is in pieces.
    pub(crate) fn has_had(&self, value: &[u8]) -> bool {
        self.past_words.borrow().contains(&value[8..16])
    }

    pub(crate) fn wipe(&self) {
        self.bytes.iter().for_each(|cell| cell.set(0));
        self.past_words.take();
    }

    fn cells(&self, piece: Block) -> &[Cell<u8>] {
        let start = usize::try_from(piece.remote.0 - self.span().start).unwrap();
        &self.bytes[start..][..usize::try_from(piece.len).unwrap()]
    }

    fn write(&self, piece: Block, bytes: &[u8]) {
        self.cells(piece).iter().zip(bytes).for_each(|(cell, &byte)| cell.set(byte));
        if bytes.len() <= VALUE_LEN {
            let start = usize::try_from(piece.remote.0 - self.span().start).unwrap();
            let words =
                self.bytes[start / 8 * 8..(start + bytes.len()).next_multiple_of(8)].chunks(8);
            self.past_words.borrow_mut().extend(words.map(|it| it.iter().map(Cell::get).collect()));
        }
    }
}

impl World {
    /// A fault seldom happens to freeze a process in a copy, so in the fault phase some copies
    /// stall.
    fn copy_time(&mut self) -> Duration {
        let stalls = !self.network.delay_max.is_zero() && self.rng.u8(..200) == 0;
        if stalls { ms(self.rng.u64(..10_000)) } else { self.delay() }
    }
}

impl SegmentMemory {
    pub(crate) fn new(pid: Pid) -> Self {
        let (bytes, revocation_counts) = (vec![Cell::new(0); SEGMENT_LEN].into(), BTreeMap::new());
        let (writers, past_words) = Default::default();
        let segment = Segment { bytes, token_value: 0, revocation_counts, writers, past_words };
        world(|it| it.segments.insert(pid, segment));
        Self(pid)
    }

    fn with<T>(&self, look: impl FnOnce(&mut Segment) -> T) -> T {
        world(|it| look(it.segments.get_mut(&self.0).unwrap()))
    }
}

impl Memory for SegmentMemory {
    fn payload(&self) -> Span {
        self.with(|it| it.span())
    }

    fn fencing_table_start(&self) -> u64 {
        0
    }

    fn reset(&self) -> kvferry_store::Result<u64> {
        let value = random(|it| it.u64(..));
        self.with(|it| {
            it.token_value = value;
            it.revocation_counts.clear();
        });
        Ok(value)
    }

    fn revoke(&self, token_index: u32) {
        self.with(|it| *it.revocation_counts.entry(8 * u64::from(token_index)).or_default() += 1);
    }

    fn is_fenced(&self, token_indices: Range<u32>) -> bool {
        let words = 8 * u64::from(token_indices.start)..8 * u64::from(token_indices.end);
        world(|it| {
            let mut writers = it.segments[&self.0].writers.iter();
            !writers.any(|(pid, word)| words.contains(word) && !it.processes[*pid].is_dead)
        })
    }

    fn is_served(&self) -> bool {
        true
    }

    fn is_displaced(&self) -> bool {
        false
    }
}

/// # Safety
/// The local ranges of the blocks must be valid for `direction`.
pub(crate) unsafe fn transfer(
    pid: Pid,
    direction: Direction,
    transfers: &[HolderTransfer<'_>],
    stall_timeout: Duration,
    tick: &mut dyn FnMut() -> bool,
) -> kvferry_store::Result<Vec<Option<Error>>> {
    let error = |kind| Error::new(ErrorKind::Engine(kind), "the transfer failed");
    let mut all_pending: Vec<_> = transfers.iter().map(PendingTransfer::of).collect();
    while all_pending.iter().any(PendingTransfer::is_under_way) {
        let (mut pause, goes_on) = (TICK, tick());
        for pending in all_pending.iter_mut().filter(|it| it.is_under_way()) {
            // SAFETY: our caller keeps the local ranges valid.
            if goes_on && (now() < pending.ready_at || unsafe { pending.advance(pid, direction) }) {
                pause = pause.min(pending.ready_at.saturating_sub(now()));
            } else if !goes_on || pending.ready_at + stall_timeout < now() {
                pending.failure = Some(TimedOut);
                let is_sent = direction == Direction::Write && !world(|it| it.shares_memory);
                if let Some(&piece) = pending.pieces.first().filter(|_| is_sent) {
                    // SAFETY: this is a write, so our caller keeps the local range valid to read.
                    pending.deliver_late(pid, unsafe { local_bytes(piece) });
                }
            }
        }
        if !goes_on {
            return Err(error(Cancelled));
        }
        sleep(pause);
    }
    Ok(all_pending.into_iter().map(|pending| pending.failure.map(error)).collect())
}

impl PendingTransfer {
    fn of(transfer: &HolderTransfer<'_>) -> Self {
        let halves = |&block: &Block| {
            let (mut rest, len) = (block, block.len / 2);
            rest.local.0 += len;
            rest.remote.0 += len;
            rest.len -= len;
            [Block { len, ..block }, rest]
        };
        let mut pieces: Vec<_> = transfer.blocks.iter().flat_map(halves).collect();
        random(|it| it.shuffle(&mut pieces));
        Self {
            node: Node::named(transfer.engine),
            fencing_token: transfer.fencing_token,
            pieces,
            failure: None,
            ready_at: now(),
        }
    }

    fn is_under_way(&self) -> bool {
        self.failure.is_none() && (!self.pieces.is_empty() || now() < self.ready_at)
    }

    /// Moves one piece or fails, unless the holder is out of reach.
    ///
    /// # Safety
    /// The local ranges of the pieces must be valid for `direction`.
    unsafe fn advance(&mut self, pid: Pid, direction: Direction) -> bool {
        let (holder, is_direct) =
            world(|it| (it.running.get(&self.node).copied(), it.shares_memory));
        let is_frozen = holder.is_some_and(|holder| world(|it| it.processes[holder].is_frozen));
        if !is_direct && (is_frozen || !world(|it| it.reaches(it.node_of(pid), self.node))) {
            return false;
        }
        let allows = |holder: &Pid| {
            world(|it| it.segments.get(holder).is_some_and(|it| it.allows(self.fencing_token)))
        };
        let Some(segment) = holder.filter(allows).map(SegmentMemory) else {
            self.failure = Some(if holder.is_some() { Refused } else { Unreachable });
            return true;
        };
        let (piece, writer) = (self.pieces.remove(0), (pid, self.fencing_token.0));
        self.ready_at = world(|it| it.send_payload(self.node, piece.len));
        let is_announced = is_direct && direction == Direction::Write;
        if is_direct {
            // The process may be frozen here, past its check of the fencing token.
            segment.with(|it| it.writers.extend(is_announced.then_some(writer)));
            sleep(world(World::copy_time));
            segment.with(|it| it.writers.retain(|&other| other != writer));
        }
        match direction {
            Direction::Write => {
                // SAFETY: this is a write, so our caller keeps the local range valid to read.
                let bytes = unsafe { local_bytes(piece) };
                segment.with(|it| it.write(piece, &bytes));
            }
            Direction::Read => {
                let bytes: Vec<_> =
                    segment.with(|it| it.cells(piece).iter().map(Cell::get).collect());
                // SAFETY: our caller keeps the local range valid to write, and `bytes` has its
                // length.
                unsafe { ptr::copy(bytes.as_ptr(), local(piece), bytes.len()) };
            }
        }
        self.failure = (!allows(&segment.0)).then_some(Refused);
        true
    }

    /// What was sent before a timeout may still arrive.
    fn deliver_late(&self, pid: Pid, bytes: Vec<u8>) {
        let (node, fencing_token, piece) = (self.node, self.fencing_token, self.pieces[0]);
        spawn(0, move || {
            sleep(ms(random(|it| it.u64(..3000))));
            cross(pid, node, now() + ms(30_000));
            world(|it| {
                let segment = it.running.get(&node).and_then(|holder| it.segments.get(holder));
                if let Some(segment) = segment.filter(|it| it.allows(fencing_token)) {
                    segment.write(piece, &bytes);
                }
            });
        });
    }
}

fn local(piece: Block) -> *mut u8 {
    ptr::with_exposed_provenance_mut(usize::try_from(piece.local.0).unwrap())
}

/// # Safety
/// The local range must be valid to read.
unsafe fn local_bytes(piece: Block) -> Vec<u8> {
    // SAFETY: the caller vouches for the range, and nothing else runs during the copy.
    unsafe { std::slice::from_raw_parts(local(piece), usize::try_from(piece.len).unwrap()) }.into()
}
