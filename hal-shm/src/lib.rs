//! The transport between two processes of one host. They meet on a Unix socket, and pass memory
//! files over it, so they need to share neither a pid namespace nor `/dev/shm`.
//!
//! Any admitted peer gets a *ring* for each lane. It copies into or out of that, and the target
//! checks each request and makes the other copy.
//!
//! A peer of the same user also gets the target's *control block*, and may then copy alone
//! (`direct`): through a mapping of memory that the target's engine has allocated, or by
//! cross-memory where the kernel allows it. The control block's *region table* lists the target's
//! regions, each lane has a *hazard slot* in which it shows the regions that it is copying, and the
//! kernel clears the *liveness word* when the target dies.
//!
//! Read [`Shm`] first, and then `lane` and `server`.

mod control_block;
mod cross_memory;
mod direct;
mod fault;
mod file;
mod hazard;
mod lane;
mod listener;
mod liveness;
mod mapping;
mod offer;
mod peer_memory;
mod region_cache;
mod region_table;
mod ring;
mod ring_header;
mod ring_reader;
mod ring_writer;
mod server;
mod socket;
mod target;
mod writable;

#[cfg(feature = "_fuzzing")]
pub use ring_reader::fuzz;

use control_block::LANE_COUNT_MAX;
use direct::Direct;
use fault::unsupported;
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{
    BoxFuture, Capabilities, Descriptor, DescriptorRequest, Error, Fault, Lane, LaneError, Lookup,
    Memory, NicAccess, Peer, Publish, Region, RegionFile, Regions, Result, Transport, Value,
};
use kvferry_os::{
    executor::{self, Workers},
    expiry::Expiries,
    panic::Unpoisoned,
};
use lane::ShmLane;
use listener::{Folder, Listener};
use offer::{Admission, Offer};
use peer_memory::Peers;
use ring::Ring;
use ring_writer::RingWriter;
use serde::Deserialize;
use serde_json::json;
use server::Server;
use socket::{CONTROL_BLOCK_ID, Message, Socket};
use std::{
    path::PathBuf,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

/// The atomics of the files that the loom models also compile. The models supply their own `sync`.
mod sync {
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

/// The descriptor's key for an [`Offer`], and the key of a handshake that asks for a ticket.
const OFFER_KEY: &str = "same_host";

/// What the transport needs to know of its engine.
pub struct EngineInfo {
    /// A folder in which to meet the engines of other network namespaces.
    pub socket_dir: Option<PathBuf>,
    /// Whether it is in a metadata service, where another engine may take its name.
    pub is_listed: bool,
    /// How many cores it may use.
    pub core_count: usize,
    /// How long a peer's socket is given to answer.
    pub connect_timeout: Duration,
    /// Its regions.
    pub regions: Weak<dyn Regions>,
    /// Where its rings are served.
    pub workers: Arc<Workers>,
    /// Keeps its peers' writes in order, on all transports.
    pub expiries: Arc<Expiries>,
}

/// The transport. It keeps one thread, which only sleeps, so that the kernel tells of its death.
pub struct Shm {
    offer: Offer,
    folder: Option<Arc<Folder>>,
    server: Arc<Server>,
    peers: Peers,
    workers: Arc<Workers>,
    core_count: usize,
    connect_timeout: Duration,
}

impl Shm {
    /// Serves peers until the workers stop. An unusable `socket_dir` is invalid input, and any
    /// other error is the machine's.
    pub fn start(engine: EngineInfo) -> Result<Self> {
        let EngineInfo {
            socket_dir,
            is_listed,
            core_count,
            connect_timeout,
            regions,
            workers,
            expiries,
        } = engine;
        let (mut offer, server) = (Offer::new()?, Arc::new(Server::new(regions, expiries)?));
        let mut listeners = vec![Listener::in_namespace(&offer.socket_name())?];
        let mut folder = None;
        if let Some(path) = &socket_dir {
            let folder = folder.insert(Arc::new(Folder::open(path)?));
            folder.sweep(&offer.socket_prefix());
            let listener = Listener::in_folder(folder.clone(), &offer.socket_name());
            let (listener, file) = listener.map_err(|error| listener::unusable(path, &error))?;
            listeners.push(listener);
            offer.identity.file = Some(file);
        }
        for listener in listeners {
            workers.spawn(server.clone().accept_forever(listener, workers.clone()));
        }
        if is_listed {
            workers.spawn(send_heartbeats(server.clone()));
        }
        Ok(Self {
            offer,
            folder,
            server,
            peers: Peers::default(),
            workers,
            core_count,
            connect_timeout,
        })
    }

    /// Whether the engine of `peer` has this transport.
    pub fn is_offered_by(peer: &Descriptor) -> bool {
        peer.get(OFFER_KEY).is_some()
    }

    fn connect_to(&self, offer: &Offer) -> Result<Socket, Fault> {
        listener::connect(&offer.socket_name(), &offer.identity, self.folder.as_deref())
    }

    async fn open(&self, peer: &Peer, offer: &Offer) -> Result<ShmLane, LaneError> {
        offer.check_against(&self.offer).map_err(LaneError::unsupported)?;
        let reply = peer.control.handshake(Lookup::Never, json!({OFFER_KEY: "ticket"})).await?;
        let admission = Admission::deserialize(reply.body).map_err(Error::malformed);
        let admission = admission.map_err(LaneError::unsupported)?;
        let lane = executor::within(self.connect_timeout, self.enter(offer, admission)).await;
        lane.unwrap_or(Err(unsupported("the peer's socket is silent")))
            .map_err(LaneError::unsupported)
    }

    async fn enter(&self, offer: &Offer, admission: Admission) -> Result<ShmLane, Fault> {
        let turned_away =
            |_| unsupported("the peer has turned its socket's connection away; see its log");
        let socket = self.connect_to(offer)?;
        socket.send(Message::Ticket(admission.ticket), None).map_err(turned_away)?;
        let (ring, lane_index) = match socket.receive_file().await.map_err(turned_away)? {
            (Message::Welcome { receipt, lane_index }, Some(file))
                if receipt == admission.receipt && lane_index < LANE_COUNT_MAX =>
            {
                (Ring::map(file)?, lane_index)
            }
            _ => return Err(unsupported("the process on the peer's socket is not the peer")),
        };
        let mut direct = None;
        // Not even root may trust a control block that another user writes.
        if let Some(pid) = socket.same_user_pid {
            socket.send(Message::File(CONTROL_BLOCK_ID), None)?;
            if let (_, Some(file)) = socket.receive_file().await? {
                let memory = self.peers.attach(offer, &file)?;
                memory.try_cross_memory(pid, lane_index);
                direct = Some(Direct::new(memory, lane_index));
            }
        }
        let ring = RingWriter::new(ring, self.server.writable.clone());
        Ok(ShmLane::new((socket, ring, direct), self.workers.clone(), self.core_count))
    }
}

/// Shows peers that this process runs. A frozen engine takes direct copies all the same, but cannot
/// learn that another has taken its name.
async fn send_heartbeats(server: Arc<Server>) {
    loop {
        server.target.beat();
        executor::sleep(direct::HEARTBEAT_PERIOD).await;
    }
}

impl Transport for Shm {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("the same-host path");
        capabilities.has_low_latency = true;
        capabilities
    }

    unsafe fn share(
        &self,
        span: Span,
        huge_page_len: Option<u64>,
    ) -> Result<Option<(RegionFile, Box<dyn Send + Sync>)>> {
        // SAFETY: the caller gives a whole mapping of its own, which nothing uses yet.
        let file = Arc::new(unsafe { file::map_over(span, huge_page_len) }?);
        Ok(Some((self.server.target.add_file(&file, span.start), Box::new(file))))
    }

    /// With more regions than the region table holds, peers are sent to the ring for good.
    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        _: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        // The engine's own memory is known to be writable.
        if region.file().is_none() {
            self.server.writable.forget();
        }
        Ok(Box::new(|| {
            // A process cannot copy another's device memory.
            if region.memory() == Memory::Host {
                self.server.target.list(region);
            }
        }))
    }

    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        self.server.target.unlist(region.span().start)
    }

    /// Busy until the last direct write under the old values is over, or its process is dead.
    fn fence(&self, words: Span) -> Result<(), Fault> {
        drop(self.server.fenced_copies.write().unpoisoned());
        self.server.target.check_fenced(words)
    }

    fn describe(&self, descriptor: &mut Descriptor, _: &DescriptorRequest<'_>) {
        descriptor.set(OFFER_KEY, json!(self.offer));
    }

    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async move {
            let offer = peer.descriptor.get(OFFER_KEY).and_then(|it| Offer::deserialize(it).ok());
            let Some(offer) = offer.filter(|it| it.shares_host_with(&self.offer)) else {
                return Ok(None);
            };
            Ok(Some(Box::new(self.open(peer, &offer).await?) as Box<dyn Lane>))
        })
    }

    fn accept<'a>(&'a self, handshake: &'a Value) -> Option<BoxFuture<'a, Result<Value>>> {
        handshake.get(OFFER_KEY)?;
        Some(Box::pin(async { self.server.tickets.issue().map(|admission| json!(admission)) }))
    }

    fn set_paused(&self, is_paused: bool) {
        self.server.target.set_paused(is_paused);
    }

    fn close(&self) -> Result<(), Fault> {
        self.server.target.close()
    }

    fn shut_down(&self) {
        self.server.shut_down();
    }

    fn served_len(&self, direction: Direction) -> u64 {
        let by_rings = self.server.served_lens[direction as usize].load(Ordering::Relaxed);
        by_rings.wrapping_add(self.server.target.served(direction))
    }

    fn obstacle(&self, peer: &Descriptor) -> Option<String> {
        let Ok(offer) = Offer::deserialize(peer.get(OFFER_KEY)?) else {
            return Some("the peer has another version of it; run one release at both ends".into());
        };
        let connect = |()| self.connect_to(&offer);
        offer
            .check_against(&self.offer)
            .and_then(connect)
            .err()
            .map(|it| Error::from(it).to_string())
    }
}
