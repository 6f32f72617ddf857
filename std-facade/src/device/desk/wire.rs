//! Messages both ways on a socket that never blocks: a `u32` length, and postcard's encoding.

use crate::{Error, ErrorKind, Result};
use kvferry_hal::Wait;
use kvferry_hal_tcp::socket::{self, Stream};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    collections::VecDeque,
    io::{self, Read},
    net::Shutdown,
    os::fd::AsRawFd,
};

const PREFIX_LEN: usize = size_of::<u32>();

/// What is yet to be sent.
#[derive(Default)]
pub(super) struct Outbox(VecDeque<u8>);

pub(super) struct Wire {
    stream: Stream,
    inbox: Vec<u8>,
    message_len_max: u32,
}

impl Outbox {
    pub(super) fn starting_with(bytes: &[u8]) -> Self {
        Self(bytes.to_vec().into())
    }

    pub(super) fn push(&mut self, message: &impl Serialize) {
        let body = postcard::to_allocvec(message).expect("our messages have known lengths");
        self.0.extend(u32::try_from(body.len()).unwrap_or(u32::MAX).to_le_bytes());
        self.0.extend(body);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Wire {
    /// A longer message from the peer is an error.
    pub(super) fn new(stream: Stream, message_len_max: u32) -> Self {
        Self { stream, inbox: Vec::new(), message_len_max }
    }

    /// Sends as much as the socket takes.
    pub(super) fn flush(&self, Outbox(bytes): &mut Outbox) -> Result<()> {
        while !bytes.is_empty() {
            match io::Write::write(&mut &*self.stream, bytes.make_contiguous()) {
                Ok(len) => _ = bytes.drain(..len),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(broken(error)),
            }
        }
        Ok(())
    }

    /// The next message, if all of it has come.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.fill(PREFIX_LEN as u64)? {
            return Ok(None);
        }
        let len = u32::from_le_bytes(std::array::from_fn(|at| self.inbox[at]));
        if len > self.message_len_max {
            return Err(garbled());
        }
        if !self.fill(PREFIX_LEN as u64 + u64::from(len))? {
            return Ok(None);
        }
        let message = postcard::from_bytes(&self.inbox[PREFIX_LEN..]);
        self.inbox.clear();
        message.map(Some).map_err(|_| garbled())
    }

    /// Whether the inbox has `len` bytes. Memory is taken as they arrive, not on the peer's word.
    fn fill(&mut self, len: u64) -> Result<bool> {
        let mut rest = (&*self.stream).take(len.saturating_sub(self.inbox.len() as u64));
        match rest.read_to_end(&mut self.inbox) {
            Ok(_) if rest.limit() == 0 => Ok(true),
            Ok(_) => Err(gone()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(broken(error)),
        }
    }

    pub(super) fn event(&self, readable: bool, outbox: &Outbox) -> Wait {
        Wait { handle: self.stream.as_raw_fd(), readable, writable: !outbox.is_empty() }
    }

    /// Whether the peer has closed its end, though messages may be unread.
    pub(super) fn has_ended(&self) -> bool {
        socket::has_ended(&self.stream)
    }

    pub(super) fn reset(&self) {
        socket::reset(&self.stream);
    }

    pub(super) fn stop_sending(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}

fn broken(error: io::Error) -> Error {
    Error::os(ErrorKind::Unreachable, "the connection for device memory broke", error)
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::Unreachable, "the peer has exited, or closed its engine")
}

pub(super) fn garbled() -> Error {
    Error::new(ErrorKind::Protocol, "the peer's message on device memory makes no sense")
}
