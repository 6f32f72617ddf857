//! The access token, and the handshake that every connection passes when one is set.

use crate::{
    Error, ErrorKind, Result,
    config::unquote,
    node::Node,
    runtime::{self, net},
};
use kvferry_core::access::{Challenge, GREETING, Key, Purpose, Secret, Side, WORD_LEN};
use nix::{errno::Errno, libc};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    str::FromStr,
    time::Duration,
};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// The secret that lets engines into a cluster. Parse it from its text; it never prints.
///
/// Space and a pair of quotes around the text do not count.
#[derive(Clone, Debug)]
pub struct Token(Secret);

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match unquote(text) {
            "" => Err(Error::invalid("the token is empty")),
            // Bytes that were not UTF-8 have all become this, so less of the secret is left.
            text if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(Error::invalid("the token is not UTF-8 text"))
            }
            text => Ok(Self(Secret::new(text.as_bytes()))),
        }
    }
}

/// A connection that has passed the handshake, or needed none.
pub(crate) struct Pass {
    key: Option<Key>,
    side: Side,
}

impl Pass {
    /// Sends `message`, and under a token a proof that it is ours.
    pub(crate) async fn send(&self, stream: &TcpStream, mut message: Vec<u8>) -> io::Result<()> {
        if let Some(key) = &self.key {
            message.extend(key.prove(self.side, &message));
        }
        net::write(stream, &message).await
    }

    /// Whether the peer goes on to prove that `message`, which has just come, is its own.
    pub(crate) async fn confirm(&self, stream: &TcpStream, message: &[u8]) -> io::Result<bool> {
        let Some(key) = &self.key else { return Ok(true) };
        let sender = if self.side == Side::Target { Side::Initiator } else { Side::Target };
        Ok(key.accepts(sender, message, &net::read_array(stream).await?))
    }
}

/// The initiator's side of the handshake.
pub(crate) async fn enter(
    stream: &TcpStream,
    token: Option<&Token>,
    purpose: Purpose,
) -> Result<Pass> {
    let side = Side::Initiator;
    let Some(Token(secret)) = token else { return Ok(Pass { key: None, side }) };
    let lacks = |_| denied("the peer has no KVFERRY_TOKEN, or is exiting or overloaded");
    let differs = |_| denied("the peer's KVFERRY_TOKEN differs from ours");

    let ours = challenge()?;
    net::write(stream, &[&GREETING[..], &ours].concat()).await.map_err(lacks)?;
    let theirs = receive_challenge(stream).await.map_err(lacks)?;
    let pass = Pass { key: Some(secret.key(purpose, &ours, &theirs)), side };
    pass.send(stream, Vec::new()).await.map_err(differs)?;
    match pass.confirm(stream, &[]).await.map_err(differs)? {
        true => Ok(pass),
        false => Err(denied("the peer's proof of KVFERRY_TOKEN is false")),
    }
}

/// The target's side of the handshake. A peer that fails it is logged.
pub(crate) async fn admit(
    node: &Node,
    stream: &TcpStream,
    peer: SocketAddr,
    purpose: Purpose,
) -> Option<Pass> {
    let Some(token) = &node.config.token else {
        return Some(Pass { key: None, side: Side::Target });
    };
    let result = runtime::within(HANDSHAKE_TIMEOUT, examine(stream, token, purpose)).await;
    let result = result.unwrap_or_else(|| Err(denied("it did not prove KVFERRY_TOKEN in time")));
    result.map_err(|cause| node.denials.warn(format_args!("turned {peer} away: {cause}"))).ok()
}

pub(crate) async fn examine(
    stream: &TcpStream,
    Token(secret): &Token,
    purpose: Purpose,
) -> Result<Pass> {
    let theirs = receive_challenge(stream).await.map_err(|_| denied("it has no KVFERRY_TOKEN"))?;
    let left = |_| denied("it left before it had proved KVFERRY_TOKEN");

    let ours = challenge()?;
    net::write(stream, &[&GREETING[..], &ours].concat()).await.map_err(left)?;
    let pass = Pass { key: Some(secret.key(purpose, &theirs, &ours)), side: Side::Target };
    if !pass.confirm(stream, &[]).await.map_err(left)? {
        return Err(denied("its KVFERRY_TOKEN differs from ours"));
    }
    pass.send(stream, Vec::new()).await.map_err(left)?;
    Ok(pass)
}

/// The greeting is read alone, since a stranger's whole request may be shorter than a challenge.
async fn receive_challenge(stream: &TcpStream) -> io::Result<Challenge> {
    match net::read_array(stream).await? {
        GREETING => net::read_array(stream).await,
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub(crate) fn challenge() -> Result<Challenge> {
    let mut bytes = [0; WORD_LEN];
    // SAFETY: the pointer and the length are those of `bytes`.
    let result = unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    // A request of up to 256 bytes is filled whole, or fails.
    Errno::result(result).map_err(|e| Error::os(ErrorKind::Exhausted, "no random bytes", e))?;
    Ok(bytes)
}

pub(crate) fn random() -> Result<u64> {
    challenge().map(|bytes| u64::from_le_bytes(std::array::from_fn(|at| bytes[at])))
}

pub(crate) fn denied(cause: &str) -> Error {
    Error::new(ErrorKind::Denied, cause)
}
