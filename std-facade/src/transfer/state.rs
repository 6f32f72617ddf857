//! What one transfer is to do and by when, as its drivers and its owner share it.

use super::completion::{Completion, Outcome};
use crate::traffic::{Sample, TrafficTable};
use kvferry_core::{
    address::{Block, Direction, FencingToken, Span, overlap, total_len},
    batch::{Batch, Failure},
    transfer::Timeouts,
};
use kvferry_hal::{Error, ErrorKind, Path, Result, TransferContext};
use kvferry_os::{executor, sync::Instant};
use std::{
    fmt, mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

/// What a caller may choose for one transfer.
#[derive(Clone, Copy, Debug)]
pub struct TransferOptions {
    /// The transfer fails unless this token stays current.
    pub fencing_token: Option<FencingToken>,
    /// The transfer fails once no transfer to its peer has made progress for this long.
    pub stall_timeout: Duration,
    /// Whether local memory that a transport cannot use is copied, instead of refused.
    pub may_stage: bool,
}

impl TransferOptions {
    pub(crate) const USUAL: Self =
        Self { fencing_token: None, stall_timeout: Duration::MAX, may_stage: false };
    pub(crate) const STAGED: Self = Self { may_stage: true, ..Self::USUAL };
}

pub(crate) struct TransferState {
    pub(super) peer: Arc<str>,
    pub(super) direction: Direction,
    pub(super) blocks: Vec<Block>,
    pub(super) options: TransferOptions,
    has_device_memory: bool,
    pub(super) len: u64,
    pub(super) completion: Completion<Error>,
    retry_count: AtomicU64,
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

/// Names a transfer in an error.
pub(crate) fn operation(peer: &str, direction: Direction) -> String {
    match direction {
        Direction::Read => format!("read from {peer:?}"),
        Direction::Write => format!("write to {peer:?}"),
    }
}

impl TransferState {
    /// `timeouts` gives the engine's limits for a transfer of some length.
    ///
    /// # Safety
    /// Until the transfer has an outcome, the blocks' local ranges must be valid to read for a
    /// write, and valid to write, with no reference to them in use, for a read.
    pub(crate) unsafe fn new(
        (peer, direction): (&str, Direction),
        (blocks, has_device_memory): (Vec<Block>, bool),
        options: TransferOptions,
        timeouts: impl FnOnce(u64) -> Timeouts,
    ) -> Result<Self> {
        let len = total_len(&blocks).map_err(Error::invalid)?;
        let mut timeouts = timeouts(len);
        timeouts.peer_stall = timeouts.peer_stall.min(options.stall_timeout);
        Ok(Self {
            peer: peer.into(),
            direction,
            completion: Completion::new(Batch::new(&blocks, timeouts.total)),
            blocks,
            options,
            has_device_memory,
            len,
            retry_count: AtomicU64::new(0),
            timeouts,
            progress: Progress::default(),
            peer_progress: OnceLock::new(),
        })
    }

    /// Adds the transfer, which has ended, to the engine's `traffic`. Gives the path that it took.
    pub(super) fn record(&self, traffic: &TrafficTable, has_succeeded: bool) -> Option<Path> {
        let path = self.completion.path();
        if self.len > 0 {
            traffic.add(Sample {
                peer: &self.peer,
                path,
                direction: self.direction,
                byte_count: has_succeeded.then_some(self.len),
                retry_count: self.retry_count.load(Relaxed),
                latency: self.elapsed(),
            });
        }
        path
    }

    /// Fails if local and remote ranges overlap, as they can when the peer is in this process. No
    /// order of copying would be right for all such batches.
    pub(super) fn check_no_overlap(&self) -> Result<()> {
        let sorted = |span: fn(&Block) -> Span| {
            let moving = self.blocks.iter().filter(|block| block.local.0 != block.remote.0);
            let mut spans: Vec<_> = moving.map(span).collect();
            spans.sort_unstable_by_key(|span| span.start);
            spans
        };
        if overlap(&sorted(|it| it.local_span()), &sorted(|it| it.remote_span().for_peer())) {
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
    fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    fn fencing_token(&self) -> Option<FencingToken> {
        self.options.fencing_token
    }

    fn may_stage(&self) -> bool {
        self.options.may_stage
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
        f.write_str(&operation(&self.peer, self.direction))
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
