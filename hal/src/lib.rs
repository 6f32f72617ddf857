//! What kvferry asks of a backend.
//!
//! A [`Transport`] moves bytes between processes, and [`DeviceMemory`] moves them between a device
//! and its host or another device. A lane never blocks and keeps no clock: deadlines, pooling and
//! striping are written once, above these traits.
//!
//! Read [`Lane`] first. `examples/in_process.rs` is a whole one.

#![no_std]

#[cfg(feature = "conformance")]
pub mod conformance;
mod device;
mod fault;
mod library;
mod region;
mod transport;

pub use device::{
    Binding, COPY_ALIGNMENT, Context, CopyKind, DeviceCopy, DeviceMemory, Export, NicAccess,
};
pub use fault::{Fault, FaultKind};
pub use region::{Memory, Region, RegionFile, RegionSource};
pub use transport::{Lane, LaneLimits, Op, Step, Transport, Wait};
