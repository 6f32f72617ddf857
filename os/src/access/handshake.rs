//! How a connection opens: with the token's handshake, with none, or with a denial.

use super::{Access, Token, challenge, check_reply, denied};
use crate::{net, socket};
use kvferry_core::{
    access::{Challenge, Denial, GREETING, Key, Purpose, Side, WAIVER},
    frame::native::HELLO_MAGIC,
};
use kvferry_hal::{Error, ErrorKind, Result};
use std::{io, net::TcpStream};

/// A connection that has passed the handshake, or needed none.
pub struct Admitted {
    key: Option<Key>,
    side: Side,
}

impl Admitted {
    /// For an initiator that offers no token.
    pub const PLAIN: Self = Self { key: None, side: Side::Initiator };

    /// Sends `message`, and under a token a proof that it is ours.
    pub async fn send(&self, stream: &TcpStream, mut message: Vec<u8>) -> io::Result<()> {
        if let Some(key) = &self.key {
            message.extend(key.prove(self.side, &message));
        }
        net::write(stream, &message).await
    }

    /// Whether the peer goes on to prove that `message`, which has just come, is its own.
    pub async fn confirm(&self, stream: &TcpStream, message: &[u8]) -> io::Result<bool> {
        let Some(key) = &self.key else { return Ok(true) };
        let sender = if self.side == Side::Target { Side::Initiator } else { Side::Target };
        Ok(key.accepts(sender, message, &net::read_array(stream).await?))
    }
}

/// The initiator's side. Without a token it sends nothing, and a denial comes as the first reply.
pub async fn enter(stream: &TcpStream, access: &Access, purpose: Purpose) -> Result<Admitted> {
    let Some(Token(secret)) = &access.token else { return Ok(Admitted::PLAIN) };
    let lacks = || denied("the peer has no KVFERRY_TOKEN, or is exiting or overloaded");
    let differs = |_| denied("the peer's KVFERRY_TOKEN differs from ours");

    let ours = challenge()?;
    net::write(stream, &[&GREETING[..], &ours].concat()).await.map_err(|_| lacks())?;
    let theirs = match net::read_array(stream).await.map_err(|_| lacks())? {
        GREETING => net::read_array(stream).await.map_err(|_| lacks())?,
        WAIVER => {
            let address = stream.peer_addr().map_err(|_| lacks())?;
            return access.check_target(address.ip()).map(|()| Admitted::PLAIN);
        }
        reply => return check_reply(&reply).and(Err(lacks())),
    };
    let admitted =
        Admitted { key: Some(secret.key(purpose, &ours, &theirs)), side: Side::Initiator };
    admitted.send(stream, Vec::new()).await.map_err(differs)?;
    match admitted.confirm(stream, &[]).await.map_err(differs)? {
        true => Ok(admitted),
        false => Err(denied("the peer's proof of KVFERRY_TOKEN is false")),
    }
}

/// The target's side on an engine's port. `origin` is what [`Access::check_origin`] has said.
pub async fn admit(
    stream: &TcpStream,
    access: &Access,
    origin: std::result::Result<(), Denial>,
    purpose: Purpose,
) -> Result<Admitted> {
    let left = |error| Error::os(ErrorKind::Unreachable, "it left", error);
    let opening = net::peek_array(stream).await.map_err(left)?;
    match (opening, &access.token, origin) {
        (GREETING, Some(token), _) => return examine(stream, token, purpose).await,
        (GREETING, None, Ok(())) => {
            receive_challenge(stream).await.map_err(left)?;
            net::write(stream, &WAIVER).await.map_err(left)?;
        }
        (_, _, Ok(())) => {}
        (_, _, Err(denial)) => {
            let is_kvferry = [GREETING, HELLO_MAGIC.to_le_bytes()].contains(&opening);
            if is_kvferry || purpose == Purpose::Control {
                return Err(refuse(stream, denial).await);
            }
            // A Mooncake peer could take a denial for the payload of its read.
            socket::reset(stream);
            return Err(denied(denial.for_target()));
        }
    }
    Ok(Admitted { key: None, side: Side::Target })
}

/// Tells the peer of `denial`, and gives the error for our log.
pub(crate) async fn refuse(stream: &TcpStream, denial: Denial) -> Error {
    // A peer that has left needs no telling.
    let _ = net::write(stream, &denial.encode()).await;
    denied(denial.for_target())
}

/// The target's side of the token's handshake.
pub(crate) async fn examine(
    stream: &TcpStream,
    Token(secret): &Token,
    purpose: Purpose,
) -> Result<Admitted> {
    let left = |_| denied("it left before it had proved KVFERRY_TOKEN");
    let (theirs, ours) = (receive_challenge(stream).await.map_err(left)?, challenge()?);
    net::write(stream, &[&GREETING[..], &ours].concat()).await.map_err(left)?;
    let admitted = Admitted { key: Some(secret.key(purpose, &theirs, &ours)), side: Side::Target };
    if !admitted.confirm(stream, &[]).await.map_err(left)? {
        return Err(denied("its KVFERRY_TOKEN differs from ours"));
    }
    admitted.send(stream, Vec::new()).await.map_err(left)?;
    Ok(admitted)
}

async fn receive_challenge(stream: &TcpStream) -> io::Result<Challenge> {
    match net::read_array(stream).await? {
        GREETING => net::read_array(stream).await,
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
