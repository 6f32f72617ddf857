//! Admitting lanes on the socket, and serving the ring of each.

use crate::{
    fault::{GONE, unsupported},
    listener::Listener,
    offer::Tickets,
    ring::{Ring, SLOT_COUNT, slot_index},
    ring_reader::RingReader,
    socket::{GARBLED, Message, Socket},
    target::Target,
    writable::WritableMemory,
};
use kvferry_core::{
    address::{Direction, Span},
    frame::native::Status,
};
use kvferry_hal::{Error, Fault, Regions};
use kvferry_os::{
    executor::{self, Workers},
    expiry::{Expiries, Rejection, Running, SessionEntry},
    panic::Unpoisoned,
    warning::Throttle,
};
use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc, Mutex, RwLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// A copy that takes this long is *overdue*, and later writes wait for it. An initiator that gives
/// a write up waits as long for its copy to end.
pub(crate) const COPY_TIME_MAX: Duration = Duration::from_secs(1);
const OVERDUE_PAUSE: Duration = Duration::from_millis(1);
const HANG_UP_POLL_PERIOD: Duration = Duration::from_secs(1);
const TICKET_TIMEOUT: Duration = Duration::from_secs(5);
/// Beyond this many connections that have shown no ticket, the oldest is closed.
const UNPROVED_COUNT_MAX: usize = 64;

/// What the sessions of one engine share.
pub(crate) struct Server {
    pub(crate) target: Target,
    pub(crate) tickets: Tickets,
    pub(crate) writable: Arc<WritableMemory>,
    /// A session holds this for reading from its check of a fencing token to the end of one copy.
    pub(crate) fenced_copies: RwLock<()>,
    /// The bytes that peers have moved through rings, by direction.
    pub(crate) served_lens: [AtomicU64; 2],
    regions: Weak<dyn Regions>,
    expiries: Arc<Expiries>,
    /// The oldest first.
    unproved: Mutex<VecDeque<Arc<Socket>>>,
    refusals: Throttle,
}

/// The target's end of one lane.
struct Session<'a> {
    server: &'a Server,
    regions: Arc<dyn Regions>,
    socket: &'a Socket,
    ring: &'a Ring,
    reader: RingReader,
    served_count: u32,
    entry: SessionEntry,
    /// When the initiator was last seen to be there, on the engine's clock.
    seen_at: u64,
}

/// Tells the initiator when its session ends, even if that is because the workers have stopped.
struct StopSending<'a>(&'a Socket);

impl Server {
    pub(crate) fn new(regions: Weak<dyn Regions>, expiries: Arc<Expiries>) -> Result<Self, Fault> {
        Ok(Self {
            target: Target::new()?,
            tickets: Tickets::default(),
            writable: WritableMemory::new().into(),
            fenced_copies: RwLock::default(),
            served_lens: Default::default(),
            regions,
            expiries,
            unproved: Mutex::default(),
            refusals: Throttle::default(),
        })
    }

    pub(crate) async fn accept_forever(self: Arc<Self>, listener: Listener, workers: Arc<Workers>) {
        loop {
            let socket = Arc::new(listener.accept().await);
            // The ticket has usually arrived by now, so real peers skip the queue of unproved
            // sockets, and a burst of them evicts none.
            match socket.try_receive() {
                Ok(first) => workers.spawn(self.clone().admit(socket, first)),
                Err(_) => drop(socket),
            }
            executor::yield_now().await;
        }
    }

    /// `first` is the socket's first message, if that has come.
    async fn admit(self: Arc<Self>, socket: Arc<Socket>, first: Option<Message>) {
        let first = if first.is_some() { first } else { self.await_ticket(&socket).await };
        let Some(Message::Ticket(ticket)) = first else { return };
        let Some(receipt) = self.tickets.redeem(ticket) else {
            return self.refusals.warn(format_args!("turned away a process with a false ticket"));
        };
        let opened = Ring::create().and_then(|ring| Ok((ring, self.target.add_lane(&socket)?)));
        let (ring, lane_index) = match opened {
            Ok(opened) => opened,
            Err(fault) => return self.refusals.warn(format_args!("turned a peer away: {fault}")),
        };
        let stop_sending = StopSending(&socket);
        if let Err(fault) =
            self.serve(&socket, &ring, Message::Welcome { receipt, lane_index }).await
            && fault != GONE
        {
            log::info!("dropped a peer of this host: {}", Error::from(fault));
        }
        drop(stop_sending);
        // Until it hangs up, the initiator may go on copying, out of the ring or under its hazard slot.
        while !socket.has_hung_up() {
            executor::sleep(HANG_UP_POLL_PERIOD).await;
        }
        // The initiator could keep the file, and with it pages that this process is charged for.
        ring.discard();
        self.target.remove_lane(lane_index);
    }

    /// For an engine whose workers have stopped.
    pub(crate) fn shut_down(&self) {
        self.unproved.lock().unpoisoned().clear();
        self.target.remove_idle_lanes();
    }

    async fn await_ticket(&self, socket: &Arc<Socket>) -> Option<Message> {
        {
            let mut unproved = self.unproved.lock().unpoisoned();
            if unproved.len() == UNPROVED_COUNT_MAX
                && let Some(oldest) = unproved.pop_front()
            {
                oldest.shut_down();
            }
            unproved.push_back(socket.clone());
        }
        let receive = async {
            loop {
                executor::until(socket.readable()).await;
                if let Some(message) = socket.try_receive().ok()? {
                    return Some(message);
                }
            }
        };
        let message = executor::within(TICKET_TIMEOUT, receive).await.flatten();
        self.unproved.lock().unpoisoned().retain(|other| !Arc::ptr_eq(other, socket));
        message
    }

    async fn serve(&self, socket: &Socket, ring: &Ring, welcome: Message) -> Result<(), Fault> {
        let mut session = Session {
            server: self,
            regions: self.regions.upgrade().ok_or(GONE)?,
            socket,
            ring,
            reader: RingReader::new(),
            served_count: 0,
            entry: self.expiries.add_session(),
            seen_at: 0,
        };
        socket.send(welcome, Some(&session.ring.file))?;
        loop {
            session.await_request().await?;
            session.serve_request().await?;
            executor::yield_now().await;
        }
    }
}

impl Session<'_> {
    async fn await_request(&self) -> Result<(), Fault> {
        let header = self.ring.header();
        let has_request = || header.initiator.count() != self.served_count;
        // A new lane asks for the control block before it has any request.
        let mut may_spin = self.served_count > 0;
        while !(if may_spin { executor::spin_until(has_request) } else { has_request() }) {
            if header.target.may_sleep(&header.initiator, self.served_count) {
                executor::until(self.socket.readable()).await;
            }
            // Also without a sleep, so that wakes which came too late do not pile up.
            match self.socket.try_receive()? {
                None | Some(Message::Wake) => {}
                Some(Message::File(id)) => {
                    let file =
                        self.server.target.file(id).filter(|_| self.socket.same_user_pid.is_some());
                    self.socket.send(Message::File(id), file.as_deref().map(|file| &**file))?;
                }
                Some(_) => return Err(GARBLED),
            }
            may_spin = false;
        }
        // A count that is further ahead would keep this thread busy long after its sender has left.
        let waiting_count = header.initiator.count().wrapping_sub(self.served_count);
        if waiting_count as usize <= SLOT_COUNT { Ok(()) } else { Err(GARBLED) }
    }

    async fn serve_request(&mut self) -> Result<(), Fault> {
        if !self.server.target.is_serving() {
            return Err(unsupported("this engine has paused or closed"));
        }
        self.reader.read(self.ring, self.served_count)?;
        let status = match self.reader.direction {
            Direction::Read => {
                copy(self.server, &*self.regions, &mut self.reader, (self.ring, self.served_count))
            }
            Direction::Write => {
                // Marked as running first, so that it is overdue before its initiator stops waiting.
                let _running = self.start_write().await?;
                let slot = (self.ring, self.served_count);
                let copy = || copy(self.server, &*self.regions, &mut self.reader, slot);
                let (status, was_counted) = self.ring.header().unless_aborted(copy).ok_or(GONE)?;
                if was_counted && self.socket.same_user_pid.is_some() {
                    self.server.target.end_abandoned_copy();
                }
                status
            }
        };
        self.report(status);
        let header = self.ring.header();
        let answer = &header.statuses[slot_index(self.served_count)];
        answer.store(u64::from_le_bytes(status.encode()), Relaxed);
        self.served_count = self.served_count.wrapping_add(1);
        if header.target.publish(self.served_count, &header.initiator) {
            self.socket.wake();
        }
        Ok(())
    }

    /// Waits until no copy of any transport is overdue.
    async fn start_write(&mut self) -> Result<Running, Fault> {
        loop {
            // A killed initiator cannot abort, so check for a hang-up, at most once a millisecond.
            let now = self.entry.expiries.time();
            if mem::replace(&mut self.seen_at, now) != now && self.socket.has_hung_up() {
                return Err(GONE);
            }
            let overdue_at = now + COPY_TIME_MAX.as_secs() * 1000;
            match self.entry.expiry(0, Some(overdue_at)).start_copy() {
                Ok(running) => return Ok(running),
                Err(Rejection::Aborted) => return Err(GONE),
                Err(Rejection::Behind | Rejection::Expired) => executor::sleep(OVERDUE_PAUSE).await,
            }
        }
    }

    fn report(&self, status: Status) {
        let RingReader { direction, len, spans, .. } = &self.reader;
        match status {
            Status::Ok => _ = self.server.served_lens[*direction as usize].fetch_add(*len, Relaxed),
            // A region that is there may be a device's, which the initiator goes on to stage.
            Status::OutOfRange(at) if self.regions.find(spans[usize::from(at)]).is_none() => {
                self.server.refusals.warn(format_args!(
                    "refused a peer of this host access to {}: not inside one registered region",
                    spans[usize::from(at)]
                ));
            }
            _ => {}
        }
    }
}

/// Copies the request that `reader` has, unless its fencing token is revoked.
fn copy(
    server: &Server,
    regions: &dyn Regions,
    reader: &mut RingReader,
    slot: (&Ring, u32),
) -> Status {
    let _copying = reader.fencing_token.map(|_| server.fenced_copies.read().unpoisoned());
    let is_current = reader.fencing_token.is_none_or(|token| {
        regions.find(Span::new(token.word.0, 1)).is_some_and(|table| table.has_current(token))
    });
    if is_current {
        reader.serve(slot, |span| regions.find(span), &server.writable)
    } else {
        Status::Revoked
    }
}

impl Drop for StopSending<'_> {
    fn drop(&mut self) {
        self.0.stop_sending();
    }
}
