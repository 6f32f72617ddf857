//! The initiator's side of an expiry: choosing it, and putting it on the target's clock.
//!
//! A write that fails must not land afterwards, but the initiator's reset can be lost. So each write
//! is granted a short *term*. An initiator that abandons it, and cannot reach the target, waits for
//! the end of that term before it reports the failure.

use std::time::{Duration, Instant};

const TERM_MIN: Duration = Duration::from_secs(1);
const TERM_MAX: Duration = Duration::from_secs(30);
/// A term is this many times as long as the last write took, so that few need extending.
const LATENCY_FACTOR: u32 = 4;
/// The target's clock may run slower than ours by one part in this many. NTP keeps each clock
/// within 500 ppm.
const DRIFT_RATIO: u64 = 1000;

/// Chooses the expiries of the writes to one target.
#[derive(Clone, Copy, Debug)]
pub struct Grantor {
    /// A time that the target's clock had reached by this instant of ours.
    reading: (u64, Instant),
    term: Duration,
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
        Self { reading: (time, now), term: TERM_MIN }
    }

    /// A grant that ends by `deadline`.
    pub fn grant(&self, now: Instant, deadline: Instant) -> Grant {
        let end = deadline.min(now + self.term);
        Grant { start: now, end, expiry: self.earliest_time_at(end) }
    }

    /// For a write that has succeeded `latency` after its first grant.
    pub fn note_success(&mut self, latency: Duration) {
        self.term = (latency * LATENCY_FACTOR).clamp(TERM_MIN, TERM_MAX);
    }

    /// For a write that the target finds near its expiry. The arguments are as for `new`.
    pub fn note_expiring(&mut self, time: u64, now: Instant) {
        self.reading = (time.max(self.earliest_time_at(now)), now);
        self.term = TERM_MAX.min(2 * self.term);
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

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn expiry_allows_for_drift_and_keeps_to_the_deadline() {
        let start = Instant::now();
        let (grantor, now) = (Grantor::new(500, start), start + 99 * SECOND);
        assert_eq!(grantor.grant(now, now + 30 * SECOND).expiry, 500 + 100_000 - 100);
        let grant = grantor.grant(start, start + SECOND / 4);
        assert_eq!((grant.end, grant.expiry), (start + SECOND / 4, 500 + 250 - 1));
    }

    #[test]
    fn term_follows_the_link_within_its_bounds() {
        let (now, mut terms) = (Instant::now(), Vec::new());
        let (mut grantor, never) = (Grantor::new(1, now), now + 999 * SECOND);
        for latency in [None, None, None, None, None, Some(SECOND), Some(Duration::ZERO)] {
            match latency {
                Some(latency) => grantor.note_success(latency),
                None => grantor.note_expiring(1, now),
            }
            terms.push((grantor.grant(now, never).end - now).as_secs());
        }
        assert_eq!(terms, [2, 4, 8, 16, 30, 4, 1]);
    }

    #[test]
    fn delayed_reading_does_not_set_the_clock_back() {
        let start = Instant::now();
        let (mut grantor, now) = (Grantor::new(1, start), start + 10 * SECOND);
        grantor.note_expiring(5, now);
        assert_eq!(grantor.grant(now, now).expiry, 1 + 10_000 - 10);
    }
}
