//! The engine's public face.

mod ports;
mod start;

use crate::{
    Block, Buffer, Config, Direction, Error, ErrorKind, LocalAddr, Notification, Path, RemoteAddr,
    Result, Span, Stats, Traffic, Transfer,
    control::{Identity, client},
    discovery::{self, Currency, Publisher},
    memory::{self, Holder},
    node::Node,
    runtime,
    transfer::{Job, Terms},
};
use kvferry_core::host::HostName;
use std::{fmt, sync::Arc, time::Instant};

/// Serves this process's registered memory to peers, and reads and writes theirs.
///
/// A peer is named by its [`Engine::name`], and may be kvferry or Mooncake. Any number of threads
/// can share one engine. It does not survive a fork: in the child, `close` does nothing and
/// every other call that can fail does.
pub struct Engine {
    node: Arc<Node>,
}

impl Engine {
    /// Opens the engine's ports, starts its threads, and lists it in its metadata service if it has
    /// one.
    pub fn start(config: Config) -> Result<Self> {
        let operation = format!("start the engine {:?}", config.name);
        let engine = start::start(config).map(|node| Self { node });
        let listed = engine.and_then(|engine| Publisher::start(&engine.node).map(|()| engine));
        listed.map_err(|error| error.during(operation))
    }

    /// What peers call it: `host:port`, or with a metadata service the name that it was given.
    pub fn name(&self) -> &str {
        &self.node.identity.name
    }

    /// The settings that it runs with.
    pub fn config(&self) -> &Config {
        &self.node.config
    }

    /// Its control port.
    pub fn port(&self) -> u16 {
        self.node.identity.control_port
    }

    /// The host that it gives its peers.
    #[doc(hidden)]
    pub fn host(&self) -> &str {
        let Identity { name, data_host, .. } = &self.node.identity;
        if data_host.is_empty() {
            HostName::parse(name).map_or("", |it| it.host)
        } else {
            data_host
        }
    }

    /// Its RDMA NICs, and the bytes that it has under way on each.
    #[doc(hidden)]
    pub fn nic_loads(&self) -> Vec<(String, u64)> {
        self.node.fabric.loads()
    }

    /// How many bytes it has moved.
    pub fn stats(&self) -> Stats {
        // A forked child has no mapping of the counts of same-host peers.
        let is_ours = self.node.owner.check().is_ok();
        let taken = |direction| if is_ours { self.node.same_host.served(direction) } else { 0 };
        self.node.counters.snapshot(taken)
    }

    /// The transfers that it has started and that have ended, by peer, path and direction. One in
    /// the background is counted a moment after it has an outcome.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.node.owner.check().map(|()| self.node.traffic.rows()).unwrap_or_default()
    }

    /// Lets peers read and write `regions`: all of them, or on an error none. A peer's block must
    /// lie inside one region. The memory may be a GPU's or an NPU's, here and in every transfer.
    ///
    /// # Safety
    /// Until [`unregister`](Engine::unregister) or [`close`](Engine::close) has succeeded, a
    /// region's memory must not be freed. Peers may write it at any time, so hold no reference to
    /// a part that they may be writing.
    pub unsafe fn register(&self, regions: &[Span]) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.register_at(regions, "*") }
    }

    /// `location` is Mooncake's, such as `npu:0`.
    ///
    /// # Safety
    /// As for [`register`](Engine::register).
    #[doc(hidden)]
    pub unsafe fn register_at(&self, spans: &[Span], location: &str) -> Result<()> {
        let register = |Node { registry, .. }: &Node| {
            let regions = spans.iter().map(|&span| registry.devices.region(span, location));
            // SAFETY: the caller's duty is the same.
            unsafe { registry.register(regions.collect::<Result<_>>()?, Holder::Caller) }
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
        let unregister =
            |node: &Node| node.registry.unregister(starts, Holder::Caller, node.config.timeout);
        self.change_regions(unregister).map_err(|error| error.during("unregister memory"))
    }

    /// Fails if this engine has RDMA, and some of `spans` is host memory that is not registered.
    #[doc(hidden)]
    pub fn check_local(&self, spans: impl Iterator<Item = Span> + Clone) -> Result<()> {
        let fabric = &self.node()?.fabric;
        // The driver is asked only if the NICs lack some.
        fabric.check_local(spans.clone()).or_else(|_| {
            let on_host: Vec<_> =
                spans.filter(|it| !self.is_on_device(LocalAddr(it.start))).collect();
            fabric.check_local(on_host.into_iter())
        })
    }

    /// Whether the engine knows `address` for a device's.
    #[doc(hidden)]
    pub fn is_on_device(&self, address: LocalAddr) -> bool {
        self.node.registry.devices.locate(address.0).is_some()
    }

    /// Allocates registered memory, and takes its pages at once. Fails with
    /// [`ErrorKind::Exhausted`] if the host or the process's cgroup has too few left.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let buffer = self.change_regions(|node| Buffer::allocate(&node.heap, len));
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
        unsafe { self.transfer_under(Terms::STAGED, peer, Direction::Read, vec![block], None) }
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
        unsafe { self.transfer_under(Terms::STAGED, peer, Direction::Write, vec![block], None) }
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
        // SAFETY: the caller's duty is the same.
        unsafe { self.transfer_under(Terms::USUAL, peer, direction, blocks.into(), None) }
    }

    /// `tick` is as for [`Transfer::wait_with`].
    ///
    /// # Safety
    /// As for [`transfer`](Engine::transfer).
    #[doc(hidden)]
    pub unsafe fn transfer_under(
        &self,
        terms: Terms,
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
        tick: Option<&mut dyn FnMut() -> bool>,
    ) -> Result<Option<Path>> {
        // SAFETY: `run` returns only once the job has an outcome.
        let job = unsafe { self.job(peer, direction, blocks, terms) };
        Transfer::run(&self.node, job.map_err(|e| e.during(Job::operation(peer, direction)))?, tick)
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
        // SAFETY: the caller's duty is the same.
        unsafe { self.submit_under(Terms::USUAL, peer, direction, blocks.into()) }
    }

    /// # Safety
    /// As for [`submit`](Engine::submit).
    #[doc(hidden)]
    pub unsafe fn submit_under(
        &self,
        terms: Terms,
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
    ) -> Result<Transfer> {
        // SAFETY: a `Transfer` has an outcome by the time its drop returns.
        let job = unsafe { self.job(peer, direction, blocks, terms) };
        let transfer = job.and_then(|job| Transfer::spawn(&self.node, job));
        transfer.map_err(|error| error.during(Job::operation(peer, direction)))
    }

    /// Makes sure that a connection to the peer is open, so that the next transfer starts at once.
    /// Transfers connect by themselves when they must.
    pub fn connect(&self, peer: &str) -> Result<()> {
        self.ask("connect to", peer, crate::transfer::connect(&self.node, peer))
    }

    /// [`connect`](Engine::connect), for the caller's own executor and deadline.
    #[doc(hidden)]
    pub async fn connecting(&self, peer: &str) -> Result<()> {
        crate::transfer::connect(self.node()?, peer).await
    }

    /// The host and port that peers dial, or nothing if it has no one host.
    #[doc(hidden)]
    pub fn control_address(&self) -> String {
        match (&*self.node.identity.data_host, self.node.identity.control_port) {
            ("", _) => String::new(),
            (host, port) if host.contains(':') => format!("[{host}]:{port}"),
            (host, port) => format!("{host}:{port}"),
        }
    }

    /// Checks that the peer answers.
    pub fn probe(&self, peer: &str) -> Result<()> {
        let probe = |to| client::probe(&self.node.config, to);
        self.ask("probe", peer, discovery::reach(&self.node, peer, Currency::Recent, probe))
    }

    /// Adds to the peer's [`notifications`](Engine::notifications). Success means that it is there.
    pub fn notify(&self, peer: &str, name: &str, message: &str) -> Result<()> {
        let notify = |to| client::notify(&self.node.config, to, name, message);
        self.ask("notify", peer, discovery::reach(&self.node, peer, Currency::Recent, notify))
    }

    /// Takes the notifications that have come since the last call, the earliest first.
    pub fn notifications(&self) -> Result<Vec<Notification>> {
        self.node().map(|node| node.inbox.take()).map_err(|e| e.during("take notifications"))
    }

    /// Where the earliest of the peer's regions starts, if it has any.
    pub fn first_region(&self, peer: &str) -> Result<Option<RemoteAddr>> {
        let describe = |to| client::describe(&self.node.config, to);
        let lookup = discovery::reach(&self.node, peer, Currency::Latest, describe);
        Ok(self.ask("look up", peer, lookup)?.0.first_buffer())
    }

    /// Closes the ports, cuts off all peers, cancels the transfers under way and ends the workers.
    /// After success no peer reaches any region. It fails as [`unregister`](Engine::unregister)
    /// does, with all the rest done. Dropping the engine does the same, but can only log that.
    pub fn close(&self) -> Result<()> {
        let Node { owner, callers, same_host, directory, workers, pool, config, .. } = &*self.node;
        if owner.check().is_err() {
            return Ok(());
        }
        let deadline = Instant::now() + config.timeout;
        callers.close();
        // Copies that are under way have until the end of this call.
        let _ = same_host.close();
        // While the workers can still recall what peers have borrowed.
        let devices_drained = self.node.registry.close_devices(deadline);
        // While the port is still ours, a record that names it cannot be a successor's.
        directory.iter().for_each(|directory| directory.publisher.withdraw());
        workers.stop();
        pool.close();
        self.node.fabric.close();
        self.node.registry.devices.close();
        directory.iter().for_each(|directory| directory.close());
        let drained = memory::drain(deadline, || same_host.close()).and(devices_drained);
        drained.map_err(|error| error.during(format!("close the engine {:?}", self.name())))
    }

    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        self.node.owner.check()?;
        if self.node.callers.is_closed() {
            return Err(Error::new(ErrorKind::Closed, "the engine is closed"));
        }
        Ok(&self.node)
    }

    pub(crate) fn change_regions<T>(&self, change: impl FnOnce(&Node) -> Result<T>) -> Result<T> {
        let node = self.node()?;
        let (before, _) = node.registry.revision_and_count();
        let result = change(node);
        if node.registry.revision_and_count().0 != before {
            Publisher::flush(node);
        }
        result
    }

    /// # Safety
    /// As for [`Job::new`].
    unsafe fn job(
        &self,
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
        terms: Terms,
    ) -> Result<Job> {
        // SAFETY: the caller's duty is the same.
        unsafe { Job::new(peer, direction, blocks, terms, self.node()?) }
    }

    pub(crate) fn ask<T>(
        &self,
        verb: &str,
        peer: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let timeout = self.node.config.timeout;
        let timed = async {
            runtime::within(timeout, work).await.unwrap_or_else(|| Err(Error::timed_out(timeout)))
        };
        let result = self.node().and_then(|node| node.callers.block_on(timed));
        result.map_err(|error| error.during(format!("{verb} {peer:?}")))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        match self.node.owner.check() {
            Ok(()) if self.node.callers.is_closed() => {}
            Ok(()) => self.close().unwrap_or_else(|error| log::error!("{error}")),
            Err(_) => std::mem::forget(self.node.clone()),
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({:?})", self.name())
    }
}
