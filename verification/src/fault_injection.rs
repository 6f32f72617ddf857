//! A wrapper that makes the lanes of any transport fail.

use kvferry_core::address::{Direction, Span};
use kvferry_hal::{
    BoxFuture, Capabilities, Descriptor, DescriptorRequest, Error, ErrorKind, Fault, Lane,
    LaneError, LaneLimits, NicAccess, Op, Peer, Publish, Recovery, Region, RegionFile, Result,
    Step, TransferContext, Transport, Value, Wait,
};
use std::{net::IpAddr, sync::Arc, task::Waker, time::Duration};

/// What is to go wrong on a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injection {
    /// Its operations run to their end, but the lane reports an error in place of their
    /// completions. It stays reusable.
    LostCompletions(Recovery),
    /// It fails at once, keeps its operations, and is of no more use.
    Break(Recovery),
    /// It never moves again.
    Hang,
}

/// Is asked at each connect and at each poll. A connect fails as a `Break` would, or hangs.
pub type Plan = Arc<dyn Fn() -> Option<Injection> + Send + Sync>;

/// A transport, or one of its lanes, that fails by a [`Plan`].
pub struct FaultInjector<T> {
    inner: T,
    plan: Plan,
    /// What has befallen this lane.
    injection: Option<Injection>,
}

impl<T> FaultInjector<T> {
    /// Everything but connects and polls goes to `inner` as it is.
    pub fn new(inner: T, plan: Plan) -> Self {
        Self { inner, plan, injection: None }
    }
}

fn injected(recovery: Recovery) -> LaneError {
    LaneError { error: Error::new(ErrorKind::Unreachable, "an injected fault"), recovery }
}

impl<T: Transport> Transport for FaultInjector<T> {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    unsafe fn share(
        &self,
        span: Span,
        huge_page_len: Option<u64>,
    ) -> Result<Option<(RegionFile, Box<dyn Send + Sync>)>> {
        // SAFETY: the caller gives a whole mapping of its own, which nothing uses yet.
        unsafe { self.inner.share(span, huge_page_len) }
    }

    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        nic_access: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        self.inner.register(region, nic_access)
    }

    fn unregister(&self, region: &Region) -> Result<(), Fault> {
        self.inner.unregister(region)
    }

    fn fence(&self, words: Span) -> Result<(), Fault> {
        self.inner.fence(words)
    }

    fn describe(&self, descriptor: &mut Descriptor, request: &DescriptorRequest<'_>) {
        self.inner.describe(descriptor, request);
    }

    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async {
            match (self.plan)() {
                Some(Injection::Break(recovery)) => return Err(injected(recovery)),
                Some(Injection::Hang) => std::future::pending().await,
                Some(Injection::LostCompletions(_)) | None => {}
            }
            let lane = self.inner.connect(peer).await?;
            Ok(lane.map(|lane| Box::new(FaultInjector::new(lane, self.plan.clone())) as _))
        })
    }

    fn accept<'a>(&'a self, handshake: &'a Value) -> Option<BoxFuture<'a, Result<Value>>> {
        self.inner.accept(handshake)
    }

    fn set_paused(&self, is_paused: bool) {
        self.inner.set_paused(is_paused);
    }

    fn close(&self) -> Result<(), Fault> {
        self.inner.close()
    }

    fn shut_down(&self) {
        self.inner.shut_down();
    }

    fn check_local(&self, spans: &mut dyn Iterator<Item = Span>) -> Result<(), Fault> {
        self.inner.check_local(spans)
    }

    fn served_len(&self, direction: Direction) -> u64 {
        self.inner.served_len(direction)
    }

    fn obstacle(&self, peer: &Descriptor) -> Option<String> {
        self.inner.obstacle(peer)
    }

    fn handle_peer_descriptor(&self, peer: &Descriptor, address: IpAddr) {
        self.inner.handle_peer_descriptor(peer, address);
    }
}

impl Lane for FaultInjector<Box<dyn Lane>> {
    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, waker: &Waker) {
        self.inner.begin(transfer, waker);
    }

    fn limits(&self) -> LaneLimits {
        self.inner.limits()
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        // SAFETY: the caller keeps the memory valid until we let go, and the inner lane
        // lets go first.
        unsafe { self.inner.submit(op) };
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        self.injection = self.injection.or_else(|| (self.plan)());
        match self.injection {
            None => self.inner.poll(),
            Some(Injection::Hang) => Ok(Step::Blocked(Wait::NOTHING)),
            Some(Injection::Break(recovery)) => Err(injected(recovery)),
            Some(Injection::LostCompletions(recovery)) => match self.inner.poll()? {
                Step::Completed(..) => Ok(Step::Progress),
                Step::Idle => {
                    self.injection = None;
                    Err(injected(recovery))
                }
                step => Ok(step),
            },
        }
    }

    fn is_reusable(&self) -> bool {
        self.injection.is_none() && self.inner.is_reusable()
    }

    fn is_stale(&self, idle_time: Duration) -> bool {
        self.injection.is_some() || self.inner.is_stale(idle_time)
    }

    fn keep_alive(&mut self) {
        self.inner.keep_alive();
    }

    fn parallelism(&self, len: u64, block_count: u64) -> u64 {
        self.inner.parallelism(len, block_count)
    }

    fn moved_len(&self) -> u64 {
        self.inner.moved_len()
    }
}
