//! kvferry's own data protocol: many blocks in one request, with one status.
//!
//! It shares a port with Mooncake's, and a connection chooses it by opening with a [`Hello`].
//!
//! A write may have an *expiry*: a time on the target's clock, in milliseconds, from which on the
//! target copies none of it. An [`Amendment`], sent on another connection, moves that time.

#[cfg(any(feature = "alloc", test))]
mod table;

use super::{HEAD_LEN, Malformed, STATUS_LEN, decode_head, decode_words, encode_head};
use crate::address::{Direction, FencingToken, RemoteAddr, Span};

/// The oldest version that a target serves. Its requests list their spans one by one.
pub const VERSION: u64 = 2;
/// [`VERSION`], and requests whose table is a pattern.
pub const PATTERN_VERSION: u64 = 3;
/// In a [`Hello`], this version opens version 3 of the device control channel instead.
pub const DEVICE_CONTROL_VERSION: u64 = 1 << 32 | 3;
/// The most spans in one request.
pub const SPAN_COUNT_MAX: usize = 1024;
/// The length of one entry in a request's table of spans.
pub const SPAN_LEN: usize = 16;
/// The latest time that fits a frame: 34 years after its engine has started.
pub const TIME_MAX: u64 = (1 << 40) - 1;

/// Stands where a Mooncake request has its length, and is above any length that could be served.
pub const HELLO_MAGIC: u64 = u64::from_le_bytes(*b"kvferry\xff");
const HAS_FENCING_TOKEN: u64 = 2;
const AMEND: u64 = 4;
const HAS_PATTERN: u64 = 8;
const STATUS_MAGIC: [u8; 5] = *b"kvfer";

/// The first message of a connection. The target answers with a [`Status`], and after
/// `Ok` with a [`Welcome`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The version that the initiator will speak.
    pub version: u64,
    /// The engine that it means to reach, by the number in that engine's descriptor.
    pub instance: u64,
}

impl Hello {
    /// Its bytes.
    pub fn encode(self) -> [u8; HEAD_LEN] {
        encode_head([HELLO_MAGIC, self.version, self.instance])
    }

    /// Reads a hello, unless the bytes are a Mooncake request.
    pub fn decode(bytes: &[u8; HEAD_LEN]) -> Option<Self> {
        let [magic, version, instance] = decode_words(bytes);
        (magic == HELLO_MAGIC).then_some(Self { version, instance })
    }
}

/// What a target says of a connection that it accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// Names the connection in an [`Amendment`]. Above zero.
    pub session: u64,
    /// The time on the target's clock.
    pub time: u64,
}

impl Welcome {
    /// Its length in bytes.
    pub const LEN: usize = 16;

    /// Its bytes.
    pub fn encode(self) -> [u8; Self::LEN] {
        encode_span(Span::new(self.time, self.session))
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        let [session, time] = decode_words(bytes);
        Self { session, time }
    }
}

/// Changes the expiry of writes on another connection, whose own stream is full of their payload.
/// It stands in place of a [`Request`], and is answered with a [`Status`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amendment {
    /// The connection's number, from its [`Welcome`].
    pub session: u64,
    /// How many requests the amendment covers, counted from that connection's first.
    pub request_count: u64,
    /// The new expiry of those requests. `None` aborts the connection: after the answer, no
    /// byte of it lands.
    pub expiry: Option<u64>,
}

impl Amendment {
    /// It changes nothing and gets no answer, but keeps its own connection from being idle.
    pub const KEEP_ALIVE: Self = Self { session: 0, request_count: 0, expiry: None };

    /// Its bytes.
    pub fn encode(self) -> [u8; HEAD_LEN] {
        encode_head([self.session, self.request_count, encode_expiry(self.expiry) | AMEND])
    }

    /// Reads an amendment, unless the bytes are something else.
    pub fn decode(bytes: &[u8; HEAD_LEN]) -> Option<Self> {
        let [session, request_count, last] = decode_words(bytes);
        let expiry = decode_expiry(last);
        (last == encode_expiry(expiry) | AMEND).then_some(Self { session, request_count, expiry })
    }
}

/// The top 40 bits of a head's last word, where zero means none.
fn encode_expiry(expiry: Option<u64>) -> u64 {
    expiry.map_or(0, |time| time.clamp(1, TIME_MAX) << 24)
}

fn decode_expiry(word: u64) -> Option<u64> {
    Some(word >> 24).filter(|&time| time > 0)
}

/// The head of a request. Any fencing token follows it, then the other spans, and then a
/// write's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Which way the payload goes.
    pub direction: Direction,
    /// The first span, which is here so that a lone block needs no table.
    pub first: Span,
    /// How many entries the table has; below [`SPAN_COUNT_MAX`].
    pub more: usize,
    /// Whether the table is a pattern, and not a list of spans. `first` is then empty.
    pub has_pattern: bool,
    /// Whether a fencing token follows, which takes as much room as a span.
    pub has_fencing_token: bool,
    /// For a write: from 1 to [`TIME_MAX`].
    pub expiry: Option<u64>,
}

impl Request {
    /// Its bytes.
    pub fn encode(self) -> [u8; HEAD_LEN] {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let opcode = flag(self.has_fencing_token, HAS_FENCING_TOKEN)
            | flag(self.has_pattern, HAS_PATTERN)
            | u64::from(self.direction == Direction::Write);
        let last = encode_expiry(self.expiry) | (self.more as u64) << 8 | opcode;
        encode_head([self.first.len, self.first.start, last])
    }

    /// Reads a request's head.
    pub fn decode(bytes: &[u8; HEAD_LEN]) -> Result<Self, Malformed> {
        let (first, last) = decode_head(bytes);
        let direction = match last & 0xff & !(HAS_FENCING_TOKEN | HAS_PATTERN) {
            0 => Direction::Read,
            1 => Direction::Write,
            _ => return Err(Malformed),
        };
        let more = usize::try_from(last >> 8 & 0xffff).ok().filter(|&more| more < SPAN_COUNT_MAX);
        Ok(Self {
            direction,
            first,
            more: more.ok_or(Malformed)?,
            has_pattern: last & HAS_PATTERN > 0,
            has_fencing_token: last & HAS_FENCING_TOKEN > 0,
            expiry: decode_expiry(last),
        })
    }
}

/// The bytes of one entry in a table of spans.
pub fn encode_span(span: Span) -> [u8; SPAN_LEN] {
    (u128::from(span.start) << 64 | u128::from(span.len)).to_le_bytes()
}

/// The inverse of [`encode_span`].
pub fn decode_span(bytes: &[u8; SPAN_LEN]) -> Span {
    let [len, start] = decode_words(bytes);
    Span::new(start, len)
}

/// The bytes of a fencing token.
pub fn encode_fencing_token(fencing_token: FencingToken) -> [u8; SPAN_LEN] {
    encode_span(Span::new(fencing_token.word.0, fencing_token.value))
}

/// The inverse of [`encode_fencing_token`].
pub fn decode_fencing_token(bytes: &[u8; SPAN_LEN]) -> FencingToken {
    let [value, word] = decode_words(bytes);
    FencingToken { word: RemoteAddr(word), value }
}

/// A target's answer. Any but `Ok` and `Expiring` ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The hello is accepted, a read's payload follows, or a write's is in memory.
    Ok,
    /// The span at this position is not inside one registered region.
    OutOfRange(u16),
    /// The memory was unregistered meanwhile, or is not mapped.
    MemoryGone,
    /// The hello names another engine.
    WrongInstance,
    /// The hello names a version that the target lacks.
    WrongVersion,
    /// The request's fencing token does not hold, or no longer does.
    Revoked,
    /// A copy to or from the target's device failed.
    DeviceFailed,
    /// The write is near its expiry or past it, at this time on the target's clock. Its last status
    /// is yet to come.
    Expiring(u64),
}

impl Status {
    /// Its bytes.
    pub fn encode(self) -> [u8; STATUS_LEN] {
        let (code, index) = match self {
            Self::Ok => (0, 0),
            Self::OutOfRange(index) => (1, index),
            Self::MemoryGone => (2, 0),
            Self::WrongInstance => (3, 0),
            Self::WrongVersion => (4, 0),
            Self::Revoked => (5, 0),
            Self::DeviceFailed => (6, 0),
            Self::Expiring(time) => return (encode_expiry(Some(time)) | 7).to_le_bytes(),
        };
        let mut bytes = [code; STATUS_LEN];
        bytes[1..3].copy_from_slice(&index.to_le_bytes());
        bytes[3..].copy_from_slice(&STATUS_MAGIC);
        bytes
    }

    /// Reads a status.
    pub fn decode(bytes: &[u8; STATUS_LEN]) -> Result<Self, Malformed> {
        let out_of_range = Self::OutOfRange(u16::from_le_bytes([bytes[1], bytes[2]]));
        [
            Self::Ok,
            out_of_range,
            Self::MemoryGone,
            Self::WrongInstance,
            Self::WrongVersion,
            Self::Revoked,
            Self::DeviceFailed,
            Self::Expiring(u64::from_le_bytes(*bytes) >> 24),
        ]
        .into_iter()
        .find(|status| status.encode() == *bytes)
        .ok_or(Malformed)
    }
}

const _: () = assert!(SPAN_COUNT_MAX <= u16::MAX as usize);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_keeps_its_bytes() {
        let hello = Hello { version: 2, instance: 7 };
        assert_eq!(hello.encode(), *b"kvferry\xff\x02\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0");
        let request = Request {
            direction: Direction::Write,
            first: Span::new(2, 3),
            more: 258,
            has_pattern: false,
            has_fencing_token: false,
            expiry: Some(9),
        };
        assert_eq!(
            request.encode(),
            *b"\x03\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x01\x02\x01\x09\0\0\0\0"
        );
        assert_eq!(encode_span(request.first), request.encode()[..SPAN_LEN]);
        assert_eq!(Request { has_fencing_token: true, ..request }.encode()[16], 3);
        let fencing_token = FencingToken { word: RemoteAddr(2), value: 3 };
        assert_eq!(encode_fencing_token(fencing_token), encode_span(request.first));
        assert_eq!(Status::OutOfRange(258).encode(), *b"\x01\x02\x01kvfer");
        assert_eq!(Status::Expiring(258).encode(), [7, 0, 0, 2, 1, 0, 0, 0]);
        assert_eq!(Welcome { session: 3, time: 2 }.encode(), encode_span(request.first));
        let amendment = Amendment { session: 3, request_count: 2, expiry: Some(9) }.encode();
        assert_eq!(amendment[..SPAN_LEN], encode_span(request.first));
        assert_eq!(amendment[SPAN_LEN..], [4, 0, 0, 9, 0, 0, 0, 0]);
    }

    #[test]
    fn request_with_too_many_spans_is_refused() {
        let (direction, first) = (Direction::Read, Span::new(1, 1));
        let request = Request {
            direction,
            first,
            more: SPAN_COUNT_MAX,
            has_pattern: false,
            has_fencing_token: false,
            expiry: None,
        };
        assert_eq!(Request::decode(&request.encode()), Err(Malformed));
    }

    #[test]
    fn device_control_channel_keeps_its_hello() {
        assert_eq!(
            Hello { version: DEVICE_CONTROL_VERSION, instance: 0 }.encode()[8..16],
            [3, 0, 0, 0, 1, 0, 0, 0]
        );
    }
}
