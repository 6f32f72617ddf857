//! The agreement between those who use a region and the one who unregisters it.

use crate::sync::{AtomicU32, Ordering};

const CLOSED: u32 = 1 << 31;

/// Counts the users of some memory, and admits no new ones once it is closed.
///
/// A user holds the gate for one bounded copy and never while it waits for a peer, so a closed
/// gate empties promptly. One that holds it for longer must be told when it closes.
#[derive(Debug, Default)]
pub struct Gate {
    /// `CLOSED`, plus the number of users.
    state: AtomicU32,
}

impl Gate {
    /// Admits a user, who must later [`leave`](Gate::leave), unless the gate is closed.
    #[must_use]
    pub fn enter(&self) -> bool {
        let admit = |state| (state < CLOSED - 1).then(|| state + 1);
        // Relaxed: entering and closing change one word, so one of them comes first.
        self.state.fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit).is_ok()
    }

    /// Ends the use that [`enter`](Gate::enter) began.
    pub fn leave(&self) {
        // Release: pairs with the load in `is_drained`.
        self.state.fetch_sub(1, Ordering::Release);
    }

    /// Runs `work` while it holds all of `gates`, unless one is closed.
    pub fn while_open<'a, T>(
        gates: impl ExactSizeIterator<Item = &'a Self> + Clone,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let entered_count = gates.clone().take_while(|gate| gate.enter()).count();
        let result = (entered_count == gates.len()).then(work);
        gates.take(entered_count).for_each(Self::leave);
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

    /// Whether the gate is closed and every user's access is over.
    pub fn is_drained(&self) -> bool {
        // Acquire: pairs with `leave`.
        self.state.load(Ordering::Acquire) == CLOSED
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn closed_gate_admits_nobody_and_drains() {
        let gate = Gate::default();
        assert!(gate.enter() && !gate.is_closed() && !gate.is_drained());
        gate.close();
        assert!(!gate.enter() && gate.is_closed() && !gate.is_drained());
        gate.leave();
        assert!(gate.is_drained());
    }

    #[test]
    fn count_never_reaches_the_closed_bit() {
        let gate = Gate { state: AtomicU32::new(CLOSED - 2) };
        assert!(gate.enter() && !gate.enter() && !gate.is_closed());
    }

    #[test]
    fn work_needs_every_gate_and_leaves_each() {
        let gates = [Gate::default(), Gate::default()];
        assert_eq!(Gate::while_open(gates.iter(), || 7), Some(7));
        gates[1].close();
        assert_eq!(Gate::while_open(gates.iter(), || 7), None);
        gates[0].close();
        assert!(gates.iter().all(Gate::is_drained));
    }
}
