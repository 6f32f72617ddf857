//! Ranges of memory that go to, or come from, a socket as one stream.

use crate::fault::{CLOSED, unless_blocked};
use kvferry_core::address::{LocalAddr, Span, pointer, word};
use kvferry_hal::Fault;
use nix::libc::{self, iovec, msghdr};
use std::{io, net::TcpStream, os::fd::AsRawFd};

/// The kernel's limit on the ranges of one call.
const CALL_RANGE_COUNT_MAX: usize = 1024;
/// Bounds how long one call holds a region's in-flight guard, or keeps its thread from other work.
const CALL_LEN_MAX: usize = 1 << 20;

const _: () = assert!(usize::BITS == 64, "addresses are 64 bits on the wire");

#[derive(Default)]
pub(crate) struct Iovecs {
    list: Vec<iovec>,
    /// The first range that has bytes left.
    next: usize,
    moved: u64,
}

// SAFETY: the pointers are only handed to the kernel, by methods whose callers keep them valid.
unsafe impl Send for Iovecs {}

impl Iovecs {
    pub(crate) fn is_done(&self) -> bool {
        self.next == self.list.len()
    }

    /// The bytes sent or received so far.
    pub(crate) fn moved(&self) -> u64 {
        self.moved
    }

    pub(crate) fn clear(&mut self) {
        self.list.clear();
        (self.next, self.moved) = (0, 0);
    }

    /// Appends a span that is not empty.
    pub(crate) fn push(&mut self, span: Span) {
        let (start, len) = (word(span.start), word(span.len));
        match self.list.last_mut() {
            Some(last) if last.iov_base.addr() + last.iov_len == start => last.iov_len += len,
            _ => self.list.push(iovec { iov_base: pointer(span.start), iov_len: len }),
        }
    }

    /// Appends bytes of the protocol's own, which must then stay where they are.
    pub(crate) fn push_raw(&mut self, start: *mut u8, len: usize) {
        self.push(Span::new(LocalAddr::of(start).0, len as u64));
    }

    /// Sends some of what is left; false if the socket takes nothing now.
    ///
    /// # Safety
    /// What is left must be ours to read, where it is mapped.
    pub(crate) unsafe fn send(&mut self, socket: &TcpStream) -> Result<bool, Fault> {
        // SAFETY: the caller lets us read the ranges, and `call` builds a valid header.
        self.call(|header| unsafe { libc::sendmsg(socket.as_raw_fd(), header, libc::MSG_NOSIGNAL) })
    }

    /// Receives some of what is left; false if nothing has arrived.
    ///
    /// # Safety
    /// What is left must be ours to write, where it is mapped.
    pub(crate) unsafe fn receive(&mut self, socket: &TcpStream) -> Result<bool, Fault> {
        // SAFETY: the caller lets us write the ranges, and `call` builds a valid header.
        self.call(|header| unsafe { libc::recvmsg(socket.as_raw_fd(), header, 0) })
    }

    fn call(&mut self, syscall: impl FnOnce(&mut msghdr) -> isize) -> Result<bool, Fault> {
        let rest = &mut self.list[self.next..];
        let (mut count, mut len) = (0, 0);
        while count < rest.len().min(CALL_RANGE_COUNT_MAX) && len < CALL_LEN_MAX {
            len = rest[count].iov_len.saturating_add(len);
            count += 1;
        }
        let excess = len.saturating_sub(CALL_LEN_MAX);
        rest[count - 1].iov_len -= excess;
        // SAFETY: a header of zeros is valid, and has no name and no control data.
        let mut header: msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (rest.as_mut_ptr(), count as _);
        let result = usize::try_from(syscall(&mut header)).map_err(|_| io::Error::last_os_error());
        rest[count - 1].iov_len += excess;

        match unless_blocked(result)? {
            None => Ok(false),
            Some(0) => Err(CLOSED),
            Some(len) => {
                self.advance(len);
                Ok(true)
            }
        }
    }

    fn advance(&mut self, mut len: usize) {
        self.moved += len as u64;
        while len > 0 {
            let range = &mut self.list[self.next];
            let step = len.min(range.iov_len);
            range.iov_base = range.iov_base.wrapping_byte_add(step);
            range.iov_len -= step;
            self.next += usize::from(range.iov_len == 0);
            len -= step;
        }
    }
}
