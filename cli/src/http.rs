//! An HTTP port, with limits on its connections and on their time.

mod guard;

pub(crate) use guard::Guard;

use axum::{
    Extension, Router,
    http::header,
    response::{IntoResponse, Response},
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use kvferry_os::{fork::Private, socket::fd_count_max};
use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    task::{self, JoinHandle},
    time::{sleep, timeout},
};

/// The time allowed for the head of each request, counted from the end of the one before.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection takes no new request after this, and has as long again for its last one.
const LIFETIME: Duration = Duration::from_secs(60);
/// The pause after a failure to accept, which lasts for as long as no fd is free.
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What a request's handler knows of its connection.
struct Connection {
    ours: SocketAddr,
    theirs: SocketAddr,
    /// Whether a [`Guard`] has let one of its requests through.
    is_admitted: AtomicBool,
}

/// Answers on `listener` for as long as `runtime` runs. Beyond `count_max` connections, or a
/// quarter of the process's fds, the oldest is closed, and a stranger's first.
pub(crate) fn serve(
    runtime: &Runtime,
    listener: std::net::TcpListener,
    routes: Router,
    count_max: usize,
) -> io::Result<()> {
    let _context = runtime.enter();
    listener.set_nonblocking(true)?;
    let listener = Private::new(TcpListener::from_std(listener)?);
    runtime.spawn(accept_forever(listener, routes, count_max.min(fd_count_max() / 4)));
    Ok(())
}

async fn accept_forever(listener: Private<TcpListener>, routes: Router, count_max: usize) {
    // The connections, oldest first. One that has ended stays until its place is needed.
    let mut open = VecDeque::<(Arc<Connection>, JoinHandle<()>)>::new();
    loop {
        let Ok((stream, theirs)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_PAUSE).await;
            continue;
        };
        let Ok(ours) = stream.local_addr() else { continue };
        if open.len() >= count_max {
            open.retain(|(_, task)| !task.is_finished());
        }
        if open.len() >= count_max {
            let stranger = open.iter().position(|it| !it.0.is_admitted.load(Ordering::Relaxed));
            if let Some((_, task)) = open.remove(stranger.unwrap_or(0)) {
                task.abort();
            }
        }
        let connection = Arc::new(Connection { ours, theirs, is_admitted: false.into() });
        let routes = routes.clone().layer(Extension(connection.clone()));
        open.push_back((connection, task::spawn(answer(stream, routes))));
        // Yielding keeps a flood from closing a connection before that has had its turn.
        task::yield_now().await;
    }
}

async fn answer(stream: TcpStream, routes: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let mut serving =
        pin!(server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)));
    if timeout(LIFETIME, &mut serving).await.is_err() {
        serving.as_mut().graceful_shutdown();
        let _ = timeout(LIFETIME, serving).await;
    }
}

pub(crate) fn as_json(body: &serde_json::Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
