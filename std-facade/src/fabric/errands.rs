//! What a link has the workers do, so that its other rails go on meanwhile.

use super::{
    Shared,
    handshake::{self, Paths},
    mailbox::Mailbox,
    view::{Profile, View},
};
use crate::{
    Error, ErrorKind, Result,
    control::client,
    discovery::{self, Contact, Currency},
    error::from_fault,
    node::Node,
    runtime::{self, Answer},
    sync::{Mutex, Unpoisoned},
    transfer::until_idle,
};
use kvferry_core::rdma::rails::Rail;
use kvferry_hal::Transport;
use kvferry_hal_rdma::RdmaLane;
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// The control port may be behind the very link that has failed.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(1);

/// The numbers that tell our links to one peer apart. They are used again, so that a new link
/// replaces what the peer still keeps of an old one.
#[derive(Default)]
pub(super) struct Numbers(Mutex<HashSet<(String, u32)>>);

/// How an errand went. A contact is where it found the peer.
pub(super) enum News {
    Opened(Rail, Box<RdmaLane>, Arc<Contact>),
    Failed(Rail, Error),
    /// The peer's control port failed, so the rail is not to blame.
    Unanswered(Rail, Error),
    /// Whether the peer has destroyed its end of a rail.
    Left(Result<()>),
    Alarm,
    Viewed(Result<(View, Arc<Contact>)>),
}

pub(super) struct Errands {
    pub(super) node: Weak<Node>,
    shared: Arc<Shared>,
    pub(super) peer: String,
    is_kvferry: bool,
    number: (String, u32),
    news: Mailbox<News>,
    /// Rings for each piece of news, and is never read.
    pub(super) bell: EventFd,
}

impl Errands {
    pub(super) fn new(
        node: &Arc<Node>,
        shared: &Arc<Shared>,
        peer: &str,
        profile: &Profile,
    ) -> Result<Arc<Self>> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let bell = bell.map_err(|e| Error::os(ErrorKind::Exhausted, "no event descriptor", e))?;
        let (mut taken, mut number) =
            (shared.numbers.0.lock().unpoisoned(), (profile.name.clone(), 0));
        while !taken.insert(number.clone()) {
            number.1 += 1;
        }
        Ok(Arc::new(Self {
            node: Arc::downgrade(node),
            shared: shared.clone(),
            peer: peer.into(),
            is_kvferry: profile.instance.is_some(),
            number,
            news: Mailbox::new(),
            bell,
        }))
    }

    pub(super) fn take_news(&self) -> Vec<News> {
        self.news.take()
    }

    pub(super) fn open(self: &Arc<Self>, rail: Rail, profile: Arc<Profile>) {
        self.run(move |us, node| async move {
            let timeout = node.config.timeout;
            let silence = || News::Unanswered(rail, Error::timed_out(timeout));
            runtime::within(timeout, us.open_rail(&node, rail, &profile))
                .await
                .unwrap_or_else(silence)
        });
    }

    /// The answer is whether the peer has confirmed it.
    pub(super) fn leave(
        self: &Arc<Self>,
        rail: Rail,
        profile: Arc<Profile>,
        peer: Arc<Contact>,
    ) -> Answer<bool> {
        let (tell, has_left) = Answer::expect();
        self.run(move |us, node| async move {
            let unconfirmed =
                || Error::new(ErrorKind::Unreachable, "a rail was lost, and the peer is silent");
            let Some(instance) = profile.instance else { return News::Left(Ok(())) };
            let paths = us.paths(&node, rail, &profile);
            let leaving = handshake::leave(&node.config, (&peer, instance), paths);
            let result = runtime::within(LEAVING_TIMEOUT, leaving).await;
            tell(matches!(result, Some(Ok(()))));
            News::Left(result.unwrap_or_else(|| Err(unconfirmed())))
        });
        has_left
    }

    pub(super) fn set_alarm(self: &Arc<Self>, time: Duration) {
        self.run(move |_, _| async move {
            runtime::sleep(time).await;
            News::Alarm
        });
    }

    pub(super) fn refresh_view(self: &Arc<Self>) {
        self.run(|us, node| async move {
            let (config, as_of) = (&node.config, Instant::now());
            let fetch = |contact: Arc<Contact>| async move {
                let (descriptor, _) = client::describe(config, contact.clone()).await?;
                Ok((View::fetch(config, &contact, descriptor, Some(as_of)).await?, contact))
            };
            // Only Mooncake's keys come from a metadata service.
            let currency = if us.is_kvferry { Currency::Recent } else { Currency::Latest };
            let viewed =
                runtime::within(config.timeout, discovery::reach(&node, &us.peer, currency, fetch))
                    .await;
            News::Viewed(viewed.unwrap_or_else(|| Err(Error::timed_out(config.timeout))))
        });
    }

    /// If the engine is closing there is no news, and no transfer waits for any.
    fn run<F>(self: &Arc<Self>, errand: impl FnOnce(Arc<Self>, Arc<Node>) -> F)
    where
        F: Future<Output = News> + Send + 'static,
    {
        let Some(node) = self.node.upgrade().filter(|it| it.owner.check().is_ok()) else { return };
        let (us, errand) = (self.clone(), errand(self.clone(), node.clone()));
        node.workers.spawn(async move {
            let item = errand.await;
            // To ring fails only after 2^64 rings.
            us.news.post(item, || _ = us.bell.write(1));
        });
    }

    fn paths(&self, node: &Node, rail: Rail, profile: &Profile) -> Paths {
        let (us, our_nic) = (&node.identity, &self.shared.rdma.nics()[rail.local].0);
        Paths {
            // No other engine and no other link has this path, so it replaces none of theirs.
            ours: format!("{}#{:x}.{}@{our_nic}", us.name, us.instance, self.number.1),
            theirs: format!("{}@{}", profile.name, profile.nics[rail.remote].0),
        }
    }

    async fn open_rail(&self, node: &Node, rail: Rail, profile: &Profile) -> News {
        let config = &node.config;
        let attempt = |contact: Arc<Contact>| async move {
            let lane = match self.shared.rdma.open(&(rail, profile.nics[rail.remote].1)) {
                Ok(lane) => Box::new(lane),
                Err(fault) => return Ok(Err(from_fault(fault))),
            };
            let paths = self.paths(node, rail, profile);
            let joined = handshake::offer(config, (&contact, profile), paths, lane).await?;
            Ok(joined.map(|lane| (lane, contact)))
        };
        match discovery::reach(node, &self.peer, Currency::Recent, attempt).await {
            Ok(Ok((mut lane, contact))) => {
                match runtime::within(config.connect_timeout, until_idle(&mut *lane)).await {
                    Some(Ok(())) => News::Opened(rail, lane, contact),
                    Some(Err(error)) => News::Failed(rail, error),
                    None => News::Failed(
                        rail,
                        Error::new(ErrorKind::Unreachable, "the peer's NIC is silent"),
                    ),
                }
            }
            Ok(Err(error)) => News::Failed(rail, error),
            Err(error) => News::Unanswered(rail, error),
        }
    }
}

impl Drop for Errands {
    fn drop(&mut self) {
        self.shared.numbers.0.lock().unpoisoned().remove(&self.number);
    }
}
