//! Warnings that could come at any rate. A full log would block the threads that serve all peers.

use crate::panic::Unpoisoned;
use log::Level;
use std::{
    fmt::Arguments,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

/// The most causes that are remembered, since a peer can vary a cause without end.
const CAUSE_COUNT_MAX: usize = 64;

/// Thins out the warnings of one kind of event.
#[derive(Default)]
pub struct Throttle(AtomicU64);

impl Throttle {
    /// Warns the 1st, 2nd, 4th, 8th... time, and otherwise only informs.
    pub fn warn(&self, message: Arguments<'_>) {
        let count = self.0.fetch_add(1, Ordering::Relaxed) + 1;
        let level = if count.is_power_of_two() { Level::Warn } else { Level::Info };
        log::log!(level, "{message} ({count} so far)");
    }
}

/// Warns of lasting conditions, each once.
#[derive(Default)]
pub struct WarnOnce(Mutex<Vec<String>>);

impl WarnOnce {
    /// Warns if `cause` is new, and otherwise logs only for debugging.
    pub fn warn(&self, cause: &str, message: Arguments<'_>) {
        let mut causes = self.0.lock().unpoisoned();
        let is_new = causes.len() < CAUSE_COUNT_MAX && causes.iter().all(|known| known != cause);
        if is_new {
            causes.push(cause.into());
        }
        drop(causes);
        log::log!(if is_new { Level::Warn } else { Level::Debug }, "{message}");
    }
}
