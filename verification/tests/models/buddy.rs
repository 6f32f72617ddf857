//! The allocator against a list of the blocks that it gave out.

use kvferry_core::buddy::Buddy;
use proptest::{collection::vec, prelude::*, sample::Index};

const BLOCK_LEN_MIN: u64 = 4;
const CAPACITY: u64 = 32 * BLOCK_LEN_MIN;

#[derive(Clone, Debug)]
enum Action {
    Allocate(u64),
    FreeOne(Index),
    FreeAnything(u64, u64),
}

fn action() -> impl Strategy<Value = Action> {
    let len = || prop_oneof![4 => 0..20u64, 2 => 0..2 * CAPACITY, 1 => any::<u64>()];
    prop_oneof![
        3 => len().prop_map(Action::Allocate),
        2 => any::<Index>().prop_map(Action::FreeOne),
        1 => (0..CAPACITY + 8, len()).prop_map(|(offset, len)| Action::FreeAnything(offset, len)),
    ]
}

fn rounded(len: u64) -> u64 {
    len.clamp(BLOCK_LEN_MIN, 2 * CAPACITY).next_power_of_two()
}

/// Offsets and rounded lengths.
#[derive(Default)]
struct Model(Vec<(u64, u64)>);

impl Model {
    fn is_free_block(&self, offset: u64, len: u64) -> bool {
        let is_clear =
            |&(start, taken): &(u64, u64)| start + taken <= offset || offset + len <= start;
        offset.is_multiple_of(len) && offset + len <= CAPACITY && self.0.iter().all(is_clear)
    }

    fn largest_free(&self) -> u64 {
        let fits = |&len: &u64| (0..CAPACITY).any(|offset| self.is_free_block(offset, len));
        (1..=CAPACITY).map(rounded).filter(fits).max().unwrap_or(0)
    }
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn buddy_agrees_with_a_list(actions in vec(action(), 0..50)) {
        let (mut buddy, mut model) = (Buddy::new([0; 64], BLOCK_LEN_MIN), Model::default());
        for action in actions {
            let before = buddy.clone();
            let is_granted = match action {
                Action::Allocate(len) => {
                    let result = buddy.allocate(len);
                    prop_assert_eq!(result.is_ok(), rounded(len) <= model.largest_free());
                    if let Ok(offset) = result {
                        prop_assert!(model.is_free_block(offset, rounded(len)));
                        model.0.push((offset, rounded(len)));
                    }
                    result.is_ok()
                }
                Action::FreeOne(_) if model.0.is_empty() => false,
                Action::FreeOne(index) => {
                    let (offset, len) = model.0.swap_remove(index.index(model.0.len()));
                    prop_assert!(buddy.free(offset, len).is_ok());
                    prop_assert!(buddy.free(offset, len).is_err());
                    true
                }
                Action::FreeAnything(offset, len) => {
                    let count = model.0.extract_if(.., |b| *b == (offset, rounded(len))).count();
                    prop_assert_eq!(buddy.free(offset, len).is_ok(), count == 1);
                    count == 1
                }
            };
            prop_assert!(is_granted || buddy == before);
            prop_assert_eq!(buddy.largest_free(), model.largest_free());
        }
    }
}
