//! The log of removals that some holder has not confirmed. A holder that returns is checked against
//! it, so that no removed value comes back.

use super::lookup::{compile, matches};
use crate::protocol::{IndexEntry, Stamp};
use hashbrown::HashMap;
use minicbor::{Decode, Encode, bytes::ByteArray};
use regex_lite::Regex;
use std::{collections::VecDeque, hash::Hash, mem, ops::Range};
use xxhash_rust::xxh3::xxh3_128;

/// The log's bounds. Beyond either, its oldest entries go.
const WEIGHT_MAX: usize = 1 << 18;
const CHUNK_COUNT_MAX: usize = 2048;
/// The entries that are in no chunk yet are written again with each save, so there are few.
const CHUNK_WEIGHTS: Range<usize> = 32..4096;
/// A pattern is matched against every record that returns.
const SWEEP_WEIGHT: usize = 1024;

type Digest = ByteArray<16>;

/// The values from before `stamp` are gone.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(super) struct Removal {
    #[n(0)] stamp: Stamp,
    #[n(1)] of: Keys,
}

#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
enum Keys {
    #[n(0)] One(#[n(0)] Digest),
    /// Those that a pattern matches, or all.
    #[n(1)] Matching(#[n(0)] Option<String>),
}

/// Entries are numbered in the order of their coming, and saved in numbered *chunks*.
#[derive(Default)]
pub(super) struct Log {
    /// The numbers of its entries.
    pub(super) numbers: Range<u64>,
    pub(super) first_chunk: u64,
    pub(super) chunks: VecDeque<Vec<Removal>>,
    /// The latest entries, which are in no chunk yet.
    pub(super) tail: Vec<Removal>,
    weight: usize,
    by_key: HashMap<Digest, Entries>,
    by_pattern: HashMap<Option<String>, Entries>,
}

/// Those for one key or one pattern.
#[derive(Default)]
struct Entries {
    latest: Stamp,
    count: u32,
}

/// What one holder may have missed.
pub(super) struct Filter<'a> {
    by_key: &'a HashMap<Digest, Entries>,
    sweeps: Vec<(Stamp, Option<Regex>)>,
}

impl Removal {
    pub(super) fn of_key(key: &[u8], stamp: Stamp) -> Self {
        Self { stamp, of: Keys::One(digest(key)) }
    }

    pub(super) fn of_sweep(pattern: Option<&str>, stamp: Stamp) -> Self {
        Self { stamp, of: Keys::Matching(pattern.map(String::from)) }
    }

    fn weight(&self) -> usize {
        if matches!(self.of, Keys::One(_)) { 1 } else { SWEEP_WEIGHT }
    }
}

impl Log {
    /// One that was saved. `start` is the number of its first entry.
    pub(super) fn new(
        (start, first_chunk): (u64, u64),
        chunks: VecDeque<Vec<Removal>>,
        tail: Vec<Removal>,
    ) -> Self {
        let mut log = Self { numbers: start..start, first_chunk, ..Self::default() };
        chunks.iter().flatten().chain(&tail).for_each(|removal| log.index(removal));
        Self { chunks, tail, ..log }
    }

    pub(super) fn chunk_numbers(&self) -> Range<u64> {
        self.first_chunk..self.first_chunk + self.chunks.len() as u64
    }

    pub(super) fn append(&mut self, removals: Vec<Removal>) {
        let mut weight: usize = self.tail.iter().map(Removal::weight).sum();
        for removal in removals {
            self.index(&removal);
            weight += removal.weight();
            self.tail.push(removal);
            if weight >= CHUNK_WEIGHTS.end {
                weight = 0;
                self.chunks.push_back(mem::take(&mut self.tail));
            }
        }
        if weight >= CHUNK_WEIGHTS.start {
            self.chunks.push_back(mem::take(&mut self.tail));
        }
    }

    /// For a holder that has recorded every note up to `seen`.
    pub(super) fn filter(&self, seen: Stamp) -> Filter<'_> {
        // A sweep spares leased objects, and a holder that has seen it lists only those.
        let unseen = self.by_pattern.iter().filter(|(_, entries)| seen < entries.latest);
        // A pattern that no longer compiles covers every key, which is the safe side.
        let compiled = |text: &Option<String>| compile(text.as_deref()?).ok();
        let sweeps = unseen.map(|(text, entries)| (entries.latest, compiled(text))).collect();
        Filter { by_key: &self.by_key, sweeps }
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.weight > WEIGHT_MAX || self.chunks.len() > CHUNK_COUNT_MAX
    }

    /// The number of the first entry that would be left after `drop_oldest`.
    pub(super) fn end_of_oldest(&self) -> u64 {
        self.numbers.start + self.chunks.front().unwrap_or(&self.tail).len() as u64
    }

    /// Forgets the oldest chunk, or else the tail.
    pub(super) fn drop_oldest(&mut self) {
        let chunk = self.chunks.pop_front().inspect(|_| self.first_chunk += 1);
        for removal in chunk.unwrap_or_else(|| mem::take(&mut self.tail)) {
            self.numbers.start += 1;
            self.weight -= removal.weight();
            match &removal.of {
                Keys::One(key) => forget(&mut self.by_key, key),
                Keys::Matching(pattern) => forget(&mut self.by_pattern, pattern),
            }
        }
    }

    fn index(&mut self, removal: &Removal) {
        self.numbers.end += 1;
        self.weight += removal.weight();
        let entries = match &removal.of {
            Keys::One(key) => self.by_key.entry(*key).or_default(),
            Keys::Matching(pattern) => self.by_pattern.entry(pattern.clone()).or_default(),
        };
        (entries.latest, entries.count) = (entries.latest.max(removal.stamp), entries.count + 1);
    }
}

impl Filter<'_> {
    /// Whether the record's value was removed.
    pub(super) fn covers(&self, entry: &IndexEntry<'_>) -> bool {
        let Self { by_key, sweeps } = self;
        let is_swept = |(stamp, pattern): &(Stamp, Option<Regex>)| {
            entry.version < *stamp && matches(pattern.as_ref(), entry.key)
        };
        let of_key = (!by_key.is_empty()).then(|| by_key.get(&digest(entry.key))).flatten();
        of_key.is_some_and(|it| entry.version < it.latest) || sweeps.iter().any(is_swept)
    }
}

fn forget<K: Eq + Hash>(index: &mut HashMap<K, Entries>, key: &K) {
    match index.get_mut(key) {
        Some(Entries { count: count @ 2.., .. }) => *count -= 1,
        _ => _ = index.remove(key),
    }
}

fn digest(key: &[u8]) -> Digest {
    xxh3_128(key).to_le_bytes().into()
}
