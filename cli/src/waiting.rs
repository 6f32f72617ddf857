//! Waiting for a master or a metadata service that has yet to start, since pods start in any order.

use kvferry_store::Result;
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_millis(250);
/// The log first says what is being waited for after this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// The log then says it again this often.
const REMINDER_PERIOD: Duration = Duration::from_secs(30);

/// The state of one wait, which may have several steps.
pub struct Waiting {
    began_at: Instant,
    limit: Option<Duration>,
    remind_after: Duration,
}

impl Waiting {
    /// A wait of at most `limit` from now, or else for ever.
    pub fn new(limit: Option<Duration>) -> Self {
        Self { began_at: Instant::now(), limit, remind_after: QUIET_TIME }
    }

    /// An attempt has failed for `cause`. Returns the pause before the next, or `None` to give up.
    pub fn pause_after(&mut self, cause: &str) -> Option<Duration> {
        let waited = self.began_at.elapsed();
        if self.limit.is_some_and(|limit| limit <= waited) {
            return None;
        }
        if self.remind_after <= waited {
            self.remind_after = waited + REMINDER_PERIOD;
            let limit = self.limit.map(|limit| format!(", for up to {} s", limit.as_secs()));
            log::warn!("waiting{}: {cause}", limit.unwrap_or_default());
        }
        Some(PAUSE)
    }

    /// Repeats `attempt` while what it needs may be yet to start. `sleep` returns whether to go on.
    pub fn repeat<T>(
        &mut self,
        mut attempt: impl FnMut() -> Result<T>,
        mut sleep: impl FnMut(Duration) -> bool,
    ) -> Result<T> {
        loop {
            match attempt() {
                Err(error)
                    if error.is_early()
                        && self.pause_after(&error.to_string()).is_some_and(&mut sleep) => {}
                result => return result,
            }
        }
    }
}
