//! The initiator's end of a data connection.

use crate::{
    Dialect, Route,
    exchange::Exchange,
    fault::{CLOSED, fault, unless_blocked},
    socket::{self, Stream},
};
use kvferry_core::{
    address::{Block, Direction},
    batch::Ticket,
    frame::native::SPAN_COUNT_MAX,
    slice::SliceLimits,
};
use kvferry_hal::{Fault, FaultKind, Lane, LaneLimits, Op, Step, Wait};
use nix::poll::PollFlags;
use std::{collections::VecDeque, io::Read, net::Shutdown, os::fd::AsRawFd};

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

/// A data connection to one peer.
pub struct TcpLane {
    route: Route,
    socket: Stream,
    link: Link,
    /// Mooncake before 0.3.10 closes after each request, so each needs a connection of its own.
    is_one_shot: bool,
    /// Oldest first. The greeting has no ticket.
    queue: VecDeque<(Option<Ticket>, Exchange)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Connecting,
    Open,
    /// A one-shot peer is done with this connection.
    Spent,
    /// It was given a permit, which the peer's dialect lacks.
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
        let ticket = self.queue.pop_front().and_then(|(ticket, _)| ticket);
        Ok(ticket.map_or(Step::Progress, Step::Completed))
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
            Dialect::Native { .. } => Exchange::native(op.direction, blocks, op.permit),
            _ if op.permit.is_some() => return self.link = Link::Unfit,
            Dialect::MooncakeV2 => Exchange::mooncake_v2(op.direction, blocks),
            Dialect::MooncakeV1 { .. } => {
                let needs_fence = op.direction == Direction::Write && !self.is_one_shot;
                let fence = needs_fence.then(|| blocks[0].remote);
                Exchange::mooncake_v1(op.direction, blocks, fence.as_slice())
            }
        };
        self.queue.push_back((Some(op.ticket), exchange));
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
                result => return result,
            },
        }
        Ok(Step::Progress)
    }

    /// A one-shot lane has no connection by which to notice that its peer has restarted.
    fn is_reusable(&self) -> bool {
        !self.is_one_shot && !socket::has_event(&self.socket, PollFlags::POLLIN)
    }
}

impl Drop for TcpLane {
    fn drop(&mut self) {
        if !self.queue.is_empty() {
            // An abandoned write must not land later, over the bytes of a newer one.
            socket::reset(&self.socket);
        }
    }
}
