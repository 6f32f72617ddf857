//! Moving a job's slices over lanes.
//!
//! A job's lead carrier could do it all alone. For a large job it calls helpers, each with a lane
//! of its own, and all claim slices until none is left.

use super::{Job, dial, pool::Lease};
use crate::{
    Error, ErrorKind, Result,
    control::client,
    discovery::{self, Currency},
    error::from_fault,
    node::Node,
    runtime,
};
use kvferry_core::batch::{Failure, IN_FLIGHT_MAX, Ticket};
use kvferry_hal::{Op, Step};
use std::sync::Arc;

const CARRIER_COUNT_MAX: usize = 4;
/// Below this much for each carrier, a helper costs more than it brings.
const CARRIER_LEN_MIN: u64 = 4 << 20;
/// With this share each, no carrier is refused a slice while some are left.
const CARRIER_TICKET_COUNT_MAX: usize = IN_FLIGHT_MAX / CARRIER_COUNT_MAX;

/// Returns when the job has failed, or the rest of it is in the hands of helpers.
pub(super) async fn lead(node: &Arc<Node>, job: &Arc<Job>) {
    job.while_running(async {
        let mut lease = node.pool.lease(&job.peer).await;
        match ensure_lane(node, &mut lease).await {
            Ok(()) => {
                call_helpers(node, job);
                carry(node, job, lease).await;
            }
            Err(error) => job.completion.stop(Failure::Error(error)),
        }
    })
    .await;
}

fn call_helpers(node: &Arc<Node>, job: &Arc<Job>) {
    let by_len = usize::try_from(job.len / CARRIER_LEN_MIN).unwrap_or(usize::MAX);
    let carrier_count = by_len.min(node.core_count).min(CARRIER_COUNT_MAX);
    for _ in 1..carrier_count {
        // Other transfers to the peer count too: together they already keep as many lanes busy.
        let Some(mut lease) = node.pool.try_lease(&job.peer, carrier_count) else { return };
        let (shared, job) = (node.clone(), job.clone());
        node.workers.spawn(async move {
            // The lane is worth having even if this job is over by the time it is open.
            let opening = ensure_lane(&shared, &mut lease);
            if let Some(Ok(())) = runtime::within(shared.config.timeout, opening).await {
                job.while_running(carry(&shared, &job, lease)).await;
            }
        });
    }
}

/// Leaves a lane to `peer` in the pool, unless transfers to it are doing that already.
pub(crate) async fn connect(node: &Node, peer: &str) -> Result<()> {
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
async fn ensure_lane(node: &Node, lease: &mut Lease) -> Result<()> {
    if lease.lane.is_none() {
        // Boxed, so that the many transfers that need no new lane do not carry its state.
        let lane = Box::pin(dial::open_lane(node, lease.peer())).await?;
        if lane.limits().slice.piece_count_max == 1 {
            let (peer, cause) = (lease.peer(), "takes a connection for each block, which is slow");
            node.slow_peer_warning.call_once(|| log::warn!("{peer:?} {cause}; upgrade it"));
        }
        lease.adopt(lane);
    }
    Ok(())
}

async fn carry(node: &Node, job: &Job, lease: Lease) {
    let mut carrier = Carrier { job, lease, held: Vec::new() };
    if let Err(error) = carrier.run(node).await {
        job.completion.stop(Failure::Error(error));
    }
}

struct Carrier<'a> {
    job: &'a Job,
    lease: Lease,
    /// The slices on the lane, and their lengths.
    held: Vec<(Ticket, u64)>,
}

impl Carrier<'_> {
    async fn run(&mut self, node: &Node) -> Result<()> {
        let Self { job, held, lease } = self;
        let Some(lane) = &mut lease.lane else { return Ok(()) };
        let limits = lane.limits();
        loop {
            while held.len() < limits.op_count_max.min(CARRIER_TICKET_COUNT_MAX)
                && let Some((ticket, slice)) = job.completion.claim(&job.blocks, limits.slice)
            {
                held.push((ticket, slice.byte_count()));
                let op = Op { ticket, direction: job.direction, pieces: slice.pieces(&job.blocks) };
                // SAFETY: the job's memory is ours until it has an outcome, and it has none while
                // we hold a ticket. We give one back only after its completion or the lane's drop.
                unsafe { lane.submit(op) };
            }
            if held.is_empty() {
                return Ok(());
            }
            match lane.poll().map_err(from_fault)? {
                Step::Completed(ticket) => {
                    if let Some(index) = held.iter().position(|held| held.0 == ticket) {
                        node.counters.initiated.add(job.direction, held.swap_remove(index).1);
                        job.completion.complete(ticket, Ok(()));
                    }
                }
                Step::Progress => runtime::yield_now().await,
                Step::Blocked(event) => runtime::until(event).await,
                Step::Idle => return Err(Error::new(ErrorKind::Protocol, "the lane lost a slice")),
            }
        }
    }
}

impl Drop for Carrier<'_> {
    fn drop(&mut self) {
        if self.held.is_empty() {
            return;
        }
        // The lane goes first: until it is dropped, it may touch the caller's memory.
        self.lease.lane = None;
        // If the peer's host has vanished, its other lanes look healthy and would each fail a call.
        self.lease.close_idle_lanes();
        for (ticket, _) in self.held.drain(..) {
            self.job.completion.complete(ticket, Err(Failure::Cancelled));
        }
    }
}
