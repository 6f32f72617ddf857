//! The keys by which NICs know registered memory.

use kvferry_core::{address::Span, rdma::Affinity};

/// A range that is registered in one piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Keyed {
    /// Its addresses.
    pub(crate) span: Span,
    /// The NICs that suit it.
    pub(crate) affinity: Affinity,
    /// One key for each NIC.
    pub(crate) keys: Box<[u32]>,
}

/// The ranges of one process, in order of address.
#[derive(Debug, Default)]
pub(crate) struct KeyTable(Vec<Keyed>);

impl KeyTable {
    /// The range that holds the byte at `address`.
    pub(crate) fn find(&self, address: u64) -> Option<&Keyed> {
        let at = self.0.partition_point(|it| it.span.start <= address).checked_sub(1)?;
        Some(&self.0[at]).filter(|it| it.room_from(address) > 0)
    }

    pub(crate) fn covers(&self, Span { mut start, mut len }: Span) -> bool {
        while let Some(range) = self.find(start).filter(|_| len > 0) {
            let step = range.room_from(start).min(len);
            (start, len) = (start + step, len - step);
        }
        len == 0
    }

    /// `ranges` lie end to end.
    pub(crate) fn insert(&mut self, ranges: Vec<Keyed>) {
        let start = ranges.first().map(|it| it.span.start);
        let at = self.0.partition_point(|it| Some(it.span.start) < start);
        self.0.splice(at..at, ranges);
    }

    /// Takes out the ranges that start in `span`.
    pub(crate) fn remove(&mut self, span: Span) {
        let position = |address| self.0.partition_point(|it| it.span.start < address);
        self.0.drain(position(span.start)..position(span.start + span.len));
    }
}

/// The ranges may come from a peer. Those that wrap around are left out.
impl FromIterator<Keyed> for KeyTable {
    fn from_iter<I: IntoIterator<Item = Keyed>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|it| it.span.end().is_some()).collect();
        ranges.sort_unstable_by_key(|it| it.span.start);
        Self(ranges)
    }
}

impl Keyed {
    /// How many of its bytes lie from `address` on. Zero if that is outside it.
    fn room_from(&self, address: u64) -> u64 {
        self.span.len.saturating_sub(address.wrapping_sub(self.span.start))
    }
}

/// Looks up the keys of one NIC. Most blocks lie in the range of the one before.
pub(crate) struct Finder<'a> {
    table: &'a KeyTable,
    nic: usize,
    last: Option<(&'a Keyed, u32)>,
}

impl<'a> Finder<'a> {
    pub(crate) fn new(table: &'a KeyTable, nic: usize) -> Self {
        Self { table, nic, last: None }
    }

    /// The key for `address`, and for how many bytes from there on it holds.
    pub(crate) fn find(&mut self, address: u64) -> Option<(u32, u64)> {
        if self.last.is_none_or(|(range, _)| range.room_from(address) == 0) {
            let range = self.table.find(address)?;
            self.last = Some((range, *range.keys.get(self.nic)?));
        }
        self.last.map(|(range, key)| (key, range.room_from(address)))
    }
}
