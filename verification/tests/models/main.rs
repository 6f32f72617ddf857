//! `kvferry-core` against naive models, on random input and over whole state spaces.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` widen the search.

mod allocators;
mod batch;
mod frame;
mod pattern;
mod region;
mod slots;
mod text;

use proptest::test_runner::{Config, RngSeed};
use std::{collections::HashSet, fmt::Debug};

fn config() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Takes each of `steps` from each state that they lead to, and gives those states.
fn walk<S: Clone + Debug, T: Copy>(first: S, steps: &[T], apply: fn(&mut S, T)) -> Vec<S> {
    let mut seen = HashSet::from([format!("{first:?}")]);
    let (mut states, mut done_count) = (vec![first], 0);
    while let Some(state) = states.get(done_count).cloned() {
        for &step in steps {
            let mut next = state.clone();
            apply(&mut next, step);
            states.extend(seen.insert(format!("{next:?}")).then_some(next));
        }
        done_count += 1;
    }
    println!("{done_count} states");
    states
}
