//! The lanes to one peer that one driver uses, and the way down the list of transports.

use super::pool::Pooled;
use crate::transports::Transports;
use kvferry_hal::{
    BoxFuture, Error, ErrorKind, Lane, LaneError, Peer, Recovery, Result, TransferContext,
};
use std::{mem, sync::Arc, task::Waker, time::Duration};

/// Finds a peer by its name, and calls [`Connection::open`]. Each connection starts from the peer's
/// descriptor, which is how one that has restarted is found again.
pub(crate) trait Connector: Send + Sync {
    fn connect<'a>(&'a self, peer: &'a str) -> BoxFuture<'a, Result<Box<Connection>>>;
}

pub(crate) struct Connection {
    transports: Arc<Transports>,
    peer: Peer,
    /// Whether the peer is an engine of this very process.
    pub(super) is_own_process: bool,
    in_use: RankedLane,
    /// Idle lanes of other transports: fallbacks, and better ones that were unavailable.
    standing_by: Vec<RankedLane>,
    /// The transports that were passed over on the way to `in_use`, until they are reported.
    passed_over: Vec<(usize, Error)>,
}

struct RankedLane {
    rank: usize,
    lane: Box<dyn Lane>,
}

impl Connection {
    /// Connects by the best transport that reaches `peer`.
    pub(crate) async fn open(
        transports: Arc<Transports>,
        mut peer: Peer,
        is_own_process: bool,
    ) -> Result<Box<Self>> {
        let (mut standing_by, mut passed_over) = (Vec::new(), Vec::new());
        let last = transports.last_rank();
        // TCP comes first in any case, since its handshake shows that the peer admits us.
        if peer.descriptor.kvferry.is_some() {
            standing_by.push(
                first_lane(&transports, &mut peer, last, &mut Vec::new(), &mut passed_over).await?,
            );
        }
        let in_use =
            first_lane(&transports, &mut peer, 0, &mut standing_by, &mut passed_over).await?;
        if transports.get(in_use.rank).1.notices_peer_exit {
            standing_by.clear();
        }
        // Only TCP is sure to be slower than what was passed over.
        if in_use.rank != last {
            passed_over.clear();
        }
        peer.descriptor.abridge();
        Ok(Box::new(Self { transports, peer, is_own_process, in_use, standing_by, passed_over }))
    }

    pub(super) fn lane(&mut self) -> &mut dyn Lane {
        &mut *self.in_use.lane
    }

    /// Gets the best lane ready for `transfer`. No lane may have an operation.
    pub(super) fn begin(&mut self, transfer: &Arc<dyn TransferContext>, waker: &Waker) {
        for other in &mut self.standing_by {
            if other.rank < self.in_use.rank {
                mem::swap(other, &mut self.in_use);
                self.passed_over.clear();
            }
            other.lane.keep_alive();
        }
        self.in_use.lane.begin(transfer, waker);
    }

    /// Changes to the next transport that reaches the peer, since the lane in use has failed with
    /// `cause`. That lane is kept for later if it is fit, and the change is not lasting.
    pub(super) async fn fall_back(&mut self, cause: Error, is_lasting: bool) -> Result<()> {
        let Self { transports, peer, in_use, standing_by, passed_over, .. } = self;
        if in_use.rank == transports.last_rank() {
            return Err(cause);
        }
        let next =
            first_lane(transports, peer, in_use.rank + 1, standing_by, &mut Vec::new()).await?;
        let failed = mem::replace(in_use, next);
        passed_over.push((failed.rank, cause));
        if !is_lasting && failed.lane.is_reusable() {
            standing_by.push(failed);
        }
        Ok(())
    }

    /// Calls `warn` with the cause and the message for each transport that was passed over since
    /// the last call.
    #[inline]
    pub(super) fn report_fallbacks(&mut self, warn: impl Fn(&str, std::fmt::Arguments<'_>)) {
        while let Some((rank, cause)) = self.passed_over.pop() {
            let [taken, better] = [self.in_use.rank, rank].map(|it| self.transports.get(it).1.name);
            let (peer, cause) = (&self.peer.name, cause.to_string());
            warn(
                &cause,
                format_args!(
                    "{peer:?} is reached by {taken}, which is slower than {better}: {cause}"
                ),
            );
        }
    }
}

/// A lane of the first transport from `first_rank` on that reaches `peer`. It is taken from
/// `standing_by` if it is there. The transports that should reach the peer and cannot are added to
/// `passed_over`.
async fn first_lane(
    transports: &Transports,
    peer: &mut Peer,
    first_rank: usize,
    standing_by: &mut Vec<RankedLane>,
    passed_over: &mut Vec<(usize, Error)>,
) -> Result<RankedLane> {
    for rank in first_rank..=transports.last_rank() {
        if let Some(at) = standing_by.iter().position(|it| it.rank == rank) {
            return Ok(standing_by.swap_remove(at));
        }
        let (transport, capabilities) = transports.get(rank);
        match transport.connect(peer).await {
            Ok(Some(lane)) => {
                let lane = match &transports.staging {
                    Some(staging) => staging.wrap(lane, capabilities, peer),
                    None => lane,
                };
                return Ok(RankedLane { rank, lane });
            }
            Ok(None) => {}
            Err(LaneError { error, recovery: Recovery::NextTransport { .. } }) => {
                passed_over.push((rank, error));
            }
            Err(LaneError { error, .. }) => return Err(error),
        }
    }
    Err(Error::new(ErrorKind::Unsupported, "no transport reaches the peer"))
}

impl Pooled for Connection {
    fn is_reusable(&self) -> bool {
        self.in_use.lane.is_reusable() && self.standing_by.iter().all(|it| it.lane.is_reusable())
    }

    /// The best lane says how long the connection is worth keeping.
    fn is_stale(&self, idle_time: Duration) -> bool {
        let best =
            self.standing_by.iter().fold(&self.in_use, |a, b| if b.rank < a.rank { b } else { a });
        best.lane.is_stale(idle_time) || !self.standing_by.is_empty() && !self.is_reusable()
    }
}
