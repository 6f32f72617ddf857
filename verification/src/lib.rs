//! What the checks of kvferry share.
//!
//! [`allocators`] and [`batch`] pair parts of `kvferry-core` with naive models, and every step
//! panics unless the two agree. The steps come from proptest, from a walk of the whole state space,
//! and from the fuzzer. The other modules let the engine's driver run with no kernel under it.

pub mod allocators;
pub mod batch;
pub mod clock;
pub mod fault_injection;
pub mod mock_transport;

/// The seeds that a simulation is to run: those of `SEEDS`, which is `N` or `A..B`,
/// or else `usual`.
pub fn seeds(usual: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return usual };
    let number = |text: &str| text.trim().parse::<u64>().expect("SEEDS must be N or A..B");
    let range = text.split_once("..").map(|(start, end)| number(start)..number(end));
    range.unwrap_or_else(|| number(&text)..number(&text) + 1)
}
