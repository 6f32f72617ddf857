//! What a transport that serves requests on sockets leaves to staging: device memory.

use crate::{expiry::Expiry, socket::Stream};
use kvferry_core::address::Span;
use kvferry_hal::{BoxFuture, Region, Result};
use std::{net::SocketAddr, sync::Arc};

/// The target's side of staging, as the owner of a data port sees it.
pub trait DeviceService: Send + Sync {
    /// Starts to serve a request that names device memory. Each range comes with the region that
    /// holds it. A write has an `expiry`, and a read has none.
    fn relay(
        self: Arc<Self>,
        ranges: Vec<(Span, Arc<Region>)>,
        expiry: Option<Expiry>,
    ) -> Box<dyn Relay>;

    /// Takes over a connection to the data port that has said hello as a device control channel.
    fn serve(self: Arc<Self>, stream: Stream, peer: SocketAddr) -> BoxFuture<'static, ()>;
}

/// Takes the payload of one request through host memory, part by part.
///
/// # Safety
/// The ranges that [`next`](Self::next) gives must be host memory, none of them empty. Each must
/// lie in a region of the request, or be free to read and write until the next call or the drop.
pub unsafe trait Relay: Send {
    /// Where the next bytes of payload go to or come from, once the socket has moved the last part.
    /// Empty when all of the request is in its destination.
    ///
    /// After [`ErrorKind::TimedOut`](kvferry_hal::ErrorKind::TimedOut) the write has only expired,
    /// and this may be called again when it is extended.
    fn next(&mut self) -> BoxFuture<'_, Result<&[Span]>>;
}
