//! What `kvferry doctor` asks: what this machine has, and which way a peer is reached.

use crate::{
    Config, Engine, Path, Result,
    control::client,
    device,
    discovery::{self, Currency},
    fabric,
};

/// What an engine with some settings would find.
pub struct Machine {
    /// Or why there can be none.
    pub nics: std::result::Result<Vec<Nic>, String>,
    /// The name of each vendor's library, and why it is of no use, if it is not.
    pub drivers: Vec<(&'static str, Option<String>)>,
}

/// One RDMA device.
pub struct Nic {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its GID and its MTU, or why it is left out.
    pub port: std::result::Result<String, String>,
    /// The memory that prefers it, such as `cpu:0`.
    pub near: Vec<String>,
    /// Whether the settings name it.
    pub is_asked: bool,
}

/// How a peer's host memory is reached.
pub struct Route {
    /// Whether it is a kvferry engine.
    pub is_kvferry: bool,
    /// That of a read of one byte, unless the peer has no memory to read.
    pub path: Option<Path>,
    /// Why the same-host path cannot be taken, if it cannot.
    pub same_host_obstacle: Option<String>,
    /// Likewise.
    pub rdma_obstacle: Option<&'static str>,
}

/// Fails on a wrong setting.
pub fn survey(config: &Config) -> Result<Machine> {
    Ok(Machine { nics: fabric::survey(config)?, drivers: device::survey() })
}

/// Connects to `peer`, and reads the first byte that it offers.
pub fn route(engine: &Engine, peer: &str) -> Result<Route> {
    let node = engine.node()?;
    let describe = |to| client::describe(&node.config, to);
    let lookup = discovery::reach(node, peer, Currency::Latest, describe);
    let (descriptor, _) = engine.ask("look up", peer, lookup)?;
    engine.connect(peer)?;
    let read = |start| engine.read(peer, start, &mut [0]);
    let is_kvferry = descriptor.is_of_kvferry();
    Ok(Route {
        is_kvferry,
        path: descriptor.first_buffer().map(read).transpose()?.flatten(),
        same_host_obstacle: match descriptor.same_host() {
            Some(offer) => node.same_host.obstacle(offer),
            None if is_kvferry => {
                Some("the peer has it off; see its KVFERRY_SAME_HOST and its log".into())
            }
            None => Some("the peer is not kvferry".into()),
        },
        rdma_obstacle: match (node.fabric.is_on(), descriptor.protocol == "rdma") {
            _ if node.fabric.reaches(&descriptor) => None,
            (true, true) => {
                Some("the peer has another version of it; run one release at both ends")
            }
            (true, false) => Some("the peer lacks it; start that with a NIC and the protocol rdma"),
            (false, true) => Some("this end lacks it; it needs a NIC and the protocol rdma"),
            (false, false) => Some("neither end has it; both need a NIC and the protocol rdma"),
        },
    })
}
