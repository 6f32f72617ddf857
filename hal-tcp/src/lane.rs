//! The initiator's end of a data connection.

use crate::{
    dial::{Dialect, Dialer, Route},
    exchange::Exchange,
    fault::{fault, unless_blocked},
};
use kvferry_core::{
    address::{Block, Direction},
    batch::OpId,
    frame::native::{Amendment, PATTERN_VERSION, SPAN_COUNT_MAX},
    slice::SliceLimits,
};
use kvferry_hal::{
    Fault, FaultKind, Lane, LaneError, LaneLimits, Op, Path, Step, TransferContext, Wait,
};
use kvferry_os::{
    grant::{Grant, Grantor, hold_until},
    socket::{self, Stream},
};
use std::{
    collections::VecDeque,
    io::{Read, Write},
    net::Shutdown,
    os::fd::AsRawFd,
    sync::{Arc, Weak},
    task::Waker,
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

/// With fewer bytes than this for each lane, another lane costs more than it gains.
const SHARE_LEN_MIN: u64 = 4 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Each extension takes a connection, so a peer that keeps asking must not get one each time.
const EXTENSION_GAP_MIN: Duration = Duration::from_millis(100);

/// A data connection to one peer.
///
/// Its writes to a kvferry peer [expire](Grantor), unless they have a fencing token. It extends
/// them when the peer asks, and aborts them when it is dropped.
pub(crate) struct TcpLane {
    dialer: Arc<Dialer>,
    route: Route,
    socket: Stream,
    state: State,
    /// Mooncake before 0.3.10 closes after each request, so each needs a connection of its own.
    is_one_shot: bool,
    /// Oldest first. The greeting has no op id.
    queue: VecDeque<(Option<OpId>, Exchange)>,
    /// From a kvferry peer's welcome: its number for this connection, and its clock.
    session: Option<(u64, Grantor)>,
    request_count: u64,
    transfer: Option<Weak<dyn TransferContext>>,
    extended_at: Option<Instant>,
    kept_alive_at: Instant,
    /// The bytes of the exchanges that are over.
    finished_len: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Open,
    /// A one-shot peer is done with this connection.
    Spent,
    /// The lane was given a fencing token, which the peer's dialect lacks.
    Unfit,
    Failed,
}

impl TcpLane {
    /// The lane is idle once the peer has answered its greeting, and acted on the `amendment`.
    pub(crate) fn new(
        dialer: Arc<Dialer>,
        socket: Stream,
        route: Route,
        amendment: Option<Amendment>,
    ) -> Self {
        let greeting = match route.dialect {
            Dialect::Native { version, instance } => Some(Exchange::hello(version, instance)),
            Dialect::MooncakeV1 { readable: Some(byte) } => {
                Some(Exchange::mooncake_v1(Direction::Read, Vec::new(), &[byte, byte]))
            }
            Dialect::MooncakeV1 { readable: None } | Dialect::MooncakeV2 => None,
        };
        let opening = greeting.into_iter().chain(amendment.map(Exchange::amendment));
        Self {
            dialer,
            route,
            socket,
            state: State::Open,
            is_one_shot: route.dialect == Dialect::MooncakeV1 { readable: None },
            queue: opening.map(|exchange| (None, exchange)).collect(),
            session: None,
            request_count: 0,
            transfer: None,
            extended_at: None,
            kept_alive_at: Instant::now(),
            finished_len: 0,
        }
    }

    pub(crate) fn is_one_shot(&self) -> bool {
        self.is_one_shot
    }

    /// Time for a write to a kvferry peer, from now on. None lasts beyond the transfer's deadline.
    fn grant(&self) -> Option<Grant> {
        let (_, grantor) = self.session.as_ref()?;
        let transfer = self.transfer.as_ref().and_then(Weak::upgrade);
        Some(grantor.grant(Instant::now(), transfer.map_or(Duration::MAX, |it| it.time_left())))
    }

    /// Sends the peer an extension, if it has asked for one.
    fn extend_if_asked(&mut self) {
        let is_asked = self.queue.front().is_some_and(|(_, oldest)| oldest.expiring_at.is_some());
        if !is_asked || self.extended_at.is_some_and(|time| time.elapsed() < EXTENSION_GAP_MIN) {
            return;
        }
        self.extended_at = Some(Instant::now());
        if let Some(extension) = self.extension() {
            let delivery = self.dialer.clone().amend(self.route, extension);
            // If the delivery fails, the peer asks again.
            self.dialer.workers.spawn(async { _ = delivery.await });
        }
    }

    /// Grants more time to the writes under way, unless the deadline allows none.
    fn extension(&mut self) -> Option<Amendment> {
        let (session, grantor) = self.session.as_mut()?;
        let (_, oldest) = self.queue.front_mut()?;
        grantor.note_expiring(oldest.expiring_at.take()?, Instant::now());
        let (session, earlier) = (*session, oldest.grant?);
        let longer = self.grant().filter(|longer| longer.expiry > earlier.expiry)?;
        for grant in self.queue.iter_mut().filter_map(|(_, exchange)| exchange.grant.as_mut()) {
            grant.end = grant.end.max(longer.end);
        }
        Some(Amendment { session, request_count: self.request_count, expiry: Some(longer.expiry) })
    }

    /// If the peer may yet copy a write that has not completed: the amendment that stops it, and
    /// when it stops anyway.
    fn abort(&self) -> Option<(Amendment, Instant)> {
        let sent = self.queue.iter().filter(|(_, exchange)| exchange.has_sent_any());
        let end = sent.filter_map(|(_, exchange)| exchange.grant).map(|grant| grant.end).max()?;
        let (session, request_count) = (self.session?.0, self.request_count);
        Some((Amendment { session, request_count, expiry: None }, end))
    }

    fn step(&mut self) -> Result<Step, Fault> {
        match self.state {
            State::Unfit | State::Failed => {
                return Err(Fault::new(FaultKind::Unsupported, "the peer is not kvferry"));
            }
            State::Spent if self.queue.is_empty() => return Ok(Step::Idle),
            State::Spent => {
                self.socket = socket::start_connect(self.route.address).map_err(fault)?;
                self.state = State::Connecting;
            }
            State::Connecting if socket::is_connected(&self.socket).map_err(fault)? => {
                self.state = State::Open;
            }
            State::Connecting => return Ok(Step::Blocked(Wait::writable(self.socket.as_raw_fd()))),
            State::Open => match self.exchange() {
                Err(fault) if fault.kind == FaultKind::HungUp => self.handle_close(fault)?,
                // After a device's failure the write is still aborted, since another of its copies
                // into that device may be running.
                Err(fault) if fault.kind == FaultKind::Refused => {
                    // The peer has said that it takes nothing more on this connection.
                    self.session = None;
                    return Err(fault);
                }
                result => return result,
            },
        }
        Ok(Step::Progress)
    }

    fn exchange(&mut self) -> Result<Step, Fault> {
        let mut wait = Wait { fd: self.socket.as_raw_fd(), readable: false, writable: false };
        if let Some((_, unsent)) = self.queue.iter_mut().find(|(_, exchange)| !exchange.is_sent()) {
            // SAFETY: the operation has not completed, so `submit`'s caller keeps its memory valid.
            match unsafe { unsent.send(&self.socket) } {
                Ok(true) => return Ok(Step::Progress),
                Ok(false) => wait.writable = true,
                Err(fault) => return Err(self.explain(fault)),
            }
        }
        let Some((_, oldest)) = self.queue.front_mut() else { return Ok(Step::Idle) };
        if !oldest.is_received() {
            // SAFETY: the operation has not completed, so `submit`'s caller keeps its memory valid.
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
            return Ok(Step::Blocked(Wait::readable(wait.fd)));
        }
        Ok(self.finish_oldest().map_or(Step::Progress, |id| Step::Completed(id, Path::Tcp)))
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
        let is_disconnected = matches!(fault.kind, FaultKind::Disconnected | FaultKind::HungUp);
        for (_, exchange) in &mut self.queue {
            while is_disconnected && !exchange.is_received() {
                // SAFETY: the operation has not completed, so `submit`'s caller keeps
                // its memory valid.
                match unsafe { exchange.receive(&self.socket) } {
                    Ok(true) => {}
                    Err(status) if is_refusal(status) => return status,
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
                self.state = State::Spent;
                Ok(true)
            }
            Some(_) => {
                Err(Fault::new(FaultKind::Protocol, "the peer sent more than was asked for"))
            }
        }
    }

    /// A close after one of the probe's two answers marks a one-shot peer. An earlier close must
    /// not, or a peer that can acknowledge writes would no longer be asked to.
    fn handle_close(&mut self, fault: Fault) -> Result<(), Fault> {
        match (self.queue.front(), self.route.dialect) {
            (Some((None, probe)), Dialect::MooncakeV1 { .. }) if probe.has_received_any() => {
                self.queue.clear();
                self.state = State::Spent;
                self.is_one_shot = true;
                Ok(())
            }
            (Some((None, _)), _) => Err(TURNED_AWAY),
            _ => Err(fault),
        }
    }
}

/// Whether `fault` is a status by which the peer has failed a request.
fn is_refusal(fault: Fault) -> bool {
    matches!(fault.kind, FaultKind::Refused | FaultKind::Device)
}

impl Lane for TcpLane {
    fn begin(&mut self, transfer: &Arc<dyn TransferContext>, _: &Waker) {
        self.transfer = Some(Arc::downgrade(transfer));
    }

    fn limits(&self) -> LaneLimits {
        if self.is_one_shot { ONE_SHOT } else { PIPELINED }
    }

    unsafe fn submit(&mut self, op: Op<'_>) {
        let op_id = op.id;
        let exchange = match self.route.dialect {
            Dialect::Native { version, .. } => {
                // A fencing token's owner revokes it before the range is used again.
                let expires = op.direction == Direction::Write && op.fencing_token.is_none();
                let grant = if expires { self.grant() } else { None };
                self.request_count += 1;
                Exchange::native(op, grant, version == PATTERN_VERSION)
            }
            _ if op.fencing_token.is_some() => return self.state = State::Unfit,
            Dialect::MooncakeV2 => Exchange::mooncake_v2(op.direction, op.pieces.collect()),
            Dialect::MooncakeV1 { .. } => {
                let blocks: Vec<Block> = op.pieces.collect();
                let needs_flush = op.direction == Direction::Write && !self.is_one_shot;
                let flush = needs_flush.then(|| blocks[0].remote);
                Exchange::mooncake_v1(op.direction, blocks, flush.as_slice())
            }
        };
        self.queue.push_back((Some(op_id), exchange));
    }

    fn poll(&mut self) -> Result<Step, LaneError> {
        let step = self.step().inspect_err(|_| self.state = State::Failed)?;
        self.extend_if_asked();
        Ok(step)
    }

    fn moved_len(&self) -> u64 {
        let queued: u64 = self.queue.iter().map(|(_, exchange)| exchange.moved()).sum();
        (self.finished_len + queued).saturating_sub(socket::unacknowledged_len(&self.socket))
    }

    /// A one-shot lane has no connection by which to notice that its peer has restarted.
    fn is_reusable(&self) -> bool {
        self.state == State::Open && !self.is_one_shot && !socket::is_readable(&self.socket)
    }

    fn is_stale(&self, idle_time: Duration) -> bool {
        idle_time >= IDLE_TIMEOUT
    }

    fn parallelism(&self, len: u64, _: u64) -> u64 {
        len / SHARE_LEN_MIN
    }

    /// A kvferry peer closes a connection on which nothing comes for long.
    fn keep_alive(&mut self) {
        if self.session.is_none() || self.kept_alive_at.elapsed() < IDLE_TIMEOUT {
            return;
        }
        self.kept_alive_at = Instant::now();
        let bytes = Amendment::KEEP_ALIVE.encode();
        if (&*self.socket).write(&bytes).ok() != Some(bytes.len()) {
            socket::reset(&self.socket);
        }
    }
}

impl Drop for TcpLane {
    fn drop(&mut self) {
        if let Some(((abort, end), transfer)) = self.abort().zip(self.transfer.as_ref()) {
            let delivery = self.dialer.clone().amend(self.route, abort);
            // A port that refuses proves nothing, since a firewall may be what refuses.
            hold_until(&self.dialer.workers, transfer, end, async { delivery.await.is_ok() });
        }
        if !self.queue.is_empty() {
            // The reset keeps the kernel from sending any more of an abandoned write.
            socket::reset(&self.socket);
        }
    }
}
