//! A lane's requests to its peer's control port. They run on the workers, so that the lane's other
//! rails go on meanwhile, and each ends in an [`Event`].

use crate::{
    Shared,
    descriptor::{PeerKeys, PeerNics},
    event_queue::EventQueue,
    handshake::{self, Paths},
    rail::RailQueue,
};
use kvferry_core::rdma::rails::Rail;
use kvferry_hal::{Control, Error, ErrorKind, Lookup, Reply, Result, Step};
use kvferry_os::{
    executor::{self, Oneshot},
    sync::{Mutex, Unpoisoned},
};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

/// The control port may be behind the very link that has failed.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The numbers that tell our lanes to one peer apart, each with the peer's name. They are used
/// again, so that a new lane replaces what the peer still keeps of an old one.
#[derive(Default)]
pub(crate) struct LaneNumbers(Mutex<HashSet<(String, u32)>>);

pub(crate) enum Event {
    Opened(Rail, Reply<Box<RailQueue>>),
    Failed(Rail, Error),
    /// The peer's control port failed, so the rail is not to blame.
    Unanswered(Rail, Error),
    /// Whether the peer has destroyed its end of a rail.
    Disconnected(Result<()>),
    Alarm,
    Keys(Result<Reply<PeerKeys>>),
}

/// The control tasks of one lane.
pub(crate) struct ControlTasks {
    shared: Arc<Shared>,
    number: (String, u32),
    events: EventQueue<Event>,
    /// Written for each event, and never read.
    pub(crate) notifier: EventFd,
}

impl ControlTasks {
    pub(crate) fn new(shared: &Arc<Shared>, peer: &PeerNics) -> Result<Arc<Self>> {
        let notifier = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|error| Error::os(ErrorKind::Exhausted, "no event descriptor", error))?;
        let mut taken = shared.lane_numbers.0.lock().unpoisoned();
        let mut number = (peer.name.clone(), 0);
        while !taken.insert(number.clone()) {
            number.1 += 1;
        }
        Ok(Arc::new(Self { shared: shared.clone(), number, events: EventQueue::new(), notifier }))
    }

    pub(crate) fn take_events(&self) -> Vec<Event> {
        self.events.take()
    }

    pub(crate) fn open(
        self: &Arc<Self>,
        rail: Rail,
        peer: Arc<PeerNics>,
        control: Arc<dyn Control>,
    ) {
        let tasks = self.clone();
        self.spawn(async move {
            let timeout = tasks.shared.engine.timeout;
            let opened = executor::within(timeout, tasks.open_rail(rail, &peer, &*control)).await;
            opened.unwrap_or_else(|| Event::Unanswered(rail, Error::timed_out(timeout)))
        });
    }

    /// Has the peer destroy its end of `rail`. The result tells whether it has confirmed that.
    pub(crate) fn disconnect(
        self: &Arc<Self>,
        rail: Rail,
        peer: &PeerNics,
        control: Arc<dyn Control>,
    ) -> Oneshot<bool> {
        let (send, is_confirmed) = Oneshot::new();
        let (instance, paths) = (peer.instance, self.paths(rail, peer));
        self.spawn(async move {
            // Mooncake has no such request.
            let Some(instance) = instance else { return Event::Disconnected(Ok(())) };
            let request = handshake::disconnect(&*control, instance, paths);
            let result = executor::within(DISCONNECT_TIMEOUT, request).await.unwrap_or_else(|| {
                Err(Error::new(ErrorKind::Unreachable, "a rail was lost, and the peer is silent"))
            });
            send(result.is_ok());
            Event::Disconnected(result)
        });
        is_confirmed
    }

    pub(crate) fn set_alarm(self: &Arc<Self>, time: Duration) {
        self.spawn(async move {
            executor::sleep(time).await;
            Event::Alarm
        });
    }

    pub(crate) fn fetch_keys(self: &Arc<Self>, peer: &PeerNics, control: Arc<dyn Control>) {
        // Only Mooncake's keys come from a metadata service.
        // A kvferry peer is asked itself, for an empty list, which shows whether it has moved.
        let (lookup, buffers_from) = match peer.instance {
            Some(_) => (Lookup::Recent, Some(u64::MAX)),
            None => (Lookup::Latest, None),
        };
        let (timeout, as_of) = (self.shared.engine.timeout, Instant::now());
        let fetch = async move {
            let Reply { body: descriptor, control } =
                control.describe(lookup, buffers_from).await?;
            Ok(Reply { body: PeerKeys::fetch(&*control, &descriptor, Some(as_of)).await?, control })
        };
        self.spawn(async move { Event::Keys(executor::try_within(timeout, fetch).await) });
    }

    /// If the engine is closing there is no event, and no transfer waits for one.
    fn spawn(self: &Arc<Self>, task: impl Future<Output = Event> + Send + 'static) {
        let (tasks, workers) = (self.clone(), &self.shared.engine.workers);
        if workers.are_ours() {
            // The write to the notifier fails only after 2^64 events.
            workers.spawn(
                async move { tasks.events.post(task.await, || _ = tasks.notifier.write(1)) },
            );
        }
    }

    fn paths(&self, rail: Rail, peer: &PeerNics) -> Paths {
        let (engine, our_nic) = (&self.shared.engine, &self.shared.nics[rail.local].name);
        Paths {
            // No other engine and no other lane has this path, so it replaces none of theirs.
            ours: format!("{}#{:x}.{}@{our_nic}", engine.name, engine.instance, self.number.1),
            theirs: format!("{}@{}", peer.name, peer.nics[rail.remote].0),
        }
    }

    /// Ends in [`Event::Opened`], [`Event::Failed`] or [`Event::Unanswered`].
    pub(crate) async fn open_rail(
        &self,
        rail: Rail,
        peer: &PeerNics,
        control: &dyn Control,
    ) -> Event {
        let Shared { nics, engine, .. } = &*self.shared;
        let port = match nics[rail.local].port(Some(peer.nics[rail.remote].1)) {
            Ok(port) => port,
            Err(fault) => return Event::Failed(rail, fault.into()),
        };
        let paths = self.paths(rail, peer);
        let mut joined =
            match handshake::offer(&self.shared, (control, peer), paths, (rail, port)).await {
                Ok(Ok(joined)) => joined,
                Ok(Err(error)) => return Event::Failed(rail, error),
                Err(error) => return Event::Unanswered(rail, error),
            };
        match executor::within(engine.connect_timeout, until_idle(&mut joined.body)).await {
            Some(Ok(())) => Event::Opened(rail, joined),
            Some(Err(error)) => Event::Failed(rail, error),
            None => {
                Event::Failed(rail, Error::new(ErrorKind::Unreachable, "the peer's NIC is silent"))
            }
        }
    }
}

/// Waits until `queue` has no request left. A new one has the empty writes that show that the two
/// NICs reach each other.
pub(crate) async fn until_idle(queue: &mut RailQueue) -> Result<()> {
    loop {
        match queue.poll()? {
            Step::Idle => return Ok(()),
            Step::Blocked(event) => executor::until(event).await,
            Step::Progress | Step::Completed(..) => {}
        }
    }
}

impl Drop for ControlTasks {
    fn drop(&mut self) {
        self.shared.lane_numbers.0.lock().unpoisoned().remove(&self.number);
    }
}
