//! The thin server around the master's state: lines, threads and a clock.

use crate::{
    Error, Object, Policy, Result, Status,
    master::{LineId, Order, State, Time, later},
    protocol::{MASTER, Refusal, Reply, Request, encoder},
};
use hashbrown::HashMap;
use kvferry::{
    Token,
    internal::{self, Channel, Server},
};
use serde_bytes::Bytes;
use std::{
    fmt, mem,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::Waker,
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_millis(50);
/// The master's clock skips the rest of a longer pause of its own, in which it could hear nobody.
const CLOCK_STEP_MAX: Duration = Duration::from_millis(200);
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// They read, parse and write side by side, and take turns at the state.
const THREAD_COUNT_MAX: usize = 8;

/// How to start a [`Master`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MasterConfig {
    /// Where it listens. Port 0 takes a free one.
    pub address: SocketAddr,
    /// With one, it deals only with clients that have the same.
    pub token: Option<Token>,
    /// Its leases and its eviction.
    pub policy: Policy,
}

/// Keeps a pool's map of keys, on threads of its own, until it is dropped.
pub struct Master {
    server: Server,
    shared: Arc<Shared>,
}

struct Shared(Mutex<Inner>);

struct Inner {
    state: State,
    /// The time on its clock, and when that was.
    clock: (Time, Instant),
    line_count: LineId,
    /// Only lines that have mounted a segment get orders.
    mailboxes: HashMap<LineId, Mailbox>,
}

#[derive(Default)]
struct Mailbox {
    orders: Vec<Order>,
    waker: Option<Waker>,
}

impl MasterConfig {
    /// The default policy, and the token of `KVFERRY_TOKEN`.
    pub fn new(address: SocketAddr) -> Result<Self> {
        Ok(Self { address, token: internal::token()?, policy: Policy::default() })
    }
}

impl Master {
    /// Opens its port and starts its threads.
    pub fn start(MasterConfig { address, token, policy }: MasterConfig) -> Result<Self> {
        if policy.put_timeout.is_zero() || policy.holder_timeout.is_zero() {
            return Err(Error::invalid("the timeouts must be above zero"));
        }
        if policy.watermark.is_some_and(|it| !(0.0 < it.low && it.low <= it.high)) {
            return Err(Error::invalid(
                "eviction must stop above zero, and below the high watermark",
            ));
        }
        let shared = Arc::new(Shared(Mutex::new(Inner {
            state: State::new(policy),
            clock: (0, Instant::now()),
            line_count: 0,
            mailboxes: HashMap::new(),
        })));
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let thread_count = core_count.clamp(2, THREAD_COUNT_MAX);
        let for_lines = shared.clone();
        let serve = move |channel| Line::open(for_lines.clone()).serve(channel);
        let server = Server::start(MASTER, address, token, thread_count, serve)?;
        server.spawn(shared.clone().tick_forever());
        Ok(Self { server, shared })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// The pool as it is now.
    pub fn status(&self) -> Status {
        self.shared.lock().state.status()
    }

    /// Shows `visit` every stored key. Requests wait meanwhile.
    pub fn for_each_key(&self, visit: impl FnMut(&[u8])) {
        self.shared.lock().state.keys().for_each(visit);
    }

    /// Where the object of `key` is. This grants no lease.
    pub fn locate(&self, key: &[u8]) -> Result<Object> {
        let placement = self.shared.lock().state.locate(&[Bytes::new(key)]);
        Object::all_of(placement).pop().unwrap_or_else(|| Err(Refusal::Missing.into()))
    }
}

impl fmt::Debug for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Master({})", self.address())
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the state of an event, and passes on the orders that follow from it.
    fn tell<T>(&self, event: impl FnOnce(&mut State, Time) -> T) -> T {
        let Inner { state, clock, mailboxes, .. } = &mut *self.lock();
        let now = Instant::now();
        *clock = (later(clock.0, CLOCK_STEP_MAX.min(now - clock.1)), now);
        let result = event(state, clock.0);
        for (line, order) in state.take_orders() {
            let mailbox = mailboxes.entry(line).or_default();
            mailbox.orders.push(order);
            mailbox.waker.take().into_iter().for_each(Waker::wake);
        }
        result
    }

    async fn tick_forever(self: Arc<Self>) {
        loop {
            let has_more = self.tell(State::handle_time);
            internal::sleep(if has_more { Duration::from_millis(1) } else { TICK }).await;
        }
    }
}

/// Tells the state when it is dropped.
struct Line {
    shared: Arc<Shared>,
    id: LineId,
    is_holders: bool,
}

impl Line {
    fn open(shared: Arc<Shared>) -> Self {
        let id = {
            let count = &mut shared.lock().line_count;
            mem::replace(count, *count + 1)
        };
        Self { shared, id, is_holders: false }
    }

    async fn serve(mut self, mut channel: Channel) {
        while self.step(&mut channel).await.is_some() {}
        // Before the channel closes, since a holder takes that as the sign that it has left.
        drop(self);
    }

    /// Answers one request or passes on some orders. `None` ends the line.
    async fn step(&mut self, channel: &mut Channel) -> Option<()> {
        let request = match self.is_holders {
            false => Some(channel.receive().await),
            true => {
                let (never, has_none) = (Instant::now() + CENTURY, |it: &_| self.has_no_orders(it));
                internal::as_long_as(never, has_none, channel.receive()).await
            }
        };
        let Some(request) = request else { return self.send_orders(channel).await };
        let request: Request<'_> = postcard::from_bytes(request.ok()?).ok()?;
        let reply = self.shared.tell(|state, now| state.handle(now, self.id, request));
        let Some(reply) = reply else { return Some(()) };
        self.is_holders |= matches!(reply, Reply::Mounted(_));
        match channel.send(encoder(&reply)).await {
            Err(error) if error.kind() == kvferry::ErrorKind::InvalidInput => {
                let refusal = Reply::Refused(Refusal::Invalid(error.to_string()));
                channel.send(encoder(&refusal)).await.ok().and(None)
            }
            result => result.ok(),
        }
    }

    fn has_no_orders(&self, waker: &Waker) -> bool {
        let mut inner = self.shared.lock();
        let mailbox = inner.mailboxes.entry(self.id).or_default();
        mailbox.waker = Some(waker.clone());
        mailbox.orders.is_empty()
    }

    async fn send_orders(&self, channel: &mut Channel) -> Option<()> {
        let mailbox = self.shared.lock().mailboxes.remove(&self.id);
        for order in mailbox?.orders {
            let Order::Send(reply) = order else { return None };
            channel.send(encoder(&reply)).await.ok()?;
        }
        Some(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.shared.tell(|state, now| state.handle_close(now, self.id));
        self.shared.lock().mailboxes.remove(&self.id);
    }
}
