//! A transport whose lanes leave the moving of bytes to the test.

use kvferry_core::address::Span;
use kvferry_hal::{
    BoxFuture, Capabilities, Control, Descriptor, DescriptorRequest, Fault, Lane, LaneError,
    LaneLimits, Lookup, NicAccess, Op, OwnedOp, Path, Peer, Publish, Region, Reply, Result, Step,
    TransferContext, Transport, Value, Wait,
};
use std::{
    sync::{Arc, Mutex, Weak},
    task::Waker,
};

/// What lies under a mock lane.
pub trait Medium: Send + Sync + 'static {
    /// Moves the bytes of one of `ops`, and gives its position. If none can move yet, `waker` is
    /// called when one can.
    fn move_one(&self, ops: &[OwnedOp], waker: &Waker) -> Option<usize>;

    /// A lane is dropped with `op`. This is the last moment at which it may touch local memory.
    fn abandon(&self, op: OwnedOp, transfer: &Weak<dyn TransferContext>);
}

/// It reaches every peer, and serves none.
pub struct MockTransport {
    name: &'static str,
    limits: LaneLimits,
    medium: Arc<dyn Medium>,
    published: Mutex<Vec<Span>>,
}

struct MockLane {
    name: &'static str,
    limits: LaneLimits,
    medium: Arc<dyn Medium>,
    ops: Vec<OwnedOp>,
    transfer: Option<(Weak<dyn TransferContext>, Waker)>,
}

/// The control port of a peer that has none.
struct NoControl;

/// A peer for mock transports to connect to.
pub fn peer(name: &str) -> Peer {
    Peer::new(name.into(), Descriptor::default(), Arc::new(NoControl))
}

impl MockTransport {
    /// Its lanes report their path as `name`, and panic if they are given more than `limits`.
    pub fn new(name: &'static str, limits: LaneLimits, medium: Arc<dyn Medium>) -> Self {
        Self { name, limits, medium, published: Mutex::default() }
    }

    /// The regions that were ever published to peers.
    pub fn published(&self) -> Vec<Span> {
        self.published.lock().unwrap().clone()
    }
}

impl Transport for MockTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(self.name)
    }

    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        _: Option<&NicAccess>,
    ) -> Result<Publish<'a>> {
        Ok(Box::new(|| self.published.lock().unwrap().push(region.span())))
    }

    fn unregister(&self, _: &Region) -> Result<(), Fault> {
        Ok(())
    }

    fn fence(&self, _: Span) -> Result<(), Fault> {
        Ok(())
    }

    fn describe(&self, _: &mut Descriptor, _: &DescriptorRequest<'_>) {}

    fn connect<'a>(
        &'a self,
        _: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        let Self { name, limits, .. } = *self;
        let lane =
            MockLane { name, limits, medium: self.medium.clone(), ops: Vec::new(), transfer: None };
        Box::pin(async { Ok(Some(Box::new(lane) as _)) })
    }

    fn set_paused(&self, _: bool) {}

    fn close(&self) -> Result<(), Fault> {
        Ok(())
    }
}

impl Lane for MockLane {
    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, waker: &Waker) {
        assert!(self.ops.is_empty(), "a transfer begins on a lane that has another's operations");
        self.transfer = Some((Arc::downgrade(transfer), waker.clone()));
    }

    fn limits(&self) -> LaneLimits {
        self.limits
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        let (op, LaneLimits { slice, op_count_max }) = (op.into_owned(Vec::new()), self.limits);
        let len: u64 = op.blocks.iter().map(|block| block.len).sum();
        assert!((1..=slice.len_max).contains(&len), "an operation of {len} bytes");
        assert!(op.blocks.len() <= slice.piece_count_max && self.ops.len() < op_count_max);
        self.ops.push(op);
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        let (_, waker) = self.transfer.as_ref().expect("a lane is polled after `begin`");
        if self.ops.is_empty() {
            return Ok(Step::Idle);
        }
        Ok(match self.medium.move_one(&self.ops, waker) {
            Some(at) => Step::Completed(self.ops.remove(at).id, Path::Other(self.name)),
            None => Step::Blocked(Wait::NOTHING),
        })
    }

    fn is_reusable(&self) -> bool {
        self.ops.is_empty()
    }

    fn parallelism(&self, len: u64, _: u64) -> u64 {
        len.div_ceil(self.limits.slice.len_max)
    }
}

impl Drop for MockLane {
    fn drop(&mut self) {
        if let Some((transfer, _)) = &self.transfer {
            self.ops.drain(..).for_each(|op| self.medium.abandon(op, transfer));
        }
    }
}

impl Control for NoControl {
    fn address(&self) -> (&str, u16) {
        ("", 0)
    }

    fn describe(&self, _: Lookup, _: Option<u64>) -> BoxFuture<'_, Result<Reply<Descriptor>>> {
        unreachable!("a mock transport asks its peers nothing")
    }

    fn handshake(&self, _: Lookup, _: Value) -> BoxFuture<'_, Result<Reply<Value>>> {
        unreachable!("a mock transport asks its peers nothing")
    }
}
