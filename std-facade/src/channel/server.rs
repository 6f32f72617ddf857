//! Taking channels on a port.

use super::{Channel, Service, receive_greeting};
use crate::{
    Error, ErrorKind, Result,
    access::{self, Access},
    listen::{Arrival, Listener},
    owner::Owner,
    runtime::Workers,
};
use kvferry_core::access::Purpose;
use kvferry_hal_tcp::socket::Stream;
use std::{net::SocketAddr, sync::Arc, time::Duration};

const CONNECTION_COUNT_MAX: usize = 1 << 16;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs a task for each channel, on threads of its own, until it is dropped.
pub struct Server {
    workers: Arc<Workers>,
    address: SocketAddr,
    owner: Owner,
}

/// Starts tasks on the threads of a [`Server`].
pub struct Spawner(Arc<Workers>);

struct Shared<H> {
    workers: Arc<Workers>,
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
        let shared = Shared { workers: workers.clone(), service, access, handler };
        workers.spawn(listener.accept_forever(Arc::new(shared), CONNECTION_COUNT_MAX, serve));
        Ok(Self { workers, address, owner: Owner::this_process() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// For more tasks on its threads.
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

impl<H> AsRef<Workers> for Shared<H> {
    fn as_ref(&self) -> &Workers {
        &self.workers
    }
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
        // Even to a client of another version, which can then name both.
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
