//! A TCP lane, and the amendments that keep its writes' expiries right.

use super::{Job, Link, Path, dial, hold};
use crate::{Result, node::Node, runtime};
use kvferry_core::frame::native::Amendment;
use kvferry_hal::{Fault, Lane, LaneLimits, Op, Step};
use kvferry_hal_tcp::{Route, TcpLane};
use std::{
    sync::{Arc, Weak},
    task::Waker,
    time::{Duration, Instant},
};

/// Below this much for each carrier, a helper costs more than it brings.
const SHARE_LEN_MIN: u64 = 4 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Each extension takes a connection, so a peer that keeps asking must not get one each time.
const EXTENSION_GAP_MIN: Duration = Duration::from_millis(100);

pub(super) struct TcpLink {
    lane: TcpLane,
    route: Route,
    node: Weak<Node>,
    job: Weak<Job>,
    extended_at: Option<Instant>,
    kept_alive_at: Instant,
}

impl TcpLink {
    pub(super) fn new(node: &Arc<Node>, lane: TcpLane, route: Route) -> Self {
        let (node, job) = (Arc::downgrade(node), Weak::new());
        Self { lane, route, node, job, extended_at: None, kept_alive_at: Instant::now() }
    }

    fn update_deadline(&mut self) {
        if let Some(job) = self.job.upgrade() {
            self.lane.set_deadline(job.deadline());
        }
    }

    fn extend(&mut self) {
        self.update_deadline();
        self.extended_at = Some(Instant::now());
        let Some((amendment, node)) = self.lane.extension().zip(self.node.upgrade()) else {
            return;
        };
        let delivery = deliver(node.clone(), self.route, amendment);
        // If it fails, the peer asks again.
        node.workers.spawn(async { _ = delivery.await });
    }
}

async fn deliver(node: Arc<Node>, route: Route, amendment: Amendment) -> Result<()> {
    let delivery = async {
        let stream = dial::connect(&node.config, route).await?;
        dial::until_idle(&mut TcpLane::amending(stream, &route, amendment)).await
    };
    let timeout = node.config.timeout;
    let result = runtime::within(timeout, delivery).await;
    let result = result.unwrap_or_else(|| Err(crate::Error::timed_out(timeout)));
    log::debug!("sent {amendment:?} to {}: {result:?}", route.address);
    result
}

impl Lane for TcpLink {
    fn limits(&self) -> LaneLimits {
        self.lane.limits()
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        self.update_deadline();
        // SAFETY: the caller's duty is the same.
        unsafe { self.lane.submit(op) };
    }

    fn poll(&mut self) -> std::result::Result<Step, Fault> {
        let step = self.lane.poll()?;
        if self.lane.is_expiring()
            && self.extended_at.is_none_or(|time| time.elapsed() >= EXTENSION_GAP_MIN)
        {
            self.extend();
        }
        Ok(step)
    }

    fn moved_len(&self) -> u64 {
        self.lane.moved_len()
    }

    fn is_reusable(&self) -> bool {
        self.lane.is_reusable()
    }
}

impl Link for TcpLink {
    fn path(&self) -> Path {
        Path::Tcp
    }

    fn share_count(&self, len: u64, _: u64) -> u64 {
        len / SHARE_LEN_MIN
    }

    fn is_stale(&self, since: Instant) -> bool {
        since.elapsed() >= IDLE_TIMEOUT
    }

    fn begin(&mut self, job: &Arc<Job>, _: &Waker) {
        self.job = Arc::downgrade(job);
        // An RDMA link's TCP lane carries nothing until the rails fail, and the peer would close it
        // as idle.
        if job.started() >= self.kept_alive_at + IDLE_TIMEOUT {
            self.kept_alive_at = job.started();
            self.lane.keep_alive();
        }
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        let (Some((abort, end)), route) = (self.lane.abort(), self.route) else { return };
        hold((&self.node, &self.job), end, |node| async move {
            // A port that refuses proves nothing, since a firewall may be what refuses.
            deliver(node, route, abort).await.is_ok()
        });
    }
}
