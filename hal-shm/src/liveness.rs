//! Telling, without a system call, that a process lives.
//!
//! The liveness word is a robust futex that one of the process's threads owns. The kernel
//! clears it when that thread ends, by any signal or by `exec`, and before the process's id can
//! go to another.

use crate::fault::because;
use kvferry_hal::Fault;
use kvferry_os::panic::spawn;
use nix::{errno::Errno, libc, unistd::gettid};
use std::{
    ptr,
    sync::{
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread::JoinHandle,
};

const THREAD_ID_MASK: u32 = (1 << 30) - 1;

/// The futex, with its robust list. The list is in shared memory too, since the OOM killer may take
/// a process's private memory first.
#[repr(C)]
pub(crate) struct LivenessWord {
    /// A `robust_list_head`: the first entry, the offset from an entry to its word, and a null.
    head: [AtomicUsize; 3],
    entry: AtomicUsize,
    word: AtomicU32,
}

/// Owns a [`LivenessWord`] until it is dropped.
pub(crate) struct LivenessThread {
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl LivenessWord {
    pub(crate) fn is_alive(&self) -> bool {
        self.word.load(SeqCst) & THREAD_ID_MASK != 0
    }

    /// Replaces the C library's list, so this thread must never take a robust mutex.
    fn own(&self) -> nix::Result<()> {
        let [head, entry] = [&self.head[0], &self.entry].map(|link| link.as_ptr().addr());
        self.head[0].store(entry, SeqCst);
        self.head[1].store(self.word.as_ptr().addr() - entry, SeqCst);
        self.entry.store(head, SeqCst);
        // SAFETY: the kernel reads the list when this thread ends, and the caller of
        // `LivenessThread::start` keeps the list mapped until then.
        let result = unsafe {
            libc::syscall(libc::SYS_set_robust_list, ptr::from_ref(self), size_of_val(&self.head))
        };
        Errno::result(result)?;
        self.word.store(gettid().as_raw().cast_unsigned(), SeqCst);
        Ok(())
    }
}

impl LivenessThread {
    /// # Safety
    /// `liveness` must stay mapped until the liveness thread is dropped.
    pub(crate) unsafe fn start(liveness: &LivenessWord) -> Result<Self, Fault> {
        // SAFETY: only the thread uses the reference, and our drop waits for the thread to end.
        let liveness: &'static LivenessWord = unsafe { &*ptr::from_ref(liveness) };
        let ((stop, stopped), (report, outcome)) = (mpsc::channel(), mpsc::channel());
        let thread = spawn("kvferry-alive", move || {
            let _ = report.send(liveness.own());
            let _ = stopped.recv();
        });
        let liveness_thread =
            Self { stop: Some(stop), thread: Some(thread.map_err(because("no thread"))?) };
        let outcome = outcome.recv().unwrap_or(Err(Errno::UnknownErrno));
        outcome.map(|()| liveness_thread).map_err(because("the kernel refuses set_robust_list"))
    }
}

impl Drop for LivenessThread {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
