//! Both allocators under random calls, and a small buddy allocator under all.

use kvferry_core::buddy::Buddy;
use kvferry_verification::allocators::{Action, BLOCK_LEN_MIN, Exact, Pair};
use proptest::{collection::vec, prelude::*};

const CAPACITY: u64 = 32 * BLOCK_LEN_MIN;

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let len = || prop_oneof![4 => 0..20u64, 2 => 0..2 * CAPACITY, 1 => any::<u64>()];
    let action = prop_oneof![
        3 => len().prop_map(Action::Allocate),
        2 => any::<usize>().prop_map(Action::FreeOne),
        1 => (0..CAPACITY + 8, len()).prop_map(|(offset, len)| Action::FreeAnything(offset, len)),
    ];
    vec(action, 0..50)
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn buddy_agrees_with_a_list(actions in actions()) {
        let mut pair = Pair::<Buddy<_>>::new(CAPACITY);
        actions.into_iter().for_each(|action| pair.apply(action));
    }

    #[test]
    fn ranges_agree_with_a_list(actions in actions()) {
        let mut pair = Pair::<Exact>::new(CAPACITY);
        actions.into_iter().for_each(|action| pair.apply(action));
    }
}

#[test]
fn buddy_of_eight_blocks_agrees_in_every_state() {
    let capacity = 8 * BLOCK_LEN_MIN;
    let lens = [0, 1, 4, 5, 8, 9, 16, 17, 32, 33, u64::MAX];
    let frees = (0..=capacity).flat_map(|offset| lens.map(|len| Action::FreeAnything(offset, len)));
    let actions: Vec<_> = frees.chain(lens.map(Action::Allocate)).collect();
    let states = crate::walk(Pair::<Buddy<_>>::new(capacity), &actions, Pair::apply);
    // A block is taken whole, or its halves are in any two states. So each layout is reached, and
    // has only one tree.
    assert_eq!(states.len(), (0..3).fold(2, |halves, _| 1 + halves * halves));
}
