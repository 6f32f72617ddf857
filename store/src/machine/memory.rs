//! A segment of the engine's memory.

use crate::{Error, Result, host::Memory, protocol::FENCE_COUNT};
use kvferry::{Engine, Span, internal::Segment};
use std::{ops::Range, sync::Arc};

/// Anything less is a size whose unit was forgotten.
const SEGMENT_LEN_MIN: u64 = 1 << 20;

pub(crate) fn lend(engine: &Engine, len: u64) -> Result<Arc<dyn Memory>> {
    if len < SEGMENT_LEN_MIN {
        return Err(Error::invalid(format!("a segment of {len} bytes is below 1 MiB")));
    }
    Ok(Arc::new(Segment::allocate(engine, len, FENCE_COUNT)?))
}

impl Memory for Segment {
    fn payload(&self) -> Span {
        Self::payload(self)
    }

    fn fence_table_start(&self) -> u64 {
        Self::table_start(self)
    }

    fn reset(&self) -> Result<u64> {
        Ok(Self::reset(self)?)
    }

    fn revoke(&self, fence_index: u32) {
        Self::revoke(self, fence_index);
    }

    fn is_fenced(&self, fence_indices: Range<u32>) -> bool {
        Self::is_cut_off(self, fence_indices)
    }

    fn is_served(&self) -> bool {
        Self::is_served(self)
    }

    fn is_displaced(&self) -> bool {
        Self::is_displaced(self)
    }
}
