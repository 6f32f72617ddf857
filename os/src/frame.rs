//! Messages on a socket that never blocks. Each follows its length, as a little-endian `u32`.

use std::{
    io::{self, Read, Write},
    mem,
    net::TcpStream,
    ops::Range,
};

const PREFIX_LEN: usize = size_of::<u32>();
const BUFFER_LEN_MIN: usize = 4 << 10;
/// A longer buffer is not kept for the next message.
const BUFFER_LEN_KEPT: usize = 1 << 20;

/// The messages that are coming in.
pub struct FrameReader {
    buffer: Vec<u8>,
    /// The part of `buffer` that has come and was not yet handed out.
    unread: Range<usize>,
    message_len_max: u32,
}

/// The messages that are yet to be sent.
#[derive(Default)]
pub struct FrameWriter {
    buffer: Vec<u8>,
    sent_len: usize,
}

impl FrameReader {
    /// A longer message is an error of the kind [`io::ErrorKind::InvalidData`].
    pub fn new(message_len_max: u32) -> Self {
        Self { buffer: Vec::new(), unread: 0..0, message_len_max }
    }

    /// Whether no byte of the next message has come.
    pub fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }

    /// Reads until a whole message has come, which gives true, or the socket has no more. The end
    /// of the stream is an error of the kind [`io::ErrorKind::UnexpectedEof`].
    pub fn fill(&mut self, mut stream: &TcpStream) -> io::Result<bool> {
        loop {
            let len = self.next_len();
            check_len(len, self.message_len_max)?;
            if self.unread.len() >= PREFIX_LEN + len {
                return Ok(true);
            }
            self.make_room();
            match stream.read(&mut self.buffer[self.unread.end..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.unread.end += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }

    /// The message for which [`fill`](Self::fill) has just given true.
    pub fn take(&mut self) -> &[u8] {
        let start = self.unread.start + PREFIX_LEN;
        self.unread.start = start + self.next_len();
        &self.buffer[start..self.unread.start]
    }

    /// Zero until the prefix has come.
    fn next_len(&self) -> usize {
        let prefix = self.buffer[self.unread.clone()].first_chunk();
        prefix.map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize)
    }

    /// The buffer grows as bytes arrive, and not by the length that the peer claims.
    fn make_room(&mut self) {
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.unread.is_empty() && self.buffer.len() > BUFFER_LEN_KEPT {
            self.buffer = Vec::new();
        }
        if self.unread.end == self.buffer.len() {
            self.buffer.resize(BUFFER_LEN_MIN.max(2 * self.unread.end), 0);
        }
    }
}

impl FrameWriter {
    /// A writer that sends `opening` first, with no length before it.
    pub fn starting_with(opening: &[u8]) -> Self {
        Self { buffer: opening.into(), sent_len: 0 }
    }

    /// Queues what `encode` appends, unless that is longer than `len_max`.
    pub fn push(
        &mut self,
        len_max: u32,
        encode: impl FnOnce(Vec<u8>) -> Vec<u8>,
    ) -> io::Result<()> {
        let start = self.buffer.len();
        self.buffer.extend([0; PREFIX_LEN]);
        self.buffer = encode(mem::take(&mut self.buffer));
        let len = check_len(self.buffer.len() - start - PREFIX_LEN, len_max).inspect_err(|_| {
            self.buffer.truncate(start);
            self.buffer.shrink_to_fit();
        })?;
        self.buffer[start..][..PREFIX_LEN].copy_from_slice(&len.to_le_bytes());
        Ok(())
    }

    /// Sends as much as the socket takes, and gives whether that was all.
    pub fn flush(&mut self, mut stream: &TcpStream) -> io::Result<bool> {
        while self.sent_len < self.buffer.len() {
            match stream.write(&self.buffer[self.sent_len..]) {
                Ok(len) => self.sent_len += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        self.sent_len = 0;
        self.buffer.clear();
        if self.buffer.capacity() > BUFFER_LEN_KEPT {
            self.buffer = Vec::new();
        }
        Ok(true)
    }

    /// Whether all was sent.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

fn check_len(len: usize, len_max: u32) -> io::Result<u32> {
    u32::try_from(len).ok().filter(|&len| len <= len_max).ok_or_else(|| {
        let cause = format!("a message of {len} bytes exceeds {len_max}; split the batch");
        io::Error::new(io::ErrorKind::InvalidData, cause)
    })
}
