//! Parts of `kvferry-core`, each paired with a naive model. Every step panics unless the two agree.
//!
//! The steps come from proptest, from a walk of the whole state space, and from the fuzzer.

pub mod allocators;
pub mod batch;
