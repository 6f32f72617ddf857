//! What the engine asks of a backend.
//!
//! A `Transport` moves bytes between processes over its `Lane`s, and `DeviceMemory` moves them
//! between a device and its host or another device. Deadlines, pooling, retries and the choice
//! among transports are written once, above these traits.
//!
//! Read `Transport` and `Lane` first, which `examples/transport` implements. All three traits need
//! the feature `alloc`.

#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod fault;
mod library;
mod region;
mod volatile;
mod wait;

pub use fault::{Fault, FaultKind};
pub use region::{Memory, PeerAccess, Region, RegionFile};
pub use volatile::VolatileSlice;
pub use wait::Wait;

#[cfg(feature = "alloc")]
mod descriptor;
#[cfg(feature = "alloc")]
mod device;
#[cfg(feature = "alloc")]
mod error;
#[cfg(feature = "alloc")]
mod lane;
#[cfg(feature = "alloc")]
mod path;
#[cfg(feature = "alloc")]
mod peer;
#[cfg(feature = "alloc")]
mod staging;
#[cfg(feature = "alloc")]
mod transport;

#[cfg(feature = "alloc")]
pub use {
    descriptor::{Descriptor, DescriptorRequest, ListedBuffer, json_len},
    device::{
        Binding, COPY_ALIGNMENT, Context, CopyKind, DeviceCopy, DeviceMemory, Export, NicAccess,
    },
    error::{Error, ErrorKind, Result},
    kvferry_core::{
        address::{FencingToken, RemoteSpan},
        batch::OpId,
        blocks::BlockList,
        slice::SliceLimits,
        transfer::{LaneLimits, Recovery},
    },
    lane::{Hold, Lane, LaneError, Op, OwnedOp, Step, TransferContext},
    path::Path,
    peer::{Control, Lookup, Peer, Reply},
    serde_json::Value,
    staging::{Regions, Staging},
    transport::{BoxFuture, Capabilities, DeviceReach, Publish, Transport},
};
