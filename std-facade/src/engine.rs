//! The engine: putting its parts together, its public calls, and closing it.

use crate::{
    backends::{self, Backends, Context, Extensions},
    config::{Config, TIMEOUT_MAX},
    connector::PeerConnector,
    control, control_server,
    discovery::{Directory, Discovery},
    inbox::Notification,
    memory::{self, Buffer, Heap, Origin, Placement, Purpose, Registry},
    node::{Identity, Node},
    ports::Ports,
    traffic::{Stats, Traffic},
    transfer::{Drivers, Initiator, PreparedTransfer, Transfer, TransferOptions, TransferState},
};
use kvferry_core::{
    address::{Block, Direction, LocalAddr, RemoteAddr, Span},
    host::HostName,
    metadata::Metadata,
    text::unquote,
};
use kvferry_hal::{
    Descriptor, Error, ErrorKind, Lookup, Memory, Path, Region, Regions, Result, Transport,
};
use kvferry_os::{
    executor::{self, Callers, Detach, Workers, run_detached},
    process::Owner,
};
use std::{
    fmt, mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// With two workers, one can stay with a busy connection while the other listens.
const WORKER_COUNT_MIN: usize = 2;
const WORKER_COUNT_MAX: usize = 8;
/// A transfer within both limits takes some microseconds on a transport of low latency.
const BRIEF_LEN_MAX: u64 = 64 << 10;
const BRIEF_BLOCK_COUNT_MAX: u64 = 64;
const HEAP_SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Serves this process's registered memory to peers, and reads and writes theirs.
///
/// A peer is named by its [`Engine::name`], and may be kvferry or Mooncake. Any number of threads
/// can share one engine. It does not survive a fork: in the child, `close` does nothing and
/// every other call that can fail does.
pub struct Engine {
    parts: Arc<Parts>,
}

pub(crate) struct Parts {
    owner: Owner,
    pub(crate) node: Arc<Node>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) initiator: Initiator,
    pub(crate) backends: Backends,
    discovery: Arc<Discovery>,
    workers: Arc<Workers>,
    /// [`Config::is_rdma_optional`], which is too slow to work out for every transfer.
    is_rdma_optional: bool,
}

impl Parts {
    fn start(mut config: Config, extensions: Extensions) -> Result<Self> {
        if config.timeout.is_zero() {
            return Err(Error::invalid("the timeout must be above zero"));
        }
        config.timeout = config.timeout.min(TIMEOUT_MAX);
        config.connect_timeout = config.connect_timeout.min(TIMEOUT_MAX);

        let callers = Callers::new(config.interrupt)?;
        // The text is left out of the error, since a URL may hold a password.
        let metadata = Metadata::parse(unquote(&config.metadata)).map_err(|error| {
            Error::invalid(format!("the metadata server is malformed: {error}"))
        })?;
        let (Ports { identity, control, data }, directory) = match metadata {
            Metadata::PeerToPeer => (callers.block_on(Ports::open_addressed(&config))?, None),
            Metadata::Service(url) => {
                let ports = callers.block_on(Ports::open_listed(&config))?;
                let directory = Directory::new(url, &config, &ports.identity)?;
                (ports, Some(directory))
            }
        };
        let core_count = thread::available_parallelism().map_or(1, usize::from);
        let workers = Workers::start(core_count.clamp(WORKER_COUNT_MIN, WORKER_COUNT_MAX));
        let workers =
            Arc::new(workers.map_err(|e| Error::os(ErrorKind::Exhausted, "no threads", e))?);
        let (registry, data_port) = (Arc::<Registry>::default(), data.port);
        let regions = Arc::downgrade(&registry);
        let context = Context {
            config: &config,
            identity: &identity,
            workers: &workers,
            regions,
            core_count,
        };
        // Nothing may fail after this, since only `close` ends the tasks that keep the
        // workers alive.
        let (transports, backends) = backends::start(&context, data, extensions)?;
        log::info!("engine {:?} is up, with its data port at {data_port}", identity.name);

        let transports = Arc::new(transports);
        registry.attach(transports.clone());
        let placement =
            Placement { huge_page_len: config.huge_page_len, nodes: backends.near_nodes() };
        let heap = Arc::new(Heap::new(registry.clone(), placement));
        workers.spawn(sweep_forever(heap.clone()));
        let node = Arc::new(Node::new(config, identity, registry, transports));
        control_server::start(node.clone(), control, &workers);
        let discovery = Arc::new(Discovery::new(node.clone(), workers.clone(), directory));
        let connector = Box::new(PeerConnector(discovery.clone()));
        let drivers = Drivers::start(workers.clone(), connector, core_count, node.config.timeout);
        let initiator = Initiator::new(drivers, callers, node.config.interrupt);
        Ok(Self {
            owner: Owner::this_process(),
            is_rdma_optional: node.config.is_rdma_optional(),
            node,
            heap,
            initiator,
            backends,
            discovery,
            workers,
        })
    }
}

async fn sweep_forever(heap: Arc<Heap>) {
    loop {
        executor::sleep(HEAP_SWEEP_PERIOD).await;
        heap.sweep();
    }
}

impl Engine {
    /// Opens the engine's ports, starts its threads, and lists it in its metadata service if it has
    /// one.
    pub fn start(config: Config) -> Result<Self> {
        Self::start_with(config, Extensions::default())
    }

    /// As [`start`](Self::start), with transports or a kind of device of the program's own.
    pub fn start_with(config: Config, extensions: Extensions) -> Result<Self> {
        let operation = format!("start the engine {:?}", config.name);
        let start = || {
            let engine = Self { parts: Parts::start(config, extensions)?.into() };
            engine.parts.discovery.publish(&engine.parts.initiator.callers)?;
            Ok(engine)
        };
        start().map_err(|error: Error| error.during(operation))
    }

    /// What peers call it: `host:port`, or with a metadata service the name that it was given.
    pub fn name(&self) -> &str {
        &self.parts.node.identity.name
    }

    /// The settings that it runs with.
    pub fn config(&self) -> &Config {
        &self.parts.node.config
    }

    /// Its control port.
    pub fn port(&self) -> u16 {
        self.parts.node.identity.control_port
    }

    /// The host that it gives its peers.
    #[doc(hidden)]
    pub fn host(&self) -> &str {
        let Identity { name, host, .. } = &self.parts.node.identity;
        if host.is_empty() { HostName::parse(name).map_or("", |it| it.host) } else { host }
    }

    /// Its RDMA NICs, and the bytes that it has under way on each.
    #[doc(hidden)]
    pub fn nic_loads(&self) -> Vec<(String, u64)> {
        self.parts.backends.nic_loads()
    }

    /// How many bytes it has moved.
    pub fn stats(&self) -> Stats {
        let Parts { owner, node, initiator, .. } = &*self.parts;
        // A forked child may have inherited a lock that is held, and lacks same-host peers' counts.
        let stats = |()| initiator.drivers.traffic.stats(|it| node.transports.served_len(it));
        owner.check().map(stats).unwrap_or_default()
    }

    /// The transfers that it has started and that have ended, by peer, path and direction.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.parts
            .owner
            .check()
            .map(|()| self.parts.initiator.drivers.traffic.rows())
            .unwrap_or_default()
    }

    /// Lets peers read and write `regions`: all of them, or on an error none. A peer's block must
    /// lie inside one region. The memory may be a GPU's or an NPU's, here and in every transfer.
    ///
    /// # Safety
    /// Until [`unregister`](Engine::unregister) or [`close`](Engine::close) has succeeded, a
    /// region's memory must not be freed. Peers may write it at any time, so hold no reference to
    /// a part that they may be writing.
    pub unsafe fn register(&self, regions: &[Span]) -> Result<()> {
        // SAFETY: the caller keeps the memory until it is unregistered or the engine is closed.
        unsafe { self.register_at(regions, "*") }
    }

    /// As [`register`](Engine::register), with Mooncake's `location`, such as `npu:0`.
    ///
    /// # Safety
    /// As for [`register`](Engine::register).
    #[doc(hidden)]
    pub unsafe fn register_at(&self, spans: &[Span], location: &str) -> Result<()> {
        let register = |Parts { node, .. }: &Parts| {
            let region = |&span: &Span| {
                let staging = node.transports.staging.as_ref();
                let memory = staging.map_or(Ok(Memory::Host), |it| it.memory_of(span, location))?;
                // SAFETY: the caller keeps the memory until `unregister` or `close` has drained it.
                Ok(unsafe { Region::new(span, memory) })
            };
            node.registry.register(spans.iter().map(region).collect::<Result<_>>()?, Origin::Caller)
        };
        self.change_regions(register).map_err(|error| error.during("register memory"))
    }

    /// Withdraws the regions that start at `starts`. After success no peer reads or writes them:
    /// transfers under way are cut off. An unknown address is an error, but does not keep the
    /// other regions registered.
    ///
    /// A peer of this host that is frozen in the middle of a copy, or while it maps device memory,
    /// cannot be cut off. Then this fails with [`ErrorKind::TimedOut`]: keep the memory, and call
    /// it again.
    pub fn unregister(&self, starts: &[LocalAddr]) -> Result<()> {
        let unregister = |Parts { node, .. }: &Parts| {
            node.registry.unregister(starts, Origin::Caller, node.config.timeout)
        };
        self.change_regions(unregister).map_err(|error| error.during("unregister memory"))
    }

    /// Fails if a transport needs local memory to be registered, and some of `spans` is host memory
    /// that is not.
    #[doc(hidden)]
    pub fn check_local(&self, spans: impl Iterator<Item = Span> + Clone) -> Result<()> {
        let registry = &self.open_parts()?.node.registry;
        if self.parts.is_rdma_optional {
            return Ok(());
        }
        // The device's library is asked only if some span is not registered.
        registry.check_local(&mut spans.clone()).or_else(|_| {
            let on_host: Vec<_> =
                spans.filter(|it| !self.is_on_device(LocalAddr(it.start))).collect();
            registry.check_local(&mut on_host.into_iter())
        })
    }

    /// Whether `address` is in the memory of a device that the engine can reach.
    #[doc(hidden)]
    pub fn is_on_device(&self, address: LocalAddr) -> bool {
        self.parts.node.transports.staging.as_ref().is_some_and(|it| it.locate(address).is_some())
    }

    /// Allocates registered memory, and takes its pages at once. Fails with
    /// [`ErrorKind::Exhausted`] if the host or the process's cgroup has too few left.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let buffer = self.change_regions(|it| Buffer::allocate(&it.heap, len, Purpose::Buffer));
        buffer.map_err(|error| error.during(format!("allocate {len} bytes")))
    }

    /// Fills `destination` from the peer's memory at `source`. Over RDMA that takes one more copy,
    /// unless `destination` is registered.
    pub fn read(
        &self,
        peer: &str,
        source: RemoteAddr,
        destination: &mut [u8],
    ) -> Result<Option<Path>> {
        let len = destination.len() as u64;
        let block = Block { local: LocalAddr::of(destination.as_mut_ptr()), remote: source, len };
        // SAFETY: `destination` is borrowed mutably for the whole call.
        unsafe {
            self.transfer_with(TransferOptions::STAGED, peer, Direction::Read, vec![block], None)
        }
    }

    /// Copies `source` into the peer's memory at `destination`. Over RDMA that takes one more copy,
    /// unless `source` is registered.
    pub fn write(
        &self,
        peer: &str,
        source: &[u8],
        destination: RemoteAddr,
    ) -> Result<Option<Path>> {
        let len = source.len() as u64;
        let block = Block { local: LocalAddr::of(source.as_ptr()), remote: destination, len };
        // SAFETY: `source` is borrowed for the whole call, and a write only reads it.
        unsafe {
            self.transfer_with(TransferOptions::STAGED, peer, Direction::Write, vec![block], None)
        }
    }

    /// Moves `blocks`, in no particular order. Success means that every byte is in the
    /// destination's memory; after an error the destination is undefined. Only RDMA needs the local
    /// memory to be registered. Returns the path that they took. With no bytes to move there is
    /// none, and the peer is not contacted.
    ///
    /// # Safety
    /// During the call, the local ranges must be valid to read for a write. For a read they must be
    /// valid to write, with no reference to them in use.
    pub unsafe fn transfer(
        &self,
        peer: &str,
        direction: Direction,
        blocks: impl Into<Vec<Block>>,
    ) -> Result<Option<Path>> {
        // SAFETY: the caller keeps the local ranges valid for the whole call.
        unsafe { self.transfer_with(TransferOptions::USUAL, peer, direction, blocks.into(), None) }
    }

    /// As [`transfer`](Engine::transfer), with `options`. `tick` is as for [`Transfer::wait_with`].
    ///
    /// # Safety
    /// As for [`transfer`](Engine::transfer).
    #[doc(hidden)]
    pub unsafe fn transfer_with(
        &self,
        options: TransferOptions,
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
        tick: Option<&mut dyn FnMut() -> bool>,
    ) -> Result<Option<Path>> {
        let prepared = PreparedTransfer::new(peer, direction, blocks)?.with_options(options);
        // SAFETY: `run` returns only once the transfer has an outcome.
        self.parts.initiator.run(unsafe { self.state_of(prepared) }?, tick)
    }

    /// Moves what is `prepared`, as [`transfer`](Engine::transfer) would.
    ///
    /// # Safety
    /// As for `transfer`. The local memory of a transfer of pages is the tensors of its cache.
    pub unsafe fn run(&self, prepared: &PreparedTransfer) -> Result<Option<Path>> {
        // SAFETY: `run` returns only once the transfer has an outcome.
        self.parts.initiator.run(unsafe { self.state_of(prepared.clone()) }?, None)
    }

    /// As [`run`](Engine::run), for a caller that holds an interpreter's lock. All but a transfer
    /// of a few microseconds runs inside `detach`: to hand the lock over would take longer.
    ///
    /// # Safety
    /// As for `run`.
    #[doc(hidden)]
    pub unsafe fn run_attached(
        &self,
        prepared: PreparedTransfer,
        detach: Detach<'_>,
    ) -> Result<Option<Path>> {
        if prepared.byte_count() > BRIEF_LEN_MAX
            || prepared.blocks().count() > BRIEF_BLOCK_COUNT_MAX
        {
            // SAFETY: the caller keeps the local ranges valid for the whole call.
            return run_detached(detach, || unsafe { self.run(&prepared) });
        }
        // SAFETY: `run_briefly` returns only once the transfer has an outcome.
        self.parts.initiator.run_briefly(unsafe { self.state_of(prepared) }?, detach)
    }

    /// Starts what is `prepared` in the background.
    ///
    /// # Safety
    /// As for [`run`](Engine::run), until the result has an outcome or is dropped.
    pub unsafe fn spawn(&self, prepared: &PreparedTransfer) -> Result<Transfer> {
        // SAFETY: a `Transfer` has an outcome by the time its drop returns.
        let state = unsafe { self.state_of(prepared.clone()) }?;
        self.parts.initiator.spawn(state).map_err(|error| error.during(prepared))
    }

    /// Starts a [`transfer`](Engine::transfer) in the background.
    ///
    /// ```
    /// use kvferry::{Block, Config, Direction, Engine, LocalAddr, RemoteAddr, Span};
    ///
    /// let (computed, mut cache) = (*b"abcd", *b"....");
    /// let (here, there) = (LocalAddr::of(computed.as_ptr()), LocalAddr::of(cache.as_mut_ptr()));
    /// let decode = Engine::start(Config::new("127.0.0.1")?)?;
    /// // SAFETY: `cache` outlives the engine, and is left alone until it is unregistered.
    /// unsafe { decode.register(&[Span::new(there.0, 4)]) }?;
    ///
    /// let prefill = Engine::start(Config::new("127.0.0.1")?)?;
    /// let block = |from, to| Block {
    ///     local: LocalAddr(here.0 + from),
    ///     remote: RemoteAddr(there.0 + to),
    ///     len: 2,
    /// };
    /// let blocks = [block(0, 2), block(2, 0)];
    /// // SAFETY: `computed` outlives the transfer.
    /// unsafe { prefill.submit(decode.name(), Direction::Write, blocks) }?.wait()?;
    ///
    /// decode.unregister(&[there])?;
    /// assert_eq!(&cache, b"cdab");
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for `transfer`, until the result has an outcome or is dropped.
    pub unsafe fn submit(
        &self,
        peer: &str,
        direction: Direction,
        blocks: impl Into<Vec<Block>>,
    ) -> Result<Transfer> {
        // SAFETY: the caller keeps the local ranges valid until the outcome or the drop.
        unsafe { self.submit_with(TransferOptions::USUAL, peer, direction, blocks.into()) }
    }

    /// # Safety
    /// As for [`submit`](Engine::submit).
    #[doc(hidden)]
    pub unsafe fn submit_with(
        &self,
        options: TransferOptions,
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
    ) -> Result<Transfer> {
        let prepared = PreparedTransfer::new(peer, direction, blocks)?.with_options(options);
        // SAFETY: the caller keeps the local ranges valid until the outcome or the drop.
        unsafe { self.spawn(&prepared) }
    }

    /// Makes sure that a connection to the peer is open, so that the next transfer starts at once.
    /// Transfers connect by themselves when they must.
    pub fn connect(&self, peer: &str) -> Result<()> {
        self.ask("connect to", peer, self.connecting(peer))
    }

    /// [`connect`](Engine::connect), for the caller's own executor and deadline.
    #[doc(hidden)]
    pub async fn connecting(&self, peer: &str) -> Result<()> {
        let Parts { initiator, discovery, node, .. } = &**self.open_parts()?;
        if !initiator.drivers.connect(peer).await? {
            // Transfers are still opening the peer's connections. One more would be of no use
            // afterwards, so this only checks that the peer can be described.
            discovery.reach(peer, Lookup::Recent, |to| control::describe(&node.config, to)).await?;
        }
        Ok(())
    }

    /// The host and port that peers dial, or nothing if it has no one host.
    #[doc(hidden)]
    pub fn control_address(&self) -> String {
        let Identity { host, control_port, .. } = &self.parts.node.identity;
        HostName::parse(host).map(|it| it.with_port(*control_port).to_string()).unwrap_or_default()
    }

    /// Checks that the peer answers.
    pub fn probe(&self, peer: &str) -> Result<()> {
        let probe = |to| control::probe(self.config(), to);
        self.ask("probe", peer, self.parts.discovery.reach(peer, Lookup::Recent, probe))
    }

    /// Adds to the peer's [`notifications`](Engine::notifications). Success means that it is there.
    pub fn notify(&self, peer: &str, name: &str, message: &str) -> Result<()> {
        let notify = |to| control::notify(self.config(), to, name, message);
        self.ask("notify", peer, self.parts.discovery.reach(peer, Lookup::Recent, notify))
    }

    /// Takes the notifications that have come since the last call, the earliest first.
    pub fn notifications(&self) -> Result<Vec<Notification>> {
        self.open_parts().map(|it| it.node.inbox.take()).map_err(|e| e.during("take notifications"))
    }

    /// Ready once there are [`notifications`](Engine::notifications) to take, or the engine is
    /// closed. It takes none itself, so to drop it loses nothing. It runs on any runtime.
    pub fn notified(&self) -> impl Future<Output = ()> + Send + use<> {
        let inbox = self.open_parts().ok().map(|parts| parts.node.inbox.clone());
        async move {
            if let Some(inbox) = inbox {
                inbox.filled().await;
            }
        }
    }

    /// As [`notifications`](Engine::notifications), after waiting up to `timeout` for the first.
    pub fn wait_for_notifications(&self, timeout: Duration) -> Result<Vec<Notification>> {
        let first = async {
            loop {
                match self.notifications() {
                    Ok(taken) if taken.is_empty() => self.notified().await,
                    result => return result,
                }
            }
        };
        let timed = async {
            executor::within(timeout.min(TIMEOUT_MAX), first)
                .await
                .unwrap_or_else(|| self.notifications())
        };
        // A set of its own: in the engine's `Callers`, this long wait would count as another busy
        // caller, and keep the transfers' threads from spinning.
        Callers::new(self.config().interrupt)?.block_on(timed)
    }

    /// Where the earliest of the peer's regions starts, if it has any.
    pub fn first_region(&self, peer: &str) -> Result<Option<RemoteAddr>> {
        Ok(self.describe(peer)?.first_buffer())
    }

    /// Closes the ports, cuts off all peers, cancels the transfers under way and ends the workers.
    /// After success no peer reaches any region. It fails as [`unregister`](Engine::unregister)
    /// does, with all the rest done. Dropping the engine does the same, but can only log that.
    pub fn close(&self) -> Result<()> {
        let Parts { owner, node, initiator, discovery, workers, .. } = &*self.parts;
        if owner.check().is_err() {
            return Ok(());
        }
        let (transports, deadline) = (&node.transports, Instant::now() + node.config.timeout);
        initiator.callers.close();
        node.inbox.close();
        // Copies that are under way have until the end of this call.
        let _ = transports.close();
        if let Some(staging) = &transports.staging {
            // Only the workers can revoke what peers have mapped. A failure shows again below.
            let _ = memory::drain(deadline, || staging.close());
        }
        // Before the port is freed: later, a record with this port could be another engine's.
        discovery.withdraw();
        workers.stop();
        initiator.drivers.close();
        transports.all().for_each(Transport::shut_down);
        discovery.close();
        let drained = memory::drain(deadline, || transports.close().and(node.registry.close_all()));
        drained.map_err(|error| error.during(format!("close the engine {:?}", self.name())))
    }

    /// Fails once the engine is closed, and in a forked child.
    pub(crate) fn open_parts(&self) -> Result<&Arc<Parts>> {
        self.parts.owner.check()?;
        if self.parts.initiator.callers.is_closed() {
            return Err(Error::new(ErrorKind::Closed, "the engine is closed"));
        }
        Ok(&self.parts)
    }

    /// Runs `change`, and then publishes the regions if they have changed.
    pub(crate) fn change_regions<T>(&self, change: impl FnOnce(&Parts) -> Result<T>) -> Result<T> {
        let parts = self.open_parts()?;
        let revision = || parts.node.registry.revision_and_count().0;
        let before = revision();
        let result = change(parts);
        if revision() != before {
            parts.discovery.flush(&parts.initiator.callers);
        }
        result
    }

    pub(crate) fn find_peer(&self, peer: &str) -> Result<kvferry_hal::Peer> {
        let discovery = &self.parts.discovery;
        let describe = |contact| crate::connector::describe_peer(discovery, peer, contact);
        self.ask("look up", peer, discovery.reach(peer, Lookup::Latest, describe))
    }

    pub(crate) fn describe(&self, peer: &str) -> Result<Descriptor> {
        Ok(self.find_peer(peer)?.descriptor)
    }

    /// # Safety
    /// As for [`TransferState::new`].
    unsafe fn state_of(&self, mut prepared: PreparedTransfer) -> Result<TransferState> {
        let Node { config, transports, .. } =
            &*self.open_parts().map_err(|e| e.during(&prepared))?.node;
        prepared.options.may_stage |= self.parts.is_rdma_optional;
        let has_device_memory =
            transports.staging.as_ref().is_some_and(|it| it.has_device_memory(prepared.blocks()));
        let timeouts = config.timeouts(prepared.byte_count(), prepared.options.timeout);
        // SAFETY: the caller keeps the local ranges valid until the transfer has an outcome.
        Ok(unsafe { TransferState::new(prepared, has_device_memory, timeouts) })
    }

    /// Runs a request to `peer` on this thread, within the timeout.
    fn ask<T>(&self, verb: &str, peer: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.config().timeout;
        let timed = executor::try_within(timeout, work);
        let result = self.open_parts().and_then(|it| it.initiator.callers.block_on(timed));
        result.map_err(|error| error.during(format!("{verb} {peer:?}")))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        match self.parts.owner.check() {
            Ok(()) if self.parts.initiator.callers.is_closed() => {}
            Ok(()) => self.close().unwrap_or_else(|error| log::error!("{error}")),
            Err(_) => mem::forget(self.parts.clone()),
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({:?})", self.name())
    }
}
