//! A port for axum that a forked child does not keep, since it opens in other people's processes.

use crate::daemon::KEEPALIVE;
use kvferry_os::fork::Private;
use socket2::SockRef;
use std::{io, net::SocketAddr, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    time::sleep,
};

/// After a failure to accept, which lasts for as long as the process has no descriptor to spare.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Listener(Private<TcpListener>);

impl Listener {
    pub(super) fn new(socket: std::net::TcpListener, runtime: &Runtime) -> io::Result<Self> {
        let _context = runtime.enter();
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(Self(Private::new(TcpListener::from_std(socket)?)))
    }
}

impl axum::serve::Listener for Listener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            match self.0.accept().await {
                Ok(accepted) => return accepted,
                Err(_) => sleep(PAUSE).await,
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
