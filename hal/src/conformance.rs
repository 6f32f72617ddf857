//! The tests that every transport must pass. Implement [`Rig`], then call [`check_all`].

extern crate alloc;

use crate::{Fault, FaultKind, Lane, Op, Step, Wait};
use alloc::{vec, vec::Vec};
use core::time::Duration;
use kvferry_core::{
    address::{Block, Direction, LocalAddr, RemoteAddr, Span},
    batch::Batch,
};

/// A transport with a target to talk to.
pub trait Rig {
    /// The lane under test.
    type Lane: Lane;

    /// How a refusal shows, which is as a lost connection where the protocol has no word for it.
    fn refusal(&self) -> FaultKind {
        FaultKind::Refused
    }

    /// Gets local memory ready for lanes, in place of any that it overlaps.
    fn lend(&mut self, _memory: Span) {}

    /// Opens a lane to the target.
    fn open(&mut self) -> Self::Lane;
    /// Registers a copy of `bytes` on the target, with no other region next to it.
    fn share(&mut self, bytes: &[u8]) -> RemoteAddr;
    /// Unregisters what [`share`](Rig::share) registered, and keeps its memory.
    fn unshare(&mut self, start: RemoteAddr);
    /// The bytes of that memory now, fetched without the transport.
    fn contents(&mut self, start: RemoteAddr) -> Vec<u8>;
    /// Sleeps until `wait` happens, and panics if it does not within seconds.
    fn wait(&mut self, wait: Wait);
}

/// Runs every check, and panics at the first that fails.
pub fn check_all(rig: &mut impl Rig) {
    for direction in [Direction::Read, Direction::Write] {
        for (block_len, block_count) in [(1, 1), (9_000_001, 1), (1152, 2500)] {
            scattered_blocks_arrive(rig, direction, block_len, block_count);
        }
        ranges_outside_a_region_are_refused(rig, direction);
        unregistered_region_is_refused(rig, direction);
    }
    dropped_lane_leaves_local_memory_alone(rig);
}

fn scattered_blocks_arrive(rig: &mut impl Rig, direction: Direction, len: usize, count: usize) {
    // Blocks lie one byte apart, in opposite orders at the two ends.
    let offsets = || (0..count).map(|at| (at * (len + 1), (count - 1 - at) * (len + 1)));
    let (mut local, mut remote) = (noise(count * (len + 1), 1), noise(count * (len + 1), 2));
    let (mut memory, start) = (local.clone(), rig.share(&remote));
    let blocks: Vec<_> = offsets()
        .map(|(here, there)| block(&mut memory, here, start.0 + there as u64, len))
        .collect();
    for (here, there) in offsets() {
        match direction {
            Direction::Read => local[here..][..len].copy_from_slice(&remote[there..][..len]),
            Direction::Write => remote[there..][..len].copy_from_slice(&local[here..][..len]),
        }
    }
    assert_eq!(transfer(rig, direction, &blocks, usize::MAX), Ok(()));
    assert!(memory == local, "{direction:?} of {count} x {len}: wrong local bytes");
    assert!(rig.contents(start) == remote, "{direction:?} of {count} x {len}: wrong remote bytes");
}

fn ranges_outside_a_region_are_refused(rig: &mut impl Rig, direction: Direction) {
    let start = rig.share(&[7; 64]);
    for remote in [start.0 - 1, start.0 + 57, start.0 + 64, 0, u64::MAX - 8] {
        expect_refusal(rig, direction, remote);
    }
    assert_eq!(rig.contents(start), [7; 64]);
}

fn unregistered_region_is_refused(rig: &mut impl Rig, direction: Direction) {
    let start = rig.share(&[7; 64]);
    rig.unshare(start);
    expect_refusal(rig, direction, start.0);
    assert_eq!(rig.contents(start), [7; 64]);
}

fn expect_refusal(rig: &mut impl Rig, direction: Direction, remote: u64) {
    let mut memory = [1; 8];
    let blocks = [block(&mut memory, 0, remote, 8)];
    let result = transfer(rig, direction, &blocks, usize::MAX);
    assert_eq!(result.map_err(|fault| fault.kind), Err(rig.refusal()), "{direction:?} {remote:#x}");
    assert_eq!(memory, [1; 8]);
}

fn dropped_lane_leaves_local_memory_alone(rig: &mut impl Rig) {
    const LEN: usize = 64 << 20;
    let (start, mut memory) = (rig.share(&vec![7; LEN]), vec![0; LEN]);
    let blocks = [block(&mut memory, 0, start.0, LEN)];
    assert_eq!(transfer(rig, Direction::Read, &blocks, 2), Ok(()));
    memory.fill(0);
    // Whatever was still under way has the time of a whole transfer to land.
    scattered_blocks_arrive(rig, Direction::Read, LEN / 4, 1);
    assert!(memory == vec![0; LEN], "a dropped lane wrote to local memory");
}

/// Moves `blocks` over a new lane, which is dropped early after `step_count_max` steps of work.
fn transfer(
    rig: &mut impl Rig,
    direction: Direction,
    blocks: &[Block],
    step_count_max: usize,
) -> Result<(), Fault> {
    let start = blocks.iter().map(|block| block.local.0).fold(u64::MAX, u64::min);
    let end = blocks.iter().map(|block| block.local.0 + block.len).fold(0, u64::max);
    rig.lend(Span::new(start, end - start));
    let mut batch = Batch::<()>::new(blocks, Duration::MAX);
    let (mut lane, mut held) = (rig.open(), Vec::new());
    while next_step(rig, &mut lane)? != Step::Idle {}
    let limits = lane.limits();
    for _ in 0..step_count_max {
        while held.len() < limits.op_count_max
            && let Some((op_id, slice)) = batch.claim(blocks, limits.slice)
        {
            held.push(op_id);
            // SAFETY: every caller's blocks lie in a buffer that it leaves alone during this call.
            unsafe {
                lane.submit(Op {
                    op_id,
                    direction,
                    pieces: slice.pieces(blocks),
                    fencing_token: None,
                })
            };
        }
        match next_step(rig, &mut lane)? {
            Step::Completed(op_id) => {
                let at = held.iter().position(|&held| held == op_id).expect("an op id in flight");
                batch.complete(held.swap_remove(at), Ok(()));
            }
            Step::Idle => {
                assert_eq!(batch.outcome(), Some(Ok(())), "the lane is idle with work undone");
                break;
            }
            Step::Progress | Step::Blocked(_) => {}
        }
    }
    Ok(())
}

fn next_step(rig: &mut impl Rig, lane: &mut impl Lane) -> Result<Step, Fault> {
    loop {
        match lane.poll()? {
            Step::Blocked(wait) => rig.wait(wait),
            step => return Ok(step),
        }
    }
}

fn block(memory: &mut [u8], offset: usize, remote: u64, len: usize) -> Block {
    let local = LocalAddr::of(memory.as_mut_ptr().wrapping_add(offset));
    Block { local, remote: RemoteAddr(remote), len: len as u64 }
}

fn noise(len: usize, salt: u64) -> Vec<u8> {
    let mix = |at: u64| (at * at + salt * at + salt).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (0..len as u64).map(|at| mix(at).to_be_bytes()[0]).collect()
}
