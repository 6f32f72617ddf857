//! Putting an engine together.

use crate::{
    Config, Error, ErrorKind, Protocol, Result,
    config::TIMEOUT_MAX,
    control::{self, Identity},
    listen::{self, Listener},
    memory::{Heap, Registry},
    node::Node,
    owner::Owner,
    runtime::{Callers, Workers},
    target,
};
use kvferry_core::{
    host::{HostName, Port},
    metadata::{Metadata, PEER_TO_PEER},
};
use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::{Arc, Once},
    time::Instant,
};

/// With two, one can stay with a busy connection while the other listens.
const WORKER_COUNT_MIN: usize = 2;
const WORKER_COUNT_MAX: usize = 8;

pub(super) fn start(mut config: Config) -> Result<Arc<Node>> {
    check_metadata(&config.metadata)?;
    if config.timeout.is_zero() {
        return Err(Error::invalid("the timeout must be above zero"));
    }
    config.timeout = config.timeout.min(TIMEOUT_MAX);
    config.connect_timeout = config.connect_timeout.min(TIMEOUT_MAX);

    let callers = Callers::new(config.interrupt)?;
    let (identity, control, data) = callers.block_on(open_ports(&config))?;
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = Workers::start(core_count.clamp(WORKER_COUNT_MIN, WORKER_COUNT_MAX));
    let workers = workers.map_err(|error| Error::os(ErrorKind::Exhausted, "no threads", error))?;
    if config.protocol != Protocol::TCP && !config.force_tcp {
        log::warn!("{} is not available, so transfers use TCP, which is slower", config.protocol);
    }
    log::info!("engine {:?} is up, with its data port at {}", identity.name, data.port);

    let registry = Arc::new(Registry::new(config.timeout));
    let node = Arc::new(Node {
        config,
        identity,
        owner: Owner::this_process(),
        heap: Arc::new(Heap::new(registry.clone())),
        registry,
        pool: Default::default(),
        inbox: Default::default(),
        counters: Default::default(),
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
    Ok(node)
}

fn check_metadata(text: &str) -> Result<()> {
    // The text is left out of the errors, since a URL may hold a password.
    match Metadata::parse(text) {
        Ok(Metadata::PeerToPeer) => Ok(()),
        Ok(_) => {
            let message = format!("metadata services are not supported; use {PEER_TO_PEER}");
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        Err(error) => Err(Error::invalid(format!("the metadata server is malformed: {error}"))),
    }
}

/// The engine's identity, its control port and its data port.
async fn open_ports(config: &Config) -> Result<(Identity, Listener, Listener)> {
    let name = HostName::parse(&config.name).map_err(Error::invalid)?;
    let control_ports = match name.port {
        Port::Number(port @ 1..) if !config.ignore_named_port => port..=port,
        Port::Malformed if !config.ignore_named_port => {
            return Err(Error::invalid("the port must be a number below 65536"));
        }
        _ => config.ports.clone(),
    };
    // A forked child inherits the hasher's keys, but not the process id or the time.
    let random = || RandomState::new().hash_one((std::process::id(), Instant::now()));
    let address = listen::local_address(name.host, config.connect_timeout).await;
    let control = Listener::bind(address, control_ports, random())?;
    let data = Listener::bind(address, config.ports.clone(), random())?;
    let is_wildcard = name.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    let identity = Identity {
        name: name.with_port(control.port).to_string(),
        control_port: control.port,
        data_host: if is_wildcard { String::new() } else { name.host.into() },
        data_port: data.port,
        instance: random(),
    };
    Ok((identity, control, data))
}
