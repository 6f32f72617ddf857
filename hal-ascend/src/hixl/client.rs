//! The initiator's end of a session, with its HIXL client.

use super::{
    Bound, Shared,
    npu::{Link, unsupported},
    objects::Client,
    protocol::{self, BATCH_TIMEOUT_MAX, CONNECT_TIMEOUT, Open, Opened, Request, SERVICE},
    threads::Thread,
};
use kvferry_core::address::{
    Block, Direction, FencingToken, LocalAddr, RemoteAddr, RemoteSpan, Span, word,
};
use kvferry_hal::{Binding, CopyKind, DeviceCopy, DeviceMemory, Error, ErrorKind, Result, Wait};
use kvferry_os::{access::random, channel::Channel, socket::is_readable};
use std::{
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
    time::{Duration, Instant},
};

/// The target registers its memory before it answers, which for a large segment takes long.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
const PROBE_LEN: u64 = 64;

/// Whom a session is with.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) link: Link,
    pub(super) instance: u64,
    pub(super) address: SocketAddr,
}

/// Some memory of ours, and some of the peer's.
pub(super) type Ends = (Span, RemoteSpan);

/// The memory that a client moves. Each list is in order of address.
pub(super) struct Coverage {
    local: Vec<Span>,
    remote: Vec<Span>,
}

/// A session whose client is connected, and has passed the probe.
pub(super) struct ClientSession<'a> {
    thread: &'a Thread,
    // Fields drop in order. The target destroys its server once the channel closes, and HIXL
    // expects the client to be destroyed first.
    client: Option<Client>,
    channel: Channel,
    /// The address of the server's probe page.
    probe_page: RemoteAddr,
    pub(super) coverage: Arc<Coverage>,
}

/// Memory that a link does not move.
pub(super) struct Declined {
    pub(super) ends: Ends,
    /// `None` if the link is just not meant for it.
    pub(super) cause: Option<Error>,
}

/// One call of HIXL's.
pub(super) struct Batch {
    pub(super) direction: Direction,
    pub(super) blocks: Vec<Block>,
    pub(super) fencing_token: Option<FencingToken>,
    pub(super) timeout: Duration,
}

/// How a batch has ended, if the session is still of use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Moved,
    /// Its fencing token was not current throughout.
    Revoked,
    /// It was given up before it started.
    Cancelled,
}

impl Coverage {
    pub(super) fn covers(&self, (local, remote): Ends) -> bool {
        let has = |spans: &[Span], span: Span| {
            let following = spans.partition_point(|it| it.start <= span.start);
            spans[..following].last().is_some_and(|it| it.contains(span))
        };
        has(&self.local, local) && has(&self.remote, remote.for_peer())
    }
}

impl<'a> ClientSession<'a> {
    /// Opens a session that covers `wanted`, and all other memory that the link takes.
    pub(super) async fn open(
        (shared, thread): (&Shared, &'a Thread),
        Target { link, instance, mut address }: Target,
        (local, remote): Ends,
        token: Option<FencingToken>,
    ) -> Result<Result<Self, Declined>> {
        let all_remote = RemoteSpan::from_peer(super::ALL_MEMORY);
        let Bound { mut binding, npu } = shared.bind()?;
        let regions = shared.device_regions(link, &binding)?;
        if !regions.iter().any(|region| region.span().contains(local)) {
            let span = shared.regions()?.find(local).map_or(Span::new(0, 0), |it| it.span());
            return Ok(Err(Declined { ends: (span, all_remote), cause: None }));
        }

        let (host, wanted) = (address.ip().to_string(), remote.for_peer());
        let (access, timeout) = (&shared.engine.access, shared.engine.connect_timeout);
        let open = Open {
            instance,
            link,
            npu,
            wanted: (wanted.start, wanted.len),
            token: token.map(|it| (it.word.0, it.value)),
        };
        let ask = async {
            let mut channel =
                Channel::connect(SERVICE, (&host, address.port()), access, timeout).await?;
            protocol::send(&mut channel, &open).await?;
            Ok((protocol::receive(&mut channel).await?, channel))
        };
        let (opened, channel) = thread.within(OPEN_TIMEOUT, ask).await?;
        let (their_npu, probe_page) = match opened {
            Opened::Listening { npu, port, probe_page } => {
                address.set_port(port);
                (npu, probe_page)
            }
            Opened::Declined { range: (start, len), cause } => {
                let cause = cause.map(|text| unsupported(format!("the peer says {text:?}")));
                let ends = (super::ALL_MEMORY, RemoteSpan::new(RemoteAddr(start), len));
                return Ok(Err(Declined { ends, cause }));
            }
        };

        let endpoints = [open.npu.endpoint(link)?, their_npu.endpoint(link)?];
        let mut client =
            Client::create((shared.hixl, shared.ascend, &binding), &endpoints, address)?;
        for region in regions {
            let span = region.span();
            if let (Err(fault), true) = (client.0.add(region), span.contains(local)) {
                return Ok(Err(Declined { ends: (span, all_remote), cause: Some(fault.into()) }));
            }
        }
        let mut remote = client.connect(CONNECT_TIMEOUT)?;
        remote.retain(|span| span.start != probe_page);
        let coverage = Arc::new(Coverage { local: client.0.spans(), remote });
        let ours = client.0.probe_page();
        let mut session = Self {
            thread,
            client: Some(client),
            channel,
            probe_page: RemoteAddr(probe_page),
            coverage,
        };
        session.probe((shared, &mut binding), ours).await?;
        Ok(Ok(session))
    }

    /// Whether either end is unregistering memory, so that the session must be dropped.
    pub(super) fn is_outdated(&self) -> bool {
        is_readable(self.channel.stream())
            || self.client.as_ref().is_none_or(|it| it.0.is_outdated())
    }

    /// What happens when the target ends the session.
    pub(super) fn end_event(&self) -> Wait {
        Wait::readable(self.channel.stream().as_raw_fd())
    }

    /// Asks the target's permission, and then runs the batch unless `start` gives false. After an
    /// error nothing touches the batch's memory, and the session must be dropped.
    ///
    /// # Safety
    /// Once `start` has given true, the local memory must be the caller's to use until this
    /// returns.
    pub(super) async unsafe fn run(
        &mut self,
        Batch { direction, blocks, fencing_token, timeout }: &Batch,
        start: impl FnOnce() -> bool,
    ) -> Result<Outcome> {
        // The target counts the timeout from a later moment, so we give up first.
        let deadline = Instant::now() + *timeout;
        let (is_write, token) =
            (*direction == Direction::Write, fencing_token.map(|it| (it.word.0, it.value)));
        let is_granted =
            self.ask(&Request::Begin { is_write, token, timeout: *timeout }, *timeout).await;
        let time_left = deadline.saturating_duration_since(Instant::now());
        let outcome = match (is_granted, &mut self.client) {
            (Err(error), _) => Err(error),
            (Ok(false), _) => Ok(Outcome::Revoked),
            (_, None) => Err(unsupported("an earlier batch has failed")),
            _ if time_left.is_zero() => Err(Error::new(ErrorKind::TimedOut, "the peer is slow")),
            _ if !start() => Ok(Outcome::Cancelled),
            (_, Some(client)) => {
                // SAFETY: the caller lends the memory until we return, and on failure the client is
                // dropped before that.
                let moved = unsafe { client.transfer(*direction, blocks, time_left) };
                moved.map(|()| Outcome::Moved).map_err(Error::from)
            }
        };
        let outcome = match outcome {
            Ok(outcome) => outcome,
            Err(error) => {
                self.client = None;
                // Without this, the target would wait out the timeout.
                let end = protocol::send(&mut self.channel, &Request::End { len: 0 });
                let _ = kvferry_os::executor::within(*timeout, end).await;
                return Err(error);
            }
        };
        let is_payload =
            |block: &&Block| outcome == Outcome::Moved && block.remote != self.probe_page;
        let len = blocks.iter().filter(is_payload).map(|block| block.len).sum();
        let is_current = self.ask(&Request::End { len }, *timeout).await?;
        Ok(if is_current { outcome } else { Outcome::Revoked })
    }

    async fn ask(&mut self, request: &Request, timeout: Duration) -> Result<bool> {
        let exchange = async {
            protocol::send(&mut self.channel, request).await?;
            protocol::receive(&mut self.channel).await
        };
        self.thread.within(timeout, exchange).await
    }

    /// Writes random bytes from the page at `ours` to the peer's, reads them back and compares.
    async fn probe(&mut self, (shared, binding): (&Shared, &mut Binding), ours: u64) -> Result<()> {
        let (mut sent, mut received) = ([0u64; word(PROBE_LEN) / 8], [0u64; _]);
        sent.iter_mut().try_for_each(|word| random().map(|it| *word = it))?;
        let mut copy = |kind, from, to| {
            let copies = [DeviceCopy { from, to, len: PROBE_LEN }];
            // SAFETY: one range is in our own page, and the other is an array of that length, to
            // which no reference is in use.
            unsafe { shared.ascend.copy(binding, kind, &copies, BATCH_TIMEOUT_MAX) }
        };
        copy(CopyKind::ToDevice { is_pinned: false }, LocalAddr::of(&raw const sent).0, ours)?;
        for (direction, local) in [(Direction::Write, ours), (Direction::Read, ours + PROBE_LEN)] {
            let blocks =
                vec![Block { local: LocalAddr(local), remote: self.probe_page, len: PROBE_LEN }];
            let batch =
                Batch { direction, blocks, fencing_token: None, timeout: BATCH_TIMEOUT_MAX };
            // SAFETY: the page is the client's, and only this probe uses it.
            unsafe { self.run(&batch, || true) }.await?;
        }
        copy(
            CopyKind::ToHost { is_pinned: false },
            ours + PROBE_LEN,
            LocalAddr::of(&raw mut received).0,
        )?;
        if received != sent {
            return Err(Error::new(
                ErrorKind::Device,
                "a probe was not read back as it was written",
            ));
        }
        Ok(())
    }
}
