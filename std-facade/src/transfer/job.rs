//! What one transfer is to do, and by when.

use super::{
    Path,
    completion::{Completion, Outcome},
};
use crate::{Block, Direction, Error, ErrorKind, Result, node::Node, runtime, traffic::Sample};
use kvferry_core::{
    address::{Permit, total_len},
    batch::{Batch, Failure},
};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

/// What a transfer is bound by, besides the engine's settings.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// It fails unless this holds throughout.
    pub permit: Option<Permit>,
    /// It takes no longer than this.
    pub patience: Duration,
    /// Whether local memory that a lane cannot reach is copied, instead of refused.
    pub may_stage: bool,
}

impl Terms {
    pub(crate) const USUAL: Self = Self { permit: None, patience: Duration::MAX, may_stage: false };
    pub(crate) const STAGED: Self = Self { may_stage: true, ..Self::USUAL };
}

pub(crate) struct Job {
    pub(super) peer: Arc<str>,
    pub(super) direction: Direction,
    pub(crate) blocks: Vec<Block>,
    pub(crate) permit: Option<Permit>,
    #[cfg_attr(not(feature = "rdma"), expect(dead_code))]
    pub(crate) may_stage: bool,
    /// Whether any of its local memory is a device's.
    #[cfg_attr(not(feature = "_device"), expect(dead_code))]
    pub(crate) has_device_memory: bool,
    pub(super) len: u64,
    pub(super) completion: Completion<Error>,
    /// A bit for each path that was taken.
    paths: AtomicU8,
    retry_count: AtomicU64,
    is_counted: AtomicBool,
    started: Instant,
    timeout: Duration,
}

impl Job {
    /// # Safety
    /// The blocks must be as [`Engine::submit`](crate::Engine::submit) requires, until the job has
    /// an outcome.
    pub(crate) unsafe fn new(
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
        Terms { permit, patience, may_stage }: Terms,
        node: &Node,
    ) -> Result<Self> {
        let len = total_len(&blocks).map_err(Error::invalid)?;
        let timeout = patience.min(node.config.timeout + Duration::from_nanos(len));
        let completion = Completion::new(Batch::new(&blocks, timeout));
        Ok(Self {
            peer: peer.into(),
            direction,
            has_device_memory: node.registry.devices.have_any(&node.registry, &blocks),
            blocks,
            permit,
            may_stage,
            len,
            completion,
            paths: AtomicU8::new(0),
            retry_count: AtomicU64::new(0),
            is_counted: AtomicBool::new(false),
            started: Instant::now(),
            timeout,
        })
    }

    /// To be called before the slice completes, whose lock then orders this too.
    pub(super) fn note(&self, path: Path) {
        self.paths.fetch_or(1 << path as u8, Ordering::Relaxed);
    }

    /// Likewise.
    pub(super) fn note_retries(&self, slice_count: usize) {
        if slice_count > 0 {
            self.retry_count.fetch_add(slice_count as u64, Ordering::Relaxed);
        }
    }

    /// Adds it to the engine's traffic, if it has ended. Whoever may have ended it calls this.
    pub(super) fn count(&self, node: &Node) {
        if let Some(outcome) = self.completion.outcome(None).filter(|_| self.len > 0) {
            node.traffic.add(|| {
                (!self.is_counted.swap(true, Ordering::Relaxed)).then(|| Sample {
                    peer: &self.peer,
                    path: self.path(),
                    direction: self.direction,
                    byte_count: outcome.ok().map(|()| self.len),
                    retry_count: self.retry_count.load(Ordering::Relaxed),
                    latency: self.started.elapsed(),
                })
            });
        }
    }

    pub(super) fn path(&self) -> Option<Path> {
        let paths = self.paths.load(Ordering::Relaxed);
        Path::SLOWEST_FIRST.into_iter().find(|&path| paths & (1 << path as u8) > 0)
    }

    /// Names a transfer in an error.
    pub(crate) fn operation(peer: &str, direction: Direction) -> String {
        match direction {
            Direction::Read => format!("read from {peer:?}"),
            Direction::Write => format!("write to {peer:?}"),
        }
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.started.elapsed() >= self.timeout
    }

    /// The output of `work`, unless the job ends first. Its deadline is enforced here.
    pub(super) async fn while_running<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let is_running = |waker: &_| self.completion.is_running(self.started.elapsed(), waker);
        runtime::as_long_as(self.started + self.timeout, is_running, work).await
    }

    pub(super) fn explain(&self, outcome: Outcome<Error>) -> Result<()> {
        outcome.map_err(|failure| {
            let error = match failure {
                Failure::Error(error) => error,
                Failure::TimedOut => Error::timed_out(self.timeout),
                Failure::Cancelled => {
                    Error::new(ErrorKind::Cancelled, "it was cancelled, or the engine was closed")
                }
            };
            error.during(self)
        })
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Self::operation(&self.peer, self.direction))
    }
}
