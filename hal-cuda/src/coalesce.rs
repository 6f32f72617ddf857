//! Making few copies out of many, since the driver spends about 0.5 µs on each and merges none.

use kvferry_core::address::Span;
use kvferry_hal::DeviceCopy;

/// The most that every GPU takes between two rows.
const PITCH_MAX: u64 = i32::MAX as u64;

/// Copies of one length, at even distances at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Strided {
    pub(crate) first: DeviceCopy,
    pub(crate) from_pitch: u64,
    pub(crate) to_pitch: u64,
    pub(crate) row_count: u64,
}

/// Tells whether ranges lie in one allocation, as all of a copy's source or destination must.
pub(crate) struct Allocations<F> {
    /// Asks the driver for the allocation at an address.
    find: F,
    /// The latest at each end, in which most ranges lie.
    latest: [Span; 2],
}

impl<F: FnMut(u64) -> Span> Allocations<F> {
    pub(crate) fn new(find: F) -> Self {
        Self { find, latest: [Span::new(0, 0); 2] }
    }

    /// Whether at both ends, one allocation reaches from `first` to `later`.
    fn hold(&mut self, first: &DeviceCopy, later: &DeviceCopy) -> bool {
        let ends = [(first.from, later.from), (first.to, later.to)];
        ends.into_iter().zip(&mut self.latest).all(|((start, later_start), allocation)| {
            if !allocation.contains(Span::new(start, 1)) {
                *allocation = (self.find)(start);
            }
            allocation.contains(Span::new(start, later_start - start + later.len))
        })
    }

    /// Joins each copy to the one before, if it follows that at both ends.
    pub(crate) fn merge(&mut self, copies: &mut Vec<DeviceCopy>) {
        copies.dedup_by(|next, last| {
            let follows = (last.from + last.len, last.to + last.len) == (next.from, next.to)
                && self.hold(last, next);
            last.len += if follows { next.len } else { 0 };
            follows
        });
    }

    /// The longest strided copy with which `copies` start, which may have only one row.
    pub(crate) fn leading_rows(&mut self, copies: &[DeviceCopy], row_count_min: usize) -> Strided {
        let pitches = |[a, b]: &[DeviceCopy; 2]| {
            let pitch = |from: u64, to: u64| {
                to.checked_sub(from).filter(|it| (a.len..=PITCH_MAX).contains(it))
            };
            pitch(a.from, b.from).zip(pitch(a.to, b.to)).filter(|_| a.len == b.len)
        };
        let (first, found) = (copies[0], copies.first_chunk().and_then(pitches));
        let even_pairs =
            copies.array_windows().take_while(|pair| found.is_some() && pitches(pair) == found);
        // The driver is asked about allocations only where there is something to gain.
        let is_long = even_pairs.clone().take(row_count_min - 1).count() + 1 == row_count_min;
        let later_count =
            even_pairs.take_while(|[_, later]| is_long && self.hold(&first, later)).count();
        let (from_pitch, to_pitch) = found.unwrap_or_default();
        let row_count = if later_count + 1 < row_count_min { 1 } else { later_count as u64 + 1 };
        Strided { first, from_pitch, to_pitch, row_count }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each 1,000 addresses are an allocation.
    fn allocations() -> Allocations<impl FnMut(u64) -> Span> {
        Allocations::new(|address| Span::new(address / 1000 * 1000, 1000))
    }

    fn copies(list: &[(u64, u64, u64)]) -> Vec<DeviceCopy> {
        list.iter().map(|&(from, to, len)| DeviceCopy { from, to, len }).collect()
    }

    #[test]
    fn neighbours_merge_within_their_allocations() {
        let mut list = copies(&[(980, 100, 5), (985, 105, 15), (1000, 120, 5), (1005, 126, 5)]);
        allocations().merge(&mut list);
        assert_eq!(list, copies(&[(980, 100, 20), (1000, 120, 5), (1005, 126, 5)]));
    }

    #[test]
    fn rows_end_with_their_pitch_their_length_or_their_allocation() {
        let even = [(0, 940, 4), (10, 960, 4), (20, 980, 4)];
        for last in [(31, 1000, 4), (30, 1000, 4), (30, 996, 3)] {
            let list = copies(&[&even[..], &[last]].concat());
            let rows = Strided { first: list[0], from_pitch: 10, to_pitch: 20, row_count: 3 };
            assert_eq!(allocations().leading_rows(&list, 3), rows);
            assert_eq!(allocations().leading_rows(&list, 4).row_count, 1);
        }
    }

    #[test]
    fn rows_neither_overlap_nor_go_backwards() {
        for list in
            [[(0, 100, 4), (3, 104, 4), (6, 108, 4)], [(0, 108, 4), (4, 104, 4), (8, 100, 4)]]
        {
            assert_eq!(allocations().leading_rows(&copies(&list), 2).row_count, 1);
        }
    }
}
