//! The initiator's end of a data connection.

use crate::{
    Dialect, Grantor, Route,
    exchange::Exchange,
    fault::{CLOSED, fault, unless_blocked},
    socket::{self, Stream},
};
use kvferry_core::{
    address::{Block, Direction},
    batch::OpId,
    frame::native::{Amendment, SPAN_COUNT_MAX},
    slice::SliceLimits,
};
use kvferry_hal::{Fault, FaultKind, Lane, LaneLimits, Op, Step, Wait};
use nix::poll::PollFlags;
use std::{
    collections::VecDeque,
    io::{Read, Write},
    net::Shutdown,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

/// With several operations queued, the wire is busy while a status travels back.
const PIPELINED: LaneLimits = LaneLimits {
    slice: SliceLimits { piece_count_max: SPAN_COUNT_MAX, len_max: 2 << 20 },
    op_count_max: 4,
};
const ONE_SHOT: LaneLimits =
    LaneLimits { slice: SliceLimits { piece_count_max: 1, len_max: u64::MAX }, op_count_max: 1 };

const TURNED_AWAY: Fault = Fault::new(
    FaultKind::Disconnected,
    "the peer closed the connection at once: it is exiting, has too many connections, or does not admit this host",
);

/// For a lane that is given no deadline.
const FAR_OFF: Duration = Duration::from_secs(365 * 24 * 3600);

/// A data connection to one peer.
///
/// Its writes to a kvferry peer [expire](Grantor), unless they have a fencing token. Its owner is to deliver
/// each [`extension`](TcpLane::extension), and to ask for the [`abort`](TcpLane::abort) before it
/// drops the lane.
pub struct TcpLane {
    route: Route,
    socket: Stream,
    link: Link,
    /// Mooncake before 0.3.10 closes after each request, so each needs a connection of its own.
    is_one_shot: bool,
    /// Oldest first. The greeting has no op id.
    queue: VecDeque<(Option<OpId>, Exchange)>,
    /// From a kvferry peer's welcome: its number for this connection, and its clock.
    session: Option<(u64, Grantor)>,
    request_count: u64,
    deadline: Instant,
    /// The bytes of the exchanges that are over.
    finished_len: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Connecting,
    Open,
    /// A one-shot peer is done with this connection.
    Spent,
    /// It was given a fencing token, which the peer's dialect lacks.
    Unfit,
}

impl TcpLane {
    /// A lane on a connection to `route` that the caller has made or begun.
    pub fn over(socket: Stream, route: &Route) -> Self {
        let greeting = match route.dialect {
            Dialect::Native { instance } => Some(Exchange::hello(instance)),
            Dialect::MooncakeV1 { readable: Some(byte) } => {
                Some(Exchange::mooncake_v1(Direction::Read, Vec::new(), &[byte, byte]))
            }
            Dialect::MooncakeV1 { readable: None } | Dialect::MooncakeV2 => None,
        };
        Self {
            route: *route,
            socket,
            link: Link::Connecting,
            is_one_shot: route.dialect == Dialect::MooncakeV1 { readable: None },
            queue: greeting.map(|exchange| (None, exchange)).into_iter().collect(),
            session: None,
            request_count: 0,
            deadline: Instant::now() + FAR_OFF,
            finished_len: 0,
        }
    }

    /// As [`over`](Self::over), to a kvferry peer. It is idle once that has acted on `amendment`.
    pub fn amending(socket: Stream, route: &Route, amendment: Amendment) -> Self {
        let mut lane = Self::over(socket, route);
        lane.queue.push_back((None, Exchange::amendment(amendment)));
        lane
    }

    /// No write is granted time beyond this from now on.
    pub fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    /// Whether the peer has asked for an [`extension`](Self::extension).
    pub fn is_expiring(&self) -> bool {
        self.queue.front().is_some_and(|(_, oldest)| oldest.expiring_at.is_some())
    }

    /// Grants more time to the writes under way, if the peer has asked and the deadline allows it.
    pub fn extension(&mut self) -> Option<Amendment> {
        let ((session, grantor), now) = (self.session.as_mut()?, Instant::now());
        let (_, oldest) = self.queue.front_mut()?;
        grantor.note_expiring(oldest.expiring_at.take()?, now);
        let longer = grantor.grant(now, self.deadline);
        if longer.expiry <= oldest.grant?.expiry {
            return None;
        }
        for grant in self.queue.iter_mut().filter_map(|(_, exchange)| exchange.grant.as_mut()) {
            grant.end = grant.end.max(longer.end);
        }
        let (session, request_count) = (*session, self.request_count);
        Some(Amendment { session, request_count, expiry: Some(longer.expiry) })
    }

    /// If the peer may yet copy a write that has not completed: the amendment that stops it, and
    /// when it stops anyway.
    pub fn abort(&self) -> Option<(Amendment, Instant)> {
        let sent = self.queue.iter().filter(|(_, exchange)| exchange.has_sent_any());
        let end = sent.filter_map(|(_, exchange)| exchange.grant).map(|grant| grant.end).max()?;
        let (session, request_count) = (self.session?.0, self.request_count);
        Some((Amendment { session, request_count, expiry: None }, end))
    }

    /// Tells a kvferry peer that this lane, which is idle, is still wanted.
    pub fn keep_alive(&mut self) {
        let bytes = Amendment::KEEP_ALIVE.encode();
        if self.session.is_some()
            && self.queue.is_empty()
            && (&*self.socket).write(&bytes).ok() != Some(bytes.len())
        {
            socket::reset(&self.socket);
        }
    }

    fn exchange(&mut self) -> Result<Step, Fault> {
        let mut wait = Wait { handle: self.socket.as_raw_fd(), readable: false, writable: false };
        if let Some((_, unsent)) = self.queue.iter_mut().find(|(_, exchange)| !exchange.is_sent()) {
            // SAFETY: it has not completed, so the caller of `submit` still vouches for it.
            match unsafe { unsent.send(&self.socket) } {
                Ok(true) => return Ok(Step::Progress),
                Ok(false) => wait.writable = true,
                Err(fault) => return Err(self.explain(fault)),
            }
        }
        let Some((_, oldest)) = self.queue.front_mut() else { return Ok(Step::Idle) };
        if !oldest.is_received() {
            // SAFETY: as above.
            if !unsafe { oldest.receive(&self.socket) }? {
                return Ok(Step::Blocked(Wait { readable: true, ..wait }));
            }
            if !oldest.is_received() {
                return Ok(Step::Progress);
            }
        }
        if !oldest.is_sent() {
            return Ok(Step::Blocked(wait));
        }
        if self.is_one_shot && !self.finish_connection()? {
            return Ok(Step::Blocked(Wait::readable(wait.handle)));
        }
        Ok(self.finish_oldest().map_or(Step::Progress, Step::Completed))
    }

    fn finish_oldest(&mut self) -> Option<OpId> {
        let (op_id, exchange) = self.queue.pop_front()?;
        self.finished_len += exchange.moved();
        match (&mut self.session, exchange.grant) {
            (Some((_, grantor)), Some(grant)) => grantor.note_success(grant.start.elapsed()),
            (None, _) if matches!(self.route.dialect, Dialect::Native { .. }) => {
                let welcome = exchange.welcome()?;
                self.session = Some((welcome.session, Grantor::new(welcome.time, Instant::now())));
            }
            _ => {}
        }
        op_id
    }

    /// A peer that refuses a write may close before we have sent it all. Its status says more than
    /// our failed send does.
    fn explain(&mut self, fault: Fault) -> Fault {
        for (_, exchange) in &mut self.queue {
            while fault.kind == FaultKind::Disconnected && !exchange.is_received() {
                // SAFETY: it has not completed, so the caller of `submit` still vouches for it.
                match unsafe { exchange.receive(&self.socket) } {
                    Ok(true) => {}
                    Err(status)
                        if matches!(status.kind, FaultKind::Refused | FaultKind::Device) =>
                    {
                        return status;
                    }
                    _ => return fault,
                }
            }
        }
        fault
    }

    /// Whether a one-shot peer has closed, which is its only sign of having served a write.
    fn finish_connection(&mut self) -> Result<bool, Fault> {
        // Should the peer keep connections after all, this makes it close. It may have already.
        let _ = self.socket.shutdown(Shutdown::Write);
        match unless_blocked((&*self.socket).read(&mut [0]))? {
            None => Ok(false),
            Some(0) => {
                self.link = Link::Spent;
                Ok(true)
            }
            Some(_) => {
                Err(Fault::new(FaultKind::Protocol, "the peer sent more than was asked for"))
            }
        }
    }

    /// A close after one of the probe's two answers marks a one-shot peer. An earlier one must not,
    /// or a peer that can acknowledge writes would no longer be asked to.
    fn handle_close(&mut self, fault: Fault) -> Result<(), Fault> {
        match (self.queue.front(), self.route.dialect) {
            (Some((None, probe)), Dialect::MooncakeV1 { .. }) if probe.has_received_any() => {
                self.queue.clear();
                (self.link, self.is_one_shot) = (Link::Spent, true);
                Ok(())
            }
            (Some((None, _)), _) => Err(TURNED_AWAY),
            _ => Err(fault),
        }
    }
}

impl Lane for TcpLane {
    fn limits(&self) -> LaneLimits {
        if self.is_one_shot { ONE_SHOT } else { PIPELINED }
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        let blocks: Vec<Block> = op.pieces.collect();
        let exchange = match self.route.dialect {
            Dialect::Native { .. } => {
                // A fencing token's owner revokes it before the range is used again.
                let expires = op.direction == Direction::Write && op.fencing_token.is_none();
                let grantor = self.session.filter(|_| expires).map(|(_, grantor)| grantor);
                let grant = grantor.map(|grantor| grantor.grant(Instant::now(), self.deadline));
                self.request_count += 1;
                Exchange::native(op.direction, blocks, op.fencing_token, grant)
            }
            _ if op.fencing_token.is_some() => return self.link = Link::Unfit,
            Dialect::MooncakeV2 => Exchange::mooncake_v2(op.direction, blocks),
            Dialect::MooncakeV1 { .. } => {
                let needs_fence = op.direction == Direction::Write && !self.is_one_shot;
                let fence = needs_fence.then(|| blocks[0].remote);
                Exchange::mooncake_v1(op.direction, blocks, fence.as_slice())
            }
        };
        self.queue.push_back((Some(op.op_id), exchange));
    }

    fn poll(&mut self) -> Result<Step, Fault> {
        match self.link {
            Link::Unfit => {
                return Err(Fault::new(FaultKind::Unsupported, "the peer is not kvferry"));
            }
            Link::Spent if self.queue.is_empty() => return Ok(Step::Idle),
            Link::Spent => {
                self.socket = socket::start_connect(self.route.address).map_err(fault)?;
                self.link = Link::Connecting;
            }
            Link::Connecting if socket::is_connected(&self.socket).map_err(fault)? => {
                self.link = Link::Open;
            }
            Link::Connecting => return Ok(Step::Blocked(Wait::writable(self.socket.as_raw_fd()))),
            Link::Open => match self.exchange() {
                Err(fault) if fault.cause == CLOSED.cause => self.handle_close(fault)?,
                Err(fault) if matches!(fault.kind, FaultKind::Refused | FaultKind::Device) => {
                    // The peer has said that it takes nothing more on this connection.
                    self.session = None;
                    return Err(fault);
                }
                result => return result,
            },
        }
        Ok(Step::Progress)
    }

    fn moved_len(&self) -> u64 {
        let queued: u64 = self.queue.iter().map(|(_, exchange)| exchange.moved()).sum();
        (self.finished_len + queued).saturating_sub(socket::unacknowledged_len(&self.socket))
    }

    /// A one-shot lane has no connection by which to notice that its peer has restarted.
    fn is_reusable(&self) -> bool {
        !self.is_one_shot && !socket::has_event(&self.socket, PollFlags::POLLIN)
    }
}

impl Drop for TcpLane {
    fn drop(&mut self) {
        if !self.queue.is_empty() {
            // So that the kernel sends no more of an abandoned write.
            socket::reset(&self.socket);
        }
    }
}
