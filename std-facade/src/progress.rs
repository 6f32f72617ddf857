//! Telling a slow peer from a dead one, and from one that only trickles.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// Fewer bytes than this are no progress, so that no peer holds a connection for ever by sending one
/// now and then.
pub(crate) const PROGRESS_LEN_MIN: u64 = 64 << 10;

/// When something last made progress, or else when this was made.
pub(crate) struct Progress {
    pub(crate) start: Instant,
    /// Nanoseconds after `start`.
    latest: AtomicU64,
}

impl Default for Progress {
    fn default() -> Self {
        Self { start: Instant::now(), latest: AtomicU64::new(0) }
    }
}

impl Progress {
    pub(crate) fn note(&self, time: Instant) {
        let nanos = time.saturating_duration_since(self.start).as_nanos();
        self.latest.fetch_max(nanos.try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub(crate) fn latest(&self) -> Instant {
        self.start + Duration::from_nanos(self.latest.load(Relaxed))
    }
}
