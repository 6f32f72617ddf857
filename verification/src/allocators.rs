//! Both allocators against a list of the blocks that they gave out.

use kvferry_core::{
    buddy::Buddy,
    ranges::{HoleKey, Node, RangeId, Ranges, Side},
};
use std::{collections::BTreeMap, iter::successors};

/// The smallest block of the buddy allocator.
pub const BLOCK_LEN_MIN: u64 = 4;
/// Longer requests are all alike.
const LEN_MAX: u64 = 1 << 20;

/// What the two allocators have in common.
pub trait Allocator: Clone + PartialEq {
    /// An empty allocator.
    fn with(capacity: u64) -> Self;
    /// The length and the alignment of the block for a request.
    fn shape(len: u64) -> (u64, u64);
    /// The offset of a new block.
    fn take(&mut self, len: u64) -> Option<u64>;
    /// Whether there was such a block.
    fn give_back(&mut self, offset: u64, len: u64) -> bool;
    /// The longest request that would succeed.
    fn largest(&self) -> u64;
}

impl Allocator for Buddy<Vec<u8>> {
    fn with(capacity: u64) -> Self {
        Self::new((0..2 * capacity / BLOCK_LEN_MIN).map(|_| 0).collect(), BLOCK_LEN_MIN)
    }

    fn shape(len: u64) -> (u64, u64) {
        let len = len.clamp(BLOCK_LEN_MIN, LEN_MAX).next_power_of_two();
        (len, len)
    }

    fn take(&mut self, len: u64) -> Option<u64> {
        self.allocate(len).ok()
    }

    fn give_back(&mut self, offset: u64, len: u64) -> bool {
        self.free(offset, len).is_ok()
    }

    fn largest(&self) -> u64 {
        self.largest_free()
    }
}

/// The range allocator.
#[derive(Clone, Debug, PartialEq)]
pub struct Exact {
    ranges: Ranges<Vec<Node>, BTreeMap<HoleKey, RangeId>>,
    /// By offset and length.
    ids: BTreeMap<(u64, u64), RangeId>,
    capacity: u64,
}

impl Exact {
    const OWNER: u32 = 7;

    /// The ranges and the holes tile the capacity, and no two holes touch.
    fn check_neighbours(&self, from: RangeId) {
        let Self { ranges, ids, capacity } = self;
        let walk = |from, side| successors(Some(from), move |&id| ranges.neighbour(id, side));
        let (mut end, mut was_hole) = (0, false);
        for id in walk(walk(from, Side::Below).last().unwrap(), Side::Above) {
            let (span, owner) = (ranges.span(id), ranges.owner(id));
            assert!(span.start == end && span.len > 0 && !(owner.is_none() && was_hole));
            assert_eq!(ids.get(&(span.start, span.len)).map(|_| Self::OWNER), owner);
            (end, was_hole) = (span.start + span.len, owner.is_none());
        }
        assert!(end == *capacity && ranges.owners().eq(ids.iter().map(|_| Self::OWNER)));
    }
}

impl Allocator for Exact {
    fn with(capacity: u64) -> Self {
        Self { ranges: Ranges::new(capacity), ids: BTreeMap::new(), capacity }
    }

    fn shape(len: u64) -> (u64, u64) {
        (len.clamp(1, LEN_MAX), 1)
    }

    fn take(&mut self, len: u64) -> Option<u64> {
        let id = self.ranges.allocate(len, Self::OWNER).ok()?;
        let span = self.ranges.span(id);
        self.ids.insert((span.start, span.len), id);
        self.check_neighbours(id);
        Some(span.start)
    }

    fn give_back(&mut self, offset: u64, len: u64) -> bool {
        let Some(id) = self.ids.remove(&(offset, Self::shape(len).0)) else { return false };
        assert_eq!(self.ranges.free(id).map(|span| span.start), Some(offset));
        assert_eq!(self.ranges.free(id), None);
        self.check_neighbours(id);
        true
    }

    fn largest(&self) -> u64 {
        self.ranges.largest_free()
    }
}

/// A call to an allocator.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Allocates this length.
    Allocate(u64),
    /// Frees the block at this position, modulo their number, and then frees it again.
    FreeOne(usize),
    /// Frees an offset and a length, which may be no block's.
    FreeAnything(u64, u64),
}

/// An allocator and its model.
#[derive(Clone, Debug)]
pub struct Pair<A> {
    allocator: A,
    capacity: u64,
    /// The length of each block, by its offset.
    blocks: BTreeMap<u64, u64>,
}

impl<A: Allocator> Pair<A> {
    /// `capacity` is a power of two.
    pub fn new(capacity: u64) -> Self {
        Self { allocator: A::with(capacity), capacity, blocks: BTreeMap::new() }
    }

    /// A refused call must change nothing.
    pub fn apply(&mut self, action: Action) {
        let before = self.allocator.clone();
        let is_granted = match action {
            Action::Allocate(len) => self.allocate(len),
            Action::FreeOne(_) if self.blocks.is_empty() => false,
            Action::FreeOne(at) => {
                let (&offset, &len) = self.blocks.iter().nth(at % self.blocks.len()).unwrap();
                [self.free(offset, len), self.free(offset, len)][0]
            }
            Action::FreeAnything(offset, len) => self.free(offset, len),
        };
        assert!(is_granted || self.allocator == before);
        assert_eq!(self.allocator.largest(), self.largest_free());
    }

    fn allocate(&mut self, len: u64) -> bool {
        let offset = self.allocator.take(len);
        assert_eq!(offset.is_some(), A::shape(len).0 <= self.largest_free());
        assert!(offset.is_none_or(|offset| self.is_free_block(offset, A::shape(len))));
        self.blocks.extend(offset.map(|offset| (offset, A::shape(len).0)));
        offset.is_some()
    }

    fn free(&mut self, offset: u64, len: u64) -> bool {
        let is_block = self.blocks.get(&offset) == Some(&A::shape(len).0);
        assert_eq!(self.allocator.give_back(offset, len), is_block);
        is_block && self.blocks.remove(&offset).is_some()
    }

    fn is_free_block(&self, offset: u64, (len, alignment): (u64, u64)) -> bool {
        let is_clear = |(&start, &taken)| start + taken <= offset || offset + len <= start;
        (offset.is_multiple_of(alignment) && offset + len <= self.capacity)
            && self.blocks.iter().all(is_clear)
    }

    fn largest_free(&self) -> u64 {
        // If a block fits anywhere, it fits as low as it can go above some other.
        let ends = || self.blocks.iter().map(|(start, len)| start + len).chain([0]);
        let fits = |&shape: &(u64, u64)| {
            ends().any(|end| self.is_free_block(end.next_multiple_of(shape.1), shape))
        };
        (1..=self.capacity).rev().map(A::shape).find(fits).map_or(0, |shape| shape.0)
    }
}
