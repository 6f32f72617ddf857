//! Putting an engine together.

use super::ports::Ports;
use crate::{
    Config, Error, ErrorKind, Result,
    config::{TIMEOUT_MAX, unquote},
    control,
    device::Devices,
    discovery::Directory,
    fabric::Fabric,
    memory::{Heap, Registry},
    node::Node,
    owner::Owner,
    runtime::{self, Callers, Workers},
    same_host::SameHost,
    target,
};
use kvferry_core::metadata::Metadata;
use std::{
    sync::{Arc, Once},
    time::Duration,
};

/// With two, one can stay with a busy connection while the other listens.
const WORKER_COUNT_MIN: usize = 2;
const WORKER_COUNT_MAX: usize = 8;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub(super) fn start(mut config: Config) -> Result<Arc<Node>> {
    if config.timeout.is_zero() {
        return Err(Error::invalid("the timeout must be above zero"));
    }
    config.timeout = config.timeout.min(TIMEOUT_MAX);
    config.connect_timeout = config.connect_timeout.min(TIMEOUT_MAX);

    let callers = Callers::new(config.interrupt)?;
    // The text is left out of the error, since a URL may hold a password.
    let metadata = Metadata::parse(unquote(&config.metadata))
        .map_err(|error| Error::invalid(format!("the metadata server is malformed: {error}")))?;
    let (Ports { mut identity, control, data }, directory) = match metadata {
        Metadata::PeerToPeer => (callers.block_on(Ports::open_addressed(&config))?, None),
        Metadata::Service(place) => {
            let ports = callers.block_on(Ports::open_listed(&config))?;
            let directory = Directory::new(place, &config, &ports.identity)?;
            (ports, Some(Arc::new(directory)))
        }
    };
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = Workers::start(core_count.clamp(WORKER_COUNT_MIN, WORKER_COUNT_MAX));
    let workers = workers.map_err(|error| Error::os(ErrorKind::Exhausted, "no threads", error))?;
    let fabric = Arc::new(Fabric::start(&config)?);
    log::info!("engine {:?} is up, with its data port at {}", identity.name, data.port);

    let same_host = Arc::new(SameHost::start(&config));
    identity.same_host = same_host.offer();
    let devices = Devices::start(&config, fabric.clone());
    let registry = Arc::new(Registry::new(same_host.clone(), fabric.clone(), devices));
    let node = Arc::new(Node {
        config,
        identity,
        directory,
        is_displaced: Default::default(),
        has_old_local_mooncake: Default::default(),
        owner: Owner::this_process(),
        heap: Arc::new(Heap::new(registry.clone(), same_host.clone())),
        same_host,
        fabric,
        registry,
        expiries: Default::default(),
        pool: Default::default(),
        inbox: Default::default(),
        counters: Default::default(),
        traffic: Default::default(),
        callers,
        workers,
        core_count,
        backlog: Default::default(),
        refusals: Default::default(),
        slow_peer_warning: Once::new(),
    });
    let count_max = control::server::CONNECTION_COUNT_MAX;
    node.workers.spawn(control.accept_forever(node.clone(), count_max, control::server::serve));
    node.workers.spawn(data.accept_forever(
        node.clone(),
        target::CONNECTION_COUNT_MAX,
        target::serve,
    ));
    node.workers.spawn(node.pool.clone().sweep_forever());
    node.workers.spawn(sweep_forever(node.heap.clone()));
    if node.directory.is_some() {
        node.workers.spawn(node.same_host.clone().beat_forever());
    }
    Ok(node)
}

async fn sweep_forever(heap: Arc<Heap>) {
    loop {
        runtime::sleep(SWEEP_PERIOD).await;
        heap.sweep();
    }
}
