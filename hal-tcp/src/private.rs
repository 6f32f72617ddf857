//! Keeping sockets from forked children.
//!
//! A child's copy would hold a dead engine's ports and connections open, and whatever the child
//! did with it would happen to the parent's connection.

use nix::libc;
use socket2::SockRef;
use std::{
    net::Shutdown,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::atomic::{
        AtomicBool, AtomicI32,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// By descriptor, up to the kernel's usual ceiling. Only the pages in use take memory. A child
/// cannot take a lock, and the fork itself orders its reads.
static IS_PRIVATE: [AtomicBool; 1 << 20] = [const { AtomicBool::new(false) }; _];
static DESCRIPTOR_MAX: AtomicI32 = AtomicI32::new(-1);

/// A socket that, in a forked child, is replaced by one that leads nowhere.
#[derive(Debug)]
pub struct Private<S: AsFd>(S);

impl<S: AsFd> Private<S> {
    /// Keeps `socket` from the children that are forked from now on.
    pub fn new(socket: S) -> Self {
        // No `Once`, which would hang a child forked meanwhile. A second handler does no harm.
        static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_HANDLER.load(Acquire) {
            // SAFETY: the handler makes only calls that are safe in a child of a threaded process.
            unsafe { libc::pthread_atfork(None, None, Some(disown_all)) };
            HAS_HANDLER.store(true, Release);
        }
        let descriptor = socket.as_fd().as_raw_fd();
        DESCRIPTOR_MAX.fetch_max(descriptor, Relaxed);
        mark(descriptor, true);
        Self(socket)
    }
}

impl<S: AsFd> Deref for Private<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsFd> Drop for Private<S> {
    fn drop(&mut self) {
        // A child may have a copy after all: forked before `new`, or spawned and yet to exec.
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
        mark(self.0.as_fd().as_raw_fd(), false);
    }
}

/// Returns the earlier mark.
fn mark(descriptor: RawFd, is_private: bool) -> bool {
    let flag = usize::try_from(descriptor).ok().and_then(|index| IS_PRIVATE.get(index));
    flag.is_some_and(|flag| flag.swap(is_private, Relaxed))
}

/// Closing would not do: each number still has an owner, who may yet use it and close it.
extern "C" fn disown_all() {
    // SAFETY: these calls take no pointers, and replace only descriptors that a `Private` owns.
    unsafe {
        let nowhere = libc::socket(libc::AF_INET, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for descriptor in (0..=DESCRIPTOR_MAX.load(Relaxed)).filter(|&each| mark(each, false)) {
            libc::dup3(nowhere, descriptor, libc::O_CLOEXEC);
        }
        libc::close(nowhere);
    }
}
