//! What one transfer is to do and by when, as its drivers and its owner share it.

use super::{
    completion::{Completion, Outcome},
    prepared::PreparedTransfer,
};
use crate::traffic::{Sample, TrafficTable};
use kvferry_core::{
    address::{FencingToken, RemoteSpan, Span, overlap},
    batch::{Batch, Failure},
    blocks::BlockList,
    slice::Pieces,
    transfer::Timeouts,
};
use kvferry_hal::{Error, ErrorKind, Result, TransferContext};
use kvferry_os::{
    executor,
    sync::{Instant, Mutex, Unpoisoned},
};
use std::{
    fmt, mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

/// The most blocks of a pattern that are written out, to look for an overlap among them.
const WRITTEN_OUT_COUNT_MAX: u64 = 1 << 22;

pub(crate) struct TransferState {
    pub(super) prepared: PreparedTransfer,
    has_device_memory: bool,
    pub(super) completion: Completion<Error>,
    retry_count: AtomicU64,
    /// Whether the engine's traffic table counts it. The lock is held while it is being added.
    is_recorded: Mutex<bool>,
    timeouts: Timeouts,
    pub(super) progress: Progress,
    /// The progress of all transfers to the peer, once this one has a connection.
    peer_progress: OnceLock<Arc<Progress>>,
}

/// When something last made progress, or else when this was made.
pub(super) struct Progress {
    pub(super) start: Instant,
    /// Nanoseconds after `start`.
    latest: AtomicU64,
}

impl TransferState {
    /// `timeouts` are the limits for a transfer of this length.
    ///
    /// # Safety
    /// Until the transfer has an outcome, the blocks' local ranges must be valid to read for a
    /// write, and valid to write, with no reference to them in use, for a read.
    pub(crate) unsafe fn new(
        prepared: PreparedTransfer,
        has_device_memory: bool,
        mut timeouts: Timeouts,
    ) -> Self {
        timeouts.peer_stall = timeouts.peer_stall.min(prepared.options.stall_timeout);
        let batch = Batch::new(prepared.blocks(), timeouts.total);
        let batch = if prepared.notification.is_some() { batch.with_notification() } else { batch };
        Self {
            prepared,
            has_device_memory,
            completion: Completion::new(batch),
            retry_count: AtomicU64::new(0),
            is_recorded: Mutex::new(false),
            timeouts,
            progress: Progress::default(),
            peer_progress: OnceLock::new(),
        }
    }

    /// Adds the transfer, which has ended, to the engine's `traffic`, unless it is there already.
    pub(super) fn record(&self, traffic: &TrafficTable, has_succeeded: bool) {
        let mut is_recorded = self.is_recorded.lock().unpoisoned();
        if !mem::replace(&mut *is_recorded, true) && self.byte_count() > 0 {
            traffic.add(Sample {
                peer: &self.prepared.peer,
                path: self.completion.path(),
                direction: self.prepared.direction,
                byte_count: has_succeeded.then_some(self.byte_count()),
                retry_count: self.retry_count.load(Relaxed),
                latency: self.elapsed(),
            });
        }
    }

    /// Fails if local and remote ranges overlap, as they can when the peer is in this process. No
    /// order of copying would be right for all such batches.
    pub(super) fn check_no_overlap(&self) -> Result<()> {
        let have_overlap = |pairs: &mut dyn Iterator<Item = (Span, RemoteSpan)>| {
            let (mut ours, mut theirs): (Vec<_>, Vec<_>) =
                pairs.map(|it| (it.0, it.1.for_peer())).unzip();
            ours.sort_unstable_by_key(|span| span.start);
            theirs.sort_unstable_by_key(|span| span.start);
            overlap(&ours, &theirs)
        };
        let (blocks, pieces) = (self.blocks(), Pieces::of(self.blocks()));
        if pieces.is_pattern() && !have_overlap(&mut blocks.extents()) {
            return Ok(());
        } else if pieces.is_pattern() && blocks.count() > WRITTEN_OUT_COUNT_MAX {
            let cause = format!("a copy within one cache has over {WRITTEN_OUT_COUNT_MAX} blocks");
            return Err(Error::invalid(cause).with_hint("move fewer pages at once"));
        }
        let moving = pieces.filter(|block| block.local.0 != block.remote.0);
        if have_overlap(&mut moving.map(|block| (block.local_span(), block.remote_span()))) {
            let cause = "the peer is in this process, and the source overlaps the destination";
            return Err(Error::invalid(cause).with_hint("copy the source first"));
        }
        Ok(())
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.progress.start.elapsed()
    }

    /// Has the progress of other transfers to the peer count for this one.
    pub(super) fn follow(&self, peer_progress: &Arc<Progress>) {
        if self.timeouts.peer_stall < self.timeouts.own_stall {
            _ = self.peer_progress.set(peer_progress.clone());
        }
    }

    /// How long after its start the transfer fails, unless it makes progress first.
    fn deadline(&self) -> Duration {
        let since_start =
            |it: &Arc<Progress>| it.latest().saturating_duration_since(self.progress.start);
        let peer_progress = self.peer_progress.get().map_or(Duration::ZERO, since_start);
        self.timeouts.deadline(self.progress.latest_offset(), peer_progress)
    }

    /// The output of `work`, unless the transfer ends first.
    pub(super) async fn while_running<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        executor::with_moving_deadline(|waker| self.enforce_deadline(waker), work).await
    }

    /// As `while_running`, for the wait for a connection. The progress of the transfers ahead in
    /// the queue then counts as this one's own.
    pub(super) async fn while_queued<T>(
        &self,
        latest_progress: impl Fn() -> Option<Instant>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut has_waited = false;
        let goes_on = |waker: &_| {
            if mem::replace(&mut has_waited, true)
                && let Some(time) = latest_progress()
            {
                self.progress.note(time);
            }
            self.enforce_deadline(waker)
        };
        executor::with_moving_deadline(goes_on, work).await
    }

    /// Gives the deadline if the transfer is still running. `driver` is woken when it fails.
    fn enforce_deadline(&self, driver: &Waker) -> Option<Instant> {
        let (now, deadline) = (self.elapsed(), self.deadline());
        if !self.completion.is_running(now, driver) {
            return None;
        }
        if deadline <= now {
            let stall = self.timeouts.peer_stall;
            let cause = format!("timed out, having made no progress for {stall:.0?}");
            self.completion.stop(Failure::Error(Error::new(ErrorKind::TimedOut, cause)));
            return None;
        }
        Some(self.progress.start + deadline)
    }

    pub(super) fn explain(&self, outcome: Outcome<Error>) -> Result<()> {
        outcome.map_err(|failure| {
            let error = match failure {
                Failure::Error(error) => error,
                Failure::TimedOut if let Some(timeout) = self.prepared.options.timeout => {
                    Error::new(ErrorKind::TimedOut, format!("timed out after {timeout:.1?}"))
                }
                Failure::TimedOut => Error::timed_out(self.timeouts.total),
                Failure::Cancelled => {
                    Error::new(ErrorKind::Cancelled, "it was cancelled, or the engine was closed")
                }
            };
            error.during(self)
        })
    }
}

impl TransferContext for TransferState {
    fn blocks(&self) -> BlockList<'_> {
        self.prepared.blocks()
    }

    fn byte_count(&self) -> u64 {
        self.prepared.byte_count()
    }

    fn fencing_token(&self) -> Option<FencingToken> {
        self.prepared.options.fencing_token
    }

    fn may_stage(&self) -> bool {
        self.prepared.options.may_stage
    }

    fn has_device_memory(&self) -> bool {
        self.has_device_memory
    }

    fn time_left(&self) -> Duration {
        self.deadline().saturating_sub(self.elapsed())
    }

    fn note_retries(&self, op_count: usize) {
        self.retry_count.fetch_add(op_count as u64, Relaxed);
    }

    fn hold(&self) -> bool {
        self.completion.hold()
    }

    fn release(&self) {
        self.completion.release();
    }
}

impl fmt::Display for TransferState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.prepared.fmt(f)
    }
}

impl Default for Progress {
    fn default() -> Self {
        Self { start: Instant::now(), latest: AtomicU64::new(0) }
    }
}

impl Progress {
    pub(super) fn note(&self, time: Instant) {
        let nanos = time.saturating_duration_since(self.start).as_nanos();
        self.latest.fetch_max(nanos.try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub(super) fn latest(&self) -> Instant {
        self.start + self.latest_offset()
    }

    fn latest_offset(&self) -> Duration {
        Duration::from_nanos(self.latest.load(Relaxed))
    }
}
