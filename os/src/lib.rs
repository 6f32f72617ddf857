//! Linux helpers for the transports and the engine.

pub mod fork;
pub mod memory;
pub mod panic;
pub mod socket;
