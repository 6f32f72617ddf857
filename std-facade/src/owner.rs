//! Telling a forked child from the process that made an engine.

use crate::{Error, ErrorKind, Result};
use kvferry_os::fork::generation;

/// A child inherits the engine's sockets and locks but none of its threads. Using them would hang
/// the child or corrupt the parent's connections, so the child may not even tear them down.
#[derive(Clone, Copy)]
pub struct Owner(u32);

impl Owner {
    /// The process that calls this.
    pub fn this_process() -> Self {
        Self(generation())
    }

    /// Fails in a forked child of that process.
    pub fn check(self) -> Result<()> {
        if self.0 == generation() {
            return Ok(());
        }
        let message = "the engine belongs to the parent process; start a new one after a fork";
        Err(Error::new(ErrorKind::Closed, message))
    }
}
