//! A clock for each thread, which stands still until a test moves it.

use std::{
    cell::Cell,
    ops::{Add, Sub},
    time::Duration,
};

thread_local!(static NOW: Cell<Instant> = const { Cell::new(Instant(Duration::ZERO)) });

/// Takes the place of [`std::time::Instant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

#[allow(missing_docs, reason = "they are as in the standard library")]
impl Instant {
    pub fn now() -> Self {
        NOW.get()
    }

    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    pub fn saturating_duration_since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// Moves this thread's clock on to `time`, unless it is past that.
pub fn advance_to(time: Instant) {
    NOW.set(time.max(NOW.get()));
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0 + time)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.saturating_duration_since(earlier)
    }
}
