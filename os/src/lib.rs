//! What the engine, its transports and the store share of Linux: an executor, sockets, admission,
//! framing and the handling of forks. Nothing here knows a transport.
//!
//! Read [`executor`] first.

pub mod access;
pub mod channel;
pub mod device_service;
pub mod executor;
pub mod expiry;
pub mod fork;
pub mod frame;
pub mod grant;
pub mod listener;
pub mod memory;
pub mod net;
pub mod panic;
pub mod pending;
pub mod process;
#[cfg(feature = "rights")]
pub mod rights;
pub mod socket;
pub mod sync;
pub mod warning;
