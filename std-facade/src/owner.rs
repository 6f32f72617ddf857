//! Telling a forked child from the process that made an engine.

use crate::{Error, ErrorKind, Result};

/// A child inherits the engine's sockets and locks but none of its threads. Using them would hang
/// the child or corrupt the parent's connections, so the child may not even tear them down.
#[derive(Clone, Copy)]
pub(crate) struct Owner(u32);

impl Owner {
    pub(crate) fn this_process() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn check(self) -> Result<()> {
        if self.0 == std::process::id() {
            return Ok(());
        }
        let message = "the engine belongs to the parent process; start a new one after a fork";
        Err(Error::new(ErrorKind::Closed, message))
    }
}
