//! The memory that peers may reach: the caller's own, and what the engine allocates.

mod buffer;
mod heap;
mod mapping;
mod permits;
mod populate;
mod registry;
mod segment;

pub use buffer::Buffer;
pub(crate) use heap::Heap;
#[cfg(feature = "_device")]
pub(crate) use registry::Regions;
pub(crate) use registry::{Exposed, Holder, Registry, drain};
pub use segment::Segment;
