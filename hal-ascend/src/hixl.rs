//! Two transports on the NPUs' own links, HCCS and RoCE, through CANN's library HIXL. They have run
//! on a simulator only.
//!
//! Each initiator has a HIXL client, and its target a server for that client alone. A *session* is
//! the pair's control connection, over TCP: it opens them, and tells the target of every batch.
//! Unregistering one of their regions ends the client, the server and the session. A new region
//! replaces them only when a transfer needs it.
//!
//! Read `protocol` first, then `session` for the target, and `queue` for the initiator.

mod client;
mod lane;
mod npu;
mod objects;
mod port;
mod protocol;
mod queue;
mod session;
mod sys;
mod threads;

use crate::{Ascend, virtual_memory};
use client::Target;
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{
    Binding, BoxFuture, Capabilities, Context, Descriptor, DescriptorRequest, DeviceMemory,
    DeviceReach, Fault, Lane, LaneError, Memory, NicAccess, Peer, Publish, Region, Regions, Result,
    Transport,
};
use kvferry_os::{
    access::Access, channel, executor::Workers, listener::Listener, process::Owner,
    warning::Throttle,
};
use libloading::Library;
use log::Level;
use npu::{Link, Npu, unsupported};
use objects::HUGE_PAGE_LEN;
use protocol::SERVICE;
use queue::Queue;
use std::{
    collections::HashMap,
    net::SocketAddr,
    ops::RangeInclusive,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use sys::Hixl;
use threads::Threads;

const LIBRARY_NAME: &str = "libcann_hixl.so";
/// The descriptor's keys for the versions of the session that an engine serves, and for their port.
const VERSIONS_KEY: &str = "npu_versions";
const PORT_KEY: &str = "npu_port";
const ALL_MEMORY: Span = Span::new(0, u64::MAX);

/// What the transports need to know of their engine.
pub struct EngineInfo {
    /// Its instance id.
    pub instance: u64,
    /// The address that it listens on. The port does not count.
    pub address: SocketAddr,
    /// The ports that it may take.
    pub ports: RangeInclusive<u16>,
    /// Whom it admits, and what it proves to peers.
    pub access: Access,
    /// Its regions.
    pub regions: Weak<dyn Regions>,
    /// The NPU whose links it uses, if its settings name one.
    pub npu_index: Option<u32>,
    /// Whether it uses device IPC with the processes of this host.
    pub uses_ipc: bool,
    /// How long a peer's port is given to answer.
    pub connect_timeout: Duration,
}

struct HixlTransport {
    shared: Arc<Shared>,
    link: Link,
}

/// What an engine's two transports have in common.
struct Shared {
    engine: EngineInfo,
    owner: Owner,
    ascend: &'static Ascend,
    hixl: &'static Hixl,
    /// Where sessions are taken.
    port: u16,
    /// The context of the thread that started the engine, if it had one.
    starting_context: Option<Context>,
    /// The context of the first region on an NPU, which must be the named NPU if one is named.
    region_context: OnceLock<Context>,
    threads: Threads,
    /// By link, and the peer's instance id.
    queues: Mutex<HashMap<(Link, u64), Arc<Queue>>>,
    /// The regions that peers have named with a fencing token.
    segments: Mutex<Vec<Weak<Region>>>,
    /// The bytes served, by link and direction.
    served_lens: [[AtomicU64; 2]; 2],
    is_paused: AtomicBool,
}

/// The engine's NPU, to which this thread is bound.
struct Bound {
    binding: Binding,
    npu: Npu,
}

/// The transports, the faster first. If HIXL is missing there are none, and it says why.
pub fn start(engine: EngineInfo, workers: &Arc<Workers>) -> Vec<Arc<dyn Transport>> {
    let Ok(ascend) = Ascend::load() else { return Vec::new() };
    let starting_context = ascend.current_context();
    let opened = load().map_err(unsupported).and_then(|hixl| {
        Ok((hixl, Listener::bind(engine.address, engine.ports.clone(), engine.instance)?))
    });
    let (hixl, listener) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            let has_npu = starting_context.is_some() || engine.npu_index.is_some();
            log::log!(
                if has_npu { Level::Warn } else { Level::Info },
                "NPU memory goes to other hosts through host memory, which is slower: {error}"
            );
            return Vec::new();
        }
    };
    let shared = Arc::new(Shared {
        engine,
        owner: Owner::this_process(),
        ascend,
        hixl,
        port: listener.port,
        starting_context,
        region_context: OnceLock::new(),
        threads: Threads::default(),
        queues: Mutex::default(),
        segments: Mutex::default(),
        served_lens: Default::default(),
        is_paused: AtomicBool::new(false),
    });
    let (target, refusals) = (shared.clone(), Throttle::default());
    let serve = move |channel| {
        let shared = target.clone();
        let serve = async move |thread: &_| session::serve(&shared, thread, channel).await;
        if let Err(error) = target.threads.spawn(serve) {
            refusals.warn(format_args!("turned an NPU's session away: {error}"));
        }
        std::future::ready(())
    };
    channel::serve_on(workers, listener, (SERVICE, shared.engine.access.clone()), serve);
    let transport = |link| Arc::new(HixlTransport { shared: shared.clone(), link }) as _;
    [Link::Hccs, Link::Roce].map(transport).into()
}

/// Why this machine has no HIXL, if it has none.
pub fn obstacle() -> Option<&'static str> {
    load().err()
}

fn load() -> Result<&'static Hixl, &'static str> {
    static HIXL: OnceLock<Result<Hixl, &str>> = OnceLock::new();
    let load = || {
        // SAFETY: the library's initialisers ask nothing of the program that loads it.
        let library = unsafe { Library::new(LIBRARY_NAME) };
        let library = library.or(Err("libcann_hixl.so is missing; it comes with CANN 9.1"))?;
        Hixl::find_in(library).ok_or("HIXL is older than that of CANN 9.1")
    };
    HIXL.get_or_init(load).as_ref().map_err(|&cause| cause)
}

impl Shared {
    fn regions(&self) -> Result<Arc<dyn Regions>> {
        self.engine.regions.upgrade().ok_or_else(|| unsupported("the engine is closed"))
    }

    /// Gives this thread the context of the engine's NPU permanently.
    fn bind(&self) -> Result<Bound> {
        let named = self.engine.npu_index.map(|device| Context { device, handle: 0 });
        let context = self.region_context.get().copied().or(named).or(self.starting_context);
        let none =
            || unsupported("the engine has no NPU").with_hint("give an NPU's index as its device");
        let binding = self.ascend.bind(context.ok_or_else(none)?)?;
        Ok(Bound { npu: Npu::find(self.ascend, &binding, self.engine.uses_ipc)?, binding })
    }

    /// The regions of the bound NPU that `link` takes.
    fn device_regions(&self, link: Link, binding: &Binding) -> Result<Vec<Arc<Region>>> {
        let mut regions = self.regions()?.device_regions();
        regions.retain(|it| {
            it.memory() == Memory::Device(binding.device) && !it.in_flight().is_closed()
        });
        virtual_memory::retain_lasting(&self.ascend.acl, &mut regions);
        regions.retain(|it| link != Link::Hccs || it.span().start.is_multiple_of(HUGE_PAGE_LEN));
        Ok(regions)
    }
}

impl Transport for HixlTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new(match self.link {
            Link::Hccs => "HCCS",
            Link::Roce => "the NPU's RoCE port",
        });
        capabilities.device_reach = DeviceReach::Exclusive;
        capabilities.notices_peer_exit = false;
        capabilities
    }

    /// HIXL gets the region only when a session opens.
    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        _: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        let Shared { engine, ascend, region_context, .. } = &*self.shared;
        Ok(Box::new(|| {
            if let Memory::Device(index) = region.memory()
                && engine.npu_index.is_none_or(|named| named == index)
            {
                region_context.get_or_init(|| ascend.context(index));
            }
        }))
    }

    /// Each client and server holds the in-flight guards of its regions, and is dropped once its
    /// thread sees one of them closed.
    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        if region.check_drained().is_err() {
            self.shared.threads.wake_all();
        }
        Ok(())
    }

    fn fence(&self, words: Span) -> Result<(), Fault> {
        self.shared.threads.check_fenced(words)
    }

    fn describe(&self, descriptor: &mut Descriptor, _: &DescriptorRequest<'_>) {
        descriptor.set(VERSIONS_KEY, [SERVICE.version]);
        descriptor.set(PORT_KEY, self.shared.port);
    }

    /// The lane opens a session only when it is [prepared](Lane::prepare) for a transfer.
    fn connect<'a>(
        &'a self,
        Peer { descriptor, data_address, .. }: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async {
            let Some((instance, address)) = descriptor.instance().zip(*data_address) else {
                return Ok(None);
            };
            let port = descriptor.get(PORT_KEY).and_then(|it| it.as_u64()?.try_into().ok());
            let address = match port
                .filter(|_| descriptor.has_version(VERSIONS_KEY, SERVICE.version.into()))
            {
                _ if instance == self.shared.engine.instance => return Ok(None),
                Some(port) => SocketAddr::new(address.ip(), port),
                // One warning is enough for the two links.
                None if self.link == Link::Hccs => return Ok(None),
                None => {
                    let cause = "the peer lacks HIXL, has it off, or runs another release";
                    return Err(LaneError::unsupported(unsupported(cause)));
                }
            };
            let queue = Queue::find(&self.shared, Target { link: self.link, instance, address });
            let lane =
                lane::HixlLane::new(self.shared.clone(), queue.map_err(LaneError::unavailable)?);
            Ok(Some(Box::new(lane) as Box<dyn Lane>))
        })
    }

    fn set_paused(&self, is_paused: bool) {
        if self.shared.is_paused.swap(is_paused, Relaxed) != is_paused {
            self.shared.threads.wake_all();
        }
    }

    fn close(&self) -> Result<(), Fault> {
        self.shared.threads.close()
    }

    fn served_len(&self, direction: Direction) -> u64 {
        self.shared.served_lens[self.link as usize][direction as usize].load(Relaxed)
    }
}
