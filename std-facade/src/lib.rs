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

// Each module uses only those above it in this list.
mod config;
mod inbox;
mod traffic;
mod transports;

mod control;
mod memory;
mod transfer;

mod node;

mod control_server;
mod discovery;

mod backends;
mod connector;
mod ports;

mod engine;

mod cache;
mod diagnosis;
mod segment;

#[cfg(feature = "conformance")]
pub mod conformance;

pub use backends::Extensions;
pub use cache::{CacheLayout, Selection, Tensor, TensorFormat};
pub use config::{Config, Protocol};
pub use engine::Engine;
pub use inbox::Notification;
pub use kvferry_core::address::{Block, Direction, LocalAddr, RemoteAddr, Span};
#[doc(hidden)]
pub use kvferry_core::size::ByteSize;
pub use kvferry_hal as hal;
pub use kvferry_hal::{Error, ErrorKind, Path, Result};
pub use kvferry_os::access::{Networks, Token};
pub use memory::Buffer;
pub use traffic::{Stats, Traffic};
pub use transfer::{PreparedTransfer, Transfer};

/// What `kvferry-store` and the bindings are built on. It is no part of the API, and changes in any
/// release.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        backends::{Machine, Nic, Rail, inspect_machine, topology},
        config::{access, log_level, metrics_address, nic_names},
        diagnosis::{Route, check_rails, route},
        segment::Segment,
        transfer::TransferOptions,
    };
}
