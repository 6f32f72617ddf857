//! Ending the process when one of our own invariants is broken.
//!
//! A panic leaves state half-changed. A process that went on would report good health while it
//! gave wrong answers, whereas peers and supervisors know how to recover from one that has died.

use std::{
    io::{self, Write},
    process,
    sync::LockResult,
    thread::{self, JoinHandle},
};

/// Ends the process if a panic unwinds past it.
pub struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            abort();
        }
    }
}

/// For the result of taking a lock.
pub trait Unpoisoned<G> {
    /// The guard. Ends the process if an earlier holder of the lock panicked.
    fn unpoisoned(self) -> G;
}

impl<G> Unpoisoned<G> for LockResult<G> {
    fn unpoisoned(self) -> G {
        self.unwrap_or_else(|_| abort())
    }
}

/// Starts a thread whose panic ends the process.
pub fn spawn<T: Send + 'static>(
    name: impl Into<String>,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(move || {
        let _abort = AbortOnPanic;
        work()
    })
}

/// Ends the process after a panic, and says why.
pub fn abort() -> ! {
    let line = "kvferry: stopping, since a panic has left its state half-changed\n";
    let _ = io::stderr().write_all(line.as_bytes());
    process::abort()
}
