//! A peer, as a transport sees it while it connects.

use crate::{BoxFuture, Descriptor, Result, Value};
use alloc::{string::String, sync::Arc};
use core::net::SocketAddr;

/// Another engine, kvferry or Mooncake.
#[non_exhaustive]
pub struct Peer {
    /// What the caller calls it.
    pub name: String,
    /// What it says of itself. After the first lane is open, only its first buffer is kept.
    pub descriptor: Descriptor,
    /// Its control port.
    pub control: Arc<dyn Control>,
    /// Where the descriptor came from, unless that was a metadata service.
    pub control_address: Option<SocketAddr>,
    /// Where its data port has answered. TCP sets this.
    pub data_address: Option<SocketAddr>,
    /// Whether it is this very engine behind NAT, whose descriptor's host may not lead back here.
    pub is_self: bool,
}

impl Peer {
    /// A peer whose addresses are not known yet.
    pub fn new(name: String, descriptor: Descriptor, control: Arc<dyn Control>) -> Self {
        let (control_address, data_address) = (None, None);
        Self { name, descriptor, control, control_address, data_address, is_self: false }
    }
}

/// A peer's control port, at one address. The engine does admission and framing. The requests have
/// no deadline of their own.
pub trait Control: Send + Sync {
    /// The host and the port.
    fn address(&self) -> (&str, u16);

    /// Asks for the peer's descriptor. With `buffers_from`, the peer itself is asked for the
    /// buffers from that address on.
    fn describe(
        &self,
        lookup: Lookup,
        buffers_from: Option<u64>,
    ) -> BoxFuture<'_, Result<Reply<Descriptor>>>;

    /// Sends a JSON object to the peer's [`Transport::accept`](crate::Transport::accept).
    fn handshake(&self, lookup: Lookup, message: Value) -> BoxFuture<'_, Result<Reply<Value>>>;
}

/// Whether a request follows a peer that has moved, by its name in the metadata service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// The request goes to the address that is known.
    Never,
    /// Any address that works will do, so a slow service is not waited for.
    Recent,
    /// The request goes where the service says now, unless the service fails.
    Latest,
}

/// A peer's answer.
pub struct Reply<T> {
    /// What it said.
    pub body: T,
    /// Where it was found.
    pub control: Arc<dyn Control>,
}
