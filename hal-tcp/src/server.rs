//! Taking connections on the data port, and driving a session on each.

use crate::{
    Settings,
    session::{Activity, Session},
};
use kvferry_core::{
    access::{Denial, Purpose},
    transfer::PROGRESS_LEN_MIN,
};
use kvferry_hal::{Error, Regions, Wait};
use kvferry_os::{
    access,
    device_service::DeviceService,
    executor::{self, Workers},
    expiry::Expiries,
    listener::{Arrival, Listener},
    socket::Stream,
    sync::{AtomicBool, AtomicU64, Ordering, RwLock, Unpoisoned},
    warning::Throttle,
};
use std::{
    net::SocketAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

const CONNECTION_COUNT_MAX: usize = 4096;
/// Longer than an initiator keeps an idle connection, so that the initiator closes first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What the sessions of one engine share.
pub(crate) struct Server {
    pub(crate) settings: Settings,
    pub(crate) regions: Weak<dyn Regions>,
    pub(crate) expiries: Arc<Expiries>,
    pub(crate) devices: Option<Arc<dyn DeviceService>>,
    /// A session holds this for reading from its check of a fencing token to the end of one copy.
    pub(crate) fenced_copies: RwLock<()>,
    pub(crate) is_paused: AtomicBool,
    /// Whether an admitted process of this host that speaks only version 1 of Mooncake's protocol
    /// has asked for our descriptor.
    pub(crate) has_old_local_mooncake: AtomicBool,
    /// The bytes that peers have moved, by direction.
    pub(crate) served_lens: [AtomicU64; 2],
    refusals: Throttle,
}

impl Server {
    pub(crate) fn new(
        settings: Settings,
        regions: Weak<dyn Regions>,
        expiries: Arc<Expiries>,
        devices: Option<Arc<dyn DeviceService>>,
    ) -> Self {
        Self {
            settings,
            regions,
            expiries,
            devices,
            fenced_copies: RwLock::default(),
            is_paused: AtomicBool::new(false),
            has_old_local_mooncake: AtomicBool::new(false),
            served_lens: Default::default(),
            refusals: Throttle::default(),
        }
    }

    pub(crate) fn start(self: &Arc<Self>, listener: Listener, workers: &Arc<Workers>) {
        let server = self.clone();
        let serve = move |stream, arrival| server.clone().serve(stream, arrival);
        workers.spawn(listener.accept_forever(workers.clone(), CONNECTION_COUNT_MAX, serve));
    }

    /// On return, each session sees the fencing words as this thread has left them.
    pub(crate) fn wait_for_fenced_copies(&self) {
        drop(self.fenced_copies.write().unpoisoned());
    }

    async fn serve(self: Arc<Self>, stream: Stream, arrival: Arrival) {
        let (peer, Settings { instance, access, .. }) = (arrival.peer, &self.settings);
        let open = async |origin| {
            // In version 1 of its protocol, Mooncake closes as soon as it has sent a write, and
            // would never learn that we had refused it.
            let is_excused = origin == Err(Denial::Closed)
                && self.has_old_local_mooncake.load(Ordering::Relaxed);
            let origin = if is_excused { Ok(()) } else { origin };
            access::admit(&stream, access, origin, Purpose::Data { instance: *instance }).await
        };
        // Boxed, so that an idle connection does not keep the memory that its admission took.
        if Box::pin(arrival.admit((&stream, access), IDLE_TIMEOUT, open)).await.is_some()
            && let Some(regions) = self.regions.upgrade()
        {
            self.drive(Session::new(stream, self.clone(), regions), peer).await;
        }
    }

    async fn drive(&self, mut session: Session, peer: SocketAddr) {
        let mut watchdog = Watchdog::default();
        while !self.is_paused.load(Ordering::Relaxed) {
            let (event, pause) = match session.poll() {
                Ok(Activity::Blocked(event)) => (event, None),
                Ok(Activity::Paused(pause)) => (Wait::NOTHING, Some(pause)),
                Ok(Activity::Idle(event)) if session.is_native() => {
                    let Some(deadline) = watchdog.idle_deadline() else {
                        return log::debug!("dropped {peer}, which was idle");
                    };
                    executor::until_either(event, deadline).await;
                    continue;
                }
                // Mooncake would fail its next transfer on a connection that we had closed.
                Ok(Activity::Idle(event)) => {
                    executor::until(event).await;
                    continue;
                }
                Ok(Activity::HandOver) => {
                    if let Some(devices) = self.devices.clone() {
                        devices.serve(session.into_socket(), peer).await;
                    }
                    return;
                }
                Ok(Activity::Relay) => {
                    if let Err(error) = session.relay().await {
                        self.refusals.warn(format_args!("failed a peer's request: {error}"));
                    }
                    watchdog = Watchdog::default();
                    executor::yield_now().await;
                    continue;
                }
                Ok(Activity::Closed) => return,
                Ok(activity) => {
                    watchdog.note(activity);
                    self.report(peer, activity);
                    executor::yield_now().await;
                    continue;
                }
                Err(fault) => return log::info!("dropped {peer}: {}", Error::from(fault)),
            };
            let Some(deadline) = watchdog.deadline(session.moved_len(), self.settings.timeout)
            else {
                return log::info!("dropped {peer}, whose request has stalled");
            };
            let wake_at = pause.map_or(deadline, |pause| deadline.min(Instant::now() + pause));
            executor::until_either(event, wake_at).await;
        }
    }

    fn report(&self, peer: SocketAddr, activity: Activity) {
        match activity {
            Activity::Served(direction, len) => {
                log::debug!("served {peer}: {direction:?} of {len} bytes");
                self.served_lens[direction as usize].fetch_add(len, Ordering::Relaxed);
            }
            Activity::Refused(span) => self.refusals.warn(format_args!(
                "refused {peer} access to {span}: not inside one registered region"
            )),
            _ => {}
        }
    }
}

/// Bounds how long a peer keeps its connection without using it.
#[derive(Default)]
struct Watchdog {
    idle_since: Option<Instant>,
    /// When the current request last made progress, and the session's count of bytes then.
    progress: Option<(Instant, u64)>,
}

impl Watchdog {
    fn note(&mut self, activity: Activity) {
        self.idle_since = None;
        if matches!(activity, Activity::Served(..)) {
            self.progress = None;
        }
    }

    /// When the next request must have begun. `None` if that has passed.
    fn idle_deadline(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.progress = None;
        Some(*self.idle_since.get_or_insert(now) + IDLE_TIMEOUT).filter(|&deadline| now < deadline)
    }

    /// When the current request must have made progress. `None` if that has passed.
    fn deadline(&mut self, moved_len: u64, timeout: Duration) -> Option<Instant> {
        let now = Instant::now();
        self.progress.take_if(|(_, earlier_len)| moved_len - *earlier_len >= PROGRESS_LEN_MIN);
        let (since, _) = *self.progress.get_or_insert((now, moved_len));
        Some(since + timeout).filter(|&deadline| now < deadline)
    }
}
