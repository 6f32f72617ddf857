//! What lies under the mock lanes: it takes its time, and checks every byte that moves.

use crate::executor::{Workers, sleep};
use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, word};
use kvferry_hal::{Hold, OwnedOp, TransferContext};
use kvferry_verification::mock_transport::Medium;
use std::{
    sync::{Arc, Mutex, Weak},
    task::Waker,
    time::Duration,
};

/// How long an abandoned write may still arrive.
pub(crate) const LATE_WRITE_TIME_MAX: Duration = Duration::from_millis(300);
/// A transfer's bytes have this much added to their addresses at the peer.
pub(crate) const REMOTE_OFFSET: u64 = 1 << 40;

/// Every byte of every transfer, by its local address.
#[derive(Clone, Default)]
pub(crate) struct Network(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    bytes: Vec<Byte>,
    late_write_count: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Byte {
    Due,
    Arrived,
    /// Its transfer has an outcome, or it lies between two blocks.
    Forbidden,
}

impl Network {
    /// A block for a new transfer. Some follow the one before without a gap.
    pub(crate) fn new_block(&self, len: u64) -> Block {
        let bytes = &mut self.0.lock().unwrap().bytes;
        bytes.resize(bytes.len() + fastrand::usize(..2), Byte::Forbidden);
        let start = bytes.len() as u64;
        bytes.resize(word(start + len), Byte::Due);
        Block { local: LocalAddr(start), remote: RemoteAddr(start + REMOTE_OFFSET), len }
    }

    /// The owner of `blocks` has its outcome. Gives whether all their bytes have arrived.
    pub(crate) fn take_back(&self, blocks: &[Block]) -> bool {
        self.change(blocks, |_| Byte::Forbidden)
    }

    pub(crate) fn late_write_count(&self) -> usize {
        self.0.lock().unwrap().late_write_count
    }

    /// Gives whether all the bytes had arrived before.
    fn change(&self, blocks: &[Block], change: impl Fn(Byte) -> Byte) -> bool {
        let (bytes, mut had_arrived) = (&mut self.0.lock().unwrap().bytes, true);
        for block in blocks {
            assert_eq!(
                block.remote.0,
                block.local.0 + REMOTE_OFFSET,
                "bytes go to the wrong place"
            );
            for byte in &mut bytes[word(block.local.0)..][..word(block.len)] {
                assert!(*byte != Byte::Forbidden, "a byte is touched outside its transfer");
                had_arrived &= *byte == Byte::Arrived;
                *byte = change(*byte);
            }
        }
        had_arrived
    }
}

impl Medium for Network {
    fn move_one(&self, ops: &[OwnedOp], waker: &Waker) -> Option<usize> {
        if fastrand::bool() {
            let (waker, delay) = (waker.clone(), Duration::from_micros(fastrand::u64(..5000)));
            Workers.spawn(async move {
                sleep(delay).await;
                waker.wake();
            });
            return None;
        }
        let at = fastrand::usize(..ops.len());
        self.change(&ops[at].blocks, |_| Byte::Arrived);
        Some(at)
    }

    fn abandon(&self, op: OwnedOp, transfer: &Weak<dyn TransferContext>) {
        // Half a copy leaves wrong bytes behind.
        self.change(&op.blocks, |_| Byte::Due);
        if op.direction == Direction::Write && fastrand::bool() {
            let hold =
                Hold::take(transfer).expect("a lane is dropped after its transfer's outcome");
            let network = self.clone();
            Workers.spawn(async move {
                sleep(LATE_WRITE_TIME_MAX.mul_f64(fastrand::f64())).await;
                network.change(&op.blocks, |_| Byte::Arrived);
                network.0.lock().unwrap().late_write_count += 1;
                drop(hold);
            });
        }
    }
}
