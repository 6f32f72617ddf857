//! What one transfer is to do, and by when.

use super::{
    Path,
    completion::{Completion, Outcome},
};
use crate::{
    Block, Direction, Error, ErrorKind, Result, config::TIMEOUT_MAX, node::Node,
    progress::Progress, runtime, traffic::Sample,
};
use kvferry_core::{
    address::{FencingToken, Span, overlap, total_len},
    batch::{Batch, Failure},
};
use std::{
    fmt, mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering},
    },
    task::Waker,
    time::{Duration, Instant},
};

/// What a transfer is bound by, besides the engine's settings.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// It fails unless this holds throughout.
    pub fencing_token: Option<FencingToken>,
    /// It fails once no transfer to its peer has made progress for this long.
    pub patience: Duration,
    /// Whether local memory that a lane cannot reach is copied, instead of refused.
    pub may_stage: bool,
}

impl Terms {
    pub(crate) const USUAL: Self =
        Self { fencing_token: None, patience: Duration::MAX, may_stage: false };
    pub(crate) const STAGED: Self = Self { may_stage: true, ..Self::USUAL };
}

pub(crate) struct Job {
    pub(super) peer: Arc<str>,
    pub(super) direction: Direction,
    pub(crate) blocks: Vec<Block>,
    pub(crate) fencing_token: Option<FencingToken>,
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
    pub(super) progress: Progress,
    /// How long it may take in all.
    timeout: Duration,
    /// How long it may go without progress.
    stall_max: Duration,
    /// The same, where the progress of any transfer to the peer counts.
    patience: Duration,
    /// That progress, once it has a lane.
    peers_progress: OnceLock<Arc<Progress>>,
}

impl Job {
    /// # Safety
    /// The blocks must be as [`Engine::submit`](crate::Engine::submit) requires, until the job has
    /// an outcome.
    pub(crate) unsafe fn new(
        peer: &str,
        direction: Direction,
        blocks: Vec<Block>,
        Terms { fencing_token, patience, may_stage }: Terms,
        node: &Node,
    ) -> Result<Self> {
        let len = total_len(&blocks).map_err(Error::invalid)?;
        let (timeout, stall_max) = match node.config.timeout {
            set if node.config.is_timeout_set() => {
                let timeout = set + Duration::from_nanos(len);
                (timeout, timeout)
            }
            default => (TIMEOUT_MAX, default),
        };
        let completion = Completion::new(Batch::new(&blocks, timeout));
        Ok(Self {
            peer: peer.into(),
            direction,
            has_device_memory: node.registry.devices.have_any(&node.registry, &blocks),
            blocks,
            fencing_token,
            may_stage,
            len,
            completion,
            paths: AtomicU8::new(0),
            retry_count: AtomicU64::new(0),
            is_counted: AtomicBool::new(false),
            progress: Progress::default(),
            timeout,
            stall_max,
            patience: patience.min(stall_max),
            peers_progress: OnceLock::new(),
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
                    latency: self.started().elapsed(),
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

    /// For a peer in this process, whose ranges may be the job's own. No order of copying would be
    /// right for all such batches.
    pub(super) fn check_no_overlap(&self) -> Result<()> {
        let sorted = |span: fn(&Block) -> Span| {
            let moving = self.blocks.iter().filter(|block| block.local.0 != block.remote.0);
            let mut spans: Vec<_> = moving.map(span).collect();
            spans.sort_unstable_by_key(|span| span.start);
            spans
        };
        if overlap(&sorted(|it| it.local_span()), &sorted(|it| it.remote_span())) {
            let cause = "the peer is in this process, and the source overlaps the destination";
            return Err(Error::invalid(cause).with_hint("copy the source first"));
        }
        Ok(())
    }

    pub(super) fn started(&self) -> Instant {
        self.progress.start
    }

    /// Has the progress of its peer count towards its patience.
    pub(super) fn follow(&self, peers_progress: &Arc<Progress>) {
        if self.patience < self.stall_max {
            _ = self.peers_progress.set(peers_progress.clone());
        }
    }

    /// When it fails, unless it makes progress first.
    pub(crate) fn deadline(&self) -> Instant {
        let own = self.progress.latest();
        let stall_end = match self.peers_progress.get() {
            Some(peers) => (own + self.stall_max).min(own.max(peers.latest()) + self.patience),
            None => own + self.patience,
        };
        stall_end.min(self.started() + self.timeout)
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.deadline() <= Instant::now()
    }

    /// The output of `work`, unless the job ends first.
    pub(super) async fn while_running<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        runtime::with_moving_deadline(|waker| self.enforce_deadline(waker), work).await
    }

    /// The same while it waits for a lane, when the progress of the jobs before it counts as its own.
    pub(super) async fn while_queued<T>(
        &self,
        latest_progress: impl Fn() -> Option<Instant>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut has_waited = false;
        let goes_on = |waker: &_| {
            if mem::replace(&mut has_waited, true) {
                latest_progress().inspect(|&time| self.progress.note(time));
            }
            self.enforce_deadline(waker)
        };
        runtime::with_moving_deadline(goes_on, work).await
    }

    /// Gives the deadline if the job is still running. `carrier` is woken when it fails.
    fn enforce_deadline(&self, carrier: &Waker) -> Option<Instant> {
        let (now, deadline) = (Instant::now(), self.deadline());
        if !self.completion.is_running(now - self.started(), carrier) {
            return None;
        }
        if deadline <= now {
            let cause = format!("timed out, having made no progress for {:.0?}", self.patience);
            self.completion.stop(Failure::Error(Error::new(ErrorKind::TimedOut, cause)));
            return None;
        }
        Some(deadline)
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
