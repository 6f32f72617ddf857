//! Both allocators against a list of the blocks that they gave out.

use kvferry_core::{
    buddy::Buddy,
    ranges::{HoleKey, Node, RangeId, Ranges, Side},
};
use proptest::{collection::vec, prelude::*, sample::Index};
use std::{collections::BTreeMap, iter::successors};

const BLOCK_LEN_MIN: u64 = 4;
const CAPACITY: u64 = 32 * BLOCK_LEN_MIN;

trait Allocator: Clone + PartialEq {
    /// The length and the alignment of the block for a request.
    fn shape(len: u64) -> (u64, u64);
    fn take(&mut self, len: u64) -> Option<u64>;
    fn give_back(&mut self, offset: u64, len: u64) -> bool;
    fn largest(&self) -> u64;
}

impl Allocator for Buddy<[u8; 64]> {
    fn shape(len: u64) -> (u64, u64) {
        let len = len.clamp(BLOCK_LEN_MIN, 2 * CAPACITY).next_power_of_two();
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

/// With the id of each range, by its offset and length.
#[derive(Clone, PartialEq)]
struct Exact(Ranges<Vec<Node>, BTreeMap<HoleKey, RangeId>>, BTreeMap<(u64, u64), RangeId>);

impl Exact {
    /// The ranges and the holes tile the capacity, and no two holes touch.
    fn check_neighbours(&self, from: RangeId) {
        let walk = |from, side| successors(Some(from), move |&id| self.0.neighbour(id, side));
        let (mut end, mut was_hole) = (0, false);
        for id in walk(walk(from, Side::Below).last().unwrap(), Side::Above) {
            let (span, is_hole) = (self.0.span(id), self.0.owner(id).is_none());
            assert!(span.start == end && !(is_hole && was_hole));
            assert_eq!(self.1.contains_key(&(span.start, span.len)), !is_hole);
            (end, was_hole) = (span.start + span.len, is_hole);
        }
        assert_eq!((end, self.0.owners().count()), (CAPACITY, self.1.len()));
    }
}

impl Allocator for Exact {
    fn shape(len: u64) -> (u64, u64) {
        (len.clamp(1, 2 * CAPACITY), 1)
    }

    fn take(&mut self, len: u64) -> Option<u64> {
        let id = self.0.allocate(len, 7).ok()?;
        let span = self.0.span(id);
        self.1.insert((span.start, span.len), id);
        self.check_neighbours(id);
        Some(span.start)
    }

    fn give_back(&mut self, offset: u64, len: u64) -> bool {
        let Some(id) = self.1.remove(&(offset, Self::shape(len).0)) else { return false };
        assert_eq!(self.0.free(id).map(|span| span.start), Some(offset));
        assert_eq!(self.0.free(id), None);
        self.check_neighbours(id);
        true
    }

    fn largest(&self) -> u64 {
        self.0.largest_free()
    }
}

#[derive(Clone, Debug)]
enum Action {
    Allocate(u64),
    FreeOne(Index),
    FreeAnything(u64, u64),
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let len = || prop_oneof![4 => 0..20u64, 2 => 0..2 * CAPACITY, 1 => any::<u64>()];
    let action = prop_oneof![
        3 => len().prop_map(Action::Allocate),
        2 => any::<Index>().prop_map(Action::FreeOne),
        1 => (0..CAPACITY + 8, len()).prop_map(|(offset, len)| Action::FreeAnything(offset, len)),
    ];
    vec(action, 0..50)
}

/// Offsets and lengths.
#[derive(Default)]
struct Model(Vec<(u64, u64)>);

impl Model {
    fn is_free_block(&self, offset: u64, (len, alignment): (u64, u64)) -> bool {
        let is_clear =
            |&(start, taken): &(u64, u64)| start + taken <= offset || offset + len <= start;
        offset.is_multiple_of(alignment) && offset + len <= CAPACITY && self.0.iter().all(is_clear)
    }

    fn largest_free<A: Allocator>(&self) -> u64 {
        let fits = |&shape: &_| (0..CAPACITY).any(|offset| self.is_free_block(offset, shape));
        (1..=CAPACITY).rev().map(A::shape).find(fits).map_or(0, |shape| shape.0)
    }
}

fn check<A: Allocator>(mut allocator: A, actions: Vec<Action>) -> Result<(), TestCaseError> {
    let mut model = Model::default();
    for action in actions {
        let before = allocator.clone();
        let is_granted = match action {
            Action::Allocate(len) => {
                let offset = allocator.take(len);
                prop_assert_eq!(offset.is_some(), A::shape(len).0 <= before.largest());
                if let Some(offset) = offset {
                    prop_assert!(model.is_free_block(offset, A::shape(len)));
                    model.0.push((offset, A::shape(len).0));
                }
                offset.is_some()
            }
            Action::FreeOne(_) if model.0.is_empty() => false,
            Action::FreeOne(index) => {
                let (offset, len) = model.0.swap_remove(index.index(model.0.len()));
                prop_assert!(allocator.give_back(offset, len));
                prop_assert!(!allocator.give_back(offset, len));
                true
            }
            Action::FreeAnything(offset, len) => {
                let count = model.0.extract_if(.., |b| *b == (offset, A::shape(len).0)).count();
                prop_assert_eq!(allocator.give_back(offset, len), count == 1);
                count == 1
            }
        };
        prop_assert!(is_granted || allocator == before);
        prop_assert_eq!(allocator.largest(), model.largest_free::<A>());
    }
    Ok(())
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn buddy_agrees_with_a_list(actions in actions()) {
        check(Buddy::new([0; 64], BLOCK_LEN_MIN), actions)?;
    }

    #[test]
    fn ranges_agree_with_a_list(actions in actions()) {
        check(Exact(Ranges::new(CAPACITY), BTreeMap::new()), actions)?;
    }
}
