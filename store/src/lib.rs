//! Pools KV cache across the processes of an LLM serving cluster.
//!
//! A [`Master`] keeps the map of keys and places objects. Each [`Store`] is a client of it, and may
//! lend a *segment* of memory. Bytes move between clients, over their engines.
//!
//! ```
//! use kvferry::{Config, Engine};
//! use kvferry_store::{Master, MasterConfig, Store, StoreConfig};
//!
//! let master = Master::start(MasterConfig::new("127.0.0.1:0".parse()?)?)?;
//!
//! let mut config = StoreConfig::new(master.address().to_string());
//! config.segment_len = 16 << 20;
//! let store = Store::connect(Engine::start(Config::new("127.0.0.1")?)?, config)?;
//!
//! store.put("block", b"keys and values")?;
//! assert_eq!(store.get("block")?.as_deref(), Some(&b"keys and values"[..]));
//! assert_eq!(store.get("another")?, None);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod client;
mod disk;
mod election;
mod error;
mod host;
mod machine;
mod master;
mod node;
mod protocol;
mod server;
mod sync;
mod tenant;

pub use client::{Entry, Fragment, Location, Object, Reading, Store, StoreConfig};
pub use disk::DiskConfig;
pub use error::{Error, ErrorKind, Result};
pub use master::{Counters, Policy, SegmentStatus, Status, Watermark};
pub use protocol::{DiskCounts, DiskStatus, Losses, PutOptions, SoftPin};
pub use server::{Master, MasterConfig};
pub use tenant::Tenant;

/// What the program, the bindings and the simulation are built on. It is no part of the API, and
/// changes in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        address::address_towards,
        client::{Lending, Reservation, StoreParts, Writing},
        disk::{DiskParts, list_entries},
        election::{CoreAccess, campaign, save_once},
        host::{
            Clock, Connection, DialError, DiskFiles, ElectionService, File, HolderTransfer, Host,
            Memory, Storage, Task,
        },
        machine::{FolderReport, Machine, SEGMENT_LEN_MIN, inspect_folder, lend, lend_region},
        master::{
            Call, CallCounts, ConnectionId, Event, Events, InitialState, MasterCore, Probe, Save,
        },
        node::{Redirect, RedirectServer},
        protocol::{DrainSummary, Misses, SegmentSummary, Summary, TenantSummary},
    };
}
