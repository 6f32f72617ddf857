//! What the transports and the engine share of Linux.

pub mod fork;
pub mod panic;
pub mod socket;
