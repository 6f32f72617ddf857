//! The initiator's side of an expiry: choosing it, and putting it on the target's clock.
//!
//! A write that fails must not land afterwards, but the initiator's reset can be lost. So each
//! write is granted a short *validity*. An initiator that abandons it, and cannot reach the target,
//! waits for the end of that validity before it reports the failure.

use crate::{
    executor::{self, Workers},
    panic::spawn,
};
use kvferry_hal::{Hold, TransferContext};
use std::{
    future,
    sync::Weak,
    thread,
    time::{Duration, Instant},
};

const VALIDITY_MIN: Duration = Duration::from_secs(1);
const VALIDITY_MAX: Duration = Duration::from_secs(30);
/// A validity is this many times as long as the last write took, so that few need extending.
const LATENCY_FACTOR: u32 = 4;
/// The target's clock may run slower than ours by one part in this many. NTP keeps each clock
/// within 500 ppm.
const DRIFT_RATIO: u64 = 1000;

/// Chooses the expiries of the writes to one target.
#[derive(Clone, Copy, Debug)]
pub struct Grantor {
    /// A time that the target's clock had reached by this instant of ours.
    reading: (u64, Instant),
    validity: Duration,
}

/// The time that one write has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// When it was made.
    pub start: Instant,
    /// The target's clock has reached `expiry` by then.
    pub end: Instant,
    /// On the target's clock.
    pub expiry: u64,
}

impl Grantor {
    /// `time` is from a message of the target's that has arrived by `now`.
    pub fn new(time: u64, now: Instant) -> Self {
        Self { reading: (time, now), validity: VALIDITY_MIN }
    }

    /// A grant that lasts for at most `time_left`.
    pub fn grant(&self, now: Instant, time_left: Duration) -> Grant {
        let end = now + self.validity.min(time_left);
        Grant { start: now, end, expiry: self.earliest_time_at(end) }
    }

    /// For a write that has succeeded `latency` after its first grant.
    pub fn note_success(&mut self, latency: Duration) {
        self.validity = (latency * LATENCY_FACTOR).clamp(VALIDITY_MIN, VALIDITY_MAX);
    }

    /// For a write that the target finds near its expiry. The arguments are as for `new`.
    pub fn note_expiring(&mut self, time: u64, now: Instant) {
        self.reading = (time.max(self.earliest_time_at(now)), now);
        self.validity = VALIDITY_MAX.min(2 * self.validity);
    }

    /// The least that the target's clock can show at `instant`.
    fn earliest_time_at(&self, instant: Instant) -> u64 {
        let (time, read_at) = self.reading;
        let millis = |span: Duration| u64::try_from(span.as_millis()).unwrap_or(u64::MAX);
        match instant.checked_duration_since(read_at).map(millis) {
            Some(elapsed) => time.saturating_add(elapsed - elapsed.div_ceil(DRIFT_RATIO)),
            None => 0,
        }
    }
}

/// Keeps the outcome of `transfer` back until `end`, unless `is_stopped` says earlier that the peer
/// takes no more of its abandoned write. To be called before the lane lets go of that write.
pub fn hold_until(
    workers: &Workers,
    transfer: &Weak<dyn TransferContext>,
    end: Instant,
    is_stopped: impl Future<Output = bool> + Send + 'static,
) {
    if end <= Instant::now() || !workers.are_ours() {
        return;
    }
    let Some(hold) = Hold::take(transfer) else { return };
    let mut timed = TimedHold(Some(SleepingHold { _hold: hold, end }));
    workers.spawn(async move {
        let stopped = async {
            if !is_stopped.await {
                future::pending::<()>().await;
            }
        };
        executor::within(end.saturating_duration_since(Instant::now()), stopped).await;
        timed.release_now();
    });
}

/// A hold that a task owns. If the engine closes and drops that task, a new thread keeps the hold
/// until its end.
struct TimedHold(Option<SleepingHold>);

/// A hold whose drop sleeps until `end`.
struct SleepingHold {
    _hold: Hold,
    end: Instant,
}

impl TimedHold {
    fn release_now(&mut self) {
        if let Some(mut hold) = self.0.take() {
            hold.end = Instant::now();
        }
    }
}

impl Drop for TimedHold {
    fn drop(&mut self) {
        if let Some(hold) = self.0.take() {
            // If the spawn fails, `hold` drops here, and blocks this thread.
            let _ = spawn("kvferry-hold", move || drop(hold));
        }
    }
}

impl Drop for SleepingHold {
    fn drop(&mut self) {
        thread::sleep(self.end.saturating_duration_since(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn expiry_allows_for_drift_and_keeps_to_the_deadline() {
        let start = Instant::now();
        let (grantor, now) = (Grantor::new(500, start), start + 99 * SECOND);
        assert_eq!(grantor.grant(now, 30 * SECOND).expiry, 500 + 100_000 - 100);
        let grant = grantor.grant(start, SECOND / 4);
        assert_eq!((grant.end, grant.expiry), (start + SECOND / 4, 500 + 250 - 1));
    }

    #[test]
    fn validity_follows_the_link_within_its_bounds() {
        let (now, mut validities) = (Instant::now(), Vec::new());
        let (mut grantor, never) = (Grantor::new(1, now), Duration::MAX);
        for latency in [None, None, None, None, None, Some(SECOND), Some(Duration::ZERO)] {
            match latency {
                Some(latency) => grantor.note_success(latency),
                None => grantor.note_expiring(1, now),
            }
            validities.push((grantor.grant(now, never).end - now).as_secs());
        }
        assert_eq!(validities, [2, 4, 8, 16, 30, 4, 1]);
    }

    #[test]
    fn delayed_reading_does_not_set_the_clock_back() {
        let start = Instant::now();
        let (mut grantor, now) = (Grantor::new(1, start), start + 10 * SECOND);
        grantor.note_expiring(5, now);
        assert_eq!(grantor.grant(now, Duration::ZERO).expiry, 1 + 10_000 - 10);
    }
}
