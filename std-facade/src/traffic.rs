//! What an engine has moved: in all, and by peer, path and direction.

use kvferry_core::{address::Direction, host::NAME_LEN_MAX};
use kvferry_hal::Path;
use kvferry_os::sync::{Mutex, Unpoisoned};
use std::{collections::BTreeMap, time::Duration};

/// Peers beyond this count share the rows of a peer with an empty name.
const PEER_COUNT_MAX: usize = 1024;
const LATENCY_BOUNDS_MICROS: [u64; 14] = [
    10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000,
    10_000_000, 30_000_000,
];

/// The payload that an engine has moved since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What it read from peers, in the transfers that have succeeded.
    pub bytes_read: u64,
    /// What it wrote to peers, in the transfers that have succeeded.
    pub bytes_written: u64,
    /// What peers read from it, other than by RDMA, in which it takes no part.
    pub bytes_read_by_peers: u64,
    /// What peers wrote to it, other than by RDMA.
    pub bytes_written_by_peers: u64,
}

/// The transfers to one peer that have ended, of one direction and path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The peer's name, as the calls gave it. Empty for all beyond the first 1,024 peers.
    pub peer: String,
    /// None for transfers that failed before any bytes arrived.
    pub path: Option<Path>,
    /// As this engine sees it.
    pub direction: Direction,
    /// All the transfers, whatever their outcome.
    pub transfer_count: u64,
    /// The transfers that failed, or were cancelled.
    pub error_count: u64,
    /// Slices that were sent again, on another rail or path.
    pub retry_count: u64,
    /// The payload of the transfers that succeeded.
    pub byte_count: u64,
    /// The sum of their latencies, from the call to the outcome.
    pub time: Duration,
    /// A histogram: each bucket counts the latencies between the previous bound and its own.
    latencies: [u64; LATENCY_BOUNDS_MICROS.len()],
}

/// How one transfer went.
pub(crate) struct Sample<'a> {
    pub(crate) peer: &'a str,
    pub(crate) path: Option<Path>,
    pub(crate) direction: Direction,
    /// None if it failed.
    pub(crate) byte_count: Option<u64>,
    pub(crate) retry_count: u64,
    pub(crate) latency: Duration,
}

#[derive(Default)]
pub(crate) struct TrafficTable {
    by_peer: Mutex<BTreeMap<String, Vec<Traffic>>>,
}

impl Traffic {
    /// Rising times, each with the number of transfers that took no longer.
    pub fn latency_counts(&self) -> impl Iterator<Item = (Duration, u64)> {
        LATENCY_BOUNDS_MICROS.into_iter().zip(self.latencies).scan(0, |total, (bound, count)| {
            *total += count;
            Some((Duration::from_micros(bound), *total))
        })
    }

    fn add(&mut self, Sample { byte_count, retry_count, latency, .. }: Sample<'_>) {
        self.transfer_count += 1;
        self.error_count += u64::from(byte_count.is_none());
        self.retry_count += retry_count;
        self.byte_count = self.byte_count.wrapping_add(byte_count.unwrap_or(0));
        self.time += latency;
        let fits = |&bound: &u64| latency <= Duration::from_micros(bound);
        if let Some(at) = LATENCY_BOUNDS_MICROS.iter().position(fits) {
            self.latencies[at] += 1;
        }
    }
}

impl TrafficTable {
    /// `served_len` gives what peers have moved, in their direction.
    pub(crate) fn stats(&self, served_len: impl Fn(Direction) -> u64) -> Stats {
        let peers = self.by_peer.lock().unpoisoned();
        let moved_len = |direction| {
            let rows = peers.values().flatten().filter(|row| row.direction == direction);
            rows.map(|row| row.byte_count).fold(0, u64::wrapping_add)
        };
        Stats {
            bytes_read: moved_len(Direction::Read),
            bytes_written: moved_len(Direction::Write),
            bytes_read_by_peers: served_len(Direction::Read),
            bytes_written_by_peers: served_len(Direction::Write),
        }
    }

    pub(crate) fn add(&self, sample: Sample<'_>) {
        let mut peers = self.by_peer.lock().unpoisoned();
        let Sample { path, direction, .. } = sample;
        let is_it = |row: &&mut Traffic| (row.path, row.direction) == (path, direction);
        if let Some(row) = peers.get_mut(sample.peer).and_then(|rows| rows.iter_mut().find(is_it)) {
            return row.add(sample);
        }
        let has_room = peers.len() < PEER_COUNT_MAX || peers.contains_key(sample.peer);
        let peer = if has_room && sample.peer.len() <= NAME_LEN_MAX { sample.peer } else { "" };
        let rows = peers.entry(peer.into()).or_default();
        if rows.iter_mut().find(is_it).is_none() {
            rows.push(Traffic {
                peer: peer.into(),
                path,
                direction,
                transfer_count: 0,
                error_count: 0,
                retry_count: 0,
                byte_count: 0,
                time: Duration::ZERO,
                latencies: [0; LATENCY_BOUNDS_MICROS.len()],
            });
        }
        rows.iter_mut().find(is_it).expect("it has the row now").add(sample);
    }

    /// In order of their peers.
    pub(crate) fn rows(&self) -> Vec<Traffic> {
        self.by_peer.lock().unpoisoned().values().flatten().cloned().collect()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn late_peers_share_a_row_and_nothing_is_lost() {
        let table = TrafficTable::default();
        for number in 0..PEER_COUNT_MAX + 3 {
            let (peer, latency) = (&*number.to_string(), Duration::from_micros(30));
            let (path, direction) = (Some(Path::Tcp), Direction::Read);
            let (byte_count, retry_count) = (Some(2), 1);
            table.add(Sample { peer, path, direction, byte_count, retry_count, latency });
        }
        let rows = table.rows();
        assert_eq!(rows.len(), PEER_COUNT_MAX + 1);
        assert_eq!((&*rows[0].peer, rows[0].byte_count, rows[0].retry_count), ("", 6, 3));
        assert!(rows[0].latency_counts().map(|(_, count)| count).take(3).eq([0, 3, 3]));
    }
}
