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
    /// What peers read from it.
    pub bytes_read_by_peers: u64,
    /// What peers wrote to it.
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
    pub(crate) fn snapshot(&self) -> Stats {
        Stats {
            bytes_read: self.initiated.get(Direction::Read),
            bytes_written: self.initiated.get(Direction::Write),
            bytes_read_by_peers: self.served.get(Direction::Read),
            bytes_written_by_peers: self.served.get(Direction::Write),
        }
    }
}
