//! The TCP transport, which every engine has and every other transport falls back on.
//!
//! Only the kernel copies payload, straight between the socket and its place in memory. So there
//! is no bounce buffer, a bad address is an error rather than a crash, and no memory is in use
//! between two calls.
//!
//! Read [`Tcp`] first. `lane` starts transfers, and a `session` serves them.

mod dial;
mod exchange;
mod fault;
mod iovecs;
mod lane;
mod server;
mod session;

use dial::Dialer;
use kvferry_core::{
    address::{Direction, Span},
    frame::native,
};
use kvferry_hal::{
    BoxFuture, Capabilities, Descriptor, DescriptorRequest, DeviceReach, Fault, FaultKind, Lane,
    LaneError, ListedBuffer, NicAccess, Peer, Publish, Region, Regions, Result, Transport,
    json_len,
};
use kvferry_os::{
    access::Access, device_service::DeviceService, executor::Workers, expiry::Expiries,
    listener::Listener,
};
use server::Server;
use std::{
    net::IpAddr,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

/// The descriptor's key for the versions of our own protocol that an engine serves.
const VERSIONS_KEY: &str = "versions";
/// Those versions, the latest last.
const VERSIONS: [u64; 2] = [native::VERSION, native::PATTERN_VERSION];

/// What the transport needs to know of its engine.
#[derive(Clone)]
pub struct Settings {
    /// The host that peers are to dial. Empty for the one at which they found the engine.
    pub host: String,
    /// The engine's random number, which kvferry peers say in their hello.
    pub instance: u64,
    /// Whom it admits and trusts.
    pub access: Access,
    /// How long a peer's request may stall.
    pub timeout: Duration,
    /// How long each of a peer's addresses is given to answer.
    pub connect_timeout: Duration,
    /// Whether to speak version 1 of Mooncake's protocol wherever a peer takes it.
    pub forces_mooncake_v1: bool,
}

/// The transport. It keeps no table of regions, but looks each one up as a peer asks for it.
pub struct Tcp {
    port: u16,
    dialer: Arc<Dialer>,
    server: Arc<Server>,
}

impl Tcp {
    /// Serves `regions` on `listener` until the workers stop. Requests for device memory go to
    /// `devices`, which shares the `expiries` of writes.
    pub fn start(
        settings: Settings,
        listener: Listener,
        workers: &Arc<Workers>,
        regions: Weak<dyn Regions>,
        (expiries, devices): (Arc<Expiries>, Option<Arc<dyn DeviceService>>),
    ) -> Self {
        let port = listener.port;
        let server = Arc::new(Server::new(settings.clone(), regions, expiries, devices));
        server.start(listener, workers);
        Self { port, dialer: Arc::new(Dialer::new(settings, workers.clone())), server }
    }
}

impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("TCP");
        capabilities.device_reach = DeviceReach::Relayed;
        capabilities
    }

    fn register(&self, _: &Arc<Region>, _: Option<&NicAccess>) -> Result<Publish<'_>> {
        Ok(Box::new(|| ()))
    }

    /// Sessions enter a region's in-flight guard for each copy, so closing the guard is enough.
    fn unregister(&self, _: &Region) -> Result<(), Fault> {
        Ok(())
    }

    fn fence(&self, words: Span) -> Result<(), Fault> {
        self.server.wait_for_fenced_copies();
        // A copy into a device could take any time, so the caller asks again in place of waiting.
        if self.server.expiries.is_copying_under(words) {
            return Err(Fault::new(FaultKind::Busy, "a copy into a device is still running"));
        }
        Ok(())
    }

    /// Regions that do not fit the list are reachable all the same, since the target checks each
    /// range and no initiator does.
    fn describe(&self, descriptor: &mut Descriptor, request: &DescriptorRequest<'_>) {
        descriptor.tcp_data_host.clone_from(&self.server.settings.host);
        descriptor.tcp_data_port = self.port;
        descriptor.tcp_proto_version = 2;
        descriptor.set(VERSIONS_KEY, VERSIONS);
        // A better transport that Mooncake knows has listed the buffers in its own way.
        if !descriptor.protocol.is_empty() {
            return;
        }
        let name = &descriptor.name;
        let count_max = request.room / (ListedBuffer::BARE_LEN_MAX + json_len(name));
        let list = |span: &Span| ListedBuffer {
            name: name.clone(),
            addr: span.start,
            length: span.len,
            ..ListedBuffer::default()
        };
        let listed = request.regions.iter().take(count_max.try_into().unwrap_or(usize::MAX));
        descriptor.buffers = listed.map(list).collect();
        descriptor.protocol = "tcp".into();
    }

    fn connect<'a>(
        &'a self,
        peer: &'a mut Peer,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Lane>>, LaneError>> {
        Box::pin(async { Ok(Some(Box::new(self.dialer.open_lane(peer).await?) as Box<dyn Lane>)) })
    }

    fn set_paused(&self, is_paused: bool) {
        self.server.is_paused.store(is_paused, Ordering::Relaxed);
    }

    /// Sessions are tasks, and end when the engine stops its workers.
    fn close(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn served_len(&self, direction: Direction) -> u64 {
        self.server.served_lens[direction as usize].load(Ordering::Relaxed)
    }

    fn handle_peer_descriptor(&self, peer: &Descriptor, address: IpAddr) {
        let speaks_only_v1 = peer.protocol == "tcp" && peer.tcp_proto_version < 2;
        if speaks_only_v1 && kvferry_os::socket::is_our_ip(address) {
            self.server.has_old_local_mooncake.store(true, Ordering::Relaxed);
        }
    }
}
