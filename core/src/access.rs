//! Who is admitted: a peer that proves a token, one in a trusted [`Network`], or else only a
//! [process of this host](local).
//!
//! In the token's handshake, each end sends a random challenge. Then the initiator, and after it
//! the target, sends a proof: a MAC under a key that the token, both challenges and the
//! connection's purpose give. So a proof is of no use on another connection, and the target proves
//! nothing to a stranger.

mod denial;
pub mod local;
mod network;

pub use denial::{Denial, REMEDIES};
pub use network::{MalformedNetwork, Network};

use core::fmt;
use hmac_sha256::HMAC;

/// What precedes a challenge: a mark, and the handshake's version. Read as Mooncake's protocols it
/// is an impossible length, so a Mooncake peer closes at once.
pub const GREETING: [u8; 8] = *b"\x01kvtoken";
/// What a target without a token answers to a greeting, if it admits that peer all the same.
pub const WAIVER: [u8; 8] = *b"\x01kvwaive";
/// The length of a [`Challenge`] and of a [`Proof`].
pub const WORD_LEN: usize = 32;

/// Random bytes that are used once.
pub type Challenge = [u8; WORD_LEN];
/// An HMAC-SHA-256.
pub type Proof = [u8; WORD_LEN];

/// The secret that a cluster shares. It never prints.
#[derive(Clone)]
pub struct Secret([u8; WORD_LEN]);

/// What a connection is for. The handshake succeeds only if both ends agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// One request to a control port.
    Control,
    /// Transfers with one engine.
    Data {
        /// The number in that engine's descriptor.
        instance: u64,
    },
    /// A channel of messages: to a server of the store, or beside an NPU's link.
    Store,
    /// One HTTP request.
    Http,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that connected.
    Initiator = 0,
    /// The end that accepted.
    Target = 1,
}

/// The key of one connection.
pub struct Key([u8; WORD_LEN]);

impl Secret {
    /// The secret of those who know `token`.
    pub fn new(token: &[u8]) -> Self {
        Self(HMAC::mac(token, GREETING))
    }

    /// The key of the connection on which these challenges were sent.
    pub fn key(&self, purpose: Purpose, initiator: &Challenge, target: &Challenge) -> Key {
        let (tag, number) = match purpose {
            Purpose::Control => (0, 0),
            Purpose::Data { instance } => (1, instance),
            Purpose::Store => (2, 0),
            Purpose::Http => (3, 0),
        };
        Key(mac(&self.0, &[&[tag], &number.to_le_bytes(), initiator, target]).finalize())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Key {
    /// Proves that `side` sent `message`. In the handshake the message is empty.
    pub fn prove(&self, side: Side, message: &[u8]) -> Proof {
        mac(&self.0, &[&[side as u8], message]).finalize()
    }

    /// Whether `proof` is what [`prove`](Key::prove) gives. Takes constant time.
    #[must_use]
    pub fn accepts(&self, side: Side, message: &[u8], proof: &Proof) -> bool {
        mac(&self.0, &[&[side as u8], message]).finalize_verify(proof)
    }
}

fn mac(key: &[u8; WORD_LEN], parts: &[&[u8]]) -> HMAC {
    let mut mac = HMAC::new(key);
    parts.iter().for_each(|part| mac.update(part));
    mac
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATA: Purpose = Purpose::Data { instance: 0 };

    fn key(token: &str, purpose: Purpose, initiator: u8, target: u8) -> Key {
        Secret::new(token.as_bytes()).key(purpose, &[initiator; WORD_LEN], &[target; WORD_LEN])
    }

    #[test]
    fn proof_holds_only_for_its_own_connection_side_and_message() {
        let ours = key("token", DATA, 1, 2);
        let proof = key("token", DATA, 1, 2).prove(Side::Initiator, b"");
        assert!(ours.accepts(Side::Initiator, b"", &proof));
        assert!(!ours.accepts(Side::Target, b"", &proof));
        assert!(!ours.accepts(Side::Initiator, b"\0", &proof));
        for other in [
            key("token\0", DATA, 1, 2),
            key("token", Purpose::Control, 1, 2),
            key("token", Purpose::Data { instance: 1 }, 1, 2),
            key("token", DATA, 3, 2),
            key("token", DATA, 1, 3),
            key("token", DATA, 2, 1),
        ] {
            assert!(!other.accepts(Side::Initiator, b"", &proof));
        }
    }

    #[test]
    fn printed_secret_tells_nothing() {
        assert_eq!(alloc::format!("{:?}", Secret::new(b"hush")), "..");
    }
}
