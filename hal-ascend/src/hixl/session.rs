//! The target's end of a session, which has a HIXL server for its one initiator.

use super::{
    Bound, Shared,
    npu::{Link, unsupported},
    objects::Server,
    port::{self, Reservation},
    protocol::{self, BATCH_TIMEOUT_MAX, CONNECT_TIMEOUT, Open, Opened, Request, Token},
    threads::Thread,
};
use kvferry_core::address::{Direction, FencingToken, RemoteAddr, Span};
use kvferry_hal::{Error, Memory, PeerAccess, Region, Result};
use kvferry_os::{
    channel::Channel,
    executor,
    panic::Unpoisoned,
    socket::{has_ended, is_our_ip},
};
use std::{
    net::{Shutdown, SocketAddr},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

/// How long an initiator is given to destroy its client.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// An unexpected client that connects to HIXL's port is noticed within this time.
const PORT_CHECK_PERIOD: Duration = Duration::from_millis(1);
/// A wait for a request has no deadline, and wakes this seldom.
const IDLE_PERIOD: Duration = Duration::from_secs(3600);

struct Session<'a> {
    shared: &'a Shared,
    thread: &'a Thread,
    channel: Channel,
    /// Our end of the channel, and the initiator's.
    addresses: (SocketAddr, SocketAddr),
}

/// Why a session has no server.
struct Decline {
    /// The memory of ours for which another session would be declined too.
    span: Span,
    /// `None` if the link is just not meant for that memory.
    cause: Option<Error>,
}

impl<E: Into<Error>> From<E> for Decline {
    fn from(cause: E) -> Self {
        Self { span: super::ALL_MEMORY, cause: Some(cause.into()) }
    }
}

pub(super) async fn serve(shared: &Shared, thread: &Thread, channel: Channel) {
    let (Ok(ours), Ok(theirs)) = (channel.stream().local_addr(), channel.stream().peer_addr())
    else {
        return;
    };
    if let Err(error) = (Session { shared, thread, channel, addresses: (ours, theirs) }).run().await
    {
        log::info!("ended the NPU session of {theirs}: {error}");
    }
}

impl Session<'_> {
    async fn run(mut self) -> Result<()> {
        // We wait for a batch's `End` as long as the initiator's host answers on TCP.
        self.channel.expect_delivery_within(2 * BATCH_TIMEOUT_MAX)?;
        let open: Open =
            self.thread.within(CONNECT_TIMEOUT, protocol::receive(&mut self.channel)).await?;
        let (server, address, reply) = match self.start_server(&open) {
            Ok(started) => started,
            Err(Decline { span, cause }) => {
                let cause = cause.map(|cause| cause.to_string());
                let reply = Opened::Declined { range: (span.start, span.len), cause };
                return self.send(&reply).await;
            }
        };
        self.send(&reply).await?;
        self.thread.within(2 * CONNECT_TIMEOUT, self.await_client(&server, address)).await?;
        let is_wanted = |shared: &Shared, thread: &Thread| {
            !(server.0.is_outdated() || thread.is_closed() || shared.is_paused.load(Relaxed))
        };
        loop {
            let (shared, thread) = (self.shared, self.thread);
            let goes_on = |_: &_| is_wanted(shared, thread).then(|| Instant::now() + IDLE_PERIOD);
            let request =
                executor::with_moving_deadline(goes_on, protocol::receive(&mut self.channel));
            match request.await.transpose()? {
                Some(Request::Begin { is_write, token, timeout }) => {
                    let direction = if is_write { Direction::Write } else { Direction::Read };
                    self.serve_batch(open.link, direction, token, timeout).await?;
                }
                Some(Request::End { .. }) => return Err(Error::malformed("no batch has begun")),
                None => break,
            }
        }
        // HIXL expects the client to be destroyed first. A frozen one need not be waited for, since
        // it starts no batch without our answer.
        let _ = self.channel.stream().shutdown(Shutdown::Write);
        let disconnected = async { while self.channel.receive().await.is_ok() {} };
        executor::within(DISCONNECT_TIMEOUT, disconnected).await;
        Ok(())
    }

    /// Gives a server that listens, its address, and what tells the initiator so.
    fn start_server(&self, open: &Open) -> Result<(Server, SocketAddr, Opened), Decline> {
        let (shared, link) = (self.shared, open.link);
        if open.instance != shared.engine.instance {
            return Err(unsupported("another engine has its port now").into());
        }
        let Bound { binding, npu } = shared.bind()?;
        if !npu.is_linked(link, &open.npu) {
            return Err(Decline { span: super::ALL_MEMORY, cause: None });
        }
        let wanted = Span::new(open.wanted.0, open.wanted.1);
        let wanted =
            shared.regions()?.find(wanted).ok_or(Decline { span: Span::new(0, 0), cause: None })?;
        let decline = |cause| Decline { span: wanted.span(), cause };

        let mut regions = shared.device_regions(link, &binding)?;
        if link == Link::Roce {
            // IPC copies over HCCS, which is several times faster.
            if npu.may_share_memory_with(&open.npu) && is_our_ip(self.addresses.1.ip()) {
                regions.clear();
            }
            let is_segment = open.token.is_some_and(|token| self.is_current(token));
            regions.extend(self.segments(Some(&wanted).filter(|_| is_segment)));
        }
        if !regions.iter().any(|region| Arc::ptr_eq(region, &wanted)) {
            // A stale token must not make the initiator exclude the region.
            let span = if open.token.is_some() { Span::new(0, 0) } else { wanted.span() };
            return Err(Decline { span, cause: None });
        }

        let mut address = self.addresses.0;
        let reservation = Reservation::new(address, shared.engine.ports.clone())?;
        address.set_port(reservation.port());
        let mut server =
            Server::create((shared.hixl, shared.ascend, &binding), &npu.endpoint(link)?, address)?;
        for region in regions {
            let Err(fault) = server.0.add(region.clone()) else { continue };
            // HIXL is slow to refuse a segment, so only a session that asks for it tries it again.
            shared.segments.lock().unpoisoned().retain(|it| it.as_ptr() != Arc::as_ptr(&region));
            if Arc::ptr_eq(&region, &wanted) {
                return Err(decline(Some(fault.into())));
            }
        }
        reservation.hand_over(|| server.listen())?;
        let reply =
            Opened::Listening { npu, port: address.port(), probe_page: server.0.probe_page() };
        Ok((server, address, reply))
    }

    /// The regions that are known to be a store's segments, once `new` is one of them.
    ///
    /// No other host memory is served: it is registered and unregistered often, and each change
    /// takes a new connection.
    fn segments(&self, new: Option<&Arc<Region>>) -> Vec<Arc<Region>> {
        let mut known = self.shared.segments.lock().unpoisoned();
        // HIXL cannot register memory as read-only, so it must never get a table of fencing words.
        let is_fit = |it: &&Arc<Region>| {
            it.memory() == Memory::Host && it.peer_access() == PeerAccess::ReadWrite
        };
        let new = new.filter(is_fit).map(Arc::downgrade);
        known.retain(|it| it.strong_count() > 0 && !new.as_ref().is_some_and(|new| new.ptr_eq(it)));
        known.extend(new);
        known.iter().filter_map(Weak::upgrade).collect()
    }

    async fn await_client(&self, server: &Server, address: SocketAddr) -> Result<()> {
        let mut wanted_at = Instant::now();
        while !port::close_if_connected(address, self.addresses.1.ip())? {
            if !server.0.is_outdated() {
                wanted_at = Instant::now();
            }
            if has_ended(self.channel.stream()) || wanted_at.elapsed() > DISCONNECT_TIMEOUT {
                return Err(unsupported("its client has not connected"));
            }
            executor::sleep(PORT_CHECK_PERIOD).await;
        }
        Ok(())
    }

    /// Returns only when the batch touches our memory no more, however long its initiator is
    /// frozen.
    async fn serve_batch(
        &mut self,
        link: Link,
        direction: Direction,
        token: Option<Token>,
        timeout: Duration,
    ) -> Result<()> {
        let end = Instant::now() + timeout.min(BATCH_TIMEOUT_MAX) + DISCONNECT_TIMEOUT;
        self.thread
            .show_fencing_word(token.filter(|_| direction == Direction::Write).map(|it| it.0));
        let ended = async {
            self.answer(token).await?;
            match protocol::receive(&mut self.channel).await? {
                Request::End { len } => Ok(len),
                Request::Begin { .. } => Err(Error::malformed("a batch has not ended")),
            }
        };
        let ended = ended.await;
        if ended.is_err() {
            // The initiator's NPU may go on though its process or our connection has died.
            executor::sleep(end.saturating_duration_since(Instant::now())).await;
        }
        // After an error the word stays shown until the thread ends, and so until the server is
        // gone.
        self.shared.served_lens[link as usize][direction as usize].fetch_add(ended?, Relaxed);
        self.thread.show_fencing_word(None);
        self.answer(token).await
    }

    async fn answer(&mut self, token: Option<Token>) -> Result<()> {
        let is_current = token.is_none_or(|token| self.is_current(token));
        self.send(&is_current).await
    }

    fn is_current(&self, (word, value): Token) -> bool {
        let table = self.shared.regions().ok().and_then(|it| it.find(Span::new(word, 1)));
        table.is_some_and(|table| table.has_current(FencingToken { word: RemoteAddr(word), value }))
    }

    async fn send(&mut self, message: &impl serde::Serialize) -> Result<()> {
        executor::try_within(CONNECT_TIMEOUT, protocol::send(&mut self.channel, message)).await
    }
}
