//! Moves memory that a transport cannot use through *bounce buffers* that it can: a GPU's or an
//! NPU's, and for a transport that pins memory, host memory that is not registered. Between two
//! devices of one host it copies directly, by the vendor's IPC.
//!
//! A `device`'s threads make all its copies. An initiator's lane is wrapped in a staging `lane`. A
//! target takes part through a `relay` where its transport copies by itself, as TCP does, and
//! otherwise through a `control` channel.
//!
//! Read [`Stager`] first.

mod bounce;
mod changes;
mod control;
mod device;
mod lane;
mod locator;
mod relay;
mod write_order;

use bounce::BufferPool;
use changes::Changes;
use control::ExportTable;
use device::Device;
use kvferry_core::{
    address::{Direction, LocalAddr, Span},
    blocks::BlockList,
    frame::native::DEVICE_CONTROL_VERSION,
};
use kvferry_hal::{
    BoxFuture, Capabilities, Descriptor, DescriptorRequest, DeviceMemory, Error, ErrorKind, Fault,
    Lane, LaneError, Memory, NicAccess, Peer, Publish, Region, Regions, Result, Staging, Transport,
};
use kvferry_os::{
    access::Access,
    device_service::{DeviceService, Relay},
    executor::{self, Callers, Workers},
    expiry::{Expiries, Expiry},
    socket::Stream,
    sync::{AtomicBool, AtomicU64, Mutex, Ordering, Unpoisoned},
    warning::WarnOnce,
};
use locator::Locator;
use std::{
    collections::HashMap,
    net::SocketAddr,
    os::fd::{FromRawFd, OwnedFd},
    sync::{Arc, Weak},
    time::Duration,
};

/// The descriptor's key for the versions of the control channel that an engine serves. Released
/// peers look for it by this name.
const VERSIONS_KEY: &str = "desk_versions";

/// A vendor's library.
pub type Library = &'static dyn DeviceMemory;

/// What staging needs to know of its engine.
pub struct EngineInfo {
    /// `None` if all its memory is the host's.
    pub library: Option<Library>,
    /// Its regions.
    pub regions: Weak<dyn Regions>,
    /// Where control channels run.
    pub workers: Arc<Workers>,
    /// The expiries of peers' writes, which the data port shares.
    pub expiries: Arc<Expiries>,
    /// What it proves to a peer's data port.
    pub access: Access,
    /// Whether to use device IPC with the processes of this host.
    pub uses_ipc: bool,
    /// Whether each copy of its device memory first waits for that device's default stream.
    pub awaits_default_stream: bool,
    /// How long a device may be stuck.
    pub timeout: Duration,
    /// How long a peer's data port is given to answer.
    pub connect_timeout: Duration,
}

/// One engine's staging.
pub struct Stager(Arc<Shared>);

struct Shared {
    engine: EngineInfo,
    /// The pools that were needed so far, by device. The pool for host memory has no device. `None`
    /// once the engine is closed.
    pools: Mutex<Option<HashMap<Option<u32>, Arc<BufferPool>>>>,
    changes: Changes,
    exports: ExportTable,
    /// What peers say that they have moved where no transport counts it, by direction.
    served_lens: [AtomicU64; 2],
    is_paused: AtomicBool,
    warnings: WarnOnce,
}

impl Stager {
    /// Starts no thread until a device is used.
    pub fn new(engine: EngineInfo) -> Self {
        if let Some(library) = engine.library.filter(|it| it.check_supported().is_ok()) {
            log::info!("{} memory can be transferred", library.name());
        }
        Self(Arc::new(Shared {
            engine,
            pools: Mutex::new(Some(HashMap::new())),
            changes: Changes::default(),
            exports: ExportTable::default(),
            served_lens: Default::default(),
            is_paused: AtomicBool::new(false),
            warnings: WarnOnce::default(),
        }))
    }

    /// What the engine's data port is to call for device memory.
    pub fn device_service(&self) -> Arc<dyn DeviceService> {
        self.0.clone()
    }

    fn note_change(&self, region: &Region) {
        if region.memory() != Memory::Host {
            self.0.changes.announce();
        }
    }
}

impl Shared {
    fn regions(&self) -> Result<Arc<dyn Regions>> {
        self.engine.regions.upgrade().ok_or_else(closed)
    }

    /// The bounce buffers for a device, or with `None` for host memory. A device's first call
    /// starts its threads, with the context that this thread has for it.
    fn pool(&self, device: Option<u32>) -> Result<Arc<BufferPool>> {
        let mut pools = self.pools.lock().unpoisoned();
        let pools = pools.as_mut().ok_or_else(closed)?;
        if let Some(known) = pools.get(&device) {
            return Ok(known.clone());
        }
        let start = |index| {
            let library = self.engine.library.ok_or_else(closed)?;
            library.check_supported()?;
            Device::start(library, index, self.engine.timeout, self.engine.awaits_default_stream)
        };
        let pool = BufferPool::new(device.map(start).transpose()?, self.engine.regions.clone());
        Ok(pools.entry(device).or_insert(pool.into()).clone())
    }

    fn device(&self, index: u32) -> Result<Arc<Device>> {
        self.pool(Some(index))?.device.clone().ok_or_else(closed)
    }

    fn locate(&self, address: u64) -> Option<u32> {
        self.engine.library?.locate(address)
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the engine is closed")
}

/// For work that was under way when the engine closed.
fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the engine was closed")
}

impl Staging for Stager {
    fn locate(&self, address: LocalAddr) -> Option<u32> {
        self.0.locate(address.0)
    }

    /// `location` counts only if it names an NPU, since older releases of ACL cannot tell.
    fn memory_of(&self, span: Span, location: &str) -> Result<Memory> {
        let last = span.start.saturating_add(span.len.saturating_sub(1));
        let found = self.0.locate(span.start);
        if found.is_some() && found != self.0.locate(last) {
            return Err(Error::invalid(format!("{span} goes beyond the device's memory")));
        }
        let named = location.trim().strip_prefix("npu:").and_then(|it| it.trim().parse().ok());
        if named.is_some() && self.0.engine.library.is_none_or(|library| library.name() != "npu") {
            let cause = "this engine has no ACL; start it with the protocol \"ascend\"";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        let Some(index) = found.or(named) else { return Ok(Memory::Host) };
        // The device's threads start now, since this thread has the application's context.
        self.0.device(index).map(|_| Memory::Device(index))
    }

    fn with_nic_access(
        &self,
        region: &Region,
        work: &mut dyn FnMut(Option<&NicAccess>) -> Result<()>,
    ) -> Result<()> {
        let (Memory::Device(index), span) = (region.memory(), region.span()) else {
            return work(None);
        };
        let asked = self.0.device(index)?.run(move |library, binding| {
            let access = library.nic_access(binding, span);
            let dma_buf = access.as_ref().and_then(|it| it.dma_buf);
            // SAFETY: `nic_access` leaves the fd to its caller to close.
            Ok((access, dma_buf.map(|(file, _)| unsafe { OwnedFd::from_raw_fd(file) })))
        });
        let stuck = || Err(Error::new(ErrorKind::TimedOut, "the device is stuck in earlier work"));
        let answer = async {
            executor::within(self.0.engine.timeout, asked.get()).await.unwrap_or_else(stuck)
        };
        let (access, _dma_buf) = Callers::new(None)?.block_on(answer)?;
        work(access.as_ref())
    }

    fn has_device_memory(&self, blocks: BlockList<'_>) -> bool {
        let Some(regions) = self.0.engine.library.and_then(|_| self.0.engine.regions.upgrade())
        else {
            return false;
        };
        let mut locator = Locator::new(&self.0, &*regions);
        blocks
            .samples()
            .any(|block| block.len > 0 && locator.residence(block.local_span()).is_some())
    }

    fn wrap(&self, lane: Box<dyn Lane>, transport: Capabilities, peer: &Peer) -> Box<dyn Lane> {
        lane::wrap(&self.0, lane, transport, peer)
    }
}

impl Transport for Stager {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new("device IPC")
    }

    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        _: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        Ok(Box::new(|| self.note_change(region)))
    }

    /// Each export holds the region's in-flight guard, and is revoked once its channel sees
    /// the guard closed.
    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        self.note_change(region);
        Ok(())
    }

    /// A write with a fencing token takes neither IPC nor a bounce ring, and the transport that
    /// relays one also fences it.
    fn fence(&self, _: Span) -> Result<(), Fault> {
        Ok(())
    }

    fn describe(&self, descriptor: &mut Descriptor, _: &DescriptorRequest<'_>) {
        if self.0.engine.library.is_some() {
            descriptor.set(VERSIONS_KEY, [DEVICE_CONTROL_VERSION]);
        }
    }

    fn connect<'a>(
        &'a self,
        _: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async { Ok(None) })
    }

    fn set_paused(&self, is_paused: bool) {
        if self.0.is_paused.swap(is_paused, Ordering::Relaxed) != is_paused {
            self.0.changes.announce();
        }
    }

    /// Only the workers can revoke exports, so the engine waits for this before it stops them.
    fn close(&self) -> Result<(), Fault> {
        let regions = self.0.regions().map(|it| it.device_regions()).unwrap_or_default();
        for region in regions.iter().filter(|region| !region.in_flight().is_closed()) {
            region.in_flight().close();
            self.note_change(region);
        }
        self.0.exports.forget_ended();
        regions.iter().try_for_each(|region| region.check_drained())
    }

    fn served_len(&self, direction: Direction) -> u64 {
        self.0.served_lens[direction as usize].load(Ordering::Relaxed)
    }

    /// A device's threads end when the last transfer has let go of it.
    fn shut_down(&self) {
        let pools = self.0.pools.lock().unpoisoned().take();
        drop(pools);
    }
}

impl DeviceService for Shared {
    fn relay(
        self: Arc<Self>,
        ranges: Vec<(Span, Arc<Region>)>,
        expiry: Option<Expiry>,
    ) -> Box<dyn Relay> {
        Box::new(relay::DeviceRelay::new(self, ranges, expiry))
    }

    fn serve(self: Arc<Self>, stream: Stream, peer: SocketAddr) -> BoxFuture<'static, ()> {
        Box::pin(control::serve(self, stream, peer))
    }
}
