//! The decisions of kvferry, apart from its I/O.
//!
//! Nothing here touches a socket, a clock or the memory that it describes: the caller tells the
//! time and moves the bytes. Without the `alloc` feature nothing uses the heap either.
//!
//! Read [`batch::Batch`] and [`transfer::Dispatcher`] first for the side that starts a transfer,
//! and [`region::RegionTable`] for the side that serves it.

#![no_std]
#![forbid(unsafe_code)]

#[cfg(any(feature = "alloc", test))]
extern crate alloc;

pub mod access;
pub mod address;
pub mod batch;
pub mod blocks;
pub mod buddy;
pub mod frame;
pub mod host;
pub mod in_flight;
pub mod metadata;
#[cfg(any(feature = "alloc", test))]
pub mod paged;
pub mod ranges;
pub mod rdma;
pub mod region;
pub mod size;
pub mod slice;
pub mod slots;
pub mod storage;
pub mod text;
pub mod transfer;

/// What `in_flight.rs` is built on. The loom models compile that file against their own `sync`.
mod sync {
    pub(crate) use core::sync::atomic::{AtomicU32, Ordering};
}
