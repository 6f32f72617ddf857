//! The tests that every transport must pass.
//!
//! The tests run between two engines of one process, so they meet the transport as users do: behind
//! the engine's registry, driver and staging. Start both engines with the transport, and call
//! [`Rig::check_all`]. A check that fails panics.

use crate::{
    engine::Engine,
    segment::Segment,
    transfer::{Transfer, TransferOptions},
};
use kvferry_core::address::{Block, Direction, FencingToken, LocalAddr, RemoteAddr, Span, word};
use kvferry_hal::{ErrorKind, Path, Result, VolatileSlice};
use std::{
    thread,
    time::{Duration, Instant},
};

const DIRECTIONS: [Direction; 2] = [Direction::Read, Direction::Write];
/// A transfer of this length is still under way when a check interrupts it.
const LONG_LEN: u64 = 32 << 20;
const WAIT_MAX: Duration = Duration::from_secs(60);

/// Makes the memory that the checks move.
///
/// # Safety
/// An allocation must stay valid for good, with no reference to it in use.
pub unsafe trait Allocator {
    /// A copy of `bytes`, with no other allocation next to it.
    fn allocate(&self, bytes: &[u8]) -> Allocation;
}

/// Memory that the checks can get at without any transport.
#[derive(Clone, Copy)]
pub struct Allocation {
    /// Where an engine finds it, which may be on a device.
    pub start: u64,
    /// The same bytes, as the CPU reaches them.
    pub view: VolatileSlice<'static>,
}

/// Allocates ordinary memory.
pub struct HostAllocator;

/// Two engines, and what to expect between them.
#[non_exhaustive]
pub struct Rig<'a> {
    /// The engine that starts the transfers.
    pub initiator: &'a Engine,
    /// The engine that serves the transfers.
    pub target: &'a Engine,
    /// What the initiator calls the target.
    pub target_name: &'a str,
    /// The path that every transfer must take.
    pub path: Path,
    /// The path of the one transfer that has thousands of small blocks, if that is another.
    pub small_block_path: Path,
    /// The error of a range that the target does not allow.
    pub refusal: ErrorKind,
    /// For the initiator's memory.
    pub local_allocator: &'a dyn Allocator,
    /// For the target's memory.
    pub remote_allocator: &'a dyn Allocator,
}

impl<'a> Rig<'a> {
    /// With host memory at both ends, and [`ErrorKind::Refused`] as the refusal.
    pub fn new(initiator: &'a Engine, target: &'a Engine, path: Path) -> Self {
        Self {
            initiator,
            target,
            target_name: target.name(),
            path,
            small_block_path: path,
            refusal: ErrorKind::Refused,
            local_allocator: &HostAllocator,
            remote_allocator: &HostAllocator,
        }
    }

    /// Runs every check. The last closes the target.
    pub fn check_all(&self) {
        self.check_transfers();
        self.check_fencing();
        self.check_closing();
    }

    /// The right bytes move, others are refused, and none moves after a cancel or an unregister.
    pub fn check_transfers(&self) {
        for direction in DIRECTIONS {
            for (block_len, block_count) in [(1, 1), (9_000_001, 1), (1152, 2500)] {
                self.scattered_blocks_arrive(direction, block_len, block_count);
            }
            self.ranges_outside_a_region_are_refused(direction);
            self.cancelled_transfer_touches_nothing(direction);
        }
        self.unregistering_cuts_a_write_off();
    }

    /// A transfer succeeds only under a current fencing token, no write goes on after its token is
    /// revoked, and no peer can write the table of tokens.
    pub fn check_fencing(&self) {
        let segment = Segment::allocate(self.target, LONG_LEN, 2).expect("a segment");
        let value = segment.reset().expect("a random value");
        let place = |index: u64| RemoteAddr(segment.table_start() + 8 * index);
        let [token, other] = [0, 1].map(|index| FencingToken { word: place(index), value });
        let (local, payload) = (self.local(&vec![7; word(LONG_LEN)]), segment.payload());
        // SAFETY: the segment outlives the view, and makes no reference to its payload.
        let view = unsafe { VolatileSlice::new(payload) };
        let short = vec![block(local.start, payload.start, 8)];
        let run = |direction, token| self.transfer(direction, short.clone(), Some(token));

        for direction in DIRECTIONS {
            let wrong = FencingToken { value: value.wrapping_add(1), ..token };
            assert_eq!(
                kind(run(direction, wrong)),
                Some(self.refusal),
                "a {direction:?} under a wrong token"
            );
            fill(local.view, 7);
        }
        assert!(is_all(view, 0), "a write landed under a wrong token");
        let forgery = vec![block(local.start, token.word.0, 8)];
        assert!(
            self.transfer(Direction::Write, forgery, None).is_err(),
            "a peer wrote the fencing table"
        );
        assert_eq!(run(Direction::Write, token), Ok(Some(self.path)));
        assert_eq!(run(Direction::Read, token), Ok(Some(self.path)));

        let long = vec![block(local.start, payload.start, LONG_LEN)];
        let write = self.submit(Direction::Write, long, Some(token));
        segment.revoke(0);
        wait_until("the write is fenced", || segment.is_fenced(0..1));
        fill(view, 0);
        // The write may have finished before the revocation.
        let _ = write.wait();
        assert_eq!(
            kind(run(Direction::Write, token)),
            Some(self.refusal),
            "a write under a revoked token"
        );
        assert!(is_all(view, 0), "a write landed after it was fenced");
        assert_eq!(
            run(Direction::Write, other),
            Ok(Some(self.path)),
            "a write under another token"
        );
    }

    /// Closes the target under a write, which must go no further.
    pub fn check_closing(&self) {
        let (local, remote, blocks) = self.long_transfer();
        let write = self.submit(Direction::Write, blocks, None);
        self.target.close().expect("the target closes");
        fill(remote.view, 0);
        let _ = write.wait();
        let late = self.transfer(Direction::Write, vec![block(local.start, remote.start, 8)], None);
        assert!(late.is_err(), "a write to a closed engine succeeded");
        assert!(is_all(remote.view, 0), "a write landed after `close`");
    }

    fn scattered_blocks_arrive(&self, direction: Direction, len: usize, count: usize) {
        // Blocks lie one byte apart, in opposite orders at the two ends.
        let offsets = || (0..count).map(|at| (at * (len + 1), (count - 1 - at) * (len + 1)));
        let [mut local_bytes, mut remote_bytes] = [1, 2].map(|salt| noise(count * (len + 1), salt));
        let (local, remote) = (self.local(&local_bytes), self.remote(&remote_bytes));
        let mut blocks = Vec::new();
        for (here, there) in offsets() {
            blocks.push(block(local.start + here as u64, remote.start + there as u64, len as u64));
            let (here, there) =
                (&mut local_bytes[here..][..len], &mut remote_bytes[there..][..len]);
            match direction {
                Direction::Read => here.copy_from_slice(there),
                Direction::Write => there.copy_from_slice(here),
            }
        }
        let case = format!("a {direction:?} of {count} x {len} bytes");
        let path = if count > 1 { self.small_block_path } else { self.path };
        assert_eq!(self.transfer(direction, blocks, None), Ok(Some(path)), "{case}");
        assert!(contents(local.view) == local_bytes, "{case}: wrong local bytes");
        assert!(contents(remote.view) == remote_bytes, "{case}: wrong remote bytes");
    }

    fn ranges_outside_a_region_are_refused(&self, direction: Direction) {
        let (local, remote) = (self.local(&[1; 8]), self.remote(&[7; 64]));
        let expect_refusal = |start| {
            let outcome = self.transfer(direction, vec![block(local.start, start, 8)], None);
            assert_eq!(kind(outcome), Some(self.refusal), "a {direction:?} at {start:#x}");
        };
        let start = remote.start;
        [start - 1, start + 57, start + 64, 0, u64::MAX - 8].into_iter().for_each(expect_refusal);
        // The initiator learns of the region first, so that it must also forget it.
        fill(local.view, 7);
        assert!(self.transfer(direction, vec![block(local.start, start, 8)], None).is_ok());
        fill(local.view, 1);
        self.target.unregister(&[LocalAddr(start)]).expect("the target unregisters");
        expect_refusal(start);
        assert!(is_all(local.view, 1), "a refused read got bytes");
        assert!(is_all(remote.view, 7), "a refused write landed");
    }

    fn cancelled_transfer_touches_nothing(&self, direction: Direction) {
        let (local, remote, blocks) = self.long_transfer();
        self.submit(direction, blocks, None).cancel();
        let destination = if direction == Direction::Read { local } else { remote };
        fill(destination.view, 0);
        // Whatever was still under way has the time of a whole transfer to land.
        self.scattered_blocks_arrive(direction, word(LONG_LEN / 4), 1);
        assert!(is_all(destination.view, 0), "a cancelled {direction:?} went on");
    }

    fn unregistering_cuts_a_write_off(&self) {
        let (_, remote, blocks) = self.long_transfer();
        let write = self.submit(Direction::Write, blocks, None);
        self.target.unregister(&[LocalAddr(remote.start)]).expect("the target unregisters");
        fill(remote.view, 0);
        let _ = write.wait();
        assert!(is_all(remote.view, 0), "a write landed after `unregister`");
    }

    /// The local memory, the remote memory and the blocks. No byte of either is zero.
    fn long_transfer(&self) -> (Allocation, Allocation, Vec<Block>) {
        let bytes = vec![7; word(LONG_LEN)];
        let (local, remote) = (self.local(&bytes), self.remote(&bytes));
        (local, remote, vec![block(local.start, remote.start, LONG_LEN)])
    }

    fn local(&self, bytes: &[u8]) -> Allocation {
        registered(self.initiator, self.local_allocator, bytes)
    }

    fn remote(&self, bytes: &[u8]) -> Allocation {
        registered(self.target, self.remote_allocator, bytes)
    }

    fn transfer(
        &self,
        direction: Direction,
        blocks: Vec<Block>,
        fencing_token: Option<FencingToken>,
    ) -> Result<Option<Path>> {
        let options = TransferOptions { fencing_token, ..TransferOptions::USUAL };
        // SAFETY: every local range comes from an allocator, which never frees it.
        unsafe { self.initiator.transfer_with(options, self.target_name, direction, blocks, None) }
    }

    /// Returns once the first bytes have arrived.
    fn submit(
        &self,
        direction: Direction,
        blocks: Vec<Block>,
        fencing_token: Option<FencingToken>,
    ) -> Transfer {
        let options = TransferOptions { fencing_token, ..TransferOptions::USUAL };
        // SAFETY: every local range comes from an allocator, which never frees it.
        let transfer =
            unsafe { self.initiator.submit_with(options, self.target_name, direction, blocks) };
        let transfer = transfer.expect("a transfer starts");
        wait_until("a transfer moves", || {
            transfer.path().is_some() || transfer.outcome().is_some()
        });
        assert_eq!(transfer.path(), Some(self.path), "{:?}", transfer.outcome());
        transfer
    }
}

// SAFETY: each allocation is leaked, and only its view is kept.
unsafe impl Allocator for HostAllocator {
    fn allocate(&self, bytes: &[u8]) -> Allocation {
        const GAP: [u8; 64] = [0; _];
        let padded = [&GAP, bytes, &GAP].concat().leak();
        let start = LocalAddr::of(padded[GAP.len()..].as_mut_ptr()).0;
        // SAFETY: the memory is leaked, and `padded` is not used again.
        let view = unsafe { VolatileSlice::new(Span::new(start, bytes.len() as u64)) };
        Allocation { start, view }
    }
}

fn registered(engine: &Engine, allocator: &dyn Allocator, bytes: &[u8]) -> Allocation {
    let allocation = allocator.allocate(bytes);
    let span = Span::new(allocation.start, bytes.len() as u64);
    // SAFETY: an `Allocator` promises that the memory stays valid, with no reference to it in use.
    unsafe { engine.register(&[span]) }.expect("the engine registers memory");
    allocation
}

fn fill(view: VolatileSlice<'_>, byte: u8) {
    view.copy_from(&vec![byte; word(view.span().len)]);
}

fn contents(view: VolatileSlice<'_>) -> Vec<u8> {
    let mut bytes = vec![0; word(view.span().len)];
    view.copy_to(&mut bytes);
    bytes
}

fn wait_until(what: &str, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < WAIT_MAX, "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(50));
    }
}

fn block(local: u64, remote: u64, len: u64) -> Block {
    Block { local: LocalAddr(local), remote: RemoteAddr(remote), len }
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn is_all(view: VolatileSlice<'_>, byte: u8) -> bool {
    contents(view) == vec![byte; word(view.span().len)]
}

fn noise(len: usize, salt: u64) -> Vec<u8> {
    let mix = |at: u64| (at * at + salt * at + salt).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (0..len as u64).map(|at| mix(at).to_be_bytes()[0]).collect()
}
