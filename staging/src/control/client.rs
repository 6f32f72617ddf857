//! The initiator's end of a control channel.

use super::{
    Import, Range, RegionList, RemoteRegion, Reply, Request,
    connection::Connection,
    import::{self, Credentials},
    proof,
    socket::{garbled, gone},
};
use crate::{Shared, device::Device};
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_os::{
    grant::{Grant, Grantor},
    pending::Pending,
};
use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::{Duration, Instant},
};

/// Dropping it gives up its copies, its bounce ring and its imports.
pub(crate) struct ControlClient {
    shared: Arc<Shared>,
    connection: Arc<Connection>,
    /// The channel's address, if we may import from its peer.
    exporter: Option<SocketAddr>,
    region_list: Option<(RegionList, Option<Credentials>)>,
    pending_list: Option<Pending<Reply>>,
    /// Where the bounce ring starts, and what gives expiries to the writes through it.
    ring: Option<(u64, Grantor)>,
    pending_ring: Option<Pending<Reply>>,
}

impl ControlClient {
    pub(crate) fn open(
        shared: &Arc<Shared>,
        address: SocketAddr,
        instance: u64,
        is_same_host: bool,
    ) -> Self {
        let connection = Connection::open(shared, address, instance);
        Self {
            shared: shared.clone(),
            connection,
            exporter: is_same_host.then_some(address),
            region_list: None,
            pending_list: None,
            ring: None,
            pending_ring: None,
        }
    }

    /// Fails if the peer is gone, and so may not have seen a copy into its memory.
    pub(crate) fn check(&self) -> Result<()> {
        self.connection.check()
    }

    /// The last region list, however old.
    pub(crate) fn region_list(&self) -> Option<&RegionList> {
        self.region_list.as_ref().map(|it| &it.0)
    }

    /// Asks for a new region list if `is_doubted`, or if the peer has told of a change.
    pub(crate) fn refresh(&mut self, is_doubted: bool) {
        let has_changed = self.connection.take_change();
        if is_doubted || has_changed || self.region_list.is_none() {
            self.pending_list = Some(self.connection.ask(&Request::ListRegions));
        }
    }

    /// Ready once the region list that was last asked for has come.
    pub(crate) fn poll_region_list(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let Some(pending_list) = &mut self.pending_list else { return Poll::Ready(Ok(())) };
        let reply = ready!(pending_list.poll(waker));
        self.pending_list = None;
        let Reply::RegionList(region_list) = reply? else { return Poll::Ready(Err(garbled())) };
        let credentials = self.credentials(&region_list);
        self.region_list = Some((region_list, credentials));
        Poll::Ready(Ok(()))
    }

    /// `None` unless the peer exports regions, has our kind of device, and lets us read its secret.
    fn credentials(&self, list: &RegionList) -> Option<Credentials> {
        let (address, process_fd) = self.exporter.zip(list.proof)?;
        if self.shared.engine.library?.name() != list.library {
            return None;
        }
        let secret = proof::read(address, process_fd);
        if secret.is_none() && !list.regions.is_empty() {
            import::report(&self.shared, "the peer is another user's, or in another pid namespace");
        }
        Some(Credentials { secret: secret?, is_same_process: process_fd.0 == std::process::id() })
    }

    pub(crate) fn has_ring(&self) -> bool {
        self.ring.is_some() || self.pending_ring.is_some()
    }

    /// Where the bounce ring starts.
    pub(crate) fn poll_ring(&mut self, device: u32, waker: &Waker) -> Poll<Result<u64>> {
        if let Some((start, _)) = self.ring {
            return Poll::Ready(Ok(start));
        }
        let open = || self.connection.ask(&Request::OpenRing { device });
        let reply = ready!(self.pending_ring.get_or_insert_with(open).poll(waker))?;
        // Offsets are added to the start, so it must leave room for them.
        let Reply::BounceRing { start: start @ ..=0x7fff_ffff_ffff_ffff, time } = reply else {
            return Poll::Ready(Err(garbled()));
        };
        self.ring = Some((start, Grantor::new(time, Instant::now())));
        Poll::Ready(Ok(start))
    }

    /// The bounce ring must be open. A write is granted time, up to `time_left`.
    pub(crate) fn copy(
        &self,
        is_write: bool,
        (index, ranges): (u8, Vec<Range>),
        time_left: Duration,
    ) -> (Pending<Reply>, Option<Grant>) {
        let grantor = self.ring.filter(|_| is_write).map(|(_, grantor)| grantor);
        let grant = grantor.map(|grantor| grantor.grant(Instant::now(), time_left));
        let expiry = grant.map(|grant| grant.expiry);
        (self.connection.ask(&Request::Copy { is_write, index, ranges, expiry }), grant)
    }

    pub(crate) fn await_stream(&self, device: u32) -> Pending<Reply> {
        self.connection.ask(&Request::AwaitStream { device })
    }

    pub(crate) fn report_served(&self, is_write: bool, len: u64) {
        self.connection.tell(&Request::Served { is_write, len });
    }

    /// Whether the copy that got `reply` was made. If not, it is to be asked for again.
    pub(crate) fn is_copied(&mut self, reply: &Reply, grant: Option<Grant>) -> bool {
        let Some(((_, grantor), grant)) = self.ring.as_mut().zip(grant) else { return true };
        match *reply {
            Reply::Expired { time } => grantor.note_expiring(time, Instant::now()),
            _ => grantor.note_success(grant.start.elapsed()),
        }
        !matches!(reply, Reply::Expired { .. })
    }

    /// The region as `device` reaches it, if it does.
    pub(crate) fn poll_import(
        &self,
        region: RemoteRegion,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Option<Arc<Import>>> {
        // Within a process there is no import to give one device access to another.
        let is_usable = |it: &Credentials| !it.is_same_process || region.device == device.index;
        let credentials = self.region_list.as_ref().and_then(|it| it.1).filter(is_usable);
        let Some(credentials) = credentials else { return Poll::Ready(None) };
        let key = (region.start, device.index);
        self.connection.poll_import(key, waker, |number| {
            let (connection, shared) = (self.connection.clone(), self.shared.clone());
            let opening = Import::new(connection.clone(), device.clone(), number)
                .open(region.start, credentials);
            self.shared.engine.workers.spawn(async move {
                let report = |error: Error| {
                    // After a refusal or a lost connection, the slower path fails too.
                    if error.kind() != ErrorKind::Refused && connection.check().is_ok() {
                        import::report(&shared, error);
                    }
                };
                connection.finish_import(key, number, opening.await.map_err(report).ok());
            });
        })
    }

    /// Whether any of our devices has an import of `region`.
    pub(crate) fn has_import(&self, region: RemoteRegion) -> bool {
        self.connection.has_import(region.start)
    }
}

impl Drop for ControlClient {
    fn drop(&mut self) {
        self.connection.end(gone());
    }
}
