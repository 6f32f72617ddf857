//! The parts of an engine that its tasks share.

use crate::{
    Config,
    control::{Identity, Inbox},
    memory::{Heap, Registry},
    owner::Owner,
    runtime::{Callers, Workers},
    stats::Counters,
    transfer::Pool,
};
use std::sync::{Arc, atomic::AtomicUsize};

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) identity: Identity,
    pub(crate) owner: Owner,
    pub(crate) registry: Arc<Registry>,
    pub(crate) heap: Arc<Heap>,
    pub(crate) pool: Pool,
    pub(crate) inbox: Inbox,
    pub(crate) counters: Counters,
    pub(crate) callers: Callers,
    pub(crate) workers: Workers,
    pub(crate) core_count: usize,
    /// The asynchronous transfers that are waiting or under way.
    pub(crate) background_count: AtomicUsize,
}
