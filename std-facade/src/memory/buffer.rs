//! The owner of one allocation.

use super::heap::{Heap, Purpose};
use kvferry_core::address::{LocalAddr, Span};
use kvferry_hal::{Error, Result, VolatileSlice};
use std::{fmt, mem, sync::Arc};

/// Registered memory from [`Engine::allocate`](crate::Engine::allocate), freed on drop.
///
/// A peer may write it at any time, so it is never exposed as a slice. Its first contents are
/// unspecified. It stays valid after its engine is closed. What a forked child writes there, the
/// parent does not see, but the child may see the parent's later writes.
pub struct Buffer {
    heap: Arc<Heap>,
    start: LocalAddr,
    len: usize,
}

impl Buffer {
    pub(crate) fn allocate(heap: &Arc<Heap>, len: usize, purpose: Purpose) -> Result<Self> {
        Ok(Self { start: heap.allocate(len, purpose)?, heap: heap.clone(), len })
    }

    /// Where it starts. Peers use the same number as a [`RemoteAddr`](crate::RemoteAddr).
    pub fn address(&self) -> LocalAddr {
        self.start
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies `bytes` into it at `offset`.
    pub fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.part(offset, bytes.len()).map(|part| part.copy_from(bytes))
    }

    /// Fills `bytes` from it at `offset`. Bytes that a peer is writing meanwhile may be old or new.
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.part(offset, bytes.len()).map(|part| part.copy_to(bytes))
    }

    pub(crate) fn view(&self) -> VolatileSlice<'_> {
        // SAFETY: the range stays mapped until our drop, and no reference is ever made into it.
        unsafe { VolatileSlice::new(Span::new(self.start.0, self.len as u64)) }
    }

    fn part(&self, offset: usize, len: usize) -> Result<VolatileSlice<'_>> {
        self.view().subslice(offset as u64, len as u64).ok_or_else(|| {
            Error::invalid(format!(
                "{len} bytes at offset {offset} exceed a buffer of {}",
                self.len
            ))
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match self.heap.owner.check() {
            Ok(()) => self.heap.free(Span::new(self.start.0, self.len as u64)),
            // A forked child lacks some of the heap's mappings, and may have others in their place.
            Err(_) => mem::forget(self.heap.clone()),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.start.0)
    }
}
