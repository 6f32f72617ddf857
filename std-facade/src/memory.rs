//! The memory that peers may reach: the caller's own, and what the engine allocates.

mod buffer;
mod heap;
mod mapping;
mod placement;
mod registry;

pub use buffer::Buffer;
pub(crate) use heap::{Heap, Purpose};
pub(crate) use mapping::Placement;
pub(crate) use registry::{Origin, Registry, drain};
