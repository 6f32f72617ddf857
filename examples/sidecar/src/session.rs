//! One connection, in Mooncake's protocols. Each request becomes a short script of steps.

use crate::{service::Service, shim::Stream};
use core::time::Duration;
use heapless::Deque;
use kvferry_core::{
    address::{Direction, LocalAddr, Span},
    frame::{
        HEAD_LEN,
        control::{FRAME_LEN_MAX_DEFAULT, PREFIX_LEN, Prefix},
        mooncake::{Request, Version},
    },
};
use kvferry_hal::{Fault, FaultKind, Wait};

/// How long a peer may pause in the middle of a request.
const PATIENCE: Duration = Duration::from_secs(30);
/// The system calls that one connection gets before the others have their turns.
const TURN_LEN: usize = 64;
const OVER: Fault = Fault::new(FaultKind::Disconnected, "the connection is over");

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Port {
    Control,
    Data,
}

pub(crate) struct Session<'a> {
    stream: Stream,
    port: Port,
    head: [u8; HEAD_LEN],
    head_len: usize,
    /// With none, it reads a head.
    script: Deque<Step<'a>, 3>,
    pub(crate) moved_at: Duration,
}

/// Each span is in the region.
enum Step<'a> {
    Say(&'a [u8]),
    Send(Span),
    Receive(Span),
    Skip(u64),
    HangUp,
}

impl<'a> Session<'a> {
    pub(crate) fn new(stream: Stream, port: Port, now: Duration) -> Self {
        Self { stream, port, head: [0; _], head_len: 0, script: Deque::new(), moved_at: now }
    }

    pub(crate) fn wait(&self) -> Wait {
        match self.script.front() {
            Some(Step::Say(_) | Step::Send(_) | Step::HangUp) => {
                Wait::writable(self.stream.handle())
            }
            _ => Wait::readable(self.stream.handle()),
        }
    }

    /// Mooncake needs a data connection to stay open between requests, for any time.
    pub(crate) fn is_in_request(&self) -> bool {
        self.port == Port::Control || self.head_len > 0 || !self.script.is_empty()
    }

    pub(crate) fn is_overdue(&self, now: Duration) -> bool {
        self.is_in_request() && now - self.moved_at > PATIENCE
    }

    /// Does what it can without waiting. After a fault it must be dropped.
    pub(crate) fn advance(&mut self, service: &'a Service, now: Duration) -> Result<(), Fault> {
        self.moved_at = now;
        for _ in 0..TURN_LEN {
            if self.step(service)? == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Gives the number of bytes that moved.
    fn step(&mut self, service: &'a Service) -> Result<u64, Fault> {
        let Some(step) = self.script.front_mut() else { return self.read_head(service) };
        let (count, rest) = match step {
            Step::Say(bytes) => {
                let span = Span::new(LocalAddr::of(bytes.as_ptr()).0, bytes.len() as u64);
                let count = self.stream.send(span)?;
                *bytes = &bytes[count as usize..];
                (count, span.len - count)
            }
            Step::Send(span) => pass(span, self.stream.send(*span)?),
            // SAFETY: the region stays mapped, and we have no reference to it.
            Step::Receive(span) => pass(span, unsafe { self.stream.receive(*span) }?),
            Step::Skip(len) => {
                let count = self.stream.skip(*len)?;
                *len -= count;
                (count, *len)
            }
            Step::HangUp => return Err(OVER),
        };
        if rest == 0 {
            self.script.pop_front();
        }
        Ok(count)
    }

    fn read_head(&mut self, service: &'a Service) -> Result<u64, Fault> {
        let len = if self.port == Port::Control { PREFIX_LEN } else { HEAD_LEN };
        let room = &mut self.head[self.head_len..len];
        let room = Span::new(LocalAddr::of(room.as_mut_ptr()).0, room.len() as u64);
        // SAFETY: it is a part of `self.head`.
        let count = unsafe { self.stream.receive(room) }?;
        self.head_len = (self.head_len + count as usize) % len;
        if count == room.len {
            let script = match self.port {
                Port::Control => answer(&self.head, service)?,
                Port::Data => transfer(Request::decode(&self.head), service),
            };
            self.script.extend(script.into_iter().flatten());
        }
        Ok(count)
    }
}

type Script<'a> = [Option<Step<'a>>; 3];

/// No reply depends on the body of its request.
fn answer<'a>(head: &[u8], service: &'a Service) -> Result<Script<'a>, Fault> {
    let prefix = Prefix::decode(head.first_chunk().ok_or(OVER)?, FRAME_LEN_MAX_DEFAULT);
    let Prefix { kind, body_len } = prefix.or(Err(OVER))?;
    Ok([Step::Skip(body_len), Step::Say(service.reply_to(kind)), Step::HangUp].map(Some))
}

fn transfer(Request { version, direction, span }: Request, service: &Service) -> Script<'_> {
    let say = |status| (version == Version::V2).then_some(Step::Say(status));
    match direction {
        _ if !service.region.contains(span) => [say(&service.refusal), Some(Step::HangUp), None],
        Direction::Read => [say(&service.acceptance), Some(Step::Send(span)), None],
        Direction::Write => [Some(Step::Receive(span)), say(&service.acceptance), None],
    }
}

/// Gives `count`, and what is left of the span.
fn pass(span: &mut Span, count: u64) -> (u64, u64) {
    *span = Span::new(span.start + count, span.len - count);
    (count, span.len)
}
