//! Mooncake's control frames: a length, a type byte and a JSON body.

/// The length of a frame's prefix: its length field and its type byte.
pub const PREFIX_LEN: usize = 9;
/// The longest frame that a Mooncake peer takes by default, counted from the type byte.
pub const FRAME_LEN_MAX_DEFAULT: u64 = 1 << 20;

/// What a frame is about. A reply has the kind of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The RDMA handshake.
    Connection = 0,
    /// The exchange of descriptors.
    Metadata = 1,
    /// A message for the peer's application.
    Notify = 2,
    /// A liveness check.
    Probe = 3,
}

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The frame's type.
    pub kind: Kind,
    /// How many bytes of JSON follow.
    pub body_len: u64,
}

/// Why a frame is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PrefixError {
    /// It has no body.
    #[error("the control frame is empty")]
    Empty,
    /// It is above the limit.
    #[error("a control frame of {len} bytes is above the limit of {len_max}")]
    TooLong {
        /// The frame's length.
        len: u64,
        /// The limit.
        len_max: u64,
    },
    /// Its type byte is none of [`Kind`].
    #[error("unknown control frame type {0}")]
    Kind(u8),
}

impl Prefix {
    /// Its bytes, if the frame is within `len_max`.
    pub fn encode(self, len_max: u64) -> Result<[u8; PREFIX_LEN], PrefixError> {
        let len = check_len(self.body_len.saturating_add(1), len_max)?;
        let mut bytes = [self.kind as u8; PREFIX_LEN];
        bytes[..8].copy_from_slice(&len.to_le_bytes());
        Ok(bytes)
    }

    /// Reads a prefix, so that a frame above `len_max` is refused before its body is read.
    pub fn decode(bytes: &[u8; PREFIX_LEN], len_max: u64) -> Result<Self, PrefixError> {
        let [len @ .., kind] = *bytes;
        let body_len = check_len(u64::from_le_bytes(len), len_max)? - 1;
        let kinds = [Kind::Connection, Kind::Metadata, Kind::Notify, Kind::Probe];
        let kind = *kinds.get(usize::from(kind)).ok_or(PrefixError::Kind(kind))?;
        Ok(Self { kind, body_len })
    }
}

fn check_len(len: u64, len_max: u64) -> Result<u64, PrefixError> {
    match len {
        0 | 1 => Err(PrefixError::Empty),
        _ if len > len_max => Err(PrefixError::TooLong { len, len_max }),
        _ => Ok(len),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn length_counts_the_type_byte() {
        let (probe, bytes) =
            (Prefix { kind: Kind::Probe, body_len: 2 }, [3, 0, 0, 0, 0, 0, 0, 0, 3]);
        assert_eq!(probe.encode(3), Ok(bytes));
        assert_eq!(Prefix::decode(&bytes, 3), Ok(probe));
        assert_eq!(Prefix::decode(&bytes, 2), Err(PrefixError::TooLong { len: 3, len_max: 2 }));
    }

    #[test]
    fn empty_and_unknown_frames_are_refused() {
        assert_eq!(Prefix::decode(&[0; 9], 9), Err(PrefixError::Empty));
        assert_eq!(Prefix::decode(&[2, 0, 0, 0, 0, 0, 0, 0, 4], 9), Err(PrefixError::Kind(4)));
    }

    #[test]
    fn default_limit_is_mooncakes() {
        let frame =
            |body_len| Prefix { kind: Kind::Notify, body_len }.encode(FRAME_LEN_MAX_DEFAULT);
        assert!(frame(1_048_575).is_ok() && frame(1_048_576).is_err());
    }
}
