//! `kvferry-core` against naive models, on random input.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` widen the search.

mod allocators;
mod batch;
mod frame;
mod region;
mod slots;
mod text;

use proptest::test_runner::{Config, RngSeed};

fn config() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
