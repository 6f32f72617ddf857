//! The target's end of a data connection.

mod expiry;
mod relay;

use crate::{
    VERSIONS,
    fault::{CLOSED, fault, unless_blocked},
    iovecs::Iovecs,
    server::Server,
};
use kvferry_core::{
    address::{Direction, FencingToken, Span},
    frame::{
        HEAD_LEN, STATUS_LEN,
        mooncake::{self, Version},
        native::{self, Amendment, Status, Welcome},
    },
    in_flight::InFlightGuard,
};
use kvferry_hal::{Fault, FaultKind, Memory, Region, Regions, Wait};
use kvferry_os::{
    expiry::SessionEntry,
    socket::{self, Stream},
    sync::Unpoisoned,
};
use std::{io::Read, net::Shutdown, ops::ControlFlow, os::fd::AsRawFd, sync::Arc, time::Duration};

const MEMORY_GONE: Fault =
    Fault::new(FaultKind::BadLocalMemory, "the memory was unregistered during the transfer");
const MALFORMED: Fault = Fault::new(FaultKind::Protocol, "the peer sent a malformed request");

/// Serves one peer's requests in order, in whichever dialect the peer speaks.
pub(crate) struct Session {
    socket: Socket,
    server: Arc<Server>,
    regions: Arc<dyn Regions>,
    phase: Phase,
    /// The version of Mooncake's protocol in the current request. `None` once the peer has said
    /// hello, and so speaks kvferry's.
    mooncake: Option<Version>,
    /// A head, and perhaps a table of spans, of which `filled` bytes have come.
    request: Vec<u8>,
    filled: usize,
    /// The last request's list of spans, kept so that the next one need not allocate.
    spare_spans: Vec<Span>,
    /// The regions that hold the request's spans.
    held: Vec<Arc<Region>>,
    /// The request's fencing token, and the table that has its word.
    fencing: Option<(FencingToken, Arc<Region>)>,
    session_entry: SessionEntry,
    /// How many requests have come, with the current one.
    request_count: u64,
    /// The times of a write that has an expiry.
    write_times: Option<expiry::WriteTimes>,
    moved_len: u64,
    /// What the phase moves: ranges inside `held`, and `status`.
    iovecs: Iovecs,
    status: Vec<u8>,
    /// The state of a request that names device memory.
    relayed: Option<relay::Relayed>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Request,
    /// Taking a write's payload.
    Receive,
    /// Sending a read's status and its payload of this length.
    Send(u64),
    /// A relayed write waits for an extension, before it can be copied into its device.
    Expired,
    /// Waiting for the next part of a relayed request.
    Relay,
    /// All of a relayed request is in its destination.
    Relayed,
    /// Waiting for this amendment to take effect.
    Amend(Amendment),
    Acknowledge,
    Refuse,
    /// Discarding input, since a close with unread bytes resets the connection and loses a refusal.
    Drain,
    Closed,
}

/// What a [`Session`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// It moved on.
    Progress,
    /// It moved all the payload of one request, this many bytes.
    Served(Direction, u64),
    /// It was asked for a range outside every region.
    Refused(Span),
    /// It was asked for device memory, and needs a call of [`Session::relay`].
    Relay,
    /// The peer wants the device service, on [the socket](Session::into_socket).
    HandOver,
    /// It waits for the next request, which may take any time.
    Idle(Wait),
    /// It waits in the middle of a request, which needs a deadline.
    Blocked(Wait),
    /// As `Blocked`, with no event to wait for: poll again after this long.
    Paused(Duration),
    /// The connection is over.
    Closed,
}

impl Session {
    pub(crate) fn new(socket: Stream, server: Arc<Server>, regions: Arc<dyn Regions>) -> Self {
        Self {
            socket: Socket(Some(socket)),
            session_entry: server.expiries.add_session(),
            server,
            regions,
            phase: Phase::Request,
            mooncake: Some(Version::V2),
            request: vec![0; HEAD_LEN],
            filled: 0,
            spare_spans: Vec::new(),
            held: Vec::new(),
            fencing: None,
            request_count: 0,
            write_times: None,
            moved_len: 0,
            iovecs: Iovecs::default(),
            status: vec![0; STATUS_LEN + Welcome::LEN],
            relayed: None,
        }
    }

    /// Ends the session, and leaves the connection open.
    pub(crate) fn into_socket(mut self) -> Stream {
        self.socket.0.take().expect(TAKEN)
    }

    /// Whether the peer has said hello, and so is kvferry.
    pub(crate) fn is_native(&self) -> bool {
        self.mooncake.is_none()
    }

    /// How many bytes of payload and of statuses it has moved.
    pub(crate) fn moved_len(&self) -> u64 {
        self.moved_len
    }

    /// Does a bounded amount of work, without blocking. Drop the session after a fault.
    pub(crate) fn poll(&mut self) -> Result<Activity, Fault> {
        match self.phase {
            Phase::Request => self.read_request(),
            Phase::Receive => self.receive(),
            Phase::Send(_) | Phase::Acknowledge | Phase::Refuse => self.send(),
            Phase::Expired => self.resume_relay(),
            Phase::Relay => Ok(Activity::Relay),
            Phase::Amend(amendment) => Ok(self.confirm(amendment)),
            Phase::Relayed => Ok(self.finish_relayed()),
            Phase::Drain => self.drain(),
            Phase::Closed => Ok(Activity::Closed),
        }
    }

    fn read_request(&mut self) -> Result<Activity, Fault> {
        match unless_blocked((&**self.socket).read(&mut self.request[self.filled..]))? {
            None if self.filled == 0 => return Ok(Activity::Idle(self.until_readable())),
            None => return Ok(Activity::Blocked(self.until_readable())),
            Some(0) if self.filled == 0 => return Ok(Activity::Closed),
            Some(0) => return Err(CLOSED),
            Some(len) => self.filled += len,
        }
        if self.filled < self.request.len() {
            return Ok(Activity::Progress);
        }
        let mut request = std::mem::take(&mut self.request);
        let activity = self.handle_request(&mut request);
        self.request = request;
        activity
    }

    fn handle_request(&mut self, bytes: &mut Vec<u8>) -> Result<Activity, Fault> {
        let (head, rest) = bytes.split_first_chunk().ok_or(MALFORMED)?;
        let amendment = Amendment::decode(head).filter(|_| self.is_native());
        let activity = if let Some(amendment) = amendment {
            self.amend(amendment)
        } else if self.is_native() {
            let request = native::Request::decode(head).map_err(|_| MALFORMED)?;
            if rest.len() < request.rest_len() {
                bytes.resize(HEAD_LEN + request.rest_len(), 0);
                return Ok(Activity::Progress);
            }
            let mut spans = std::mem::take(&mut self.spare_spans);
            let fencing_token = request.decode_rest(rest, &mut spans).map_err(|_| MALFORMED)?;
            self.request_count += 1;
            let time = || self.session_entry.expiries.time();
            self.write_times = request.expiry.map(|expiry| expiry::WriteTimes::new(expiry, time()));
            let activity = if self.adopt(fencing_token) {
                self.admit(request.direction, spans.iter().copied())
            } else {
                self.answer(Status::Revoked);
                Activity::Progress
            };
            self.spare_spans = spans;
            activity
        } else if let Some(hello) = native::Hello::decode(head) {
            self.greet(hello)
        } else {
            let request = mooncake::Request::decode(head);
            self.mooncake = Some(request.version);
            self.admit(request.direction, std::iter::once(request.span))
        };
        bytes.truncate(HEAD_LEN);
        self.filled = 0;
        Ok(activity)
    }

    fn greet(&mut self, hello: native::Hello) -> Activity {
        self.mooncake = None;
        let is_for_us = hello.instance == self.server.settings.instance;
        let is_for_devices = hello.version == native::DEVICE_CONTROL_VERSION;
        if is_for_us && is_for_devices && self.server.devices.is_some() {
            return Activity::HandOver;
        }
        self.answer(if !VERSIONS.contains(&hello.version) {
            Status::WrongVersion
        } else if !is_for_us {
            Status::WrongInstance
        } else {
            Status::Ok
        });
        if self.phase == Phase::Acknowledge {
            let (session, time) = (self.session_entry.session, self.session_entry.expiries.time());
            self.status[STATUS_LEN..].copy_from_slice(&Welcome { session, time }.encode());
            self.iovecs.push_raw(self.status.as_mut_ptr().wrapping_add(STATUS_LEN), Welcome::LEN);
        }
        Activity::Progress
    }

    /// Takes the next request's fencing token. False if that is not current.
    fn adopt(&mut self, token: Option<FencingToken>) -> bool {
        self.fencing = token.and_then(|token| {
            let table = self.regions.find(Span::new(token.word.0, 1))?;
            table.has_current(token).then_some((token, table))
        });
        self.fencing.is_some() == token.is_some()
    }

    /// Checks every span before any byte of the request moves.
    fn admit(
        &mut self,
        direction: Direction,
        spans: impl Iterator<Item = Span> + Clone,
    ) -> Activity {
        self.iovecs.clear();
        if direction == Direction::Read {
            self.queue_status(Status::Ok);
        }
        let mut len = 0u64;
        for (index, span) in (0..).zip(spans.clone()) {
            if !self.held.last().is_some_and(|region| region.span().contains(span)) {
                let region = self.regions.find(span).filter(|it| it.allows(direction, span));
                let Some(region) = region else {
                    self.answer(Status::OutOfRange(index));
                    return Activity::Refused(span);
                };
                self.held.push(region);
            }
            self.iovecs.push(span);
            len = len.saturating_add(span.len);
        }
        if self.held.iter().any(|region| region.memory() != Memory::Host) {
            return self.start_relay(direction, spans, len);
        }
        self.phase = if direction == Direction::Read { Phase::Send(len) } else { Phase::Receive };
        Activity::Progress
    }

    fn receive(&mut self) -> Result<Activity, Fault> {
        let _running = match self.start_copy()? {
            ControlFlow::Continue(running) => running,
            ControlFlow::Break(activity) => return Ok(activity),
        };
        // SAFETY: the ranges lie in the relayed part or in the regions of `held`, whose in-flight
        // guards `copy` enters.
        match self.copy(|iovecs, socket| unsafe { iovecs.receive(socket) }) {
            Ok(false) => return Ok(Activity::Blocked(self.until_readable())),
            Ok(true) if self.iovecs.is_done() && self.relayed.is_some() => {
                self.phase = Phase::Relay
            }
            Ok(true) if self.iovecs.is_done() => {
                let served = Activity::Served(Direction::Write, self.iovecs.moved());
                self.answer(Status::Ok);
                return Ok(served);
            }
            Ok(true) => {}
            Err(fault) if fault.kind == FaultKind::BadLocalMemory => {
                self.answer(Status::MemoryGone)
            }
            Err(Fault::REVOKED) => self.answer(Status::Revoked),
            Err(fault) => return Err(fault),
        }
        Ok(Activity::Progress)
    }

    fn send(&mut self) -> Result<Activity, Fault> {
        // SAFETY: the ranges lie in `status`, in the relayed part or in the regions of `held`,
        // whose in-flight guards `copy` enters.
        if !self.copy(|iovecs, socket| unsafe { iovecs.send(socket) })? {
            return Ok(Activity::Blocked(Wait::writable(self.socket.as_raw_fd())));
        }
        if !self.iovecs.is_done() {
            return Ok(Activity::Progress);
        }
        if self.relayed.is_some() {
            self.phase = Phase::Relay;
            return Ok(Activity::Progress);
        }
        self.held.clear();
        match std::mem::replace(&mut self.phase, Phase::Request) {
            Phase::Send(len) => return Ok(Activity::Served(Direction::Read, len)),
            Phase::Refuse => {
                self.socket.shutdown(Shutdown::Write).map_err(fault)?;
                self.phase = Phase::Drain;
            }
            _ => {}
        }
        Ok(Activity::Progress)
    }

    /// Runs `copy` inside the in-flight guards of `held`, unless one of them is closed or the
    /// request's fencing token is revoked.
    fn copy(
        &mut self,
        copy: impl FnOnce(&mut Iovecs, &Stream) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        let moved_before = self.iovecs.moved();
        let copy = || copy(&mut self.iovecs, &self.socket);
        let fenced_copy = || match &self.fencing {
            Some((token, table)) => {
                let _copying = self.server.fenced_copies.read().unpoisoned();
                if table.has_current(*token) { copy() } else { Err(Fault::REVOKED) }
            }
            None => copy(),
        };
        let guards = self.held.iter().map(|region| region.in_flight());
        let result = InFlightGuard::while_open(guards, fenced_copy).unwrap_or(Err(MEMORY_GONE));
        self.moved_len += self.iovecs.moved() - moved_before;
        result
    }

    fn drain(&mut self) -> Result<Activity, Fault> {
        Ok(match unless_blocked((&**self.socket).read(&mut [0; 16 << 10])) {
            Ok(None) => Activity::Blocked(self.until_readable()),
            Ok(Some(1..)) => Activity::Progress,
            Ok(Some(0)) | Err(_) => Activity::Closed,
        })
    }

    /// Ends the request with `status`, or with what the peer's dialect has in its place.
    fn answer(&mut self, status: Status) {
        self.held.clear();
        self.fencing = None;
        self.relayed = None;
        self.iovecs.clear();
        self.queue_status(status);
        self.phase = match (status, self.mooncake) {
            (Status::Ok, Some(Version::V1)) => Phase::Request,
            (_, Some(Version::V1)) => Phase::Closed,
            (Status::Ok, _) => Phase::Acknowledge,
            _ => Phase::Refuse,
        };
    }

    fn queue_status(&mut self, status: Status) {
        let bytes = match self.mooncake {
            None => status.encode(),
            Some(Version::V1) => return,
            Some(Version::V2) if status == Status::Ok => mooncake::Status::Ok.encode(),
            Some(Version::V2) => mooncake::Status::Refused.encode(),
        };
        self.status[..STATUS_LEN].copy_from_slice(&bytes);
        self.iovecs.push_raw(self.status.as_mut_ptr(), STATUS_LEN);
    }

    fn until_readable(&self) -> Wait {
        Wait::readable(self.socket.as_raw_fd())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A version 1 peer would take an orderly close for the end of a good write.
        if (self.phase != Phase::Request || self.filled > 0)
            && let Some(stream) = &self.socket.0
        {
            socket::reset(stream);
        }
    }
}

/// A session's connection, which [`Session::into_socket`] can take although `Session` has a `Drop`.
struct Socket(Option<Stream>);

const TAKEN: &str = "the socket is taken only from a session that is then dropped";

impl std::ops::Deref for Socket {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        self.0.as_ref().expect(TAKEN)
    }
}
