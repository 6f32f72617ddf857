//! Taking channels on a port.

use super::{Channel, Service};
use crate::{
    Error, ErrorKind, Result, Token,
    access::{self, HANDSHAKE_TIMEOUT},
    listen::Listener,
    owner::Owner,
    runtime::{self, Workers},
    throttle::Throttle,
};
use kvferry_core::access::Purpose;
use kvferry_hal_tcp::socket::Stream;
use std::{net::SocketAddr, sync::Arc};

const CONNECTION_COUNT_MAX: usize = 1 << 16;

/// Runs a task for each channel, on threads of its own, until it is dropped.
pub struct Server {
    workers: Arc<Workers>,
    address: SocketAddr,
    owner: Owner,
}

struct Shared<H> {
    workers: Arc<Workers>,
    service: Service,
    token: Option<Token>,
    handler: H,
    denials: Throttle,
}

impl Server {
    /// Port 0 takes a free one.
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        service: Service,
        mut address: SocketAddr,
        token: Option<Token>,
        thread_count: usize,
        handler: impl Fn(Channel) -> F + Send + Sync + 'static,
    ) -> Result<Self> {
        let failed = |what, error| Error::os(ErrorKind::Exhausted, what, error);
        let listener = Listener::at(address);
        let listener = listener.map_err(|e| failed(format!("cannot listen on {address}"), e))?;
        address.set_port(listener.port);
        let workers = Workers::start(thread_count).map_err(|e| failed("no threads".into(), e))?;
        let (workers, denials) = (Arc::new(workers), Throttle::default());
        let shared = Shared { workers: workers.clone(), service, token, handler, denials };
        workers.spawn(listener.accept_forever(Arc::new(shared), CONNECTION_COUNT_MAX, serve));
        Ok(Self { workers, address, owner: Owner::this_process() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Runs one more task on its threads.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.workers.spawn(task);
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

impl<H> AsRef<Workers> for Shared<H> {
    fn as_ref(&self) -> &Workers {
        &self.workers
    }
}

async fn serve<H: Fn(Channel) -> F, F: Future<Output = ()>>(
    shared: Arc<Shared<H>>,
    stream: Stream,
    peer: SocketAddr,
) {
    let admission = async {
        shared.service.greet(&stream, shared.token.is_some()).await?;
        match &shared.token {
            Some(token) => access::examine(&stream, token, Purpose::Store).await.map(drop),
            None => Ok(()),
        }
    };
    match runtime::within(HANDSHAKE_TIMEOUT, admission).await {
        Some(Ok(())) => (shared.handler)(Channel::over(stream, shared.service)).await,
        // A health check connects and leaves, and deserves no warning.
        Some(Err(cause)) if cause.kind() != ErrorKind::Unreachable => {
            shared.denials.warn(format_args!("turned {peer} away: {cause}"));
        }
        _ => {}
    }
}
