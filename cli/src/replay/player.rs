//! Playing requests one after another, as fast as the pool answers.

use super::Request;
use anyhow::{Context, Result, ensure};
use indicatif::ProgressIterator;
use kvferry::{ByteSize, LocalAddr, Span};
use kvferry_store::{Entry, ErrorKind, Fragment, PutOptions, Store};
use std::time::{Duration, Instant};

/// A block has its number at each end, by which a wrong one is noticed.
const STAMP_LEN: usize = 8;

pub(super) struct Player<'a> {
    trace: &'a [Request],
    block_len: usize,
    /// Room for the longest request.
    memory: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) block_count: u64,
    pub(super) hit_count: u64,
    /// Blocks for which the pool had no room.
    pub(super) refused_count: u64,
    /// The bytes of the blocks that were read, and of those whose put succeeded.
    pub(super) len: u64,
    /// The time of each request.
    pub(super) latencies: Vec<Duration>,
}

impl<'a> Player<'a> {
    pub(super) fn new(trace: &'a [Request], block_size: ByteSize) -> Result<Self> {
        let block_len = usize::try_from(block_size.0)?;
        ensure!(block_len >= 2 * STAMP_LEN, "a block has at least {} bytes", 2 * STAMP_LEN);
        let count = trace.iter().map(|request| request.hash_ids.len()).max().unwrap_or(0);
        let (mut memory, len) = (Vec::new(), count.saturating_mul(block_len));
        let no_room = || format!("no memory for a request of {count} blocks of {block_size}");
        memory.try_reserve_exact(len).with_context(no_room)?;
        memory.resize(len, 1);
        Ok(Self { trace, block_len, memory })
    }

    /// Plays the trace under keys of its own, and removes them afterwards.
    pub(super) fn play(&mut self, store: &Store) -> Result<Tally> {
        let (prefix, mut tally) = (format!("replay-{:x}-", fastrand::u64(..)), Tally::default());
        for Request { hash_ids: ids } in self.trace.iter().progress() {
            let keys: Vec<_> = ids.iter().map(|id| format!("{prefix}{id}")).collect();
            let start = Instant::now();
            let hit_count = self.read_leading(store, &keys, ids)?;
            tally.refused_count += self.put(store, &keys[hit_count..], &ids[hit_count..])?;
            tally.latencies.push(start.elapsed());
            tally.block_count += ids.len() as u64;
            tally.hit_count += hit_count as u64;
        }
        tally.len = (tally.block_count - tally.refused_count) * self.block_len as u64;
        store.remove_matching(Some(&format!("^{prefix}")), true)?;
        Ok(tally)
    }

    /// Reads the leading blocks that are present. This takes no leases, since an hour's would all
    /// fall into the few seconds of a replay.
    fn read_leading(&mut self, store: &Store, keys: &[String], ids: &[u64]) -> Result<usize> {
        let reading = store.open(keys)?;
        let present = self.spans().take(keys.len()).enumerate();
        let present = present.take_while(|&(at, _)| reading.len_of(at).is_ok());
        let fragments: Vec<_> = present.map(|(at, span)| Fragment::new(at, 0, span)).collect();
        // SAFETY: the spans are blocks of `memory`, which is ours.
        unsafe { reading.read(&fragments) }?.into_iter().collect::<Result<(), _>>()?;
        for (block, id) in self.memory.chunks(self.block_len).zip(&ids[..fragments.len()]) {
            let stamp = id.to_le_bytes();
            ensure!(block.starts_with(&stamp) && block.ends_with(&stamp), "block {id} is wrong");
        }
        Ok(fragments.len())
    }

    /// Returns how many found no room.
    fn put(&mut self, store: &Store, keys: &[String], ids: &[u64]) -> Result<u64> {
        if keys.is_empty() {
            return Ok(0);
        }
        for (block, id) in self.memory.chunks_mut(self.block_len).zip(ids) {
            block[..STAMP_LEN].copy_from_slice(&id.to_le_bytes());
            block[self.block_len - STAMP_LEN..].copy_from_slice(&id.to_le_bytes());
        }
        let spans: Vec<_> = self.spans().take(keys.len()).map(|span| [span]).collect();
        let entries: Vec<_> =
            keys.iter().zip(&spans).map(|(key, span)| Entry::new(key.as_bytes(), span)).collect();
        let mut refused_count = 0;
        // SAFETY: the spans are blocks of `memory`, which is ours.
        for result in unsafe { store.put_many(&entries, &PutOptions::default()) }? {
            match result {
                Err(error) if error.kind() == ErrorKind::NoSpace => refused_count += 1,
                result => _ = result?,
            }
        }
        Ok(refused_count)
    }

    fn spans(&mut self) -> impl Iterator<Item = Span> {
        let span =
            |block: &mut [u8]| Span::new(LocalAddr::of(block.as_mut_ptr()).0, block.len() as u64);
        self.memory.chunks_mut(self.block_len).map(span)
    }
}
