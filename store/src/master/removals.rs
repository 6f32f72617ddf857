//! The log of removals that some holder has not confirmed. A holder that returns is checked against
//! it, so that no removed value comes back.

use super::pattern::Pattern;
use crate::protocol::{IndexEntry, Stamp};
use hashbrown::HashMap;
use minicbor::{Decode, Encode, bytes::ByteArray};
use std::{cell::OnceCell, collections::VecDeque, hash::Hash, mem, ops::Range};
use xxhash_rust::xxh3::xxh3_128;

/// The log's bounds. Beyond either, its oldest removals go.
const WEIGHT_MAX: usize = 1 << 18;
const CHUNK_COUNT_MAX: usize = 2048;
/// The removals that are in no chunk yet are written again with each save, so there are few.
const CHUNK_WEIGHTS: Range<usize> = 32..4096;
/// A pattern weighs much, since it is matched against every replica that returns.
const PATTERN_WEIGHT: usize = 1024;

type Digest = ByteArray<16>;

/// Says that the values of some keys from before `stamp` are gone.
#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(super) struct Removal {
    #[n(0)] stamp: Stamp,
    #[n(1)] of: Keys,
}

#[rustfmt::skip]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
enum Keys {
    #[n(0)] One(#[n(0)] Digest),
    /// The keys that a pattern matches, or all, of the tenant with this id or else the default one.
    #[n(1)] Matching(#[n(0)] Option<String>, #[n(1)] Option<String>),
}

/// Removals are numbered in the order of their coming, and saved in numbered *chunks*.
#[derive(Default)]
pub(super) struct RemovalLog {
    numbers: Range<u64>,
    first_chunk: u64,
    chunks: VecDeque<Vec<Removal>>,
    /// The latest removals, which are in no chunk yet.
    tail: Vec<Removal>,
    weight: usize,
    by_key: HashMap<Digest, Summary<()>>,
    /// Each pattern is compiled once, when an inventory first needs it.
    by_pattern: HashMap<Keys, Summary<OnceCell<Option<Pattern>>>>,
}

/// Sums up the removals of one key or one pattern.
#[derive(Default)]
struct Summary<T> {
    latest: Stamp,
    count: u32,
    compiled: T,
}

impl Removal {
    pub(super) fn of_key(key: &[u8], stamp: Stamp) -> Self {
        Self { stamp, of: Keys::One(digest(key)) }
    }

    pub(super) fn of_pattern(tenant: &str, pattern: Option<&str>, stamp: Stamp) -> Self {
        let tenant = (!tenant.is_empty()).then(|| tenant.into());
        Self { stamp, of: Keys::Matching(pattern.map(String::from), tenant) }
    }

    fn weight(&self) -> usize {
        if matches!(self.of, Keys::One(_)) { 1 } else { PATTERN_WEIGHT }
    }
}

impl RemovalLog {
    /// A log that was saved. `start` is the number of its first removal.
    pub(super) fn restore(
        start: u64,
        first_chunk: u64,
        chunks: VecDeque<Vec<Removal>>,
        tail: Vec<Removal>,
    ) -> Self {
        let mut log = Self { numbers: start..start, first_chunk, ..Self::default() };
        chunks.iter().flatten().chain(&tail).for_each(|removal| log.count(removal));
        Self { chunks, tail, ..log }
    }

    /// The numbers of the removals in the log.
    pub(super) fn numbers(&self) -> Range<u64> {
        self.numbers.clone()
    }

    pub(super) fn chunk_numbers(&self) -> Range<u64> {
        self.first_chunk..self.first_chunk + self.chunks.len() as u64
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = (u64, &Vec<Removal>)> {
        self.chunk_numbers().zip(&self.chunks)
    }

    pub(super) fn tail(&self) -> &[Removal] {
        &self.tail
    }

    pub(super) fn append(&mut self, removals: Vec<Removal>) {
        let mut weight: usize = self.tail.iter().map(Removal::weight).sum();
        for removal in removals {
            self.count(&removal);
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

    /// Whether each entry's value was removed. Its holder has applied every log record up to
    /// `seen`.
    pub(super) fn covers(&self, entries: &[IndexEntry<'_>], seen: Stamp) -> Vec<bool> {
        let mut unseen = Vec::new();
        // A removal by pattern spares leased objects, and a holder that has seen it lists only
        // those.
        for (keys, summary) in self.by_pattern.iter().filter(|it| seen < it.1.latest) {
            let Keys::Matching(text, tenant) = keys else { continue };
            let compile =
                || Pattern::compile(tenant.as_deref().unwrap_or(""), text.as_deref()).ok();
            unseen.push((summary.latest, summary.compiled.get_or_init(compile).as_ref()));
        }
        // A pattern that no longer compiles, or takes too long, covers the key. That is the safe
        // side.
        let matches = |pattern: Option<&Pattern>, key: &[u8]| {
            pattern.is_none_or(|it| it.matches(key) != Ok(false))
        };
        let is_removed = |&IndexEntry { key, version, .. }: &IndexEntry<'_>| {
            let of_key = if self.by_key.is_empty() { None } else { self.by_key.get(&digest(key)) };
            of_key.is_some_and(|summary| version < summary.latest)
                || unseen.iter().any(|&(stamp, pattern)| version < stamp && matches(pattern, key))
        };
        entries.iter().map(is_removed).collect()
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.weight > WEIGHT_MAX || self.chunks.len() > CHUNK_COUNT_MAX
    }

    /// The number of the first removal that would be left after `drop_oldest`.
    pub(super) fn end_of_oldest(&self) -> u64 {
        self.numbers.start + self.chunks.front().unwrap_or(&self.tail).len() as u64
    }

    /// Forgets the oldest chunk, or else the tail.
    pub(super) fn drop_oldest(&mut self) {
        let chunk = self.chunks.pop_front();
        self.first_chunk += u64::from(chunk.is_some());
        for removal in chunk.unwrap_or_else(|| mem::take(&mut self.tail)) {
            self.numbers.start += 1;
            self.weight -= removal.weight();
            match &removal.of {
                Keys::One(key) => uncount(&mut self.by_key, key),
                matching => uncount(&mut self.by_pattern, matching),
            }
        }
    }

    fn count(&mut self, removal: &Removal) {
        self.numbers.end += 1;
        self.weight += removal.weight();
        match &removal.of {
            Keys::One(key) => self.by_key.entry(*key).or_default().add(removal.stamp),
            matching => self.by_pattern.entry(matching.clone()).or_default().add(removal.stamp),
        }
    }
}

impl<T> Summary<T> {
    fn add(&mut self, stamp: Stamp) {
        self.latest = self.latest.max(stamp);
        self.count += 1;
    }
}

fn uncount<K: Eq + Hash, T>(summaries: &mut HashMap<K, Summary<T>>, key: &K) {
    match summaries.get_mut(key) {
        Some(Summary { count: count @ 2.., .. }) => *count -= 1,
        _ => _ = summaries.remove(key),
    }
}

fn digest(key: &[u8]) -> Digest {
    xxh3_128(key).to_le_bytes().into()
}
