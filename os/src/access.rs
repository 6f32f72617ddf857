//! Whom a process admits, and whom it trusts when it connects.

mod handshake;
mod settings;

pub use handshake::{Admitted, admit, enter};
pub(crate) use handshake::{examine, refuse};
pub use settings::{Networks, Token};

use crate::socket::check_local_peer;
use kvferry_core::access::{Challenge, Denial, REMEDIES, WORD_LEN};
use kvferry_hal::{Error, ErrorKind, Result};
use nix::{errno::Errno, libc};
use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

/// The two settings that admit peers. It prints as who is admitted.
#[derive(Clone, Debug)]
pub struct Access {
    /// With a token, peers must prove it. With none, only this host's user and root are admitted.
    pub token: Option<Token>,
    /// Peers at these addresses are admitted in any case.
    pub trusted_networks: Networks,
}

impl Access {
    /// Whether the peer at `theirs`, connected to `ours`, is admitted without proving a token.
    pub fn check_origin(
        &self,
        ours: SocketAddr,
        theirs: SocketAddr,
    ) -> Result<std::result::Result<(), Denial>> {
        if self.trusted_networks.contains(theirs.ip()) {
            Ok(Ok(()))
        } else if self.token.is_some() {
            Ok(Err(Denial::NoToken))
        } else {
            let unknown = |error| Error::os(ErrorKind::Exhausted, "its user is unknown", error);
            check_local_peer(ours, theirs).map_err(unknown)
        }
    }

    /// Whether we may talk to a target at `address` that proves no token.
    pub fn trusts(&self, address: IpAddr) -> bool {
        self.token.is_none() || self.trusted_networks.contains(address)
    }

    /// Fails unless we [trust](Self::trusts) the target at `address`, which has no token.
    pub fn check_target(&self, address: IpAddr) -> Result<()> {
        self.trusts(address).then_some(()).ok_or_else(|| denied("the peer has no KVFERRY_TOKEN"))
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.token {
            Some(_) => "peers that prove KVFERRY_TOKEN",
            None => "this user's and root's processes on this host",
        })?;
        match self.trusted_networks.is_empty() {
            true => Ok(()),
            false => write!(f, ", and anyone in {}", self.trusted_networks),
        }
    }
}

/// Fresh random bytes.
pub fn challenge() -> Result<Challenge> {
    let mut bytes = [0; WORD_LEN];
    // SAFETY: the pointer and the length are those of `bytes`.
    let result = unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    // A request of up to 256 bytes is filled whole, or fails.
    Errno::result(result).map_err(|e| Error::os(ErrorKind::Exhausted, "no random bytes", e))?;
    Ok(bytes)
}

/// A number that no peer can guess.
pub fn random() -> Result<u64> {
    challenge().map(|bytes| u64::from_le_bytes(std::array::from_fn(|at| bytes[at])))
}

/// The error for a peer that we do not admit or trust.
pub(crate) fn denied(cause: &str) -> Error {
    Error::new(ErrorKind::Denied, cause).with_hint(REMEDIES)
}

/// Fails if a target's first `reply` says that it does not admit us.
pub fn check_reply(reply: &[u8; 8]) -> Result<()> {
    let refusal = |denial: Denial| Err(Error::new(ErrorKind::Denied, denial.for_initiator()));
    Denial::decode(reply).map_or(Ok(()), refusal)
}
