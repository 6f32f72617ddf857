//! Counting the accesses to a region, so that unregistering it can wait for them.

use crate::sync::{AtomicU32, Ordering};

const CLOSED: u32 = 1 << 31;

/// Counts the users of some memory, and admits no new ones once it is closed.
///
/// A user holds the guard for one bounded copy and never while it waits for a peer, so a closed
/// guard drains promptly. A user that holds it for longer must be told when it closes.
#[derive(Debug, Default)]
pub struct InFlightGuard {
    /// `CLOSED`, plus the number of users.
    state: AtomicU32,
}

impl InFlightGuard {
    /// Admits a user, who must later [`leave`](InFlightGuard::leave), unless the guard is closed.
    #[must_use]
    pub fn enter(&self) -> bool {
        let admit = |state| (state < CLOSED - 1).then(|| state + 1);
        // Relaxed: entering and closing change one word, so one of them comes first.
        self.state.fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit).is_ok()
    }

    /// Ends the use that [`enter`](InFlightGuard::enter) began.
    pub fn leave(&self) {
        // Release: pairs with the load in `is_drained`.
        self.state.fetch_sub(1, Ordering::Release);
    }

    /// Runs `work` while it holds all of `guards`, unless one is closed.
    pub fn while_open<'a, T>(
        guards: impl ExactSizeIterator<Item = &'a Self> + Clone,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let entered_count = guards.clone().take_while(|in_flight| in_flight.enter()).count();
        let result = (entered_count == guards.len()).then(work);
        guards.take(entered_count).for_each(Self::leave);
        result
    }

    /// Turns away every later user.
    pub fn close(&self) {
        self.state.fetch_or(CLOSED, Ordering::Relaxed);
    }

    /// Whether it turns users away.
    pub fn is_closed(&self) -> bool {
        self.state.load(Ordering::Relaxed) >= CLOSED
    }

    /// Whether the guard is closed and every user's access is over.
    pub fn is_drained(&self) -> bool {
        // Acquire: pairs with `leave`.
        self.state.load(Ordering::Acquire) == CLOSED
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn closed_guard_admits_nobody_and_drains() {
        let in_flight = InFlightGuard::default();
        assert!(in_flight.enter() && !in_flight.is_closed() && !in_flight.is_drained());
        in_flight.close();
        assert!(!in_flight.enter() && in_flight.is_closed() && !in_flight.is_drained());
        in_flight.leave();
        assert!(in_flight.is_drained());
    }

    #[test]
    fn count_never_reaches_the_closed_bit() {
        let in_flight = InFlightGuard { state: AtomicU32::new(CLOSED - 2) };
        assert!(in_flight.enter() && !in_flight.enter() && !in_flight.is_closed());
    }

    #[test]
    fn work_needs_every_guard_and_leaves_each() {
        let guards = [InFlightGuard::default(), InFlightGuard::default()];
        assert_eq!(InFlightGuard::while_open(guards.iter(), || 7), Some(7));
        guards[1].close();
        assert_eq!(InFlightGuard::while_open(guards.iter(), || 7), None);
        guards[0].close();
        assert!(guards.iter().all(InFlightGuard::is_drained));
    }
}
