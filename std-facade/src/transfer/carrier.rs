//! Moving a job's slices over lanes.
//!
//! A job's lead carrier could do it all alone. For a large job it calls helpers, each with a lane
//! of its own, and all claim slices until none is left.

use super::{
    Job, Link, dial,
    pool::{Lease, PEER_LANE_COUNT_MAX},
};
use crate::{
    Error, ErrorKind, Result,
    control::client,
    discovery::{self, Currency},
    node::Node,
    progress::PROGRESS_LEN_MIN,
    runtime,
};
use kvferry_core::{
    batch::{Failure, IN_FLIGHT_MAX, OpId},
    slice::Slice,
};
use kvferry_hal::{FaultKind, Op, Step};
use std::{
    mem,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

const CARRIER_COUNT_MAX: usize = 4;
/// With this share each, no carrier is refused a slice while some are left.
const CARRIER_TICKET_COUNT_MAX: usize = IN_FLIGHT_MAX / CARRIER_COUNT_MAX;
const COMPLETIONS_PER_TURN: u64 = 32;
/// To ask a lane how much it has moved takes a system call.
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);

/// Returns when the job has failed, or the rest of it is in the hands of helpers.
pub(super) async fn lead(node: &Arc<Node>, job: &Arc<Job>) {
    let latest_progress = || node.pool.latest_progress(&job.peer);
    let lease = match node.pool.try_lease(&job.peer, PEER_LANE_COUNT_MAX) {
        None => Box::pin(job.while_queued(latest_progress, node.pool.lease(&job.peer))).await,
        lease => lease,
    };
    let Some(mut lease) = lease else { return };
    job.follow(&lease.progress);
    // Pinned here, since each future that takes another by value copies it, and this one is large.
    let work = pin!(async {
        let opened = ensure_lane(node, &mut lease).await;
        match opened.and_then(|()| if lease.is_own { job.check_no_overlap() } else { Ok(()) }) {
            Ok(()) => {
                begin(job, &mut lease).await;
                lease.lane.iter().for_each(|lane| call_helpers(node, job, &**lane));
                carry(node, job, lease).await;
            }
            Err(error) => job.completion.stop(Failure::Error(error)),
        }
    });
    job.while_running(work).await;
}

fn call_helpers(node: &Arc<Node>, job: &Arc<Job>, lane: &dyn Link) {
    let share_count = lane.share_count(job.len, job.blocks.len() as u64);
    let carrier_count = usize::try_from(share_count)
        .unwrap_or(usize::MAX)
        .min(node.core_count)
        .min(CARRIER_COUNT_MAX);
    for _ in 1..carrier_count {
        // Other transfers to the peer count too: together they already keep as many lanes busy.
        let Some(mut lease) = node.pool.try_lease(&job.peer, carrier_count) else { return };
        let (shared, job) = (node.clone(), job.clone());
        node.workers.spawn(async move {
            // The lane is worth having even if this job is over by the time it is open.
            let opening = ensure_lane(&shared, &mut lease);
            if let Some(Ok(())) = runtime::within(shared.config.timeout, opening).await {
                begin(&job, &mut lease).await;
                job.while_running(carry(&shared, &job, lease)).await;
                job.count(&shared);
            }
        });
    }
}

/// Leaves a lane to `peer` in the pool, unless transfers to it are doing that already.
pub(crate) async fn connect(node: &Arc<Node>, peer: &str) -> Result<()> {
    match node.pool.try_lease(&peer.into(), 1) {
        Some(mut lease) => ensure_lane(node, &mut lease).await,
        None if node.pool.is_reached(peer) => Ok(()),
        // A lane of our own would be beyond the pool's limit, and of no use afterwards.
        None => {
            let describe = |to| client::describe(&node.config, to);
            discovery::reach(node, peer, Currency::Recent, describe).await.map(drop)
        }
    }
}

/// Gives `lease` a lane if it has none.
async fn ensure_lane(node: &Arc<Node>, lease: &mut Lease) -> Result<()> {
    if lease.lane.is_none() {
        // Boxed, so that the many transfers that need no new lane do not carry its state.
        let (lane, is_own) = Box::pin(dial::open_lane(node, lease.peer())).await?;
        if lane.limits().slice.piece_count_max == 1 {
            let (peer, cause) = (lease.peer(), "takes a connection for each block, which is slow");
            node.slow_peer_warning.call_once(|| log::warn!("{peer:?} {cause}; upgrade it"));
        }
        lease.adopt(lane, is_own);
    }
    Ok(())
}

async fn begin(job: &Arc<Job>, lease: &mut Lease) {
    let waker = runtime::waker().await;
    lease.lane.iter_mut().for_each(|lane| lane.begin(job, &waker));
}

async fn carry(node: &Arc<Node>, job: &Arc<Job>, lease: Lease) {
    let mut carrier = Carrier { job, lease, held: Vec::new(), has_faulted: false };
    if let Err(error) = carrier.run(node).await {
        job.completion.stop(Failure::Error(error));
    }
}

struct Carrier<'a> {
    job: &'a Arc<Job>,
    lease: Lease,
    /// The slices on the lane.
    held: Vec<(OpId, Slice)>,
    /// Whether the lane's last word was a fault.
    has_faulted: bool,
}

impl Carrier<'_> {
    async fn run(&mut self, node: &Arc<Node>) -> Result<()> {
        let Self { job, held, lease, has_faulted } = self;
        let Lease { lane: Some(lane), progress: peers_progress, .. } = lease else { return Ok(()) };
        let note_progress = |time| [&job.progress, peers_progress].map(|it| it.note(time));
        let mut sampler = Sampler { due: job.started() + SAMPLE_PERIOD, moved_len: None };
        let (mut detour_cause, mut first_choice, mut completed_count) = (None, None, 0u64);
        loop {
            let limits = lane.limits();
            while held.len() < limits.op_count_max.min(CARRIER_TICKET_COUNT_MAX)
                && let Some(claimed) = job.completion.claim(&job.blocks, limits.slice)
            {
                held.push(claimed);
                // SAFETY: it is in `held`.
                unsafe { submit(&mut **lane, job, claimed) };
            }
            if held.is_empty() {
                first_choice.into_iter().for_each(|first| *lane = first);
                return Ok(());
            }
            match lane.poll() {
                Ok(Step::Completed(op_id)) => {
                    // Told only now, since a wrong address fails on both paths.
                    if let Some(cause) = detour_cause.take() {
                        node.same_host.report_fallback(&job.peer, cause);
                    }
                    let Some(at) = held.iter().position(|held| held.0 == op_id) else { continue };
                    let (len, path) = (held.swap_remove(at).1.byte_count(), lane.path());
                    log::debug!("{job}: {len} bytes by {path}");
                    node.counters.initiated.add(job.direction, len);
                    job.note(path);
                    note_progress(Instant::now());
                    job.note_retries(lane.take_retry_count());
                    // A lane that never has to wait would otherwise outrun the deadline.
                    completed_count += 1;
                    let is_due = held.is_empty() || completed_count % COMPLETIONS_PER_TURN == 0;
                    if job.completion.complete(op_id, Ok(())) && is_due {
                        runtime::yield_now().await;
                    }
                }
                Ok(Step::Progress) => runtime::yield_now().await,
                Ok(Step::Blocked(event)) => {
                    sampler.find_progress(&**lane).map(note_progress);
                    runtime::until_either(event, sampler.due).await;
                }
                Ok(Step::Idle) => {
                    return Err(Error::new(ErrorKind::Protocol, "the lane lost a slice"));
                }
                Err(fault) => {
                    if !lane.wants_retry() {
                        let is_lasting = fault.kind == FaultKind::Unsupported;
                        let detour = lane
                            .detour()
                            .filter(|_| is_lasting || fault.kind == FaultKind::Exhausted);
                        *has_faulted = detour.is_none();
                        let detour = detour.ok_or_else(|| lane.explain(fault))?;
                        let other = Box::pin(dial::open_detour(node, &job.peer, detour)).await?;
                        first_choice = Some(mem::replace(lane, other))
                            .filter(|it| !is_lasting && it.is_reusable());
                        detour_cause = is_lasting.then_some(fault);
                        let waker = runtime::waker().await;
                        lane.begin(job, &waker);
                    }
                    job.note_retries(held.len());
                    // SAFETY: they are in `held`.
                    held.iter().for_each(|&claimed| unsafe { submit(&mut **lane, job, claimed) });
                }
            }
        }
    }
}

/// Finds progress on a lane whose slices are slow to complete.
struct Sampler {
    due: Instant,
    /// The lane's count at its last progress, or at the first sample.
    moved_len: Option<u64>,
}

impl Sampler {
    /// The time, if a sample is due and shows some.
    fn find_progress(&mut self, lane: &dyn Link) -> Option<Instant> {
        let now = Some(Instant::now()).filter(|&now| self.due <= now)?;
        self.due = now + SAMPLE_PERIOD;
        let moved_len = lane.moved_len();
        // After a detour the lane is another, whose count is lower.
        let earlier = self.moved_len.map_or(moved_len, |earlier| earlier.min(moved_len));
        let has_progressed = moved_len - earlier >= PROGRESS_LEN_MIN;
        self.moved_len = Some(if has_progressed { moved_len } else { earlier });
        has_progressed.then_some(now)
    }
}

/// # Safety
/// The op id must go back only after its completion, the lane's drop, or a fault that the lane
/// survives.
unsafe fn submit(lane: &mut dyn Link, job: &Job, (op_id, slice): (OpId, Slice)) {
    let op = Op::new(op_id, job.direction, slice.pieces(&job.blocks), job.fencing_token);
    // SAFETY: the job's memory is ours until it has an outcome, which waits for every op id.
    unsafe { lane.submit(op) };
}

impl Drop for Carrier<'_> {
    fn drop(&mut self) {
        if self.held.is_empty() {
            return;
        }
        self.job.note_retries(self.lease.lane.as_mut().map_or(0, |lane| lane.take_retry_count()));
        // The lane goes first: until it is dropped, it may touch the caller's memory.
        let is_lost =
            self.lease.lane.take_if(|lane| !(self.has_faulted && lane.survives_faults())).is_some();
        if is_lost && (self.has_faulted || self.job.is_overdue()) {
            // If the peer's host has vanished, its other lanes look healthy, and each would fail.
            self.lease.close_idle_lanes();
        }
        for (op_id, _) in self.held.drain(..) {
            self.job.completion.complete(op_id, Err(Failure::Cancelled));
        }
    }
}
