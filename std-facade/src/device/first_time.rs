//! A warning that is given once.

use log::Level;
use std::{
    fmt::Arguments,
    sync::atomic::{AtomicBool, Ordering},
};

/// Later ones are only for debugging.
pub(super) struct FirstTime(AtomicBool);

impl FirstTime {
    pub(super) const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    pub(super) fn warn(&self, message: Arguments<'_>) {
        let level = if self.0.swap(true, Ordering::Relaxed) { Level::Debug } else { Level::Warn };
        log::log!(level, "{message}");
    }
}
