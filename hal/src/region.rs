//! Registered memory, as a backend sees it.

use core::ops::Deref;
use kvferry_core::{
    address::{FencingToken, Span},
    in_flight::InFlightGuard,
};

/// Where some memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// The CPU can access it.
    Host,
    /// It belongs to the device with this index, and the CPU must not touch it.
    Device(u32),
}

/// A range that peers may read and write.
#[derive(Debug)]
#[non_exhaustive]
pub struct Region {
    /// Its addresses.
    pub span: Span,
    /// Where it lives.
    pub memory: Memory,
    /// The memory file that holds it, if peers may map one.
    pub file: Option<RegionFile>,
    /// Held while this process copies or lends the memory for a peer. One-sided transports stop
    /// access in `withdraw` instead.
    pub in_flight: InFlightGuard,
}

/// A memory file that holds one or more regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionFile {
    /// Its descriptor in the process that has the regions.
    pub descriptor: i32,
    /// Above zero, and never used for another file of that process.
    pub id: u64,
    /// The address at which that process has its first byte.
    pub start: u64,
}

impl Region {
    /// A region whose in-flight guard is open, and that has no file.
    pub fn new(span: Span, memory: Memory) -> Self {
        Self { span, memory, file: None, in_flight: InFlightGuard::default() }
    }
}

/// Where a target that serves requests itself looks up the ranges that peers ask for.
///
/// # Safety
/// Whoever holds the in-flight guard of a region that `find` returned must be free to read and write all of
/// that region's memory.
pub unsafe trait RegionSource {
    /// Keeps a [`Region`] alive, though not its memory.
    type Handle: Deref<Target = Region> + Clone;

    /// The one region that holds all of `span`.
    fn find(&self, span: Span) -> Option<Self::Handle>;

    /// Runs `copy` if `fencing_token` holds, and keeps its revocation from finishing meanwhile.
    fn while_permitted<T>(&self, _permit: FencingToken, _copy: impl FnOnce() -> T) -> Option<T> {
        None
    }
}
