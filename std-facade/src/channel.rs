//! Connections that carry the messages of a service that is built on the engine's executor.

mod server;

pub use server::{Server, Spawner};

use crate::{
    Error, ErrorKind, Result,
    access::{self, Access},
    runtime::{self, net},
};
use kvferry_core::access::Purpose;
use kvferry_hal::Wait;
use kvferry_hal_tcp::socket::{self, Stream};
use std::{
    io::{self, Read},
    mem,
    net::Shutdown,
    os::fd::AsRawFd,
    time::Duration,
};

/// A message follows its length, which has this many bytes.
const HEAD_LEN: usize = 4;
const BUFFER_LEN_MIN: usize = 4 << 10;
/// A longer buffer is not kept for the next message.
const BUFFER_LEN_KEPT: usize = 1 << 20;

/// What both ends of a [`Channel`] must agree on.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    /// What the server is called in errors.
    pub name: &'static str,
    /// Opens the greeting.
    pub mark: [u8; 6],
    /// Changes with any message.
    pub version: u8,
    /// In bytes.
    pub message_len_max: u32,
}

/// A connection that has passed the greeting and was admitted. It runs on this crate's
/// executor. To cancel a receive loses nothing; after any other failure it must be dropped.
pub struct Channel {
    stream: Stream,
    service: Service,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The part of `incoming` that has come and was not yet handed out.
    unread: std::ops::Range<usize>,
}

impl Service {
    /// The client says this, and then the server: the mark, the version, and whether the token's
    /// handshake is to follow.
    async fn send_greeting(self, stream: &Stream, uses_token: bool) -> Result<()> {
        let greeting = [&self.mark[..], &[self.version, uses_token.into()]].concat();
        net::write(stream, &greeting).await.map_err(broken)
    }

    /// Whether the other end's `greeting` asks for the token's handshake.
    fn read_greeting(self, greeting: [u8; 8]) -> Result<bool> {
        let [mark @ .., version, uses_token] = greeting;
        let cause = if mark != self.mark {
            let cause = format!("it does not speak the protocol of a kvferry {}", self.name);
            cause + "; a pool cannot mix kvferry and Mooncake"
        } else if version != self.version {
            format!("it speaks version {version}, and this release speaks {}", self.version)
        } else {
            return Ok(uses_token > 0);
        };
        Err(Error::new(ErrorKind::Protocol, cause))
    }
}

async fn receive_greeting(stream: &Stream) -> Result<[u8; 8]> {
    net::read_array(stream).await.map_err(|_| {
        let cause = "it closed without a greeting: it is exiting, or is not kvferry";
        Error::new(ErrorKind::Unreachable, cause)
    })
}

/// Whether the host answers within `timeout` that nothing listens on the port.
pub async fn is_port_closed(host: &str, port: u16, timeout: Duration) -> bool {
    let connect = async {
        net::first_to_answer(net::resolve(host, port).await?, timeout, net::connect).await
    };
    matches!(runtime::within(timeout, connect).await, Some(Err(error)) if error.is_port_closed)
}

impl Channel {
    /// Each of the host's addresses gets `timeout`.
    pub async fn connect(
        service: Service,
        (host, port): (&str, u16),
        access: &Access,
        timeout: Duration,
    ) -> Result<Self> {
        let open = |address| async move {
            let stream = net::connect_to(service.name, address).await?;
            service.send_greeting(&stream, access.token.is_some()).await?;
            let greeting = receive_greeting(&stream).await?;
            access::check_reply(&greeting)?;
            if service.read_greeting(greeting)? {
                access::enter(&stream, access, Purpose::Store).await?;
            } else {
                access.check_target(address.ip())?;
            }
            Ok(Self::over(stream, service))
        };
        let channel = net::first_to_answer(net::resolve(host, port).await?, timeout, open).await;
        channel.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => error.with_hint("it is down or frozen, or is not kvferry"),
            _ => error,
        })
    }

    fn over(stream: Stream, service: Service) -> Self {
        Self { stream, service, outgoing: Vec::new(), incoming: Vec::new(), unread: 0..0 }
    }

    /// Breaks the connection once the other host has acknowledged nothing for `timeout`.
    pub fn expect_delivery_within(&self, timeout: Duration) -> Result<()> {
        socket::expect_delivery_within(&self.stream, timeout).map_err(broken)
    }

    /// Sends what `encode` appends. A message that is too long is invalid input, and is not sent.
    pub async fn send(&mut self, encode: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Result<()> {
        self.outgoing.clear();
        self.outgoing.extend([0; HEAD_LEN]);
        let mut frame = encode(mem::take(&mut self.outgoing));
        let len = self.check_len(frame.len() - HEAD_LEN).map_err(Error::invalid)?;
        frame[..HEAD_LEN].copy_from_slice(&len.to_le_bytes());
        net::write(&self.stream, &frame).await.map_err(broken)?;
        if frame.len() <= BUFFER_LEN_KEPT {
            self.outgoing = frame;
        }
        Ok(())
    }

    /// The next message.
    pub async fn receive(&mut self) -> Result<&[u8]> {
        // It is seldom here yet, and the wait is cheaper than a read that finds nothing.
        let mut is_drained = self.unread.is_empty();
        loop {
            let unread = &self.incoming[self.unread.clone()];
            let len = unread.first_chunk().map_or(0, |head| u32::from_le_bytes(*head) as usize);
            self.check_len(len).map_err(|cause| Error::new(ErrorKind::Protocol, cause))?;
            if unread.len() >= HEAD_LEN + len {
                self.unread.start += HEAD_LEN + len;
                return Ok(&self.incoming[self.unread.start - len..self.unread.start]);
            }
            self.make_room();
            if is_drained {
                runtime::until(Wait::readable(self.stream.as_raw_fd())).await;
            }
            is_drained = match (&*self.stream).read(&mut self.incoming[self.unread.end..]) {
                Ok(0) => return Err(Error::new(ErrorKind::Unreachable, "the connection closed")),
                Ok(len) => {
                    self.unread.end += len;
                    false
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => true,
                Err(error) => return Err(broken(error)),
            };
        }
    }

    /// Says that we will send no more, and waits for the other end to close.
    pub async fn finish(mut self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        while self.receive().await.is_ok() {}
    }

    /// The buffer grows as bytes arrive, and not on the peer's word.
    fn make_room(&mut self) {
        if self.unread.start > 0 {
            self.incoming.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.unread.is_empty() && self.incoming.len() > BUFFER_LEN_KEPT {
            self.incoming = Vec::new();
        }
        if self.unread.end == self.incoming.len() {
            self.incoming.resize(BUFFER_LEN_MIN.max(2 * self.unread.end), 0);
        }
    }

    fn check_len(&self, len: usize) -> std::result::Result<u32, String> {
        let len_max = self.service.message_len_max;
        let too_long = || format!("a message of {len} bytes exceeds {len_max}; split the batch");
        u32::try_from(len).ok().filter(|&len| len <= len_max).ok_or_else(too_long)
    }
}

fn broken(error: io::Error) -> Error {
    Error::os(ErrorKind::Unreachable, "the connection broke", error)
}
