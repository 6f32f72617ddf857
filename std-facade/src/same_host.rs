//! Offering and choosing the same-host path.

mod link;

pub(crate) use kvferry_hal_shm::MemoryFile;

use crate::{
    Config, Direction, Span, access,
    error::from_fault,
    runtime,
    sync::{Mutex, Unpoisoned},
    transfer::Link,
};
use kvferry_hal::{Fault, FaultKind, Region, Transport};
use kvferry_hal_shm::{Offer, Shm, allow_tracing};
use kvferry_hal_tcp::Route;
use link::{BEAT_PERIOD, SameHostLink};
use log::Level;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{collections::HashSet, sync::Arc};

pub(crate) struct SameHost {
    /// `None` if the path is off.
    shm: Option<Shm>,
    reported_causes: Mutex<HashSet<&'static str>>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Offer")]
struct OfferJson {
    version: u64,
    boot_id: String,
    pid_namespace: u64,
    pid: u32,
    descriptor: i32,
    secret: u64,
}

impl SameHost {
    pub(crate) fn start(config: &Config) -> Self {
        let warn = |error| log::warn!("peers of this host use TCP, which is slower: {error}");
        let shm = config.same_host.then(|| start_shm(config).map_err(warn).ok()).flatten();
        Self { shm, reported_causes: Mutex::default() }
    }

    /// For the descriptor.
    pub(crate) fn offer(&self) -> Option<Value> {
        OfferJson::serialize(self.shm.as_ref()?.offer(), serde_json::value::Serializer).ok()
    }

    /// A lane that takes up `offer`, in place of one along `route`.
    pub(crate) fn open(&self, peer: &str, offer: &Value, route: Route) -> Option<Box<dyn Link>> {
        let (shm, offer) = (self.shm.as_ref()?, OfferJson::deserialize(offer).ok()?);
        if !offer.shares_host_with(shm.offer()) {
            return None;
        }
        let lane = shm.open(&offer).map_err(|fault| self.report_fallback(peer, fault)).ok()?;
        log::debug!("reaching {peer:?} as process {} of this host", offer.pid);
        Some(Box::new(SameHostLink::new(lane, route)))
    }

    /// Why [`open`](Self::open) would fail.
    pub(crate) fn obstacle(&self, offer: &Value) -> Option<String> {
        match (&self.shm, OfferJson::deserialize(offer)) {
            (None, _) => Some("this end has it off; see KVFERRY_SAME_HOST and the log".into()),
            (_, Err(_)) => {
                Some("the peer has another version of it; run one release at both ends".into())
            }
            (Some(shm), Ok(offer)) => shm.open(&offer).err().map(|it| from_fault(it).to_string()),
        }
    }

    /// Warns once of each cause.
    pub(crate) fn report_fallback(&self, peer: &str, fault: Fault) {
        let is_news = fault.kind != FaultKind::Disconnected
            && self.reported_causes.lock().unpoisoned().insert(fault.cause);
        let (level, cause) = (if is_news { Level::Warn } else { Level::Debug }, from_fault(fault));
        log::log!(
            level,
            "{peer:?} is on this host, but is reached by TCP, which is slower: {cause}"
        );
    }

    /// # Safety
    /// As for [`Shm::share`].
    pub(crate) unsafe fn share(&self, span: Span) -> crate::Result<Option<MemoryFile>> {
        // SAFETY: the caller's duty is the same.
        self.shm.as_ref().map(|shm| unsafe { shm.share(span) }).transpose().map_err(from_fault)
    }

    pub(crate) fn expose(&self, region: &Region) {
        // It refuses only device memory, which is then simply not listed.
        let _ = self.shm.as_ref().map(|shm| shm.expose(region));
    }

    pub(crate) fn withdraw(&self, region: &Region) -> Result<(), Fault> {
        self.shm.as_ref().map_or(Ok(()), |shm| shm.withdraw(region))
    }

    pub(crate) fn check_revoked(&self, words: Span) -> Result<(), Fault> {
        self.shm.as_ref().map_or(Ok(()), |shm| shm.check_revoked(words))
    }

    pub(crate) fn served(&self, direction: Direction) -> u64 {
        self.shm.as_ref().map_or(0, |shm| shm.served(direction))
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.shm.iter().for_each(|shm| shm.set_paused(is_paused));
    }

    /// For an engine whose name another could take.
    pub(crate) async fn beat_forever(self: Arc<Self>) {
        while let Some(shm) = &self.shm {
            shm.beat();
            runtime::sleep(BEAT_PERIOD).await;
        }
    }

    pub(crate) fn close(&self) -> Result<(), Fault> {
        self.shm.as_ref().map_or(Ok(()), Shm::close)
    }
}

fn start_shm(config: &Config) -> crate::Result<Shm> {
    if config.allow_ptrace {
        allow_tracing().unwrap_or_else(|fault| log::warn!("{}", from_fault(fault)));
    }
    Shm::new(access::random()?).map_err(from_fault)
}
