//! A transport between the engines of one process, whose lanes copy straight into their target.
//!
//! All the engines of a [`Bus`] trust each other, so it needs no handshake.

use kvferry::{
    Block, Direction, Path, Span,
    hal::{
        BoxFuture, Capabilities, Descriptor, DescriptorRequest, Fault, FaultKind, Lane, LaneError,
        LaneLimits, Memory, NicAccess, Op, OwnedOp, Peer, Publish, Region, Result, SliceLimits,
        Step, Transport, VolatileSlice,
    },
};
use std::{
    collections::BTreeMap,
    process,
    sync::{Arc, Mutex, RwLock, Weak},
};

/// What transfers report as their path.
pub const PATH: Path = Path::Other("in-process");
/// Our key in a descriptor. It ends in the version.
const KEY: &str = "in_process_1";
const LIMITS: LaneLimits =
    LaneLimits { slice: SliceLimits { piece_count_max: 256, len_max: 1 << 20 }, op_count_max: 1 };

const GONE: Fault = Fault::new(FaultKind::Disconnected, "the peer is closed or paused");
const OUTSIDE: Fault = Fault::new(FaultKind::Refused, "the range is in none of the peer's regions");

/// Where the transports of a process find each other, by the names of their engines.
#[derive(Clone, Default)]
pub struct Bus(Arc<Mutex<BTreeMap<String, Weak<RwLock<Target>>>>>);

/// One engine's transport.
pub struct InProcess {
    bus: Bus,
    /// A lane holds the read lock for one operation, so whoever has had the write lock knows that
    /// every earlier operation is over.
    target: Arc<RwLock<Target>>,
}

#[derive(Default)]
struct Target {
    /// By their start.
    regions: BTreeMap<u64, Arc<Region>>,
    is_paused: bool,
    is_closed: bool,
}

struct InProcessLane {
    target: Arc<RwLock<Target>>,
    op: Option<OwnedOp>,
}

impl Bus {
    /// A transport for one more engine.
    pub fn transport(&self) -> Arc<dyn Transport> {
        Arc::new(InProcess { bus: self.clone(), target: Arc::default() })
    }
}

impl Transport for InProcess {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(PATH.name())
    }

    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        _: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        Ok(Box::new(|| {
            // The engine stages a device's memory through host memory that it registers too.
            if region.memory() == Memory::Host {
                self.target.write().unwrap().regions.insert(region.span().start, region.clone());
            }
        }))
    }

    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        self.target.write().unwrap().regions.remove(&region.span().start);
        Ok(())
    }

    fn fence(&self, _: Span) -> Result<(), Fault> {
        // The write lock waits for the operations under way. Later ones find the token's new value.
        drop(self.target.write().unwrap());
        Ok(())
    }

    fn describe(&self, descriptor: &mut Descriptor, _: &DescriptorRequest<'_>) {
        self.bus.0.lock().unwrap().insert(descriptor.name.clone(), Arc::downgrade(&self.target));
        descriptor.set(KEY, process::id());
    }

    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        let is_near = peer.descriptor.get(KEY).is_some_and(|pid| *pid == process::id());
        let target = self.bus.0.lock().unwrap().get(&peer.descriptor.name).and_then(Weak::upgrade);
        let lane = target.filter(|_| is_near).map(|target| InProcessLane { target, op: None });
        Box::pin(async { Ok(lane.map(|lane| Box::new(lane) as _)) })
    }

    fn set_paused(&self, is_paused: bool) {
        self.target.write().unwrap().is_paused = is_paused;
    }

    fn close(&self) -> Result<(), Fault> {
        self.target.write().unwrap().is_closed = true;
        Ok(())
    }
}

impl Target {
    fn is_serving(&self) -> bool {
        !self.is_paused && !self.is_closed
    }

    /// The only region that `address` could lie in.
    fn region_at(&self, address: u64) -> Option<&Region> {
        self.regions.range(..=address).next_back().map(|(_, region)| &**region)
    }

    fn check_token(&self, op: &OwnedOp) -> Result<(), Fault> {
        let is_current = op.fencing_token.is_none_or(|token| {
            self.region_at(token.word.0).is_some_and(|table| table.has_current(token))
        });
        if is_current { Ok(()) } else { Err(Fault::REVOKED) }
    }

    fn copy(&self, direction: Direction, block: Block, local: VolatileSlice<'_>) -> Option<()> {
        let span = block.remote_span().for_peer();
        let region = self.region_at(span.start).filter(|region| region.allows(direction, span))?;
        region.with_memory(|memory| {
            memory.at(span).map(|remote| match direction {
                Direction::Read => local.copy_from_volatile(remote),
                Direction::Write => remote.copy_from_volatile(local),
            })
        })?
    }
}

impl Lane for InProcessLane {
    fn limits(&self) -> LaneLimits {
        LIMITS
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        self.op = Some(op.into_owned(Vec::new()));
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        let Some(op) = self.op.take() else { return Ok(Step::Idle) };
        let target = self.target.read().unwrap();
        if !target.is_serving() {
            return Err(GONE.into());
        }
        target.check_token(&op)?;
        for &block in &op.blocks {
            // SAFETY: `submit`'s caller keeps the local range valid until the operation completes.
            let local = unsafe { VolatileSlice::new(block.local_span()) };
            target.copy(op.direction, block, local).ok_or(OUTSIDE)?;
        }
        // The token may have been revoked meanwhile, and then what was read may be another's.
        target.check_token(&op)?;
        Ok(Step::Completed(op.id, PATH))
    }

    fn is_reusable(&self) -> bool {
        self.target.read().unwrap().is_serving()
    }
}
