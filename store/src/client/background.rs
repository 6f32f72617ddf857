//! A thread of the store's own that runs only while it has work.

use crate::host::{Host, Task};
use std::sync::Arc;

/// Dropping this waits for the thread, so its work must be over or its host closed.
#[derive(Default)]
pub(super) struct OnDemandThread {
    join: Option<Task>,
    running: Running,
}

/// The thread counts as running until it drops this. A thread that finds its work under a lock
/// drops it under that lock, so that no new work goes unnoticed.
pub(super) type Running = Arc<()>;

impl OnDemandThread {
    /// Starts `work`, unless the thread is running or `host` is closed. Returns whether it did.
    pub(super) fn start(
        &mut self,
        host: &dyn Host,
        name: &str,
        work: impl FnOnce(Running) + Send + 'static,
    ) -> bool {
        if Arc::strong_count(&self.running) > 1 || host.check_open().is_err() {
            return false;
        }
        self.wait();
        let running = self.running.clone();
        let spawned = host.spawn(name, Box::new(|| work(running)));
        self.join = spawned.inspect_err(|error| log::debug!("cannot start {name}: {error}")).ok();
        self.join.is_some()
    }

    fn wait(&mut self) {
        if let Some(join) = self.join.take() {
            join();
        }
    }
}

impl Drop for OnDemandThread {
    fn drop(&mut self) {
        self.wait();
    }
}
