//! What the engine and its staging ask of each other.

use crate::{Capabilities, Lane, Memory, NicAccess, Peer, Region, Result, Transport};
use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::time::Duration;
use kvferry_core::{
    address::{LocalAddr, Span},
    blocks::BlockList,
};

/// Moves memory that a transport cannot use, such as a device's, through bounce
/// buffers that it can.
///
/// Staging serves peers too, and so hears of regions as a [`Transport`] does. It opens no lane of
/// its own, but wraps those of the others.
pub trait Staging: Transport {
    /// The device that has the byte at `address`, according to its library.
    fn locate(&self, address: LocalAddr) -> Option<u32>;

    /// Where a range that is about to be registered lives. `location` is what Mooncake's callers
    /// say of it, such as `npu:0`. To be called on the application's thread.
    fn memory_of(&self, span: Span, location: &str) -> Result<Memory>;

    /// Calls `work` with what a NIC needs in order to register a device's `region`.
    fn with_nic_access(
        &self,
        region: &Region,
        work: &mut dyn FnMut(Option<&NicAccess>) -> Result<()>,
    ) -> Result<()>;

    /// Whether any of the blocks' local memory is a device's.
    fn has_device_memory(&self, blocks: BlockList<'_>) -> bool;

    /// `lane`, made to take any memory at either end.
    fn wrap(&self, lane: Box<dyn Lane>, transport: Capabilities, peer: &Peer) -> Box<dyn Lane>;
}

/// The engine's regions, as its own backends see them.
pub trait Regions: Send + Sync {
    /// The one region that holds all of `span`.
    fn find(&self, span: Span) -> Option<Arc<Region>>;

    /// The regions that are in devices, in order of address.
    fn device_regions(&self) -> Vec<Arc<Region>>;

    /// Registers host memory that no descriptor lists.
    fn register_unlisted(&self, region: Region) -> Result<()>;

    /// Undoes [`register_unlisted`](Self::register_unlisted), waiting for peers up to `timeout`.
    fn unregister_unlisted(&self, start: LocalAddr, timeout: Duration) -> Result<()>;

    /// Whether any transport [pins memory](Capabilities::pins_memory).
    fn pins_memory(&self) -> bool;

    /// Gives `region` only to the transports that pin memory, until it is [unpinned](Self::unpin).
    fn pin(&self, region: &Arc<Region>) -> Result<()>;

    /// Undoes [`pin`](Self::pin), and drains the region.
    fn unpin(&self, region: &Region);

    /// Fails unless the transports that pin memory can use all of `spans` as local memory.
    fn check_local(&self, spans: &mut dyn Iterator<Item = Span>) -> Result<()>;
}
