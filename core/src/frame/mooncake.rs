//! Mooncake's TCP data protocol: one request for each block.

use super::{HEAD_LEN, Malformed, STATUS_LEN, decode_head, encode_head};
use crate::address::{Direction, Span};

const WRITE: u64 = 0x01;
const V2: u64 = 0x80;
const STATUS_BASE: u64 = 0x4D43_5456 << 32;

/// The protocol's version, which each request states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// The target sends no status.
    V1,
    /// The target sends a [`Status`] before a read's payload and after a write's.
    V2,
}

/// A request to read or write one range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Whether a status is wanted.
    pub version: Version,
    /// Which way the payload goes.
    pub direction: Direction,
    /// The range in the target's memory.
    pub span: Span,
}

impl Request {
    /// Its bytes.
    pub fn encode(self) -> [u8; HEAD_LEN] {
        let write = if self.direction == Direction::Write { WRITE } else { 0 };
        let version = if self.version == Version::V2 { V2 } else { 0 };
        encode_head([self.span.len, self.span.start, write | version])
    }

    /// Reads a request. As in Mooncake, whatever is not a write is a read.
    pub fn decode(bytes: &[u8; HEAD_LEN]) -> Self {
        let (span, opcode) = decode_head(bytes);
        Self {
            version: if opcode & V2 == 0 { Version::V1 } else { Version::V2 },
            direction: if opcode & (V2 - 1) == WRITE { Direction::Write } else { Direction::Read },
            span,
        }
    }
}

/// A target's answer in [`Version::V2`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The payload follows, or is in memory.
    Ok = 0,
    /// The range is not registered, and the connection is over.
    Refused = 1,
}

impl Status {
    /// Its bytes.
    pub fn encode(self) -> [u8; STATUS_LEN] {
        (STATUS_BASE + self as u64).to_le_bytes()
    }

    /// Reads a status.
    pub fn decode(bytes: &[u8; STATUS_LEN]) -> Result<Self, Malformed> {
        [Self::Ok, Self::Refused].into_iter().find(|s| s.encode() == *bytes).ok_or(Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_those_that_mooncake_sends() {
        let span = Span::new(0x10007, 300_000);
        let request = Request { version: Version::V2, direction: Direction::Write, span };
        let mut bytes = *b"\xe0\x93\x04\0\0\0\0\0\x07\0\x01\0\0\0\0\0\x81\0\0\0\0\0\0\0";
        assert_eq!(request.encode(), bytes);
        bytes[17..].fill(0xff);
        assert_eq!(Request::decode(&bytes), request, "padding is ignored");
        assert_eq!(Status::Ok.encode(), *b"\0\0\0\0VTCM");
        assert_eq!(Status::decode(b"\x01\0\0\0VTCM"), Ok(Status::Refused));
        assert_eq!(Status::decode(&[0; 8]), Err(Malformed));
    }
}
