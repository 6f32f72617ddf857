//! Counts of the bytes that have moved.

use crate::Direction;
use std::sync::atomic::{AtomicU64, Ordering};

/// The payload that an engine has moved since it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What it read from peers.
    pub bytes_read: u64,
    /// What it wrote to peers.
    pub bytes_written: u64,
    /// What peers read from it, other than by RDMA or device IPC, in which it takes no part.
    pub bytes_read_by_peers: u64,
    /// What peers wrote to it, likewise.
    pub bytes_written_by_peers: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) initiated: Counter,
    pub(crate) served: Counter,
}

#[derive(Default)]
pub(crate) struct Counter([AtomicU64; 2]);

impl Counter {
    pub(crate) fn add(&self, direction: Direction, len: u64) {
        self.0[direction as usize].fetch_add(len, Ordering::Relaxed);
    }

    fn get(&self, direction: Direction) -> u64 {
        self.0[direction as usize].load(Ordering::Relaxed)
    }
}

impl Counters {
    /// `taken` gives what peers have moved without our help.
    pub(crate) fn snapshot(&self, taken: impl Fn(Direction) -> u64) -> Stats {
        let by_peers = |direction| self.served.get(direction).wrapping_add(taken(direction));
        Stats {
            bytes_read: self.initiated.get(Direction::Read),
            bytes_written: self.initiated.get(Direction::Write),
            bytes_read_by_peers: by_peers(Direction::Read),
            bytes_written_by_peers: by_peers(Direction::Write),
        }
    }
}
