//! The transport between two processes of one host. The initiator copies, and the target takes no
//! part: by `process_vm_readv` and `process_vm_writev`, or through a mapping of a [`MemoryFile`].
//!
//! What the two must agree on lies in the target's *board*, a memory file that initiators map. Its
//! *catalog* lists the target's regions, each lane has a *seat* on which it shows the regions that
//! it is copying, and the kernel clears its *pulse* when the target dies.
//!
//! A lane opens only to a process of the same user that it may trace, so it is trusted to keep to
//! the catalog. Read [`Shm`] first.

mod board;
mod catalog;
mod copy;
mod cross_memory;
mod fault;
mod file;
mod lane;
mod mapping;
mod offer;
mod peer;
mod pulse;
mod seat;
mod target;
mod view;

pub use file::MemoryFile;
pub use lane::ShmLane;
pub use offer::{Offer, allow_tracing};

use kvferry_core::address::{Direction, Span};
use kvferry_hal::{Fault, FaultKind, Memory, Region, Transport};
use peer::Peers;
use target::Target;

/// What `catalog.rs` and `seat.rs` are built on. The loom models compile them against their own.
mod sync {
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

/// The transport. It keeps one thread, which only sleeps, so that the kernel tells of its death.
///
/// A fault of the kind [`FaultKind::Unsupported`] means that another transport may yet succeed.
pub struct Shm {
    target: Target,
    peers: Peers,
}

impl Shm {
    /// Puts up a board. `secret` is random, and goes into the [`Offer`].
    pub fn new(secret: u64) -> Result<Self, Fault> {
        Ok(Self { target: Target::new(secret)?, peers: Peers::default() })
    }

    /// What a peer needs to [`open`](Transport::open) a lane to this process.
    pub fn offer(&self) -> &Offer {
        &self.target.offer
    }

    /// Replaces the memory of `span` by zeroed memory that peers map, once some of it is exposed
    /// with the file's [`listing`](MemoryFile::listing).
    ///
    /// # Safety
    /// `span` must be a whole mapping of the caller's, which nothing uses yet.
    pub unsafe fn share(&self, span: Span) -> Result<MemoryFile, Fault> {
        // SAFETY: the caller's duty is the same.
        unsafe { MemoryFile::map_over(span, self.offer().secret) }
    }

    /// The bytes that peers have moved, in their `direction`.
    pub fn served(&self, direction: Direction) -> u64 {
        self.target.served(direction)
    }

    /// To be called after the fencing tokens in `words` were changed. Fails with [`FaultKind::Busy`] until
    /// the last write under their old values is over, or its process is dead.
    pub fn check_revoked(&self, words: Span) -> Result<(), Fault> {
        self.target.check_revoked(words)
    }

    /// While it is paused, peers start no copy.
    pub fn set_paused(&self, is_paused: bool) {
        self.target.set_paused(is_paused);
    }

    /// Shows peers that this process runs, and is not frozen. See [`ShmLane::beat_count`].
    pub fn beat(&self) {
        self.target.beat();
    }

    /// Turns peers away for good. Fails with [`FaultKind::Busy`] until the last copy is over.
    pub fn close(&self) -> Result<(), Fault> {
        self.target.close()
    }
}

impl Transport for Shm {
    type Route = Offer;
    type Lane = ShmLane;

    /// With more regions than the catalog holds, it is paused for good.
    fn expose(&self, region: &Region) -> Result<(), Fault> {
        if region.memory != Memory::Host {
            return Err(Fault::new(FaultKind::Unsupported, "a process cannot copy device memory"));
        }
        self.target.expose(region);
        Ok(())
    }

    fn withdraw(&self, region: &Region) -> Result<(), Fault> {
        self.target.withdraw(region.span.start)
    }

    fn open(&self, offer: &Offer) -> Result<ShmLane, Fault> {
        offer.check_against(self.offer())?;
        ShmLane::open(self.peers.attach(offer)?)
    }
}
