//! What the transports and the engine share of Linux.

pub mod fork;
pub mod memory;
pub mod panic;
pub mod socket;
