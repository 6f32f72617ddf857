//! What a forked child inherits of an engine.
//!
//! A child has none of the engine's threads. Its copies of the engine's fds would keep a
//! dead parent's ports, connections and memory, and its writes to shared mappings would change the
//! parent's bytes. So handlers that run in every fork take those from it.

use crate::panic::Unpoisoned;
use kvferry_core::address::{Span, pointer, word};
use nix::libc;
use std::{
    cell::Cell,
    hint,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::Relaxed},
    },
};

/// Runs when the library is loaded, since a fork that is under way misses handlers that come later.
#[used]
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = install;

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Held through each fork. Not a `std` mutex, since one handler locks it and another unlocks it.
static mut FORK_LOCK: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

thread_local! {
    /// How deeply this thread has nested `FORK_LOCK`. A recursive mutex would not know its
    /// owner in the child.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Indexed by fd, up to the default `fs.nr_open`. Only the pages in use take memory.
static IS_PRIVATE: [AtomicBool; 1 << 20] = [const { AtomicBool::new(false) }; _];
static FD_MAX: AtomicI32 = AtomicI32::new(-1);

/// Each mapping of [`CopyOnWrite`], with its file. Locked only under `FORK_LOCK`, so that no child
/// finds it locked.
static MAPPINGS: Mutex<Vec<(Span, RawFd)>> = Mutex::new(Vec::new());

/// A number that is higher in a forked child than in its parent. The process id would tell as much,
/// but costs a system call, as does a whole small transfer.
pub fn generation() -> u32 {
    // A linker takes from a static library only what is referred to.
    hint::black_box(&INSTALL);
    GENERATION.load(Relaxed)
}

/// Runs `work`, for which a `fork` on another thread waits.
pub fn without_forks<T>(work: impl FnOnce() -> T) -> T {
    struct Unlock;
    impl Drop for Unlock {
        fn drop(&mut self) {
            unlock();
        }
    }

    lock();
    let _unlock = Unlock;
    work()
}

/// An fd that, in a forked child, is replaced by one that leads nowhere.
#[derive(Debug)]
pub struct Private<D: AsFd>(D);

impl<D: AsFd> Private<D> {
    /// Keeps `fd` from the children that are forked from now on.
    pub fn new(fd: D) -> Self {
        let number = fd.as_fd().as_raw_fd();
        FD_MAX.fetch_max(number, Relaxed);
        mark(number, true);
        Self(fd)
    }
}

impl<D: AsFd> Deref for Private<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.0
    }
}

impl<D: AsFd> Drop for Private<D> {
    fn drop(&mut self) {
        let number = self.0.as_fd().as_raw_fd();
        // A child has a copy of a socket after all if it was forked before `new`, or by a `vfork`,
        // which runs no handlers.
        // SAFETY: the call takes no pointer, and does nothing to an fd that is no socket.
        unsafe { libc::shutdown(number, libc::SHUT_RDWR) };
        mark(number, false);
    }
}

/// While it lives, a forked child gets a private mapping in place of a shared one.
#[derive(Debug)]
pub struct CopyOnWrite(Span);

impl CopyOnWrite {
    /// # Safety
    /// Until the result is dropped, `span` must be a mapping of `file` from its start on, and
    /// `file` must stay open.
    pub unsafe fn new(span: Span, file: BorrowedFd<'_>) -> Self {
        without_forks(|| MAPPINGS.lock().unpoisoned().push((span, file.as_raw_fd())));
        Self(span)
    }
}

impl Drop for CopyOnWrite {
    fn drop(&mut self) {
        without_forks(|| MAPPINGS.lock().unpoisoned().retain(|(span, _)| *span != self.0));
    }
}

/// Returns the earlier mark.
fn mark(fd: RawFd, is_private: bool) -> bool {
    let flag = usize::try_from(fd).ok().and_then(|index| IS_PRIVATE.get(index));
    flag.is_some_and(|flag| flag.swap(is_private, Relaxed))
}

extern "C" fn install() {
    // SAFETY: the child's handler makes only calls that are safe in a child of a threaded process.
    let code = unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(enter_child)) };
    assert_eq!(code, 0, "no memory is left for kvferry's fork handlers");
}

extern "C" fn lock() {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        // SAFETY: the mutex is initialised, and only ever reached through `lock` and `unlock`.
        unsafe { libc::pthread_mutex_lock(&raw mut FORK_LOCK) };
    }
}

extern "C" fn unlock() {
    if DEPTH.replace(DEPTH.get() - 1) == 1 {
        // SAFETY: the mutex is initialised, and this thread holds it through `lock`.
        unsafe { libc::pthread_mutex_unlock(&raw mut FORK_LOCK) };
    }
}

extern "C" fn enter_child() {
    GENERATION.fetch_add(1, Relaxed);
    // The mappings come before the fds, among which are the mappings' files.
    MAPPINGS.lock().unpoisoned().drain(..).for_each(remap_privately);
    replace_private_fds();
    unlock();
}

fn remap_privately((span, file): (Span, RawFd)) {
    let (start, len) = (pointer(span.start), word(span.len));
    let flags = libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE;
    // Mapped for reading first, since strict overcommit may refuse a writable mapping. If a step
    // fails, the child crashes when it uses the range, and still spares the parent.
    // SAFETY: the range is a mapping of this very file, so it holds the same bytes afterwards.
    unsafe {
        let has_failed =
            libc::mmap(start, len, libc::PROT_READ, flags, file, 0) == libc::MAP_FAILED;
        let access = if has_failed { libc::PROT_NONE } else { libc::PROT_READ | libc::PROT_WRITE };
        libc::mprotect(start, len, access);
        libc::madvise(start, len, libc::MADV_DONTDUMP);
    }
}

/// Each number stays taken, since its owner may yet use it and close it.
fn replace_private_fds() {
    for fd in (0..=FD_MAX.load(Relaxed)).filter(|&each| mark(each, false)) {
        // SAFETY: these calls take no pointers, and replace only fds that a `Private` owns.
        unsafe {
            // Closed first, so that there is a number to spare even when all are in use.
            libc::close(fd);
            let nowhere = libc::socket(libc::AF_INET, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            if nowhere != fd {
                libc::dup3(nowhere, fd, libc::O_CLOEXEC);
                libc::close(nowhere);
            }
        }
    }
}
