//! The bytes on the wire. Integers are little-endian; `docs/protocol.md` has the layouts.

pub mod control;
pub mod mooncake;
pub mod native;

use crate::address::Span;

/// The length of the head that starts every request on a data connection.
pub const HEAD_LEN: usize = 24;
/// The length of a status on a data connection.
pub const STATUS_LEN: usize = 8;

/// Bytes that mean nothing in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed frame")]
pub struct Malformed;

/// A head is three words.
fn encode_head(words: [u64; 3]) -> [u8; HEAD_LEN] {
    core::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8])
}

fn decode_words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let (words, _) = bytes.as_chunks();
    core::array::from_fn(|at| u64::from_le_bytes(words[at]))
}

/// Both protocols start a head with a length and an address.
fn decode_head(bytes: &[u8; HEAD_LEN]) -> (Span, u64) {
    let [len, start, last] = decode_words(bytes);
    (Span::new(start, len), last)
}
