//! Copying to and from another process with one system call.
//!
//! The kernel names that process only by its pid, which can come to mean another program, by reuse
//! or by `exec`. It clears the target's liveness word before that, and the initiator checks the
//! word before and after each copy. In case the initiator stalls between the check and the copy,
//! each call that writes starts with one byte to a random address in the target, and the kernel
//! stops at the first byte that fails. With 39-bit addresses, as on some ARM kernels, that address
//! is only as random as any other mapping.

use kvferry_core::address::{Block, Direction, word};
use nix::{errno::Errno, libc};
use std::ptr;

const _: () = assert!(usize::BITS == 64, "a peer's addresses are 64 bits");

/// The ranges of one call. The two lists have equal totals, but are merged separately.
#[derive(Default)]
pub(crate) struct CrossMemory {
    local: Vec<libc::iovec>,
    remote: Vec<libc::iovec>,
    len: u64,
}

// SAFETY: the pointers are only numbers for the kernel.
unsafe impl Send for CrossMemory {}

impl CrossMemory {
    pub(crate) fn clear(&mut self) {
        self.local.clear();
        self.remote.clear();
        self.len = 0;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn push(&mut self, piece: Block) {
        append(&mut self.local, word(piece.local.0), word(piece.len));
        append(&mut self.remote, word(piece.remote.0), word(piece.len));
        self.len += piece.len;
    }

    /// # Safety
    /// The local ranges must be as [`Lane::submit`](kvferry_hal::Lane::submit) requires.
    pub(crate) unsafe fn copy(&self, pid: u32, direction: Direction) -> nix::Result<()> {
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        let (Self { local, remote, .. }, pid) = (self, pid.cast_signed());
        // SAFETY: both lists have the lengths given, and the caller keeps the local ranges valid.
        let copied = unsafe {
            call(pid, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
        };
        match Errno::result(copied) {
            Ok(copied) if copied.cast_unsigned() as u64 == self.len => Ok(()),
            // The kernel stops short only at a page that it cannot reach.
            result => Err(result.err().unwrap_or(Errno::EFAULT)),
        }
    }
}

/// The kernel looks up each remote range afresh, so neighbours are worth merging.
fn append(ranges: &mut Vec<libc::iovec>, start: usize, len: usize) {
    match ranges.last_mut() {
        Some(last) if last.iov_base.addr() + last.iov_len == start => last.iov_len += len,
        _ => ranges
            .push(libc::iovec { iov_base: ptr::with_exposed_provenance_mut(start), iov_len: len }),
    }
}
