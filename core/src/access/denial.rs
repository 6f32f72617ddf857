//! Why a peer is turned away, in words for each end.

/// The two ways to admit a peer, as the end of a message.
pub const REMEDIES: &str = "give both ends the same KVFERRY_TOKEN, or list its address in this \
                            end's KVFERRY_TRUSTED_NETWORKS";

/// What a target sends in place of its first reply, before it closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// The target has no token, and the peer is on another host.
    OtherHost = 1,
    /// The target has no token, and the peer is a process of neither its user nor root.
    OtherUser = 2,
    /// The target has a token, and the peer did not offer to prove it.
    NoToken = 3,
    /// The target is a sidecar, which takes no token, and the peer is in none of its networks.
    Unlisted = 4,
    /// The target has no token, and the peer was a process of its host that has closed its socket,
    /// which then has no user.
    Closed = 5,
}

impl Denial {
    /// Its bytes, which start no other reply. Read as Mooncake's they are an impossible length.
    pub fn encode(self) -> [u8; 8] {
        let mut bytes = *b"\xff\0kvdeny";
        bytes[1] = self as u8;
        bytes
    }

    /// Reads a denial, unless the bytes are another reply.
    pub fn decode(bytes: &[u8; 8]) -> Option<Self> {
        [Self::OtherHost, Self::OtherUser, Self::NoToken, Self::Unlisted, Self::Closed]
            .into_iter()
            .find(|it| it.encode() == *bytes)
    }

    /// The cause and the remedies, for the initiator's error.
    pub fn for_initiator(self) -> &'static str {
        macro_rules! with_remedies {
            ($cause:literal) => {
                concat!(
                    $cause,
                    "; give both ends the same KVFERRY_TOKEN, or list this host's address in the \
                     peer's KVFERRY_TRUSTED_NETWORKS"
                )
            };
        }
        match self {
            Self::OtherHost => with_remedies!("the peer admits only processes of its own host"),
            Self::OtherUser | Self::Closed => {
                with_remedies!("the peer admits only processes of its own user")
            }
            Self::NoToken => with_remedies!("the peer has a KVFERRY_TOKEN, and none was proved"),
            Self::Unlisted => "the peer is a sidecar; list this host's address in its NETWORKS",
        }
    }

    /// The cause alone, for the target's log.
    pub fn for_target(self) -> &'static str {
        match self {
            Self::OtherHost => "it is on another host",
            Self::OtherUser => "it is another user's",
            Self::Closed => "it closed before the kernel could tell its user",
            Self::NoToken => "it has no KVFERRY_TOKEN",
            Self::Unlisted => "it is in none of the networks",
        }
    }
}
