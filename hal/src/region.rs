//! Registered memory, as a backend sees it.

use crate::{Fault, FaultKind, VolatileSlice};
use core::sync::atomic::{Ordering, fence};
use kvferry_core::{
    address::{Direction, FencingToken, Span},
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

/// What peers may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAccess {
    /// Nothing: it is local memory for this engine's own lanes.
    None,
    /// Read it. Such a region is a table of fencing words, which only its engine may change.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// A range of this process that is registered.
#[derive(Debug)]
pub struct Region {
    span: Span,
    memory: Memory,
    peer_access: PeerAccess,
    file: Option<RegionFile>,
    stripe_len: u64,
    in_flight: InFlightGuard,
}

/// A memory file that holds one or more regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionFile {
    /// Its fd in the process that has the regions.
    pub fd: i32,
    /// Above zero, and never used for another file of that process.
    pub id: u64,
    /// The address at which that process has its first byte.
    pub start: u64,
}

impl Region {
    /// A region that peers may read and write, and that has no file.
    ///
    /// # Safety
    /// Once the region is given to anyone, `span` must be valid to read and write where `memory`
    /// says, until the region's in-flight guard has drained or the region is dropped.
    pub unsafe fn new(span: Span, memory: Memory) -> Self {
        let in_flight = InFlightGuard::default();
        Self {
            span,
            memory,
            peer_access: PeerAccess::ReadWrite,
            file: None,
            stripe_len: span.len,
            in_flight,
        }
    }

    /// The same region, with other rights for peers.
    pub fn with_peer_access(self, peer_access: PeerAccess) -> Self {
        Self { peer_access, ..self }
    }

    /// The same region, in a file that peers may map.
    pub fn with_file(self, file: Option<RegionFile>) -> Self {
        Self { file, ..self }
    }

    /// The same region, of which each `stripe_len` bytes may lie on another NUMA node.
    pub fn with_stripes(self, stripe_len: u64) -> Self {
        Self { stripe_len, ..self }
    }

    /// The length of its parts that lie on one NUMA node each. If it has none, this is its own.
    pub fn stripe_len(&self) -> u64 {
        self.stripe_len
    }

    /// Its addresses.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Where it lives.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// What peers may do with it.
    pub fn peer_access(&self) -> PeerAccess {
        self.peer_access
    }

    /// The memory file that holds it, if peers may map one.
    pub fn file(&self) -> Option<RegionFile> {
        self.file
    }

    /// Entered while this process copies or exports the memory for a peer. A transport whose peers
    /// copy by themselves stops them in its `unregister` instead.
    pub fn in_flight(&self) -> &InFlightGuard {
        &self.in_flight
    }

    /// Fails with [`FaultKind::Busy`] unless the in-flight guard is closed and drained.
    pub fn check_drained(&self) -> Result<(), Fault> {
        let cause = match self.memory {
            Memory::Host => "a copy for a peer is still under way",
            _ => "a frozen peer is using the memory, or a copy is stuck in the device",
        };
        if self.in_flight.is_drained() { Ok(()) } else { Err(Fault::new(FaultKind::Busy, cause)) }
    }

    /// Whether a peer may move all of `span` in `direction`, as the peer sees that.
    pub fn allows(&self, direction: Direction, span: Span) -> bool {
        let has_right = match self.peer_access {
            PeerAccess::None => false,
            PeerAccess::Read => direction == Direction::Read,
            PeerAccess::ReadWrite => true,
        };
        has_right && self.span.contains(span)
    }

    /// Runs one bounded `copy`, which the unregistering of the region waits for. Gives `None` for
    /// a device's memory, and once the region is being unregistered.
    pub fn with_memory<T>(&self, copy: impl FnOnce(VolatileSlice<'_>) -> T) -> Option<T> {
        if self.memory != Memory::Host {
            return None;
        }
        // SAFETY: this is host memory, which `new`'s caller keeps valid while the guard is entered.
        let copy = || copy(unsafe { VolatileSlice::new(self.span) });
        InFlightGuard::while_open([&self.in_flight].into_iter(), copy)
    }

    /// Whether this region is a fencing table in which `token` is current, and so was current
    /// throughout this thread's earlier reads.
    pub fn has_current(&self, token: FencingToken) -> bool {
        let load = |table: VolatileSlice<'_>| {
            let word = table.word(token.word.0.checked_sub(self.span.start)?)?;
            fence(Ordering::Acquire);
            Some(word.load(Ordering::Relaxed))
        };
        self.peer_access == PeerAccess::Read && self.with_memory(load) == Some(Some(token.value))
    }
}
