//! Moves KV cache between the processes of an LLM serving cluster.
//!
//! Each process starts an [`Engine`] and registers memory with it. A peer that learns the engine's
//! name and an address, by any means, can then read and write that memory.
//!
//! ```
//! use kvferry::{Config, Engine, RemoteAddr};
//!
//! let decode = Engine::start(Config::new("127.0.0.1")?)?;
//! let cache = decode.allocate(1 << 20)?;
//!
//! let prefill = Engine::start(Config::new("127.0.0.1")?)?;
//! prefill.write(decode.name(), b"keys and values", RemoteAddr(cache.address().0))?;
//!
//! let mut arrived = [0; 15];
//! cache.copy_out(0, &mut arrived)?;
//! assert_eq!(&arrived, b"keys and values");
//! # Ok::<(), kvferry::Error>(())
//! ```

mod access;
mod channel;
mod config;
mod control;
#[cfg_attr(not(feature = "_device"), path = "device/absent.rs")]
mod device;
mod diagnosis;
mod discovery;
mod engine;
mod error;
#[cfg_attr(not(feature = "rdma"), path = "fabric/absent.rs")]
mod fabric;
mod listen;
mod memory;
mod node;
mod owner;
mod per_process;
mod progress;
mod runtime;
#[cfg_attr(not(feature = "shm"), path = "same_host/absent.rs")]
mod same_host;
mod stats;
mod sync;
mod target;
mod throttle;
mod traffic;
mod transfer;

pub use access::{Networks, Token};
pub use config::{Config, Protocol};
pub use control::Notification;
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, Span};
#[doc(hidden)]
pub use kvferry_core::size::ByteSize;
pub use memory::Buffer;
pub use stats::Stats;
pub use traffic::Traffic;
pub use transfer::{Path, Transfer};

/// What `kvferry-store` and the bindings are built on. It is no part of the API, and changes in any
/// release.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "http")]
    pub use crate::access::http::{CHALLENGE_HEADER, PROOF_HEADER, Verifier};
    #[cfg(feature = "_fuzzing")]
    pub use crate::fabric::fuzzing::read_descriptor;
    pub use crate::{
        access::Access,
        channel::{Channel, Server, Service, Spawner, is_port_closed},
        config::{access, log_level, metrics_address},
        diagnosis::{Machine, Nic, Route, route, survey},
        discovery::Election,
        fabric::topology,
        memory::Segment,
        owner::Owner,
        per_process::PerProcess,
        runtime::{Callers, as_long_as, sleep, within},
        throttle::Throttle,
        transfer::Terms,
    };
}
