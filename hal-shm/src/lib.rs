//! The transport between two processes of one host. The initiator copies, and the target takes no
//! part: by `process_vm_readv` and `process_vm_writev`, or through a mapping of a memory file.
//!
//! What the two must agree on lies in the target's *control block*, a memory file that initiators
//! map. Its *region table* lists the target's regions, each lane has a *hazard slot* in which it
//! shows the regions that it is copying, and the kernel clears its *liveness word* when the target
//! dies.
//!
//! A lane opens only to a process of the same user that it may trace, so it is trusted to keep to
//! the region table. Read [`Shm`] first.

mod control_block;
mod cross_memory;
mod fault;
mod file;
mod hazard;
mod lane;
mod liveness;
mod mapping;
mod offer;
mod peer;
mod region_cache;
mod region_table;
mod target;

pub use offer::allow_tracing;

use file::MemoryFile;
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{
    BoxFuture, Capabilities, Descriptor, DescriptorRequest, Error, Fault, FaultKind, Lane,
    LaneError, Memory, NicAccess, Peer, Publish, Region, RegionFile, Result, Transport,
};
use kvferry_os::{access, executor};
use lane::{HEARTBEAT_PERIOD, ShmLane};
use offer::Offer;
use peer::Peers;
use serde::Deserialize;
use std::sync::Arc;
use target::Target;

/// What `region_table.rs` and `hazard.rs` are built on. The loom models supply their own `sync`.
mod sync {
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

/// The descriptor's key for an [`Offer`].
const OFFER_KEY: &str = "same_host";

/// The transport. It keeps one thread, which only sleeps, so that the kernel tells of its death.
pub struct Shm {
    target: Target,
    peers: Peers,
}

impl Shm {
    /// Makes this engine's control block.
    pub fn new() -> Result<Self> {
        Ok(Self { target: Target::new(access::random()?)?, peers: Peers::default() })
    }

    /// Whether the engine of `peer` has this transport.
    pub fn is_offered_by(peer: &Descriptor) -> bool {
        peer.get(OFFER_KEY).is_some()
    }

    /// Shows peers that this process runs. A frozen engine takes copies all the same, but cannot
    /// learn that another has taken its name, so an engine in a metadata service must run this.
    pub async fn send_heartbeats(self: Arc<Self>) {
        loop {
            self.target.beat();
            executor::sleep(HEARTBEAT_PERIOD).await;
        }
    }

    fn open(&self, offer: &Offer) -> Result<ShmLane, Fault> {
        offer.check_against(&self.target.offer)?;
        ShmLane::open(self.peers.attach(offer)?)
    }
}

impl Transport for Shm {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new("the same-host path")
    }

    unsafe fn share(&self, span: Span) -> Result<Option<(RegionFile, Box<dyn Send + Sync>)>> {
        // SAFETY: the caller gives a whole mapping of its own, which nothing uses yet.
        let file = unsafe { MemoryFile::map_over(span, self.target.offer.secret) }?;
        Ok(Some((file.listing(), Box::new(file))))
    }

    /// With more regions than the region table holds, peers are sent elsewhere for good.
    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        _: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        Ok(Box::new(|| {
            // A process cannot copy another's device memory.
            if region.memory() == Memory::Host {
                self.target.list(region);
            }
        }))
    }

    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        self.target.unlist(region.span().start)
    }

    /// Busy until the last write under the old values is over, or its process is dead.
    fn fence(&self, words: Span) -> Result<(), Fault> {
        self.target.check_fenced(words)
    }

    fn describe(&self, descriptor: &mut Descriptor, request: &DescriptorRequest<'_>) {
        if !request.must_hide_secrets
            && let Ok(offer) = serde_json::to_value(&self.target.offer)
        {
            descriptor.set(OFFER_KEY, offer);
        }
    }

    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async move {
            let offer = peer.descriptor.get(OFFER_KEY).and_then(|it| Offer::deserialize(it).ok());
            let Some(offer) = offer.filter(|it| it.shares_host_with(&self.target.offer)) else {
                return Ok(None);
            };
            match self.open(&offer) {
                Ok(lane) => {
                    log::debug!("reaching {:?} as process {} of this host", peer.name, offer.pid);
                    Ok(Some(Box::new(lane) as Box<dyn Lane>))
                }
                // The next transport will find the peer gone too, and say so.
                Err(fault) if fault.kind == FaultKind::Disconnected => Ok(None),
                Err(fault) => Err(LaneError::unsupported(fault)),
            }
        })
    }

    fn set_paused(&self, is_paused: bool) {
        self.target.set_paused(is_paused);
    }

    fn close(&self) -> Result<(), Fault> {
        self.target.close()
    }

    fn served_len(&self, direction: Direction) -> u64 {
        self.target.served(direction)
    }

    fn obstacle(&self, peer: &Descriptor) -> Option<String> {
        match Offer::deserialize(peer.get(OFFER_KEY)?) {
            Ok(offer) => self.open(&offer).err().map(|fault| Error::from(fault).to_string()),
            Err(_) => {
                Some("the peer has another version of it; run one release at both ends".into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hazard_slots_have_a_limit_and_are_used_again() {
        let [target, initiator] = [(); 2].map(|()| Shm::new().unwrap());
        let open = || initiator.open(&target.target.offer);
        let mut lanes: Vec<_> = (0..4096).map(|_| open().unwrap()).collect();
        let refusal = open().err().unwrap();
        assert!(refusal.kind == FaultKind::Unsupported && refusal.cause.contains("4,096"));
        lanes.swap_remove(1234);
        assert!(open().unwrap().is_reusable());
    }

    #[test]
    fn too_many_regions_send_peers_elsewhere() {
        let [target, initiator] = [(); 2].map(|()| Shm::new().unwrap());
        let open = || initiator.open(&target.target.offer);
        let lane = open().unwrap();
        // SAFETY: the regions are only listed, and no lane is given an operation.
        let list =
            |start| target.target.list(&unsafe { Region::new(Span::new(start, 1), Memory::Host) });
        (1..=1 << 20).for_each(list);
        assert!(lane.is_reusable());
        list(1 << 30);
        assert!(!lane.is_reusable());
        let refusal = open().err().unwrap();
        assert!(refusal.kind == FaultKind::Unsupported && refusal.cause.contains("1,048,576"));
    }
}
