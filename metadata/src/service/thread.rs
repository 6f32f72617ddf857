//! Running a service's client library on a thread of its own, and moving to a server that answers.

use super::{Client, Reply, Request, setup::Setup};
use crate::Login;
use futures_util::{FutureExt, future::select_ok};
use kvferry_core::metadata;
use kvferry_hal::{Error, ErrorKind, Result};
use kvferry_os::{
    panic::spawn,
    sync::{Mutex, Unpoisoned},
};
use std::{
    pin::{Pin, pin},
    sync::Arc,
    thread,
    time::Duration,
};
use tokio::{
    runtime,
    sync::{Semaphore, SemaphorePermit, oneshot},
    task::coop,
    time::{Instant, timeout, timeout_at},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// After this long without an answer, a request is also sent on a new connection.
const RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// Further reads wait here, where the service's pace does not count against their deadline.
const READ_COUNT_MAX: usize = 4;
/// These threads only resolve host names.
const BLOCKING_THREAD_COUNT_MAX: usize = 4;

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Outcome<T> = std::result::Result<T, Failure>;

/// A way to one server. It is replaced after any failure.
pub(super) trait Connection: Sized + Send + Sync + 'static {
    /// Where there may be several servers, success must mean that this one serves.
    fn open(setup: &Setup, server: &(String, u16)) -> impl Future<Output = Outcome<Self>> + Send;

    fn perform(&self, request: &Request) -> impl Future<Output = Outcome<Option<Vec<u8>>>> + Send;
}

struct ClientThread<C> {
    servers: Arc<Servers<C>>,
    runtime: runtime::Handle,
    /// The thread runs until the sender is dropped.
    thread: Mutex<Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>>,
}

struct Servers<C> {
    setup: Setup,
    /// Locked while a connection is opened, so that requests share it.
    current: tokio::sync::Mutex<Option<Arc<C>>>,
    reads: Semaphore,
    last_answer: Mutex<Instant>,
}

pub(super) fn start<C: Connection>(
    url: metadata::Service<'_>,
    login: &Login,
    instance: u64,
) -> Result<Box<dyn Client>> {
    let servers = Servers::<C> {
        setup: Setup::new(url, login, instance)?,
        current: None.into(),
        reads: Semaphore::new(READ_COUNT_MAX),
        last_answer: Mutex::new(Instant::now()),
    };
    let no_thread = |error| Error::os(ErrorKind::Exhausted, "no thread for the service", error);
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(BLOCKING_THREAD_COUNT_MAX)
        .thread_name("kvferry-dns")
        .build()
        .map_err(no_thread)?;
    let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
    let thread = spawn("kvferry-service", move || {
        let _ = runtime.block_on(stopped);
        // A name lookup cannot be interrupted, so it is not waited for.
        runtime.shutdown_background();
    });
    let thread = Mutex::new(Some((stop, thread.map_err(no_thread)?)));
    Ok(Box::new(ClientThread { servers: servers.into(), runtime: handle, thread }))
}

impl<C: Connection> Client for ClientThread<C> {
    fn send(&self, request: Request) -> Pin<Box<dyn Future<Output = Reply> + Send>> {
        let servers = self.servers.clone();
        let task = self.runtime.spawn(async move {
            let reply = servers.perform_in_time(&request).await;
            let reply = reply.ok_or_else(|| format!("no answer within {REQUEST_TIMEOUT:?}"))?;
            reply.map_err(|failure| describe(&*failure))
        });
        // The caller may be blocking a task of its own tokio runtime, whose budget must not count.
        Box::pin(async { coop::unconstrained(task).await.map_err(|error| error.to_string())? })
    }

    fn close(&self) {
        if let Some((stop, thread)) = self.thread.lock().unpoisoned().take() {
            drop(stop);
            let _ = thread.join();
            if let Ok(mut current) = self.servers.current.try_lock() {
                *current = None;
            }
        }
    }
}

impl<C: Connection> Servers<C> {
    async fn perform_in_time(&self, request: &Request) -> Option<Outcome<Option<Vec<u8>>>> {
        let start = Instant::now();
        let deadline = || start.max(*self.last_answer.lock().unpoisoned()) + REQUEST_TIMEOUT;
        // Our own records must not expire behind a queue of lookups.
        let _turn = match request {
            Request::Get(_) => Some(self.await_turn(deadline).await?),
            _ => None,
        };
        let outcome = timeout_at(deadline(), self.perform(request)).await.ok()?;
        Some(outcome.inspect(|_| *self.last_answer.lock().unpoisoned() = Instant::now()))
    }

    async fn await_turn(&self, deadline: impl Fn() -> Instant) -> Option<SemaphorePermit<'_>> {
        let mut turn = pin!(self.reads.acquire());
        while Instant::now() < deadline() {
            if let Ok(turn) = timeout_at(deadline(), &mut turn).await {
                return turn.ok();
            }
        }
        None
    }

    async fn perform(&self, request: &Request) -> Outcome<Option<Vec<u8>>> {
        let known = self.current.lock().await.clone();
        let retry = async { self.replace(known.as_ref()).await?.perform(request).await };
        let Some(connection) = &known else { return retry.await };
        let mut first = connection.perform(request).boxed();
        match timeout(RECONNECT_DELAY, &mut first).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(_)) => retry.await,
            // The server may only be slow.
            Err(_) => Ok(select_ok([first, retry.boxed()]).await?.0),
        }
    }

    /// A connection other than `failed`, to whichever server answers first.
    async fn replace(&self, failed: Option<&Arc<C>>) -> Outcome<Arc<C>> {
        let mut current = self.current.lock().await;
        let is_new = |current: &&Arc<C>| failed.is_none_or(|failed| !Arc::ptr_eq(current, failed));
        if let Some(connection) = current.as_ref().filter(is_new) {
            return Ok(connection.clone());
        }
        let race = self.setup.servers.iter().map(|server| C::open(&self.setup, server).boxed());
        let opened = select_ok(race.collect::<Vec<_>>()).await.map(|(first, _)| Arc::new(first));
        *current = opened.as_ref().ok().cloned();
        opened
    }
}

/// The failure and its causes on one line, less those that a library has already quoted.
fn describe(failure: &(dyn std::error::Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(failure), |error| error.source()) {
        let text = cause.to_string().replace(char::is_control, " ");
        if !line.contains(&text) {
            line += if line.is_empty() { "" } else { ": " };
            line += &text;
        }
    }
    line
}
