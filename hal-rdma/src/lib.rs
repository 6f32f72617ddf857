//! The RDMA transport: one-sided reads and writes on reliable queue pairs, through a libibverbs
//! that is opened at run time. It has run on Soft-RoCE only.
//!
//! A *rail* leads from one NIC of ours to one of the peer's. A lane stripes its operations over as
//! many rails as suit the memory, and sends again what a broken one had. The descriptor and the
//! handshake are Mooncake's.
//!
//! Read [`Rdma`] first, and then `lane`.

mod chain;
mod completions;
mod control;
mod descriptor;
mod diagnosis;
mod event_queue;
mod fencing;
mod handle;
mod handshake;
mod keys;
mod lane;
mod machine;
mod memory;
mod nic;
mod open_rails;
mod port_view;
mod queue_pair;
mod rail;
mod registration;
mod selection;
mod send_queue;
mod sys;
mod target;
mod verbs;
mod words;

#[cfg(feature = "_fuzzing")]
pub use descriptor::fuzz;
pub use diagnosis::RailReport;
pub use selection::{NicReport, Selection, Settings};

use kvferry_core::address::{LocalAddr, Span};
use kvferry_hal::{
    BoxFuture, Capabilities, Descriptor, DescriptorRequest, DeviceReach, Error, ErrorKind, Fault,
    Lane, LaneError, Memory, NicAccess, Peer, Publish, Region, Result, Transport, Value,
};
use kvferry_os::{
    executor::Workers,
    warning::{Throttle, WarnOnce},
};
use machine::Matrix;
use memory::{Pinned, PinnedMemory};
use nic::{Address, Nic};
use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};
use target::Target;

/// The version of what we add to Mooncake's handshake and descriptor.
const VERSION: u64 = 1;
/// The descriptor's key for the versions that an engine serves.
const VERSIONS_KEY: &str = "rdma_versions";
/// Mooncake's name for this transport.
const PROTOCOL: &str = "rdma";

/// What the transport needs to know of its engine.
pub struct EngineInfo {
    /// The engine's name.
    pub name: String,
    /// Whether peers know it by that name alone, as they do with a metadata service.
    pub is_listed: bool,
    /// Its random number.
    pub instance: u64,
    /// How long a request to a peer's control port may take.
    pub timeout: Duration,
    /// How long a new rail is given to carry its first packet.
    pub connect_timeout: Duration,
    /// Where handshakes run.
    pub workers: Arc<Workers>,
}

/// The transport. It has no thread of its own.
pub struct Rdma(Arc<Shared>);

/// What an engine's lanes and its target have in common. A NIC is known by its position in `nics`.
struct Shared {
    engine: EngineInfo,
    settings: Settings,
    target: Target,
    memory: Arc<PinnedMemory>,
    nics: Vec<Arc<Nic>>,
    /// The address that each NIC had at the start.
    addresses: Vec<Address>,
    matrix: Matrix,
    lane_numbers: control::LaneNumbers,
    failed_openings: Throttle,
    lost_rails: Throttle,
    warnings: WarnOnce,
}

impl Rdma {
    /// Gets the selected NICs ready for peers.
    pub fn new(selection: Selection, engine: EngineInfo) -> Result<Self> {
        selection.report()?;
        let Selection { nics, matrix, settings, .. } = selection;
        let address = |nic: &Arc<Nic>| nic.port(None).map(|port| port.address).unwrap_or_default();
        let addresses: Vec<_> = nics.iter().map(address).collect();
        let target = Target::new(&nics)?;
        for (nic, address) in nics.iter().zip(&addresses) {
            log::info!("RDMA uses {:?}, at {}", nic.name, address.gid);
        }
        Ok(Self(Arc::new(Shared {
            engine,
            settings,
            target,
            memory: Arc::default(),
            nics,
            addresses,
            matrix,
            lane_numbers: Default::default(),
            failed_openings: Throttle::default(),
            lost_rails: Throttle::default(),
            warnings: WarnOnce::default(),
        })))
    }

    /// Whether the engine of `peer` has this transport.
    pub fn is_offered_by(peer: &Descriptor) -> bool {
        peer.protocol == PROTOCOL
    }

    /// Reads from `peer` over every rail. It blocks until each has succeeded or failed.
    pub fn check_rails(&self, peer: &Peer) -> Result<Vec<RailReport>> {
        diagnosis::check_rails(&self.0, peer)
    }

    /// The NUMA nodes that have one of the NICs.
    pub fn near_nodes(&self) -> Vec<u32> {
        self.0.matrix.near_nodes()
    }

    /// Each NIC's name, and the bytes that all lanes have under way on it.
    pub fn loads(&self) -> Vec<(String, u64)> {
        self.0.nics.iter().map(|nic| (nic.name.clone(), nic.load.load(Ordering::Relaxed))).collect()
    }
}

impl Transport for Rdma {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("RDMA");
        capabilities.pins_memory = true;
        capabilities.device_reach = DeviceReach::Direct;
        capabilities.notices_peer_exit = false;
        capabilities
    }

    /// Device memory that the NICs do not take is left to staging.
    fn register(&self, region: &Arc<Region>, gpu: Option<&NicAccess>) -> Result<Publish<'_>> {
        let Shared { nics, matrix, memory, warnings, .. } = &*self.0;
        if region.memory() != Memory::Host && gpu.is_none() {
            return Ok(Box::new(|| ()));
        }
        match Pinned::new(nics, matrix, region, gpu) {
            Ok(pinned) => Ok(Box::new(|| memory.add(pinned))),
            Err(fault) if gpu.is_some() => {
                let cause = "RDMA reaches GPU memory through host memory, which is slower; for \
                             GPUDirect, use the open kernel modules or load nvidia-peermem";
                warnings.warn(cause, format_args!("{cause}: {}", Error::from(fault)));
                Ok(Box::new(|| ()))
            }
            Err(fault) => Err(fault.into()),
        }
    }

    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        self.0.memory.remove(LocalAddr(region.span().start));
        Ok(())
    }

    fn fence(&self, words: Span) -> Result<(), Fault> {
        self.0.target.fence(words);
        Ok(())
    }

    fn describe(&self, descriptor: &mut Descriptor, request: &DescriptorRequest<'_>) {
        descriptor::describe(&self.0, descriptor, request);
    }

    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async move {
            if self.obstacle(&peer.descriptor).is_some() {
                let cause = Error::new(ErrorKind::Unsupported, "it offers no RDMA");
                return Err(LaneError::unsupported(cause));
            }
            Ok(Some(lane::open(&self.0, peer).await? as Box<dyn Lane>))
        })
    }

    /// Mooncake's handshake has no mark, so any that names a NIC is taken for one.
    fn accept<'a>(&'a self, handshake: &'a Value) -> Option<BoxFuture<'a, Result<Value>>> {
        handshake.get("peer_nic_path")?;
        Some(Box::pin(handshake::answer(&self.0, handshake)))
    }

    fn set_paused(&self, is_paused: bool) {
        self.0.target.set_closed(is_paused);
    }

    fn close(&self) -> Result<(), Fault> {
        self.0.target.set_closed(true);
        Ok(())
    }

    fn shut_down(&self) {
        self.0.memory.close();
    }

    fn check_local(&self, mut spans: &mut dyn Iterator<Item = Span>) -> Result<(), Fault> {
        let stray =
            self.0.memory.with_keys(|keys| Iterator::find(&mut spans, |&span| !keys.covers(span)));
        stray.map(chain::unregistered).map_or(Ok(()), Err)
    }

    fn obstacle(&self, peer: &Descriptor) -> Option<String> {
        if !Self::is_offered_by(peer) {
            Some("the peer lacks it; start that with a NIC and the protocol rdma".into())
        } else if peer.kvferry.is_some() && !peer.has_version(VERSIONS_KEY, VERSION) {
            Some("the peer has another version of it; run one release at both ends".into())
        } else {
            None
        }
    }
}
