//! The owner of one allocation.

use super::{Heap, mapping::Inherit};
use crate::{Error, LocalAddr, Result, Span};
use kvferry_core::address::pointer;
use std::{fmt, mem, ptr, sync::Arc};

/// Registered memory from [`Engine::allocate`](crate::Engine::allocate), freed on drop.
///
/// A peer may write it at any time, so it is never lent as a slice. Its first contents are
/// unspecified. It stays valid after its engine is closed. What a forked child writes there, the
/// parent does not see, but the child may see the parent's later writes.
pub struct Buffer {
    heap: Arc<Heap>,
    start: LocalAddr,
    len: usize,
}

impl Buffer {
    pub(crate) fn allocate(heap: &Arc<Heap>, len: usize) -> Result<Self> {
        Self::allocate_as(heap, len, Inherit::Copy)
    }

    pub(super) fn allocate_as(heap: &Arc<Heap>, len: usize, inherit: Inherit) -> Result<Self> {
        Ok(Self { start: heap.allocate(len, inherit)?, heap: heap.clone(), len })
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
        let place = self.place(offset, bytes.len())?;
        // SAFETY: `place` checked the range, and `bytes` cannot be a reference into the buffer.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place, bytes.len()) };
        Ok(())
    }

    /// Fills `bytes` from it at `offset`.
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let place = self.place(offset, bytes.len())?;
        // SAFETY: as in `copy_in`.
        unsafe { ptr::copy_nonoverlapping(place, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn place(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let cause = format!("{len} bytes at offset {offset} exceed a buffer of {}", self.len);
            return Err(Error::invalid(cause));
        }
        Ok(pointer(self.start.0 + offset as u64))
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
