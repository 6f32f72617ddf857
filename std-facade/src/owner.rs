//! Telling a forked child from the process that made an engine.

use crate::{Error, ErrorKind, Result};
use nix::libc;
use std::sync::atomic::{
    AtomicBool, AtomicU32,
    Ordering::{Acquire, Relaxed, Release},
};

/// Grows with each fork between this process and the first that had an engine. The process id would
/// tell as much, but costs a system call, as does a whole small transfer.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A child inherits the engine's sockets and locks but none of its threads. Using them would hang
/// the child or corrupt the parent's connections, so the child may not even tear them down.
#[derive(Clone, Copy)]
pub struct Owner(u32);

impl Owner {
    /// The process that calls this.
    pub fn this_process() -> Self {
        // No `Once`, which would hang a child forked meanwhile. A second handler does no harm.
        static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
        extern "C" fn count_fork() {
            GENERATION.fetch_add(1, Relaxed);
        }
        if !HAS_HANDLER.load(Acquire) {
            // SAFETY: the handler makes no call at all.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            HAS_HANDLER.store(true, Release);
        }
        Self(GENERATION.load(Relaxed))
    }

    /// Fails in a forked child of that process.
    pub fn check(self) -> Result<()> {
        if self.0 == GENERATION.load(Relaxed) {
            return Ok(());
        }
        let message = "the engine belongs to the parent process; start a new one after a fork";
        Err(Error::new(ErrorKind::Closed, message))
    }
}
