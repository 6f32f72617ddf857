//! Admitted connections that carry messages, for a service that runs on the executor.

use crate::{
    access::{self, Access},
    executor::{self, Workers},
    frame::{FrameReader, FrameWriter},
    listener::{Arrival, Listener},
    net,
    process::Owner,
    socket::{self, Stream},
};
use kvferry_core::access::Purpose;
use kvferry_hal::{Error, ErrorKind, Result, Wait};
use std::{
    io,
    net::{Shutdown, SocketAddr},
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

const CONNECTION_COUNT_MAX: usize = 1 << 16;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// What both ends of a [`Channel`] must agree on.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    /// What the server is called in errors.
    pub name: &'static str,
    /// Opens the greeting.
    pub mark: [u8; 6],
    /// Changes with any message.
    pub version: u8,
    /// In bytes.
    pub message_len_max: u32,
}

/// A connection that has passed the greeting and was admitted. It runs on this crate's
/// executor. To cancel a receive loses nothing; after any other failure it must be dropped.
pub struct Channel {
    stream: Stream,
    message_len_max: u32,
    outgoing: FrameWriter,
    incoming: FrameReader,
}

impl Service {
    /// The client greets first, and then the server. A greeting has the mark, the version, and
    /// whether the token's handshake is to follow.
    async fn send_greeting(self, stream: &Stream, uses_token: bool) -> Result<()> {
        let greeting = [&self.mark[..], &[self.version, uses_token.into()]].concat();
        net::write(stream, &greeting).await.map_err(broken)
    }

    /// Whether the other end's `greeting` asks for the token's handshake.
    fn read_greeting(self, greeting: [u8; 8]) -> Result<bool> {
        let [mark @ .., version, uses_token] = greeting;
        let cause = if mark != self.mark {
            let cause = format!("it does not speak the protocol of a kvferry {}", self.name);
            cause + "; a pool cannot mix kvferry and Mooncake"
        } else if version != self.version {
            format!("it speaks version {version}, and this release speaks {}", self.version)
        } else {
            return Ok(uses_token > 0);
        };
        Err(Error::new(ErrorKind::Protocol, cause))
    }
}

async fn receive_greeting(stream: &Stream) -> Result<[u8; 8]> {
    net::read_array(stream).await.map_err(|_| {
        let cause = "it closed without a greeting: it is exiting, or is not kvferry";
        Error::new(ErrorKind::Unreachable, cause)
    })
}

impl Channel {
    /// Each of the host's addresses gets `timeout`.
    pub async fn connect(
        service: Service,
        (host, port): (&str, u16),
        access: &Access,
        timeout: Duration,
    ) -> Result<Self> {
        let open = |address| async move {
            let stream = net::connect_to(service.name, address).await?;
            service.send_greeting(&stream, access.token.is_some()).await?;
            let greeting = receive_greeting(&stream).await?;
            access::check_reply(&greeting)?;
            if service.read_greeting(greeting)? {
                access::enter(&stream, access, Purpose::Store).await?;
            } else {
                access.check_target(address.ip())?;
            }
            Ok(Self::over(stream, service))
        };
        let channel = net::first_to_answer(net::resolve(host, port).await?, timeout, open).await;
        channel.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => error.with_hint("it is down or frozen, or is not kvferry"),
            _ => error,
        })
    }

    fn over(stream: Stream, service: Service) -> Self {
        let Service { message_len_max, .. } = service;
        let incoming = FrameReader::new(message_len_max);
        Self { stream, message_len_max, outgoing: FrameWriter::default(), incoming }
    }

    /// The connection, for asking about it and shutting it down.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Breaks the connection once the other host has acknowledged nothing for `timeout`.
    pub fn expect_delivery_within(&self, timeout: Duration) -> Result<()> {
        socket::expect_delivery_within(&self.stream, timeout).map_err(broken)
    }

    /// Sends what `encode` appends. A message that is too long is invalid input, and is not sent.
    pub async fn send(&mut self, encode: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Result<()> {
        self.outgoing.push(self.message_len_max, encode).map_err(Error::invalid)?;
        while !self.outgoing.flush(&self.stream).map_err(broken)? {
            executor::until(Wait::writable(self.stream.as_raw_fd())).await;
        }
        Ok(())
    }

    /// The next message.
    pub async fn receive(&mut self) -> Result<&[u8]> {
        let readable = Wait::readable(self.stream.as_raw_fd());
        // The message is seldom here yet, and the wait is cheaper than a read that finds nothing.
        if self.incoming.is_empty() {
            executor::until(readable).await;
        }
        while !self.incoming.fill(&self.stream).map_err(broken)? {
            executor::until(readable).await;
        }
        Ok(self.incoming.take())
    }

    /// Says that we will send no more, and waits for the other end to close.
    pub async fn finish(mut self) {
        let _ = self.stream.shutdown(Shutdown::Write);
        while self.receive().await.is_ok() {}
    }
}

fn broken(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::Unreachable, "the connection closed"),
        io::ErrorKind::InvalidData => Error::new(ErrorKind::Protocol, error),
        _ => Error::os(ErrorKind::Unreachable, "the connection broke", error),
    }
}

/// Runs a task for each channel, on threads of its own, until it is dropped.
pub struct Server {
    workers: Arc<Workers>,
    address: SocketAddr,
    owner: Owner,
}

/// Starts tasks on the threads of a [`Server`].
pub struct Spawner(Arc<Workers>);

struct Shared<H> {
    service: Service,
    access: Access,
    handler: H,
}

impl Server {
    /// Port 0 takes a free one.
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        service: Service,
        mut address: SocketAddr,
        access: Access,
        thread_count: usize,
        handler: impl Fn(Channel) -> F + Send + Sync + 'static,
    ) -> Result<Self> {
        let failed = |what, error| Error::os(ErrorKind::Exhausted, what, error);
        let listener = Listener::at(address);
        let listener = listener.map_err(|e| failed(format!("cannot listen on {address}"), e))?;
        address.set_port(listener.port);
        let workers = Workers::start(thread_count).map_err(|e| failed("no threads".into(), e))?;
        let workers = Arc::new(workers);
        serve_on(&workers, listener, (service, access), handler);
        Ok(Self { workers, address, owner: Owner::this_process() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A handle that starts more tasks on the server's threads.
    pub fn spawner(&self) -> Spawner {
        Spawner(self.workers.clone())
    }
}

impl Spawner {
    /// Runs `task` until it ends, or the server is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A forked child has none of the threads.
        match self.owner.check() {
            Ok(()) => self.workers.stop(),
            Err(_) => std::mem::forget(self.workers.clone()),
        }
    }
}

/// Runs `handler` for each channel that comes to `listener`, until `workers` stop.
pub fn serve_on<F: Future<Output = ()> + Send + 'static>(
    workers: &Arc<Workers>,
    listener: Listener,
    (service, access): (Service, Access),
    handler: impl Fn(Channel) -> F + Send + Sync + 'static,
) {
    let shared = Arc::new(Shared { service, access, handler });
    let serve = move |stream, arrival| serve(shared.clone(), stream, arrival);
    workers.spawn(listener.accept_forever(workers.clone(), CONNECTION_COUNT_MAX, serve));
}

async fn serve<H: Fn(Channel) -> F, F: Future<Output = ()>>(
    shared: Arc<Shared<H>>,
    stream: Stream,
    arrival: Arrival,
) {
    let Shared { service, access, handler, .. } = &*shared;
    let open = async |origin| {
        let offers_token = service.read_greeting(receive_greeting(&stream).await?);
        let token = access.token.as_ref().filter(|_| offers_token == Ok(true));
        if let (Ok(_), None, Err(denial)) = (&offers_token, token, origin) {
            return Err(access::refuse(&stream, denial).await);
        }
        // Greets even a client of another version, which can then name both versions.
        service.send_greeting(&stream, token.is_some()).await?;
        match token {
            Some(token) => access::examine(&stream, token, Purpose::Store).await.map(drop),
            None => offers_token.map(drop),
        }
    };
    if arrival.admit((&stream, access), GREETING_TIMEOUT, open).await.is_some() {
        handler(Channel::over(stream, *service)).await;
    }
}
