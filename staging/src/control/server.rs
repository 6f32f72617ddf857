//! The target's end of a control channel.

use super::{
    RegionList, RemoteRegion, Reply, Request,
    export::IpcExport,
    proof::Secret,
    ring::BounceRing,
    socket::{MessageSocket, garbled, queue},
};
use crate::{Shared, device::Device, locator::is_pinned};
use kvferry_core::address::{Direction, Span};
use kvferry_hal::{Error, ErrorKind, Memory, Region, Result};
use kvferry_os::{
    executor,
    expiry::SessionEntry,
    frame::FrameWriter,
    pending::Pending,
    socket::{Stream, is_our_ip},
};
use std::{
    collections::{HashMap, VecDeque},
    mem,
    net::SocketAddr,
    sync::{Arc, OnceLock, atomic::Ordering},
    task::{Poll, Waker},
};

const REQUEST_LEN_MAX: u32 = 64 << 10;
/// With this many requests unanswered, we read no more.
const REQUEST_COUNT_MAX: usize = 64;
const EXPORT_COUNT_MAX: usize = 1 << 16;

struct Server {
    shared: Arc<Shared>,
    /// Taken only by our drop.
    socket: Option<MessageSocket>,
    outbox: FrameWriter,
    /// `None` if this channel exports nothing.
    secret: Option<Secret>,
    watch: u64,
    /// The count of changes to device regions when we last looked.
    change_count: u64,
    /// Whether the peer has a region list that it takes for current.
    has_listed: bool,
    replies: VecDeque<PendingReply>,
    /// By the peer's number for its import, each with whether it was revoked.
    exports: HashMap<u64, (Arc<IpcExport>, bool)>,
    ring: Option<Arc<OnceLock<BounceRing>>>,
    session_entry: SessionEntry,
}

enum PendingReply {
    Reply(Pending<Reply>),
    Copy(Pending<()>),
}

pub(crate) async fn serve(shared: Arc<Shared>, stream: Stream, peer: SocketAddr) {
    let waker = executor::waker().await;
    let is_same_host = shared.engine.uses_ipc && is_our_ip(peer.ip());
    let mut server = Server {
        secret: stream.local_addr().ok().filter(|_| is_same_host).and_then(Secret::new),
        socket: Some(MessageSocket::new(stream, REQUEST_LEN_MAX)),
        outbox: FrameWriter::default(),
        watch: shared.changes.watch(waker.clone()),
        change_count: 0,
        has_listed: false,
        replies: VecDeque::new(),
        exports: HashMap::new(),
        ring: None,
        session_entry: shared.engine.expiries.add_session(),
        shared,
    };
    if let Err(error) = server.run(&waker).await {
        log::info!("dropped {peer}: {error}");
    }
    server.exports.clear();
}

impl Server {
    async fn run(&mut self, waker: &Waker) -> Result<()> {
        loop {
            self.send_notices();
            self.send_replies(waker);
            // A peer that has hung up has given its copies up, and may have made newer ones.
            let Some(socket) = self.socket.as_mut().filter(|socket| !socket.has_ended()) else {
                return Ok(());
            };
            socket.flush(&mut self.outbox)?;
            let has_room = self.outbox.is_empty() && self.replies.len() < REQUEST_COUNT_MAX;
            match if has_room { socket.receive()? } else { None } {
                Some(request) => {
                    let reply =
                        self.handle(request).unwrap_or_else(|error| Some(ready(Err(error))));
                    self.replies.extend(reply);
                    executor::yield_now().await;
                }
                None => executor::until(socket.event(has_room, &self.outbox)).await,
            }
        }
    }

    fn send_notices(&mut self) {
        let count = self.shared.changes.count();
        if mem::replace(&mut self.change_count, count) == count {
            return;
        }
        if mem::take(&mut self.has_listed) {
            // The notice queues with the replies, so that it cannot overtake the region list.
            self.replies.push_back(ready(Ok(Reply::Changed)));
        }
        let is_paused = self.shared.is_paused.load(Ordering::Relaxed);
        for (&import, (export, is_revoked)) in &mut self.exports {
            if (is_paused || export.is_being_unregistered()) && !mem::replace(is_revoked, true) {
                queue(&mut self.outbox, &Reply::Revoke { import });
            }
        }
    }

    fn send_replies(&mut self, waker: &Waker) {
        let poll = |reply: &mut PendingReply| match reply {
            PendingReply::Reply(reply) => reply.poll(waker),
            PendingReply::Copy(copy) => copy.poll(waker).map(|result| match result {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    Ok(Reply::Expired { time: self.shared.engine.expiries.time() })
                }
                result => result.map(|()| Reply::Copied),
            }),
        };
        while let Some(Poll::Ready(result)) = self.replies.front_mut().map(poll) {
            self.replies.pop_front();
            let reply = result.unwrap_or_else(|error| match error.kind() {
                ErrorKind::Refused => Reply::Refused(error.to_string()),
                _ => Reply::Failed(error.to_string()),
            });
            queue(&mut self.outbox, &reply);
        }
    }

    fn handle(&mut self, request: Request) -> Result<Option<PendingReply>> {
        Ok(Some(match request {
            Request::Release { import } => {
                self.exports.remove(&import);
                return Ok(None);
            }
            Request::Served { is_write, len } => {
                let direction = if is_write { Direction::Write } else { Direction::Read };
                self.shared.served_lens[direction as usize].fetch_add(len, Ordering::Relaxed);
                return Ok(None);
            }
            _ if self.shared.is_paused.load(Ordering::Relaxed) => {
                return Err(Error::new(ErrorKind::Refused, "another engine has our name"));
            }
            Request::ListRegions => ready(self.list_regions().map(Reply::RegionList)),
            Request::Export { import, start, secret, importer } => {
                PendingReply::Reply(self.export(import, start, secret)?.reply(importer))
            }
            Request::OpenRing { device } => PendingReply::Reply(self.open_ring(device)?),
            Request::AwaitStream { device } => {
                let device = self.device_with_regions(device)?;
                PendingReply::Reply(device.run_after(true, |_, _| Ok(Reply::Copied)))
            }
            Request::Copy { is_write, index, ranges, expiry } => {
                let expiry = is_write.then(|| self.session_entry.expiry(1, expiry));
                let ring = self.ring.as_ref().and_then(|it| it.get()).ok_or_else(garbled)?;
                PendingReply::Copy(ring.copy(expiry, index, &ranges)?)
            }
        }))
    }

    fn list_regions(&mut self) -> Result<RegionList> {
        let regions = self.shared.regions()?;
        let describe = |region: &Arc<Region>| match (region.memory(), region.span()) {
            (Memory::Device(device), span @ Span { start, len })
                if !region.in_flight().is_closed() =>
            {
                Some(RemoteRegion { start, len, device, is_direct: is_pinned(&*regions, span) })
            }
            _ => None,
        };
        self.has_listed = true;
        Ok(RegionList {
            regions: regions.device_regions().iter().filter_map(describe).collect(),
            library: self.shared.engine.library.map_or("", |library| library.name()).into(),
            proof: self.secret.as_ref().map(Secret::process_fd),
            awaits_default_stream: self.shared.engine.awaits_default_stream,
        })
    }

    fn export(&mut self, import: u64, start: u64, secret: u64) -> Result<Arc<IpcExport>> {
        if self.secret.as_ref().is_none_or(|ours| ours.value != secret) {
            return Err(Error::new(ErrorKind::Refused, "the process may not inspect the peer's"));
        }
        if self.exports.len() >= EXPORT_COUNT_MAX || self.exports.contains_key(&import) {
            return Err(Error::new(ErrorKind::Exhausted, "it has too many imports"));
        }
        let region = self.shared.regions()?.find(Span::new(start, 1));
        let Some((Memory::Device(index), region)) = region.map(|it| (it.memory(), it)) else {
            let cause = format!("no device has a region at {start:#x}");
            return Err(Error::new(ErrorKind::Refused, cause));
        };
        let export = IpcExport::new(region, self.shared.device(index)?)?;
        self.exports.insert(import, (export.clone(), false));
        Ok(export)
    }

    /// A peer must not make us start a device that the application does not use.
    fn device_with_regions(&self, index: u32) -> Result<Arc<Device>> {
        let regions = self.shared.regions()?.device_regions();
        if !regions.iter().any(|it| it.memory() == Memory::Device(index)) {
            return Err(Error::new(ErrorKind::Refused, "the device has no region"));
        }
        self.shared.device(index)
    }

    fn open_ring(&mut self, index: u32) -> Result<Pending<Reply>> {
        if self.ring.is_some() {
            return Err(Error::new(ErrorKind::Refused, "the channel has a bounce ring already"));
        }
        let (shared, device) = (self.shared.clone(), self.device_with_regions(index)?);
        let place = self.ring.insert(Arc::default()).clone();
        Ok(device.clone().run(move |_, binding| {
            let ring = BounceRing::open(shared.clone(), device, binding)?;
            let start = place.get_or_init(|| ring).start();
            Ok(Reply::BounceRing { start, time: shared.engine.expiries.time() })
        }))
    }
}

fn ready(reply: Result<Reply>) -> PendingReply {
    PendingReply::Reply(Pending::ready(reply))
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.changes.unwatch(self.watch);
        if let Some(socket) = self.socket.take().filter(|_| !self.exports.is_empty()) {
            let exports = self.exports.drain().map(|(_, (export, _))| export);
            self.shared.exports.orphan(socket, exports.collect());
        }
    }
}
