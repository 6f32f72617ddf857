//! A control channel's socket, which never blocks. Its messages are in postcard's encoding.

use kvferry_hal::{Error, ErrorKind, Result, Wait};
use kvferry_os::{
    frame::{FrameReader, FrameWriter},
    socket::{self, Stream},
};
use serde::{Serialize, de::DeserializeOwned};
use std::{io, net::Shutdown, os::fd::AsRawFd};

pub(crate) struct MessageSocket {
    stream: Stream,
    incoming: FrameReader,
}

pub(crate) fn queue(outbox: &mut FrameWriter, message: &impl Serialize) {
    let encode =
        |bytes| postcard::to_extend(message, bytes).expect("our messages have known lengths");
    outbox.push(u32::MAX, encode).expect("no process has that many regions");
}

impl MessageSocket {
    /// A longer message from the peer is an error.
    pub(crate) fn new(stream: Stream, message_len_max: u32) -> Self {
        Self { stream, incoming: FrameReader::new(message_len_max) }
    }

    /// Sends as much as the socket takes.
    pub(crate) fn flush(&self, outbox: &mut FrameWriter) -> Result<()> {
        outbox.flush(&self.stream).map(drop).map_err(broken)
    }

    /// The next message, if all of it has come.
    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.incoming.fill(&self.stream).map_err(broken)? {
            return Ok(None);
        }
        postcard::from_bytes(self.incoming.take()).map(Some).map_err(|_| garbled())
    }

    pub(crate) fn event(&self, readable: bool, outbox: &FrameWriter) -> Wait {
        Wait { fd: self.stream.as_raw_fd(), readable, writable: !outbox.is_empty() }
    }

    /// Whether the peer has closed its end, though messages may be unread.
    pub(crate) fn has_ended(&self) -> bool {
        socket::has_ended(&self.stream)
    }

    pub(crate) fn reset(&self) {
        socket::reset(&self.stream);
    }

    pub(crate) fn stop_sending(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}

fn broken(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => gone(),
        io::ErrorKind::InvalidData => garbled(),
        _ => Error::os(ErrorKind::Unreachable, "the connection for device memory broke", error),
    }
}

pub(crate) fn gone() -> Error {
    Error::new(ErrorKind::Unreachable, "the peer has exited, or closed its engine")
}

pub(crate) fn garbled() -> Error {
    Error::new(ErrorKind::Protocol, "the peer's message on device memory makes no sense")
}
