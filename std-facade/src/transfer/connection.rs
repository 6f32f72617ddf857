//! The lanes to one peer that one driver uses, and the way down the list of transports.

use super::pool::Pooled;
use crate::transports::Transports;
use kvferry_hal::{
    BoxFuture, DeviceReach, Error, ErrorKind, Lane, LaneError, Peer, Recovery, Result,
    TransferContext,
};
use kvferry_os::sync::Instant;
use std::{mem, sync::Arc, time::Duration};

/// How long device memory is staged after the transport that reaches it has failed to connect.
const DIRECT_RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Finds a peer by its name, and calls [`Connection::open`]. Each connection starts from the peer's
/// descriptor, which is how one that has restarted is found again.
pub(crate) trait Connector: Send + Sync {
    fn connect<'a>(&'a self, peer: &'a str) -> BoxFuture<'a, Result<Box<Connection>>>;

    fn notify<'a>(
        &'a self,
        peer: &'a str,
        name: &'a str,
        message: &'a str,
    ) -> BoxFuture<'a, Result<()>>;
}

pub(crate) struct Connection {
    /// Whether the peer is an engine of this very process.
    pub(super) is_own_process: bool,
    in_use: RankedLane,
    others: Alternatives,
    /// The transports that were passed over on the way to `in_use`, until they are reported.
    passed_over: Vec<(usize, Error)>,
}

/// Where a connection gets another lane from.
struct Alternatives {
    transports: Arc<Transports>,
    peer: Peer,
    /// Idle lanes: fallbacks, and better ones that were unavailable.
    standing_by: Vec<RankedLane>,
    /// The ranks of the transports that have failed for good.
    ruled_out: Vec<usize>,
    /// The ranks that have failed the present transfer, which must not go back and forth.
    failed: Vec<usize>,
    /// When the transport that reaches devices last failed to connect.
    direct_failed_at: Option<Instant>,
}

struct RankedLane {
    rank: usize,
    /// Whether it is only for the transfers that it was prepared for.
    is_exclusive: bool,
    lane: Box<dyn Lane>,
}

impl RankedLane {
    /// The lowest is the best lane for a transfer that no lane was prepared for.
    fn order(&self) -> (bool, usize) {
        (self.is_exclusive, self.rank)
    }
}

impl Connection {
    /// Connects by the best transport that reaches `peer`.
    pub(crate) async fn open(
        transports: Arc<Transports>,
        peer: Peer,
        is_own_process: bool,
    ) -> Result<Box<Self>> {
        let (last, mut passed_over) = (transports.last_rank(), Vec::new());
        let mut others = Alternatives {
            transports,
            peer,
            standing_by: Vec::new(),
            ruled_out: Vec::new(),
            failed: Vec::new(),
            direct_failed_at: None,
        };
        // TCP comes first in any case, since its handshake shows that the peer admits us.
        if others.peer.descriptor.kvferry.is_some() {
            let tcp = others.take_exactly(last, &mut passed_over).await?;
            others.standing_by.extend(tcp);
        }
        let Some(in_use) = others.take(0, &mut passed_over).await? else {
            let none = || Error::new(ErrorKind::Unsupported, "no transport reaches the peer");
            return Err(others.explain(passed_over.pop().map_or_else(none, |it| it.1)));
        };
        others.drop_fallbacks_of(&in_use);
        // Only TCP is sure to be slower than what was passed over.
        if in_use.rank != last {
            passed_over.clear();
        }
        others.peer.descriptor.abridge();
        Ok(Box::new(Self { is_own_process, in_use, others, passed_over }))
    }

    pub(super) fn lane(&mut self) -> &mut dyn Lane {
        &mut *self.in_use.lane
    }

    pub(super) fn has_low_latency(&self) -> bool {
        self.others.transports.get(self.in_use.rank).1.has_low_latency
    }

    /// Takes the best lane for the next transfer. No lane may have an operation.
    pub(super) async fn choose_lane(&mut self, transfer: &dyn TransferContext) {
        let earlier_rank = self.in_use.rank;
        self.others.failed.clear();
        for other in &mut self.others.standing_by {
            if other.order() < self.in_use.order() {
                mem::swap(other, &mut self.in_use);
            }
        }
        if self.in_use.rank != earlier_rank {
            self.passed_over.clear();
            self.others.drop_fallbacks_of(&self.in_use);
        }
        if transfer.has_device_memory() {
            // Boxed, so that the many transfers of host memory do not carry its state.
            Box::pin(self.choose_device_lane(transfer)).await;
        }
        self.others.standing_by.iter_mut().for_each(|other| other.lane.keep_alive());
    }

    /// Changes to a lane that reaches device memory without staging, if one takes `transfer`.
    async fn choose_device_lane(&mut self, transfer: &dyn TransferContext) {
        for rank in 0..self.others.transports.last_rank() {
            if self.others.reach(rank) != DeviceReach::Exclusive {
                continue;
            }
            let Ok(Some(mut lane)) = self.others.take_exactly(rank, &mut self.passed_over).await
            else {
                continue;
            };
            match lane.lane.prepare(transfer).await {
                Ok(true) => {
                    return self.others.standing_by.push(mem::replace(&mut self.in_use, lane));
                }
                Ok(false) => {}
                Err(error) => self.passed_over.push((rank, error)),
            }
            self.others.standing_by.push(lane);
        }
        if let Some(rank) = self.others.direct_rank_below(self.in_use.rank) {
            self.try_lane_of(rank).await;
        }
    }

    /// Changes to the transport of `rank`, if that reaches the peer.
    async fn try_lane_of(&mut self, rank: usize) {
        match self.others.take_exactly(rank, &mut self.passed_over).await {
            Ok(Some(lane)) => {
                return self.others.standing_by.push(mem::replace(&mut self.in_use, lane));
            }
            Ok(None) => {}
            Err(error) => self.passed_over.push((rank, error)),
        }
        self.others.direct_failed_at = Some(Instant::now());
    }

    /// Changes to the next transport that reaches the peer, since the lane in use has failed with
    /// `cause`. That lane is kept for later if it is fit, and the change is not lasting.
    pub(super) async fn fall_back(&mut self, cause: Error, is_lasting: bool) -> Result<()> {
        let Self { in_use, others, passed_over, .. } = self;
        if in_use.rank == others.transports.last_rank() {
            return Err(cause);
        }
        others.failed.push(in_use.rank);
        // A better lane stands by if the failed one was chosen for device memory.
        let better = others.standing_by.iter().filter(|it| it.order() < in_use.order());
        let better = better.map(|it| it.rank).min();
        let next = others.take(better.unwrap_or(in_use.rank + 1), &mut Vec::new()).await?;
        let Some(next) = next else { return Err(others.explain(cause)) };
        let failed = mem::replace(in_use, next);
        passed_over.push((failed.rank, cause));
        if is_lasting {
            others.ruled_out.push(failed.rank);
        } else if failed.lane.is_reusable() {
            others.standing_by.push(failed);
        }
        Ok(())
    }

    /// Calls `warn` with the cause and the message for each transport that was passed over since
    /// the last call.
    #[inline]
    pub(super) fn report_fallbacks(&mut self, warn: impl Fn(&str, std::fmt::Arguments<'_>)) {
        while let Some((rank, cause)) = self.passed_over.pop() {
            let [taken, better] =
                [self.in_use.rank, rank].map(|it| self.others.transports.get(it).1.name);
            let is_tcp = self.in_use.rank == self.others.transports.last_rank();
            let relation = if is_tcp { "which is slower than" } else { "and not by" };
            let (peer, cause) = (&self.others.peer.name, cause.to_string());
            warn(
                &cause,
                format_args!("{peer:?} is reached by {taken}, {relation} {better}: {cause}"),
            );
        }
    }
}

impl Alternatives {
    /// A lane of the first transport from `first_rank` on that reaches the peer. The transports
    /// that should reach the peer and cannot are added to `passed_over`.
    async fn take(
        &mut self,
        first_rank: usize,
        passed_over: &mut Vec<(usize, Error)>,
    ) -> Result<Option<RankedLane>> {
        let end = self.transports.last_rank() + usize::from(!self.transports.forbids_tcp);
        for rank in first_rank..end {
            if !self.failed.contains(&rank)
                && self.reach(rank) != DeviceReach::Exclusive
                && let Some(lane) = self.take_exactly(rank, passed_over).await?
            {
                return Ok(Some(lane));
            }
        }
        Ok(None)
    }

    /// The error for when the last transport that could be tried has failed with `cause`.
    fn explain(&self, cause: Error) -> Error {
        match self.transports.forbids_tcp {
            true => cause.with_hint("MC_FORCE_HCA is set, so TCP is not used"),
            false => cause,
        }
    }

    async fn take_exactly(
        &mut self,
        rank: usize,
        passed_over: &mut Vec<(usize, Error)>,
    ) -> Result<Option<RankedLane>> {
        let Self { transports, peer, standing_by, ruled_out, .. } = self;
        if let Some(at) = standing_by.iter().position(|it| it.rank == rank) {
            return Ok(Some(standing_by.swap_remove(at)));
        } else if ruled_out.contains(&rank) {
            return Ok(None);
        }
        let (transport, capabilities) = transports.get(rank);
        match transport.connect(peer).await {
            Ok(lane) => {
                let is_exclusive = capabilities.device_reach == DeviceReach::Exclusive;
                let wrap = |lane| match &transports.staging {
                    Some(staging) if !is_exclusive => staging.wrap(lane, capabilities, peer),
                    _ => lane,
                };
                Ok(lane.map(|lane| RankedLane { rank, is_exclusive, lane: wrap(lane) }))
            }
            Err(LaneError { error, recovery: Recovery::NextTransport { is_lasting } }) => {
                ruled_out.extend(is_lasting.then_some(rank));
                passed_over.push((rank, error));
                Ok(None)
            }
            Err(LaneError { error, .. }) => Err(error),
        }
    }

    fn reach(&self, rank: usize) -> DeviceReach {
        self.transports.get(rank).1.device_reach
    }

    /// A transport that ranks lower for host memory is still the better one for a device's, if it
    /// reaches that without staging.
    fn direct_rank_below(&self, rank: usize) -> Option<usize> {
        if self.direct_failed_at.is_some_and(|time| time.elapsed() < DIRECT_RETRY_PAUSE) {
            return None;
        }
        let is_usable =
            |&it: &usize| self.reach(it) == DeviceReach::Direct && !self.ruled_out.contains(&it);
        (rank..=self.transports.last_rank()).find(is_usable).filter(|&found| found > rank)
    }

    /// Each lane that stands by costs a check at every transfer. So one is kept only for device
    /// memory, or for a `best` lane that needs it to notice that the peer has exited.
    fn drop_fallbacks_of(&mut self, best: &RankedLane) {
        if self.transports.get(best.rank).1.notices_peer_exit {
            let mut lanes = mem::take(&mut self.standing_by);
            lanes.retain(|lane| lane.is_exclusive || self.reach(lane.rank) == DeviceReach::Direct);
            self.standing_by = lanes;
        }
    }
}

impl Pooled for Connection {
    fn is_reusable(&self) -> bool {
        self.in_use.lane.is_reusable()
            && self.others.standing_by.iter().all(|it| it.lane.is_reusable())
    }

    /// A TCP lane that is only a fallback does not say how long the connection is worth keeping.
    fn is_stale(&self, idle_time: Duration) -> bool {
        let Alternatives { transports, standing_by, .. } = &self.others;
        if standing_by.is_empty() {
            return self.in_use.lane.is_stale(idle_time);
        }
        let mut lanes = standing_by.iter().chain([&self.in_use]);
        !self.is_reusable()
            || lanes.any(|it| it.rank != transports.last_rank() && it.lane.is_stale(idle_time))
    }
}
