//! A best-fit allocator of exact lengths. It hands out offsets and never touches the memory behind
//! them.

use crate::{
    address::Span,
    buddy::Exhausted,
    storage::{List, OrderedMap},
};
use core::cmp::Reverse;

const NONE: u32 = u32::MAX;

/// The element type of the list behind [`Ranges`]: a range, a hole or a spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    span: Span,
    /// Indexed by [`Side`]. In a spare node, the first is the next spare.
    neighbours: [u32; 2],
    owner: Option<u32>,
}

/// The key type of the map behind [`Ranges`].
pub type HoleKey = Reverse<(u64, u64)>;

/// Names a range until it is freed, and a hole until the next change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RangeId(u32);

/// A direction among the offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Towards zero.
    Below = 0,
    /// Towards the end.
    Above = 1,
}

/// Cuts ranges out of the shortest hole that holds them, and merges holes when they are freed. Each
/// operation takes logarithmic time. A caller that has to make room can walk from a range to its
/// neighbours.
///
/// With fixed capacities, `L` and `M` must have the same, and a range or a hole takes one entry.
///
/// ```
/// # use kvferry_core::{ranges::*, storage::FixedMap};
/// let mut ranges = Ranges::<heapless::Vec<_, 8>, FixedMap<_, 8, _>>::new(100);
/// let first = ranges.allocate(30, 7).unwrap();
/// assert_eq!((ranges.span(first).start, ranges.owner(first)), (0, Some(7)));
/// assert_eq!(ranges.largest_free(), 70);
/// assert!(ranges.free(first).is_some());
/// assert!(ranges.free(first).is_none());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranges<L, M> {
    nodes: L,
    holes: M,
    first_spare: u32,
}

impl<L: List<Node>, M: OrderedMap<HoleKey, Value = RangeId>> Ranges<L, M> {
    /// One hole of `capacity` bytes.
    pub fn new(capacity: u64) -> Self {
        let mut ranges = Self { nodes: L::default(), holes: M::default(), first_spare: NONE };
        let whole = Node { span: Span::new(0, capacity), neighbours: [NONE; 2], owner: None };
        if let Some(id) = ranges.add(whole) {
            ranges.list_hole(id);
        }
        ranges
    }

    /// The lengths of the holes, the longest first.
    pub fn hole_lens(&self) -> impl Iterator<Item = u64> {
        self.holes.values().map(|&id| self.span(id).len)
    }

    /// The length of the longest hole.
    pub fn largest_free(&self) -> u64 {
        self.hole_lens().next().unwrap_or(0)
    }

    /// A range of `len` bytes, or of one if `len` is zero, which is marked with `owner`.
    pub fn allocate(&mut self, len: u64, owner: u32) -> Result<RangeId, Exhausted> {
        self.try_allocate(len.max(1), owner)
            .ok_or_else(|| Exhausted { len, largest_free: self.largest_free() })
    }

    fn try_allocate(&mut self, len: u64, owner: u32) -> Option<RangeId> {
        let id = *self.holes.floor(Reverse((len, 0)))?;
        let Node { span, neighbours: [_, above], .. } = *self.node(id.0);
        if span.len > len {
            let span = Span::new(span.start + len, span.len - len);
            let rest = self.add(Node { span, neighbours: [NONE; 2], owner: None })?;
            self.join(id.0, rest);
            self.join(rest, above);
            self.list_hole(rest);
        }
        self.holes.take(hole_key(span));
        let node = self.node(id.0);
        (node.span.len, node.owner) = (len, Some(owner));
        Some(id)
    }

    /// Returns the range, unless it is not allocated.
    pub fn free(&mut self, id: RangeId) -> Option<Span> {
        self.nodes.get_mut(id.0 as usize)?.owner.take()?;
        let span = self.span(id);
        for side in [Side::Below, Side::Above] {
            if let Some(hole) = self.neighbour(id, side).filter(|&it| self.owner(it).is_none()) {
                self.absorb(id.0, hole.0, side);
            }
        }
        self.list_hole(id.0);
        Some(span)
    }

    /// The offsets of a range or a hole.
    pub fn span(&self, id: RangeId) -> Span {
        self.nodes[id.0 as usize].span
    }

    /// What a range was marked with; nothing for a hole.
    pub fn owner(&self, id: RangeId) -> Option<u32> {
        self.nodes[id.0 as usize].owner
    }

    /// The marks of all ranges, in no particular order.
    pub fn owners(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().filter_map(|node| node.owner)
    }

    /// The range or the hole that touches this one on `side`.
    pub fn neighbour(&self, id: RangeId, side: Side) -> Option<RangeId> {
        Some(RangeId(self.nodes[id.0 as usize].neighbours[side as usize])).filter(|id| id.0 != NONE)
    }

    fn absorb(&mut self, id: u32, hole: u32, side: Side) {
        let Node { span, neighbours: [below, above], .. } = *self.node(hole);
        self.holes.take(hole_key(span));
        match side {
            Side::Below => self.join(below, id),
            Side::Above => self.join(id, above),
        }
        let whole = &mut self.node(id).span;
        *whole = Span::new(whole.start.min(span.start), whole.len + span.len);
        self.node(hole).neighbours = [self.first_spare, NONE];
        self.first_spare = hole;
    }

    fn add(&mut self, node: Node) -> Option<u32> {
        if self.first_spare == NONE {
            let id = u32::try_from(self.nodes.len()).ok().filter(|&id| id != NONE)?;
            return self.nodes.try_push(node).ok().map(|()| id);
        }
        let id = self.first_spare;
        self.first_spare = core::mem::replace(self.node(id), node).neighbours[0];
        Some(id)
    }

    fn join(&mut self, below: u32, above: u32) {
        if below != NONE {
            self.node(below).neighbours[Side::Above as usize] = above;
        }
        if above != NONE {
            self.node(above).neighbours[Side::Below as usize] = below;
        }
    }

    fn list_hole(&mut self, id: u32) {
        let key = hole_key(self.node(id).span);
        self.holes.try_insert(key, RangeId(id)).expect("the map holds as many entries as the list");
    }

    fn node(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

fn hole_key(span: Span) -> HoleKey {
    Reverse((span.len, span.start))
}
