//! One way of reaching peers, from registration to closing.

use crate::{
    Descriptor, DescriptorRequest, Fault, Lane, LaneError, NicAccess, Peer, Region, RegionFile,
    Result, Value,
};
use alloc::{boxed::Box, string::String, sync::Arc};
use core::{net::IpAddr, pin::Pin};
use kvferry_core::address::{Direction, Span};

/// A future that runs on the engine's executor. It may be dropped at any `await`.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The second half of [`Transport::register`], which opens the region to peers.
pub type Publish<'a> = Box<dyn FnOnce() + 'a>;

/// Both ends of one way to move bytes: it serves this engine's regions to peers, and opens
/// [`Lane`]s to theirs.
///
/// An engine has a list of transports, the best first and TCP last. It tells all of them of every
/// region, and reaches a peer by the first one that connects.
///
/// Three methods take memory back from peers: [`unregister`](Self::unregister),
/// [`fence`](Self::fence) and [`close`](Self::close). None may wait for a peer. While an earlier
/// access goes on they fail with [`FaultKind::Busy`](crate::FaultKind::Busy), and the engine calls
/// them again.
pub trait Transport: Send + Sync {
    /// What the engine must do for this transport. The answer never changes.
    fn capabilities(&self) -> Capabilities;

    /// Lets a transport whose peers map memory put a file behind a mapping that the engine has just
    /// made for its buffers. Gives the file for their [`Region`]s, and what keeps it open. With a
    /// `_huge_page_len`, the file must have HugeTLB pages of that length, all set aside at once.
    ///
    /// # Safety
    /// `_span` must be a whole mapping of the caller's, which nothing uses yet.
    unsafe fn share(
        &self,
        _span: Span,
        _huge_page_len: Option<u64>,
    ) -> Result<Option<(RegionFile, Box<dyn Send + Sync>)>> {
        Ok(None)
    }

    /// Does what is slow or can fail in adding a region, with no lock held. Peers must not reach
    /// the region until the engine calls the result, which it drops instead if the registration
    /// fails elsewhere. `nic_access` is given for a device's memory, if the device offers it.
    fn register<'a>(
        &'a self,
        region: &'a Arc<Region>,
        nic_access: Option<&NicAccess>,
    ) -> Result<Publish<'a>>;

    /// Cuts peers off from a region, which may be one that was never published. Its in-flight guard
    /// is closed by now, and the engine waits for that to drain, so a transport that copies only in
    /// [`Region::with_memory`] just forgets the region.
    fn unregister(&self, region: &Region) -> Result<(), Fault>;

    /// Called after the engine has changed the fencing words in `words`. On success, no write goes
    /// on under their old values.
    fn fence(&self, words: Span) -> Result<(), Fault>;

    /// Adds what peers need in order to connect, with a version, by [`Descriptor::set`].
    fn describe(&self, descriptor: &mut Descriptor, request: &DescriptorRequest<'_>);

    /// Opens a lane that is ready for operations. Gives `None` for a peer that this transport is
    /// not meant for, and [`LaneError::unsupported`] for one that it should reach and cannot. With
    /// either, the engine tries the next transport.
    ///
    /// A kvferry peer has admitted this engine over TCP before any other transport is asked.
    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>>;

    /// Answers what an admitted peer has sent by [`Control::handshake`](crate::Control::handshake).
    /// Gives `None` if the message is another transport's.
    fn accept<'a>(&'a self, _handshake: &'a Value) -> Option<BoxFuture<'a, Result<Value>>> {
        None
    }

    /// While paused, the transport serves no peer: another engine has taken this one's name.
    fn set_paused(&self, is_paused: bool);

    /// Turns peers away for good. On success, none reaches any region.
    fn close(&self) -> Result<(), Fault>;

    /// Frees what the engine's own transfers needed. Called after `close`, once those have stopped.
    fn shut_down(&self) {}

    /// Fails as a lane would, unless lanes can use all of `_spans` as local memory. Only a
    /// transport that [pins memory](Capabilities::pins_memory) is asked.
    fn check_local(&self, _spans: &mut dyn Iterator<Item = Span>) -> Result<(), Fault> {
        Ok(())
    }

    /// The bytes that peers have moved through this transport, in their direction, if it can tell.
    fn served_len(&self, _direction: Direction) -> u64 {
        0
    }

    /// Why [`connect`](Self::connect) would pass over the peer, for `kvferry doctor`.
    fn obstacle(&self, _peer: &Descriptor) -> Option<String> {
        None
    }

    /// An admitted peer at `_address` has sent its own descriptor while asking for ours, as
    /// Mooncake does.
    fn handle_peer_descriptor(&self, _peer: &Descriptor, _address: IpAddr) {}
}

/// What the engine must know of a [`Transport`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// What log messages call the transport.
    pub name: &'static str,
    /// Whether it pins registered pages, and needs local memory to be registered too. It is then
    /// given the engine's arenas whole, and its bounce buffers, and not each buffer in an arena.
    /// Its `unregister` must not stay busy for long, since the engine waits for arenas and bounce
    /// buffers without a deadline.
    pub pins_memory: bool,
    /// How it gets at a device's memory.
    pub device_reach: DeviceReach,
    /// Whether its lanes stop being reusable when their peer exits. If not, the engine keeps a TCP
    /// lane beside each, which does.
    pub notices_peer_exit: bool,
    /// Whether a small transfer is over sooner than a thread could sleep and be woken.
    pub has_low_latency: bool,
}

/// How a [`Transport`] gets at a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceReach {
    /// Not at all. The engines at both ends copy it through host memory.
    None,
    /// The target copies what a request names, so the initiator need not know where that lies.
    Relayed,
    /// Directly, wherever [`check_local`](Transport::check_local) says so.
    Direct,
    /// Directly, by links that serve nothing else. Its lanes are never staged. The engine asks them
    /// to [prepare](Lane::prepare) for each transfer of local device memory, and for no other.
    Exclusive,
}

impl Capabilities {
    /// The capabilities of a transport for host memory that pins nothing and notices a peer's exit.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            pins_memory: false,
            device_reach: DeviceReach::None,
            notices_peer_exit: true,
            has_low_latency: false,
        }
    }
}
