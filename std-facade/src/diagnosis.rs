//! What `kvferry doctor` asks about a peer: which way it is reached, and why by no faster one.

use crate::{backends::Rail, engine::Engine};
use kvferry_hal::{Path, Result};

/// How a peer's host memory is reached.
pub struct Route {
    /// Whether it is a kvferry engine.
    pub is_kvferry: bool,
    /// The path of a read of one byte, unless the peer has no memory to read.
    pub path: Option<Path>,
    /// Why the same-host path cannot be taken, if it cannot.
    pub same_host_obstacle: Option<String>,
    /// Why RDMA cannot be used, if it cannot.
    pub rdma_obstacle: Option<String>,
}

/// Connects to `peer`, and reads the first byte that it offers.
pub fn route(engine: &Engine, peer: &str) -> Result<Route> {
    let (backends, descriptor) = (&engine.open_parts()?.backends, engine.describe(peer)?);
    engine.connect(peer)?;
    let read = |start| engine.read(peer, start, &mut [0]);
    Ok(Route {
        is_kvferry: descriptor.kvferry.is_some(),
        path: descriptor.first_buffer().map(read).transpose()?.flatten(),
        same_host_obstacle: backends.same_host_obstacle(&descriptor),
        rdma_obstacle: backends.rdma_obstacle(&descriptor),
    })
}

/// Reads from `peer` over every rail. The list is empty unless both ends have RDMA.
pub fn check_rails(engine: &Engine, peer: &str) -> Result<Vec<Rail>> {
    engine.open_parts()?.backends.check_rails(&engine.find_peer(peer)?)
}
