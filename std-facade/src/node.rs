//! The parts of an engine that its tasks share.

use crate::{
    Config,
    control::{Identity, Inbox},
    discovery::Directory,
    fabric::Fabric,
    memory::{Heap, Registry},
    owner::Owner,
    runtime::{Callers, Workers},
    same_host::SameHost,
    stats::Counters,
    throttle::Throttle,
    traffic::TrafficTable,
    transfer::{Backlog, Pool},
};
use kvferry_hal_tcp::Expiries;
use std::sync::{
    Arc, Once,
    atomic::{AtomicBool, Ordering},
};

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) identity: Identity,
    pub(crate) directory: Option<Arc<Directory>>,
    /// While another engine has our name, we serve nobody, so that peers go and find that one.
    pub(crate) is_displaced: AtomicBool,
    /// Whether an admitted process of this host that speaks only version 1 of Mooncake's protocol
    /// has asked for our descriptor.
    pub(crate) has_old_local_mooncake: AtomicBool,
    pub(crate) owner: Owner,
    pub(crate) same_host: Arc<SameHost>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) expiries: Arc<Expiries>,
    pub(crate) pool: Pool,
    pub(crate) inbox: Inbox,
    pub(crate) counters: Counters,
    pub(crate) traffic: TrafficTable,
    pub(crate) callers: Callers,
    pub(crate) workers: Workers,
    pub(crate) core_count: usize,
    pub(crate) backlog: Backlog,
    pub(crate) refusals: Throttle,
    pub(crate) slow_peer_warning: Once,
}

impl Node {
    /// Returns whether it was displaced before.
    pub(crate) fn set_displaced(&self, is_displaced: bool) -> bool {
        self.same_host.set_paused(is_displaced);
        self.fabric.set_paused(is_displaced);
        let was_displaced = self.is_displaced.swap(is_displaced, Ordering::Relaxed);
        if was_displaced != is_displaced {
            self.registry.devices.office.announce_change();
        }
        was_displaced
    }
}

impl AsRef<Workers> for Node {
    fn as_ref(&self) -> &Workers {
        &self.workers
    }
}
