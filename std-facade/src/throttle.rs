//! Warnings that a peer can cause at any rate.

use log::Level;
use std::sync::atomic::{AtomicU64, Ordering};

/// Thins out one kind of warning, since a full log would block the threads that serve all peers.
#[derive(Default)]
pub struct Throttle(AtomicU64);

impl Throttle {
    /// Warns the 1st, 2nd, 4th, 8th... time, and otherwise only informs.
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let count = self.0.fetch_add(1, Ordering::Relaxed) + 1;
        let level = if count.is_power_of_two() { Level::Warn } else { Level::Info };
        log::log!(level, "{message} ({count} so far)");
    }
}
