//! Keeping peers' writes to the same bytes in order. A peer that has given a write up may send it
//! again, and the old copy must not land over the new one.

use crate::sync::{Condvar, Mutex, Unpoisoned};
use kvferry_hal::DeviceCopy;
use std::sync::Arc;

/// Starts and ends, in order of their starts.
type Ranges = Arc<[(u64, u64)]>;

/// The destinations of the copies that are running.
#[derive(Default)]
pub(super) struct Writes {
    running: Mutex<Vec<Ranges>>,
    has_ended: Condvar,
}

pub(super) struct Turn<'a>(&'a Writes, Ranges);

impl Writes {
    pub(super) fn wait_for_turn(&self, copies: &[DeviceCopy]) -> Turn<'_> {
        let mut ranges: Vec<_> = copies.iter().map(|it| (it.to, it.to + it.len)).collect();
        ranges.sort_unstable();
        let ours = Ranges::from(ranges);
        let is_blocked = |running: &mut Vec<Ranges>| running.iter().any(|it| overlap(it, &ours));
        let running = self.has_ended.wait_while(self.running.lock().unpoisoned(), is_blocked);
        running.unpoisoned().push(ours.clone());
        Turn(self, ours)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.running.lock().unpoisoned().retain(|it| !Arc::ptr_eq(it, &self.1));
        self.0.has_ended.notify_all();
    }
}

fn overlap(mut these: &[(u64, u64)], mut those: &[(u64, u64)]) -> bool {
    while let ([this, more_of_these @ ..], [that, more_of_those @ ..]) = (these, those) {
        match (this.1 <= that.0, that.1 <= this.0) {
            (true, _) => these = more_of_these,
            (_, true) => those = more_of_those,
            _ => return true,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_overlap_only_if_they_share_a_byte() {
        assert!(!overlap(&[(0, 2), (4, 6)], &[(2, 4), (6, 9)]));
        assert!(overlap(&[(0, 2), (4, 6)], &[(2, 4), (5, 6)]));
        assert!(overlap(&[(0, 9), (1, 2)], &[(8, 9)]));
    }
}
